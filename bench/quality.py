"""Trains on a public set and prints the test metrics: python -m bench.quality SET [SETTING=VALUE ...]"""

import sys
import time

import fastrec
from bench import workloads


def main(name: str, *pairs: str) -> None:
    options = workloads.settings(pairs)
    start = time.perf_counter()
    rec = fastrec.fit(workloads.sequences(name), **options)
    seconds, scores = time.perf_counter() - start, rec.history.set_index("epoch")["valid_ndcg@10"]
    print(rec.settings)
    print(f"{seconds:.0f} s, and {time.process_time():.0f} s of CPU since the start")
    print(f"epoch {scores.idxmax()} of {len(scores)} validated best: {scores.max():.4f}")
    print("whole catalogue:", rec.metrics)
    print("100 sampled negatives:", rec.evaluate(negatives=100))
    print("popularity, whole catalogue:", rec.evaluate(source="popular"))


if __name__ == "__main__":
    main(*sys.argv[1:])
