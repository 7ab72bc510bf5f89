"""Ragged rows without padding: `values` + `offsets`."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Packed(NamedTuple):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. Both are int64."""

    values: Tensor
    offsets: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device), self.offsets.to(device))
