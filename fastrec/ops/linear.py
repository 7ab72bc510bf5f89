"""A linear layer together with the steps that a transformer block puts around it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import random
from fastrec.ops.dispatch import Launch, define_operator, fusable, may_hand_over, watched
from fastrec.ops.dropout import dropout
from fastrec.ops.layer_norm import layer_norm
from fastrec.ops.tensors import apply, check_shape, empty, first_order, matrix, native, rows

MAX_WEIGHTS = 1 << 16  # more fall out of the cache, and torch's blocked product wins
FEW = 128  # rows that repay neither laying out large weights, nor a backward pass with nothing to fuse


@define_operator(
    "linear_forward(Tensor x, Tensor weight, Tensor? bias, Tensor? gain, Tensor? shift, float eps,"
    " bool relu, Tensor? seed, float p, Tensor? residual) -> Tensor"
)
def _forward(launch: Launch, *inputs: Any) -> Tensor:
    x, weight = inputs[:2]
    launch(inputs, out := empty(x, x.shape[0], weight.shape[0]))
    return out


@define_operator(
    "linear_backward(Tensor dout, Tensor x, Tensor weight, Tensor? bias, Tensor? gain, Tensor? shift,"
    " float eps, Tensor? relu_out, Tensor? seed, float p) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
)
def _backward(launch: Launch, *args: Any) -> tuple[Tensor | None, ...]:
    grads = tuple([None if x is None else empty(x) for x in args[1:6]])
    launch(args[:3] + args[4:], *grads)  # The kernel does not read the bias.
    return grads


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: tuple[Tensor | None, Tensor | None, float] | None = None,
    relu: bool = False,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + dropout(relu(layer_norm(x) weight^T + bias)), where all but the product is optional.

    x: [..., ins]; weight: [outs, ins]; bias: [outs]; residual: [..., outs]; norm: (gain, shift, eps).
    """
    gain, shift, eps = norm or (None, None, 0.0)
    outs, ins = weight.shape[0], x.shape[-1]
    check_shape("weight", weight, outs, ins)
    check_shape("bias", bias, outs)
    if norm is not None:
        check_shape("gain", gain, ins)
        check_shape("shift", shift, ins)
    if residual is not None:
        check_shape("residual", residual, *x.shape[:-1], outs)

    fits = 0 < outs * ins <= MAX_WEIGHTS and (norm is None or (gain is not None and shift is not None))
    optional, light = may_hand_over(x), norm is None and not dropout_p
    if optional and light and (ins == 1 or native(x)):
        fits = False
    if few := optional and x.numel() < FEW * ins:
        bare = light and residual is None and not relu
        fits = fits and outs * ins <= MAX_WEIGHTS // 4 and not (bare and torch.is_grad_enabled())
    if not (fits and fusable(x, weight, bias, gain, shift, residual, half=True)):
        if norm:
            x = F.layer_norm(x, (ins,), *norm) if few else layer_norm(x, *norm)
        y = F.linear(x, weight, bias)
        y = apply_relu(y) if relu else y
        y = dropout(y, dropout_p) if dropout_p else y
        return y if residual is None else residual + y

    parameters = [None if t is None else rows(t) for t in (weight, bias, gain, shift)]
    # Backward reads the ReLU's signs from the output, where a residual would hide them.
    added = None if relu or residual is None else matrix(residual.view_as(x) if residual is x else residual)
    seed = random.draw_seed(dropout_p, x)
    out = apply(_Linear, matrix(x), *parameters, eps, relu, seed, dropout_p, added)
    out = out if x.ndim == 2 else out.view(*x.shape[:-1], outs)
    return residual + out if relu and residual is not None else out


def apply_relu(y: Tensor) -> Tensor:
    """ReLU of a new result of F.linear, in place where that is safe and faster.

    Selective checkpointing may have cached `y`, and changing a view in place costs a copy in backward.
    """
    return y.relu_() if y.ndim == 2 and not watched() else y.relu()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, weight, bias, gain, shift, ctx.eps, relu, seed, ctx.p, residual = args
        out = _forward(*args)
        ctx.save_for_backward(x, weight, bias, gain, shift, out if relu else None, seed)
        ctx.has_residual = residual is not None
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("linear")
        *inputs, relu_out, seed = ctx.saved_tensors
        grads = _backward(rows(dout), *inputs, ctx.eps, relu_out, seed, ctx.p)
        return *grads, None, None, None, None, dout if ctx.has_residual else None
