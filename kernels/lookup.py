"""Ops that read rows of a table by id. An id out of range fails a device-side assertion."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.assertions import ASSERTION_OPTIONS
from fastrec.kernels.rate import rescale, threshold
from fastrec.kernels.rows import dropped, get, launch, own_rows, put, tiling
from fastrec.kernels.scatter import scatter

TILE = 1024  # elements
COUNTS = ["rows", "items", "places", "bar"]  # never compiled in


@triton.jit
def _rows_of(
    Table: tl.tensor, items: int, Ids: tl.tensor, live: tl.tensor, j: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    ids = tl.load(Ids, live, 0)
    exists = (ids >= 0) & (ids < items)
    tl.device_assert(exists, "an id or position is out of range for its table")
    return tl.load(Table + ids * WIDTH + j, exists & (j < WIDTH), 0.0)


@triton.jit(do_not_specialize=COUNTS)
def embed_fwd_kernel(
    Table: tl.tensor, items: int, Ids: tl.tensor, Places: tl.tensor, places: int, Positions: tl.tensor,
    scale: float, seed: tl.tensor, bar: int, gain: float, Out: tl.tensor,
    rows: int, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j = own_rows(M), tl.arange(0, K)[None, :]
    x = scale * _rows_of(Table, items, Ids + i, i < rows, j, WIDTH)
    x += _rows_of(Places, places, Positions + i, i < rows, j, WIDTH)
    put(Out, i, j, rows, WIDTH, dropped(x, i, j, seed, bar, gain))


@triton.jit(do_not_specialize=COUNTS)
def gather_dot_fwd_kernel(
    X: tl.tensor, Table: tl.tensor, items: int, Ids: tl.tensor, Out: tl.tensor, PICKS: tl.constexpr,
    rows: int, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j = own_rows(M), tl.arange(0, K)[None, :]
    x = get(X, i, j, rows, WIDTH)
    for pick in range(PICKS):
        picked = _rows_of(Table, items, Ids + i * PICKS + pick, i < rows, j, WIDTH)
        tl.store(Out + i * PICKS + pick, tl.sum(x * picked, 1, keep_dims=True), i < rows)


@triton.jit(do_not_specialize=COUNTS)
def gather_dot_bwd_kernel(
    DOut: tl.tensor, Table: tl.tensor, items: int, Ids: tl.tensor, DX: tl.tensor, PICKS: tl.constexpr,
    rows: int, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j, dx = own_rows(M), tl.arange(0, K)[None, :], tl.zeros([M, K], tl.float32)
    for pick in range(PICKS):
        at = i * PICKS + pick
        dx += tl.load(DOut + at, i < rows, 0.0) * _rows_of(Table, items, Ids + at, i < rows, j, WIDTH)
    put(DX, i, j, rows, WIDTH, dx)


def _launch(kernel: Any, by_row: Tensor, *args: Any) -> None:
    programs, sizes = tiling(by_row, TILE)
    contiguous_args = (x.contiguous() if isinstance(x, Tensor) else x for x in args)
    launch(kernel, programs, *contiguous_args, **sizes, **ASSERTION_OPTIONS)


def embed_forward(
    table: Tensor, ids: Tensor, places: Tensor, positions: Tensor,
    scale: float, seed: Tensor | None, p: float, out: Tensor,
) -> None:  # fmt: skip
    tables = table, len(table), ids, places, len(places), positions
    _launch(embed_fwd_kernel, out, *tables, scale, seed, threshold(p), rescale(p), out)


def embed_backward(
    dout: Tensor, ids: Tensor, positions: Tensor,
    scale: float, seed: Tensor | None, p: float, dtable: Tensor, dplaces: Tensor,
) -> None:  # fmt: skip
    dout = dout.contiguous()
    scatter(dtable, ids, dout, None, scale, seed, p)
    scatter(dplaces, positions, dout, None, 1.0, seed, p)


def gather_dot_forward(x: Tensor, table: Tensor, ids: Tensor, out: Tensor) -> None:
    _launch(gather_dot_fwd_kernel, x, x, table, len(table), ids, out, ids.shape[1])


def gather_dot_backward(
    dout: Tensor, x: Tensor, table: Tensor, ids: Tensor, sparse: bool, dx: Tensor, dtable: Tensor
) -> None:
    dout = dout.contiguous()
    _launch(gather_dot_bwd_kernel, x, dout, table, len(table), ids, dx, ids.shape[1])
    scatter(dtable, ids, x.contiguous(), dout)
