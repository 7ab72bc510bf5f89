"""out[ids[i, n]] += factor factors[i, n] dropout(x)[i]: the gradient of a table that was read by id.

Sorting the ids takes a dozen launches, and atomic sums of floats differ from run to run. So the terms are
added as 64-bit integers, whose sum has no order. Their unit follows from the largest term: with a million
terms it is 2^-41 of that. One term that is not finite makes all of `out` NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.rate import rescale, threshold
from fastrec.kernels.rows import dropped, get, launch, own_rows, tiling

TILE = 1024  # elements
PEAKS = tl.constexpr(256)  # programs, at most, that look for the largest term
COUNTS = ["rows", "items", "size", "bar", "peaks", "room"]  # never compiled in


@triton.jit(do_not_specialize=COUNTS)
def scatter_init_kernel(
    X: tl.tensor, Factors: tl.tensor, Sums: tl.tensor, Peaks: tl.tensor, size: int, rows: int,
    PICKS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Clears the sums. Peaks are compared as integers, among which NaN is the largest."""
    for block in range(tl.program_id(0), tl.cdiv(size, M * K), tl.num_programs(0)):
        at = block * M * K + tl.arange(0, M * K)
        tl.store(Sums + at, 0, at < size)
    peak = tl.zeros([M, K], tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(rows, M), tl.num_programs(0)):
        i = tl.cast(block, tl.int64) * M + tl.arange(0, M)[:, None]
        x = get(X, i, tl.arange(0, K)[None, :], rows, WIDTH)
        for pick in range(PICKS):
            term = x if Factors is None else x * tl.load(Factors + i * PICKS + pick, i < rows, 0.0)
            peak = tl.maximum(peak, term.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.store(Peaks + tl.program_id(0), tl.max(peak))


@triton.jit
def _power(Peaks: tl.tensor, peaks: int, room: int) -> tl.tuple:
    """The power of two that brings every term below 2^room, and whether all are finite."""
    at = tl.arange(0, PEAKS)
    exponent = tl.max(tl.load(Peaks + at, at < peaks, 0)) >> 23
    return (tl.minimum(room + 253 - exponent, 253) << 23).to(tl.float32, bitcast=True), exponent < 255


@triton.jit(do_not_specialize=COUNTS)
def scatter_add_kernel(
    X: tl.tensor, Factors: tl.tensor, Ids: tl.tensor, Sums: tl.tensor, Peaks: tl.tensor,
    seed: tl.tensor, bar: int, items: int, peaks: int, room: int, rows: int,
    PICKS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j = own_rows(M), tl.arange(0, K)[None, :]
    x, power = dropped(get(X, i, j, rows, WIDTH), i, j, seed, bar, 1.0), _power(Peaks, peaks, room)[0]
    for pick in range(PICKS):
        ids = tl.load(Ids + i * PICKS + pick, i < rows, -1)
        term = x if Factors is None else x * tl.load(Factors + i * PICKS + pick, i < rows, 0.0)
        counts = (ids >= 0) & (ids < items) & (j < WIDTH) & (term != 0)
        tl.atomic_add(Sums + ids * WIDTH + j, (term * power).to(tl.int64), counts, sem="relaxed")


@triton.jit(do_not_specialize=COUNTS)
def scatter_finalize_kernel(
    Sums: tl.tensor, Peaks: tl.tensor, Out: tl.tensor, factor: float, size: int, peaks: int, room: int,
    N: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * N + tl.arange(0, N)
    power, finite = _power(Peaks, peaks, room)
    sums = tl.load(Sums + at, at < size).to(tl.float32) / power * factor
    tl.store(Out + at, tl.where(finite, sums, float("nan")), at < size)


def scatter(
    out: Tensor, ids: Tensor, x: Tensor, factors: Tensor | None,
    factor: float = 1.0, seed: Tensor | None = None, p: float = 0.0,
) -> None:  # fmt: skip
    """All are contiguous. Ids out of range add nothing."""
    size, room, (programs, sizes) = out.numel(), 62 - ids.numel().bit_length(), tiling(x, TILE)
    ends = triton.cdiv(size, TILE)
    begins = min(max(programs, ends), PEAKS.value)
    sums, peaks = ids.new_empty(size), ids.new_empty(begins, dtype=torch.int32)
    sizes["PICKS"] = ids.numel() // len(x)
    launch(scatter_init_kernel, begins, x, factors, sums, peaks, size, **sizes)
    launch(
        scatter_add_kernel,
        programs,
        x,
        factors,
        ids,
        sums,
        peaks,
        seed,
        threshold(p),
        len(out),
        begins,
        room,
        **sizes,
    )
    launch(scatter_finalize_kernel, ends, sums, peaks, out, factor * rescale(p), size, begins, room, TILE)
