"""Dropout that stores no mask."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops import random
from fastrec.ops.dispatch import Launch, define_operator, may_hand_over, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, check_floats, empty, matrix

LEAST = 1 << 12  # elements whose mask is not worth a backward pass of our own


@define_operator("dropout(Tensor x, Tensor seed, float p) -> Tensor", triton="dropout")
def _apply_dropout(launch: Launch, x: Tensor, seed: Tensor, p: float) -> Tensor:
    # The result is no view: a caller who adds to it in place would pay for a copy in backward.
    out = empty(x)
    launch((matrix(x), seed, p), out if out.ndim == 2 else matrix(out))
    return out


def dropout(x: Tensor, p: float) -> Tensor:
    """Zeroes each element of `x` with probability `p`, and divides the others by 1 - p."""
    check_floats(x=x)
    seed = random.draw_seed(p, x)
    if seed is None or x.numel() == 0:
        return x
    if route(x, triton=True) == "reference" or not is_verified("dropout", x):
        return random.drop(matrix(x), seed, p).view_as(x)
    if may_hand_over(x) and x.requires_grad and torch.is_grad_enabled() and x.numel() < LEAST:
        return x * _apply_dropout(torch.ones_like(x), seed, p)
    return apply(_Dropout, x, seed, p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, p: float) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.p = p
        return _apply_dropout(x, seed, p)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return apply(_Dropout, dout, *ctx.saved_tensors, ctx.p), None, None
