"""A shop's log: baskets, repeats, baselines, filters, and newer exports."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import fastrec
from examples import shop
from fastrec.data import prepare
from fastrec.data.synthetic import feed_log, shop_log
from fastrec.engines import ranking
from fastrec.metrics import ranking as evaluate
from fastrec.metrics.clicks import click_metrics
from tests.logs import CLICKS, FEEDBACK, QUICK, log_of, untrained

ORDERS = shop_log(150, 60)
EARLY = ORDERS.ordered_at < "2024-06-01"
ACF = {"dim": 8, "epochs": 1, "progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit(ORDERS[EARLY], **QUICK)


def by_definition(lists, before, targets, k):
    """Each argument maps users to items."""
    rows = []
    for user, wanted in targets.items():
        rows.append(row := {})
        had = wanted & set(before[user])
        for kind, items in ("", wanted), ("repeat_", had), ("new_", wanted - had):
            if items:
                gains = [1 / np.log2(i + 2) for i, item in enumerate(lists[user][:k]) if item in items]
                best = sum(1 / np.log2(i + 2) for i in range(min(len(items), k)))
                row |= {f"{kind}recall@{k}": len(gains) / len(items), f"{kind}ndcg@{k}": sum(gains) / best}
    return pd.DataFrame(rows).mean().to_dict()


def lists_of(frame, user="user_id", item="item_id", kind=list):
    return frame.groupby(user)[item].agg(kind).to_dict()


def picked(metrics, names, prefix=""):
    return pytest.approx({name: metrics[prefix + name] for name in names})


def test_baskets_and_repeats_against_the_definitions(rec):
    events = rec.log.to_frame()
    events = events[events.groupby("user_id").time.transform("nunique") >= 3]
    last = events.time == events.groupby("user_id").time.transform("max")
    before, targets = lists_of(events[~last]), lists_of(events[last], kind=set)
    lists, metrics = lists_of(rec.recommend(histories=before)), rec.evaluate([3, 10])
    assert metrics == rec.evaluate(3) | rec.metrics
    for k in 3, 10:
        expected = by_definition(lists, before, targets, k)
        assert len(expected) == 6 and expected == picked(metrics, expected)
    # Counter keeps the order of first sight among ties. Everyone has three items of their own.
    own = {user: [item for item, _ in Counter(items[::-1]).most_common()] for user, items in before.items()}
    expected = by_definition(own, before, targets, 3)
    assert min(map(len, own.values())) >= 3 and expected == picked(metrics, expected, "buy_again_")
    share = sum(len(items & set(before[user])) for user, items in targets.items())
    assert metrics["repeat_share"] == pytest.approx(share / last.sum())


@pytest.mark.parametrize("options", [{}, {"exclude_seen": True}, {"negatives": 20}, {"k": 10_000}])
def test_the_popularity_baseline_and_runs_of_users(rec, monkeypatch, options):
    metrics, alone = rec.evaluate(**options), rec.evaluate(source="popular", **options)
    theirs = {name[8:]: value for name, value in metrics.items() if name.startswith("popular_")}
    assert len(theirs) >= 8 and theirs == picked(alone, theirs)
    monkeypatch.setattr(evaluate, "CHUNK", 100_000 if "k" in options else 1000)
    assert rec.evaluate(**options) == pytest.approx(metrics)


def test_the_order_of_a_baskets_lines_is_not_learned():
    orders, options = shop_log(600, 100, habit=0), QUICK | {"epochs": 6}
    shuffled = orders.sample(frac=1, random_state=0).astype({"ordered_at": "datetime64[ms]"})
    ours, again = fastrec.fit(orders, **options), fastrec.fit(shuffled, **options)
    assert ours.metrics == again.metrics
    assert_frame_equal(ours.recommend(), again.recommend(), check_exact=True)
    assert ours.metrics["recall@10"] == pytest.approx(0.1, abs=0.02)

    def rise(rec):  # how far above a lone item's number its recommendations are
        best = rec.recommend(histories={i: [f"sku-{i:04}"] for i in range(60)})
        return np.corrcoef(best.user_id, best.item_id.str[4:].astype(int))[0, 1]

    assert abs(rise(ours)) < 0.25 < 0.5 < rise(fastrec.fit(orders, **options, ties="keep"))


def test_shuffling_moves_whole_rows_within_their_basket(monkeypatch):
    frame = feed_log(20).assign(time=lambda frame: frame.time // 100)
    log = fastrec.read_log(frame, **FEEDBACK)
    before, after = log.to_frame(), prepare.shuffle_baskets(log).to_frame()
    assert_frame_equal(before[["user_id", "time"]], after[["user_id", "time"]])
    assert_frame_equal(*(x.sort_values(list(x), ignore_index=True) for x in (before, after)))
    assert (before.item_id != after.item_id).mean() > 0.5
    monkeypatch.setattr(prepare, "CHUNK", 100)
    assert_frame_equal(prepare.shuffle_baskets(log).to_frame(), after)


def test_large_logs_are_validated_and_tested_on_a_fixed_sample(monkeypatch):
    monkeypatch.setattr(ranking, "VALID_USERS", (7, 7))
    monkeypatch.setattr(ranking, "TEST_PAIRS", 60 * 30)
    monkeypatch.setattr(ranking, "TEST_USERS", 1)
    seen, top = [], evaluate.top_items
    monkeypatch.setattr(evaluate, "top_items", lambda *given: seen.append(given[2].tolist()) or top(*given))
    rec = fastrec.fit(ORDERS, **QUICK)
    assert list(map(len, seen)) == [7, 7, 30] and seen[0] == seen[1] and rec.metrics["sampled_users"] == 30
    assert "sampled_users" not in rec.evaluate(sample=150)


@pytest.mark.parametrize(("model", "options"), [("sasrec", QUICK), ("acf", ACF)])
def test_a_split_by_time(model, options):
    split = fastrec.fit(ORDERS, model, split="ordered_at >= 2024-06-01", **options)
    assert (
        int(split._engine.parts.test.lengths.sum()) == (~EARLY).sum() and "buy_again_hr@10" in split.metrics
    )


def test_filters_go_on_until_all_that_is_left_has_enough():
    log = log_of({"ann": "abc", "bob": "abc", "cy": "cdx", "dee": "abd"})
    kept = untrained(log, "sasrec", split=None, min_user_events=3, min_item_events=2).log
    assert (list(kept.users.ids), list(kept.items.ids)) == (["ann", "bob"], list("abc"))
    with pytest.raises(ValueError, match="min_item_events=4 leave none of the 12 events"):
        fastrec.fit(log, min_item_events=4)
    clicks = untrained(fastrec.read_log(feed_log(20), **FEEDBACK), "dumn", min_user_events=60).log
    assert clicks.num_users < 20 and clicks.events.lengths.min() >= 60


@pytest.mark.parametrize(("model", "options"), [("sasrec", QUICK | {"split": None}), ("acf", ACF)])
@pytest.mark.parametrize("time", [None, False])
def test_a_newer_export_whole_or_only_its_new_rows(model, options, time):
    rec = fastrec.fit(fastrec.read_log(ORDERS[EARLY], time=time), model, **options)
    odd = {
        "customer_id": [0, 0, 1, 999],
        "sku": ["x", "y", "x", "sku-0001"],
        "ordered_at": pd.Timestamp(2025, 1, 1),
    }
    new = pd.concat([ORDERS[~EARLY], pd.DataFrame(odd)])
    only, whole = rec.evaluate(log=new), rec.evaluate(log=pd.concat([ORDERS[EARLY], new]))
    assert whole == only | {"old_events": EARLY.sum()} and only["old_events"] == 0
    assert (only["new_events"], only["unknown_users"], only["unknown_items"]) == (len(new), 1, 2)
    targets = lists_of(new[new.customer_id < 999], "customer_id", "sku", set)
    expected = by_definition(lists_of(rec.recommend()), lists_of(rec.log.to_frame()), targets, 10)
    assert expected == picked(only, expected) and only["known_users"] == len(targets)
    strange = rec.evaluate(negatives=5, log=pd.DataFrame(odd))
    assert strange["hr@10"] == strange["popular_hr@10"] == 0
    with pytest.raises(ValueError, match="comes after those that the model has seen"):
        rec.evaluate(log=ORDERS[EARLY])


def test_old_events_that_a_filter_dropped_are_not_new():
    rec = fastrec.fit(ORDERS[EARLY], **QUICK, min_user_events=15, min_item_events=45)
    assert rec.log.num_items < 60 and rec.evaluate(log=ORDERS)["new_events"] <= (~EARLY).sum() + 6


def test_newer_logs_that_cannot_be_scored(rec):
    for log, message in [
        (ORDERS.assign(customer_id=ORDERS.customer_id + 1000), "no user with new events is known"),
        (ORDERS.assign(ordered_at=range(len(ORDERS))), "dates cannot be compared"),
        (fastrec.read_log(ORDERS, time=False), "needs times"),
        (ORDERS.rename(columns={"sku": "what"}), "no column matches item='sku'"),
    ]:
        with pytest.raises(ValueError, match=message):
            rec.evaluate(log=log)
    assert rec.evaluate(log=ORDERS.rename(columns={"sku": "what"}), item="what") == rec.evaluate(log=ORDERS)
    seconds = ORDERS.assign(ordered_at=ORDERS.ordered_at.astype("datetime64[s]").astype(int))
    with pytest.raises(ValueError, match="another unit"):
        fastrec.fit(seconds, **QUICK).evaluate(log=seconds.assign(ordered_at=seconds.ordered_at * 1000))


@pytest.mark.parametrize("context", [["tab"], None])
def test_dumn_on_a_newer_log_is_scored_as_it_predicts(context):
    frame = feed_log(40).assign(time=lambda frame: frame.time // 50).drop_duplicates(["user_id", "item_id"])
    early = (frame.time < 35) & (frame.user_id < 38)
    rec = fastrec.fit(fastrec.read_log(frame[early], **FEEDBACK), "dumn", **CLICKS | {"context": context})
    new = frame[~early].replace({"event": {"hide": "view"}})
    columns = rec.predict(new, new), new.clicked.to_numpy(), new.user_id.to_numpy()
    expected, metrics = click_metrics(*map(torch.tensor, columns)), rec.evaluate(log=new)
    assert expected == pytest.approx({name: metrics[name] for name in expected}, abs=1e-4)
    assert metrics["unknown_users"] == 2 and 0.4 < metrics["baseline_auc"] < 0.8
    assert rec.evaluate(log=pd.concat([frame[early], new])) == metrics | {"old_events": early.sum()}


def test_from_the_command_line(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    form = {"index": False, "sep": ";", "date_format": "%d/%m/%Y", "header": ["who", "what", "day"]}
    ORDERS[EARLY].to_csv("may.csv", **form)
    ORDERS.to_csv("june.csv", **form)
    line = "train may.csv --out run --user who --item what --time day --epochs 1 --min-user-events 12"
    status, _, errors = command(*line.split(), "--time-format", "%d/%m/%Y")
    assert status == 0 and "used Log(" in errors and "popularity buy again" in " ".join(errors.split())
    status, out, _ = command("evaluate", "run", "june.csv", "-k", "5", "-k", "20")
    assert status == 0 and json.loads(out) == fastrec.load("run").evaluate([5, 20], log="june.csv")
    assert "buy again lists" in (tmp_path / "run/report.html").read_text().lower()
    for k in "0", str(10**12):
        assert command("evaluate", "run", "-k", k)[::2] == (
            2,
            f"fastrec: k must be a whole number from 1 to 10,000; got {k}\n",
        )


def test_the_example(tmp_path, capsys):
    shop.main(tmp_path)
    lists = fastrec.read_table(tmp_path / "for-you.parquet")
    assert len(lists) == 20_000 and not lists.item_id.isin(["sku-0007", "sku-0042"]).any()
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("new_recall")]
    assert float(row[1]) > 2 * max(map(float, row[2:]))
