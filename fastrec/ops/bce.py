"""Binary cross-entropy of a positive and a negative score for each token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, on_triton
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, check_shape, empty, first_order


@define_operator("pair_bce(Tensor scores, Tensor real, Tensor? counted) -> (Tensor, Tensor)", triton="bce")
def _compute_loss(launch: Launch, *inputs: Any) -> tuple[Tensor, Tensor]:
    """Returns the loss and its gradient for the scores."""
    launch(inputs, loss := inputs[0].new_empty(()), dscores := empty(inputs[0]))
    return loss, dscores


def pair_bce(scores: Tensor, real: Tensor, counted: Tensor | None) -> Tensor:
    """The mean over the `counted` tokens. scores: [tokens, 2]; real: [tokens], if the negative exists."""
    check_shape("real", real, len(scores))
    check_shape("counted", counted, len(scores))
    if on_triton(scores) and is_verified("pair_bce", scores, padded=counted is not None):
        counted = None if counted is None else counted.contiguous()
        return apply(_Loss, scores.contiguous(), real.contiguous(), counted)
    positive, negative = scores.unbind(1)
    return -mean(F.logsigmoid(positive) + F.logsigmoid(-negative) * real, counted)


def mean(losses: Tensor, counted: Tensor | None) -> Tensor:
    return losses.mean() if counted is None else losses.where(counted, 0).sum() / counted.sum()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, *masks: Any) -> Tensor:
        loss, dscores = _compute_loss(scores, *masks)
        ctx.save_for_backward(dscores)
        return loss

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("the bce loss")
        return ctx.saved_tensors[0] * dout, None, None
