"""Ragged rows that are views of one array, such as the parts of each user's history."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data.packed import Packed
from fastrec.data.scratch import MEMORY

RUN = 1 << 15  # values that are worked on at a time, whose temporaries fit a cache


class Spans(NamedTuple):
    """Row `i` is `values[starts[i]:ends[i]]`."""

    values: Tensor
    starts: Tensor
    ends: Tensor

    @classmethod
    def of(cls, packed: Packed) -> Self:
        return cls(packed.values, packed.offsets[:-1], packed.offsets[1:])

    @property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    def row(self, i: int) -> Tensor:
        return self.values[int(self.starts[i]) : int(self.ends[i])]

    def take(self, rows: Tensor | slice) -> Self:
        return self._replace(starts=self.starts[rows], ends=self.ends[rows])

    def last(self, count: int) -> Self:
        """At most the last `count` values of each row."""
        return self._replace(starts=torch.maximum(self.starts, self.ends - count))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(x.to(device) for x in self))

    def locate(self, total: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The row and the index in `values` of each element, and the offsets that pack them.

        Given the `total` length, this does not wait for the device.
        """
        lengths = self.lengths
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        rows = torch.repeat_interleave(lengths, output_size=total)
        index = (self.starts - offsets[:-1]).index_select(0, rows)
        return rows, index.add_(torch.arange(len(rows), device=rows.device)), offsets

    def packed(self) -> Packed:
        if self.starts.shape == (1,) and self.starts.is_cpu:  # one request
            return Packed(row := self.row(0), torch.tensor([0, len(row)]))
        _, index, offsets = self.locate()
        return Packed(self.values.index_select(0, index), offsets)

    def search(self, bars: Tensor) -> Tensor:
        """Where each row, which must ascend, first reaches its bar; or its end."""
        low, high = self.starts.clone(), self.ends.clone()
        rows = (low < high).nonzero()[:, 0]
        while len(rows):
            middle = (low[rows] + high[rows]) >> 1
            below = self.values[middle] < bars[rows]
            low[rows[below]], high[rows[~below]] = middle[below] + 1, middle[~below]
            rows = rows[low[rows] < high[rows]]
        return low

    def runs(self) -> Iterator[slice]:
        """Runs of rows that are small enough to `locate` in little memory."""
        return runs(self.lengths, RUN)

    def pairs(self, width: int) -> Tensor:
        """The distinct `row * width + value`, ascending, on the host. `width` must exceed every value."""
        return torch.from_numpy(MEMORY.join(self._pairs(width), int(self.lengths.sum())))

    def count_pairs(self, width: int) -> int:
        return sum(map(len, self._pairs(width)))

    def _pairs(self, width: int) -> Iterator[np.ndarray]:
        for run in self.runs():
            rows, index, _ = self.take(run).locate()
            pairs = (
                rows.add_(run.start).mul_(width).add_(self.values.index_select(0, index)).numpy(force=True)
            )
            pairs.sort()  # many times quicker than torch's
            yield pairs[np.diff(pairs, prepend=-1) > 0]


def runs(sizes: Tensor, limit: int) -> Iterator[slice]:
    """Cuts things into runs whose `sizes` add up to about `limit`."""
    first = 0
    for count in sizes.cumsum(0).floor_divide_(limit).unique_consecutive(return_counts=True)[1].tolist():
        yield slice(first, first := first + count)
