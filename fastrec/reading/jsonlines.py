"""JSON Lines: an object in each line, whose keys are the columns. DuckDB parses them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from fastrec.data.database import literal
from fastrec.reading.text import MAX_LINE, head, is_gzip, numbered_lines

MAX_KEYS = 1000
# Any other column is text: values of mixed kinds too, so that 7 and "7" are one id.
CASTS = {"BOOLEAN": "BOOLEAN", "DOUBLE": "DOUBLE", "BIGINT": "BIGINT", "UBIGINT": "UBIGINT"}
OBJECTS = f"read_ndjson_objects($paths, compression = $compression, maximum_object_size = {MAX_LINE})"
_OPENS = re.compile(r'\s*\{\s*"')


def is_json(path: Path, encoding: str | None) -> bool:
    """Also where something else stands above the objects, so that its line is named."""
    first = [line for line in head(path, encoding) if line.strip()]
    if re.match(r'\s*\[\s*\{\s*"', "".join(first)):
        raise ValueError(f"{path} is JSON, but not JSON Lines: save it with one object in each line")
    objects = sum(bool(_OPENS.match(line)) for line in first)
    return bool(_OPENS.match("".join(first))) or 2 * objects > len(first)


def query(
    db: DuckDBPyConnection, paths: list[Path], encoding: str | None, scratch: Path
) -> tuple[str, dict[str, Any], list[str]]:
    """The SQL of a table, its parameters and its columns' names. Any line may bring a new key."""
    if encoding is None:
        with suppress(duckdb.Error, ValueError):  # A byte-order mark, say: that is judged on a copy.
            return _query(db, paths, "gzip" if is_gzip(paths[0]) else "uncompressed")
    with (copy := scratch / "lines").open("w", encoding="utf-8") as out:
        out.writelines(f"{text}\n" for _, text in lines(paths, encoding))
    try:
        return _query(db, [copy], "uncompressed")
    except (duckdb.Error, ValueError):
        _check_lines(paths, encoding)
        raise


def lines(paths: list[Path], encoding: str | None) -> Iterator[tuple[str, str]]:
    """The place and the text of each row."""
    for path in paths:
        for number, line in numbered_lines(path, encoding):
            if text := line.strip():
                yield f"{path}, line {number}", text


def _query(
    db: DuckDBPyConnection, paths: list[Path], compression: str
) -> tuple[str, dict[str, Any], list[str]]:
    values: dict[str, Any] = {"paths": literal(paths), "compression": compression}
    survey = f"SELECT json_group_structure(json), bool_and(ltrim(json) ^@ '{{') FROM {OBJECTS}"
    [(structure, all_objects)] = db.execute(survey, values).fetchall()
    kinds = dict(_leaves(json.loads(structure))) if all_objects else {}
    if not 0 < len(kinds) <= MAX_KEYS:
        raise ValueError(f"{paths[0]} has {len(kinds):,} different keys, and the limit is {MAX_KEYS:,}")
    values["keys"] = [
        "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys) for keys in kinds
    ]
    columns = ", ".join(f"cells[{i}]::{kind}" for i, kind in enumerate(kinds.values(), 1))
    table = f"(SELECT {columns} FROM (SELECT json_extract_string(json, $keys) AS cells FROM {OBJECTS}))"
    return table, values, list(map(".".join, kinds))


def _leaves(kind: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The keys that lead to each value, and the cast from its text."""
    if isinstance(kind, dict):
        for key, inner in kind.items():
            yield from _leaves(inner, (*keys, key))
    else:
        yield keys, "JSON::VARCHAR[]" if isinstance(kind, list) else CASTS.get(kind, "VARCHAR")


def _check_lines(paths: list[Path], encoding: str | None) -> None:
    """Name the line that DuckDB refused: its own count leaves out blank ones."""
    for place, text in lines(paths, encoding):
        try:
            problem = "" if isinstance(json.loads(text), dict) else "another value"
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "nested too deeply")
        if problem:
            raise ValueError(f"{place}: JSON Lines needs one whole object in each line ({problem})")
