"""Layer normalisation of narrow rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import MAX_TRITON_WIDTH, Launch, define_operator, fusable, may_hand_over, on_triton
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, check_shape, empty, first_order, matrix, rows, shaped

FEW = 512  # rows that do not repay a backward pass of our own


@define_operator(
    "layer_norm_forward(Tensor x, Tensor gain, Tensor shift, float eps) -> Tensor", triton="norm"
)
def _forward(launch: Launch, *inputs: Any) -> Tensor:
    launch(inputs, out := empty(inputs[0]))
    return out


@define_operator(
    "layer_norm_backward(Tensor dout, Tensor x, Tensor gain, float eps) -> (Tensor, Tensor, Tensor)",
    triton="norm",
)
def _backward(launch: Launch, dout: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, ...]:
    grads = empty(x), empty(gain), empty(gain)
    launch((dout, x, gain, eps), *grads)
    return grads


def layer_norm(x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float = 1e-5) -> Tensor:
    """gain (x - mean) / sqrt(variance + eps) + shift. x: [..., width]; gain, shift: [width]."""
    width = x.shape[-1]
    check_shape("gain", gain, width)
    check_shape("shift", shift, width)
    # Only in training: served scores must not round differently in a small batch.
    small = torch.is_grad_enabled() and may_hand_over(x) and x.numel() < FEW * width
    fits = fusable(x, gain, shift) or (width <= MAX_TRITON_WIDTH and on_triton(x, gain, shift))
    if (
        small
        or gain is None
        or shift is None
        or not (fits and is_verified("layer_norm", x, gain, shift, dim=width))
    ):
        return F.layer_norm(x, (width,), gain, shift, eps)
    return shaped(apply(_LayerNorm, matrix(x), rows(gain), rows(shift), eps), x)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return _forward(x, gain, shift, eps)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("layer_norm")
        return *_backward(rows(dout), *ctx.saved_tensors, ctx.eps), None
