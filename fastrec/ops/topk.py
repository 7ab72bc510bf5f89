"""The best items for each query, without a matrix of queries x items."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, route
from fastrec.ops.tensors import (
    as_offsets,
    check_floats,
    check_offsets,
    check_shape,
    empty,
    indices,
    matrix,
    rows,
)

CHUNK = 1 << 24  # scores that the reference holds at a time


@define_operator(
    "topk(Tensor query, Tensor items, Tensor? excluded, Tensor? offsets, SymInt k) -> (Tensor, Tensor)"
)
def _select_topk(launch: Launch, *args: Any) -> tuple[Tensor, Tensor]:
    query, k = args[0], args[-1]
    scores, best = empty(query, query.shape[0], k), query.new_empty(query.shape[0], k, dtype=torch.int64)
    launch(args[:-1], scores, best)
    return scores, best


def topk(
    query: Tensor, items: Tensor, k: int, *, exclude: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The scores and indices [..., k] of the largest query . item, best first. Ties go to the lower index.

    query: [..., width]; items: [items, width]. exclude: the items that each query must not get, packed as
    (values, offsets). NaN and -inf are never chosen; places that cannot be filled hold (-inf, -1).
    """
    check_floats(query=query, items=items)
    check_shape("items", items, items.shape[0], query.shape[-1])
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    shape, query = (*query.shape[:-1], k), matrix(query)
    if exclude is not None:
        exclude = indices("exclude", exclude[0], query), as_offsets("exclude's offsets", exclude[1], query)
        check_shape("exclude", exclude[0], exclude[0].numel())
        check_shape("exclude's offsets", exclude[1], query.shape[0] + 1)

    if route(query) == "reference":
        scores, best = reference(query, items, k, exclude)
        scores = scores.to(query.dtype)  # from that of autocast
    else:
        scores, best = _select_topk(query, rows(items), *(exclude or (None, None)), k)
    return (scores, best) if len(shape) == 2 else (scores.view(*shape), best.view(*shape))


@torch.no_grad()
def reference(
    query: Tensor, items: Tensor, k: int, exclude: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    if exclude is not None:
        check_offsets(exclude[1], len(exclude[0]))
        if ((exclude[0] < 0) | (exclude[0] >= len(items))).any():
            raise ValueError(f"exclude holds an id outside the table's {len(items)} rows")
    step = max(CHUNK // max(len(items), k), 1)
    parts = []
    for first in range(0, max(len(query), 1), step):
        scores = (query[first : first + step] @ items.T).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        if exclude is not None:
            bounds = exclude[1][first : first + step + 1]
            scores[torch.repeat_interleave(bounds.diff()), exclude[0][bounds[0] : bounds[-1]]] = -torch.inf
        parts.append(_stable_topk(F.pad(scores, (0, max(k - len(items), 0)), value=-torch.inf), k))
    scores, best = (torch.cat(part) for part in zip(*parts, strict=True))
    return scores, best.masked_fill(scores == -torch.inf, -1)


def _stable_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """torch.topk breaks ties in no set order, and sorting whole rows is slow."""
    bar = scores.topk(k).values[:, -1:]
    above, tied = scores > bar, scores == bar
    chosen = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))
    best = chosen.nonzero()[:, 1].view(-1, k)
    scores, order = scores.gather(1, best).sort(descending=True, stable=True)
    return scores, best.gather(1, order)
