"""Your own model with fastrec's batches, losses, evaluation and serving: python examples/gru.py [LOG]"""

import sys

import pandas as pd
import torch
from torch import Tensor, nn

import fastrec
from fastrec.data.synthetic import binge_log


class GRU(nn.Module):
    def __init__(self, num_items: int, dim: int = 32) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(num_items, dim) / dim**0.5)
        self.gru = nn.GRU(dim, dim, batch_first=True)

    def forward(self, items: Tensor, offsets: Tensor) -> Tensor:
        padded = fastrec.nn.unpack(nn.functional.embedding(items, self.table), offsets)
        return fastrec.nn.pack(self.gru(padded)[0], offsets.diff())[0]


def main(source: str | None = None) -> None:
    log, metrics = fastrec.read_log(source or binge_log(500)), []
    for seed in range(3):
        torch.manual_seed(seed)  # the module is yours, and so are its first weights
        rec = fastrec.fit(
            log, model=GRU(log.num_items), max_len=50, epochs=10, lr=0.03, seed=seed, progress=False
        )
        metrics.append({name: rec.metrics[name] for name in ("hr@10", "ndcg@10", "mrr@10")})
    print(pd.DataFrame(metrics).agg(["mean", "std"]).round(4))


if __name__ == "__main__":
    main(*sys.argv[1:])
