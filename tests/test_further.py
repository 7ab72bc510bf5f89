"""Training further from a run."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import fastrec
from examples.gru import GRU
from fastrec.data.merge import merged
from fastrec.data.synthetic import binge_log, feed_log
from tests.logs import CLICKS, FEEDBACK, QUICK, log_of, untrained
from tests.test_features import table, topic_log

STILL = {"lr": 0, "epochs": 1, "progress": False}


def views():
    """Old rows and new ones. New users and items sort between the old."""
    log = binge_log(60, seasons=1, episodes=8)
    last = log.groupby("user_id").cumcount(ascending=False)
    new = (log.user_id % 7 == 3) | ((last < 3) & (log.user_id % 2 == 0))
    log.loc[new & (log.time % 5 == 0), "item_id"] += "-new"
    return log[~new], log[new]


OLD, NEW = views()


@pytest.fixture(scope="module")
def old():
    return fastrec.fit(OLD, **QUICK, separate_output=True, user_embedding=True)


def events(log):
    return sorted(map(tuple, log.to_frame().to_numpy().tolist()))


def rows_by_id(rec, weights, role):
    ids = getattr(rec.log, role).ids
    return dict(zip(ids, rec.model.state_dict()[weights][-len(ids) :].tolist(), strict=True))


def assert_kept(old, new, **weights):
    for name, role in weights.items():
        before, after = (rows_by_id(rec, name.replace("_", "."), role) for rec in (old, new))
        assert before.items() < after.items()
        assert list(before) != list(after)[: len(before)]  # so the rows have moved


def test_every_old_id_keeps_its_vector(old):
    assert set(OLD.user_id) - set(NEW.user_id) and set(OLD.item_id) - set(NEW.item_id)
    new = fastrec.fit(NEW, start=old, **STILL)
    assert_kept(old, new, items="items", outputs="items", users="users")
    asked = {"users": [1, 5], "candidates": OLD.item_id.unique()}
    assert_frame_equal(new.recommend(**asked), old.recommend(**asked))


def test_the_whole_export_and_the_new_rows_give_one_model(old):
    weights, whole = old.model.items.clone(), pd.concat([OLD, NEW])
    runs = [fastrec.fit(log, start=old, progress=False) for log in (whole, NEW, pd.concat([OLD[-99:], NEW]))]
    for rec in runs:
        assert events(rec.log) == events(fastrec.read_log(whole))
        assert rec.model.items.equal(runs[0].model.items) and rec.metrics == runs[0].metrics
    assert old.model.items.equal(weights) and len(runs[0].history) <= old.settings.epochs
    assert (runs[0].settings.dim, runs[0].settings.lr) == (QUICK["dim"], QUICK["lr"])


@settings(max_examples=12)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=2, max_size=20), st.data())
def test_no_event_is_lost_or_doubled(rows, data):
    """Equal rows are real, and the newer ones may be late or join an old basket."""
    cut = data.draw(st.integers(1, len(rows) - 1))
    fresh = [row for row in rows[cut:] if row not in rows[:cut]] or [(9, 9, 9)]
    older, whole, only, both = (
        fastrec.read_log(pd.DataFrame(each, columns=["user", "item", "time"]))
        for each in (rows[:cut], rows, fresh, rows[:cut] + fresh)
    )
    assert events(merged(older, whole)) == events(whole)
    assert events(merged(older, only)) == events(both)


def test_without_times_the_rows_order_says_what_is_new():
    older, whole = log_of({"a": [1, 2], "b": [3, 3], "c": [4]}), {"a": [1, 2, 1], "b": [3, 3, 3], "d": [5]}
    expected = log_of(whole | {"c": [4]}).to_frame()
    for newer in whole, {"a": [1], "b": [3], "d": [5]}:
        assert_frame_equal(merged(older, log_of(newer)).to_frame(), expected)


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("first", [{"split": None}, {"split": "last"}, {"refit": True}])
def test_what_was_trained_on_is_never_held_out(first, timed, tmp_path):
    def pairs(rec, part):
        return set(map(tuple, rec.log.to_frame().iloc[part.locate()[1].numpy(), :2].to_numpy().tolist()))

    columns = OLD.columns[: 2 + timed]
    old = fastrec.fit(OLD[columns], **QUICK | {"epochs": 1}, **first)
    parts = old._engine.parts
    learned = pairs(old, parts.train._replace(ends=parts.test.ends) if "refit" in first else parts.train)
    new = fastrec.fit(NEW[columns], start=old, split=0.4, refit=False, out=tmp_path, **STILL)
    for rec in new, fastrec.load(tmp_path):
        held = pairs(rec, rec._engine.parts.valid) | pairs(rec, rec._engine.parts.test)
        assert held and not held & learned and rec.evaluate() == new.metrics
    again = untrained(NEW[columns], None, start=new, split=0.9)
    assert (again.parts.valid.starts >= new._engine.parts.train.ends).all()


def test_features_go_on_and_grow():
    log = topic_log()
    old = fastrec.fit(log[log.user_id < 90], items=table(), **QUICK)
    more = table()[:4].assign(item_id=[-1, -2, -3, 11], shelf="a new one", tags=["a0|z", "z", "b1", "a0"])
    asked = {"histories": {0: [20, 31]}, "candidates": np.r_[0:11, 12:60], "k": 60}
    for items in None, more:
        new = fastrec.fit(log, start=old, items=items, **STILL)
        assert_frame_equal(new.recommend(**asked), old.recommend(**asked))
    assert (new.features.levels - old.features.levels).tolist() == [1, 1, 0, 0]
    assert len(new.recommend([0], candidates=[-1, -2, -3])) == 3
    assert not new.model.table[new.log.items.encode([11])].equal(old.model.table[[11]])


def test_dumn_goes_on_where_it_was(tmp_path):
    log = feed_log(40)
    new = (log.time > log.time.quantile(0.7)) | (log.user_id == 3) | (log.item_id == "comet-05")
    log.loc[new & (log.time % 3 == 0), "tab"] = "ads"
    items = pd.DataFrame({"item_id": (ids := log.item_id.unique()), "show": [name[:-3] for name in ids]})
    options = CLICKS | {"memory": False, "items": items}  # a memory moves even at a rate of 0
    old = fastrec.fit(fastrec.read_log(log[~new], **FEEDBACK), "dumn", **options)
    log[new].to_csv(tmp_path / "new.csv", index=False)
    rec = fastrec.fit(tmp_path / "new.csv", start=old, items=items[:9].assign(show="a"), **STILL)
    assert rec.log.num_events == len(log) and (rec.log.to_frame().tab == "ads").any()
    rows = log[(log.tab != "ads") & ~log.item_id.isin(ids[:9])].assign(time=-1)
    np.testing.assert_allclose(rec.predict(rows), old.predict(rows), atol=1e-6)
    tested = rec.log.to_frame().time[rec._engine.parts.valid.locate()[1].numpy()]
    before = old._engine.parts
    assert not tested.isin(old.log.to_frame().time[before.valid.locate()[1].numpy()]).any()  # by catch_up
    with pytest.raises(ValueError, match="context cannot change"):
        fastrec.fit(log, start=old, context=["event"])


def test_acf_keeps_its_vectors_and_asks_for_its_components():
    parts = {item: np.random.default_rng(0).normal(size=(2, 3)) for item in OLD.item_id.unique()}
    old = fastrec.fit(OLD, "acf", components=parts, dim=8, epochs=1, progress=False)
    new = fastrec.fit(NEW, start=old, components=parts, **STILL)
    assert_kept(old, new, items="items", auxiliary="items", users="users")
    assert (new.recommend([3]).source == "model").all()
    with pytest.raises(ValueError, match="needs the components, and they were given as arrays"):
        fastrec.fit(NEW, start=old)
    with pytest.raises(ValueError, match="width 2"):
        fastrec.fit(NEW, start=old, components={item: x[:, :2] for item, x in parts.items()})


def test_the_command_reads_as_before_and_leaves_the_old_run(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, log in ("old", OLD), ("new", NEW):
        times = pd.to_datetime(log.time, unit="D").dt.strftime("%d/%m/%Y")
        log = log.assign(time=times).set_axis(["wer", "größe", "wann"], axis=1)
        log.to_csv(f"{name}.csv", index=False, encoding="cp1252", sep=";")
    reading = "--user wer --item größe --time wann --time-format %d/%m/%Y --encoding cp1252"
    assert not command(*f"train old.csv --out old --dim 8 --epochs 1 {reading}".split())[0]
    files = {path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()}
    assert not command("train", "new.csv", "--start", "old", "--out", "new")[0]
    assert fastrec.load("new").log.num_events == len(OLD) + len(NEW)
    for rest, cause in [
        ("--start old --out old --overwrite", "apart from start"),
        ("--start old --out old/next", "apart from start"),
        ("--start old --out next --dim 16", "dim cannot change"),
        ("--start old/model.safetensors --out next", "histories.parquet"),
        ("--start nowhere --out next", "no run at nowhere"),
    ]:
        status, _, errors = command("train", "new.csv", *rest.split())
        assert status == 2 and cause in errors
    assert files == {path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "acf"}, "model cannot change"),
        ({"max_len": 5}, "max_len cannot change with start=: the run has max_len=12, not 5"),
        ({"preset": "paper"}, "preset= cannot be given"),
        ({"items": table()}, "items= cannot be added"),
        ({"slots": 3}, "a setting of sasrec"),
        ({"model": torch.nn.Identity()}, "a module of your own"),
        ({"start": 3}, "start must be"),
        ({"log": fastrec.read_log(NEW, time=False)}, "needs times"),
    ],
)
def test_what_cannot_be_is_named(old, options, message):
    with pytest.raises(ValueError, match=message):
        fastrec.fit(**{"log": NEW, "start": old} | options)


def test_a_run_of_ones_own_module_is_refused(tmp_path):
    fastrec.fit(OLD, GRU(OLD.item_id.nunique()), epochs=1, out=tmp_path, progress=False)
    with pytest.raises(ValueError, match="a module of your own"):
        fastrec.fit(NEW, start=tmp_path)


def test_a_stale_condition_gives_way_and_nothing_new_is_said():
    log = OLD.assign(time=OLD.groupby("user_id").cumcount())
    old = fastrec.fit(log, split="time >= 12", **QUICK)
    with pytest.warns(UserWarning, match="using split='last'"):
        assert untrained(log, None, start=old).settings.split == "last"
    with pytest.raises(ValueError, match="that the older run was not trained on"):
        fastrec.fit(OLD, start=fastrec.fit(OLD, split=None, **QUICK), split="last")


def test_one_new_basket_for_each_user_still_validates_and_tests():
    day = OLD.groupby("user_id").last().reset_index().assign(time=10**6, item_id="fresh")
    parts = untrained(day, None, start=fastrec.fit(OLD, split=None, **QUICK), split="last").parts
    assert (parts.valid.lengths + parts.test.lengths == 1).all()
    assert abs(parts.valid.lengths.sum() - parts.test.lengths.sum()) <= 1


def test_events_that_a_filter_drops_for_good_are_counted(recwarn):
    days = [
        pd.DataFrame({"user": 1, "item": ["tea", "tea", "jam"], "time": [n, n + 1, n + 2]}) for n in (0, 3)
    ]
    old = fastrec.fit(days[0], split=None, min_item_events=2, **QUICK)
    assert fastrec.fit(pd.concat(days), start=old, **QUICK).log.num_events == 6
    assert not recwarn.list
    with pytest.warns(UserWarning, match="drop 1 of the newer events"):
        assert fastrec.fit(days[1], start=old, **QUICK).log.num_events == 4


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%y %H:%M"])
def test_a_nights_dates_are_read_as_the_old_logs_were(spelling, tmp_path, command):
    def export(name, first, days, **names):
        dates = pd.date_range(first, periods=days)
        rows = [(user, (user + date.day) % 9, date.strftime(spelling)) for date in dates for user in range(8)]
        frame = pd.DataFrame(rows, columns=["user", "item", "date"])
        frame.rename(columns=names).to_csv(tmp_path / name, index=False)
        return str(tmp_path / name)

    fastrec.fit(export("old.csv", "2024-03-10", 9), **QUICK, out=tmp_path / "run")
    night, renamed = export("new.csv", "2024-04-03", 1), export("other.csv", "2024-04-03", 1, user="who")
    with pytest.raises(ValueError, match="ambiguous"):
        fastrec.read_log(night)
    rec = fastrec.fit(night, start=tmp_path / "run", split=None, **STILL)
    assert rec.log.clock.max() == np.datetime64("2024-04-03")
    assert rec.evaluate(log=export("later.csv", "2024-04-05", 1))["new_events"] == 8
    assert '"new_events": 8' in command("evaluate", str(tmp_path / "run"), renamed, "--user", "who")[1]
