"""Losses for next-item prediction, as means over tokens.

states: [tokens, dim]; table: [items, dim]; targets: [tokens]. The further tensors are what the loss's
sampler in `fastrec.data.negatives` draws. With `sparse`, the table's gradient holds only the rows in use.
`counted` [tokens] says which are no filler, where some are.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import ops
from fastrec.ops.bce import mean, pair_bce

CALIBRATION = 0.75  # gBCE's t
IGNORED = -100

Counted = Tensor | None
Seen = tuple[Tensor, Tensor] | None  # the items that each token's softmax leaves out


def bce(
    states: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor,
    real: Tensor,
    *,
    sparse: bool,
    counted: Counted = None,
) -> Tensor:
    """The SASRec paper's: binary cross-entropy with one negative for each token."""
    picks = torch.stack([targets, negatives], 1)
    return pair_bce(ops.gather_dot(states, table, picks, sparse=sparse), real, counted)


def gbce(
    states: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor,
    counts: Tensor,
    *_: Tensor,
    sparse: bool,
    size: int | None = None,
    counted: Counted = None,
) -> Tensor:
    """BCE with many negatives, and the positive's sigmoid ** beta: Petrov and Macdonald, RecSys 2023.

    All scores are lowered by the log-odds of a positive. That changes no ranking, and spares the model many
    steps of pushing every score down. `size` is the catalogue's, where `table` is only a part of it.
    """
    alpha = min(len(negatives) / max((size or len(table)) - 1, 1), 1)
    beta = 1 - CALIBRATION * (1 - alpha)
    prior = math.log(beta / len(negatives))
    positive = ops.gather_dot(states, table, targets[:, None], sparse=sparse) + prior
    scores = states @ F.embedding(negatives, table, sparse=sparse).T + prior
    negative = F.softplus(scores).masked_fill(negatives == targets[:, None], 0) @ counts
    return mean(beta * F.softplus(-positive[:, 0]) + negative, counted) / (len(negatives) + 1)


def softmax(
    states: Tensor,
    table: Tensor,
    targets: Tensor,
    seen: Seen = None,
    *,
    sparse: bool,
    counted: Counted = None,
) -> Tensor:
    """Cross-entropy over the whole catalogue."""
    return ops.linear_cross_entropy(states, table, _without_filler(targets, counted), exclude=seen)


def sampled(
    states: Tensor,
    table: Tensor,
    targets: Tensor,
    negatives: Tensor,
    counts: Tensor,
    expected: Tensor,
    seen: Seen = None,
    *,
    sparse: bool,
    counted: Counted = None,
) -> Tensor:
    """Softmax whose sum over the other items is estimated, without bias, from the negatives."""
    positive = ops.gather_dot(states, table, targets[:, None], sparse=sparse)[:, 0]
    at = torch.searchsorted(negatives, targets).clamp_(max=len(negatives) - 1)
    same = _without_filler(at.where(negatives[at] == targets, -1), counted)
    weight, bias = F.embedding(negatives, table, sparse=sparse), (counts / expected).log()
    return ops.linear_cross_entropy(states, weight, same, bias=bias, target_logit=positive, exclude=seen)


def _without_filler(targets: Tensor, counted: Counted) -> Tensor:
    return targets if counted is None else targets.where(counted, IGNORED)


LOSSES: dict[str, Callable[..., Tensor]] = {"bce": bce, "gbce": gbce, "softmax": softmax, "sampled": sampled}
