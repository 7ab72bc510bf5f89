"""The events of a newer export that a model's own log lacks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec.data.log import Log
from fastrec.data.spans import Spans
from fastrec.data.split import HeldOut
from fastrec.data.times import comparable

EPOCH = 3e8  # a number above this is taken for a time since 1970


class Newer(NamedTuple):
    log: Log  # only the new events
    users: Tensor  # the older log's row for each of its users, or -1
    items: Tensor
    old: int  # how many events were passed over

    @classmethod
    def of(cls, log: Log, older: Log, filtered: bool = False) -> "Newer":
        """`log` may be the whole export again, or only new rows.

        `filtered` says that `older` lacks rare users and items, whose old events must not pass for new.
        """
        users = torch.from_numpy(older.users.encode(log.users.ids))
        new = beyond(log, older, users) if older.times is None else _later(log, older, users, filtered)
        if not new.any():
            raise ValueError(
                f"none of the newer log's {log.num_events:,} events comes after those that the model has seen"
            )
        fresh = log if new.all() else log.take(new)
        rows = older.users.encode(fresh.users.ids), older.items.encode(fresh.items.ids)
        return cls(fresh, torch.from_numpy(rows[0]), torch.from_numpy(rows[1]), int((~new).sum()))

    def held_out(self, older: Log) -> HeldOut:
        """Each known user's whole history, and their new events. Unknown items get rows after all others."""
        known, strange = self.users >= 0, self.items < 0
        if not known.any():
            raise ValueError(
                f"no user with new events is known to the model: the newer log has such as"
                f" {self.log.users.ids[0]!s}, and the model such as {older.users.ids[0]!s}"
            )
        rows = self.items.where(~strange, older.num_items + strange.cumsum(0) - 1)
        targets = Spans.of(self.log.events)._replace(values=rows[self.log.events.values])
        return HeldOut(self.users[known], Spans.of(older.events).take(self.users[known]), targets.take(known))

    @property
    def counts(self) -> dict[str, int]:
        return {
            "new_events": self.log.num_events,
            "old_events": self.old,
            "known_users": int((self.users >= 0).sum()),
            "unknown_users": int((self.users < 0).sum()),
            "unknown_items": int((self.items < 0).sum()),
        }


def clocks(log: Log, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A newer log's times and some of the model's, in one dtype."""
    if (clock := log.clock) is None:
        raise ValueError("the newer log needs times, as the model's log has them")
    times, last = comparable(clock, last)
    if times.dtype.kind != "M" and last.max() > EPOCH and not 0.01 < times.max() / last.max() < 100:
        raise ValueError(
            f"the newer log's times, such as {times.max()}, are in another unit than the model's,"
            f" such as {last.max()}"
        )
    return times, last


def _later(log: Log, older: Log, users: Tensor, filtered: bool) -> np.ndarray:
    """The events after their user's last time. One at that time belongs to a basket that was seen."""
    last = older.clock_at(older.events.offsets[1:] - 1)
    assert last is not None
    times, last = clocks(log, last)
    if filtered:
        return times > last.max()
    rows = users[log.owners].numpy()
    return (rows < 0) | (times > last[rows])


def beyond(log: Log, older: Log, users: Tensor) -> np.ndarray:
    """Without times, a log is the whole export if most known users begin with their old history."""
    items = torch.from_numpy(older.items.encode(log.items.ids))
    picked = older.events.values.bincount(minlength=older.num_items) > 0  # a table may list more
    items = items.where(picked[items], -1)[log.events.values]
    (places,) = (items >= 0).nonzero(as_tuple=True)  # the others may have been filtered out
    offsets, (known,) = torch.searchsorted(places, log.events.offsets), (users >= 0).nonzero(as_tuple=True)
    old = Spans.of(older.events).take(users[known])
    fits = old.lengths <= offsets.diff()[known]
    known, old, count = known[fits], old.take(fits), len(known)
    rows, index, _ = old.locate()
    differs = items[places[offsets[known][rows] + index - old.starts[rows]]] != old.values[index]
    same = rows[differs].bincount(minlength=len(known)) == 0
    if 2 * int(same.sum()) <= count:
        return np.ones(log.num_events, bool)
    # Of a known user who begins otherwise, nothing can be told to be new.
    first = log.events.offsets[:-1].where(users < 0, log.events.offsets[1:])
    first[known[same]] = places[(offsets[known] + old.lengths - 1)[same]] + 1
    return (torch.arange(log.num_events) >= first[log.owners]).numpy()
