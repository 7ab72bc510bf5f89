"""What the kernels on contiguous matrices share. Rows i are a column of numbers, and columns j a row."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.random import col_key, row_key


def padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    kernel[(programs,)](*args, enable_fp_fusion=True, **options)  # Triton means to change its default


def tiling(x: Tensor, elements: int) -> tuple[int, dict[str, int]]:
    """For tiles of whole rows with so many elements. -> the programs, and a kernel's sizes"""
    rows, width = x.shape
    height = elements // padded(width)
    return triton.cdiv(rows, height), {"rows": rows, "WIDTH": width, "M": height, "K": padded(width)}


@triton.jit
def own_rows(M: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]


@triton.jit
def get(x: tl.tensor, i: tl.tensor, j: tl.tensor, rows: int, WIDTH: tl.constexpr) -> tl.tensor:
    """Zero outside the matrix."""
    return tl.load(x + i * WIDTH + j, (i < rows) & (j < WIDTH), 0.0)


@triton.jit
def put(x: tl.tensor, i: tl.tensor, j: tl.tensor, rows: int, WIDTH: tl.constexpr, values: tl.tensor) -> None:
    tl.store(x + i * WIDTH + j, values, (i < rows) & (j < WIDTH))


@triton.jit
def dropped(x: tl.tensor, i: tl.tensor, j: tl.tensor, seed: tl.tensor, bar: int, gain: float) -> tl.tensor:
    if seed is not None:
        x = tl.where(row_key(tl.load(seed), i) * col_key(j) >= bar, x * gain, 0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def reduce_partial_sums_kernel(
    Parts: tl.tensor,
    Outs: tl.tuple,
    sizes: tl.tuple,
    count: int,
    pitch: int,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    j, total = tl.program_id(0) * N + tl.arange(0, N), tl.zeros([M, N], tl.float32)
    for first in range(0, count, M):
        i = first + tl.arange(0, M)[:, None]
        total += tl.load(Parts + i.to(tl.int64) * pitch + j[None, :], i < count, 0.0)
    sums = tl.sum(total, 0)
    for k in tl.static_range(len(Outs)):
        tl.store(Outs[k] + j, sums, (j >= 0) & (j < sizes[k]))
        j -= sizes[k]


class Sums:
    """Sums over all rows, without atomics: each of `count` programs writes its part, and one launch adds up.

    Program n's part of outs[k] starts at parts[k] + n * pitch.
    """

    def __init__(self, outs: list[Tensor], count: int) -> None:
        self.outs, self.count, self.sizes = tuple(outs), count, tuple(x.numel() for x in outs)
        self.tile = (128, 32) if count > 4 else (4, 1024)
        self.programs = triton.cdiv(total := sum(self.sizes), self.tile[1])
        self.pitch = self.programs * self.tile[1]
        self.parts = outs[0].new_empty(count, self.pitch)[0, :total].split(self.sizes)

    def finish(self) -> None:
        launch(
            reduce_partial_sums_kernel,
            self.programs,
            self.parts[0],
            self.outs,
            self.sizes,
            self.count,
            self.pitch,
            *self.tile,
        )
