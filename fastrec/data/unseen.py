"""Uniform draws from the items that a user has not seen. They are exact, and nothing is ever rejected."""

import hashlib

import torch
from torch import Tensor

from fastrec.data.spans import RUN, Spans
from fastrec.ops.random import mix

Seed = int | Tensor


def derive(*numbers: int) -> int:
    """A 63-bit seed that depends on all of `numbers`."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


def uniform(seed: Seed, counters: Tensor, bounds: Tensor) -> Tensor:
    """An integer in [0, bound) for each counter: the same on every device, and without generator state."""
    return (mix(mix(counters + (seed & 0xFFFFFFFF)) ^ (seed >> 32)) * bounds) >> 32


class Unseen:
    def __init__(self, histories: Spans, num_items: int, device: torch.device | None = None) -> None:
        self.num_items, gaps = num_items, histories.pairs(num_items)
        bounds = torch.searchsorted(gaps, torch.arange(len(histories.starts) + 1) * num_items)
        counts, offsets = num_items - bounds.diff(), bounds[:-1]
        # For each seen item: user * num_items + the number of unseen items below it. These ascend.
        for i, run in enumerate(gaps.split(RUN)):
            run += offsets[run // num_items] - torch.arange(i * RUN, i * RUN + len(run))
        self.counts, self.offsets, self.gaps = (x.to(device) for x in (counts, offsets, gaps))

    def nth(self, users: Tensor, n: Tensor) -> Tensor:
        """Each user's `n`-th unseen item, or any item for a user who has none."""
        skipped = torch.searchsorted(self.gaps, users * self.num_items + n, right=True) - self.offsets[users]
        return (n + skipped).clamp(max=self.num_items - 1)

    def one(self, users: Tensor, seed: Seed, counters: Tensor) -> tuple[Tensor, Tensor]:
        """A draw for each of `users`, and whether that user had anything to draw from."""
        counts = self.counts.index_select(0, users)
        return self.nth(users, uniform(seed, counters, counts)), counts > 0

    def distinct(self, users: Tensor, seed: int, count: int, first: int = 0) -> tuple[Tensor, Tensor]:
        """[users, count] draws without replacement, and which exist: a user may have fewer unseen items.

        This is Floyd's algorithm. Draw j comes from [0, top_j], and becomes top_j if it repeats an earlier
        one. Rounds over all draws at once settle it, since a repeat seldom causes another.
        The draws are those that the users would get with `first` more rows before them.
        """
        slots = torch.arange(count, device=users.device)
        top = self.counts[users, None] - count + slots
        picks = uniform(seed, (users[:, None] + first) * count + slots, top + 1).where(top >= 0, top)
        open_rows = torch.arange(len(users), device=users.device)
        while len(open_rows):
            values, order = picks[open_rows].sort(stable=True)
            rows, cols = (values[:, 1:] == values[:, :-1]).nonzero(as_tuple=True)
            repeats = open_rows[rows], order[rows, cols + 1]
            picks[repeats] = top[repeats]
            open_rows = repeats[0].unique_consecutive()
        return self.nth(users[:, None], picks.clamp(min=0)), top >= 0
