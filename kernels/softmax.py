"""out = the softmax of x over the positions that a mask keeps, and dx = out (dout - dout . out).

Tensors are contiguous, so [outer, width, inner], and the mask is read through its broadcast strides. A
program takes a tile of rows x columns: many short rows whole, or a long one in pieces and in two passes.
Backward needs no mask: where out is zero, dout is not looked at.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

TILE = 2048
LOWEST = tl.constexpr(-3.4028234e38)  # a finite first maximum, so that a masked row never gives inf - inf


@triton.jit
def _rows(rows: int, width: int, inner: int, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows, where each starts, and which of them exist."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return i, i // inner * width * inner + i % inner, i < rows


@triton.jit
def _piece(live: tl.tensor, first: int, width: int, COLS: tl.constexpr) -> tl.tuple:
    j = first + tl.arange(0, COLS)[None, :].to(tl.int64)
    return j, live & (j < width)


@triton.jit
def _scores(x: tl.tensor, mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(mask, inside, 0) != 0, tl.load(x, inside, 0.0).to(tl.float32), -float("inf"))


@triton.jit(do_not_specialize=["rows"])
def softmax_fwd_kernel(
    x: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    step: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    inner: tl.int64,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    i, start, live = _rows(rows, width, inner, ROWS)
    for d in tl.static_range(len(sizes)):
        mask += i % sizes[d] * strides[d]
        i //= sizes[d]
    mask += i * strides[len(sizes)]
    if WHOLE:
        j, inside = _piece(live, 0, width, COLS)
        z = _scores(x + start + j * inner, mask + j * step, inside)
        e = tl.exp(z - tl.maximum(tl.max(z, 1, keep_dims=True), LOWEST))
        total = tl.sum(e, 1, keep_dims=True)
        tl.store(out + start + j * inner, e * (1 / tl.where(total == 0, 1.0, total)), inside)
    else:
        top, total = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, COLS):
            j, inside = _piece(live, first, width, COLS)
            z = _scores(x + start + j * inner, mask + j * step, inside)
            high = tl.maximum(tl.max(z, 1, keep_dims=True), top)
            top, total = high, total * tl.exp(top - high) + tl.sum(tl.exp(z - high), 1, keep_dims=True)
        scale = 1 / tl.where(total == 0, 1.0, total)
        for first in range(0, width, COLS):
            j, inside = _piece(live, first, width, COLS)
            z = _scores(x + start + j * inner, mask + j * step, inside)
            tl.store(out + start + j * inner, tl.exp(z - top) * scale, inside)


@triton.jit
def _pair(dout: tl.tensor, out: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tuple:
    y = tl.load(out + at, inside, 0.0).to(tl.float32)
    return y, tl.where(y == 0, 0.0, tl.load(dout + at, inside, 0.0).to(tl.float32))


@triton.jit(do_not_specialize=["rows"])
def softmax_bwd_kernel(
    dout: tl.tensor,
    out: tl.tensor,
    dx: tl.tensor,
    rows: tl.int64,
    width: tl.int64,
    inner: tl.int64,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    _, start, live = _rows(rows, width, inner, ROWS)
    if WHOLE:
        j, inside = _piece(live, 0, width, COLS)
        y, g = _pair(dout, out, start + j * inner, inside)
        tl.store(dx + start + j * inner, y * (g - tl.sum(y * g, 1, keep_dims=True)), inside)
    else:
        mean = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, COLS):
            j, inside = _piece(live, first, width, COLS)
            y, g = _pair(dout, out, start + j * inner, inside)
            mean += tl.sum(y * g, 1, keep_dims=True)
        for first in range(0, width, COLS):
            j, inside = _piece(live, first, width, COLS)
            y, g = _pair(dout, out, start + j * inner, inside)
            tl.store(dx + start + j * inner, y * (g - mean), inside)


def _launch(kernel: Any, x: Tensor, dim: int, *args: Any) -> None:
    width, inner = x.shape[dim], math.prod(x.shape[dim + 1 :])
    rows, cols = x.numel() // width, min(triton.next_power_of_2(width), TILE)
    grid = (triton.cdiv(rows, TILE // cols),)
    kernel[grid](
        x, *args, rows, width, inner, TILE // cols, cols, width <= cols, num_warps=8, enable_fp_fusion=True
    )


def masked_softmax_forward(x: Tensor, mask: Tensor, dim: int, out: Tensor) -> None:
    # The mask's other dimensions, innermost first. Each costs a division, so those that can be are merged.
    sizes: list[int] = []
    strides: list[int] = []
    for d in reversed([d for d in range(x.ndim) if d != dim and x.shape[d] > 1]):
        if sizes and mask.stride(d) == sizes[-1] * strides[-1]:
            sizes[-1] *= x.shape[d]
        else:
            sizes.append(x.shape[d])
            strides.append(mask.stride(d))
    _launch(softmax_fwd_kernel, x, dim, mask, out, tuple(sizes[:-1]), tuple(strides or [0]), mask.stride(dim))


def masked_softmax_backward(dout: Tensor, out: Tensor, dim: int, dx: Tensor) -> None:
    _launch(softmax_bwd_kernel, dout, dim, out, dx)
