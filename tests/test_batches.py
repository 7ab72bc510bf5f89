"""Splits, negative sampling and batches."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec.data.batches import Batches
from fastrec.data.negatives import shared
from fastrec.data.plan import Shard
from fastrec.data.split import split_log
from fastrec.data.unseen import Unseen
from fastrec.settings import Settings
from tests.logs import DEVICES, log_of, rows_of, spans_of

histories = st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=20), min_size=1, max_size=8)


def test_leave_one_out():
    parts = split_log(log_of({0: [0], 1: [1, 2], 2: [3, 4, 5], 3: [0, 1, 2, 3], 4: [5, 5]}), "last")
    assert rows_of(parts.train) == [[0], [1, 2], [3], [0, 1], [5, 5]]
    assert rows_of(parts.valid) == [[], [], [4], [2], []]
    assert rows_of(parts.test) == [[], [], [5], [3], []]
    test = parts.held_out(parts.test)
    assert (test.users.tolist(), rows_of(test.before)) == ([2, 3], [[3, 4], [0, 1, 2]])


@given(histories)
def test_a_split_never_cuts_through_a_basket(times):
    times = dict(enumerate(map(sorted, [*times, [7, 8, 9]])))
    log = log_of(times, times)
    parts = split_log(log, "last")
    for user, rows in enumerate(
        zip(*(rows_of(part._replace(values=log.times)) for part in parts), strict=True)
    ):
        distinct = sorted(set(times[user]))
        held = distinct[-2:] if len(distinct) >= 3 else [None, None]
        assert list(rows[1:]) == [[t for t in times[user] if t == time] for time in held]
        assert rows[0] == [t for t in times[user] if t not in held]


@given(histories, st.integers(1, 10))
def test_draws_are_distinct_and_unseen(rows, count):
    picks, exists = Unseen(spans_of(rows), 8).distinct(torch.arange(len(rows)), 1, count)
    assert picks.min() >= 0 and picks.max() < 8
    for row, drawn, real in zip(rows, picks, exists, strict=True):
        unseen, drawn = set(range(8)) - set(row), drawn[real].tolist()
        assert set(drawn) <= unseen
        assert len(set(drawn)) == len(drawn) == min(count, len(unseen))


def test_every_subset_of_unseen_items_is_equally_likely():
    users = torch.arange(20_000)
    unseen = Unseen(spans_of([[0, 3, 3]] * len(users)), 7)
    subsets = Counter(map(frozenset, unseen.distinct(users, 5, 3)[0].tolist()))
    singles = Counter(unseen.one(users, 5, users)[0].tolist())
    assert (len(subsets), set(singles)) == (10, {1, 2, 4, 5, 6})
    assert all(n == pytest.approx(2000, abs=200) for n in subsets.values())
    assert all(n == pytest.approx(4000, abs=250) for n in singles.values())


def batches_of(rows, seed=0, device="cpu", **options):
    settings = Settings(
        **{"max_len": 5, "batch_size": 3, "seed": seed, "loss": "bce", "windows": "last"} | options
    )
    return Batches(spans_of(rows), torch.ones(8, dtype=torch.int64), settings, torch.device(device))


@given(histories)
def test_an_epoch_holds_each_users_last_window_once(rows):
    rows = [*rows, list(range(8))]  # who has seen everything
    found = []
    for items, ages, offsets, users, targets, negatives, reals in batches_of(rows).epoch(1):
        for a, b in pairwise(offsets):
            (user,) = set(users[a:b].tolist())
            found.append(user)
            assert items[a:b].tolist() == rows[user][:-1][-5:]
            assert targets[a:b].tolist() == rows[user][1:][-5:]
            assert ages[a:b].tolist() == list(reversed(range(b - a)))
            for negative, real in zip(negatives[a:b].tolist(), reals[a:b], strict=True):
                assert real == (len(set(rows[user])) < 8) == (negative not in rows[user])
    assert sorted(found) == [user for user, row in enumerate(rows) if len(row) > 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"loss": "sampled", "windows": "any", "max_len": 2}])
def test_a_batch_is_a_function_of_seed_and_epoch(device, options):
    def epoch(seed, number, device="cpu"):
        rows = [[user % 4, 4, 5, user % 3] for user in range(20)]
        return [
            x.tolist() for batch in batches_of(rows, seed, device, **options).epoch(number) for x in batch
        ]

    assert epoch(0, 1) == epoch(0, 1, device)
    assert epoch(0, 2) != epoch(0, 1) != epoch(1, 1) != epoch(0, 2)


def test_any_window_stays_inside_its_history_and_all_come_up():
    batches = batches_of([[7, 7], [0, 1, 2, 3, 4, 5], [6]], windows="any", max_len=3, loss="softmax")
    found = set()
    for epoch in range(40):
        ((items, _, _, users, targets),) = batches.epoch(epoch)
        assert torch.equal(targets[users == 1], items[users == 1] + 1)
        found |= {tuple(items[users == user].tolist()) for user in (0, 1)}
    assert found == {(7,), (0, 1, 2), (1, 2, 3), (2, 3, 4)}


def test_shared_negatives_come_as_often_as_expected():
    items, counts, expected = shared(torch.tensor([1, 0, 6, 3]), 10_000)(3, 0, None, None)
    first = counts > 0
    assert (items[first].tolist(), expected[first].tolist(), counts.sum()) == (
        [0, 2, 3],
        [1000, 6000, 3000],
        10_000,
    )
    assert counts[first].tolist() == pytest.approx([1000, 6000, 3000], abs=200)


@pytest.mark.parametrize("loss", ["softmax", "sampled"])
def test_skip_seen_leaves_out_the_history_up_to_each_token(loss):
    rows = [torch.randperm(30)[:length].tolist() for length in (20, 2, 9, 14)]
    settings = Settings(loss=loss, negatives=25, skip_seen=True, max_len=6, batch_size=3)
    for items, _, _, users, _, *drawn, (groups, since) in Batches(
        spans_of(rows), torch.ones(30).long(), settings, torch.device("cpu")
    ).epoch(1):
        columns, counted = (drawn[0], drawn[1] > 0) if drawn else (torch.arange(30), torch.ones(30).bool())
        for i, (user, item) in enumerate(zip(users, items, strict=True)):
            seen = set(rows[user][: rows[user].index(item) + 1]) & set(columns.tolist())
            assert set(columns[(since[groups[i]] <= i) & counted].tolist()) == seen


@pytest.mark.parametrize("loss", ["bce", "softmax"])
def test_batches_made_in_bulk_are_those_made_alone(monkeypatch, loss):
    train = spans_of([torch.randint(20, (2 + i % 9,)).tolist() for i in range(40)])
    settings = Settings(loss=loss, max_len=6, batch_size=7)
    batches = Batches(train, torch.ones(20, dtype=torch.int64), settings, torch.device("cpu"))
    plan = batches.plan(1, 1, Shard(1, 2, 3))
    together = list(batches.build(plan))
    monkeypatch.setattr("fastrec.data.batches.BULK", 1)
    torch.testing.assert_close(together, list(batches.build(plan)))
    assert len(together) == 5 * 3
