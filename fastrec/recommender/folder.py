"""The run folder: its files, and who may write them."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from fastrec.storage import PARTIAL, as_path

MODEL = "model.safetensors"
HISTORIES = "histories.parquet"
QUERIES = "queries.safetensors"
METRICS = "metrics.json"
REPORT = "report.html"
LINES = "metrics.jsonl"
CHECKPOINT = "checkpoint"  # holds training's state, and where that broke off, the best model as a run
STATE, LATER_STATE = "state.safetensors", "state-*.safetensors"  # the second for what follows the epochs
FILES = (LINES, REPORT, f"{CHECKPOINT}/{STATE}", f"{CHECKPOINT}/{MODEL}", HISTORIES, QUERIES, METRICS, MODEL)

Where = str | os.PathLike[str]


def model_file(run: Path) -> Path:
    """Of a run's folder; or `run` itself, if that is a file."""
    if (file := run if run.is_file() else run / MODEL).is_file():
        return file
    hint = f"; its unfinished model is {run / CHECKPOINT}" if (run / CHECKPOINT).exists() else ""
    raise FileNotFoundError(f"no run at {run}: there is no {MODEL}{hint}")


def claim(where: Where, overwrite: bool) -> Path:
    """Makes sure that a run can be written there, before any time is spent on it."""
    folder = as_path(where)
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but a run is a folder")
    if not overwrite and (found := [name for name in FILES if (folder / name).exists()]):
        resume = ", or resume=True (--resume) to continue it" * (f"{CHECKPOINT}/{STATE}" in found)
        raise FileExistsError(
            f"{folder} already holds {found[-1]}; pass overwrite=True (--overwrite) to replace it{resume}"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder):
        return folder


def claim_file(where: Where, suffixes: tuple[str, ...], overwrite: bool) -> Path:
    """The same for one file."""
    path = as_path(where)
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"out (--out) must end in {' or '.join(suffixes)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"no such folder: {path.parent}")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True (--overwrite) to replace it")
    return path


@contextmanager
def occupied(folder: Path, keep: bool) -> Iterator[TextIO]:
    """Holds the folder for one training, and gives its file of lines. Unless `keep`, checkpoints go."""
    with (path := folder / LINES).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another training is writing to {folder}") from None
        except OSError:  # a cluster's file system may have no locks
            pass
        for left in (*folder.glob(f"{PARTIAL}*"), *folder.glob(f"{CHECKPOINT}/{PARTIAL}*")):  # by a kill
            shutil.rmtree(left, ignore_errors=True)
        if not keep:
            for state in (*folder.glob(f"{CHECKPOINT}/{LATER_STATE}"), folder / CHECKPOINT / STATE):
                state.unlink(missing_ok=True)
        try:
            yield file
        finally:
            if not file.tell():
                path.unlink(missing_ok=True)


def drop_checkpoint(folder: Path) -> None:
    """Removes the best model of a training that broke off. Training's state stays."""
    if (folder / CHECKPOINT / MODEL).exists():
        for name in REPORT, HISTORIES, QUERIES, METRICS, MODEL:
            (folder / CHECKPOINT / name).unlink(missing_ok=True)
        with suppress(OSError):  # there is more, such as the state
            (folder / CHECKPOINT).rmdir()
