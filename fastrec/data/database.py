"""DuckDB: a private connection, and the ways out of it into arrays."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastrec.data.scratch import FULL, MEMORY, Room

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

VECTORS = 128  # of 2,048 rows, that are fetched at a time
_FULL = re.compile("|".join(map(os.strerror, FULL)))


@contextmanager
def connect(room: Room = MEMORY) -> Iterator["DuckDBPyConnection"]:
    """A private database that downloads nothing, prints nothing and leaves no files behind.

    It takes half of the `room`'s memory, and keeps the rest of its tables in the scratch folder.
    """
    import duckdb  # only here, so that a `Log` can be made where it is not installed

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
    config["enable_external_file_cache"] = False  # It would hold on to whole files.
    with ExitStack() as stack:
        if room != MEMORY:
            with suppress(OSError):  # A small log needs no disk.
                config["temp_directory"] = str(stack.enter_context(room.folder()))
            config["memory_limit"] = f"{room.limit // 2}B"
        db = stack.enter_context(duckdb.connect(config=config))
        try:
            [(cores,)] = db.execute("SELECT current_setting('threads')").fetchall()
            with within(room):
                yield db.execute(f"SET threads = {min(cores, room.threads)}; SET enable_progress_bar = false")
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C
                db.interrupt()  # or closing would wait for its other threads to finish the query
                raise KeyboardInterrupt from None
            raise


def expect(db: "DuckDBPyConnection", events: float, room: Room) -> None:
    """Puts the tables to come in a file if they will be large: spilled ones are far slower to read."""
    [(folder,)] = db.execute("SELECT current_setting('temp_directory')").fetchall()
    if folder and events > room.events:
        path = f"{folder}/tables".replace("'", "''")
        db.execute(f"ATTACH '{path}' AS tables (RECOVERY_MODE no_wal_writes); USE tables")
        db.execute("SET force_compression = 'uncompressed'; PRAGMA disable_checkpoint_on_shutdown")


@contextmanager
def within(room: Room) -> Iterator[None]:
    """A lack of memory or scratch space is an OSError, so that it is never taken for a fault of the log."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        text = str(error)
        if "max_temp_directory_size" in text or (str(room.place / "fastrec-") in text and _FULL.search(text)):
            raise room.full() from None
        if cause := _FULL.search(text):
            raise OSError(text[: cause.end()].removeprefix("IO Error: ")) from None
        if room == MEMORY:
            raise
        if "no temporary directory" in text:
            raise OSError(f"cannot write to {room.place}: name a folder with scratch= (--scratch)") from None
        if text.startswith("Out of Memory"):
            raise OSError(
                f"this log needs a memory_limit (--memory-limit) above {room.limit:,} bytes"
            ) from None
        raise


def count_events(db: "DuckDBPyConnection") -> int:
    return int(fetch(db, "SELECT count(*) FROM events")[0])


def fetch(
    db: "DuckDBPyConnection",
    query: str,
    *values: object,
    room: Room = MEMORY,
    then: Callable[[np.ma.MaskedArray], np.ndarray] = np.ma.asarray,
) -> np.ma.MaskedArray:
    """A query's only column, masked where it is NULL, and put through the elementwise function `then`.

    With a `room`, the query must give a row for each of the table `events`.
    """
    if room == MEMORY or (count := count_events(db)) <= room.events:
        [column] = db.sql(query, params=values).fetchnumpy().values()
        return np.ma.asarray(then(np.ma.asarray(column)))

    db.execute(query, values)
    data, mask, end = None, None, 0
    while len(frame := db.fetch_df_chunk(VECTORS)):
        part, rows = np.ma.asarray(then(_masked(frame.iloc[:, 0]))), slice(end, end := end + len(frame))
        if part.dtype.hasobject:  # No file holds those, and no caller takes them.
            return part
        data = room.array(count, part.dtype) if data is None else data
        data[rows] = part.data
        if np.ma.is_masked(part):
            mask = room.array(count, bool) if mask is None else mask
            mask[rows] = part.mask
    return np.ma.MaskedArray(data, np.ma.nomask if mask is None else mask)


def _masked(column: pd.Series) -> np.ma.MaskedArray:
    dtype = getattr(column.dtype, "numpy_dtype", None)  # of pandas's own type for integers with gaps
    values = column.to_numpy(dtype, na_value=0) if dtype else column.to_numpy(copy=True)
    return np.ma.MaskedArray(values, column.isna().to_numpy(copy=True))


def fetch_texts(db: "DuckDBPyConnection", column: str, room: Room = MEMORY) -> tuple[np.ndarray, np.ndarray]:
    """The distinct texts in a column of the table `events`, ascending, and each row's place among them."""
    # A Python string per event would cost more than all the rest: fetch hashes, and each text once.
    text = f"coalesce(events.{_quoted(column)}::VARCHAR, '')"
    query = f"SELECT name, hash(name) FROM (SELECT DISTINCT {text} AS name FROM events) ORDER BY name"
    names, hashes = map(np.asarray, db.execute(query).fetchnumpy().values())
    keys, key = (index, f"hash({text})") if (index := pd.Index(hashes)).is_unique else (pd.Index(names), text)

    def places(found: np.ma.MaskedArray) -> np.ndarray:
        return keys.get_indexer(pd.Index(found.data, copy=False))

    return names, fetch(db, f"SELECT {key} FROM events", room=room, then=places).data


def fetch_frame(db: "DuckDBPyConnection", names: dict[str, str], room: Room = MEMORY) -> pd.DataFrame:
    """Those columns of the table `events`, under their new names."""
    columns = []
    for column, name in names.items():
        values = db.table("events").select(_quoted(column))
        if values.types[0].id in ("varchar", "hugeint", "decimal"):  # pandas would get the numbers rounded
            texts, codes = fetch_texts(db, column, room)
            columns.append(
                pd.Series(pd.Categorical.from_codes(codes, pd.Index(texts, dtype=object)), name=name)
            )
        else:
            columns.append(values.df().iloc[:, 0].rename(name))
    return pd.concat(columns, axis=1) if columns else pd.DataFrame()


def write_parquet(frames: pd.DataFrame | Iterable[pd.DataFrame], path: Path) -> None:
    """One frame, or several in turn. DuckDB cannot append to a file, so those first lie beside it."""
    with connect() as db, ExitStack() as stack:
        if isinstance(frames, pd.DataFrame):
            rows = db.from_df(frames)
        else:
            folder, parts = stack.enter_context(Room(place=path.absolute().parent).folder()), []
            for number, frame in enumerate(frames):
                if len(frame) or not number:
                    parts.append(folder / str(number))
                    db.from_df(frame).to_parquet(str(parts[-1]))
            db.execute("SET threads = 1")  # Others would hold their rows until it is their turn.
            rows = db.sql(f"FROM {parquet(db, parts)}")
        rows.to_parquet(str(path.absolute()), compression="zstd")


def parquet(db: "DuckDBPyConnection", paths: list[Path]) -> str:
    """The SQL for these files as one table. It has no parameter, which a view could not take."""
    db.execute("SET VARIABLE paths = ?", [literal(paths)])
    # By name, or DuckDB would cast the ids of later files to the type of the first.
    return "read_parquet(getvariable('paths'), union_by_name = true, hive_partitioning = false)"


def literal(paths: list[Path]) -> list[str]:
    """DuckDB takes every path for a glob or a URL."""
    return [glob.escape(str(path.absolute())) for path in paths]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
