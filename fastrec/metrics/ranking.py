"""Metrics of held-out events, on the whole catalogue or among sampled negatives.

Ties count against the target, and a target whose score is NaN is a miss. So is one that the model does not
know, whose row lies beyond the catalogue. Users go through in runs, so memory does not grow with them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastrec import ops, team
from fastrec.data.spans import Spans, runs
from fastrec.data.split import HeldOut
from fastrec.data.unseen import Unseen, derive
from fastrec.metrics.baselines import bought_again, most_popular
from fastrec.rank import Scorer, by_popularity, top_items
from fastrec.settings import MAX_K, MAX_NEGATIVES, check_number

CHUNK = 1 << 20  # events, places in lists, or negatives that are held at a time
USER_COST = 16  # what a user's query counts as, in events
MAX_CUTOFFS = 20
MISS = MAX_K + 1  # a rank

# For a ranker's prefix and a k: each target's rank from 1, and the users' lists if it ranks the catalogue.
Ranked = Iterator[tuple[str, int, Tensor, Tensor | None]]


class Means(dict[str, tuple[float, int]]):
    """Each metric's sum, and over how many values."""

    def add(self, name: str, values: Tensor) -> None:
        total, count = self.get(name, (0.0, 0))
        self[name] = total + float(values.sum()), count + len(values)


def evaluate(
    scorer: Scorer,
    part: HeldOut,
    num_items: int,
    exclude_seen: bool,
    k: Any = 10,
    negatives: int | None = None,
    seed: int = 0,
    *,
    popularity: Tensor | None = None,
    repeats: bool = False,
) -> dict[str, float]:
    """HR, NDCG and MRR at one `k` or several.

    With the items' `popularity` also recall, coverage, and all of these for the baselines.
    With `repeats` also recall and NDCG of the targets that their user has had before, and of the others.
    """
    ks = cutoffs(k)
    if negatives is not None:
        negatives = check_number("negatives", negatives, int, 1, MAX_NEGATIVES)
    means = Means()
    covered: dict[str, Tensor] = defaultdict(lambda: torch.zeros(num_items, dtype=torch.bool))
    for run in runs(part.before.lengths + part.targets.lengths + USER_COST + ks[-1], CHUNK):
        some = part.take(run)
        width = max(num_items, int(some.targets.packed().values.max()) + 1)
        targets = some.targets.pairs(width)  # user * width + item, each once
        owners, again = targets // width, _among(targets, some.before.pairs(width))[1] if repeats else None
        if negatives is None:
            ranked = _in_catalogue(scorer, some, targets, width, ks, exclude_seen, popularity)
        else:
            draw = _negatives(some, num_items, negatives, derive(seed), run.start)
            ranked = _among_negatives(scorer, some, targets, width, ks, draw, negatives, popularity)
        for prefix, cut, ranks, lists in ranked:
            for name, values in _per_user(owners, ranks, cut).items():
                if name != "recall" or popularity is not None:
                    means.add(f"{prefix}{name}@{cut}", values)
            if lists is not None and popularity is not None:
                covered[name := f"{prefix}coverage@{cut}"][lists[lists >= 0]] = True
                means[name] = int(covered[name].count_nonzero()), num_items
            for kind, chosen in () if again is None else (("repeat", again), ("new", ~again)):
                found = _per_user(owners[chosen], ranks[chosen], cut)
                for name in "ndcg", "recall":
                    means.add(f"{prefix}{kind}_{name}@{cut}", found[name])
        if again is not None:
            means.add("repeat_share", again)
    return {name: total / count for name, (total, count) in means.items() if count}


def cutoffs(k: Any) -> list[int]:
    """One k or several, ascending."""
    k = k.tolist() if hasattr(k, "tolist") else k
    given = list(k) if isinstance(k, list | tuple | set | range) else [k]
    if not 0 < len(given) <= MAX_CUTOFFS:
        raise ValueError(f"k must be one number or up to {MAX_CUTOFFS}; got {len(given):,}")
    return sorted({check_number("k", each, int, 1, MAX_K) for each in given})


def sample_of(part: HeldOut, count: int) -> HeldOut:
    """At most `count` of its users, always the same ones."""
    if len(part.users) <= count:
        return part
    rows = torch.randperm(len(part.users), generator=torch.Generator().manual_seed(0))[:count].sort().values
    return part.take(rows)


def _in_catalogue(
    scorer: Scorer,
    part: HeldOut,
    targets: Tensor,
    width: int,
    ks: list[int],
    exclude_seen: bool,
    popularity: Tensor | None,
) -> Ranked:
    """Each target's place in its user's list. Among equal scores, the targets come last."""
    lists = {"": top_items(scorer, part.before, part.users, ks[-1] + 1, exclude_seen)}
    if popularity is not None:
        lists["popular_"] = most_popular(popularity, part.before, ks[-1] + 1, exclude_seen)
        if not exclude_seen:
            lists["buy_again_"] = bought_again(popularity, part.before, ks[-1] + 1)
    for prefix, (scores, items) in lists.items():
        at, found = _among(torch.arange(len(items))[:, None] * width + items, targets)
        for k in ks:
            # What ties with the place after the k-th may tie with many more.
            first = scores[:, : k + 1]
            hits = found[:, : k + 1] & (first > first[:, -1:])
            (rows,) = hits.any(1).nonzero(as_tuple=True)
            order = hits[rows].argsort(stable=True)
            order = order.gather(1, first[rows[:, None], order].argsort(descending=True, stable=True))
            which, places = hits[rows[:, None], order].nonzero(as_tuple=True)
            ranks = torch.full_like(targets, MISS)
            ranks[at[rows[which], order[which, places]]] = places + 1
            yield prefix, k, ranks, items[:, :k]


def _negatives(
    part: HeldOut, num_items: int, count: int, seed: int, first: int
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Draws for rows of `part`, among the items that are neither in their history nor their targets."""
    pairs = []
    for spans in part.before, part.targets:
        rows, index, _ = spans.locate()
        pairs.append((rows * num_items + spans.values[index])[spans.values[index] < num_items])
    seen = torch.cat(pairs).unique()
    offsets = torch.searchsorted(seen, torch.arange(len(part.users) + 1) * num_items)
    unseen = Unseen(Spans(seen % num_items, offsets[:-1], offsets[1:]), num_items)
    return lambda rows: unseen.distinct(rows, seed, count, first)


def _among_negatives(
    scorer: Scorer,
    part: HeldOut,
    targets: Tensor,
    width: int,
    ks: list[int],
    draw: Callable[[Tensor], tuple[Tensor, Tensor]],
    count: int,
    popularity: Tensor | None,
) -> Ranked:
    """Each target is ranked among its user's targets and `count` negatives."""
    scorers = {"": scorer} | ({} if popularity is None else {"popular_": by_popularity(popularity)})
    scored = {prefix: _shared_out(each, part.before, part.users) for prefix, each in scorers.items()}
    owners, ahead = targets // width, defaultdict(list)
    for users, items in zip(
        *(x.split(max(CHUNK // count, 1)) for x in (owners, targets % width)), strict=True
    ):
        negatives, exists = draw(users)
        for prefix, (queries, table) in scored.items():
            known = items < len(table)
            picks = torch.cat([(items * known)[:, None], negatives], 1).to(table.device)
            scores = ops.gather_dot(queries[users], table, picks).cpu()
            beaten = (~(scores[:, 1:] < scores[:, :1]) & exists).sum(1)
            ahead[prefix].append(beaten.masked_fill(scores[:, 0].isnan() | ~known, MISS))
    stride, earlier = MISS + MAX_NEGATIVES, torch.arange(len(owners)) - torch.searchsorted(owners, owners)
    for prefix, counts in ahead.items():
        # Within a user, the targets that fewer negatives beat come first.
        keys, order = (owners * stride + torch.cat(counts)).sort(stable=True)
        ranks = torch.empty_like(keys).index_copy_(0, order, keys % stride + earlier + 1)
        yield from ((prefix, k, ranks, None) for k in ks)


def _among(wanted: Tensor, ascending: Tensor) -> tuple[Tensor, Tensor]:
    """Where each would be, and whether it is there."""
    at = torch.searchsorted(ascending, wanted).clamp_(max=len(ascending) - 1)
    return at, ascending[at] == wanted


def _per_user(owners: Tensor, ranks: Tensor, k: int) -> dict[str, Tensor]:
    """From each target's owner, ascending, and its rank: the metrics of each owner."""
    _, owners, counts = owners.unique_consecutive(return_inverse=True, return_counts=True)
    owners, ranks = owners[ranks <= k], ranks[ranks <= k]
    gains = 1 / torch.arange(2, k + 2, dtype=torch.float64).log2()
    zeros, hits = gains.new_zeros(len(counts)), owners.bincount(minlength=len(counts)).double()
    return {
        "hr": hits.clamp(max=1),
        "ndcg": zeros.index_add(0, owners, gains[ranks - 1]) / gains.cumsum(0)[counts.clamp(max=k) - 1],
        "mrr": zeros.scatter_reduce(0, owners, 1 / ranks.double(), "amax"),
        "recall": hits / counts,
    }


def _shared_out(scorer: Scorer, histories: Spans, users: Tensor) -> tuple[Tensor, Tensor]:
    """Calls `scorer`, with each of the training's processes making some of the queries."""
    tables = []

    def work(rows: slice) -> list[Tensor]:
        queries, table = scorer(histories.take(rows), users[rows])
        tables.append(table)
        return [queries]

    return team.current().share_out(work, len(users))[0], tables[0]
