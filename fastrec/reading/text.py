"""Delimited text: how a file is laid out, and where its rows are. DuckDB reads the rows themselves."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from fastrec.data.columns import Column, Wanted, usual_for

SEPARATORS = ("\t", "::", ";", ",", "|", " ")  # The later ones are likelier to be part of a value.
MAX_LINE = 2_000_000  # DuckDB's limit
HEAD_LINES = 200
TITLE_LINES = 50

Record = tuple[int, list[str]]  # the line on which a row starts, from 1, and its fields


@dataclass(frozen=True)
class TextFile:
    """Files are equal when one set of options reads them all."""

    path: Path = field(compare=False)
    encoding: str | None
    sep: str
    skip: int  # lines before the first event
    names: tuple[str, ...]
    sample: list[list[str]] = field(compare=False)

    @property
    def columns(self) -> list[Column]:
        samples = _transposed(self.sample, len(self.names))
        return list(map(Column, self.names, samples))

    @property
    def is_plain(self) -> bool:
        """Whether DuckDB may read it where it lies. It counts lines of titles in its own way."""
        return self.encoding is None and self.skip <= 1

    @property
    def rough_rows(self) -> float:
        size = self.path.stat().st_size * (4 if is_gzip(self.path) else 1)
        return size * len(self.sample) / (sum(len(",".join(row)) + 1 for row in self.sample) or 1)

    @property
    def layout(self) -> str:
        """In words."""
        first = self.skip - sum(name.count("\n") for name in self.names)
        header = f"the header in line {first}" if self.skip else "no header"
        return f"text separated by {self.sep!r}, with {header}"

    def options(self, tidied: bool) -> dict[str, Any]:
        """For DuckDB's `read_csv`. Its sniffer is off: it is slow, and stumbles over titles."""
        return {
            "auto_detect": False,
            "hive_partitioning": False,
            "header": False,
            "buffer_size": 1 << 21,  # Threads share a file by buffers, and the default is 32 MB.
            "columns": {f"c{i}": "VARCHAR" for i in range(len(self.names))},
            "sep": self.sep,
            "quote": _quote(self.sep),
            "escape": _quote(self.sep),
            "skip": 0 if tidied else self.skip,
            "compression": "gzip" if not tidied and is_gzip(self.path) else "none",
        }

    def tidy(self, copy: Path) -> Path:
        """Write the events as DuckDB needs them: UTF-8, one line ending, nothing in blank lines."""
        blank = re.compile(rf'\n(?:[^\S\n]|{re.escape(self.sep)}|"")++(?=\n)')
        with _open(self.path, self.encoding) as file, copy.open("w", encoding="utf-8", newline="") as out:
            for _ in range(self.skip):
                file.readline()
            while block := file.read(1 << 22) + file.readline():
                block = blank.sub("\n", "\n" + block.removeprefix("\ufeff") + "\n")
                out.write(_single_spaced(block) if self.sep == " " else block)
        return copy

    def records(self, strict: bool = False) -> Iterator[Record]:
        """The events with their lines. This is slow, and only serves to report a fault."""
        with _open(self.path, self.encoding) as file:
            yield from (record for record in _split(_lines(file), self.sep, strict) if record[0] > self.skip)

    def check_rows(self) -> None:
        """Name the row that DuckDB refused: its own count leaves out some lines."""
        width = len(self.names)
        for line, fields in self.records(strict=True):
            if len(fields) < width or any(fields[width:]):
                raise ValueError(f"{self.path}, line {line}: expected {width} fields, found {len(fields)}")


def look(path: Path, wanted: Wanted, sep: str | None, encoding: str | None, log: bool) -> TextFile:
    """Find the separator and the header in the first lines. A table that is no `log` may hold lists."""
    lines = head(path, encoding)
    splits = {each: _readable(lines, each) for each in ([sep] if sep else SEPARATORS)}
    sep, header = (
        _named_header(splits, wanted) or (not log and _table_header(splits)) or _any_header(splits, wanted)
    )
    records = splits[sep]
    rows = [fields for _, fields in records]
    if header is None:
        if (width := _usual_width(rows)) < 2:
            raise ValueError(f"{path} has only one column: pass its separator as sep=")
        while width > 2 and not any(any(row[width - 1 :]) for row in rows):  # Lines end in a separator.
            width -= 1
        return TextFile(path, encoding, sep, 0, tuple(map(str, range(width))), rows)

    names, below = rows[header], rows[header + 1 :]
    while not names[-1] and len(names) > _usual_width(below):  # Only the header ends in a separator.
        names.pop()
    for line, title in records[:header]:
        if len(title) == len(names) and all(_alike(title, below)):
            raise ValueError(f"{path}, line {line}: an event stands above the header")
    skip = records[header][0] + sum(name.count("\n") for name in names)
    return TextFile(path, encoding, sep, skip, tuple(names), below)


def head(path: Path, encoding: str | None) -> list[str]:
    with path.open("rb") as file:
        if file.read(4) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            raise ValueError(f"{path} is a spreadsheet or a zip archive: save or unpack the table as CSV")
    lines, filled = [], 0
    for number, line in numbered_lines(path, encoding):
        if "\0" in line:
            raise ValueError(
                f"{path} is neither text nor Parquet, for line {number} holds a zero byte;"
                " if it is UTF-16, pass encoding='utf-16'"
            )
        lines.append(line)
        if (filled := filled + bool(line.strip())) == HEAD_LINES:
            break
    if not filled:
        raise ValueError(f"{path} is empty")
    return lines


def numbered_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    with _open(path, encoding) as file:
        yield from enumerate(_lines(file), 1)


def _named_header(splits: dict[str, list[Record]], wanted: Wanted) -> tuple[str, int] | None:
    """The separator and the index of the first row that names a user and an item."""
    for sep, records in splits.items():
        for i, (_, fields) in enumerate(records[:TITLE_LINES]):
            # "Sales by user and item" is a title, unless the rows below are split by spaces too.
            if wanted.is_named("user", fields) and wanted.is_named("item", fields):
                below = [row for _, row in records[i + 1 :]]
                if sep != " " or _usual_width(below) in (0, len(fields)):
                    return sep, i
    return None


def _table_header(splits: dict[str, list[Record]]) -> tuple[str, int] | None:
    """A first full row that names an id, or that has a name above a column of numbers."""
    for sep, records in splits.items():
        rows = [fields for _, fields in records]
        width = _usual_width(rows)
        at = _first_full(rows, width)
        if at is None or sep == " ":
            continue
        columns = zip(rows[at], _transposed(rows[at + 1 :], width), strict=True)
        over_numbers = any(
            name[:1].isalpha() and below and all(map(str.isdecimal, below)) for name, below in columns
        )
        if over_numbers or any(usual_for(role, rows[at]) for role in ("user", "item")):
            return sep, at
    return None


def _any_header(splits: dict[str, list[Record]], wanted: Wanted) -> tuple[str, int | None]:
    """The separator that splits most rows, and the index of the first full row if that is no event."""
    tables = {sep: [fields for _, fields in records] for sep, records in splits.items()}
    sep = max(tables, key=lambda sep: _usual_width(tables[sep]) > 1)
    rows, width = tables[sep], _usual_width(tables[sep])
    if (start := _first_full(rows, width)) is None:
        return sep, None
    first, below = rows[start], rows[start + 1 :]
    if any(wanted.is_named(role, first) for role in wanted._fields):
        is_header = True
    elif any(value[:1].isdigit() for value in first):
        is_header = False
    elif below and any(all(value[:1].isdigit() for value in column) for column in _transposed(below, width)):
        is_header = True
    else:  # All is text. In doubt it is a header, so that the caller is asked for names or positions.
        is_header = not any(_alike(first, below)) and not wanted.by_position("user")
    return sep, start if is_header else None


def _first_full(rows: list[list[str]], width: int) -> int | None:
    """A title is narrower than the table, or fills only one of its cells."""
    return next((i for i, row in enumerate(rows) if len(row) == width and sum(map(bool, row)) > 1), None)


def _transposed(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[i] for row in rows if len(row) >= width] for i in range(width)]


def _alike(row: list[str], below: list[list[str]]) -> list[bool]:
    """Which values have their like further down: `u1` is like `u22`."""
    columns = _transposed(below, len(row))
    return [
        bool(value) and _shape(value) in map(_shape, column)
        for value, column in zip(row, columns, strict=True)
    ]


def _shape(value: str) -> str:
    return re.sub(r"\d+", "0", value)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width > 1), default=0)


def _quote(sep: str) -> str:
    return "" if sep == "::" else '"'  # MovieLens's files quote nothing.


def _single_spaced(text: str) -> str:
    return re.sub(r'("[^"\n]*")|(?<![^ \n]) +| +(?=\n|\Z)', r"\1", text.replace("\t", " "))


def _readable(lines: list[str], sep: str) -> list[Record]:
    """The rows up to any fault: the separator may be the wrong one, and faults are reported later."""
    records: list[Record] = []
    with suppress(csv.Error):
        records.extend(_split(lines, sep))
    return records


def _split(lines: Iterable[str], sep: str, strict: bool = False) -> Iterator[Record]:
    """The rows that are not blank."""
    if sep == " ":
        lines = map(_single_spaced, lines)
    elif len(sep) > 1:  # The csv module takes one character.
        lines = (line.replace(sep, "\x1f") for line in lines)
    delimiter = "\x1f" if len(sep) > 1 else sep
    quote = _quote(sep) or None
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(fields := [value.strip() for value in row]):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(
            f"line {line}: a quote is stray or not closed, or a field is too long ({error})"
        ) from None


class _LongLine(Exception):
    pass


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise _LongLine(f"line {number}: longer than the limit of {MAX_LINE:,} characters")
        yield line.removeprefix("\ufeff") if number == 1 else line


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open(path: Path, encoding: str | None) -> Iterator[TextIO]:
    opener: Any = gzip.open if is_gzip(path) else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8") as file:
            yield file
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text: pass its encoding=, such as 'cp1252' or 'utf-16'"
        ) from None
    except (csv.Error, _LongLine) as error:
        raise ValueError(f"{path}, {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
