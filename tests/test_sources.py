"""JSON Lines, Polars and Arrow give what a DataFrame gives, and `inspect` says how they were read."""

import gzip
import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import fastrec
from fastrec.data.synthetic import feed_log
from tests.logs import CLICKS, FEEDBACK

ROWS = [
    {"userId": 2**63 + 1, "sku": "007", "ts": "2024-01-15T09:30:00+01:00"},
    {"ts": "2024-01-15T09:00:00Z", "sku": "é", "userId": 7, "it's/\"~": None},
    {"userId": 7, "sku": 7, "ts": "2024-01-14"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EVENTS = [
    [7, "7", datetime(2024, 1, 14)],
    [7, "é", datetime(2024, 1, 15, 9)],
    [2**63 + 1, "007", datetime(2024, 1, 15, 8, 30)],
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="log"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.fixture(params=["json", "polars", "pyarrow"])
def convert(request):
    """From a frame to a source of each kind."""
    if request.param == "json":
        return lambda frame: saved(frame.to_json(orient="records", lines=True), str(frame.shape))
    library = pytest.importorskip(request.param)
    if request.param == "polars":
        return lambda frame: library.DataFrame(frame.to_dict("list"))
    return lambda frame: library.table(frame.to_dict("list")).to_reader(50)  # which can be read only once


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        (LINES, "log.txt", None),
        ("\ufeff\n" + LINES.replace("\n", " \r\n\r\n"), "log", None),
        (LINES.encode("utf-16"), "log", "utf-16"),
        (gzip.compress(LINES.encode()), "log.jsonl.gz", None),
    ],
)
def test_json_lines(content, name, encoding):
    log = fastrec.read_log(saved(content, name), encoding=encoding)
    assert log.to_frame().astype(object).to_numpy().tolist() == EVENTS


def test_nested_keys_and_keys_that_come_late():
    row = {"user": {"id": 1}, "item": {"id": "a"}}
    saved(f"{json.dumps(row)}\n" * 30_000, "1.jsonl")
    saved(json.dumps(row | {"clicked": True}), "2.jsonl")
    log = fastrec.read_log("*.jsonl", click="clicked")
    assert log.form.names == {"user": "user.id", "item": "item.id"}
    assert log.feedback[:, 0].nonzero().tolist() == [[30_000]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES + '\n{"userId": 1, "sk', "line 5: JSON Lines needs one whole object"),
        (LINES + "\nnull\n", "line 5: JSON Lines needs"),
        ("# export\n" + LINES, "line 1: JSON Lines needs"),
        (json.dumps(ROWS[0], indent=1), "line 1: JSON Lines needs"),
        (json.dumps(ROWS, indent=1), "is JSON, but not JSON Lines"),
        (LINES + '\n{"userId": 1, "ts": "2024-01-01"}', "line 5: the item id is missing"),
        ('{"user": [1], "item": 2}', "holds a list"),
        (json.dumps(dict.fromkeys(range(1001), 1)), "the limit is 1,000"),
        (b"PK\3\4\x14\0\xff", "spreadsheet"),
        ("user,item\n1,2\0\n", "line 2 holds a zero byte"),
    ],
    ids=range(10),
)
def test_faults_are_named(content, cause):
    with pytest.raises(ValueError, match=cause):
        fastrec.read_log(saved(content))


def test_a_cell_that_fails_a_condition_is_named():
    with pytest.raises(ValueError, match="holds '#n/a', which is no number"):
        fastrec.read_log(saved("user,item,stars\n1,2,5\n1,3,#N/A\n"), click="stars > 3")


def test_every_source_trains_and_predicts_alike(convert):
    frame = feed_log(12).assign(nothing=None)
    ids = frame.item_id.unique()
    items = pd.DataFrame({"item_id": ids, "tags": [["a", "b"][: i % 3] for i in range(len(ids))]})
    ours, theirs = (fastrec.read_log(source, **FEEDBACK) for source in (convert(frame), frame))
    assert_frame_equal(ours.to_frame().iloc[:, :6], theirs.to_frame().iloc[:, :6])
    rec, same = (fastrec.fit(ours, "dumn", items=table, **CLICKS) for table in (convert(items), items))
    assert rec.features.type.tolist() == ["category", "list"]
    np.testing.assert_array_equal(rec.predict(convert(frame[:9])), same.predict(frame[:9]))


def test_polars_types():
    pl = pytest.importorskip("polars")
    times = pl.Series([datetime(2024, 1, 2), datetime(2024, 1, 1)]).dt.replace_time_zone("Europe/Paris")
    table = pl.DataFrame({"user": [2**53 + 1] * 2, "item": pl.Series(["007", "7"], dtype=pl.Categorical)})
    assert fastrec.read_log(table.with_columns(time=times)).to_frame().to_numpy().tolist() == [
        [2**53 + 1, "7", datetime(2023, 12, 31, 23)],
        [2**53 + 1, "007", datetime(2024, 1, 1, 23)],
    ]
    assert fastrec.fit(table, split=None, epochs=1, progress=False).log.num_events == 2
    with pytest.raises(ValueError, match=r"LazyFrame; collect\(\) it"):
        fastrec.read_log(table.lazy())
    with pytest.raises(ValueError, match="no events"):
        fastrec.read_log(table.clear())


def test_inspect(command):
    rows = ["ann;\x1b[2J;1705311000000;1", "ann;\x1b[2J;1705311000000;0", "bob;jam;1705397400000;0"]
    saved("\n".join(["Export", "", "customer;sku;time;paid", *rows]), "a\x1b")
    facts = fastrec.inspect("a\x1b", click="paid")
    assert facts["read as"] == "UTF-8 text separated by ';', with the header in line 3"
    assert (facts["user column"], facts["events"], facts["clicks"]) == (
        "'customer'",
        "3",
        "1 (33.3%), by 'paid'",
    )
    assert facts["users"].startswith("2 with text ids; 1 to 2 events each")
    assert facts["times"].endswith("milliseconds, 2024-01-15 09:30:00 to 2024-01-16 09:30:00 UTC")
    assert facts["repeats"].startswith("1 (33.3%)") and facts["baskets"].startswith("1 (33.3%)")
    assert command("inspect", "a\x1b", "--click", "paid") == (0, f"{facts}\n", "")
    assert "\x1b" not in str(facts)
    assert "order of the rows" in command("inspect", "a\x1b", "--no-time")[1]
    assert fastrec.inspect(fastrec.read_log(saved(LINES)))["read as"] == "JSON Lines"
