"""Tiles of a matrix, or of one head of one sequence of a batch.

A matrix reaches a kernel as (pointer, row stride, INT64), and a batch as (pointer, sequence stride, token
stride, head stride, INT64). A padded batch has no offsets, and a packed one has a sequence stride of 0.
INT64 is a compile-time constant: whether offsets within a tile can reach 2^31, as in a large sequence-first
batch. Otherwise they are int32, which saves registers.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-3e38)
MAX_TILE_ROWS = tl.constexpr(256)
_TRUE, _FALSE = tl.constexpr(True), tl.constexpr(False)


class Tile(NamedTuple):
    M: int  # queries
    N: int  # keys
    num_warps: int
    num_stages: int
    maxnreg: int | None = None  # 168 lets three programs of four warps share a multiprocessor
    enable_fp_fusion: bool = True  # Triton means to change its default


def held_size(x: Tensor) -> int:
    """The bytes that an element takes in shared memory. Before sm_80, Triton widens half precision."""
    return 4 if card(x) in (70, 75) else x.itemsize


def launch_options(tile: Tile, x: Tensor) -> dict[str, Any]:
    """Limits on registers are for sm_90, whose products read an operand straight from shared memory."""
    return (tile if card(x) == 90 else tile._replace(maxnreg=None))._asdict()


def card(x: Tensor) -> Any:
    return None if x.is_cpu else triton.runtime.driver.active.get_current_target().arch


def precision(x: Tensor) -> str:
    """For tl.dot. Three TF32 products give float32's precision; half precision ignores the setting."""
    return "tf32" if x.itemsize == 2 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _needs_int64(row_stride: int) -> tl.constexpr:
    return _TRUE if row_stride * MAX_TILE_ROWS.value >= 2**31 else _FALSE


def as_batch(x: Tensor) -> tuple[Any, ...]:
    """x: [sequences, length, heads, width] or [tokens, heads, width]"""
    sequence_stride, token_stride, head_stride, _ = (0, *x.stride())[-4:]
    return x, sequence_stride, token_stride, head_stride, _needs_int64(token_stride)


def as_matrix(x: Tensor | None) -> tuple[Any, ...] | None:
    """x: [..., rows, width] with one row stride throughout, or a single row [width]"""
    if x is None:
        return None
    row_stride = x.stride(-2) if x.ndim > 1 else 0
    return x, row_stride, _needs_int64(row_stride)


@triton.jit
def extent(offsets: tl.tensor, sequence: tl.tensor, sequences: int, rows: int, spare: int = 1) -> tl.tuple:
    """A sequence's first row, the number of that token in the whole batch, and its length.

    `spare` more sequences follow the last of a packed batch, and share the rows past offsets[-1].
    """
    if offsets is None:
        start, token, length = 0, sequence * rows, rows
    else:  # Clamped, so that memory safety does not depend on the assertions.
        start = tl.minimum(tl.maximum(tl.load(offsets + tl.minimum(sequence, sequences)), 0), rows)
        end = tl.minimum(tl.load(offsets + sequence + 1, sequence < sequences, rows), rows)
        if sequence >= sequences:
            share = tl.cdiv(rows - start, spare)
            start += share * (sequence - sequences)
            end = tl.minimum(start + share, end)
        token, length = start, (tl.maximum(end, start) - start).to(tl.int32)
    return start, token, length


@triton.jit
def head_of(x: tl.tuple, sequence: tl.tensor, start: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head of one sequence, as (pointer, token stride). The stride's dtype stands for INT64."""
    return x[0] + sequence * x[1] + start * x[2] + head * x[3], tl.cast(x[2], tl.int64 if x[4] else tl.int32)


@triton.jit
def _tile(
    x: tl.tuple, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    PADDED: tl.constexpr = max(16, triton.next_power_of_2(WIDTH))
    i, d = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = d < WIDTH
    if length is not None:
        inside = inside & (i < length - first)
    tl.static_assert(ROWS <= MAX_TILE_ROWS)
    if len(x) == 3:
        i = i.to(tl.int64 if x[2] else tl.int32)
    return x[0] + tl.cast(first, tl.int64) * x[1] + (i * x[1] + d), inside


@triton.jit
def load(
    x: tl.tuple, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """ROWS rows from `first` on, zero past `length` and WIDTH. `length` is None where all rows exist."""
    pointers, inside = _tile(x, first, length, ROWS, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(x: tl.tuple, first: tl.tensor, length: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, inside = _tile(x, first, length, values.shape[0], WIDTH)
    tl.store(pointers, values, inside)
