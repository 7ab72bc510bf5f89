"""Impressions as a click model takes them: each with the four kinds of feedback that came before it."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data.packed import Packed
from fastrec.data.plan import Plan, Planned, send
from fastrec.data.scratch import MEMORY, Room
from fastrec.data.spans import Spans
from fastrec.data.unseen import derive, uniform
from fastrec.settings import KINDS, RECENT, Settings

RUN = 8  # consecutive impressions that stay together in a batch, and so share most of their windows

Described = tuple[Tensor, Packed, Tensor]  # ids, feature codes and precomputed vectors


class Entities(NamedTuple):
    """Users or items. Id 0 stands for all that training never saw."""

    ids: Tensor
    features: Spans
    vectors: Spans  # each is one row of the values, whose width may be 0

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.ids.index_select(0, rows), self.features.take(rows), self.vectors.take(rows))

    def inputs(self) -> Described:
        return self.ids, self.features.packed(), self.vectors.values.index_select(0, self.vectors.starts)


class Windows(NamedTuple):
    """The distinct windows of one kind of feedback. Examples readers[w] to readers[w + 1] see window w."""

    items: Tensor  # of the events in any window; consecutive windows share theirs
    starts: Tensor  # where each window begins in `items`
    offsets: Tensor  # that would pack the windows end to end
    readers: Tensor
    total: int  # the last offset


class Examples(NamedTuple):
    users: Described  # each example's
    catalogue: Described  # the distinct items, to which all items below refer
    items: Tensor
    context: Packed
    windows: list[Windows]  # by kind
    counts: Tensor  # [examples, spans x kinds]: among the RECENT events, all, and those of the same item


class Shown(NamedTuple):
    """Impressions: `users` and `items` are rows of the entities, and each sees the events in its span."""

    users: Tensor
    items: Tensor
    context: Spans
    starts: Tensor
    ends: Tensor

    def take(self, rows: Tensor | slice, room: Room = MEMORY) -> Self:
        def of(x: Tensor) -> Tensor:
            if room is MEMORY or isinstance(rows, slice):
                return x[rows]
            return torch.from_numpy(room.apply(x.numpy().take, rows.numpy()))

        context = self.context._replace(starts=of(self.context.starts), ends=of(self.context.ends))
        return type(self)(of(self.users), of(self.items), context, of(self.starts), of(self.ends))


class Feedback:
    """Events by kind, so that a window is a run of `items`.

    `by_item` has item * span + place for each of those, ascending: two searches count an item in any run.
    """

    def __init__(
        self, items: Tensor, feedback: Tensor, users: Entities, catalogue: Entities, max_len: int,
        room: Room = MEMORY,
    ) -> None:  # fmt: skip
        click, like, dislike = feedback.numpy().T
        kinds = click, ~click, like, dislike
        self.users, self.catalogue, self.max_len = users, catalogue, max_len
        *firsts, total = accumulate(map(int, map(np.count_nonzero, kinds)), initial=0)
        by_kind, self.span = room.join((room.where(items.numpy(), kind) for kind in kinds), total), total + 1
        by_item = room.apply(lambda at, item: item * self.span + at, room.arange(total), by_kind, reuse=True)
        by_item.sort()
        # [events + 1, kinds]: where the events of each kind from this one on begin in `items`
        places = room.array((len(items) + 1) * len(kinds)).reshape(-1, len(kinds))
        for k, kind in enumerate(kinds):
            places[0, k], places[1:, k] = firsts[k], kind
        self.items, self.by_item, self.places = map(torch.from_numpy, (by_kind, by_item, places))
        self.places.cumsum_(0)
        self.recent = torch.tensor([*RECENT, len(items)])

    def window(self, start: Tensor, end: Tensor, kind: int) -> Tensor:
        """The items of one kind that an impression sees."""
        return self.items[self.places[start, kind] : self.places[end, kind]][-self.max_len :]

    def examples(self, shown: Shown) -> Examples:
        since = (shown.ends[:, None] - self.recent).maximum(shown.starts[:, None])
        firsts, ends = F.embedding(since, self.places), self.places.index_select(0, shown.ends)
        counts = ends[:, None] - firsts
        own = shown.items[:, None] * self.span
        before, until = (torch.searchsorted(self.by_item, own + at) for at in (firsts[:, -1], ends))
        is_known = shown.items[:, None] < len(self.catalogue.ids) - 1  # the last row is any unknown item
        windows = self._windows(ends.T, counts[:, -1].clamp(max=self.max_len).T)
        named = [shown.items, *(each.items for each in windows)]
        distinct, places = torch.cat(named).unique(return_inverse=True)
        items, *by_kind = places.split([len(x) for x in named])
        return Examples(
            self.users.take(shown.users).inputs(),
            self.catalogue.take(distinct).inputs(),
            items,
            shown.context.packed(),
            [each._replace(items=x) for each, x in zip(windows, by_kind, strict=True)],
            torch.cat([counts.flatten(1), (until - before) * is_known], 1),
        )

    def _windows(self, ends: Tensor, lengths: Tensor) -> list[Windows]:
        """For each kind, from where each example's window ends in `items` and its length."""
        windows = []
        for end, length in zip(ends.numpy(), lengths.numpy(), strict=True):
            end = end * (length > 0)  # so that an empty window is never taken for the previous user's
            (readers,) = np.diff(end, prepend=-1).nonzero()
            end, length = end[readers], length[readers]
            # A window that slides on from the one before it adds only its new events.
            step = np.diff(end, prepend=0)
            slides = (step > 0) & (step < length) & (np.diff(end - length, prepend=0) >= 0)
            new = np.where(slides, step, length)
            reach = new.cumsum()
            events = (end - reach).repeat(new) + np.arange(reach[-1])
            offsets, readers = np.append(0, length.cumsum()), np.append(readers, ends.shape[1])
            items, starts = self.items.numpy()[events], reach - length
            arrays = map(torch.from_numpy, (items, starts, offsets, readers))
            windows.append(Windows._make([*arrays, int(offsets[-1])]))
        return windows


class ImpressionBatches(Planned):
    """A batch is (examples, clicks, picks). picks: [kinds, examples], a random item of each window, or -1.

    It is made on the host: its shapes depend on which windows are shared, so a device would be waited for.
    """

    def __init__(
        self, feedback: Feedback, shown: Shown, clicks: Tensor, settings: Settings, device: torch.device
    ) -> None:
        self.feedback, self.shown, self.clicks = feedback, shown, clicks
        self.settings, self.device = settings, device
        self.rows = self.sizes = torch.ones((), dtype=torch.int64).expand(len(clicks))

    def shuffle(self, seed: int) -> tuple[Tensor, Tensor]:
        count, steps = len(self.clicks), torch.arange(len(self) + 1)
        runs = torch.randperm(count // RUN + 2, generator=torch.Generator().manual_seed(seed))
        order = (runs[:, None] * RUN + torch.arange(RUN) - seed % RUN).flatten()
        # Of equal size, since a last batch of a few would take as large a step as the others.
        edges = steps * (count // len(self)) + steps.clamp(max=count % len(self))
        return order[(order >= 0) & (order < count)], edges

    def build(self, plan: Plan) -> Iterator[tuple[Examples, Tensor, Tensor]]:
        for step, rows in plan.pieces():
            examples, seed = self.feedback.examples(self.shown.take(rows)), plan.seed
            users = self._hide(examples.users, self.settings.hide_users, derive(seed, step, 0))
            catalogue = self._hide(examples.catalogue, self.settings.hide_items, derive(seed, step, 1))
            picks = torch.stack(
                [_pick(examples.windows[k], derive(seed, k), rows) for k in range(len(KINDS))]
            )
            examples = examples._replace(users=users, catalogue=catalogue)
            yield send((examples, self.clicks[rows].float(), picks), self.device)

    def _hide(self, entities: Described, share: float, seed: int) -> Described:
        """Some ids pass for unknown, which is how the model learns what to make of new users and items."""
        ids, features, vectors = entities
        return ids * (uniform(seed, ids, ids.new_tensor(1000)) >= share * 1000), features, vectors


def _pick(windows: Windows, seed: int, counters: Tensor) -> Tensor:
    which = torch.repeat_interleave(windows.readers.diff(), output_size=len(counters))
    starts, lengths = windows.starts[which], windows.offsets.diff()[which]
    at = (starts + uniform(seed, counters, lengths)).where(lengths > 0, -1)
    return F.pad(windows.items, (0, 1), value=-1)[at]
