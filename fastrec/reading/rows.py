"""Rows that come after training, named as the log's were: impressions to predict, and newer feedback."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastrec.data.columns import Wanted, columns_of, matches, position, usual_for, with_index
from fastrec.data.ids import IdMap
from fastrec.data.log import Form, Log
from fastrec.data.times import BadRow, times_of
from fastrec.reading.log import SAMPLE_ROWS, blame
from fastrec.reading.table import read_table

OWN = {"user": "user_id", "item": "item_id", "time": "time"}  # as `Log.to_frame` names them


class Rows(NamedTuple):
    users: np.ndarray  # the ids, as they were given
    items: np.ndarray
    times: np.ndarray | None
    frame: pd.DataFrame

    @classmethod
    def read(cls, source: Any, form: Form, what: str, time_format: str | None) -> "Rows":
        frame = source.to_frame() if isinstance(source, Log) else read_table(source)
        frame = with_index(with_index(frame, Wanted(**form.names)), Wanted())
        names = list(map(str, frame.columns))

        def column(role: str) -> pd.Series:
            name = form.names[role]
            renamed = not matches(names, name) and OWN[role] in names and OWN[role] not in form.others
            return frame.iloc[:, position(names, OWN[role] if renamed else name, f"for the {role}")]

        with blame(what):
            users, items = (_ids(column(role), role) for role in ("user", "item"))
            timed = "time" in form.names and len(frame)
            if not (timed and (matches(names, form.names["time"]) or _hides_time(frame, form))):
                return cls(users, items, None, frame)
            times = column("time")
            stored = None if times.dtype.kind == "M" else form.newer_format
            return cls(users, items, times_of(times, time_format or stored), frame)


def _hides_time(frame: pd.DataFrame, form: Form) -> bool:
    """A time under another name must not be passed over: its row would see the future."""
    known = [*form.names.values(), *(name for name in form.others if not name.isdecimal())]  # not by position
    new = [column for column in columns_of(frame.head(SAMPLE_ROWS)) if not matches(known, column.name)]
    return any(column.may_be_time or usual_for("time", [column.name]) for column in new)


def _ids(column: pd.Series, role: str) -> np.ndarray:
    ids, rows = IdMap.build(column)
    if len(rows) and rows.min() < 0:
        raise BadRow(int(rows.argmin()), f"the {role} id is missing")
    return ids.decode(rows)
