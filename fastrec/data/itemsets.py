"""ACF's inputs: each user's history as a set of items, with their components. And its training batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data.components import CHUNK
from fastrec.data.plan import Plan, Planned, send
from fastrec.data.scratch import MEMORY
from fastrec.data.spans import Spans, runs
from fastrec.data.unseen import Unseen, derive, uniform
from fastrec.settings import Settings

AGE = 3  # softens the fall of the weights over a user's latest events


class Part(NamedTuple):
    """A run of a batch's distinct items, and the pairs that have one of them."""

    owners: Tensor  # [pairs]
    groups: Tensor  # [pairs]: the item's place in the run
    offsets: Tensor  # [items + 1]: packs their components
    rows: Tensor  # where these are in the table


class Reader:
    """Reads the components of parts from a `table` on the host, to the dtype and device of `like`.

    On a CPU the parts take turns in `room`. A new buffer for each would fragment the heap without bound.
    """

    def __init__(self, table: Tensor, parts: list[Part], like: Tensor) -> None:
        shape = max(len(part.rows) for part in parts), table.shape[1]
        self.table, self.like, self.stored = table, like, table.new_empty(shape)
        self.room = like.new_empty(shape) if like.is_cpu else None

    def __call__(self, part: Part) -> Tensor:
        x = torch.index_select(self.table, 0, part.rows, out=self.stored[: len(part.rows)])
        if self.room is None:
            return send(x, self.like.device).to(self.like.dtype)
        return self.room[: len(x)].copy_(x)


class ItemSets(NamedTuple):
    """The (user, item) pairs of some users, packed by user. An item counts once for a user."""

    users: Tensor | None  # [users], or None for new ones
    offsets: Tensor  # [users + 1]
    owners: Tensor  # [pairs]: a place in `users`
    items: Tensor  # [distinct items]
    slots: Tensor  # [pairs]: a place in `items`
    parts: list[Part]  # none without components
    places: Tensor  # [pairs]: where the pair stands in the parts, laid end to end
    table: Tensor | None  # all components, on the host and perhaps mapped from a file

    @classmethod
    def of(cls, sets: Spans, users: Tensor | None, components: Spans | None, device: torch.device) -> Self:
        """sets: a row of distinct items for each user. components: a row for each item of the catalogue."""
        owners, index, offsets = sets.locate()
        ordered, order = sets.values.index_select(0, index).sort(stable=True)
        items, groups, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
        parts = []
        if components is not None:
            own, bounds = components.take(items), F.pad(counts.cumsum(0), (1, 0)).tolist()
            limit = CHUNK if device.type == "cpu" else 16 * CHUNK  # a CPU's stay in its cache
            for run in runs((own.lengths + counts) * own.values.shape[1], limit):
                pairs, (_, rows, packing) = slice(bounds[run.start], bounds[run.stop]), own.take(run).locate()
                moved = send((owners[order[pairs]], groups[pairs] - run.start, packing), device)
                parts.append(Part._make([*moved, rows]))
        moved = send((users, offsets, owners, items, groups[places]), device)
        return cls._make([*moved, parts, send(places, device), components.values if components else None])

    def reader(self, like: Tensor) -> Reader:
        assert self.table is not None
        return Reader(self.table, self.parts, like)


def as_sets(histories: Spans, num_items: int) -> Spans:
    """Each row's distinct items, ascending. The rows lie end to end."""
    pairs = histories.pairs(num_items)
    offsets = torch.searchsorted(pairs, torch.arange(len(histories.starts) + 1) * num_items)
    return Spans(pairs.remainder_(num_items), offsets[:-1], offsets[1:])


class ItemSetBatches(Planned):
    """Every user with all their positives, in a new order each epoch.

    A batch is (sets, negatives [pairs, count], weights [pairs], known [users]).
    It is made on the host, where the components are.
    """

    def __init__(
        self, train: Spans, num_items: int, components: Spans | None, settings: Settings, device: torch.device
    ) -> None:
        self.sets, self.unseen = as_sets(train, num_items), Unseen(train, num_items)
        self.components, self.settings, self.device = components, settings, device
        self.weights = _weights(train, num_items, settings.recency)
        self.sizes = self.sets.lengths
        self.rows = self.sizes.nonzero()[:, 0]

    def build(self, plan: Plan) -> Iterator[tuple[Any, ...]]:
        seed, count = plan.seed, self.settings.negatives
        for _, users in plan.pieces():
            sets = self.sets.take(users)
            owners, index, _ = sets.locate()
            counters = (index[:, None] * count + torch.arange(count)).view(-1)
            negatives, exist = self.unseen.one(users[owners].repeat_interleave(count), seed, counters)
            weights = self.weights[index] * exist[::count]  # a user may have seen everything
            histories = ItemSets.of(sets, users, self.components, self.device)
            known = uniform(derive(seed), users, torch.tensor(10**6)) / 10**6 >= self.settings.hide_users
            yield histories, *send((negatives.view(-1, count), weights, known), self.device)


def _weights(train: Spans, num_items: int, recency: float) -> Tensor:
    """For each pair of `as_sets`, (AGE + the user's events after it) ** -recency, with mean 1."""

    def of(users: Spans) -> np.ndarray:
        rows, index, _ = users.locate()
        pairs, places = (rows * num_items + users.values[index]).unique(return_inverse=True)
        weights = (AGE + users.ends[rows] - 1 - index).float() ** -recency
        # A repeat's latest counts.
        return torch.zeros(len(pairs)).scatter_reduce_(0, places, weights, "amax").numpy()

    parts = (of(train.take(run)) for run in train.runs())
    weights = torch.from_numpy(MEMORY.join(parts, int(train.lengths.sum()), np.float32))
    return weights.div_(weights.mean())
