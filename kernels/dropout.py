"""out = x where kept, divided by the chance of that. A program takes a tile of rows x columns."""

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.random import col_key, row_key
from fastrec.kernels.rate import rescale, threshold

TILE = 2048


@triton.jit(do_not_specialize=["rows", "bar", "seed"])
def dropout_kernel(
    x: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    stride: tl.int64,
    rows: tl.int64,
    cols: tl.int64,
    bar: int,
    gain: float,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, COLS)
    i = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
    j = tile % across * COLS + tl.arange(0, COLS)[None, :]
    inside = (i < rows) & (j < cols)
    kept = row_key(tl.load(seed), i) * col_key(j) >= bar
    values = tl.load(x + i * stride + j, inside).to(tl.float32)
    tl.store(out + i * cols + j, tl.where(kept, values * gain, 0.0), inside)


def dropout(x: Tensor, seed: Tensor, p: float, out: Tensor) -> None:
    rows, cols = x.shape
    width = min(triton.next_power_of_2(cols), TILE)
    grid = (triton.cdiv(rows, TILE // width) * triton.cdiv(cols, width),)
    dropout_kernel[grid](
        x,
        out,
        seed,
        x.stride(0),
        rows,
        cols,
        threshold(p),
        rescale(p),
        TILE // width,
        width,
        enable_fp_fusion=True,
    )
