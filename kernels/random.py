"""Dropout bits from (seed, row, column). fastrec/ops/random.py is the specification.

An element is kept when `row_key * col_key >= threshold`, in int32.
"""

import triton
import triton.language as tl


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x21F0AAAD
    x ^= x >> 15
    x *= 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def row_key(seed: tl.tensor, row: tl.tensor) -> tl.tensor:
    mixed = _mix(_mix(row.to(tl.uint32) + seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    return mixed.to(tl.int32) | 1


@triton.jit
def col_key(col: tl.tensor) -> tl.tensor:
    return _mix(col.to(tl.uint32) + 1).to(tl.int32) | 1
