"""Libraries that race each other, each in a process of its own. `make peers` installs the outside ones.

A library is a module here. Each of its jobs takes a `Task` and gives its forms, {name: function}.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

ROOT = Path(__file__).parents[2]
OUTSIDE = ("rectools", "replay")
DIM, BATCH, LR, BETAS, K = 64, 128, 0.001, (0.9, 0.98), 10  # with two blocks of one head: the paper's model
SERVED = 1024  # users that stand for all in a rival's time
HISTORY = 50  # events of the single user who is served


class Task(NamedTuple):
    file: str  # `user item` lines in time order
    max_len: int = 200
    dropout: float = 0.2
    loss: str = "bce"

    def settings(self) -> dict[str, Any]:
        return {"dim": DIM, "max_len": self.max_len, "dropout": self.dropout, "loss": self.loss}

    def events(self) -> tuple[np.ndarray, np.ndarray]:
        """Users and items, each numbered from 0."""
        return tuple(np.unique(x, return_inverse=True)[1] for x in np.loadtxt(self.file, dtype=np.int64).T)


def user_batches(lengths: Tensor, size: int, by_length: bool, steps: int | None = None) -> list[Tensor]:
    """An epoch's batches of users, shuffled.

    steps: only so many full ones, evenly spread from the shortest to the longest. -n gives the n longest.
    """
    order = torch.randperm(len(lengths))
    if by_length:
        order = order[lengths[order].argsort(stable=True)]
    batches = order.split(size)
    if steps is not None:
        full = len(order) // size
        picks = (
            range(full + steps, full)
            if steps < 0
            else [(2 * i + 1) * full // (2 * steps) for i in range(steps)]
        )
        batches = [batches[i] for i in picks]
    return [batches[i] for i in torch.randperm(len(batches)).tolist()]


def python(library: str) -> Path:
    if library not in OUTSIDE:
        return Path(sys.executable)
    return Path(os.environ.get("FASTREC_PEERS", ROOT / ".peers"), library, "bin", "python")


@contextmanager
def started(job: str, task: Task, *libraries: str) -> Iterator[dict[str, Any]]:
    """The forms of the libraries that are installed. A call gives seconds, or with `memory` bytes."""

    def answer(worker: subprocess.Popen[str]) -> Any:
        if not (line := worker.stdout.readline()):
            raise RuntimeError(f"{worker.args} failed; its standard error says why")
        return json.loads(line)

    def ask(worker: subprocess.Popen[str], form: str, *args: Any, memory: bool = False) -> float:
        print(json.dumps([form, args, memory]), file=worker.stdin, flush=True)
        return answer(worker)

    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen([path, "-m", __name__, name, job, json.dumps(task)], **pipes)
            )
            for name in libraries
            if (path := python(name)).exists()
        ]
        yield {form: partial(ask, worker, form) for worker in workers for form in answer(worker)}
