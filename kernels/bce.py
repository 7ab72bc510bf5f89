"""The mean of softplus(-positive) + real softplus(negative) over the counted tokens, and its gradient.

In torch that is two dozen launches on a few thousand numbers. A few programs stride over the tokens, and
each counts them all for itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.rows import launch

PROGRAMS, N, WIDE = tl.constexpr(32), tl.constexpr(512), tl.constexpr(8192)


@triton.jit(do_not_specialize=["tokens"])
def pair_bce_kernel(
    Scores: tl.tensor, Real: tl.tensor, Counted: tl.tensor, Parts: tl.tensor, DScores: tl.tensor, tokens: int
) -> None:
    count = tokens
    if Counted is not None:
        count = 0
        for first in range(0, tokens, WIDE):
            at = first + tl.arange(0, WIDE)
            count += tl.sum(tl.load(Counted + at, at < tokens, 0).to(tl.int32))
    total, negative = tl.zeros([N, 2], tl.float32), tl.arange(0, 2)[None, :]
    for first in range(tl.program_id(0) * N, tokens, PROGRAMS * N):
        i = first + tl.arange(0, N)[:, None].to(tl.int64)
        counts = i < tokens if Counted is None else tl.load(Counted + i, i < tokens, 0)
        counts = counts & ((negative == 0) | tl.load(Real + i, i < tokens, 0))
        z = tl.load(Scores + 2 * i + negative, counts, 0.0) * (2 * negative - 1)
        small = tl.exp(-tl.abs(z))
        total += tl.where(counts, tl.maximum(z, 0.0) + tl.log(1 + small), 0.0)
        slope = tl.where(z < 0, small, 1.0) / (1 + small) * (2 * negative - 1) / count
        tl.store(DScores + 2 * i + negative, tl.where(counts, slope, 0.0), i < tokens)
    tl.store(Parts + tl.program_id(0), tl.sum(total) / count)


def pair_bce(scores: Tensor, real: Tensor, counted: Tensor | None, loss: Tensor, dscores: Tensor) -> None:
    parts = loss.new_empty(PROGRAMS.value)
    launch(pair_bce_kernel, PROGRAMS.value, scores, real, counted, parts, dscores, len(scores), num_warps=8)
    torch.sum(parts, 0, out=loss)
