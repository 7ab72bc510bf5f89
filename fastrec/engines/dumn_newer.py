"""What DUMN sees beyond its own log: the histories of rows to predict, and of a newer log's impressions."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastrec.data.directory import Directory
from fastrec.data.ids import IdMap
from fastrec.data.impressions import Shown
from fastrec.data.log import Form, Log
from fastrec.data.newer import Newer
from fastrec.data.spans import Spans
from fastrec.data.times import comparable
from fastrec.engines.base import Metrics
from fastrec.metrics.clicks import beside_additive
from fastrec.reading.log import blame, feedback_of
from fastrec.reading.rows import Rows

if TYPE_CHECKING:
    from fastrec.engines.dumn import DUMNEngine


class Histories(NamedTuple):
    """The events of the users whom some rows name, and the span of them that each row sees."""

    items: Tensor
    feedback: Tensor
    starts: Tensor
    ends: Tensor


class Events(NamedTuple):
    """Of one source, in any order."""

    owners: Tensor  # places among the users whom the rows name
    items: Tensor
    feedback: Tensor
    times: np.ndarray | None


def histories(
    rows: Rows, log: Log | None, events: Any, form: Form, items: Directory, time_format: str | None
) -> Histories:
    """From the log and from newer `events`. Those that the log has already do not count twice."""
    people, asked = IdMap.build(rows.users)
    logged = None if log is None else _logged(log, people)
    newer = None if events is None else _newer(events, people, form, items, time_format)
    if not (sources := [source for source in (logged, newer) if source]):
        nothing = torch.zeros(len(asked), dtype=torch.int64)
        return Histories(nothing[:0], torch.zeros(0, 3, dtype=torch.bool), nothing, nothing)

    owners, picks, feedback = (torch.cat(x) for x in zip(*(source[:3] for source in sources), strict=True))
    # Events and then rows are ranked by time, or else by their order. A row without a time comes last.
    count, span = len(owners), len(owners) + len(asked) + 1
    ranks = torch.cat([torch.arange(count), torch.full((len(asked),), span - 1)])
    if "time" in form.names:
        clocks = [each for each in (*(source.times for source in sources), rows.times) if each is not None]
        with blame("rows"):
            places = np.unique(np.concatenate(comparable(*clocks)), return_inverse=True)[1]
        ranks[: len(places)] = torch.from_numpy(places)
    keys, order = (owners * span + ranks[:count]).sort(stable=True)
    if newer:  # Its repeats go, as when a log is read. The log's own rows were judged on all their columns.
        kinds = (feedback[order] * torch.tensor([1, 2, 4])).sum(1)
        repeats = pd.DataFrame({"key": keys, "item": picks[order], "kinds": kinds}).duplicated()
        kept = ~torch.tensor(repeats.to_numpy()) | (order < count - len(newer.owners))
        keys, order = keys[kept], order[kept]
    first = torch.from_numpy(asked) * span
    starts, ends = torch.searchsorted(keys, first), torch.searchsorted(keys, first + ranks[count:])
    return Histories(picks[order].clamp(max=items.unknown), feedback[order], starts, ends)


def _logged(log: Log, people: IdMap) -> Events:
    assert log.feedback is not None
    users = torch.from_numpy(log.users.encode(people.ids))
    (known,) = (users >= 0).nonzero(as_tuple=True)
    which, index, _ = Spans.of(log.events).take(users[known]).locate()
    return Events(known[which], log.events.values[index], log.feedback[index], log.clock_at(index))


def _newer(
    source: Any, people: IdMap, form: Form, items: Directory, time_format: str | None
) -> Events | None:
    """Each unknown item gets a row of its own past the last, so that two are never taken for a repeat."""
    new = Rows.read(source, form, "events", time_format)
    if not len(new.frame):
        return None
    if "time" in form.names and new.times is None:
        raise ValueError(f"events need the column {form.names['time']!r}, as the log has it")
    if not isinstance(source, Log):
        with blame("events"):
            feedback = feedback_of(new.frame, form.conditions)
    elif source.feedback is None:
        raise ValueError("events must say which rows are clicks: read them with click=")
    else:
        feedback = source.feedback.numpy()
    (kept,) = ((owners := people.encode(new.users)) >= 0).nonzero()
    picks = items.rows(names := new.items[kept])
    picks += (picks == items.unknown) * torch.from_numpy(pd.factorize(names)[0])
    times = None if new.times is None else new.times[kept]
    return Events(torch.tensor(owners[kept]), picks, torch.tensor(feedback[kept]), times)


def judge_newer(engine: "DUMNEngine", newer: Newer) -> Metrics:
    """Each new impression sees the model's log, and the new ones before its own time."""
    old, new = engine.log, newer.log
    assert old.feedback is not None and new.feedback is not None
    if new.feedback[:, 0].all() or not new.feedback[:, 0].any():
        raise ValueError(f"the label has one class in all of the {new.num_events:,} new rows")
    # Both logs as one, in which unknown users come last.
    people = newer.users.where(newer.users >= 0, old.num_users + torch.arange(new.num_users))
    owners, order = torch.cat([old.owners, people[new.owners]]).sort(stable=True)
    places = order.argsort()
    index, starts = places[old.num_events :], torch.searchsorted(owners, owners)
    ends = places[torch.cat([old.baskets(), old.num_events + new.baskets()])][order]
    items = torch.cat([old.events.values, engine.items.rows(new.items.ids)[new.events.values]])[order]
    marks = torch.cat([old.feedback, new.feedback])[order]

    frames = [log.columns.reindex(range(log.num_events)) for log in (old, new)]
    context = Spans.of(engine.context.encode(frames[1], "the newer log needs the context"))
    users = engine.users.rows(new.users.ids)[new.owners]
    shown = Shown(users, items[index], context, starts[index], ends[index])
    ours = engine.probabilities(engine.feedback(items, marks), shown)

    both = zip(*(engine.context.columns(frame, "context") for frame in frames), strict=True)
    columns = [_joined(*pair).take(order) for pair in both]
    every = Shown(owners, items, context, starts, ends)
    return beside_additive(ours, index, every, marks[:, 0], order < old.num_events, columns)


def _joined(first: Spans, second: Spans) -> Spans:
    shifted = second.values, second.starts + len(first.values), second.ends + len(first.values)
    return Spans(*(torch.cat(pair) for pair in zip(first, shifted, strict=True)))
