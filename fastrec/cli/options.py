"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastrec.defaults import MEMORY_LIMIT

Events = Annotated[str, Argument(help="A text, JSON Lines or Parquet file of events, or a quoted glob.")]
NoTime = Annotated[bool, Option("--no-time", help="Keep the order of the rows (time=False).")]
Run = Annotated[Path, Argument(help="A folder written by `fastrec train`.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...  [default: the GPU when there is one]")]
K = Annotated[int, Option("--k", "-k", help="Items for each user.")]
Seen = Annotated[
    bool | None,
    Option(
        "--exclude-seen/--include-seen", help="Leave out items seen before.  [default: unless users repeat]"
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]
Column = Annotated[
    str | None, Option(help="The column's name, or its position from 0.  [default: recognised]")
]
Out = Annotated[Path | None, Option(help="A .csv or .parquet file.  [default: CSV on standard output]")]
History = Annotated[list[str] | None, Option(help="Instead of --user: an item; repeat it, oldest first.")]
Context = Annotated[list[str] | None, Option(help="dumn: COLUMN=VALUE; may be repeated.")]
Table = Annotated[str | None, Option(help="dumn: a file with an id and features in each row.")]
Feedback = Annotated[str | None, Option(help="A column, or a comparison such as 'rating >= 4'.")]
Separator = Annotated[str | None, Option(help="The separator.  [default: recognised]")]
TimeFormat = Annotated[str | None, Option(help="A strptime format, such as %d/%m/%Y.")]
Encoding = Annotated[str | None, Option(help="Such as cp1252.  [default: UTF-8]")]
MemoryLimit = Annotated[
    str | None, Option(help=f"A log that needs more is kept in scratch files.  [default: {MEMORY_LIMIT}]")
]
Scratch = Annotated[Path | None, Option(help="The folder for those.  [default: a temporary one on a disk]")]
IdFile = Annotated[Path | None, Option(help="The same from a file: an id on each line, or a table.")]
Candidate = Annotated[list[str] | None, Option(help="Choose among these items; may be repeated.")]
Exclude = Annotated[list[str] | None, Option(help="Never choose this item; may be repeated.")]


def as_pairs(option: str, pairs: list[str] | None) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs or []):
        raise ValueError(f"{option} takes COLUMN=VALUE")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None
