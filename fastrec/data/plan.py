"""An epoch's order, cut into batches, and each batch into pieces for processes and for accumulation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastrec.data.unseen import derive
from fastrec.settings import Settings


class Shard(NamedTuple):
    """Process `rank` of `size`, which works on its part of each batch in `pieces`."""

    rank: int = 0
    size: int = 1
    pieces: int = 1


class Plan(NamedTuple):
    """A process's pieces of an epoch. Piece i is `order[starts[i]:ends[i]]`, and belongs to `steps[i]`."""

    seed: int
    order: Tensor
    starts: Tensor
    ends: Tensor
    steps: Tensor
    shares: Tensor  # of its batch's loss

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Each piece's step and rows."""
        for step, start, end in zip(*(x.tolist() for x in (self.steps, self.starts, self.ends)), strict=True):
            yield step, self.order[start:end]

    def sums(self, sizes: Tensor) -> Tensor:
        """Of each piece, given a size for each row."""
        before = F.pad(sizes[self.order].cumsum(0), (1, 0))
        return before[self.ends] - before[self.starts]


class Planned(ABC):
    """A model's training batches. Each is a pure function of (seed, epoch, step), however it is cut.

    `rows` are what a batch is made of, such as users. `sizes` has the number of terms in the loss for each.
    """

    settings: Settings
    rows: Tensor
    sizes: Tensor
    fixed = False  # whether all pieces have the same shapes, and a step on them can be replayed

    def __len__(self) -> int:
        return -(-len(self.rows) // self.settings.batch_size)

    def epoch(self, epoch: int) -> Iterator[Sequence[Any]]:
        """Whole batches."""
        return self.build(self.plan(epoch))

    @abstractmethod
    def build(self, plan: Plan) -> Iterator[Sequence[Any]]:
        """The model's arguments for each piece."""

    def shuffle(self, seed: int) -> tuple[Tensor, Tensor]:
        """The rows in an epoch's order, and where each batch begins in it, and the last one ends."""
        order = self.rows[torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(seed))]
        return order, (torch.arange(len(self) + 1) * self.settings.batch_size).clamp_(max=len(order))

    def plan(self, epoch: int, first: int = 0, shard: Shard = Shard()) -> Plan:  # noqa: B008
        """From step `first` on. The pieces of a batch are as equal in size as its rows allow."""
        order, edges = self.shuffle(seed := derive(self.settings.seed, epoch))
        before = F.pad(self.sizes[order].cumsum(0), (1, 0))
        opens, totals = edges[first:-1, None], before[edges[first:]].diff()[:, None]
        own = torch.arange(shard.pieces + 1) + shard.rank * shard.pieces
        # A row goes to the piece that its middle falls in. All is doubled, to stay whole.
        bounds = 2 * before[opens] + 2 * totals * own // (shard.size * shard.pieces)
        cuts = torch.searchsorted(before[:-1] + before[1:], bounds)
        shares = before[cuts].diff().double() / totals
        # The others wait for a process that has nothing to do, so it repeats a row, which counts for nothing.
        starts, ends = cuts[:, :-1].where(shares > 0, opens), cuts[:, 1:].where(shares > 0, opens + 1)
        steps = torch.arange(first, len(self)).repeat_interleave(shard.pieces)
        return Plan(seed, order, starts.flatten(), ends.flatten(), steps, shares.flatten())


def send(batch: Any, device: torch.device) -> Any:
    """Moves tensors, perhaps in tuples, without waiting: the host goes on to make the next batch."""
    if device.type == "cpu":
        return batch
    pin = device.type == "cuda"
    # Pinning uses the current GPU, and would create a context on GPU 0 for a job on another one. torch's
    # pinned allocator does not reuse a buffer until the copy from it has finished.
    with torch.cuda.device(device if pin else -1):
        return tree_map_only(
            Tensor, lambda x: (x.pin_memory() if pin and x.is_cpu else x).to(device, non_blocking=pin), batch
        )
