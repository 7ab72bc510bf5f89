"""Puts events in order: by user, then by time, and otherwise as they came."""

import numpy as np

from fastrec.data.scratch import BLOCK, Room

RUN = 1 << 16  # events that sort within a core's cache
MAX_RUNS = 1024  # times a block's events must fit 32 bits


def in_order(
    owners: np.ndarray, offsets: np.ndarray, ticks: np.ndarray | None, values: list[np.ndarray], room: Room
) -> list[np.ndarray]:
    """Each of `values`, sorted. They may include `ticks`. `offsets` say where each user's events will be.

    More than a block of events are sorted in runs of users, which overwrites the arrays given. That takes two
    passes, which threads share, and a quarter of the time of DuckDB's join and ORDER BY.
    """
    if len(owners) <= room.events and _are_ordered(owners, ticks):
        return values
    keys = [owners] if ticks is None else [ticks, owners]
    if len(owners) <= min(room.events, BLOCK):
        order = _stable_order(keys)
        return [_take(x, order) for x in values]

    run_of = (offsets[:-1] // max(RUN, len(owners) // MAX_RUNS + 1)).astype(np.uint32)
    numbers = np.arange(run_of[-1] + 2, dtype=np.uint32)
    sorted_values = [room.array(len(x), x.dtype) for x in values]
    arrays = {id(x): x for x in (*keys, *values)}

    def deal(block: slice) -> np.ndarray:
        """Groups a block's events by run. -> where each run's begin and end"""
        places = run_of.take(owners[block]) * BLOCK + np.arange(block.stop - block.start, dtype=np.uint32)
        places.sort()  # three times as quick as a stable argsort
        order = (places % BLOCK).astype(np.intp)
        for x in arrays.values():
            x[block] = x[block].take(order)
        return block.start + places.searchsorted(numbers * BLOCK)

    edges = np.stack(room.each(deal, room.blocks(len(owners))))
    starts = offsets[run_of.searchsorted(numbers)]

    def sort(run: int) -> None:
        parts = [slice(*pair) for pair in edges[:, run : run + 2].tolist()]
        own = {name: np.concatenate([x[part] for part in parts]) for name, x in arrays.items()}
        order = _stable_order(_merged([own[id(x)] for x in keys]))
        for x, out in zip(values, sorted_values, strict=True):
            out[starts[run] : starts[run + 1]] = _take(own[id(x)], order)

    room.each(sort, np.diff(starts).nonzero()[0])
    return sorted_values


def _are_ordered(owners: np.ndarray, ticks: np.ndarray | None) -> bool:
    """As a run's own histories are, and many exports."""
    if (owners[1:] < owners[:-1]).any():
        return False
    return ticks is None or not ((ticks[1:] < ticks[:-1]) & (owners[1:] == owners[:-1])).any()


def _merged(keys: list[np.ndarray]) -> list[np.ndarray]:
    """A run has so few users that they mostly fit beside the time in one key, which saves a pass."""
    lows = [int(key.min()) for key in keys]
    bits = [(int(key.max()) - low).bit_length() for key, low in zip(keys, lows, strict=True)]
    if len(keys) == 1 or sum(bits) > 63:
        return keys
    return [(keys[1] - lows[1]) << bits[0] | (keys[0] - lows[0])]


def _take(values: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    return values if order is None else values.take(order)


def _stable_order(keys: list[np.ndarray]) -> np.ndarray | None:
    """`np.lexsort` of int64 keys, or None if they are in order already.

    numpy's unstable sort is vectorised and many times faster than its stable one. With a row's
    position in the low bits no two values tie, so it serves as a pass of a radix sort on wide digits.
    """
    positions = np.arange(len(keys[0]), dtype=np.uint64)
    low = len(positions).bit_length()
    order = None
    for key in keys:
        least = int(key.min())
        for shift in range(0, (int(key.max()) - least).bit_length(), 64 - low):
            digits = (_take(key, order) - least).view(np.uint64)
            digits >>= shift
            digits <<= low
            if (digits[1:] >= digits[:-1]).all():
                continue
            digits |= positions
            digits.sort()
            digits &= (1 << low) - 1
            order = digits.view(np.int64) if order is None else _take(order, digits.view(np.int64))
    return order
