"""Lists for everyone in a file, allow and deny lists, similar items, and what is refused."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastrec
from fastrec import storage
from fastrec.data.ids import IdMap
from fastrec.data.synthetic import feed_log, shop_log
from fastrec.reading.idlist import read_ids
from fastrec.recommender import limits, lists
from tests.logs import CLICKS, FEEDBACK, QUICK, log_of

ODD = ["<script>", "=1+1", "'; DROP TABLE events;--", 'a,"b"', "007", "7", "NA", "é\n€", str(2**64 + 1)]


@pytest.fixture(scope="module", params=["sasrec", "acf", "dumn"])
def rec(request):
    if request.param == "dumn":
        return fastrec.fit(
            fastrec.read_log(feed_log(40).query("item_id < 'j'"), **FEEDBACK), "dumn", **CLICKS
        )
    return fastrec.fit(shop_log(40, 40), request.param, dim=8, epochs=1, progress=False, device="cpu")


def table(path):
    return fastrec.read_table(path).astype(object)


@pytest.mark.parametrize("users", [None, [*range(39), "x", 2**70], []])
def test_a_file_holds_what_recommend_gives(rec, tmp_path, monkeypatch, users):
    whole = rec.recommend(users, k=3)
    monkeypatch.setattr(lists, "PAGE", 200)
    assert_frame_equal(rec.recommend(users, k=3), whole, atol=1e-5)
    whole, stream, folder = rec.recommend(users, k=3), io.StringIO(), tmp_path / "it's [a] night*"
    folder.mkdir()
    for out in folder / "a.csv", folder / "a.parquet", stream:
        assert rec.recommend_to(out, users, k=3) == whole.attrs
    assert (folder / "a.csv").read_text() == stream.getvalue() == whole.to_csv(index=False)
    assert_frame_equal(table(folder / "a.parquet").astype(str), whole.astype(object).astype(str))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_night_that_fails_leaves_the_last_file(rec, tmp_path, monkeypatch, name):
    def pages(self):
        yield self._page(self.names, self.request)
        raise KeyboardInterrupt

    (out := tmp_path / name).write_text("last night's")
    with pytest.raises(FileExistsError, match="overwrite"):
        rec.recommend_to(out)
    monkeypatch.setattr(lists.Lists, "pages", pages)
    with pytest.raises(KeyboardInterrupt):
        rec.recommend_to(out, [1], overwrite=True)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "last night's"


def test_allow_and_deny_lists(rec):
    ids, users = rec.log.items.ids.tolist(), [1, 2, "new", "new"]
    full = rec.recommend(users[:3], k=999, exclude_seen=True)
    for allowed in None, [*ids[:30], "x", "y"]:
        found = rec.recommend(users[:3], k=4, exclude_seen=True, candidates=allowed, exclude=[*ids[::2], "x"])
        left = full[full.item_id.isin(set(allowed or ids) - set(ids[::2]))].groupby("user_id").head(4)
        assert found.item_id.tolist() == left.item_id.tolist() and found["rank"].max() == 4
        assert found.attrs == {"unknown_users": 1, "unknown_items": 2 if allowed else 1}
    assert rec.recommend(users, exclude=ids).empty and rec.recommend(users).attrs["unknown_users"] == 1
    assert rec.recommend(histories={"a": [ids[0], "x", "x"], "b": ["z"]}).attrs["unknown_items"] == 2


def test_similar_items_by_cosine(rec):
    ids = rec.log.items.ids
    vectors = torch.nn.functional.normalize(rec._engine.vectors().detach()[: len(ids)])
    scores, best = (vectors @ vectors.T).fill_diagonal_(-2).topk(3)
    frame = rec.similar(k=3)
    assert frame.item_id.tolist() == ids[best.flatten()].tolist()
    assert frame.target_item_id.tolist() == ids.repeat(3).tolist()
    assert frame.score.tolist() == pytest.approx(scores.flatten().tolist(), abs=1e-5)
    some = rec.similar(["x", ids[0]], candidates=ids[:4], exclude=ids[1])
    assert set(some.item_id) == set(ids[2:4]) and some.attrs == {"unknown_items": 1}
    assert list(rec.similar("x")) == list(rec.similar(candidates=[])) == list(frame)


def test_similar_items_share_an_aisle():
    frame = fastrec.fit(shop_log(500, 100, habit=0.9), **QUICK | {"epochs": 8}).similar(k=5)
    aisles = [frame[name].str[4:].astype(int) // 20 for name in ("target_item_id", "item_id")]
    assert (aisles[0] == aisles[1]).mean() > 0.9


def test_the_frame_is_an_ordinary_one(rec):
    frame = rec.recommend([1])
    assert_frame_equal(frame, pd.DataFrame({name: column.to_numpy() for name, column in frame.items()}))
    before = frame.copy()
    frame.columns.name = "mine"
    frame.loc[0] = [5, "x", 0, 9, "me"]
    frame.insert(0, "more", 1)
    del frame["score"]
    assert_frame_equal(rec.recommend([1]), before)


@pytest.mark.parametrize(
    "text",
    [
        "007\na,b\n",
        '\ufeffSKU\r\n 007 \r\n\r\n"a,b"\r\n',
        'price;Artikel\n1;007\n2;"a,b"\n',
        'id,name\n007,x\n"a,b",y\n',
        '{"item_id": "007"}\n{"item_id": "a,b"}\n',
    ],
)
def test_files_of_ids(tmp_path, text):
    (tmp_path / "ids").write_bytes(text.encode())
    assert read_ids(tmp_path / "ids", "item", "Artikel", IdMap(["007"])) == ["007", "a,b"]


def test_a_position_is_no_header(tmp_path):
    (tmp_path / "ids").write_text("1\n2\n")
    assert read_ids(tmp_path / "ids", "item", "1", IdMap([2])) == ["1", "2"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("sku,name\n", []),
        ("Sold out\n\nsku;name\nsku-1;Tea\nsku-9;Jam\n", ["sku-1", "sku-9"]),
        ("sku-1,Tea\nsku-9,Jam\n", ["sku-1", "sku-9"]),
        ("item|7\nitem|8\n", ["item|7", "item|8"]),
        ("product\nsku-1\n", ["product", "sku-1"]),
    ],
)
def test_no_id_of_a_file_is_lost(tmp_path, text, expected):
    (tmp_path / "ids").write_text(text)
    assert read_ids(tmp_path / "ids", "item", "sku", IdMap(["item|7", "product", "sku-1"])) == expected


def test_a_polars_table_is_no_list_of_ids(rec):
    table = pytest.importorskip("polars").DataFrame({"sku": rec.log.items.ids.tolist()})
    with pytest.raises(ValueError, match="exclude must be a flat list"):
        rec.recommend([1], exclude=table)
    assert rec.recommend([1], exclude=table["sku"]).empty


def test_from_the_command_line(rec, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    rec.save("run")
    ids = rec.log.items.ids.tolist()
    for name, lines in {
        "who": ["1", "nobody"],
        "stock": [*ids[:9], "x"],
        "gone": ids[:2],
        "none": [],
    }.items():
        (tmp_path / name).write_text("\n".join(lines))
    files = ["--candidates-file", "stock", "--exclude-file", "gone", "--exclude", ids[2]]
    expected = rec.recommend([2, 1, "nobody"], candidates=ids[3:9]).to_csv(index=False)
    found = command("recommend", "run", "--user", "2", "--users-file", "who", *files)
    assert found == (0, expected, "unknown users: 1, unknown items: 1\n")
    expected = rec.similar(ids[:2], candidates=ids[3:9]).to_csv(index=False)
    assert command("similar", "run", "--items-file", "gone", *files) == (0, expected, "unknown items: 1\n")
    assert command("recommend", "run", "--candidates-file", "none")[1].count("\n") == 1
    assert command("recommend", "run", "--exclude-file", "typo") == (2, "", "fastrec: no such file: typo\n")
    if rec.settings.model == "dumn":
        (tmp_path / "rows").write_text(f"user_id,item_id,tab\n1,x,home\nnew,x,home\nold,{ids[0]},home\n")
        assert command("predict", "run", "rows")[::2] == (0, "unknown users: 2, unknown items: 1\n")


def test_hostile_ids_stay_text(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lists, "PAGE", 20)
    monkeypatch.setattr(lists, "FEW", 1)
    frame = log_of(dict.fromkeys(ODD, ODD)).to_frame().set_axis(['who"; --', "it's"], axis=1)
    log = fastrec.read_log(frame, *frame.columns)
    fastrec.fit(log, **QUICK, out="run", titles=dict.fromkeys(ODD, "<script>"))
    assert "<script" not in (tmp_path / "run/report.html").read_text()
    for verb, column in ("recommend --include-seen", "user_id"), ("similar", "target_item_id"):
        for out in "a.csv", "a.parquet":
            assert command(*verb.split(), "run", "--out", out, "--overwrite")[0] == 0
        exact, sheet = table("a.parquet"), pd.read_csv("a.csv", dtype=str, keep_default_na=False)
        assert set(exact[column]) == set(exact.item_id) == set(ODD)
        assert set(sheet[column]) == set(sheet.item_id) == {*ODD, "'=1+1"} - {"=1+1"}
    assert fastrec.load("run").evaluate(log=frame[::-1], exclude_seen=False)["hr@10"] == 1


@pytest.mark.parametrize("model", ["sasrec", "acf", "dumn"])
def test_a_model_that_cannot_fit_is_refused_at_once(model, monkeypatch):
    monkeypatch.setattr(limits, "capacity", lambda _: 1e9)
    rows = np.arange(20_000)
    frame = pd.DataFrame({"user": rows % 99, "item": rows, "click": rows % 7 > 0})
    with pytest.raises(
        ValueError, match=r"items and 99 users, dim=4096.* GB of memory to train.* has 1.0 GB"
    ):
        fastrec.fit(fastrec.read_log(frame, click="click"), model, dim=4096, device="cpu")


def test_the_bound_on_memory_is_no_more_than_the_weights(rec, monkeypatch):
    size = sum(x.nbytes for x in rec.model.state_dict().values())
    monkeypatch.setattr(limits, "capacity", lambda _: size)
    limits.check_model(rec.settings, rec.log.num_users, rec.log.num_items, torch.device("cpu"))
    with pytest.raises(ValueError, match="1,000,000 lists of k=10,000 items need 640"):
        limits.check_rows(10**6, 10**4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 10**9}, "dim must be a whole number from 1 to 4,096"),
        ({"max_len": 10**12}, "max_len must be a whole number from 1 to 65,536"),
        ({"dim": 4096, "blocks": 64, "expansion": 16}, "needs at least 154"),
    ],
)
def test_absurd_sizes_in_a_call_or_a_model_file(tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(limits, "capacity", lambda _: 1e10)
    log, path = log_of({"ann": "abcd", "bob": "bcde"}), tmp_path / "model.safetensors"
    with pytest.raises(ValueError, match=message[:14]):
        fastrec.fit(log, **QUICK | settings)
    fastrec.fit(log, **QUICK, out=tmp_path)
    with safe_open(path, "pt") as file:
        about, tensors = json.loads((metadata := file.metadata())["about"]), load_file(path)
    about = json.dumps(about | {"settings": about["settings"] | settings})
    save_file(
        tensors, tmp_path / "other", metadata | {"about": about, "checksum": storage.seal(about, tensors)}
    )
    with pytest.raises(ValueError, match=message):
        fastrec.load(tmp_path / "other")
