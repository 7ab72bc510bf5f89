import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.ids import IdMap

NUMBERS = IdMap(np.array([0, 1, 7, 2**53, 2**53 + 1]))
TEXT = IdMap(["0", "007", "1", "7", "7.5", "NA", "None", "True", "nan"])


def test_an_integer_and_its_plain_spelling_find_each_other():
    assert NUMBERS.encode([7, "7", np.int8(7), 7.0]).tolist() == [2] * 4
    assert TEXT.encode([7, "7", np.int8(7), 7.0, "007"]).tolist() == [3, 3, 3, 3, 1]
    assert NUMBERS.encode(["007", "+7", " 7", "7.0", "-0", "\u0667"]).tolist() == [-1] * 6
    assert IdMap(["007"]).encode([7]).tolist() == [-1]


@pytest.mark.parametrize("ids", [NUMBERS, TEXT, IdMap([])])
@pytest.mark.parametrize(
    "stranger", [True, np.True_, 7.5, None, np.nan, np.inf, pd.NA, "", -1, 2**64 + 7, float(2**53), (7,)]
)
def test_other_values_find_nothing(ids, stranger):
    assert ids.encode([stranger]).tolist() == [-1]
    assert ids.encode([1, stranger, "7"])[1] == -1


@pytest.mark.parametrize(
    "wanted",
    [
        [2**53 + 1, 5],
        [2**53 + 1, np.nan],
        [2**53 + 1, 2**63],
        np.array([2**53 + 1, 2**64 - 1], np.uint64),
        np.array([str(2**53 + 1), "x"]),
        pd.Series([2**53 + 1, None], dtype="Int64"),
        pd.Series([2**53 + 1, 5], dtype="category", index=[9, 3]),
        pd.Series([str(2**53 + 1), None]),
    ],
)
def test_large_integers_are_never_rounded(wanted):
    rows = NUMBERS.encode(wanted)
    assert rows.dtype == np.int64
    assert rows.tolist() == [4, -1]


def test_a_negative_id_does_not_wrap_around():
    assert IdMap([1, 2**64 - 1]).encode(np.array([-1, 1])).tolist() == [-1, 0]


def test_a_string_is_one_id_and_no_ids_give_no_rows():
    assert TEXT.encode("007").tolist() == [1]
    assert TEXT.encode([]).tolist() == NUMBERS.encode([]).tolist() == []


def test_the_row_of_an_unknown_id_does_not_decode_to_the_last_id():
    with pytest.raises(IndexError):
        TEXT.decode(TEXT.encode(["stranger"]))


@pytest.mark.parametrize("ids", [[2, 1], [1, 1], ["a", "a"], [1, "a"], [0.5], [None]])
def test_only_distinct_ids_of_one_kind_make_a_map(ids):
    with pytest.raises(ValueError, match="distinct"):
        IdMap(ids)


@pytest.mark.parametrize(
    ("column", "ids", "rows"),
    [
        (["10", "9", "10"], ["9", "10"], [1, 0, 1]),
        (["10", "9", "b", "B"], ["10", "9", "B", "b"], [0, 1, 3, 2]),
        ([10.0, np.nan, 9.0, 0.5], [9, 10], [1, -1, 0, -1]),
        ([7, "7", "a", ""], ["7", "a"], [0, 0, 1, -1]),
        ([2**70, 1], ["1", str(2**70)], [1, 0]),
        ([2**64 - 1, -1], ["-1", str(2**64 - 1)], [1, 0]),
    ],
)
def test_build_gives_a_defined_order(column, ids, rows):
    built, found = IdMap.build(pd.Series(column, dtype=object))
    assert (built, found.tolist()) == (IdMap(ids), rows)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sets(st.integers(-(2**63), 2**63 - 1))
    | st.sets(st.integers(0, 2**64 - 1))
    | st.sets(st.text(min_size=1))
)
def test_ids_come_back_as_they_went_in(values):
    ids = IdMap.from_bytes(IdMap(sorted(values)).to_bytes())
    assert ids == IdMap(sorted(values))
    assert ids.decode(ids.encode(values)).tolist() == list(values)


def test_equality_tells_text_from_integers():
    assert IdMap([7]) != IdMap(["7"])
    assert IdMap([2**53 + 1, 2**63 - 1]) != IdMap([2**53, 2**63])


def test_any_damage_to_the_bytes_is_noticed():
    data = TEXT.to_bytes()
    foreign = [json.dumps(value).encode() for value in ({"a": 1}, [[1]], [1, 1])]
    damaged = [data[:end] for end in range(len(data))]
    damaged += [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    for each in damaged + [zlib.crc32(body).to_bytes(4, "little") + body for body in foreign]:
        with pytest.raises(ValueError):
            IdMap.from_bytes(each)


def test_threads_share_a_fresh_map():
    ids = IdMap([f"{i:05}" for i in range(20_000)])
    with ThreadPoolExecutor(8) as pool:
        assert [rows[0] for rows in pool.map(ids.encode, ids.ids[:200, None])] == list(range(200))
