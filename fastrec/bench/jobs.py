"""A user's jobs from end to end, from Python and from the command line, on a generated log."""

import io
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import fastrec
from fastrec.bench import measure
from fastrec.bench.measure import OURS, Result
from fastrec.bench.problem import Draw, WrongResult

Model = Literal["sasrec", "dumn", "acf"]
Via = Literal["python", "command"]
PAGE = 200  # DUMN runs its whole network for each item, so it recommends to only one in so many users

# The command line, which ends by printing its peak memory.
_COMMAND = """import atexit, os, sys
if os.path.exists(status := "/proc/self/status"):
    atexit.register(lambda: print(open(status).read(), file=sys.stderr))
from fastrec.cli import main
main()"""


@dataclass
class Job:
    call: Callable[[], Any]
    right: Callable[[Any], Any]  # whether its result is
    command: list[Any] | None = None  # which replaces `call`
    parse: Callable[[str], Any] = json.loads  # its output


class Scene:
    """The files of a generated log and, once they are asked for, a model trained on it and its run."""

    def __init__(self, device: torch.device, model: Model, users: int, items: int, history: int) -> None:
        import pandas as pd

        if history < 5 or items < history + 10:
            raise ValueError("a job needs a history of at least 5 events, and 10 more items than that")
        self._folder, self.model, rng = tempfile.TemporaryDirectory(), model, np.random.default_rng(0)
        self.file, self.spare = (Path(self._folder.name, name) for name in ("log.csv", "spare"))
        user, events = np.arange(users).repeat(history), users * history
        item = rng.permutation(items)[(rng.integers(items, size=users)[user] + np.arange(events)) % items]
        self.frame = pd.DataFrame({"user": user, "item": item, "time": np.arange(events)})
        self.reading: dict[str, Any] = {"click": "click"} if model == "dumn" else {}
        self.options: dict[str, Any] = {"model": model, "epochs": 1, "device": str(device)}
        if model == "dumn":
            self.frame["click"] = (rng.random(events) < 0.2 + 0.6 * (item % 2)).astype(int)
        if model == "acf":
            self.options["components"] = self.file.with_name("components.safetensors")
            arrays = ((int(name), rng.normal(size=(9, 32))) for name in np.unique(item))
            fastrec.write_components(arrays, self.options["components"])
        self.frame.to_csv(self.file, index=False)

    @cached_property
    def log(self) -> Any:
        return fastrec.read_log(self.file, **self.reading)

    @cached_property
    def rec(self) -> Any:
        return self.fit()

    def fit(self) -> Any:
        self.rec = fastrec.fit(self.log, progress=False, **self.options)
        return self.rec

    @cached_property
    def run(self) -> Path:
        self.rec.save(path := self.file.with_name("run"))
        return path

    def command(self, name: str, *arguments: Any) -> list[Any]:
        return [name, self.run, *arguments, "--device", self.options["device"]]

    def same(self, rec: Any) -> bool:
        return rec.recommend([0]).equals(self.rec.recommend([0]))


_latest_scene = lru_cache(1)(Scene)


def _scene(draw: Draw, model: Model, users: int, items: int, history: int) -> Scene:
    if draw.dtype != torch.float32:
        raise ValueError("models are float32, so a job takes no other dtype")
    draw.fits(max(users * history, items), 16)
    return _latest_scene(draw.device, model, users, items, history)


def _flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def _table(text: str) -> Any:
    import pandas as pd

    return pd.read_csv(io.StringIO(text))


def read(
    draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec", via: Via = "python"
) -> Job:
    """The command is `inspect`."""
    s, events = _scene(draw, model, users, items, history), users * history
    if via == "command":
        return Job(list, lambda text: f"{events:,}" in text, ["inspect", s.file, *_flags(s.reading)], str)
    return Job(lambda: fastrec.read_log(s.file, **s.reading), lambda log: log.num_events == events)


def train(
    draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec", via: Via = "python"
) -> Job:
    """One epoch with default settings, validation and the test. The command also reads and saves."""
    s = _scene(draw, model, users, items, history)
    command = ["train", s.file, "--out", s.spare, "--overwrite", *_flags(s.reading | s.options)]
    return Job(lambda: s.fit().metrics, _finite, command if via == "command" else None)


def _finite(metrics: dict[str, float]) -> bool:
    return math.isfinite(metrics.get("ndcg@10", metrics.get("log_loss", math.nan)))


def evaluate(
    draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec", via: Via = "python"
) -> Job:
    def right(metrics: dict[str, float]) -> bool:
        return np.allclose([*metrics.values()], [*s.rec.metrics.values()], atol=1e-3, equal_nan=True)

    s = _scene(draw, model, users, items, history)
    return Job(s.rec.evaluate, right, s.command("evaluate") if via == "command" else None)


def recommend(
    draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec", via: Via = "python"
) -> Job:
    """The top 10 for all users."""

    def right(best: Any) -> bool:
        return len(best) == len(who or range(users)) * 10 and (best.source == "model").any()

    s = _scene(draw, model, users, items, history)
    who = list(range(0, users, PAGE)) if model == "dumn" else None
    rec, arguments = s.rec, ["--include-seen"] * (model == "dumn") + [f"--user={user}" for user in who or ()]
    command = s.command("recommend", *arguments) if via == "command" else None
    return Job(lambda: rec.recommend(who, exclude_seen=False if who else None), right, command, _table)


def predict(draw: Draw, users: int, items: int, history: int, *, via: Via = "python") -> Job:
    """DUMN's probability for every row of the log."""

    def right(chances: Any) -> bool:
        return len(chances) == users * history and ((chances >= 0) & (chances <= 1)).all()

    s = _scene(draw, "dumn", users, items, history)
    rec, command = s.rec, s.command("predict", s.file) if via == "command" else None
    return Job(lambda: rec.predict(s.frame), right, command, lambda text: _table(text).probability)


def save(draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec") -> Job:
    """The run folder, with its report."""
    s = _scene(draw, model, users, items, history)
    rec, device = s.rec, s.options["device"]
    return Job(lambda: rec.save(s.spare, overwrite=True), lambda _: s.same(fastrec.load(s.spare, device)))


def load(draw: Draw, users: int, items: int, history: int, *, model: Model = "sasrec") -> Job:
    """Up to the first answer, since a run is read as it is needed."""

    def first_answer() -> Any:
        (rec := fastrec.load(run, s.options["device"])).recommend([0])
        return rec

    s = _scene(draw, model, users, items, history)
    run = s.run
    return Job(first_answer, s.same)


def time_job(case: str, job: Job, device: torch.device, seconds: float) -> Result:
    """The first call is the warm-up, and its result is checked. A command's memory includes its imports."""
    peaks: list[int | None] = []

    def command() -> Any:
        arguments = [sys.executable, "-c", _COMMAND, *map(str, job.command or ())]
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | threads)
        if done.returncode:
            raise WrongResult(f"{case}: the command failed: {done.stderr.partition('Name:')[0]}")
        peaks.append(measure.resident("VmHWM", done.stderr) if "VmHWM" in done.stderr else None)
        return done.stdout

    outs, call = [], command if job.command else job.call
    warm_up = measure.timed(lambda: outs.append(call()))
    if not job.right(job.parse(outs.pop()) if job.command else outs.pop()):
        raise WrongResult(f"{case}: the result is wrong")
    samples: list[float] = []

    def sample() -> None:
        samples.append(measure.timed(call))

    for _ in range(min(int(seconds / warm_up), 100)):
        sample()
    # A slow job has no other sample than this one, which starts from memory that was handed back.
    peak = measure.growth(call if samples else sample, device)
    if not samples:
        sample()
    peak = peaks[-1] if job.command else peak
    return Result(case, {OURS: samples}, {OURS: warm_up}, {} if peak is None else {OURS: peak})
