"""From a request to frames of ranked items."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pandas.api.types import infer_dtype
from torch import Tensor

from fastrec.data.spans import Spans, runs
from fastrec.engines.base import Engine, Request
from fastrec.rank import by_popularity, top_items
from fastrec.recommender.limits import check_rows
from fastrec.recommender.requests import for_histories, for_users, ids_in, strangers
from fastrec.settings import MAX_K, check_number

try:
    from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]
except ImportError:  # before pandas 3
    create_dataframe_from_blocks = None

PAGE = 1 << 19  # rows of a frame that is made at a time, about
EVENTS = 4  # of a history, which take as much memory as a row
FEW = 32  # users, who always share a page
SOURCES = pd.Index(["popular", "model"]).values
TEXT = SOURCES.dtype


class Lists(NamedTuple):
    """A checked request for recommendations."""

    engine: Engine
    names: np.ndarray
    request: Request
    k: int
    exclude_seen: bool
    allowed: Tensor | None
    context: Any
    unknown: dict[str, int]

    @classmethod
    def of(
        cls, engine: Engine, users: Any, histories: Any, k: int, exclude_seen: bool,
        candidates: Any, exclude: Any, context: Any,
    ) -> "Lists":  # fmt: skip
        k, trained = check_number("k", k, int, 1, MAX_K), engine.trained
        if users is not None and histories is not None:
            raise ValueError("pass users or histories, not both")
        allowed, items = _allowed(engine, candidates, exclude)
        if histories is None:
            names, request, nobodies = for_users(engine.log, users)
        else:
            names, request, skipped = for_histories(trained.items, histories)
            items |= skipped
            nobodies = set()
        k = min(k, len(trained.items) if allowed is None else len(allowed))
        unknown = {"unknown_users": len(nobodies), "unknown_items": len(items)}
        return cls(engine, names, request, k, exclude_seen, allowed, context, unknown)

    def frame(self) -> pd.DataFrame:
        if len(self.names) <= FEW:
            frame = self._single() if len(self.names) == 1 else self._page(self.names, self.request)
        else:
            check_rows(len(self.names), self.k, "; recommend_to writes any number to a file")
            frame, *more = self.pages()
            frame = pd.concat([frame, *more], ignore_index=True) if more else frame
        frame.attrs.update(self.unknown)
        return frame

    def pages(self) -> Iterator[pd.DataFrame]:
        costs = self.request.events.lengths // EVENTS + max(self.k, 8)
        for run in runs(costs, PAGE) if len(self.names) > FEW else [slice(None)]:
            yield self._page(self.names[run], self.request.take(run))

    def _single(self) -> pd.DataFrame:
        """`_page` for one user, in fewer steps: a live request waits for each."""
        (_, starts, ends), k = self.request.events, self.k
        if not k or starts.item() == ends.item():
            return self._page(self.names, self.request)
        best = self._by_model(self.request)
        scores, items = best[0].numpy()[0], best[1].numpy()[0]
        if items[-1] < 0:
            k = int(np.count_nonzero(items >= 0))
        return _frame(
            user_id=self.names.repeat(k),
            item_id=self.engine.names(items[:k]),
            score=scores[:k].copy(),
            rank=np.arange(1, k + 1),
            source=_model_source(k).copy(),
        )

    def _page(self, names: np.ndarray, request: Request) -> pd.DataFrame:
        known = request.events.ends.numpy() > request.events.starts.numpy()
        scores, items = (np.empty((len(known), self.k), kind) for kind in (np.float32, np.int64))
        for rows, top in (known, self._by_model), (~known, self._by_popularity):
            if self.k and rows.any():
                best = top(request if rows.all() else request.take(torch.from_numpy(rows)))
                scores[rows], items[rows] = (x.numpy() for x in best)
        who, place = (found := items >= 0).nonzero()
        return _frame(
            user_id=names[who],
            item_id=self.engine.names(items[found]),
            score=scores[found],
            rank=place + 1,
            source=SOURCES.take(known[who].view(np.int8)),
        )

    def _by_model(self, request: Request) -> tuple[Tensor, Tensor]:
        return self.engine.top(request, self.k, self.exclude_seen, self.allowed, self.context)

    def _by_popularity(self, request: Request) -> tuple[Tensor, Tensor]:
        counts = self.engine.trained.popularity
        if self.allowed is not None:  # which may hold items that no one has picked yet
            counts = F.pad(counts, (0, max(int(self.allowed[-1]) + 1 - len(counts), 0)))
        return top_items(by_popularity(counts), request.events, None, self.k, self.exclude_seen, self.allowed)


@torch.no_grad()
def similar(engine: Engine, items: Any, k: int, candidates: Any, exclude: Any) -> pd.DataFrame:
    k, count = check_number("k", k, int, 1, MAX_K), len(engine.trained.items)
    allowed, unknown = _allowed(engine, candidates, exclude)
    rows = np.arange(count)
    if items is not None:
        rows = engine.rows(names := _items_in(engine, "items", items))
        rows, unknown = rows[rows >= 0], unknown | strangers(names, rows)
    unit = F.normalize(engine.vectors(), dim=1)
    if allowed is None and len(unit) > count:
        allowed = torch.arange(count)
    check_rows(len(rows), k := min(k, count if allowed is None else len(allowed)))
    scores, best = np.empty((0, 0), np.float32), np.empty((0, 0), np.int64)
    if k and len(rows):  # Each item is a history of its own, and so is left out as seen.
        own = Spans(torch.from_numpy(rows), torch.arange(len(rows)), torch.arange(len(rows)) + 1)
        top = top_items(lambda some, _: (unit[some.values[some.starts]], unit), own, None, k, True, allowed)
        scores, best = (x.numpy() for x in top)
    which, place = (found := best >= 0).nonzero()
    targets, others = engine.names(rows[which]), engine.names(best[found])
    frame = _frame(target_item_id=targets, item_id=others, score=scores[found], rank=place + 1)
    frame.attrs["unknown_items"] = len(unknown)
    return frame


def _allowed(engine: Engine, candidates: Any, exclude: Any) -> tuple[Tensor | None, set[str]]:
    """The rows that may be recommended, ascending or None for all; and the ids that are unknown."""
    if candidates is None and exclude is None:
        return None, set()
    allowed, unknown = np.arange(len(engine.trained.items)), set()
    if candidates is not None:
        rows = engine.rows(names := _items_in(engine, "candidates", candidates))
        allowed, unknown = np.setdiff1d(rows, -1), strangers(names, rows)
    if exclude is not None:
        rows = engine.rows(names := _items_in(engine, "exclude", exclude))
        allowed, unknown = allowed[~np.isin(allowed, rows)], unknown | strangers(names, rows)
    return torch.from_numpy(allowed), unknown


def _items_in(engine: Engine, name: str, given: Any) -> list[Any]:
    return ids_in(name, given, engine.trained.form, engine.trained.items)


def _frame(**columns: Any) -> pd.DataFrame:
    """As `pd.DataFrame(columns)`, whose checks take longer than the model does on a short history."""
    if create_dataframe_from_blocks is None or not isinstance(TEXT, pd.StringDtype):
        return pd.DataFrame(columns, copy=False)
    (names, places), blocks = _layout(tuple(columns)), []
    for x in columns.values():
        if type(x) is np.ndarray:
            x = _text(x) if x.dtype.kind == "O" and infer_dtype(x, False) == "string" else x[None]
        blocks.append(x)
    index = pd.RangeIndex.from_range(range(len(columns["rank"])))
    return create_dataframe_from_blocks(list(zip(blocks, places, strict=True)), index, names.view())


def _text(values: np.ndarray) -> Any:
    plain: Any = pd.arrays.StringArray  # Where PyArrow is installed, pandas keeps text in that instead.
    return plain(values, dtype=TEXT) if type(SOURCES) is plain else pd.array(values, TEXT)


@lru_cache(16)
def _model_source(count: int) -> Any:
    return SOURCES[1:].repeat(count)


@cache
def _layout(names: tuple[str, ...]) -> tuple[Any, list[np.ndarray]]:
    return pd.Index(names), [np.array([i]) for i in range(len(names))]
