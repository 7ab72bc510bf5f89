"""Dropout bits as a function of (seed, row, column): the specification for the C++ and Triton copies.

A row and a column each get a well-mixed odd 32-bit key, and an element is kept when their product, read as
a signed integer, reaches a threshold. So a kernel pays one multiply and one compare for each element, in
any order, and backward makes the same mask again instead of loading it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrec.kernels.rate import rescale, threshold

_MASK = 2**32 - 1
_supplied_seeds: ContextVar[Tensor | None] = ContextVar("supplied_seeds", default=None)


def draw_seed(p: float, like: Tensor, count: int = 1) -> Tensor | None:
    """A seed from torch's generator, or None for no dropout. It stays on the device, for CUDA graphs.

    On a CPU, `count` seeds are those of as many calls. On a GPU they are not: see `supply_seeds`.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must lie between 0 and 1, got {p}")
    if p == 0:
        return None
    if is_dynamo_compiling() or (remaining := _supplied_seeds.get()) is None:
        return torch.randint(2**63 - 1, size=(count,), device=like.device)
    _supplied_seeds.set(remaining[count:])
    return remaining.narrow(0, 0, count)


@contextmanager
def supply_seeds(seeds: Tensor | None) -> Iterator[None]:
    """Within the block, this thread's calls of `draw_seed` consume `seeds` [n] instead of the generator."""
    token = _supplied_seeds.set(seeds)
    try:
        yield
    finally:
        _supplied_seeds.reset(token)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device`, and afterwards gives the caller's state back."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Unlike torch.manual_seed, it is quick and leaves other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def mix(x: Tensor) -> Tensor:
    """A bijection on 32-bit integers, held in int64."""
    for factor in (0x21F0AAAD, 0x735A2D97):
        x = ((x & _MASK) * factor) & _MASK
        x = x ^ (x >> 15)
    return x


def keep(seed: Tensor, rows: Tensor, cols: int, p: float) -> Tensor:
    """Which of the first `cols` elements of each of `rows` are kept: bool [*rows.shape, cols]."""
    row_keys = mix(mix(rows + (seed[0] & _MASK)) ^ (seed[0] >> 32)) | 1
    col_keys = mix(torch.arange(1, cols + 1, device=rows.device)) | 1
    return row_keys.int()[..., None] * col_keys.int() >= threshold(p)


def drop(x: Tensor, seed: Tensor | None, p: float, rows: Tensor | None = None) -> Tensor:
    """Dropout of x [..., cols]. `rows` [...] numbers its rows; by default they count up from 0."""
    if seed is None:
        return x
    if rows is None:
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
    return torch.where(keep(seed, rows, x.shape[-1], p), x * rescale(p), 0)
