"""What a run holds of its users: the log, with the columns that the model uses, and private tensors."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load, save

from fastrec.data.database import connect, fetch_frame, parquet, write_parquet
from fastrec.data.log import FEEDBACK, Log
from fastrec.engines.base import Trained
from fastrec.reading import files
from fastrec.reading.log import read_stored
from fastrec.storage import blamed, checksum, seal

OTHER = "column_"  # and a number: its place in the log, whose own names Parquet may not tell apart


def log_checksum(log: Log) -> int:
    return checksum(x for x in (*log.events, log.times, log.feedback) if x is not None)


def write(path: Path, log: Log) -> None:
    others = log.columns.rename(columns=lambda name: f"{OTHER}{log.form.others.index(name)}")
    write_parquet(replace(log, columns=pd.DataFrame()).frames(others), path)


def read(path: Path, trained: Trained) -> Log | None:
    if not path.exists():
        return None
    with suppress(ValueError, KeyError, IndexError):
        log = replace(_read(path, trained), form=trained.form).with_items(trained.items)
        if (log.users, log.items, log_checksum(log)) == (trained.users, trained.items, trained.log_checksum):
            return log
    raise ValueError(f"{path} is damaged or belongs to another model")


def write_private(path: Path, trained: Trained) -> None:
    path.write_bytes(save(trained.private))


def read_private(path: Path, trained: Trained) -> None:
    if "private" not in trained.notes:
        return
    with blamed(path, "is damaged"):
        trained.private.update(load(path.read_bytes()))
    if seal("", trained.private) != trained.notes["private"]:
        raise ValueError(f"{path} is damaged or belongs to another model")


def _read(path: Path, trained: Trained) -> Log:
    if not trained.form.conditions:
        return read_stored(path)
    with files.reading(str(path)), connect() as db:  # The rows are in the log's order already.
        rows = db.sql(f"FROM {parquet(db, [path])}")
        rows.create_view("events")
        log = read_stored(path, "time" in rows.columns)
        frame = fetch_frame(db, {name: name for name in rows.columns if name.startswith((*FEEDBACK, OTHER))})
    others = frame.filter(like=OTHER).rename(
        columns=lambda name: trained.form.others[int(name[len(OTHER) :])]
    )
    return replace(log, feedback=torch.tensor(frame[list(FEEDBACK)].to_numpy()).contiguous(), columns=others)
