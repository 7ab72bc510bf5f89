"""Ctrl-C and SIGTERM as exceptions that wait for the end of a step, when there is something whole to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Signals:
    """It takes over only those that have Python's own handler. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.pending, self.holding, self.raised = 0, False, False
        self.before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self.before[number] = signal.signal(number, self._arrive)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self, holding: bool = True) -> Iterator[None]:
        before, self.holding = self.holding, holding
        try:
            yield
        finally:
            self.holding = before

    def stop(self, number: int) -> None:
        """Raises what the signal `number` stands for, if it is one."""
        if number:
            self.raised = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _arrive(self, number: int, frame: object) -> None:
        # torchrun sends SIGTERM to all once one has left, also to the one that is still saving.
        insists, self.pending = number == self.pending == signal.SIGINT, number
        if insists or not (self.holding or self.raised):
            self.stop(number)
