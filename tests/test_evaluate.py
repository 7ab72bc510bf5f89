import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec.data.split import HeldOut
from fastrec.metrics.ranking import evaluate
from tests.logs import spans_of


def metrics(scores, before, targets, exclude_seen=True, **options):
    """Every user gives item i the score scores[i]."""
    rows = spans_of([row for pair in zip(before, targets, strict=True) for row in pair])
    part = HeldOut(torch.arange(len(before)), rows.take(slice(0, None, 2)), rows.take(slice(1, None, 2)))
    table = torch.tensor(scores, dtype=torch.float32)[:, None]
    found = evaluate(
        lambda *_: (torch.ones(len(before), 1), table), part, len(scores), exclude_seen, **options
    )
    return list(found.values())


def by_definition(scores, before, targets, k):
    order = sorted(set(range(len(scores))) - set(before), key=lambda i: (-scores[i], i in targets))
    ranks = [rank for rank, item in enumerate(order[:k], 1) if item in targets]
    ideal = sum(1 / math.log2(rank + 2) for rank in range(min(len(set(targets)), k)))
    return [
        float(bool(ranks)),
        sum(1 / math.log2(r + 1) for r in ranks) / ideal,
        1 / min(ranks, default=math.inf),
    ]


@pytest.mark.parametrize("negatives", [None, 100])  # 100 takes every unseen item
@given(st.data(), st.integers(1, 15), st.booleans())
def test_against_the_definitions(negatives, data, k, baskets):
    tied = st.lists(st.integers(0, 4), min_size=12, max_size=12)
    scores = data.draw(st.permutations(range(12)) if baskets else tied)
    orders = data.draw(st.lists(st.permutations(range(12)), min_size=1, max_size=5))
    before = [list(order[:3]) for order in orders]
    targets = [list(order[3 : 4 + baskets * i]) * 2 for i, order in enumerate(orders)]
    expected = torch.tensor([by_definition(scores, *user, k) for user in zip(before, targets, strict=True)])
    assert metrics(scores, before, targets, k=k, negatives=negatives) == pytest.approx(
        expected.mean(0).tolist()
    )


@pytest.mark.parametrize("negatives", [None, 20])
@pytest.mark.parametrize("score", [0.0, math.nan, math.inf])
def test_a_constant_score_is_never_a_hit(negatives, score):
    assert metrics([score] * 50, [[5], [6]], [[0], [49]], negatives=negatives) == [0, 0, 0]


def test_a_repeated_target_is_found_when_seen_items_stay():
    assert metrics([3, 2, 1], [[0]], [[0]], exclude_seen=False) == [1, 1, 1]


def test_sampled_candidates_are_fixed_by_the_seed():
    case = list(range(500)), [[0]] * 100, [[item] for item in range(400, 500)]
    runs = [metrics(*case, negatives=100, seed=seed) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
