"""From histories to ranked items: the one path that evaluation and serving share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastrec import ops, team
from fastrec.data.spans import Spans, runs
from fastrec.models.sasrec import NextItem

CHUNK = 1 << 15  # tokens that go through the model at a time

# (histories, their users or None) -> queries [histories, width] and a table [items, width] to dot them with
Scorer = Callable[[Spans, Tensor | None], tuple[Tensor, Tensor]]


def by_model(model: NextItem) -> Scorer:
    def score(histories: Spans, users: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            table = model.table
            if table.is_cpu and (row := _lone(histories)) is not None and len(row := row[-model.max_len :]):
                items, ages = torch.from_numpy(row), torch.from_numpy(np.arange(len(row) - 1, -1, -1))
                return model.states(items, ages, None, users, last=True), table
            return score_many(histories, users, table.detach())

    def score_many(histories: Spans, users: Tensor | None, table: Tensor) -> tuple[Tensor, Tensor]:
        windows = histories.last(model.max_len)
        queries = table.new_empty(len(windows.starts), table.shape[1])
        for run in runs(windows.lengths, CHUNK):
            part = windows.take(run)
            rows, index, offsets = part.locate()
            items, ages, offsets = (
                x.to(table.device) for x in (part.values[index], part.ends[rows] - 1 - index, offsets)
            )
            owners = None if users is None else users[run].to(table.device)
            queries[run] = model.states(items, ages, offsets, owners, last=True)
        return queries, table

    return score


def by_popularity(counts: Tensor) -> Scorer:
    table = counts.float()[:, None]
    return lambda histories, users: (table.new_ones(len(histories.starts), 1), table)


def top_items(
    scorer: Scorer,
    histories: Spans,
    users: Tensor | None,
    k: int,
    exclude_seen: bool,
    candidates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores and items [histories, at most k] on the CPU, best first; -1 fills where too few items remain.

    `candidates` are distinct item rows, ascending.
    """
    if (crew := team.current()).joined and len(histories.starts) >= crew.size:
        options = k, exclude_seen, candidates
        scores, items = crew.share_out(
            lambda rows: top_items(scorer, histories.take(rows), _some(users, rows), *options),
            len(histories.starts),
        )
        return scores, items
    queries, table = scorer(histories, users)
    k = min(k, 1 + (table.shape[0] if candidates is None else len(candidates)))  # topk needs at least 1
    if candidates is None and table.is_cpu and (row := _lone(histories)) is not None:
        own = (torch.from_numpy(row), torch.from_numpy(np.array([0, len(row)]))) if exclude_seen else None
        return ops.topk(queries, table, k, exclude=own)
    seen = histories.packed() if exclude_seen else None
    if candidates is not None:
        table = table[candidates.to(table.device)]
        if seen is not None:
            kept = torch.isin(seen.values, candidates).nonzero()[:, 0]
            values = torch.searchsorted(candidates, seen.values[kept])
            seen = seen._replace(values=values, offsets=torch.searchsorted(kept, seen.offsets))
    exclude = None if seen is None else seen.to(table.device)
    scores, items = (x.cpu() for x in ops.topk(queries, table, k, exclude=exclude))
    return scores, items if candidates is None else torch.cat([candidates, torch.tensor([-1])])[items]


def _some(users: Tensor | None, rows: slice) -> Tensor | None:
    return None if users is None else users[rows]


def _lone(histories: Spans) -> np.ndarray | None:
    """The history, if there is only one. As an array: a call to torch costs as much as a small kernel."""
    values, starts, ends = histories
    return values.numpy()[starts.item() : ends.item()] if starts.numel() == 1 else None
