"""Cuts each user's history into training, validation and test events."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec.data.columns import matches
from fastrec.data.conditions import Condition
from fastrec.data.log import Log
from fastrec.data.spans import Spans

VALID_SHARE = 0.1  # of what a condition leaves
LACKING = 0.75  # in training further, the share of held-out users that may be left without validation
STRAGGLERS = 0.01  # the share of a test part that may follow a match without being one


class HeldOut(NamedTuple):
    """The users who have held-out events and something before them, what came before, and the events."""

    users: Tensor
    before: Spans
    targets: Spans

    def take(self, rows: Tensor | slice) -> "HeldOut":
        return HeldOut(self.users[rows], self.before.take(rows), self.targets.take(rows))


class Split(NamedTuple):
    """Three consecutive parts of the history, with a row for every user."""

    train: Spans
    valid: Spans
    test: Spans

    def held_out(self, part: Spans) -> HeldOut:
        users = ((part.lengths > 0) & (part.starts > self.train.starts)).nonzero()[:, 0]
        if not len(users):
            raise ValueError("no user has events both before and in a held-out part; choose another split")
        return HeldOut(users, self.train._replace(ends=part.starts).take(users), part.take(users))


def split_log(
    log: Log, how: str | float | None, since: str | None = None, learned: Tensor | None = None
) -> Split:
    """The test part is each user's "last" basket, their last share, or what meets a condition; or None.

    Validation is cut from the end of the rest. A basket is the events that share a time, or one event in a
    log without times; no cut goes through one. Events before `since` belong to no part.
    `learned` [users] counts the events that an earlier model was trained on. They are never held out.
    """
    values, starts, ends = Spans.of(log.events)
    if since is not None:
        starts = _first(log, _matches(log, "since", f"time >= {since}"))
    if how is None:
        return Split(Spans(values, starts, ends), Spans(values, ends, ends), Spans(values, ends, ends))

    def cut(ends: Tensor, counts: Tensor | int) -> Tensor:
        """Where the last `counts` events before `ends` begin. Where that would be all, none is taken."""
        cuts = log.basket_of(ends - counts)
        return cuts.where(cuts > starts, ends)

    def share(ends: Tensor, part: float) -> Tensor:
        return ((ends - starts).double() * part).round().long()

    if how == "last":
        test = cut(ends, 1)
        valid = cut(test, 1)
        valid, test = (x.where(valid < test, ends) for x in (valid, test))
        if (test == ends).all():
            raise ValueError(
                "no user has events at three different times, so nothing can be held out;"
                " pass split=None (--split none) to train on everything"
            )
    elif isinstance(how, float):
        test = cut(ends, share(ends, how))
        valid = cut(test, share(test, min(how, VALID_SHARE)))
    else:
        test = _test_by_condition(log, how).maximum(starts)
        valid = cut(test, share(test, VALID_SHARE))
        if log.times is not None and (test > starts).any():
            latest = _latest(log, Spans(log.times, starts, test))
            valid = valid if latest is None else latest
    if learned is not None:
        valid, test = (x.maximum(log.events.offsets[:-1] + learned) for x in (valid, test))
        # A day may bring one basket for each user. Then every second user's validates.
        (lacking,) = ((valid == test) & (test < ends)).nonzero(as_tuple=True)
        if len(lacking) > LACKING * (valid < ends).sum():
            test[lacking[1::2]] = ends[lacking[1::2]]
    parts = Split(Spans(values, starts, valid), Spans(values, valid, test), Spans(values, test, ends))
    for name, part in zip(("train", "validate", "test"), parts, strict=True):
        if not part.lengths.any():
            why = " that the older run was not trained on; pass split=None (--split none)"
            raise ValueError(f"split={how!r} leaves no event to {name} on{why * (learned is not None)}")
    return parts


def split_columns(log: Log, how: str | float | None) -> list[str]:
    """Those of the log's `columns` that the split reads."""
    if not isinstance(how, str) or how == "last":
        return []
    names = list(map(str, log.columns))
    return [names[i] for i in matches(names, Condition.parse("split", how).column)]


def _latest(log: Log, times: Spans) -> Tensor | None:
    """Where the latest share of all users' `times` begins, as a condition on dates picks; None if at once."""
    every = log.room.join((times.take(run).packed().values.numpy() for run in times.runs()), log.num_events)
    every.partition(place := int(len(every) * (1 - VALID_SHARE)))
    bar = int(every[place])
    return times.search(torch.full_like(times.starts, bar)) if bar > every.min() else None


def _test_by_condition(log: Log, text: str) -> Tensor:
    """From each user's first match on. A date column and the times seldom agree on every last row."""
    matched = _matches(log, "split", text)
    test = log.basket_of(_first(log, matched))
    if matched.count_nonzero() < (1 - STRAGGLERS) * (log.events.offsets[1:] - test).sum():
        raise ValueError(
            f"split={text!r} must pick each user's latest events, but others come after them or share their"
            " time; a model would be trained on the future"
        )
    return test


def _matches(log: Log, name: str, text: str) -> Tensor:
    condition, others = Condition.parse(name, text), list(map(str, log.columns))
    if name == "since":
        condition, others = condition._replace(label=f"since={condition.value!r}"), []
    is_time = matches(["time", log.form.names.get("time", "")], condition.column)
    if is_time and log.clock is not None and not matches(others, condition.column):
        found: np.ndarray = condition.holds_at(log.clock)
    elif is_time and not others:
        raise ValueError(f"{condition.label} needs times, and this log has none")
    elif not log.form.others:
        raise ValueError(f"{condition.label} must be on the time: only a log with click= keeps other columns")
    elif not others:
        raise ValueError(f"{condition.label}: there is no such column among {', '.join(log.form.others)}")
    else:
        found = condition.holds(log.columns)
    if not found.any():
        raise ValueError(f"{condition.label} matches no row")
    return torch.from_numpy(found)


def _first(log: Log, matched: Tensor) -> Tensor:
    """Each user's first event that is `matched`, or the end of their events."""
    offsets, marks = log.events.offsets, matched.numpy()
    # Only where matches begin, for there may be as many as events.
    rises = torch.from_numpy(log.room.apply(np.greater, marks[1:], marks[:-1]).nonzero()[0] + 1)
    later = torch.cat([rises, offsets[-1:]])[torch.searchsorted(rises, offsets[:-1])]
    return offsets[:-1].where(matched[offsets[:-1].clamp(max=len(marks) - 1)], later).minimum(offsets[1:])
