"""The figures of docs/evaluation.md and docs/serving.md: python -m bench.nightly ties|memory"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fastrec
from bench import workloads
from fastrec.data.synthetic import shop_log

OPTIONS = {"device": "cpu", "progress": False}


def ties() -> None:
    """What the order of a basket's lines does: where it means nothing, and in a real log."""
    noise = shop_log(3000, 200, habit=0)
    ratings = workloads.data("ml-100k/ml-100k.inter")
    for order in "shuffle", "keep":
        rec = fastrec.fit(noise, ties=order, **OPTIONS)
        best = rec.recommend(histories={i: [f"sku-{i:04}"] for i in range(100)})
        follows = np.corrcoef(best.user_id, best.item_id.str[4:].astype(int))[0, 1]
        print(f"{order}: recall@10 {rec.metrics['recall@10']:.4f}, chance 0.05; ids correlate {follows:.2f}")
        rec = fastrec.fit(ratings, ties=order, epochs=25, **OPTIONS)
        print(f"{order}: ML-100K validation ndcg@10 {rec.history['valid_ndcg@10'].max():.4f}")


def memory() -> None:
    """Beyond the model and the log, for users with five events each among 1,000 items."""
    for users in 200_000, 2_000_000:
        for job in "evaluate", "parquet":
            print(f"{users:,} users, {job}: {workloads.afresh(_memory, users, job)}", flush=True)


def _memory(users: int, job: str) -> str:
    items = np.random.default_rng(0).integers(1000, size=5 * users)
    log = fastrec.read_log(pd.DataFrame({"user": np.arange(users).repeat(5), "item": items}))
    rec = fastrec.fit(log, dim=8, blocks=1, heads=1, loss="bce", epochs=1, batch_size=10_000, **OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        work = rec.evaluate if job == "evaluate" else lambda: rec.recommend_to(Path(folder, "all.parquet"))
        start = time.process_time()
        return f"{workloads.growth(work) / 1e6:.0f} MB, {time.process_time() - start:.1f} s of CPU"


if __name__ == "__main__":
    {"ties": ties, "memory": memory}[sys.argv[1]]()
