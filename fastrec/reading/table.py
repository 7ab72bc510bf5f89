"""Tables that are no logs: of users, of items, or of rows to predict."""

from typing import Any

import numpy as np
import pandas as pd

from fastrec.data.cells import Cells
from fastrec.data.columns import Wanted, id_positions, is_headerless
from fastrec.data.database import connect, fetch_frame
from fastrec.data.directory import Table
from fastrec.data.ids import IdMap
from fastrec.data.log import Log
from fastrec.data.scratch import Room
from fastrec.reading import files, sources
from fastrec.reading.sources import Source


def read_table(source: Source, sep: str | None = None, *, encoding: str | None = None) -> pd.DataFrame:
    """Read a file, a glob of files or a table in memory, in any of the forms that `read_log` takes.

    Text stays text, as categorical columns. Without a header, the columns are named "0", "1", ...
    """
    if isinstance(source, pd.DataFrame):
        return source
    name, room = sources.name_of(source, "a table"), Room.of()
    with files.reading(name), connect() as db, sources.typed(db, source, encoding, room) as table:
        if table:
            table.load(db, {f"c{i}": i for i in range(len(table.names))})
            return fetch_frame(db, {f"c{i}": name for i, name in enumerate(table.names)})
        texts = files.texts(name, Wanted(), sep, encoding, log=False)
        with files.tidy_copies(texts, room) as copies:
            files.load_text(db, texts[0], copies, ["trim(COLUMNS(*), ' \t\xa0')"], tidied=True)
        return fetch_frame(db, {f"c{i}": name for i, name in enumerate(texts[0].names)})


def read_features(source: Any, role: str, log: Log, strict: bool = True) -> Table:
    """A table of the log's users or items. Unless it only adds to an older one, it must describe some."""
    listed, frame = keyed(read_table(source), role, log.form.names.get(role, f"{role}_id"))
    ids = log.users if role == "user" else log.items
    if strict and (listed.encode(ids.ids) < 0).all():
        raise ValueError(
            f"no id in the table of {role}s is in the log: the table has such as {listed.ids[0]!s},"
            f" and the log such as {ids.ids[0]!s}"
        )
    return listed, frame


def id_column(frame: pd.DataFrame, role: str, name: str, what: str) -> tuple[pd.DataFrame, int]:
    """The table, with a named index as a column, and the position of its ids. The log's id is `name`."""
    names = list(map(str, frame.columns))
    if frame.index.name is not None and str(frame.index.name) not in names:
        return id_column(frame.reset_index(), role, name, what)
    found = [0] if is_headerless(names) else id_positions(names, role, name)
    if len(found) != 1 or not len(frame):
        problem = f"needs one column of ids, named {name!r} as in the log" if len(frame) else "has no rows"
        raise ValueError(f"the table of {what} {problem}")
    return frame, found[0]


def keyed(frame: pd.DataFrame, role: str, name: str) -> Table:
    """A table of users or items: its ids, and its other columns in their order."""
    frame, at = id_column(frame, role, name, f"{role}s")
    names = list(map(str, frame.columns))
    ids, rows = IdMap.build(frame.iloc[:, at])
    if rows.min() < 0:
        raise ValueError(f"the table of {role}s has no id in row {rows.argmin()} (from 0)")
    # pandas saves its row numbers under no name.
    rest = frame.iloc[:, [i for i, name in enumerate(names) if i != at and name not in ("", "Unnamed: 0")]]
    if len(ids) < len(rows):
        cells = pd.DataFrame(np.stack([rows, *(Cells(column).codes for _, column in rest.items())], 1))
        if len(twice := (kept := cells.drop_duplicates()[0])[kept.duplicated()]):
            raise ValueError(f"the table of {role}s has different rows for the id {ids.ids[twice.iloc[0]]}")
    return ids, rest.iloc[np.unique(rows, return_index=True)[1]]
