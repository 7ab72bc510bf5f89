"""Sources, columns, ids and order. Text layouts and times have their own files."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrec
from fastrec.data.scratch import BLOCK
from fastrec.reading.log import read_log


@pytest.fixture(params=["frame", "csv", "parquet"])
def save(request, tmp_path):
    """Turns columns into each kind of source."""

    def save(columns):
        frame, path = pd.DataFrame(columns), tmp_path / "log"
        if request.param == "frame":
            return frame
        if request.param == "csv":
            frame.to_csv(path, index=False)
        else:
            duckdb.from_df(frame).to_parquet(str(path))
        return path

    return save


def test_events_are_packed_by_user_and_ties_keep_their_order(save):
    log = read_log(save({"user": list("babab"), "item": list("zyxwv"), "time": [5, 9, 5, 2, 1]}))
    assert log.events.offsets.tolist() == [0, 2, 5]
    assert log.items.decode(log.events.values.numpy()).tolist() == list("wyvzx")
    assert log.times.tolist() == [2, 9, 1, 5, 5]
    assert repr(log) == "Log(5 events, 2 users, 5 items)"


def test_without_a_time_the_rows_give_the_order_and_repeats_are_real(save):
    log = read_log(save({"user": list("babb"), "item": list("zyxx"), "rating": [3, 1, 2, 2]}))
    assert log.times is None
    assert log.to_frame().to_dict("list") == {"user_id": list("abbb"), "item_id": list("yzxx")}


@pytest.mark.parametrize(
    "other", ["007", "NA", "null", "7.0", "+7", "0x7", "1e3", "7_0", "-0", str(2**64), "'; DROP", 'a,"b', "é"]
)
def test_ids_are_opaque_also_far_into_a_file(save, other):
    items = ["7"] * 300 + [other, str(2**53 + 1)]
    assert read_log(save({"user": "u", "item": items})).to_frame().item_id.tolist() == items


@pytest.mark.parametrize("ids", [[-3, 2**53 + 1], [1, 2**64 - 1]])
def test_integers_stay_integers_except_in_text_files(save, tmp_path, ids):
    source = save({"user": ids, "item": ids})
    is_text = isinstance(source, Path) and source.read_bytes().startswith(b"user")
    assert read_log(source).to_frame().user_id.tolist() == (list(map(str, ids)) if is_text else ids)


def test_every_source_gives_the_same_rows(save):
    log = read_log(save({"user": [10, 9, 100], "item": [20, 3, 100]}))
    assert log.events.values.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["int8", "Int64", "float64", "category", "object"])
def test_integer_ids_of_any_pandas_type(dtype):
    frame = pd.DataFrame({"user": [2, 1], "item": [7, 8], "time": [3, 4]}, index=[5, 5]).astype(dtype)
    assert read_log(frame).to_frame().to_dict("list") == {
        "user_id": [1, 2],
        "item_id": [8, 7],
        "time": [4, 3],
    }


@pytest.mark.parametrize("column", ["user", "item", "time"])
@pytest.mark.parametrize("values", [["1", None, "2"], pd.array([1, None, 2]), [1.0, np.nan, 2.0]])
def test_a_gap_is_named_with_its_place(save, column, values):
    with pytest.raises(ValueError, match=rf"(line 3|row 1 \(from 0\)): the {column} (id )?is missing"):
        read_log(save({"user": 1, "item": 1, "time": 1} | {column: values}))


def test_no_events(save):
    with pytest.raises(ValueError, match="no events"):
        read_log(save({"user": [], "item": [], "time": []}))


@pytest.mark.parametrize(
    "names",
    [
        ("userId", "movieId", "timestamp"),
        ("user_id:token", "item_id:token", "timestamp:float"),
        ("Customer ID", "StockCode", "InvoiceDate"),
        ("VISITORID", "product_id", "created_at"),
        ("reviewerID", "asin", "unixReviewTime"),
    ],
)
def test_usual_names(save, names):
    user, item, time = names
    frame = read_log(save({time: [2, 1], "session_id": [8, 9], item: ["x", "y"], user: "u"})).to_frame()
    assert frame.to_dict("list") == {"user_id": ["u", "u"], "item_id": ["y", "x"], "time": [1, 2]}


def test_columns_can_be_chosen_by_any_name_or_by_position(save):
    source = save({'who"; --': ["u", "u"], "What's": ["x", "y"], "user": [2, 1], "date": [1, 2]})
    assert read_log(source, 'who"; --', "what's", "user").to_frame().item_id.tolist() == ["y", "x"]
    assert read_log(source, 0, "1", 2).to_frame().item_id.tolist() == ["y", "x"]
    assert read_log(source, 0, 1, time=False).times is None


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("user_id customer_id item", {}, "user could be in 'user_id', 'customer_id': choose one with user="),
        ("user thing", {}, "no item column among 'user', 'thing': name it with item="),
        ("user item date time", {}, "time could be in 'date', 'time': choose one with time="),
        ("user item ship_date", {}, "time could be in 'ship_date'.*time=False"),
        ("user item", {"time": "when"}, "no column matches time='when': the columns are 'user', 'item'"),
        ("user item", {"item": 2}, "no column matches item=2"),
        ("user item", {"user": "item", "item": "item"}, "different columns"),
        ("user item", {"time_format": "%Y"}, "needs a time column"),
    ],
)
def test_doubt_about_a_column_lists_what_was_found(save, names, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(save({name: [1, 2] for name in names.split()}), **options)


def test_a_glob_of_parquet_files_keeps_ids_of_mixed_types(tmp_path):
    for name, item in [("a", 7), ("b", "007")]:
        read_log(pd.DataFrame({"user": [1], "item": [item]})).to_parquet(tmp_path / name)
    assert read_log(tmp_path / "*").to_frame().item_id.tolist() == ["7", "007"]


def test_a_list_is_not_an_id(tmp_path):
    frame = pd.DataFrame({"user": [1], "item": [[1, 2]]})
    duckdb.from_df(frame).to_parquet(str(tmp_path / "log"))
    for source in (frame, tmp_path / "log"):
        with pytest.raises(ValueError, match="one id"):
            read_log(source)


def test_sources_that_are_no_log(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_log(tmp_path / "*.csv")
    with pytest.raises(ValueError, match="is a folder"):
        read_log(tmp_path)
    with pytest.raises(ValueError, match="not a list"):
        read_log([(1, 2)])
    (tmp_path / "cut").write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match=r"\Acannot read .*cut: .*\Z"):
        read_log(tmp_path / "cut")


INT64 = st.integers(-(2**63), 2**63 - 1)
IDS = st.sampled_from([st.integers(0, 5), INT64, st.integers(0, 2**64 - 1), st.text("07 a\n,é", min_size=1)])
TIMES = st.sampled_from([st.integers(-2, 2), INT64, st.floats(-1e30, 1e30), st.datetimes()])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.tuples(IDS, IDS, TIMES).flatmap(lambda row: st.lists(st.tuples(*row), min_size=1, max_size=40)))
def test_a_log_is_a_stable_sort_and_survives_parquet(tmp_path_factory, rows):
    log = read_log(pd.DataFrame(rows, columns=["user", "item", "time"]))
    expected = sorted(rows, key=lambda row: (log.users.encode([row[0]])[0], row[2]))
    assert list(log.to_frame().itertuples(index=False, name=None)) == expected

    path = tmp_path_factory.mktemp("it's") / "histories[1].parquet"
    log.to_parquet(path)
    again = read_log(path)
    assert (again.users, again.items) == (log.users, log.items)
    assert again.times.equal(log.times)
    pd.testing.assert_frame_equal(again.to_frame(), log.to_frame())


@pytest.mark.parametrize("prefix", ["", "id"])
def test_a_file_read_by_several_threads_keeps_its_order(tmp_path, prefix):
    path, rows = tmp_path / "log.csv", 100_000
    columns = (
        f"'{prefix}' || hash(i) % 9 AS user, i AS item, hash(i, 1) % 5 AS time, repeat('x', 120) AS note"
    )
    duckdb.sql(f"SELECT {columns} FROM range({rows}) t(i)").to_csv(str(path))
    expected = pd.read_csv(path, usecols=[0, 1, 2]).sort_values(["user", "time"], kind="stable")
    assert np.array_equal(read_log(path).events.values, expected.item)


@pytest.mark.parametrize("by_user", [False, True])
def test_a_frame_that_is_sorted_in_runs_stays_as_it_was(by_user):
    cells = np.random.default_rng(0).integers(1000, size=(BLOCK + 5, 3))
    frame = pd.DataFrame(cells, columns=["user_id", "item_id", "time"])
    frame = frame.assign(user_id=np.sort(frame.user_id)) if by_user else frame
    before = frame.copy()
    expected = frame.to_numpy()[np.lexsort((frame.time, frame.user_id))]
    assert np.array_equal(read_log(frame).to_frame(), expected) and frame.equals(before)


def test_mistakes_in_python_are_value_errors(tmp_path):
    frame = pd.DataFrame({"user": [1, 1], "item": [2, 3]})
    lists = pd.DataFrame({"item": [[2], [3]], "title": "tea"})
    for mistake, message in [
        (lambda: read_log(frame, user=False), "only time= may be False"),
        (lambda: read_log(frame).to_parquet(tmp_path), "is a folder"),
        (lambda: fastrec.load(None), "expected the path"),
        (lambda: fastrec.fit(frame, items=lists), "one id in the column 'item'"),
        (lambda: fastrec.fit(frame, titles=lists), "one id in the column 'item'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_a_parquet_file_survives_a_failed_write(tmp_path, monkeypatch):
    def disk_full(frames, path):
        path.write_bytes(b"PAR1")
        raise OSError("No space left on device")

    log = read_log(pd.DataFrame({"user": [1, 1], "item": [2, 3]}))
    log.to_parquet(path := tmp_path / "log.parquet")
    monkeypatch.setattr("fastrec.data.log.write_parquet", disk_full)
    with pytest.raises(OSError, match="left it as it was"):
        log.to_parquet(path)
    assert read_log(path).num_events == 2 and list(tmp_path.iterdir()) == [path]


def test_a_log_can_be_imported_without_duckdb():
    code = "import sys; sys.modules['duckdb'] = None; import fastrec.data.log"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.skipif("FASTREC_DATA" not in os.environ, reason="FASTREC_DATA is not set")
@pytest.mark.parametrize(
    ("name", "events", "users", "items", "timed"),
    [
        ("sequences/ml-1m.txt.gz", 999_611, 6_040, 3_416, False),
        ("sequences/games.txt.gz", 287_107, 31_013, 23_715, False),
        ("sequences/beauty-5core.txt.gz", 198_502, 22_363, 12_101, False),
        ("ml-1m/ratings.parquet", 1_000_209, 6_040, 3_706, False),
        ("ml-100k/ml-100k.inter", 100_000, 943, 1_682, True),
        ("kuairand/log.parquet", 228_329, 25_156, 6_361, True),
    ],
)
def test_public_logs(name, events, users, items, timed):
    log = read_log(Path(os.environ["FASTREC_DATA"], name))
    assert (log.num_events, log.num_users, log.num_items) == (events, users, items)
    assert (log.times is not None) == timed
