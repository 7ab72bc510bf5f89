"""Removing from a vector its component along another."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, may_hand_over, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import (
    apply,
    check_broadcast,
    distinct,
    empty,
    first_order,
    matrix,
    promoted,
    widened,
)

LONG = 1 << 12  # rows of one element, down which torch runs with whole vectors


@define_operator("orthogonal_project_forward(Tensor x, Tensor direction, float eps) -> Tensor", cuda=True)
def _forward(launch: Launch, x: Tensor, direction: Tensor, eps: float) -> Tensor:
    # Flattened in here, where a view is no step for autograd.
    launch((matrix(x), matrix(direction), eps), matrix(out := empty(x)))
    return out


@define_operator(
    "orthogonal_project_backward(Tensor dout, Tensor x, Tensor direction, float eps) -> (Tensor, Tensor)",
    cuda=True,
)
def _backward(
    launch: Launch, dout: Tensor, x: Tensor, direction: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    dx, ddirection = empty(dout), empty(dout)
    launch((matrix(dout), matrix(x), matrix(direction), eps), matrix(dx), matrix(ddirection))
    return dx, ddirection


def orthogonal_project(x: Tensor, direction: Tensor, eps: float = 1e-12) -> Tensor:
    """x - (x.d) / max(d.d, eps) d, so a direction of zero changes nothing.

    x: [..., width]; direction: the same, or with leading dimensions that broadcast to those of x.
    """
    x, direction = promoted(x=x, direction=direction)
    if not eps > 0:
        raise ValueError(f"eps must be positive, got {eps}")
    eps = eps if x.dtype == torch.float64 else max(eps, torch.finfo(torch.float32).tiny)
    if direction.shape != (shape := x.shape) or not shape:
        if not shape or direction.shape[-1:] != shape[-1:]:
            raise ValueError(
                f"x and direction must have one width, got {list(shape)}, {list(direction.shape)}"
            )
        check_broadcast("direction", direction, *shape)
        direction = direction.expand(shape)
    column = may_hand_over(x) and shape[-1] == 1 and x.numel() >= LONG
    has_kernel = not column and route(x, cuda=True) != "reference" and x.numel() > 0
    if not (has_kernel and is_verified("orthogonal_project", x, direction)):
        return reference(widened(x), widened(direction), eps).to(x.dtype)
    return apply(_Project, *distinct(x, direction), eps)


def reference(x: Tensor, d: Tensor, eps: float) -> Tensor:
    return x - (x * d).sum(-1, keepdim=True) / (d * d).sum(-1, keepdim=True).clamp(min=eps) * d


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, direction: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, direction)
        ctx.eps = eps
        return _forward(x, direction, eps)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("orthogonal_project")
        return *_backward(dout, *ctx.saved_tensors, ctx.eps), None
