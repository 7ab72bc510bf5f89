"""`inspect`: how a log was read, and what is in it."""

from typing import Any

import numpy as np

from fastrec.data.ids import IdMap
from fastrec.data.log import FEEDBACK, Log
from fastrec.data.spans import Spans
from fastrec.reading.log import read_log
from fastrec.reading.sources import Source

EXAMPLES = 3
EPOCH_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")


class Facts(dict[str, str]):
    """Prints as a table, without the control characters that a log may hold."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        rows = (f"{name:{width}}  {text}" for name, text in self.items())
        return "\n".join("".join(c if c.isprintable() else "?" for c in row) for row in rows)


def inspect(log: Log | Source, **options: Any) -> Facts:
    """How a log was read and what is in it, as {name: text}. `options` are those of `read_log`."""
    if isinstance(log, Log) and options:
        raise ValueError(f"this log has been read already: pass {next(iter(options))}= to read_log")
    log = log if isinstance(log, Log) else read_log(log, **options)
    facts, total = Facts(log.origin | contents(log)), log.num_events
    again = total - Spans.of(log.events).count_pairs(log.num_items)
    facts["repeats"] = f"{_share(again, total)} events repeat an item of their user"
    if log.times is not None:
        baskets = log.baskets().numpy()
        shared = int(np.count_nonzero(log.room.apply(np.equal, baskets[1:], baskets[:-1])))
        facts["baskets"] = f"{_share(shared, total)} events have the time of their user's previous one"
    counts = log.events.values.bincount()
    top = counts.argsort(descending=True, stable=True)[:EXAMPLES].numpy()
    facts["top items"] = ", ".join(f"{_shown(log.items, row)} ({counts[row]:,})" for row in top)
    return facts


def contents(log: Log) -> dict[str, str]:
    """The facts that take no sorting."""
    facts = {f"{role} column": repr(name) for role, name in log.form.names.items()}
    if others := log.form.others:
        facts["other columns"] = ", ".join(map(repr, others))
    facts["events"] = f"{log.num_events:,}" + f"; {log.repeats:,} repeated rows dropped" * bool(log.repeats)
    facts["users"] = _sizes(log.users, log.events.lengths.numpy())
    facts["items"] = _sizes(log.items, log.events.values.bincount().numpy())
    facts["times"] = _times(log)
    if log.feedback is not None:
        for kind, text in log.form.conditions.items():
            count = int(log.feedback[:, FEEDBACK.index(kind)].count_nonzero())
            facts[f"{kind}s"] = f"{_share(count, log.num_events)}, by {text!r}"
    return facts


def _sizes(ids: IdMap, counts: np.ndarray) -> str:
    kind, spread = "text" if ids.is_text else "integer", f"{counts.min():,} to {counts.max():,}"
    return f"{len(ids):,} with {kind} ids; {spread} events each, median {np.median(counts):,.0f}"


def _times(log: Log) -> str:
    if log.times is None:
        return "none: the order of the rows counts"
    ends = log.clock_at(log.times.new_tensor([log.times.argmin(), log.times.argmax()]))
    assert ends is not None
    if ends.dtype.kind == "M":
        return _dates(ends)
    for power, unit in enumerate(EPOCH_UNITS):
        seconds = ends / 1000**power
        if ((seconds > 3e8) & (seconds < 5e9)).all():  # 1979 to 2128
            return f"{ends[0]} to {ends[1]}; as epoch {unit}, {_dates(seconds.astype('datetime64[s]'))}"
    return f"the numbers {ends[0]} to {ends[1]}"


def _dates(ends: np.ndarray) -> str:
    return " to ".join(np.datetime_as_string(ends, "s")).replace("T", " ") + " UTC"


def _share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})"


def _shown(ids: IdMap, row: int) -> str:
    return repr(ids.ids[row][:40]) if ids.is_text else str(ids.ids[row])
