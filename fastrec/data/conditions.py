"""Conditions on a log's rows: `COLUMN`, or `COLUMN OP VALUE`."""

import operator
import re
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fastrec.data.cells import Cells
from fastrec.data.columns import column_named
from fastrec.data.times import BadRow, comparable, times_of

OPS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_PARTS = re.compile(r"\s*([^=!<>]*[^=!<>\s])\s*(?:(==?|!=|<>|[<>]=?)\s*([^=<>\s].*?))?\s*")
_JOINED = re.compile(r".*(\s(and|or)\s|[&|]).*[=<>]", re.I)


class Condition(NamedTuple):
    label: str  # as the user wrote it, for messages
    column: str
    op: str | None
    value: str

    @classmethod
    def parse(cls, name: str, text: object) -> Self:
        label = f"{name}={text!r}"
        parts = _PARTS.fullmatch(str(text))
        if not parts or _JOINED.match(parts[3] or ""):
            raise ValueError(f"{label} must be a column, or one comparison such as 'rating >= 4'")
        return cls(label, parts[1].strip("\"'"), parts[2], (parts[3] or "").strip("\"'"))

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        """For each row. A bare column holds where it is true or above zero; a missing value never does."""
        cells, value = Cells(column_named(frame, self.column, self.label)), Cells(pd.Series([self.value]))
        if re.match(r"\d{4}-\d\d-\d\d", self.value):
            return self._holds_on_dates(cells)[cells.codes]
        compare, number = OPS[self.op or ">"], value.numbers[0] if self.op else 0.0
        if not np.isnan(number) and cells.stray is None:
            return (compare(cells.numbers, number) & ~np.isnan(cells.numbers))[cells.codes]
        if self.op and compare in (operator.eq, operator.ne):
            return (compare(cells.texts, value.texts[0]) & (cells.texts != "")).to_numpy()[cells.codes]
        if self.op and np.isnan(number):
            raise ValueError(f"{self.label}: {self.value!r} is no number, nor a date such as 2024-03-01")
        advice = "" if self.op else f"; compare it, as in '{self.column} = {cells.stray}'"
        raise ValueError(f"{self.label}: the column holds {cells.stray!r}, which is no number{advice}")

    def holds_at(self, times: np.ndarray) -> np.ndarray:
        """For each of `times`, compared exactly."""
        try:
            return OPS[self.op or ""](*comparable(times, times_of(pd.Series([self.value]))))
        except (BadRow, KeyError):
            raise ValueError(f"{self.label} needs a number, or a date such as 2024-03-01") from None
        except ValueError as error:
            raise ValueError(f"{self.label}: {error}") from None

    def _holds_on_dates(self, cells: Cells) -> np.ndarray:
        """For each of the distinct values."""
        present, found = (cells.texts != "").to_numpy(), np.zeros(len(cells.values), bool)
        compact = "%Y%m%d" if cells.texts[present].str.fullmatch(r"\d{8}").all() else None
        try:
            found[present] = self.holds_at(
                times_of((cells.texts if compact else cells.spelled)[present], compact)
            )
        except BadRow as error:
            problem = str(error).split(": pass")[0]  # time_format= is for the log's times
            raise ValueError(f"{self.label}: {problem}; write the column's dates as 2024-03-01") from None
        return found
