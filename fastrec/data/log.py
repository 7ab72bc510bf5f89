"""A log: id maps, and each user's events packed in time order."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastrec.data.cells import Cells
from fastrec.data.database import write_parquet
from fastrec.data.ids import IdMap
from fastrec.data.order import in_order
from fastrec.data.packed import Packed
from fastrec.data.scratch import MEMORY, Room
from fastrec.data.spans import Spans
from fastrec.storage import as_path, publish

FEEDBACK = ("click", "like", "dislike")


class EarlierSpelling(str):
    """A `time_format` that only settles which number is the day: the one that an earlier log showed."""


@dataclass(frozen=True)
class Form:
    """How a log was read, so that newer rows can be read in the same way."""

    names: dict[str, str] = field(default_factory=dict)  # of the columns of "user", "item" and perhaps "time"
    others: list[str] = field(default_factory=list)  # the names of the other columns
    conditions: dict[str, str] = field(default_factory=dict)  # for each kind of feedback that was given
    time_format: str | None = None
    text: dict[str, str] = field(default_factory=dict, compare=False)  # `sep` and `encoding`, where given
    spelling: str | None = field(default=None, compare=False)  # that local dates were found to have

    @property
    def newer_format(self) -> str | None:
        """The `time_format` for newer rows. One day's may not show which number is the day."""
        return self.time_format or (self.spelling and EarlierSpelling(self.spelling))


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Row `u` of `events` holds user `u`'s item rows, oldest first, ties in the order of the source.

    `times` is int64, aligned with `events.values`, and equal exactly where events share a time.
    `time_dtype` says what it stands for: integers as given, ticks of a `datetime64` in UTC, or the
    bits of a `float64`, arranged to sort as the floats do.

    A log of impressions also has `feedback`, [events, 3] for click, like and dislike, and the other `columns`
    of its source. `repeats` counts the rows that were dropped from it.

    The arrays of a log that is too large for its `room` are mapped from files.
    """

    users: IdMap
    items: IdMap
    events: Packed
    times: Tensor | None = None
    time_dtype: str = "int64"
    feedback: Tensor | None = None
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)
    form: Form = field(default_factory=Form)
    repeats: int = 0
    origin: dict[str, str] = field(default_factory=dict)  # what it was read from, for `inspect`
    room: Room = MEMORY

    @classmethod
    def from_rows(
        cls,
        users: IdMap,
        items: IdMap,
        user_rows: np.ndarray,
        item_rows: np.ndarray,
        times: np.ndarray | None,
        feedback: np.ndarray | None = None,
        columns: pd.DataFrame | None = None,
        room: Room = MEMORY,
    ) -> "Log":
        """Sort and pack events that are given as one array per column. Large arrays are overwritten."""
        dtype = "int64" if times is None else str(times.dtype)
        ticks = None if times is None else _sortable(times.view(np.int64), dtype, room)
        offsets = np.append(0, np.bincount(user_rows, minlength=len(users)).cumsum())
        given = {"items": item_rows} | ({} if ticks is None else {"ticks": ticks})
        if feedback is not None:
            given["rows"] = room.arange(len(feedback))
        found = in_order(user_rows, offsets, ticks, list(given.values()), room)
        own = dict(zip(given, map(torch.from_numpy, found), strict=True))
        events = Packed(own["items"], torch.from_numpy(offsets))
        log = cls(users, items, events, own.get("ticks"), dtype, room=room)
        if feedback is None or columns is None:
            return log
        rows = own["rows"].numpy()
        columns = columns.iloc[rows].reset_index(drop=True) if columns.size else pd.DataFrame()
        return replace(log, feedback=torch.from_numpy(feedback[rows]), columns=columns)

    @property
    def num_users(self) -> int:
        return len(self.users)

    @property
    def num_items(self) -> int:
        return len(self.items)

    @property
    def num_events(self) -> int:
        return len(self.events.values)

    @property
    def owners(self) -> Tensor:
        """Each event's user."""
        spans = Spans.of(self.events)
        parts = (np.r_[run].repeat(spans.take(run).lengths.numpy()) for run in spans.runs())
        return torch.from_numpy(self.room.join(parts, self.num_events))

    @property
    def clock(self) -> np.ndarray | None:
        """`times` as the numbers or dates that they stand for."""
        return self.clock_at(slice(None))

    def clock_at(self, index: Tensor | slice) -> np.ndarray | None:
        if self.times is None:
            return None
        ticks = self.times[index].numpy(force=True)
        return _sortable(ticks, self.time_dtype, self.room).view(self.time_dtype)

    def baskets(self) -> Tensor:
        """For each event, the first of its user's events at that time. Without times, that is itself."""
        spans = Spans.of(self.events)
        parts = (self._baskets(spans.take(run)) for run in spans.runs())
        return torch.from_numpy(self.room.join(parts, self.num_events))

    def _baskets(self, users: Spans) -> np.ndarray:
        rows = slice(int(users.starts[0]), int(users.ends[-1]))
        if self.times is None:
            return np.r_[rows]
        times, starts = self.times[rows].numpy(), users.starts[users.lengths > 0].numpy()
        opens = np.diff(times, prepend=0) != 0
        opens[starts - rows.start] = True
        return np.maximum.accumulate(np.r_[rows] * opens)

    def basket_of(self, events: Tensor) -> Tensor:
        """`baskets()` at one event of each user. A place outside the user's events stays as it is."""
        if self.times is None:
            return events
        _, starts, ends = Spans.of(self.events)
        bars, before = (self.times[at.clamp(0, self.num_events - 1)] for at in (events, events - 1))
        tied = (events > starts) & (events < ends) & (bars == before)
        return Spans(self.times, starts.where(tied, events), events).search(bars)

    def take(self, kept: np.ndarray) -> "Log":
        """The events where `kept` holds, without the users and items that have none left."""
        room = self.room
        users, user_rows = self.users.narrow(room.where(self.owners.numpy(), kept), room)
        items, item_rows = self.items.narrow(room.where(self.events.values.numpy(), kept), room)
        log = Log.from_rows(
            users,
            items,
            user_rows,
            item_rows,
            None if (clock := self.clock) is None else room.where(clock, kept),
            None if self.feedback is None else self.feedback.numpy()[kept],
            self.columns[kept] if self.columns.size else self.columns,
            room,
        )
        return replace(log, form=self.form, repeats=self.repeats, origin=self.origin)

    def with_items(self, items: IdMap) -> "Log":
        """The same events in a catalogue that holds its items and perhaps more, which have no event."""
        if items == self.items:
            return self
        values = self.room.apply(items.encode(self.items.ids).take, self.events.values.numpy())
        return replace(self, items=items, events=self.events._replace(values=torch.from_numpy(values)))

    def clicks(self) -> "Log":
        """Of impressions, the clicked ones."""
        return self if self.feedback is None else self.take(self.feedback[:, 0].numpy())

    def keeping(self, names: list[str]) -> "Log":
        """With only these of its `columns`, in a form that a run can store."""
        kept = {name: Cells(self.columns[name]).plain() for name in names}
        return replace(self, columns=pd.DataFrame(kept))

    def without_repeats(self) -> "Log":
        """Drops each row that equals an earlier one, time and all."""
        spans, kept = Spans.of(self.events), np.ones(self.num_events, bool)
        for users in map(spans.take, spans.runs()):
            baskets, first = self._baskets(users), int(users.starts[0])
            (shared,) = (np.bincount(baskets - first)[baskets - first] > 1).nonzero()
            rows = shared + first
            others = [Cells(column.iloc[rows]).codes for _, column in self.columns.items()]
            cells = np.stack([baskets[shared], self.events.values.numpy()[rows], *others], 1)
            kept[rows[pd.DataFrame(cells).duplicated()]] = False
        repeats = len(kept) - int(np.count_nonzero(kept))
        return replace(self.take(kept), repeats=repeats) if repeats else self

    def to_frame(self, users: slice = slice(None)) -> pd.DataFrame:
        """A row per event, in order: `user_id`, `item_id`, and `time` if the log has times.

        Impressions add `click`, `like` and `dislike`, and the source's columns of other names.
        `users` is a run of the users' rows, for a log that is too large for one frame.
        """
        first, after, _ = users.indices(self.num_users)
        offsets = self.events.offsets[first : max(first, after) + 1].numpy(force=True)
        rows = slice(offsets[0], offsets[-1])
        columns = {
            "user_id": self.users.ids[users].repeat(np.diff(offsets)),
            "item_id": self.items.decode(self.events.values[rows].numpy(force=True)),
        }
        if (clock := self.clock_at(rows)) is not None:
            columns["time"] = clock
        if self.feedback is not None:
            columns |= dict(zip(FEEDBACK, self.feedback[rows].numpy().T, strict=True))
        frame = pd.DataFrame(columns, pd.RangeIndex(rows.start, rows.stop))
        if self.feedback is None:
            return frame
        others = self.columns.iloc[rows].drop(columns=frame.columns, errors="ignore")
        return pd.concat([frame, others], axis=1)

    def to_parquet(self, path: str | PathLike[str]) -> None:
        """Write `to_frame()` to a file from which `read_log` gives these events back. It appears whole."""
        path = as_path(path).absolute()
        if not path.parent.is_dir():
            raise FileNotFoundError(f"no such folder: {path.parent}")
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name a file")
        publish(path.parent, {path.name: lambda file: write_parquet(self.frames(), file)})

    def frames(self, more: pd.DataFrame | None = None) -> pd.DataFrame | Iterator[pd.DataFrame]:
        """`to_frame()` and `more` columns, for `write_parquet`. A large log comes in runs of users."""

        def frame(users: slice) -> pd.DataFrame:
            own = self.to_frame(users)
            return own if more is None or not more.size else pd.concat([own, more.iloc[own.index]], axis=1)

        if self.num_events <= self.room.events:
            return frame(slice(None))
        return map(frame, Spans.of(self.events).runs())

    def __repr__(self) -> str:
        text = f"{self.num_events:,} events, {self.num_users:,} users, {self.num_items:,} items"
        if self.feedback is not None:
            counts = map(np.count_nonzero, self.feedback.numpy().T)
            text += "".join(f", {n:,} {kind}s" for kind, n in zip(FEEDBACK, counts, strict=True))
        return f"Log({text}{f'; {self.repeats:,} repeated rows dropped' * bool(self.repeats)})"


def _sortable(bits: np.ndarray, dtype: str, room: Room) -> np.ndarray:
    """The bits of negative floats sort backwards; flipping them mends that, and is its own inverse."""
    if dtype != "float64":
        return bits
    return room.apply(lambda x: np.where(x < 0, x ^ np.iinfo(np.int64).max, x), bits)
