"""Lists that need no model. Both functions return what `rank.top_items` does."""

import torch
from torch import Tensor

from fastrec.data.spans import Spans
from fastrec.rank import by_popularity, top_items


def most_popular(counts: Tensor, histories: Spans, k: int, exclude_seen: bool) -> tuple[Tensor, Tensor]:
    """Only the head of the catalogue is ranked: no history can push a list beyond it."""
    reach = k + exclude_seen * int(histories.lengths.max())
    head = counts.argsort(descending=True, stable=True)[:reach].sort().values
    return top_items(by_popularity(counts), histories, None, k, exclude_seen, head)


def bought_again(counts: Tensor, histories: Spans, k: int) -> tuple[Tensor, Tensor]:
    """A user's own items, the most frequent first and of those the latest; then the most popular others."""
    rows, index, _ = histories.locate()
    pairs, which, times = (rows * len(counts) + histories.values[index]).unique(
        return_inverse=True, return_counts=True
    )
    latest = torch.zeros_like(pairs).scatter_reduce_(0, which, torch.arange(len(which)), "amax")
    scores, order = (int(counts.max()) + times + latest.double() / len(which)).sort(descending=True)
    owners, by_owner = (pairs[order] // len(counts)).sort(stable=True)
    places = torch.arange(len(owners)) - torch.searchsorted(owners, owners)
    kept, shape = places < k, (len(histories.starts), k)
    own_scores, own = scores.new_full(shape, -torch.inf), pairs.new_full(shape, -1)
    own_scores[owners[kept], places[kept]] = scores[by_owner[kept]]
    own[owners[kept], places[kept]] = pairs[order[by_owner[kept]]] % len(counts)
    other_scores, others = most_popular(counts, histories, k, True)
    scores, order = torch.cat([own_scores, other_scores.double()], 1).sort(descending=True, stable=True)
    return scores[:, :k], torch.cat([own, others], 1).gather(1, order[:, :k])
