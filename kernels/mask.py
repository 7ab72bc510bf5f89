"""Tiles of an attention mask, which is (pointer, sequence stride, head stride, query stride).

Queries i and keys j broadcast against each other, so a tile may lie either way round.
"""

import triton
import triton.language as tl

from fastrec.kernels.tiles import LOG2E, LOWEST


@triton.jit
def _pointers(x: tl.tuple, sequence: tl.tensor, head: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return x[0] + sequence * x[1] + head * x[2] + i.to(tl.int64) * x[3] + j


@triton.jit
def load_mask(
    x: tl.tuple, sequence: tl.tensor, head: tl.tensor, i: tl.tensor, j: tl.tensor, nq: int, nk: int
) -> tl.tensor:
    """As a float32 bias: -inf where a boolean mask is false, and past the ends."""
    pointers, inside = _pointers(x, sequence, head, i, j), (i < nq) & (j < nk)
    if x[0].dtype.element_ty == tl.int1:
        bias = tl.where(tl.load(pointers, inside, 0), 0.0, -float("inf"))
    else:
        bias = tl.load(pointers, inside, -float("inf")).to(tl.float32)
    return bias


@triton.jit
def store_mask(
    x: tl.tuple, sequence: tl.tensor, head: tl.tensor, i: tl.tensor, j: tl.tensor, nq: int, nk: int,
    values: tl.tensor,
) -> None:  # fmt: skip
    tl.store(_pointers(x, sequence, head, i, j), values, (i < nq) & (j < nk))


@triton.jit
def any_seen(bias: tl.tensor) -> tl.tensor:
    return tl.max((bias != -float("inf")).to(tl.int32)) > 0


@triton.jit
def biased(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """The lowest float is a common mask. It must stay finite in base 2, because it hides nothing in torch."""
    added = tl.maximum(bias * LOG2E, LOWEST, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(bias == -float("inf"), bias, scores + added)
