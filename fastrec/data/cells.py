"""What a column's cells say, whether they came as text, from Parquet or in a DataFrame."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "\\n", "-", "?")
_TRUTH = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}


class Cells:
    """All work is done on the distinct values. Row `i` holds the one at `codes[i]`."""

    def __init__(self, column: pd.Series) -> None:
        self.name = str(column.name)
        if isinstance(column.dtype, pd.SparseDtype):
            column = pd.Series(column.to_numpy())
        if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
            column = column.map(_joined)
        self.codes, values = column.factorize(use_na_sentinel=False)
        self.values = pd.Index(values)

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "iufb"

    @cached_property
    def spelled(self) -> pd.Series:
        """As text without outer spaces, and "" where a value is missing."""
        values = pd.Series(self.values.astype(object))
        return values.where(values.notna(), "").astype(str).str.strip()

    @cached_property
    def texts(self) -> pd.Series:
        """One spelling for each value: lower case, and 1 for 1.0."""
        return self.spelled.str.casefold().str.replace(r"^(-?\d+)(\.0+|,00?)$", r"\1", regex=True)

    @property
    def may_be_thousands(self) -> bool:
        commas = self.spelled[self.spelled.str.contains(",")]
        return bool(commas.str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?").all())

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN where a value is no number. Truth values are 1 and 0, and ISO dates are seconds.

        1,200 is no number, unless other values show whether its comma is a decimal one.
        """
        if self.is_numeric:
            return self.values.to_numpy(np.float64, na_value=np.nan)
        texts = self.texts.replace(_TRUTH)
        if not self.may_be_thousands:
            texts = texts.str.replace(",", ".")
        elif texts.str.contains(r",\d+[.,]").any():
            texts = texts.str.replace(",", "")
        dated = texts[texts.str.match(r"\d{4}-\d\d-\d\d")].str.upper()
        dates = pd.to_datetime(dated, format="ISO8601", utc=True, errors="coerce")
        seconds = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        return pd.to_numeric(texts, errors="coerce").astype(float).fillna(seconds).to_numpy()

    @property
    def stray(self) -> str | None:
        """A value that is neither a number nor missing, if there is one."""
        if self.is_numeric:
            return None
        return next(iter(self.texts[np.isnan(self.numbers) & ~self.texts.isin(NO_NUMBER)]), None)

    def plain(self) -> Any:
        """The column as numbers or text, which any file can hold."""
        if self.is_numeric:
            return self.values.take(self.codes)
        return self.spelled.to_numpy(object)[self.codes]


def _joined(value: Any) -> Any:
    """A list as a file would hold it. The last bar marks even a list of one."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return "".join(f"{each}|" for each in (sorted(value) if isinstance(value, set) else value))
    return str(value) if isinstance(value, dict) else value
