"""What is done to a log before it is split: baskets lose their order, and rare users and items go."""

from dataclasses import replace

import numpy as np
import torch

from fastrec.data.log import Log
from fastrec.data.spans import runs
from fastrec.ops.random import mix

CHUNK = 1 << 22  # events that are ordered at a time


def shuffle_baskets(log: Log) -> Log:
    """Orders the events that share a user and a time by a hash of the basket's place and the item.

    An export lists them by item id, aisle or price, and a model would learn that as if it were time.
    The result depends neither on the order of the file's lines nor on how it spells its times.
    """
    if log.times is None:
        return log
    (values, offsets), moved = log.events, None
    sources = None if log.feedback is None else torch.from_numpy(log.room.arange(log.num_events))
    for users in runs(log.events.lengths, CHUNK):
        first, last = int(offsets[users.start]), int(offsets[users.stop])
        times, opens = log.times[first:last], torch.ones(last - first + 1, dtype=torch.bool)
        opens[1:-1] = times[1:] != times[:-1]
        opens[offsets[users] - first] = True
        (rows,) = (~(opens[:-1] & opens[1:])).nonzero(as_tuple=True)
        if not len(rows):
            continue
        moved = torch.from_numpy(log.room.apply(np.copy, values.numpy())) if moved is None else moved
        baskets, rows = (rows * opens[rows]).cummax(0).values, rows + first
        keys = (baskets << 32) | mix(mix(baskets + first) ^ values[rows])
        order = rows[torch.from_numpy(keys.numpy().argsort(kind="stable"))]
        moved[rows] = values[order]
        if sources is not None:
            sources[rows] = order
    if moved is None:
        return log
    log = replace(log, events=log.events._replace(values=moved))
    if log.feedback is None or sources is None:
        return log
    columns = log.columns.iloc[sources.numpy()].reset_index(drop=True) if log.columns.size else log.columns
    return replace(log, feedback=log.feedback[sources], columns=columns)


def frequent(log: Log, per_user: int, per_item: int) -> Log:
    """The largest part in which every user and every item has at least that many events."""
    if per_user <= 1 and per_item <= 1:
        return log
    room, owners, items = log.room, log.owners.numpy(), log.events.values.numpy()
    users, catalogue, count = np.ones(log.num_users, bool), np.ones(log.num_items, bool), -1

    def enough(user: np.ndarray, item: np.ndarray) -> np.ndarray:
        return users[user] & catalogue[item]

    while True:
        kept = room.apply(enough, owners, items)
        before, count = count, int(np.count_nonzero(kept))
        if count == before:
            return log if kept.all() else log.take(kept)
        if not count:
            raise ValueError(
                f"min_user_events={per_user} and min_item_events={per_item} leave none of the"
                f" {log.num_events:,} events; the busiest user has {int(log.events.lengths.max()):,}"
                f" and the busiest item {int(log.events.values.bincount().max()):,}"
            )
        users &= np.bincount(room.where(owners, kept), minlength=len(users)) >= per_user
        catalogue &= np.bincount(room.where(items, kept), minlength=len(catalogue)) >= per_item
