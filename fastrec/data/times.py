"""Times as numbers, as ISO 8601 or in a local spelling, to one 64-bit value each."""

from collections.abc import Iterator
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
from duckdb import DuckDBPyConnection

from fastrec.data.database import connect, fetch
from fastrec.data.log import EarlierSpelling
from fastrec.data.scratch import MEMORY, Room

_DATES = [
    *(date.replace("/", gap) for date in ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y") for gap in "/.-"),
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%y-%m-%d", "%y/%m/%d", "%d-%b-%Y", "%d-%b-%y"),
    *(date.replace("%b", month) for date in ("%d %b %Y", "%b %d, %Y", "%b %d %Y") for month in ("%b", "%B")),
]
# No %z: with it DuckDB takes 30 February for 1 March.
_CLOCKS = ["%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S.%f"]
_ENDINGS = ["", *(gap + clock for gap in (" ", ", ") for clock in _CLOCKS)]


class BadRow(ValueError):
    """A fault in an event. Whoever knows the source turns its row, from 0, into a place."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


class Reading(NamedTuple):
    """One way to read the text in `time`: SQL that gives NULL where it does not fit."""

    sql: str
    dtype: str
    formats: tuple[str, ...] = ()

    def run(self, db: DuckDBPyConnection, room: Room = MEMORY, rows: str = "events") -> np.ma.MaskedArray:
        query = f"SELECT {self.sql} FROM (SELECT time::VARCHAR AS time FROM {rows})"
        return fetch(db, query, *([list(self.formats)] if self.formats else []), room=room, then=self._typed)

    def _typed(self, numbers: np.ma.MaskedArray) -> np.ma.MaskedArray:
        times = numbers.view(self.dtype)
        if self.formats:  # %Y also takes the 24 of 01/02/24, and every format takes "infinity".
            times[(times.data < np.datetime64("1000")) | (times.data > np.datetime64("9999"))] = np.ma.masked
        return times


# A cast to BIGINT alone would round 1.5.
_INTEGER = Reading(r"if(regexp_full_match(time, '\s*[+-]?\d+(\.0*)?\s*'), try(time::BIGINT), NULL)", "int64")
_FLOAT = Reading("if(isfinite(try(time::DOUBLE)), try(time::DOUBLE), NULL)", "float64")
# The cast that ignores zones is much the quicker. The pattern keeps out 01/02/24 and "infinity".
_ISO = Reading(
    r"""CASE WHEN strlen(time) = 19 AND time[17] = ':' OR suffix(time, 'Z')
             THEN epoch_ns(TRY_CAST(time AS TIMESTAMP_NS))
             WHEN regexp_matches(time, '^\s*\d{4}')
             THEN epoch_ns(TRY_CAST(replace(replace(time, ' +', '+'), ' -', '-') AS TIMESTAMPTZ_NS)) END""",
    "datetime64[ns]",
)


def _spelled(*formats: str) -> Reading:
    return Reading("epoch_us(try_strptime(time, ?))", "datetime64[us]", formats)


def register_times(db: DuckDBPyConnection, times: pd.Series) -> None:
    if isinstance(times.dtype, pd.DatetimeTZDtype):  # DuckDB would drop its nanoseconds.
        times = times.dt.tz_convert(None)
    # DuckDB would infer the type of objects from a sample.
    times = times.astype("string") if times.dtype.kind == "O" else times.copy()
    db.register("events", times.to_frame("time"))


def times_of(column: pd.Series, time_format: str | None = None) -> np.ndarray:
    if column.dtype == np.int64 and not time_format:  # a database would take most of a small request's time
        return column.to_numpy()
    with connect() as db:
        register_times(db, column)
        return read_times(db, time_format)[0]


def comparable(*times: np.ndarray) -> list[np.ndarray]:
    """The times of several sources, in one dtype."""
    if len({each.dtype.kind == "M" for each in times}) > 1:
        raise ValueError("dates cannot be compared with times that are numbers; write both as the log does")
    return [each.astype(np.result_type(*times), copy=False) for each in times]


def read_times(
    db: DuckDBPyConnection, time_format: str | None, room: Room = MEMORY
) -> tuple[np.ndarray, str | None]:
    """The column `time` of the table `events`, as int64, float64 or datetime64, and any local spelling."""
    kind, spelling = db.table("events").select("time").types[0].id, None
    usual, time_format = (
        (time_format, None) if isinstance(time_format, EarlierSpelling) else (None, time_format)
    )
    if kind in ("varchar", "decimal") or (time_format and "int" in kind):
        column, spelling = _parse(db, time_format, usual, room)
    else:
        is_date = kind == "date" or (kind.startswith("timestamp") and kind != "timestamp_ns")
        query = f"SELECT {'make_timestamp(epoch_us(time))' if is_date else 'time'} FROM events"
        column = fetch(db, query, room=room)
    if column.dtype.kind not in "iufM":
        raise ValueError(
            f"the time column holds {kind} values, not numbers or dates: choose another with time="
        )
    return _plain(column, room), spelling


def check_unit(times: np.ndarray, room: Room) -> None:
    """Seconds and milliseconds since 1970 in one column would sort as two ages, a thousandfold apart."""
    if times.dtype.kind != "M" and 3e8 < times.min() < 4e9 and 3e11 < times.max() < 4e12:
        parts = (times[rows] for rows in room.blocks(len(times)))
        if not any(((x > 4e9) & (x < 3e11)).any() for x in parts):
            raise ValueError(
                f"the times mix seconds, such as {times.min()}, and milliseconds, such as {times.max()};"
                " write them in one unit"
            )


def _plain(column: np.ma.MaskedArray, room: Room) -> np.ndarray:
    times, blocks = column.data, room.blocks(len(column))
    for rows in blocks:
        if (missing := np.ma.getmask(column[rows]) | ~np.isfinite(times[rows])).any():
            raise BadRow(rows.start + int(missing.argmax()), "the time is missing")
    parts, dtype = (times[rows] for rows in blocks), "int64"
    if times.dtype.kind == "M":
        # One unit for the same dates, whatever their source.
        finer = times.dtype == "datetime64[ns]" and any((x.view(np.int64) % 1000).any() for x in parts)
        dtype = "datetime64[ns]" if finer else "datetime64[us]"
    elif times.dtype.kind == "u" and times.max() >= 2**63:
        raise BadRow(int(times.argmax()), f"the time {times.max()} does not fit 64 signed bits")
    elif times.dtype.kind == "f" and not all(((x == np.rint(x)) & (np.abs(x) < 2**63)).all() for x in parts):
        return room.apply(lambda x: x.astype(np.float64) + 0.0, times)  # -0.0 and 0.0 are one time
    return times if times.dtype == dtype else room.apply(lambda x: x.astype(dtype), times)


def _parse(
    db: DuckDBPyConnection, time_format: str | None, usual: str | None, room: Room
) -> tuple[np.ma.MaskedArray, str | None]:
    """Read all of the text in one way. Where two ways fit and disagree, refuse."""
    db.execute("SET TimeZone = 'UTC'")  # A time without a zone must not depend on the machine.
    fits: list[tuple[Reading, np.ma.MaskedArray]] = []
    row = 0  # where the reading that got furthest failed
    for reading in sorted(_candidates(db, time_format), key=lambda each: usual not in each.formats):
        times = reading.run(db, room)
        if np.ma.is_masked(times):
            row = max(row, int(np.ma.getmaskarray(times).argmax()))
        elif not reading.formats or usual in reading.formats:
            return times, usual
        elif not fits:
            fits.append((reading, times))
        elif (differ := room.apply(np.not_equal, times.data, fits[0][1].data)).any():
            row, choices = int(differ.argmax()), f"{fits[0][0].formats[0]!r} or {reading.formats[0]!r}"
            raise BadRow(row, f"the time {_text(db, row)!r} is ambiguous: pass time_format={choices}")
    if fits:
        return fits[0][1], fits[0][0].formats[0]
    if not (text := _text(db, row)):
        raise BadRow(row, "the time is missing")
    if time_format:
        raise BadRow(row, f"the time {text!r} does not fit time_format={time_format!r}")
    advice = " like those before it" if row else ": pass time_format=, or another column as time="
    raise BadRow(row, f"cannot read the time {text!r}{advice}")


def _candidates(db: DuckDBPyConnection, time_format: str | None) -> Iterator[Reading]:
    """The readings that fit the first time."""

    def fits(reading: Reading) -> bool:
        return bool(reading.run(db, rows="events LIMIT 1").count())

    if time_format:
        try:
            yield from filter(fits, [_spelled(time_format)])
        except (duckdb.InvalidInputException, duckdb.BinderException):
            raise ValueError(f"time_format={time_format!r} is not a format like '%d/%m/%Y %H:%M'") from None
        return
    yield from filter(fits, [_INTEGER, _FLOAT, _ISO])
    for date in _DATES:
        formats = [date + ending for ending in _ENDINGS]
        if fits(_spelled(*formats)):
            # Formats are tried in turn, so the likeliest goes first.
            yield _spelled(next(each for each in formats if fits(_spelled(each))), *formats)


def _text(db: DuckDBPyConnection, row: int) -> str:
    return fetch(db, "SELECT coalesce(time::VARCHAR, '') FROM events LIMIT 1 OFFSET ?", row)[0].strip()[:60]
