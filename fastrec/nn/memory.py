"""Layers on the memory, projection and masked softmax ops."""

import math

import torch
from torch import Tensor, nn

from fastrec import ops


class Memory(nn.Module):
    """A bank of slots x width, and a linear controller that makes keys, erase and add from its input.

    Like a recurrent cell it keeps no state: a call returns the new memory, to be passed to the next.
    Without one, it starts from `initial`, a learned bank. The keys' strength is learned too: a plain cosine
    softmax is almost flat, and would make all slots alike.
    """

    def __init__(self, dim: int, slots: int = 256, width: int = 64, strength: float = 10.0) -> None:
        super().__init__()
        if min(dim, slots, width) < 1 or not strength > 0:
            raise ValueError(
                f"dim, slots, width and strength must be positive, got {dim, slots, width, strength}"
            )
        self.read_key, self.writer = nn.Linear(dim, width), nn.Linear(dim, 3 * width)
        self.initial = nn.Parameter(torch.randn(slots, width) / math.sqrt(width))
        self.log_strength = nn.Parameter(torch.tensor(math.log(strength)))

    def forward(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Reads, then writes. -> (read, new memory)

        memory: [..., slots, width]; x: [..., dim] for banks of their own, or [..., n, dim] to share them.
        """
        key, erase, add = self.writer(x).chunk(3, -1)
        return ops.memory_update(
            self._bank(x, memory), self.read_key(x), key, erase.sigmoid(), add.tanh(), self.log_strength.exp()
        )

    def read(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        """The read alone, for evaluation and serving."""
        return ops.memory_read(self._bank(x, memory), self.read_key(x), self.log_strength.exp())

    def _bank(self, x: Tensor, memory: Tensor | None) -> Tensor:
        return self.initial.expand(*x.shape[:-2], -1, -1) if memory is None else memory


class OrthogonalProjection(nn.Module):
    """`ops.orthogonal_project` as a layer."""

    def __init__(self, eps: float = 1e-12) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, direction: Tensor) -> Tensor:
        return ops.orthogonal_project(x, direction, self.eps)


class MaskedSoftmax(nn.Module):
    """`ops.masked_softmax` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return ops.masked_softmax(x, mask, self.dim)
