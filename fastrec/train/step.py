"""One update of the weights, from the pieces of a batch."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastrec import replay, team
from fastrec.train.adam import Adam
from fastrec.train.exchange import exchange

Piece = tuple[Sequence[Any], float]  # the model's arguments, and their share of the batch's loss


class Step:
    """`total` adds up the losses, on the device. `fixed` says that a batch is one piece, always of one shape.

    For speed a model may have `lean_tables`, `row_pace` and `learn`, as SASRec does.
    """

    def __init__(self, model: nn.Module, lr: float, bfloat16: bool, fixed: bool) -> None:
        lean: list[Tensor] = getattr(model, "lean_tables", [])
        self.options = {"lean": True} if lean else {}
        optimizer = Adam(model.parameters(), lr, lean, getattr(model, "row_pace", 1))
        self.model, self.optimizer, self.team = model, optimizer, team.current()
        self.device, self.bfloat16 = self.optimizer.parameters[0].device, bfloat16
        self.shortcut = None if bfloat16 else getattr(model, "learn", None)  # around autograd
        self.total = torch.zeros((), dtype=torch.float64, device=self.device)
        captured = fixed and not self.team.joined and replay.can_capture(self.device)
        self.replay = replay.Replay(self._take, self.device) if captured else None

    def __call__(self, pieces: Iterable[Piece], signal: int = 0) -> int:
        """-> the signal that any process has received, or 0."""
        if self.replay:
            self.replay(list(pieces), 0)
            return signal
        return self._take(pieces, signal)

    def _take(self, pieces: Iterable[Piece], signal: int) -> int:
        first, *others = (self._learn(*piece) for piece in pieces)
        loss = sum(others, first)
        if self.team.joined:
            loss, signal = exchange(self.team, self.optimizer.parameters, loss, signal)
        self.optimizer.step()
        self.total += loss
        return signal

    def _learn(self, batch: Sequence[Any], share: float) -> Tensor:
        self.team.share = share
        if self.shortcut and (loss := self.shortcut(batch, share)) is not None:
            return loss
        # A cached cast would be replayed with the weights of the past.
        cast = (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self.bfloat16 else None
        )
        with cast or nullcontext():
            loss = self.model(*batch, **self.options)
        loss = loss if share == 1 else loss * share
        loss.backward()
        return loss.detach()
