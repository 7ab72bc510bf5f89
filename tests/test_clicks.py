"""DUMN as users meet it: fit, metrics, predict, recommend, the run folder and the commands."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import fastrec
from examples import kuairand
from fastrec.data.synthetic import feed_log
from fastrec.metrics.clicks import additive, click_metrics
from tests.logs import CLICKS, DEVICES, FEEDBACK, QUICK, spans_of

FRAME = feed_log(150)
ITEMS = pd.DataFrame({"Item ID": [*FRAME.item_id.unique(), "fresh"]})
ITEMS["topic"] = [name.split("-")[0] for name in [*FRAME.item_id.unique(), FRAME.item_id[0]]]
CUT = int(FRAME.time.quantile(0.8))


def log_of(frame=FRAME, **feedback):
    return fastrec.read_log(frame, **FEEDBACK | feedback)


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit(log_of(), "dumn", f"time >= {CUT}", items=ITEMS, **CLICKS | {"epochs": 4})


def auc(scores, clicks):
    gaps = np.asarray(scores)[clicks][:, None] - np.asarray(scores)[~clicks]
    return (gaps > 0).mean() + (gaps == 0).mean() / 2


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.integers(0, 3)), max_size=40))
def test_metrics_are_their_definitions(rows):
    scores, clicks, users = map(np.array, zip(*rows, (1, True, 5), (2, False, 5), strict=True))
    p = scores / 7
    both = [users == user for user in set(users) if len(set(clicks[users == user])) == 2]
    assert click_metrics(*map(torch.tensor, (p, clicks, users))) == pytest.approx(
        {
            "auc": auc(p, clicks),
            "user_auc": np.average(
                [auc(p[own], clicks[own]) for own in both], weights=[own.sum() for own in both]
            ),
            "log_loss": -np.log(np.where(clicks, p, 1 - p)).mean(),
            "calibration": p.mean() / clicks.mean(),
        }
    )


def test_the_baseline_by_hand():
    clicks, known = torch.tensor([True, False, True, True]), torch.tensor([True, True, False, False])
    guess = additive(
        clicks, known, [spans_of([[0], [1], [0], [2]])], torch.tensor([0, 0, 0, 3]), torch.arange(4)
    )
    effect = 0.5 / 11
    assert guess.tolist() == pytest.approx(
        [0.5 + effect, 0.5 - effect + (0.5 - effect) / 6, 0.5 + effect, 0.5]
    )


def test_it_beats_the_baseline_and_evaluates_the_same_twice(rec):
    assert rec.metrics["auc"] > rec.metrics["baseline_auc"] + 0.02 > 0.55
    assert 0.85 < rec.metrics["calibration"] < 1.15
    assert rec.evaluate() == rec.evaluate() == rec.metrics
    assert {f"baseline_{name}" for name in ("auc", "user_auc", "log_loss", "calibration")} < set(rec.metrics)


def test_replaying_the_test_rows_gives_the_same_auc(rec):
    rows = FRAME[FRAME.time >= CUT].sample(frac=1, random_state=0)
    p = rec.predict(rows)
    assert auc(p, rows.clicked.to_numpy()) == pytest.approx(rec.metrics["auc"], abs=1e-5)
    np.testing.assert_allclose(rec.predict(rows, events=rows), p, atol=1e-6)  # known events count once
    np.testing.assert_array_equal(rec.predict(rows.set_index(["user_id", "time"])), p)
    np.testing.assert_allclose(rec.predict(rows[:1]), p[:1], atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_and_its_model_file_give_the_same_answers(rec, tmp_path, device):
    rec.save(tmp_path)
    loaded, alone = (fastrec.load(path, device) for path in (tmp_path, tmp_path / "model.safetensors"))
    assert loaded.evaluate() == pytest.approx(rec.metrics, abs=1e-4)
    assert_frame_equal(loaded.features, rec.features)
    assert_frame_equal(loaded.log.to_frame().astype(str), rec.log.to_frame().astype(str))
    for p in loaded.predict(FRAME), alone.predict(FRAME, events=FRAME), alone.predict(FRAME, events=log_of()):
        np.testing.assert_allclose(p, rec.predict(FRAME), atol=1e-5)
    with pytest.raises(ValueError, match="without histories"):
        alone.predict(FRAME)


def test_new_users_items_and_feedback(rec):
    liked = FRAME.item_id[FRAME.item_id.str.startswith(ITEMS.topic[0])].unique()[:8]
    rows = pd.DataFrame(
        {"user_id": "new", "item_id": ["fresh", "nowhere", "elsewhere"], "tab": ["home", *["other"] * 2]}
    )
    events = pd.DataFrame(
        {"user_id": "new", "item_id": liked, "time": range(8), "clicked": 1, "event": "like"}
    )
    cold, keen = rec.predict(rows), rec.predict(rows, events)
    bored = rec.predict(rows, events.assign(clicked=0, event="hide"))
    assert cold[1] == pytest.approx(cold[2])
    assert bored[0] < cold[0] < keen[0]
    assert abs(rec.predict(rows.assign(item_id="nowhere"), events)[0] - keen[0]) > 1e-3  # by its features
    np.testing.assert_allclose(rec.predict(rows.assign(time=0), events), cold, atol=1e-6)
    assert rec.predict(rows[:0]).shape == (0,)
    np.testing.assert_array_equal(rec.predict(rows, events[:0]), cold)


def test_recommend_ranks_by_predict(rec):
    best = rec.recommend([3, "nobody"], k=500, exclude_seen=True, context={"tab": "search"})
    own = best[best.source == "model"]
    assert set(own.item_id) == set(FRAME.item_id) - set(FRAME.item_id[FRAME.user_id == 3])
    assert own.score.is_monotonic_decreasing
    np.testing.assert_allclose(own.score, rec.predict(own.assign(tab="search")), atol=1e-6)
    assert set(best.source[best.user_id == "nobody"]) == {"popular"}
    some = own.item_id.tolist()[3:8]
    assert rec.recommend(3, candidates=some, context={"tab": "search"}).item_id.tolist() == some
    raw = rec.recommend(histories={"guest": some}, k=3, exclude_seen=True)
    events = pd.DataFrame({"user_id": "guest", "item_id": some, "time": range(5), "clicked": 1, "event": ""})
    np.testing.assert_allclose(raw.score, rec.predict(raw.assign(tab="home"), events), atol=1e-6)


def test_unknown_items_are_events_of_their_own(rec):
    events = pd.DataFrame({"user_id": "new", "item_id": [*"abcde"], "time": 0, "clicked": 1, "event": ""})
    row = FRAME[:1].assign(user_id="new", time=9)
    assert (
        rec.predict(row, events)
        == rec.predict(row, events.assign(time=range(5)))
        != rec.predict(row, events[:1])
    )


def test_a_candidate_may_be_known_only_from_the_table(rec):
    best = rec.recommend([3, "nobody"], candidates=["fresh", "nowhere"])
    assert best.item_id.tolist() == ["fresh"] * 2
    assert best.score[0] == pytest.approx(rec.predict(best[:1].assign(tab="home"))[0])


def test_a_run_opens_when_the_clicks_leave_only_numeric_ids(tmp_path):
    frame = pd.concat([FRAME, FRAME[:1].assign(user_id="guest", clicked=False)]).astype({"user_id": str})
    frame["hour"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.time, "h")).dt.strftime(
        "%Y-%m-%dT%H:%M:%SZ"
    )
    rec = fastrec.fit(log_of(frame), split="hour >= 2024-10-01", out=tmp_path, **QUICK)
    assert fastrec.load(tmp_path).evaluate() == rec.metrics


def test_the_kuairand_example_turns_lists_into_events():
    lists = pd.DataFrame(
        {"user_id": [1, 2], "watch_seq": [[5, 6], []], "long_watch_seq": [[6], []], "like_seq": [[5], []]}
    )
    assert kuairand.earlier_events(lists, 100).to_numpy().tolist() == [[1, 5, 98, 0, 1], [1, 6, 99, 1, 0]]


def test_files_and_frames_give_one_model(tmp_path):
    for name, frame in ("log", FRAME.assign(tab=FRAME.tab.str.upper())), ("items", ITEMS):
        (tmp_path / name).write_text("An export\n\n" + frame.to_csv(index=False, sep=";"))
    ours = fastrec.fit(log_of(tmp_path / "log"), "dumn", items=tmp_path / "items", **CLICKS)
    theirs = fastrec.fit(log_of(), "dumn", items=ITEMS, **CLICKS)
    assert ours.metrics == theirs.metrics
    np.testing.assert_array_equal(ours.predict(tmp_path / "log"), theirs.predict(FRAME))


@pytest.mark.parametrize("split", ["last", 0.2, None])
def test_clicks_alone_train_without_times(split):
    log = fastrec.read_log(FRAME.drop(columns="time"), click="clicked")
    rec = fastrec.fit(log, "dumn", split, **CLICKS | {"context": None, "row_updates": True})
    assert ("auc" in rec.metrics, "user_auc" in rec.metrics) == (split is not None, split == 0.2)
    assert np.isfinite(rec.predict(FRAME)).all()


def test_nothing_held_out_reaches_the_weights():
    late = FRAME.time >= CUT
    other = FRAME.assign(clicked=FRAME.clicked ^ late, tab=FRAME.tab.where(~late, "new"))
    ours, theirs = (fastrec.fit(log_of(f), "dumn", f"time >= {CUT}", **CLICKS).model for f in (FRAME, other))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_ranker_trains_on_the_clicks(tmp_path):
    rec = fastrec.fit(log_of(), out=tmp_path, **QUICK)
    assert (
        rec.metrics == fastrec.fit(FRAME[FRAME.clicked], **QUICK).metrics == fastrec.load(tmp_path).evaluate()
    )
    with pytest.raises(ValueError, match="predict is for"):
        rec.predict(FRAME)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastrec.fit(FRAME, "dumn"), "read the log with click="),
        (lambda: fastrec.fit(log_of(click="event != x", like=None, dislike=None), "dumn"), "one class.*all"),
        (lambda: fastrec.fit(log_of(), "dumn", context=["tap"]), "no column 'tap' among .*'tab'"),
        (lambda: fastrec.fit(log_of(), "dumn", context=["event"]), "it is an outcome"),
        (lambda: fastrec.fit(log_of(), "dumn", loss="bce"), "a setting of dumn"),
        (lambda: fastrec.fit(log_of(), context=["tab"]), "a setting of sasrec"),
        (lambda: fastrec.fit(log_of(), "dumn", since=10**9), "since=.* matches no row"),
        (lambda: fastrec.fit(log_of(), "dumn", since="2024-01-01"), "dates cannot be compared"),
        (lambda: fastrec.fit(log_of(), "dumn", types={"tab": "list"}), "'tab', which is no column"),
        (lambda: fastrec.fit(log_of(), "dumn", context="tab", types={"tab": "number"}), "holds 'home'"),
        (lambda: fastrec.fit(log_of(), "dumn", users=ITEMS), "needs one column of ids"),
        (lambda: fastrec.fit(log_of(), "dumn", items=ITEMS[-1:]), "no id in the table of items"),
    ],
)
def test_mistakes_in_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("rows", "events", "message"),
    [
        (FRAME.drop(columns="tab"), None, "context.*no column 'tab'"),
        (FRAME.drop(columns="user_id"), None, "no column 'user_id'"),
        (FRAME.rename(columns={"time": "timestamp"}), None, "no column 'time'"),
        (FRAME.rename(columns={"time": "shown_at"}), None, "no column 'time'"),
        (FRAME[:1].assign(user_id=[[1]]), None, "one id in the column 'user_id'"),
        (FRAME, fastrec.read_log(FRAME), "read them with click="),
        (FRAME.assign(item_id=None), None, "row 0 .*item id is missing"),
        (FRAME.assign(time="2024-01-01"), None, "dates cannot be compared"),
        (FRAME, FRAME.drop(columns="time"), "events need the column 'time'"),
        (FRAME, FRAME.drop(columns="event"), "events: like=.*no column 'event'"),
    ],
)
def test_mistakes_in_predict(rec, rows, events, message):
    with pytest.raises(ValueError, match=message):
        rec.predict(rows, events)


def test_the_commands(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(note="=1+1").to_csv("log.csv", index=False)
    ITEMS.to_csv("items.csv", index=False)
    options = "--model dumn --click clicked --items items.csv --context tab --type topic=list --split 0.2"
    status, _, err = command("train", "log.csv", "--out", "run", "--epochs", "1", *options.split())
    assert not status
    assert ["items", "topic", "list"] in [line.split()[:3] for line in err.splitlines()]
    frame = pd.read_csv(io.StringIO(command("predict", "run", "log.csv", "--events", "log.csv")[1]))
    np.testing.assert_allclose(frame.probability, fastrec.load("run").predict(FRAME), atol=1e-6)
    assert set(frame.note) == {"'=1+1"}
    assert (
        command("recommend", "run", "--user", "3", "-k", "2", "--context", "tab=home")[1].count("model") == 2
    )
