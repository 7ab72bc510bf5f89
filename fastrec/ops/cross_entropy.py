"""A linear layer and cross-entropy in one, without a matrix of logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import MAX_TRITON_WIDTH, Launch, define_operator, may_hand_over, route, watched
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import (
    apply,
    autocast,
    check_floats,
    check_shape,
    first_order,
    indices,
    matrix,
    native,
    rows,
    widened,
)

FEW = 2  # rows that leave the kernel's lanes too empty
BLOCK = 64  # rows whose logits the kernel would hold at once too
TINY = 1 << 13  # multiply-adds that do not repay a backward pass of our own


@define_operator(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor? target_logit, Tensor target,"
    " Tensor? groups, Tensor? since, int ignored, Tensor? factors, str reduction, bool needs_grad)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    triton="cross_entropy",
)
def _compute_loss(launch: Launch, *args: Any) -> tuple[Tensor | None, ...]:
    """Returns the losses, their reduction, the mean's factor, and the gradients of factors . losses."""
    hidden, weight, bias, _, target, *_, reduction, needs_grad = args
    losses = _floats(target)
    total = None if reduction == "none" else losses.new_empty(())
    mean_factor = losses.new_empty(()) if reduction == "mean" else None
    grads = [_floats(x) if needs_grad and x is not None else None for x in (hidden, weight, bias)]
    launch(args[:-2], losses, total, mean_factor, *grads)
    return losses, total, mean_factor, *grads


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    target_logit: Tensor | None = None,
    exclude: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """F.cross_entropy(F.linear(hidden, weight, bias), target), in float32 at least.

    hidden: [..., width]; weight: [items, width]; bias: [items]; target: [...].
    reduction: "mean" (over the targets that count, and 0 if there is none), "sum" or "none".
    target_logit: [...], for a sampled softmax. It replaces the logit of `target`, which is then -1 where
        the target is not among the items.
    exclude: (groups [...], since [groups, items]). The softmax of row i, counted through all of `...`, leaves
        out each item j but its target with since[groups[i], j] <= i: what a user has seen by then.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if torch._C._is_any_autocast_enabled():
        hidden, weight, bias = autocast(hidden), autocast(weight), None if bias is None else autocast(bias)
    check_floats(hidden=hidden, weight=weight, bias=bias)
    *shape, width = hidden.shape
    check_shape("weight", weight, items := max(weight.shape[0], 1), width)
    check_shape("bias", bias, items)
    target = indices("target", target, hidden)
    check_shape("target", target, *shape)
    plain = target_logit is None and exclude is None and len(shape) == 1
    if plain and may_hand_over(hidden) and _torch_wins(hidden, items) and not watched():
        labels = target.tolist()  # the kernel names a wrong one, and takes the mean of none as 0
        if min(labels) >= 0 and max(labels) < items and ignore_index not in labels:
            return F.cross_entropy(widened(F.linear(hidden, weight, bias)), target, reduction=reduction)
    given = groups = since = None
    if target_logit is not None:
        check_shape("target_logit", target_logit, *shape)
        wide = torch.promote_types(hidden.dtype, torch.float32)
        given = rows(target_logit.to(hidden.device, wide).flatten())
    if exclude is not None:
        check_shape("exclude's groups", exclude[0], *shape)
        check_shape("exclude's table", exclude[1], exclude[1].shape[0], items)
        groups, since = (indices("exclude", x, hidden) for x in exclude)
        groups = groups.view(-1)
    hidden, target = matrix(hidden), target if len(shape) == 1 else target.view(-1)

    has_kernel = route(hidden, triton=width <= MAX_TRITON_WIDTH) != "reference" and hidden.numel() > 0
    if not has_kernel or not is_verified(
        "linear_cross_entropy", hidden, weight, bias, given, dim=width, reduction=reduction,
        bias=bias is not None, target_logit=given is not None, exclude=exclude is not None,
    ):  # fmt: skip
        out = reference(hidden, weight, bias, given, target, groups, since, ignore_index)
        if reduction != "none":
            out = out.sum() if reduction == "sum" else out.sum() / (target != ignore_index).sum().clamp(min=1)
    else:
        inputs = hidden, rows(weight), None if bias is None else rows(bias), given
        wanted = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        out = apply(_Loss, reduction, wanted, *inputs, target, groups, since, ignore_index)
    return out.view(shape) if reduction == "none" else out


def _torch_wins(hidden: Tensor, items: int) -> bool:
    if not 0 < (count := hidden.shape[0]) <= BLOCK:
        return False
    if hidden.dtype is not torch.float32:
        return native(hidden)
    return count <= FEW or hidden.numel() * items <= TINY


def reference(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    given: Tensor | None,
    target: Tensor,
    groups: Tensor | None,
    since: Tensor | None,
    ignored: int,
) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    own = torch.arange(weight.shape[0], device=weight.device) == target[:, None]
    if groups is not None and since is not None:
        seen = F.embedding(groups, since) <= torch.arange(target.shape[0], device=target.device)[:, None]
        logits = logits.masked_fill(seen & ~own & (target != ignored)[:, None], -torch.inf)
    if given is None:
        return F.cross_entropy(logits, target, ignore_index=ignored, reduction="none")
    others = logits.masked_fill(own, -torch.inf)
    return torch.cat([given[:, None], others], 1).log_softmax(1)[:, 0].neg().where(target != ignored, 0)


def _floats(like: Tensor) -> Tensor:
    """Losses and gradients are float32, since sums can be large."""
    return torch.empty_like(like, dtype=torch.float32, memory_format=torch.contiguous_format)


def _run(inputs: Sequence[Any], factors: Tensor | None, reduction: str, needs_grad: bool) -> list[Any]:
    """Returns the outputs of `_compute_loss`, and then the gradient of `target_logit`."""
    outputs = _compute_loss(*inputs, factors, reduction, needs_grad)
    if not needs_grad or inputs[3] is None:
        return [*outputs, None]
    dgiven = torch.expm1(-outputs[0])
    return [*outputs, dgiven if factors is None else dgiven * factors]


class _Loss(torch.autograd.Function):
    """The gradients of a sum are known up to a factor, so forward makes them while it has the logits."""

    @staticmethod
    def forward(ctx: Any, reduction: str, wanted: bool, *inputs: Any) -> Tensor:
        ctx.ignored, ctx.summed = inputs[-1], reduction != "none"
        losses, total, *saved = _run(inputs, None, reduction, wanted and ctx.summed)
        ctx.save_for_backward(*(saved if ctx.summed else inputs[:-1]))
        return total if ctx.summed else losses

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("linear_cross_entropy")
        if ctx.summed:
            part, *grads = ctx.saved_tensors
            scale = dout if part is None else dout * part
        else:  # scaled to at most 1, so that half precision neither overflows nor underflows
            scale = dout.abs().max().clamp(min=1e-30)
            inputs = *ctx.saved_tensors, ctx.ignored
            grads = _run(inputs, (dout / scale).contiguous(), "none", True)[3:]
        return None, None, *[None if grad is None else grad * scale for grad in grads], None, None, None, None
