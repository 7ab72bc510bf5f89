from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import fastrec
from fastrec import rank
from tests.logs import QUICK, log_of, small_log


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit(small_log(), **QUICK | {"epochs": 10})


@pytest.fixture(scope="module")
def histories(rec):
    return rec.log.to_frame().groupby("user_id").item_id.agg(list).to_dict()


def test_the_frame(rec):
    frame = rec.recommend([7, 3], k=4)
    assert list(frame) == ["user_id", "item_id", "score", "rank", "source"]
    assert (frame.user_id.tolist(), frame["rank"].tolist()) == ([7] * 4 + [3] * 4, [1, 2, 3, 4] * 2)
    assert frame.score[:4].is_monotonic_decreasing and set(frame.source) == {"model"}
    assert_frame_equal(rec.recommend("7", k=4), frame[:4])
    assert list(rec.recommend([])) == list(rec.recommend(histories={})) == list(frame)


def test_known_users_are_served_from_their_whole_history(rec, histories):
    assert_frame_equal(rec.recommend(), rec.recommend(histories=histories))


def test_metrics_are_those_of_recommend(rec, histories):
    frame = rec.recommend(histories={user: items[:-1] for user, items in histories.items()})
    ranks = frame["rank"][
        frame.item_id == frame.user_id.map({u: items[-1] for u, items in histories.items()})
    ]
    sums = {"hr@10": len(ranks), "ndcg@10": (1 / np.log2(ranks + 1)).sum(), "mrr@10": (1 / ranks).sum()}
    expected = {name: total / len(histories) for name, total in sums.items()}
    expected["coverage@10"] = frame.item_id.nunique() / rec.log.num_items
    assert {name: rec.metrics[name] for name in expected} == pytest.approx(expected)


def test_scores_do_not_depend_on_the_batch_or_the_thread(rec, monkeypatch):
    together = rec.recommend()
    with ThreadPoolExecutor(4) as pool:
        alone = pd.concat(pool.map(rec.recommend, range(200)), ignore_index=True)
    assert_frame_equal(alone, together, check_exact=True)
    monkeypatch.setattr(rank, "CHUNK", 7)
    assert_frame_equal(rec.recommend(), together, check_exact=True)


def test_seen_means_the_whole_history(rec, histories):
    user = max(histories, key=lambda user: len(histories[user]))
    assert len(histories[user]) > rec.settings.max_len
    everything = set(rec.log.items.ids)
    assert set(rec.recommend(user, k=999).item_id) == everything - set(histories[user])
    assert set(rec.recommend(user, k=999, exclude_seen=False).item_id) == everything


def test_where_users_repeat_items_they_stay_recommendable():
    rec = fastrec.fit(log_of({user: [user % 20] * 6 for user in range(100)}), **QUICK | {"epochs": 20})
    assert rec.metrics["hr@10"] == 1 and rec.evaluate(exclude_seen=True)["hr@10"] == 0
    assert rec.recommend(3, k=1).item_id.tolist() == [3]


def test_repeats_at_the_end_of_short_histories_count():
    rec = fastrec.fit(log_of({user: [user % 8, 9, user % 8, 9] for user in range(100)}), **QUICK)
    assert rec.metrics["hr@10"] == 1


@pytest.mark.parametrize("kind", [torch.tensor, np.array, pd.Series, tuple])
def test_ids_may_come_in_any_flat_container(kind):
    rec = fastrec.fit(log_of({user: range(user, user + 5) for user in range(9)}), **QUICK)
    assert_frame_equal(
        rec.recommend(kind([1, 2]), candidates=kind([0, 9])), rec.recommend([1, 2], candidates=[0, 9])
    )
    assert_frame_equal(rec.recommend(histories=pd.Series({1: kind([1, 2, 3, 4, 5])})), rec.recommend(1))


def test_candidates_give_fewer_rows_not_filler(rec, histories):
    full = rec.recommend([0, 1], k=999)
    wanted = [histories[0][0], histories[1][0], "orbit-s1e01", "orbit-s1e01", "comet-s2e09", "no such item"]
    columns = ["user_id", "item_id", "score"]
    expected = full[full.item_id.isin(wanted)].reset_index(drop=True)
    assert_frame_equal(rec.recommend([0, 1], candidates=wanted)[columns], expected[columns])
    assert rec.recommend([0], candidates=[]).empty and rec.recommend([0], candidates=["no"]).empty


def test_unknown_ids_are_never_taken_for_others(rec):
    frame = rec.recommend(["007", 7, -1, 2**70], k=1)
    assert frame.user_id.tolist() == ["007", 7, -1, 2**70]
    assert frame.source.tolist() == ["popular", "model", "popular", "popular"]
    frame = rec.recommend(histories={"a": ["x", "orbit-s1e01", None], "b": ["x"], "c": ["orbit-s1e01"]}, k=1)
    assert frame.source.tolist() == ["model", "popular", "model"]
    assert frame.score[0] == frame.score[2]


def test_a_user_embedding_serves_known_users_only():
    rec = fastrec.fit(log_of({"ann": "abcdef", "bob": "cdefgh"}), **QUICK, user_embedding=True)
    assert rec.recommend("ann").score[0] != rec.recommend(histories={"ann": list("abcdef")}).score[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"users": pd.DataFrame({"user": [1]})}, "flat list"),
        ({"k": 0}, "k must be"),
        ({"k": 10**12}, "from 1 to 10,000"),
        ({"users": [1], "histories": {}}, "not both"),
        ({"histories": [[1, 2]]}, "histories must map"),
        ({"histories": {"ann": "orbit-s1e01"}}, "histories must map"),
    ],
)
def test_bad_requests_are_named(rec, options, message):
    with pytest.raises(ValueError, match=message):
        rec.recommend(**options)
