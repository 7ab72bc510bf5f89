"""Metrics of click probabilities, and the additive baseline that they are shown beside."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data.impressions import Shown
from fastrec.data.scratch import MEMORY
from fastrec.data.spans import Spans

PRIOR, USER_PRIOR = 10, 5  # imagined rows without a residual, which steady a mean of few


def click_metrics(probabilities: Tensor, clicks: Tensor, users: Tensor) -> dict[str, float]:
    """`user_auc` is weighted by impressions, over the users with both labels; absent if there is none."""
    p = probabilities.double()
    metrics = {"auc": _auc(p, clicks, torch.zeros_like(users)), "user_auc": _auc(p, clicks, users)}
    metrics["log_loss"] = -p.where(clicks, 1 - p).clamp(min=1e-7).log().mean()
    metrics["calibration"] = p.sum() / clicks.sum()
    return {name: value.item() for name, value in metrics.items() if name != "user_auc" or value.isfinite()}


def beside_additive(
    probabilities: Tensor, index: Tensor, every: Shown, clicks: Tensor, known: Tensor, context: list[Spans]
) -> dict[str, float]:
    """The metrics of the events at `index`, and those of the baseline that is fitted to the `known` ones."""
    events, rest = torch.arange(len(clicks) + 1), (clicks[index], every.users[index])
    columns = [*context, Spans(every.items, events[:-1], events[1:])]
    theirs = click_metrics(additive(clicks, known, columns, every.starts, every.ends)[index], *rest)
    return click_metrics(probabilities, *rest) | {f"baseline_{name}": x for name, x in theirs.items()}


def _auc(scores: Tensor, clicks: Tensor, groups: Tensor) -> Tensor:
    """By the clicks' ranks within each group. A tie counts half, as does NaN."""
    keys = groups * len(scores) + scores.nan_to_num(0.5).unique(return_inverse=True)[1]
    _, which, ties = keys.unique(return_inverse=True, return_counts=True)
    sizes, hits = groups.bincount().double(), groups.bincount(clicks.double())
    ranks = (ties.cumsum(0) - (ties.double() - 1) / 2)[which] - (sizes.cumsum(0) - sizes)[groups]
    pairs = hits * (sizes - hits)
    aucs = (groups.bincount(ranks * clicks) - hits * (hits + 1) / 2) / pairs
    return (aucs * sizes)[pairs > 0].sum() / sizes[pairs > 0].sum()


def additive(clicks: Tensor, known: Tensor, columns: Iterable[Spans], starts: Tensor, ends: Tensor) -> Tensor:
    """For every event: the click rate, plus the mean residual of its codes in each column in turn, plus that
    of the user's events from `starts` to `ends`, which roll forward. Only `known` events count for the codes.
    """
    guess = clicks[known].double().mean().repeat(len(clicks))
    for column in columns:
        sums, counts = guess.new_zeros(2, int(column.values.max()) + 1)
        for run, rows, codes in _cells(column):
            counted = known[run][rows].double()
            sums.index_add_(0, codes, (clicks[run].double() - guess[run])[rows] * counted)
            counts.index_add_(0, codes, counted)
        effects = sums / (counts + PRIOR)
        for run, rows, codes in _cells(column):
            lengths = column.take(run).lengths
            guess[run] += rows.bincount(effects[codes], len(lengths)) / lengths
    sums = F.pad(guess, (1, 0)).neg_()
    sums[1:].add_(clicks).cumsum_(0)
    for run in MEMORY.blocks(len(guess)):
        guess[run] += (sums[ends[run]] - sums[starts[run]]) / (ends[run] - starts[run] + USER_PRIOR)
    return guess.clamp_(0.01, 0.99)


def _cells(column: Spans) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each run of events, with its codes and their rows in it."""
    for run in column.runs():
        rows, index, _ = column.take(run).locate()
        yield run, rows, column.values[index]
