"""Training's whole state as one file. Every process has all of it, so only the first writes and reads it."""

import time
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from fastrec import storage, team

SECONDS = 60  # between checkpoints within an epoch
THRIFT = 50  # training runs this many times as long as the last checkpoint took


class State(Protocol):
    def facts(self) -> dict[str, Any]: ...
    def adopt(self, facts: dict[str, Any]) -> None: ...
    def tensors(self) -> dict[str, Tensor]: ...


class Checkpoint:
    """`identity` names all that decides the training. `every` is seconds, or None to follow the cost."""

    def __init__(self, path: Path, identity: dict[str, Any], every: float | None = None) -> None:
        self.path, self.identity, self.every = path, identity, every
        self.team, self.last, self.cost = team.current(), time.monotonic(), 0.0
        self.saved: object = None

    def due(self, occasion: str, position: object) -> bool:
        """occasion: the end of a "step" or an "epoch", or "now"."""
        if self.team.rank or position == self.saved:
            return False
        pause = max(THRIFT * self.cost, SECONDS * (occasion == "step")) if self.every is None else self.every
        return occasion == "now" or time.monotonic() - self.last >= pause

    def save(self, state: State, position: object) -> None:
        start, self.saved = time.monotonic(), position  # one that fails is not tried again
        about = {"identity": self.identity, "state": state.facts()}
        self.path.parent.mkdir(exist_ok=True)
        storage.publish(
            self.path.parent, {self.path.name: lambda file: storage.write(file, state.tensors(), about)}
        )
        self.last = time.monotonic()
        self.cost = self.last - start

    def restore(self, state: State) -> None:
        """If there is a file. Only the first process gets the values of the tensors."""

        def read() -> dict[str, Any] | None:
            if not self.path.exists():
                return None
            with storage.blamed(self.path, "is damaged"):
                stored, about = storage.read(self.path)
                if text := differences(about["identity"], self.identity):
                    raise ValueError(f"{self.path.parent.parent} cannot be resumed, as it has {text}")
                state.adopt(about["state"])
            own = state.tensors()
            if {name: x.shape for name, x in own.items()} != {name: x.shape for name, x in stored.items()}:
                raise ValueError(f"{self.path.parent.parent} cannot be resumed, as it has another model")
            for name, x in own.items():
                x.copy_(stored[name])
            return about["state"]

        if (facts := self.team.lead(read)) and self.team.rank:
            state.adopt(facts)


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    """In words, or "". Names with a space stand for checksums.

    `epochs` and `refit` may rise: they only add to what has been done.
    """
    names = [name for name in ours if name in theirs and theirs[name] != ours[name]]
    names = [name for name in names if name not in ("epochs", "refit") or theirs[name] > ours[name]]
    return "; ".join(
        name if " " in name else f"{name}={theirs[name]!r}, not {ours[name]!r}" for name in names
    )
