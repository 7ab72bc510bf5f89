"""A run's log and a newer export as one log, in which each event counts once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastrec.data.cells import Cells
from fastrec.data.columns import column_named
from fastrec.data.log import Log
from fastrec.data.newer import beyond, clocks
from fastrec.data.spans import Spans


def merged(older: Log, newer: Log) -> Log:
    """The events of `newer`, and before them those of `older` that it lacks. It has `older`'s columns.

    An event is its user, item and time; the second such row of one log is the second of the other.
    Without times that holds only where `newer` begins as `older` does, and otherwise all its rows are new.
    """
    logs, users, items = (older, newer), older.users.union(newer.users), older.items.union(newer.items)
    owners = [users.encode(log.users.ids)[log.owners.numpy()] for log in logs]
    picks = [items.encode(log.items.ids)[log.events.values.numpy()] for log in logs]
    if (clock := older.clock) is not None:
        times = clocks(newer, clock)[::-1]
        kept = ~_also_in(*zip(owners, picks, times, strict=True))
    elif beyond(newer, older, torch.from_numpy(older.users.encode(newer.users.ids))).all():
        kept = np.ones(older.num_events, bool)
    else:
        kept = ~_also_in(*zip(owners, picks, strict=True))

    def joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.concatenate([old[kept], new])

    feedback = columns = None
    if older.feedback is not None and newer.feedback is not None:
        feedback, columns = joined(older.feedback.numpy(), newer.feedback.numpy()), pd.DataFrame()
        for name, column in older.columns.items():
            cells = Cells(column_named(newer.columns, str(name), "the newer log"))
            columns[name] = joined(column.to_numpy(), np.asarray(cells.plain()))
    clock = None if clock is None else joined(*times)
    log = Log.from_rows(users, items, joined(*owners), joined(*picks), clock, feedback, columns, newer.room)
    return replace(log, form=older.form, origin=newer.origin)


def reach(log: Log, older: Log, ends: Tensor) -> Tensor:
    """[users]: how many of a user's events in `log` it takes to hold those of `older` before its `ends`."""
    part, rows = Spans.of(older.events)._replace(ends=ends), log.users.encode(older.users.ids)
    owners, index, _ = part.locate()
    items = log.items.encode(older.items.ids)[part.values[index].numpy()]
    theirs, ours = [rows[owners.numpy()], items], [log.owners.numpy(), log.events.values.numpy()]
    if (clock := older.clock_at(index)) is not None:
        mine, clock = clocks(log, clock)
        theirs, ours = [*theirs, clock], [*ours, mine]
    _, starts, stops = Spans.of(log.events)
    (found,) = torch.from_numpy(_also_in(ours, theirs)).nonzero(as_tuple=True)
    after = starts.scatter_reduce(0, log.owners[found], found + 1, "amax")
    if log.times is not None:  # to the end of the basket
        later = Spans(log.times, after, stops).search(log.times[after - 1] + 1)
        after = later.where(after > starts, starts)
    return after - starts


def _also_in(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray:
    """For each of our rows, whether they have as many equal ones as we have up to it. Both are columns."""
    count, keys = len(ours[0]), np.zeros(len(ours[0]) + len(theirs[0]), np.int64)
    for pair in zip(ours, theirs, strict=True):
        codes, distinct = pd.factorize(np.concatenate(pair))
        keys = pd.factorize(keys * len(distinct) + codes)[0]
    earlier = pd.Series(keys[:count]).groupby(keys[:count], sort=False).cumcount().to_numpy()
    return earlier < np.bincount(keys[count:], minlength=len(keys))[keys[:count]]
