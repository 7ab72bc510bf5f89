"""Adam's step for many small tensors in one launch.

torch's gives a block of threads 65,536 elements, so a small model leaves most of a GPU idle.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.rows import launch

N = tl.constexpr(512)
GROUP = 32  # tensors in a launch, whose arguments may take 4 KB


@triton.jit
def adam_kernel(
    Each: tl.tuple, lr: float, log1: float, log2: float, rate1: float, rate2: float, eps: float
) -> None:
    """Each: (weight, gradient, steps, squares, means, bytes). Betas come as their logs, and 1 less them."""
    first = tl.program_id(0).to(tl.int64) * N
    Weight, Grad, Steps, Square, Mean = Each[0][:5]
    size = tl.cast(Each[0][5], tl.int64) // 4
    for k in tl.static_range(1, len(Each)):
        if first >= size:
            first -= tl.cdiv(size, N) * N
            Weight, Grad, Steps, Square, Mean = Each[k][:5]
            size = tl.cast(Each[k][5], tl.int64) // 4
    at, steps = first + tl.arange(0, N), tl.load(Steps)
    grad, mean, square = (
        tl.load(Grad + at, at < size),
        tl.load(Mean + at, at < size),
        tl.load(Square + at, at < size),
    )
    mean += rate1 * (grad - mean)
    square += rate2 * (grad * grad - square)
    scale = tl.sqrt_rn(square / (1 - tl.exp(log2 * steps))) + eps
    tl.store(
        Weight + at,
        tl.load(Weight + at, at < size) - lr / (1 - tl.exp(log1 * steps)) * mean / scale,
        at < size,
    )
    tl.store(Mean + at, mean, at < size)
    tl.store(Square + at, square, at < size)


def adam(each: list[tuple[Tensor, ...]], lr: float, betas: tuple[float, float], eps: float) -> None:
    """each: contiguous float32 (weight, gradient, steps, squares, means)."""
    torch._foreach_add_([own[2] for own in each], 1)
    rates = *map(math.log, betas), *(1 - beta for beta in betas)
    for first in range(0, len(each), GROUP):
        group = each[first : first + GROUP]
        programs = sum(triton.cdiv(own[0].numel(), N.value) for own in group)
        # In bytes, because Triton would make a constant of a size of 1.
        launch(adam_kernel, programs, tuple((*own, own[0].nbytes) for own in group), lr, *rates, eps)
