"""ACF's ablation on MovieLens-1M with its posters: python -m bench.posters COMPONENTS [SETTING=VALUE ...]

Given settings, it trains only the whole model, with one seed.
"""

import statistics
import sys
import zipfile
from pathlib import Path

import fastrec
from bench import workloads

VARIANTS = {
    "attention over items, attention over regions": {},
    "attention over items, mean of regions": {"component_pool": "mean"},
    "attention over items, no content": {"components": None},
    "mean of items (SVD++)": {"item_pool": "mean", "components": None},
}


def poster_log() -> fastrec.Log:
    """The ratings of the movies that have a poster."""
    with zipfile.ZipFile(workloads.data("ml-1m", "posters.zip")) as posters:
        ids = [int(Path(name).stem) for name in posters.namelist()]
    ratings = fastrec.read_table(workloads.data("ml-1m", "ratings.parquet"))
    return fastrec.read_log(ratings[ratings.movie_id.isin(ids)], "user_id", "movie_id", "position")


def main(components: str, *pairs: str) -> None:
    log, given = poster_log(), workloads.settings(pairs)
    for name, variant in ({" ".join(pairs): given} if given else VARIANTS).items():
        results = []
        for seed in range(1 if given else 3):
            rec = fastrec.fit(
                log, "acf", progress=False, **{"components": components, "seed": seed} | variant
            )
            results.append(rec.evaluate(100))
            valid = rec.history["valid_ndcg@10"]
            print(
                f"seed {seed}: epoch {valid.idxmax() + 1}, {valid.max():.4f};", results[-1], file=sys.stderr
            )
        cells = []
        for metric in "hr@100", "ndcg@100":
            values = [result[metric] for result in results]
            cells.append(f"{statistics.mean(values):.4f} ({min(values):.4f} to {max(values):.4f})")
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
