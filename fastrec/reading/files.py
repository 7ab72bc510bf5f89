"""Finds the files of a source, and hands them to DuckDB."""

import codecs
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from fastrec.data.columns import Wanted
from fastrec.data.database import literal
from fastrec.data.scratch import Room
from fastrec.reading.text import TextFile, look
from fastrec.storage import as_path


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, PermissionError) as error:
        raise ValueError(f"cannot read {name}: {str(error).splitlines()[0]}") from None


def texts(name: str, wanted: Wanted, sep: Any, encoding: str | None, log: bool = True) -> list[TextFile]:
    """The layout of each of a source's files, which must be the same."""
    sep, encoding = _separator(sep), codec(encoding)
    first, *others = (look(path, wanted, sep, encoding, log) for path in paths(name))
    if other := next((file for file in others if file != first), None):
        raise ValueError(f"{other.path} does not have the same header and separator as {first.path}")
    return [first, *others]


@contextmanager
def tidy_copies(files: list[TextFile], room: Room) -> Iterator[list[Path]]:
    """Where DuckDB refuses a row of the copies, the error names its line in the original."""
    with room.folder() as folder:
        try:
            yield [file.tidy(folder / str(i)) for i, file in enumerate(files)]
        except duckdb.Error:
            for file in files:
                file.check_rows()
            raise


def load_text(
    db: DuckDBPyConnection, like: TextFile, paths: list[Path], fields: list[str], tidied: bool
) -> None:
    """Fills the table `events` with `fields`, which are expressions in the columns c0, c1, ..."""
    options = like.options(tidied)
    table = f"read_csv($paths, {', '.join(f'{option} = ${option}' for option in options)})"
    query = f"CREATE OR REPLACE TABLE events AS SELECT {', '.join(fields)} FROM {table}"
    db.execute(query, {"paths": literal(paths), **options})


def paths(source: str | os.PathLike[str]) -> list[Path]:
    path = as_path(source)
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file, or several as in '{path / '*.csv'}'")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a pipe or a device: save the log to a file first")
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    if found := sorted(filter(Path.is_file, matches)):
        return found
    raise FileNotFoundError(f"no such file: {os.fspath(source)}")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _separator(sep: Any) -> str | None:
    sep = {"\\t": "\t", "\\s+": " "}.get(sep, sep)  # as a shell passes a tab, and as pandas spells spaces
    if sep is not None and (
        not isinstance(sep, str) or not 0 < len(sep.encode()) <= 4 or set(sep) & set('"\r\n')
    ):
        raise ValueError(f"sep={sep!r} must be 1 to 4 bytes, without quotes or line ends")
    return sep


def codec(encoding: str | None) -> str | None:
    """None for UTF-8, which DuckDB reads as it is."""
    try:
        "".encode(encoding or "utf-8")  # refuses codecs that are not for text
        return None if codecs.lookup(encoding or "utf-8").name.startswith("utf-8") else encoding
    except LookupError:
        raise ValueError(f"unknown encoding={encoding!r}") from None
