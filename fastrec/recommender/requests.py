"""Whom to recommend for, as the caller names them, turned into rows and spans."""

from collections.abc import Collection, Mapping
from itertools import accumulate, chain
from os import PathLike
from typing import Any

import numpy as np
import torch

from fastrec.data.ids import IdMap
from fastrec.data.log import Form, Log
from fastrec.data.spans import Spans
from fastrec.engines.base import Request
from fastrec.reading.idlist import read_ids

INTEGERS = (int, np.integer)


def for_users(log: Log, users: Any) -> tuple[np.ndarray, Request, set[str]]:
    """Known users are named as the log has them. The others keep their spelling, and are returned too."""
    if users is None:
        return log.users.ids, Request(torch.arange(log.num_users), Spans.of(log.events)), set()
    users = ids_in("users", users, log.form, log.users)
    rows, offsets = log.users.encode(users), log.events.offsets.numpy()
    names, starts, ends = log.users.ids[rows], offsets[rows], offsets[rows + 1]
    if unknown := strangers(users, rows):
        names = _column(np.where(rows < 0, np.fromiter(users, object), names.astype(object)))
        starts[rows < 0] = 0  # where they end
    events = Spans(log.events.values, torch.from_numpy(starts), torch.from_numpy(ends))
    return names, Request(torch.from_numpy(rows), events), unknown


def for_histories(items: IdMap, histories: Any) -> tuple[np.ndarray, Request, set[str]]:
    """The unknown items are left out, and returned."""
    if hasattr(histories, "to_dict") and histories.ndim == 1:
        histories = histories.to_dict()  # a Series of lists
    if not isinstance(histories, (dict, Mapping)) or not all(map(_is_list, histories.values())):
        raise ValueError("histories must map each name to a list of item ids, such as {'ann': [7, 3]}")
    lists = [id_list("a history", ids) for ids in histories.values()]
    rows = items.encode(ids := lists[0] if len(lists) == 1 else list(chain.from_iterable(lists)))
    offsets = np.array([0, *accumulate(map(len, lists))])
    if unknown := strangers(ids, rows):
        (known,) = (rows >= 0).nonzero()
        rows, offsets = rows[known], known.searchsorted(offsets)
    events = Spans(torch.from_numpy(rows), torch.from_numpy(offsets[:-1]), torch.from_numpy(offsets[1:]))
    return _column(histories), Request(None, events), unknown


def strangers(ids: list[Any], rows: np.ndarray) -> set[str]:
    """The ids that have no row."""
    found = rows.tolist()
    return {str(each) for each, row in zip(ids, found, strict=True) if row < 0} if -1 in found else set()


def ids_in(name: str, given: Any, form: Form, known: IdMap) -> list[Any]:
    """As `id_list`, and a `Path` stands for the ids in that file."""
    ids, role = id_list(name, given), "user" if name == "users" else "item"
    if set(map(type, ids)) <= {int, str}:
        return ids
    how = role, form.names.get(role, "id"), known
    return [x for each in ids for x in (read_ids(each, *how) if isinstance(each, PathLike) else [each])]


def id_list(name: str, ids: Any) -> list[Any]:
    """One id, or a list, array, Series or tensor of them."""
    if type(ids) is list:
        return ids
    if len(getattr(ids, "shape", ())) > 1:  # Polars and Arrow tables have no `ndim`.
        raise ValueError(f"{name} must be a flat list of ids, got shape {list(ids.shape)}")
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(ids) if _is_list(ids) else [ids]


def _is_list(ids: Any) -> bool:
    return type(ids) is list or (np.iterable(ids) and not isinstance(ids, str))


def _column(names: Collection[Any]) -> np.ndarray:
    """Names as they came: int64 if they all are such, and otherwise objects, since floats would round."""
    column = np.fromiter(names, object)
    plain = all(isinstance(name, INTEGERS) and abs(int(name)) < 2**63 for name in names)
    return column.astype(np.int64) if plain else column
