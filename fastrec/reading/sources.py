"""What kind of source a log or a table is. Those whose columns have types all become a table of DuckDB's."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import pandas as pd
from duckdb import DuckDBPyConnection

from fastrec.data.database import fetch, parquet
from fastrec.data.scratch import MEMORY, Room
from fastrec.reading import files, jsonlines


@runtime_checkable
class Arrow(Protocol):
    """A table of Polars, PyArrow or any other library that speaks Arrow. None of them is imported here."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Source = str | os.PathLike[str] | pd.DataFrame | Arrow


class Typed(NamedTuple):
    kind: str
    table: str  # SQL
    values: Any  # its parameters
    names: list[str]
    places: Iterable[str] = ()  # of the rows, where they are lines

    def load(self, db: DuckDBPyConnection, aliases: dict[str, int], room: Room = MEMORY) -> None:
        """Fills the table `events` with the columns at these positions."""
        columns = ", ".join(f"#{i + 1} AS {alias}" for alias, i in aliases.items())
        kind = "TABLE"
        if self.kind == "Parquet" and fetch(db, f"SELECT count(*) FROM {self.table}")[0] > room.events:
            kind = "VIEW"  # Its columns are read as quickly where they lie.
        db.execute(f"CREATE {kind} events AS SELECT {columns} FROM {self.table}", self.values)

    def head(self, db: DuckDBPyConnection, rows: int) -> pd.DataFrame:
        """As text."""
        query = f"SELECT COLUMNS(*)::VARCHAR FROM {self.table} LIMIT {rows}"
        return db.execute(query, self.values).df().set_axis(self.names, axis=1)


def name_of(source: object, what: str) -> str:
    """For messages."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, pd.DataFrame | Arrow) and not isinstance(source, pd.Series):
        return f"the {type(source).__name__}"
    advice = "; collect() it" if hasattr(source, "collect") else ""
    raise ValueError(
        f"{what} is a path, a glob, or a pandas, Polars or Arrow table, not a {type(source).__name__}{advice}"
    )


@contextmanager
def typed(db: DuckDBPyConnection, source: Any, encoding: str | None, room: Room) -> Iterator[Typed | None]:
    """None for delimited text."""
    if not isinstance(source, str | os.PathLike):
        yield _arrow(db, source)
    elif files.is_parquet((paths := files.paths(source))[0]):
        table = parquet(db, paths)
        names = [name for name, *_ in db.execute(f"FROM {table} LIMIT 0").description]
        yield Typed("Parquet", table, None, names)
    elif jsonlines.is_json(paths[0], encoding := files.codec(encoding)):
        with room.folder() as scratch:
            places = (place for place, _ in jsonlines.lines(paths, encoding))
            yield Typed("JSON Lines", *jsonlines.query(db, paths, encoding, scratch), places)
    else:
        yield None


def _arrow(db: DuckDBPyConnection, source: Any) -> Typed:
    if (polars := sys.modules.get("polars")) and isinstance(source, polars.DataFrame):
        source = source.cast({polars.Null: polars.String})  # DuckDB refuses its columns of nothing.
    # Through the bare stream DuckDB needs no PyArrow. That can be read only once.
    db.from_arrow(source.__arrow_c_stream__()).create("arrow")
    return Typed("Arrow", "arrow", None, db.table("arrow").columns)
