"""Writes results as CSV or Parquet, a frame at a time."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TextIO

import pandas as pd

from fastrec.data.database import write_parquet
from fastrec.recommender.folder import Where, claim_file
from fastrec.storage import publish

# How a formula may begin. A plain negative number is none.
FORMULA = r"^(?!-\d+(\.\d+)?$)(?=[=+\-@\t\r])"

Frames = Iterable[pd.DataFrame]  # at least one


def writer(out: Where | TextIO, overwrite: bool) -> Callable[[Frames], None]:
    """Checks `out` now, before the results are worked out. A file appears whole or not at all."""
    if hasattr(out, "write"):
        return lambda frames: _csv(frames, out)  # type: ignore[arg-type]
    path = claim_file(out, (".csv", ".parquet"), overwrite)
    write = _csv_file if path.suffix.lower() == ".csv" else write_parquet
    return lambda frames: publish(path.parent, {path.name: partial(write, frames)})


def _csv_file(frames: Frames, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        _csv(frames, file)


def _csv(frames: Frames, to: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for number, given in enumerate(frames):
        frame = given.set_axis(_as_text(given.columns), axis=1)
        for i, kind in enumerate(frame.dtypes):
            if kind.kind == "O":
                codes, distinct = frame.iloc[:, i].astype(str).fillna("").factorize()
                frame.isetitem(i, _as_text(pd.Index(distinct)).to_numpy()[codes])
        frame.to_csv(to, index=False, header=not number)


def _as_text(values: pd.Index) -> pd.Index:
    return values.astype(str).str.replace(FORMULA, "'", regex=True)
