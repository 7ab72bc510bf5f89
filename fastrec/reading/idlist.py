"""A file that lists users or items."""

import re
from os import PathLike

import pandas as pd

from fastrec.data.cells import Cells
from fastrec.data.columns import id_positions
from fastrec.data.ids import IdMap
from fastrec.reading import files, jsonlines
from fastrec.reading.table import id_column, read_table
from fastrec.reading.text import TITLE_LINES

HEAD = 1 << 16  # bytes in which the header must lie


def read_ids(source: str | PathLike[str], role: str, name: str, known: IdMap) -> list[str]:
    """One id on each line, or a table with a column that is named `name`, as usual for the `role`, or id.

    Without a header, a table has its ids first. The `known` ids tell `user|7` and `sku-7,Tea` apart.
    """

    def is_header(fields: list[str]) -> bool:
        if name.isdecimal() and name in fields:  # a position is no name
            return False
        return bool(id_positions(fields, role, name))

    def knows(texts: list[str]) -> bool:
        return bool((known.encode([_unquoted(text.strip()) for text in texts]) >= 0).any())

    ids: list[str] = []
    for path in files.paths(source):
        with path.open("rb") as file:
            head = file.read(HEAD).decode("utf-8-sig", "replace").strip().splitlines()
        if not head:
            continue
        rows = [re.split(r"[,;\t|]", line) for line in head]
        wide = [fields for fields in rows if len(fields) > 1]
        is_table = path.suffix == ".gz" or files.is_parquet(path) or jsonlines.is_json(path, None)
        if is_table or (
            not knows(head) and (any(map(is_header, wide[:TITLE_LINES])) or knows([x[0] for x in wide]))
        ):
            own = _of_table(read_table(path), role, name)
        else:
            try:
                lines = path.read_text("utf-8-sig").strip().split("\n")
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8 text") from None
            own = [_unquoted(line.strip()) for line in lines[is_header(rows[0]) and not knows(head[:1]) :]]
        ids += [each for each in own if each != ""]
    return ids


def _of_table(frame: pd.DataFrame, role: str, name: str) -> list[str]:
    if not len(frame):  # On some nights nothing is sold out.
        return []
    frame, at = id_column(frame, role, name, f"{role}s")
    cells = Cells(frame.iloc[:, at])
    return cells.values.take(cells.codes).dropna().tolist()


def _unquoted(text: str) -> str:
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text
