"""Finds a table's columns by name, and those of the user, the item and the time also without one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

Choice = str | int | None  # a column's name or position, or None to recognise it

_EVENT = (
    "event|action|interaction|order|invoice|purchase|transaction|sale|click|view|visit|rating|review|created?"
)
# Patterns for names without case or punctuation. A later one counts only where no earlier one is found.
USUAL = {
    "user": [
        r"(user|customer|cust|client|member|visitor|reviewer|buyer|shopper)(id|no|number)?|uid",
        r"(session|account)(id)?",
    ],
    "item": [
        r"(item|product|article|movie|video|track|song|book|game|news|content|business)(id|no|number|code)?"
        r"|iid|(product)?sku(id)?|asin|isbn|stockcode",
    ],
    "time": [
        rf"({_EVENT}|unix)?(timestamp|datetime|ts)(s|ms|us|ns|utc)?|time(ms|us|ns)|unix(review)?time|epoch",
        rf"({_EVENT})?(time|date)(utc)?|tdat"
        r"|(created|ordered|purchased|occurred|clicked|viewed|rated|played|watched)(at|on)",
    ],
}
_HINTS_AT_TIME = re.compile(
    r"(?i:(?<![a-z])(date|time|day|when)(stamp)?(?![a-z])|[_ ]at$)|[a-z](Date|Time|At)\b"
)
_DURATION = re.compile(r"(view|visit|action|interaction|transaction|review)time")  # unless it holds times
_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}(\b|T)|[A-Za-z]{3,9} \d\d?,? \d{4}")
_EPOCH = re.compile(r"[1-9]\d{8,18}(\.\d*)?$")
_RATING = re.compile(r"(\d|10)([.,]\d+)?$")


class Column(NamedTuple):
    name: str  # "0", "1", ... where there is no header
    sample: Sequence[str]  # its first values

    def looks_like(self, pattern: re.Pattern[str]) -> bool:
        # A majority, so that a malformed row is reported as one and does not change how the file is read.
        return 2 * sum(bool(pattern.match(value)) for value in self.sample) > len(self.sample)

    @property
    def may_be_time(self) -> bool:
        named = bool(_HINTS_AT_TIME.search(self.name)) or self.may_be_duration
        return (
            named
            or self.looks_like(_DATE)
            or (self.looks_like(_EPOCH) and not _bare(self.name).endswith("id"))
        )

    @property
    def may_be_duration(self) -> bool:
        return bool(_DURATION.fullmatch(_bare(self.name))) and not (
            self.looks_like(_DATE) or self.looks_like(_EPOCH)
        )


class Wanted(NamedTuple):
    """The caller's choices. `time=False` means that there is no time."""

    user: Choice = None
    item: Choice = None
    time: Choice = None

    def named(self, role: str, names: Sequence[str]) -> list[int]:
        """The positions of the names that are the chosen one or, without a choice, usual for the role."""
        choice = getattr(self, role)
        return matches(names, choice) if isinstance(choice, str) else usual_for(role, names)

    def is_named(self, role: str, names: Sequence[str]) -> bool:
        return not self.by_position(role) and bool(self.named(role, names))

    def by_position(self, role: str) -> bool:
        return str(getattr(self, role)).isdecimal()

    def find(self, columns: Sequence[Column]) -> dict[str, int]:
        """The position of "user", "item" and, if there is one, "time"."""
        if self.user is False or self.item is False:
            raise ValueError("a log needs a user and an item: only time= may be False")
        names = [column.name for column in columns]
        by_content = _by_content(columns, self) if is_headerless(names) else None
        chosen = {role: self._one(role, names) for role, choice in self._asdict().items() if _given(choice)}
        found = dict(chosen)
        for role in self._fields:
            if getattr(self, role) is not None:
                continue
            fitting = usual_for(role, names) if by_content is None else by_content.get(role, [])
            fitting = [i for i in fitting if i not in chosen.values() and not columns[i].may_be_duration]
            if len(fitting) == 1:
                found[role] = fitting[0]
            elif fitting:
                raise ValueError(f"the {role} could be in {_listed(names, fitting)}: choose one with {role}=")
            elif role != "time":
                raise ValueError(
                    f"no {role} column among {_listed(names)}: name it with {role}=, "
                    "or give its position (from 0) if there is no header"
                )
            else:
                _refuse_unused_time(columns, found)
        if len(set(found.values())) < len(found):
            raise ValueError("user=, item= and time= must be different columns")
        return found

    def _one(self, role: str, names: Sequence[str]) -> int:
        choice = getattr(self, role)
        found = self.named(role, names) if isinstance(choice, str) else []
        if not found and self.by_position(role) and int(choice) < len(names):
            return int(choice)
        if len(found) != 1:
            problem = "several columns match" if found else "no column matches"
            raise ValueError(f"{problem} {role}={choice!r}: the columns are {_listed(names)}")
        return found[0]


def columns_of(head: pd.DataFrame) -> list[Column]:
    return [Column(str(name), list(map(str, values))) for name, values in head.items()]


def with_index(frame: pd.DataFrame, wanted: Wanted) -> pd.DataFrame:
    """A level of the index counts as a last column where it has a role that no column has."""
    levels, names = list(map(str, frame.index.names)), list(map(str, frame.columns))
    for role, choice in wanted._asdict().items():
        if (choice is None or isinstance(choice, str)) and not wanted.named(role, names):
            frame = frame.assign(
                **{levels[i]: frame.index.get_level_values(i) for i in wanted.named(role, levels)}
            )
    return frame


def matches(names: Sequence[str], name: str) -> list[int]:
    """The positions of `name`, or else of what differs from it only in case and punctuation."""
    if name in names:
        return [i for i, each in enumerate(names) if each == name]
    bare = _bare(name)
    return [i for i, each in enumerate(names) if bare and _bare(each) == bare]


def usual_for(role: str, names: Sequence[str]) -> list[int]:
    """The positions of the names that are usual for the "user", the "item" or the "time"."""
    for pattern in USUAL[role]:
        if found := [i for i, name in enumerate(names) if re.fullmatch(pattern, _bare(name))]:
            return found
    return []


def id_positions(names: Sequence[str], role: str, name: str) -> list[int]:
    """Where a table of users or items may have its ids. The log calls them `name`."""
    return matches(names, name) or usual_for(role, names) or matches(names, "id")


def is_headerless(names: Sequence[str]) -> bool:
    return list(names) == [str(i) for i in range(len(names))]


def position(names: Sequence[str], name: str, what: str) -> int:
    """`what` says who asks for the column, should it be missing."""
    if len(found := matches(names, name)) != 1:
        problem = "several columns match" if found else "there is no column"
        raise ValueError(f"{what}: {problem} {name!r}{f' among {_listed(names)}' * bool(names)}")
    return found[0]


def column_named(frame: pd.DataFrame, name: str, what: str) -> pd.Series:
    return frame.iloc[:, position(list(map(str, frame.columns)), name, what)]


def _given(choice: Choice) -> bool:
    return choice is not None and choice is not False


def _bare(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.lower())


def _listed(names: Sequence[str], positions: Sequence[int] | None = None) -> str:
    shown = [repr(names[i][:40]) for i in positions or range(len(names))]
    return ", ".join(shown[:40]) + (", ..." if len(shown) > 40 else "")


def _by_content(columns: Sequence[Column], wanted: Wanted) -> dict[str, list[int]]:
    """Without a header: `user item`, `user item time`, or MovieLens's `user item rating time`."""
    times = [i for i, column in enumerate(columns) if column.looks_like(_DATE) or column.looks_like(_EPOCH)]
    if _given(wanted.user) and _given(wanted.item):
        return {"time": times}
    width = len(columns)
    ends_in_time = wanted.time is not None or width - 1 in times
    fits = width == 2 or (ends_in_time and (width == 3 or (width == 4 and columns[2].looks_like(_RATING))))
    if not fits or any(column.looks_like(_DATE) for column in columns[:2]):
        raise ValueError(
            f"{width} columns without a header are ambiguous: give their positions (from 0) with user=, "
            "item= and, if there is a time, time="
        )
    return {"user": [0], "item": [1], "time": [width - 1] if width > 2 else []}


def _refuse_unused_time(columns: Sequence[Column], found: dict[str, int]) -> None:
    """Passing over a time column with an unusual name would put the events in the wrong order unnoticed."""
    suspects = [i for i, column in enumerate(columns) if i not in found.values() and column.may_be_time]
    if suspects:
        raise ValueError(
            f"the time could be in {_listed([column.name for column in columns], suspects)}: "
            "name it with time=, or pass time=False to keep the order of the rows"
        )
