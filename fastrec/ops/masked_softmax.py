"""A softmax over the positions that a mask keeps."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, autocasting, check_broadcast, check_floats, empty, first_order, widened

MAX_DIMS = 8  # of a mask that reaches a kernel


@define_operator("masked_softmax_forward(Tensor x, Tensor mask, int dim) -> Tensor", triton="softmax")
def _forward(launch: Launch, *inputs: Any) -> Tensor:
    launch(inputs, out := empty(inputs[0]))
    return out


@define_operator("masked_softmax_backward(Tensor dout, Tensor out, int dim) -> Tensor", triton="softmax")
def _backward(launch: Launch, *inputs: Any) -> Tensor:
    launch(inputs, dx := empty(inputs[0]))
    return dx


def masked_softmax(x: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """The softmax of `x` along `dim`, over the positions where `mask` is True, and zero at the others.

    mask: bool, and it broadcasts to the shape of x. A score of -inf counts as masked, and a row with
    nothing kept is all zeros.
    """
    check_floats(x=x)
    if (kind := getattr(mask, "dtype", type(mask))) != torch.bool:
        raise ValueError(f"mask must be a tensor of bool, with True for what is kept, got {kind}")
    if not (x.is_cpu and mask.is_cpu) and mask.device != x.device:
        raise ValueError(f"mask must be on {x.device} with x, got {mask.device}")
    if not -max(x.ndim, 1) <= dim < max(x.ndim, 1):
        raise ValueError(f"dim {dim} is out of range for x of shape {list(x.shape)}")
    if mask.shape != x.shape:
        check_broadcast("mask", mask, *x.shape)
        mask = mask.expand(x.shape)
    if x.is_cuda and autocasting(x):  # as torch's softmax does
        x = widened(x)
    has_kernel = route(x, triton=True) != "reference" and x.numel() > 0 and 0 < x.ndim <= MAX_DIMS
    if not (has_kernel and is_verified("masked_softmax", x)):
        return reference(x, mask, dim)
    return apply(_MaskedSoftmax, x.contiguous(), mask, dim % x.ndim)


def reference(x: Tensor, mask: Tensor, dim: int) -> Tensor:
    hidden = ~mask | x.isneginf()
    scores = x.masked_fill(hidden, -torch.inf).masked_fill(hidden.all(dim, keepdim=True), 0)
    return scores.softmax(dim).masked_fill(hidden, 0)


class _MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, dim: int) -> Tensor:
        out = _forward(x, mask, dim)
        ctx.save_for_backward(out)
        ctx.dim = dim
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("masked_softmax")
        return _backward(dout.contiguous(), *ctx.saved_tensors, ctx.dim), None, None
