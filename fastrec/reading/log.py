"""`read_log`: from files or a table in memory to a `Log`.

Sources put their user, item and time columns into the DuckDB table `events`, in the order of their rows;
a pandas DataFrame needs it only for times. Checking, mapping and sorting are then the same for all, and for
logs of any size: the `Room` says whether an array is made at once in memory, or block by block in a file.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pandas as pd
import torch
from duckdb import DuckDBPyConnection

from fastrec.data.columns import Choice, Column, Wanted, columns_of, with_index
from fastrec.data.conditions import Condition
from fastrec.data.database import connect, count_events, expect, fetch, fetch_frame, fetch_texts, within
from fastrec.data.ids import IdMap, is_plain_integer
from fastrec.data.log import FEEDBACK, EarlierSpelling, Form, Log
from fastrec.data.scratch import MEMORY, Room
from fastrec.data.times import BadRow, check_unit, read_times, register_times
from fastrec.reading import files, sharing, sources
from fastrec.reading.sources import Source, Typed
from fastrec.reading.text import TextFile

SAMPLE_ROWS = 20
MAX_EVENTS = 2 * 10**9  # Random draws among events and items together have 31 bits.

Mapped = tuple[IdMap, np.ndarray]  # a column's ids, and each event's row among them


class Layout(NamedTuple):
    """Where the columns are, by position. Only impressions keep the `others`."""

    found: dict[str, int]
    others: list[int]
    form: Form

    @property
    def aliases(self) -> dict[str, int]:
        return self.found | {f"c{i}": i for i in self.others}

    def fetch_others(self, db: DuckDBPyConnection, room: Room) -> pd.DataFrame:
        names = {f"c{i}": name for i, name in zip(self.others, self.form.others, strict=True)}
        return fetch_frame(db, names, room)


class Job(NamedTuple):
    """The arguments of `read_log`, beside the source."""

    wanted: Wanted
    conditions: dict[str, str]
    time_format: str | None
    sep: str | None
    encoding: str | None
    room: Room

    def lay_out(self, columns: Sequence[Column]) -> Layout:
        found = self.wanted.find(columns)
        others = [i for i in range(len(columns)) if self.conditions and i not in found.values()]
        names = {role: columns[i].name for role, i in found.items()}
        text = {name: x for name, x in (("sep", self.sep), ("encoding", self.encoding)) if x}
        form = Form(names, [columns[i].name for i in others], self.conditions, self.time_format, text)
        return Layout(found, others, form)


def read_log(
    source: Source,
    user: Choice = None,
    item: Choice = None,
    time: Choice = None,
    sep: str | None = None,
    *,
    click: str | None = None,
    like: str | None = None,
    dislike: str | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    memory_limit: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Log:
    """Read a log of events: a text, JSON Lines or Parquet file, a glob, or a pandas, Polars or Arrow table.

    `user`, `item` and `time` are column names or positions from 0; usual names are found without them.
    Without a time column, or with `time=False`, the order of the rows is the order of the events.
    `sep` is found from the first lines. `time_format` is a `strptime` format, for dates that could be
    read in two ways. `encoding` is that of a text file, UTF-8 by default.

    With `click`, the rows are impressions, and those that are no click are unclicks. `click`, `like` and
    `dislike` are each a column or a comparison, such as "rating >= 4". An impression that repeats another in
    every column, the time too, is dropped and counted.

    A log that needs more than `memory_limit`, "2GB" by default, is prepared and kept in files without names,
    which are mapped into memory. They lie in the folder `scratch`; by default the temporary folder, unless
    that is in memory itself. Under torchrun, the processes of a node share one copy.

    Raises `FileNotFoundError`, or `ValueError` with the place of the fault. No other row is skipped.
    """
    conditions = {
        kind: str(c) for kind, c in zip(FEEDBACK, (click, like, dislike), strict=True) if c is not None
    }
    if conditions and click is None:
        raise ValueError("like= and dislike= need click=, which says which impressions were clicked")
    labels = {kind: Condition.parse(kind, text).label for kind, text in conditions.items()}
    job = Job(
        Wanted(user, item, time), conditions, time_format, sep, encoding, Room.of(memory_limit, scratch)
    )

    def prepare() -> Log:
        log = _read(source, job)
        if log.times is not None and log.time_dtype == "int64":
            check_unit(log.times.numpy(), job.room)
        if log.feedback is None:
            return log
        for kind, label in labels.items():
            if not log.feedback[:, FEEDBACK.index(kind)].any():
                raise ValueError(f"{label} matches no row{'; leave it out' * (kind != 'click')}")
        return log.without_repeats()

    return sharing.once(prepare, source, job, job.room)


def read_like(source: Any, form: Form, **options: Any) -> Log:
    """Reads as `form` says, unless `options` of `read_log` differ."""
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(source, Log):
        if options:
            raise ValueError(f"this log has been read already: pass {next(iter(options))}= to read_log")
        if form.conditions and source.feedback is None:
            raise ValueError("the newer log must say which rows are clicks: read it with click=")
        return source
    names: dict[str, Any] = {"time": False} | form.names if form.names else {}
    given = names | {"time_format": form.newer_format, "click": form.conditions.get("click")} | options
    log = read_log(source, **form.text | given)
    if len(form.conditions) < 2:
        return log
    with blame("the newer log"):  # `read_log` refuses a kind that no row has, as a day's rows may not
        feedback = feedback_of(log.columns, form.conditions | log.form.conditions)
    return replace(log, feedback=torch.from_numpy(feedback))


def read_stored(path: Path, timed: bool | None = None) -> Log:
    """A run's own histories, which open whatever a new log would be refused for."""
    wanted = Wanted() if timed is None else Wanted("user_id", "item_id", timed and "time")
    return _read(path, Job(wanted, {}, None, None, None, Room.of()))


def feedback_of(frame: pd.DataFrame, conditions: dict[str, str]) -> np.ndarray:
    """[rows, 3]: click, like and dislike."""
    found = {kind: Condition.parse(kind, text).holds(frame) for kind, text in conditions.items()}
    return np.stack([found.get(kind, np.zeros(len(frame), bool)) for kind in FEEDBACK], 1)


def _read(source: Source, job: Job) -> Log:
    name = sources.name_of(source, "a log")
    with files.reading(name), connect(MEMORY if isinstance(source, pd.DataFrame) else job.room) as db:
        if isinstance(source, pd.DataFrame):
            with blame(name):
                return _noted(_read_frame(db, source, job), name, "pandas", source.columns)
        with sources.typed(db, source, job.encoding, job.room) as table:
            if table:
                with blame(name, table.places):
                    return _noted(_read_typed(db, table, job), name, table.kind, table.names)
        texts = files.texts(name, job.wanted, job.sep, job.encoding)
        kind = f"{texts[0].encoding or 'UTF-8'} {texts[0].layout}"
        return _noted(_read_text(db, name, texts, job), name, kind, texts[0].names)


def _noted(log: Log, name: str, kind: str, columns: Iterable[object]) -> Log:
    listed = ", ".join(repr(str(column)) for column in columns)
    return replace(log, origin={"source": name, "read as": kind, "columns": listed})


def _read_frame(db: DuckDBPyConnection, frame: pd.DataFrame, job: Job) -> Log:
    frame = with_index(frame, job.wanted)
    found, others, form = job.lay_out(columns_of(frame.head(SAMPLE_ROWS)))
    if "time" in found:
        register_times(db, frame.iloc[:, found["time"]])
    users, items = (IdMap.build(frame.iloc[:, found[role]]) for role in ("user", "item"))
    return _pack(db, users, items, frame.iloc[:, others].set_axis(form.others, axis=1).copy(), form, MEMORY)


def _read_typed(db: DuckDBPyConnection, table: Typed, job: Job) -> Log:
    layout = job.lay_out(columns_of(table.head(db, SAMPLE_ROWS)))
    table.load(db, layout.aliases, job.room)
    users, items = (_ids(db, role, job.room) for role in ("user", "item"))
    return _pack(db, users, items, layout.fetch_others(db, job.room), layout.form, job.room)


def _read_text(db: DuckDBPyConnection, name: str, texts: list[TextFile], job: Job) -> Log:
    first = texts[0]
    if first.sep == "::" and first.names == ("0", "1", "2", "3") and job.wanted == Wanted():
        job = job._replace(wanted=Wanted(time=3))  # MovieLens, whatever its times look like
    columns = first.columns
    with blame(name):
        layout = job.lay_out(columns)
    expect(db, sum(text.rough_rows for text in texts), job.room)

    @within(job.room)
    def read(paths: list[Path], tidied: bool) -> Log:
        fields = [
            f"{_as_integer(f'c{i}')} AS {alias}"
            if not tidied and alias in layout.found and all(map(is_plain_integer, columns[i].sample))
            else f"c{i} AS {alias}"
            for alias, i in layout.aliases.items()
        ]
        files.load_text(db, first, paths, fields, tidied)
        lines = (f"{text.path}, line {line}" for text in texts for line, _ in text.records())
        with blame(name, lines if tidied else ()):
            users, items = (_ids(db, role, job.room, from_text=True) for role in ("user", "item"))
            if first.skip:
                _refuse_second_header(users, items, layout.form, job.room)
            others = layout.fetch_others(db, job.room)
            return _pack(db, users, items, others, layout.form, job.room, from_text=True)

    # Most files can be read where they lie. Whatever stops that is tried again, and judged, on a tidy copy.
    if first.is_plain:
        with suppress(duckdb.Error, ValueError):
            return read([text.path for text in texts], tidied=False)
    with files.tidy_copies(texts, job.room) as copies:
        return read(copies, tidied=True)


def _as_integer(text: str) -> str:
    """Integers are far quicker to map than text, and stand in for it exactly while they spell it."""
    return f"if({text}::BIGINT::VARCHAR = {text}, {text}::BIGINT, error('not a plain integer'))"


def _ids(db: DuckDBPyConnection, role: str, room: Room, from_text: bool = False) -> Mapped:
    if (count := count_events(db)) > MAX_EVENTS:
        raise ValueError(f"there are {count:,} events, and the limit is {MAX_EVENTS:,}")
    kind = db.table("events").select(f'"{role}"').types[0].id
    if kind in ("list", "array", "struct", "map"):
        raise ValueError(f"the {role} column holds a {kind} in each row, not one id")
    if kind.endswith(("int", "integer", "float", "double", "boolean")):
        values = fetch(db, f"SELECT events.{role} FROM events", room=room)
        ids, rows = IdMap.build(values.data, room)
        rows[values.mask] = -1
        return IdMap(list(map(str, ids.ids.tolist()))) if from_text else ids, rows

    names, codes = fetch_texts(db, role, room)
    ids, rows = IdMap.build(np.fromiter(map(str.strip, names), object) if from_text else names)
    return ids, room.apply(rows.take, codes, reuse=True)


def _pack(
    db: DuckDBPyConnection,
    users: Mapped,
    items: Mapped,
    others: pd.DataFrame,
    form: Form,
    room: Room,
    from_text: bool = False,
) -> Log:
    if not len(users[1]):
        raise ValueError("there are no events")
    for role, (ids, rows) in (("user", users), ("item", items)):
        if rows.min() < 0:
            other = "" if from_text or (ids.is_text and len(ids)) else " or is not an exact integer"
            raise BadRow(
                int(rows.argmin()), f"the {role} id is missing{other}; remove such rows, or give each an id"
            )
    time_format = form.time_format
    form = replace(form, time_format=None) if isinstance(time_format, EarlierSpelling) else form
    if form.time_format and "time" not in form.names:
        raise ValueError("time_format= needs a time column: name it with time=")
    times, spelling = read_times(db, time_format, room) if "time" in form.names else (None, None)
    feedback = feedback_of(others, form.conditions) if form.conditions else None
    db.close()  # Sorting can use the table's memory. Until here, a fault may lead to a second try.
    log = Log.from_rows(users[0], items[0], users[1], items[1], times, feedback, others, room)
    return replace(log, form=replace(form, spelling=spelling))


def _refuse_second_header(users: Mapped, items: Mapped, form: Form, room: Room) -> None:
    """Files that were joined with `cat` have one, and it would pass for an event."""
    user, item = (ids.ids == form.names[role] for role, ids in (("user", users[0]), ("item", items[0])))
    if user.any() and item.any():
        repeats = room.apply(lambda u, i: (u == user.argmax()) & (i == item.argmax()), users[1], items[1])
        if repeats.any():
            raise BadRow(int(repeats.argmax()), "the header appears again")


@contextmanager
def blame(name: str, places: Iterable[str] = ()) -> Iterator[None]:
    """Begin each message with the source, and with the line or row if there is one."""
    try:
        yield
    except BadRow as error:
        place = next(islice(places, error.row, None), f"{name}, row {error.row} (from 0)")
        raise ValueError(f"{place}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
