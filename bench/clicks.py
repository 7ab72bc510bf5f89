"""Trains DUMN and prints its test metrics: python -m bench.clicks SET [SEEDS [SETTING=VALUE,... ...]]

SET is ml-1m, kuairand, or a share of misclicks for a generated log. Each further argument is a variant.
"""

import sys
import time
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F

import fastrec
from bench import workloads


@torch.no_grad()
def likeness(rec: Any) -> dict[str, float]:
    """The mean cosine between two slots of a bank, and between two users' reads, as means over the banks."""
    engine, memory = rec._engine, rec.model.memory
    if memory is None:
        return {}
    latest = engine._shown.take(engine.log.events.offsets[1:][:2000] - 1)
    user, _, _, f = rec.model.encode(next(engine.chunks(engine._logged, latest)))
    found = {}
    for name, vectors in ("slots", memory.banks), ("reads", memory.address(f, user) @ memory.banks):
        unit, count = F.normalize(vectors, dim=-1), vectors.shape[1]
        found[f"{name}_cosine"] = (
            (((unit @ unit.mT).sum((1, 2)) - count) / (count * (count - 1))).mean().item()
        )
    return found


def main(name: str, seeds: str = "1", *variants: str) -> None:
    log, fixed = workloads.impressions(name)
    for variant in variants or [""]:
        options, rows = workloads.settings(variant.split(",")), []
        for seed in range(int(seeds)):
            start = time.perf_counter()
            rec = fastrec.fit(log, "dumn", seed=seed, progress=False, **fixed | options)
            rows.append(rec.metrics | {"seconds": time.perf_counter() - start} | likeness(rec))
        print(
            variant or rec.settings, pd.DataFrame(rows).agg(["mean", "std"]).T.round(4), sep="\n", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
