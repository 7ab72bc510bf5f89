"""Impression logs: conditions, repeats, the splits by share and by condition, and columns as features."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import fastrec
from fastrec.data.features import Features
from fastrec.data.spans import Spans
from fastrec.data.split import split_log
from fastrec.reading.table import keyed
from tests.logs import log_of, rows_of


def frame_of(**columns):
    count = len(next(iter(columns.values())))
    return pd.DataFrame({"user": 1, "item": range(count), "time": range(count)} | columns)


@pytest.mark.parametrize(
    ("values", "condition"),
    [
        ([1, 0, 2, 0], "x"),
        ([True, False, True, None], "X"),
        (["Yes", " no", "TRUE", ""], "x"),
        ([1, -1, 1, np.nan], "x"),
        ([4, 3, 5, None], "x>=4"),
        (["4,5", "3,5", "4", "NA"], " x > 3.9 "),
        ([5.0, 1, 5, None], "x == 5"),
        ([2, 1, 3, None], "x != 1"),
        (["1,000.5", "500", "2,000", None], "x > 600"),
        (["1,000", "0,5", "2,25", None], "x > 0.6"),
        ([20240301, 20240229, 20240302, None], "x >= 2024-03-01"),
        (["Hide", "like", " hide", None], "x = 'hide'"),
        (["a", "b", "c", None], "x <> b"),
        (["7", "seven", "7.0", "x"], "x = 7"),
        (["2024-03-01", "2024-02-29", "2024-03-02 10:00", None], "x >= 2024-03-01"),
        (["01/03/2024", "29/02/2024", "13/03/2024", None], "x >= 2024-03-01"),
    ],
)
def test_conditions_from_every_source(values, condition, tmp_path):
    frame = frame_of(x=values)
    frame.to_csv(tmp_path / "log.csv", sep=";", index=False)
    fastrec.read_log(frame, click=condition).to_parquet(tmp_path / "log.parquet")
    for source in frame, tmp_path / "log.csv", tmp_path / "log.parquet":
        assert fastrec.read_log(source, click=condition).to_frame().click.tolist() == [
            True,
            False,
            True,
            False,
        ]


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ({"click": "clicked"}, "click='clicked': there is no column 'clicked' among 'n', 'word'"),
        ({"click": "n", "like": "n > 5"}, "like='n > 5' matches no row"),
        ({"click": "word = c"}, "matches no row"),
        ({"like": "n"}, "need click="),
        ({"click": "word"}, "holds 'a'.*as in 'word = a'"),
        ({"click": "ms > 400"}, "holds '1,000', which is no number"),
        ({"click": "n < 1,000"}, "'1,000' is no number"),
        ({"click": "word > 1"}, "holds 'a', which is no number"),
        ({"click": "n > high"}, "'high' is no number"),
        ({"click": "n >= 1 and n < 3"}, "one comparison"),
        ({"click": "n => 1"}, "one comparison"),
    ],
)
def test_bad_conditions(feedback, message):
    with pytest.raises(ValueError, match=message):
        fastrec.read_log(frame_of(n=[0, 1], word=["a", "b"], ms=["500", "1,000"]), **feedback)


def test_repeated_impressions_are_dropped_and_counted():
    frame = frame_of(
        time=[2, 1, 2, 2, 3, 2], item=[7, 7, 7, 7, 7, 8], c=1, tags=[[1], [1], [1], [2], [1], [1]]
    )
    log = fastrec.read_log(frame, click="c")
    assert (log.repeats, log.to_frame().tags.tolist()) == (1, [[1], [1], [2], [1], [1]])
    assert "1 repeated rows dropped" in repr(log)
    assert fastrec.read_log(frame).num_events == 6
    assert fastrec.read_log(frame, time=False, click="c").num_events == 6  # shown again, for all we know


def lengths(parts):
    return [part.lengths.tolist() for part in parts]


def test_split_by_share_and_since():
    log = log_of(
        {0: range(20), 1: range(3), 2: range(20)}, {0: range(20), 1: range(3), 2: [*range(15), *[15] * 5]}
    )
    assert lengths(split_log(log, 0.1)) == [[16, 3, 13], [2, 0, 2], [2, 0, 5]]
    assert lengths(split_log(log, 0.2, since="10")) == [[7, 0, 5], [1, 0, 0], [2, 0, 5]]


def test_split_by_condition():
    frame = frame_of(user=[0, 1] * 10 + [2], c=1, date=[f"2024-01-{day + 1:02}" for day in range(21)])
    log = fastrec.read_log(frame, time="time", click="c")
    for how in "date >= 2024-01-17", "time > 15":
        assert lengths(split_log(log, how)) == [[7, 7, 0], [1, 1, 0], [2, 2, 1]]
    for how, message in [
        ("time < 5", "latest events"),
        ("time >= 0", "no event to train on"),
        ("time > 99", "matches no row"),
        ("day > 3", "no column 'day'"),
    ]:
        with pytest.raises(ValueError, match=message):
            split_log(log, how)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=60),
    st.sampled_from(["last", 0.3, "time > 6"]),
)
def test_parts_follow_each_other_in_time(events, how):
    events = pd.DataFrame([*events, *((9, time) for time in range(10))], columns=["user", "time"])
    log = fastrec.read_log(events.assign(item=0))
    try:
        parts = split_log(log, how)
    except ValueError:
        return
    for user, own in enumerate(
        zip(*(rows_of(part._replace(values=log.times)) for part in parts), strict=True)
    ):
        assert sum(map(len, own)) == log.events.lengths[user]
        assert sum(len(set(part)) for part in own) == len(set().union(*own))


TABLE = pd.DataFrame(
    {
        "gender": ["F", "m", None, "f "] * 25,
        "job": [1, 2, 3, 4] * 25,
        "author_id": np.arange(100) % 70,
        "price": [*np.arange(99) / 4, None],
        "born": pd.date_range("1990-01-01", periods=100),
        "genres": [["a", "b"], ["b"], [], ["c", "a"]] * 25,
        "title": [f"Film {i}, The" for i in range(100)],
    }
)


def test_columns_are_typed_alike_from_frames_and_files(tmp_path):
    TABLE.assign(genres=TABLE.genres.map("|".join)).to_csv(
        tmp_path / "t.csv", sep=";", decimal=",", index=False
    )
    ours, text = Features.learn(TABLE, "items", {}), fastrec.read_table(tmp_path / "t.csv")
    assert [f.type for f in ours] == ["category"] * 3 + ["number"] * 2 + ["list", "ignore"]
    assert Features.learn(text, "items", {}) == ours
    assert rows_of(Spans.of(ours.encode(text, ""))) == rows_of(Spans.of(ours.encode(TABLE, "")))
    typed = Features.learn(TABLE, "items", {"job": "number", "items.price": "ignore", "users.born": "list"})
    assert [f.type for f in typed][1:5] == ["number", "category", "ignore", "number"]


def test_ranges_are_no_lists():
    assert (
        Features.learn(pd.DataFrame({"fans": ["[1,10)", "(10,50]", "50+"] * 2}), "users", {})[0].type
        == "category"
    )


def test_missing_new_and_listed_values():
    features = Features.learn(TABLE[["gender", "price", "genres"]], "items", {})
    new = pd.DataFrame(
        {"gender": [None, "x", "M"], "price": ["n/a", "-1", "1e9"], "genres": [None, "z", "B|c"]}
    )
    assert [rows_of(column) for column in features.columns(new, "")] == [
        [[0], [1], [3]],
        [[0], [1], [16]],
        [[0], [1], [3, 4]],
    ]
    assert rows_of(Spans.of(features.encode(new, "")))[0] == features.missing.tolist() == [0, 4, 21]


def test_a_table_is_keyed_by_its_ids():
    table = pd.DataFrame({"x": ["b", "a", "b"], "movieId": [9, 2, 9]})
    for each in table, table.set_index("movieId"), table.iloc[:, ::-1].set_axis(["0", "1"], axis=1):
        ids, rest = keyed(each, "item", "film")
        assert (ids.ids.tolist(), rest.iloc[:, 0].tolist()) == ([2, 9], ["a", "b"])
    with pytest.raises(ValueError, match="different rows for the id 9"):
        keyed(table.assign(x=[1, 2, 3]), "item", "film")


def test_a_table_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "a").write_text('item_id,"a ""b"\n007,x\n8,\n')
    (tmp_path / "b").write_bytes('Films\r\n\r\nitem_id\t"a ""b"\r\n007 \t x\r\n\r\n8\t\r\n'.encode("utf-16"))
    table = fastrec.read_table(tmp_path / "a")
    assert table.to_dict("list") == {"item_id": ["007", "8"], 'a "b': ["x", ""]}
    assert_frame_equal(fastrec.read_table(tmp_path / "b", encoding="utf-16"), table)


@pytest.mark.parametrize("text", ["item_id,tags\na,x;y\nb,x;z\n", "kunde,7d\n1,2\n3,4\n"])
def test_a_tables_header_is_found(text, tmp_path):
    (tmp_path / "t").write_text(text)
    assert fastrec.read_table(tmp_path / "t").to_csv(index=False, lineterminator="\n") == text


def test_the_time_may_be_the_index():
    frame = frame_of(time=[2, 1]).set_index("time")
    assert fastrec.read_log(frame).to_frame().item_id.tolist() == [1, 0]
    assert fastrec.read_log(frame, time=False).to_frame().item_id.tolist() == [0, 1]
