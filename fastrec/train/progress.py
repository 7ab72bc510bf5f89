"""Training's progress: on standard error, as JSON lines, and to the caller's callback."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

from rich.console import Console
from rich.progress import Progress

Row = dict[str, float]


class Reporter:
    """With `shown`, a bar on a terminal, and a line for each validation."""

    def __init__(self, shown: bool = False, callback: Callable[[Row], object] | None = None) -> None:
        self.callback = callback
        self.file: TextIO | None = None
        self.console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self.bar = Progress(
            console=self.console,
            transient=True,
            refresh_per_second=2,  # drawing takes the interpreter from the training step
            redirect_stdout=False,
            disable=not (shown and self.console.is_terminal),
        )

    @contextmanager
    def showing(self, epochs: int, steps: int, done: int, earlier: list[Row]) -> Iterator[None]:
        """The file begins anew with the `earlier` rows: what came after them will be trained again."""
        self.epochs, self.task = epochs, self.bar.add_task("training", total=epochs * steps, completed=done)
        if self.file:
            self.file.truncate(0)
            self._write(earlier)
        if done:
            self.console.print(f"resuming after step {done:,} of {epochs * steps:,}")
        with nullcontext() if self.bar.disable else self.bar:
            yield

    def step(self) -> None:
        if not self.bar.disable:
            self.bar.advance(self.task)

    def line(self, row: Row) -> None:
        self._write([row])
        text = f"epoch {round(row['epoch'], 2)}/{self.epochs}  loss {row['loss']:.4f}"
        self.bar.update(self.task, description=text)
        scores = [f"{name} {value:.4f}" for name, value in row.items() if name.startswith("valid_")]
        if scores or row["epoch"] % 10 == 0 or (row["seconds"] > 10 and self.bar.disable):
            self.console.print(text, f"{row['seconds']:.2f} s", *scores, sep="  ")
        if self.callback:
            self.callback(dict(row))

    def _write(self, rows: list[Row]) -> None:
        if self.file:
            for row in rows:  # JSON has no NaN
                print(
                    json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}), file=self.file
                )
            self.file.flush()
