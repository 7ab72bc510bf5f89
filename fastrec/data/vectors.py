"""A column with a precomputed vector in each cell, as an array, a list or text."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from fastrec.data.cells import NO_NUMBER

MAX_WIDTH = 16384
SAMPLE = 1000  # cells by which a column is guessed

RANGE = r"\([^,]*,[^,]*\]|\[[^,]*,[^,]*\)"  # such as (10,50]

_ONE_VALUE = re.compile(rf"{RANGE}|-?[1-9]\d{{0,2}}([, ]\d{{3}})+\.\d+")  # or an amount such as 1,200.50
_GAPS = str.maketrans("[](),;|", " " * 7)


def read_vectors(column: pd.Series, width: int | None = None) -> np.ndarray:
    """float32 [rows, width], with a row of NaN for an empty cell."""
    name, out = f"the column {str(column.name)!r} is typed as vectors", None
    for row, cell in enumerate(column):
        try:
            with np.errstate(over="ignore"):
                vector = _vector(cell).astype(np.float32)
        except (ValueError, TypeError):
            raise ValueError(f"{name}, but holds {str(cell)[:40]!r}") from None
        if not vector.size:
            continue
        width = width or vector.size
        if width > MAX_WIDTH:
            raise ValueError(f"{name} of {width:,} numbers, and the limit is {MAX_WIDTH:,}")
        if vector.shape != (width,):
            raise ValueError(f"{name} of {width} numbers, but one has the shape {list(vector.shape)}")
        if not np.isfinite(vector).all():
            raise ValueError(f"{name}, but one holds a number that is not finite")
        if out is None:
            out = np.full((len(column), width), np.nan, np.float32)
        out[row] = vector
    if width is None:
        raise ValueError(f"{name}, but all its cells are empty")
    return np.full((len(column), width), np.nan, np.float32) if out is None else out


def holds_vectors(column: pd.Series) -> bool:
    """Equally many floats in its first cells. Whole numbers are more likely a list of ids."""
    if column.dtype.kind != "O":
        return False
    with suppress(ValueError, TypeError):
        found = [(cell, x) for cell in column.dropna().head(SAMPLE) if (x := _vector(cell)).size]
        if any(_has_floats(*each) for each in found) and len({x.shape for _, x in found}) == 1:
            rows = np.stack([x for _, x in found])
            return rows.ndim == 2 and rows.shape[1] > 1 and not _are_sets(rows)
    return False


def _has_floats(cell: Any, vector: np.ndarray) -> bool:
    if not isinstance(cell, str):
        return vector.dtype.kind == "f"
    return "." in cell and (vector.size > 2 or "[" in cell) and not _ONE_VALUE.fullmatch(cell.strip())


def _are_sets(rows: np.ndarray) -> bool:
    """Whole numbers or halves, none twice in a row: ids that pandas made floats of, or shoe sizes."""
    rows = np.sort(rows)
    halves = 2 * rows[~np.isnan(rows)]
    coarse = np.isfinite(halves) & (halves == np.rint(halves))
    return bool(coarse.all() and not (rows[:, 1:] == rows[:, :-1]).any())


def _vector(cell: Any) -> np.ndarray:
    if isinstance(cell, str):
        return np.array([] if cell.strip().casefold() in NO_NUMBER else cell.translate(_GAPS).split(), float)
    if not np.iterable(cell):
        return np.array([] if pd.isna(cell) else [cell])
    return np.asarray(np.ma.filled(np.ma.asarray(cell, float), np.nan) if np.ma.is_masked(cell) else cell)
