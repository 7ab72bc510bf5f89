"""Training further on the last tenth of ML-100K by time, against training anew on all of it.

    python -m bench.further [SEEDS [SETTING=VALUE ...]]

The settings go to training further. Both are tested on the same events. Seconds are the process's CPU time
for the whole call of `fit`, from reading the log to the test.
"""

import sys
import time
from typing import Any

import pandas as pd

import fastrec
from bench import workloads


def timed(log: pd.DataFrame, **options: Any) -> tuple[fastrec.Recommender, dict[str, float]]:
    before = time.process_time()
    rec = fastrec.fit(log, progress=False, **options)
    figures = {"seconds": time.process_time() - before, "epochs": len(rec.history)}
    return rec, figures | {"valid": rec.history["valid_ndcg@10"].max(), "ndcg@10": rec.metrics["ndcg@10"]}


def main(seeds: str = "2", *pairs: str) -> None:
    options = workloads.settings(pairs)
    log = fastrec.read_log(workloads.data("ml-100k/ml-100k.inter")).to_frame()
    new, rows = log.time > log.time.quantile(0.9), {}
    for seed in range(int(seeds)):
        old = timed(log[~new], seed=seed)[0]
        further, rows["further", seed] = timed(log[new], start=old, **options)
        anew, rows["anew", seed] = timed(log, seed=seed)
        assert further._engine.parts.test.starts.equal(anew._engine.parts.test.starts)
        print(seed, rows["further", seed], rows["anew", seed], file=sys.stderr)
    means = (table := pd.DataFrame(rows).T.sort_index()).groupby(level=0).mean()
    print(table.round(4), means.round(4), (means.loc["further"] / means.loc["anew"]).round(3), sep="\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
