"""Training batches for next-item prediction."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastrec.data.negatives import sampler_for
from fastrec.data.plan import Plan, Planned, send
from fastrec.data.spans import Spans, runs
from fastrec.data.unseen import Seed, derive, uniform
from fastrec.settings import Settings

ROOM = 0.25  # the share of a GPU's free memory that the log may take
BULK = 1 << 14  # tokens of small batches that are made at once
FILLED_BULK = 1 << 22  # tokens, events and cells of `since` of filled batches that are made at once
SLACK = 1.03  # of a budget over the largest piece so far, so that later epochs seldom raise it


class Batches(Planned):
    """One window of every user with something to predict, in a new order each epoch.

    A batch is (items, ages, offsets, users, targets, *negatives). The windows are packed by `offsets`, and
    items, ages, users and targets have a row for each token. Its age is how many tokens of its window
    follow. With `skip_seen`, the `exclude` of `ops.linear_cross_entropy` comes last.

    With `fixed`, every batch is filled up to one budget: with empty windows, and past `offsets[-1]` with
    repeats of its own tokens, which touch no further row of a table.
    """

    def __init__(
        self, train: Spans, popularity: Tensor, settings: Settings, device: torch.device, fixed: bool = False
    ) -> None:
        inputs = train._replace(ends=train.ends - 1)
        self.lengths = inputs.lengths  # on the host, which needs the shapes
        self.sizes, self.num_items = self.lengths.clamp(max=settings.max_len), len(popularity)
        self.rows = (self.sizes > 0).nonzero()[:, 0]
        if not len(self.rows):
            raise ValueError("no user has two events to train on, so there is no next item to learn")
        self.settings, self.device, self.fixed = settings, device, fixed
        self.home = device if fits(train, device) else torch.device("cpu")
        self.inputs, self.sampler = inputs.to(self.home), sampler_for(settings, train, popularity, self.home)
        self.budget = 0, 0  # tokens, and events of the whole histories

    def build(self, plan: Plan) -> Iterator[tuple[Any, ...]]:
        windows, sizes = self._windows(plan.seed), (plan.sums(self.sizes), plan.sums(self.lengths))
        if self.fixed:
            batches = self._all_filled(plan, windows, sizes)
        elif self.device.type == "cpu" and self.settings.loss in ("bce", "softmax") and not self._skips:
            batches = self._in_bulk(plan, windows, sizes[0])
        else:
            plan = plan._replace(order=send(plan.order, self.home))
            batches = (
                self._batch(windows.take(users), users, plan.seed, derive(plan.seed, step), *counts)
                for (step, users), *counts in zip(plan.pieces(), *(x.tolist() for x in sizes), strict=True)
            )
        return batches if self.home == self.device else (send(batch, self.device) for batch in batches)

    def _windows(self, seed: int) -> Spans:
        inputs, length = self.inputs, self.settings.max_len
        if self.settings.windows == "any":
            # A window may overhang either end and is pushed back in, or the ends would seldom be trained on.
            room = (inputs.lengths - length).clamp(min=0)
            users = torch.arange(len(room), device=self.home)
            back = (uniform(seed, users, room + length) - length // 2).clamp(min=0).minimum(room)
            inputs = inputs._replace(ends=inputs.ends - back)
        return inputs.last(length)

    def _in_bulk(self, plan: Plan, windows: Spans, sizes: Tensor) -> Iterator[tuple[Any, ...]]:
        """A small batch costs as much as its calls. Where all follows from the tokens, many share those."""
        pieces = [users for _, users in plan.pieces()]
        for run in runs(sizes, BULK):
            users, counts, end = torch.cat(pieces[run]), sizes[run].tolist(), 0
            bulk = self._batch(windows.take(users), users, plan.seed, of_step=0, tokens=sum(counts), events=0)
            items, ages, offsets, *rest = bulk
            for piece, *own in zip(
                pieces[run], *(x.split(counts) for x in (items, ages, *rest)), strict=True
            ):
                bounds = offsets[end : (end := end + len(piece)) + 1]
                yield *own[:2], bounds - bounds[0], *own[2:]

    def _all_filled(self, plan: Plan, windows: Spans, sizes: tuple[Tensor, ...]) -> Iterator[tuple[Any, ...]]:
        """A piece follows from one row of a table. Having one shape, many are made by the same launches."""
        most = int(sizes[0].max()), int(sizes[1].max()) * self._skips
        if most[0] > self.budget[0] or most[1] > self.budget[1]:  # whole histories vary far more
            self.budget = max(self.budget[0], int(most[0] * SLACK)), max(self.budget[1], 2 * most[1])
        places = plan.starts[:, None] + torch.arange(int((plan.ends - plan.starts).max()))
        users = plan.order[places.clamp(max=len(plan.order) - 1)].where(places < plan.ends[:, None], -1)
        seeds = torch.tensor([[derive(plan.seed, step)] for step in plan.steps.tolist()])

        def fill(users: Tensor, step: Tensor) -> tuple[Any, ...]:
            return self._batch(_take(windows, users), users, plan.seed, step, *self.budget)

        columns = self.num_items if self.settings.loss == "softmax" else self.settings.negatives
        each = sum(self.budget) + self.settings.negatives + self._skips * users.shape[1] * columns
        for tickets in send(torch.cat([seeds, users], 1), self.home).split(max(FILLED_BULK // each, 1)):
            stacks, tree = tree_flatten(torch.vmap(fill)(tickets[:, 1:], tickets[:, 0]))
            for leaves in zip(*stacks, strict=True):
                yield tree_unflatten(leaves, tree)

    def _batch(
        self, windows: Spans, users: Tensor, of_epoch: int, of_step: Seed, tokens: int, events: int
    ) -> tuple[Any, ...]:
        locate: Any = _locate_around if self.fixed else Spans.locate
        rows, index, offsets = locate(windows, tokens)
        owners, following = users.index_select(0, rows), index + 1
        items, targets = (windows.values.index_select(0, at) for at in (index, following))
        ages = windows.ends.index_select(0, rows) - following
        drawn = self.sampler(of_epoch, of_step, owners, index)
        if not self._skips:
            return items, ages, offsets, owners, targets, *drawn
        # For each user and item, the token from which on it is seen, also if that was before the window.
        which, at, _ = locate(_take(self.inputs, users), events)
        columns, firsts = windows.values[at], at + (offsets[:-1] - windows.starts)[which]
        if drawn:
            places = torch.searchsorted(drawn[0], columns).clamp(max=len(drawn[0]) - 1)
            columns, firsts = places, firsts.where(drawn[0][places] == columns, tokens)
        width = len(drawn[0]) if drawn else self.num_items
        since = rows.new_full((len(users) * width,), tokens)
        since.scatter_reduce_(0, which * width + columns, firsts, "amin")
        return items, ages, offsets, owners, targets, *drawn, (rows, since.view(-1, width))

    @property
    def _skips(self) -> bool:
        return self.settings.skip_seen and self.settings.loss in ("softmax", "sampled")


def fits(train: Spans, device: torch.device) -> bool:
    """Whether the log, and as much again for its sampler, may lie on the device."""
    return device.type != "cuda" or 2 * train.values.nbytes < ROOM * torch.cuda.mem_get_info(device)[0]


def _take(spans: Spans, rows: Tensor) -> Spans:
    """Row -1 is empty."""
    spans = spans.take(rows)
    return spans._replace(ends=spans.ends.where(rows >= 0, spans.starts))


def _locate_around(spans: Spans, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `Spans.locate`, but after the last element it begins again, until there are `total`."""
    offsets = F.pad(spans.lengths.cumsum(0), (1, 0))
    places = torch.arange(total, device=offsets.device) % offsets[-1]
    rows = torch.searchsorted(offsets, places, right=True) - 1
    return rows, places + (spans.starts - offsets[:-1])[rows], offsets
