"""report.html: what it shows, that users' text stays text, and that it never costs the model."""

import re
from html import unescape
from html.parser import HTMLParser

import pandas as pd
import pytest

import fastrec
from fastrec.data.log import Form
from fastrec.data.synthetic import feed_log
from fastrec.reading.titles import Titles
from fastrec.recommender import report
from tests.logs import CLICKS, FEEDBACK, QUICK, small_log

ODD = "<script>alert(1)</script>\"'><img src=x>{{ 7*7 }}&amp;"


def page_of(run):
    return (run / "report.html").read_text(encoding="utf-8")


def rows_of(run, table):
    rows = re.search(rf'<table id="{table}".*?</table>', page_of(run), re.S)[0].split("<tr>")[1:]
    return [unescape(re.sub("<.*?>", " ", row)).split() for row in rows]


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit(small_log(60), **QUICK)


@pytest.mark.parametrize("model", ["sasrec", "acf"])
def test_a_ranking_run(tmp_path, model):
    log = small_log(60)
    titles = {name: name.upper() for name in log.items.ids}
    rec = fastrec.fit(log, model, out=tmp_path, epochs=3, dim=8, progress=False, titles=titles)
    popular = rec.evaluate(source="popular")
    names = [f"{name}@10" for name in ("hr", "ndcg", "mrr", "recall", "coverage")]
    assert rows_of(tmp_path, "metrics") == [
        ["metric", model, "popularity"],
        *([name, f"{rec.metrics[name]:.4f}", f"{popular[name]:.4f}"] for name in names),
    ]
    assert ["events", f"{log.num_events:,}"] in rows_of(tmp_path, "data")
    assert [len(points.split()) for points in re.findall('points="(.*?)"', page_of(tmp_path))] == [3] * 4
    samples = rows_of(tmp_path, "samples")[1:]
    assert len(samples) == report.USERS
    for user, *words in samples:
        best = rec.recommend(user, k=report.SHOWN).item_id
        assert words[-2 * len(best) :] == [word for name in best for word in (name.upper(), name)]


def test_a_click_run_whose_every_text_is_markup(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "CANDIDATES", 20)
    frame = feed_log(12).rename(columns={"tab": f"t{ODD}"})
    frame = frame.assign(**{name: ODD + frame[name].astype(str) for name in ("user_id", "item_id")})
    log = fastrec.read_log(frame.rename(columns={"user_id": ODD}), user=ODD, **FEEDBACK)
    options = CLICKS | {"context": [f"t{ODD}"], "titles": dict.fromkeys(log.items.ids, f"Title{ODD}")}
    rec = fastrec.fit(log, "dumn", out=tmp_path, **options)
    auc = ["auc", f"{rec.metrics['auc']:.4f}", f"{rec.metrics['baseline_auc']:.4f}"]
    assert auc in rows_of(tmp_path, "metrics") and "20 most clicked" in page_of(tmp_path)
    assert " ".join(rows_of(tmp_path, "features")[1]).startswith(f"context t{ODD} category")
    assert f"Title{ODD} {ODD}" in " ".join(rows_of(tmp_path, "samples")[1])

    words, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: words.update([tag, *dict(attributes)])
    parser.feed(page_of(tmp_path))
    assert "svg" in words and not words & {"script", "img", "link", "iframe", "src", "href"}


def test_runs_that_lack_a_part(tmp_path):
    fastrec.fit(small_log(3), **QUICK | {"epochs": 1}, split=None, out=tmp_path)
    assert "nothing was held out" in page_of(tmp_path) and "nan" not in page_of(tmp_path)
    fastrec.load(tmp_path / "model.safetensors").save(tmp_path / "alone")
    assert "Settings" in page_of(tmp_path / "alone") and "Sample" not in page_of(tmp_path / "alone")


def test_a_large_run_is_sampled(tmp_path, monkeypatch, rec):
    monkeypatch.setattr(rec, "metrics", rec.evaluate(sample=7))
    monkeypatch.setattr(rec, "history", pd.DataFrame({"epoch": range(1, 10**5), "loss": 1.0, "seconds": 1.0}))
    rec.save(tmp_path)
    assert ["sampled_users", "7"] in rows_of(tmp_path, "metrics") and len(page_of(tmp_path)) < 20_000


def test_a_fault_costs_only_the_report(tmp_path, monkeypatch, rec):
    rec.save(tmp_path)
    monkeypatch.setattr(report, "_samples", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="is saved, but without report.html: ZeroDivisionError"):
        other = fastrec.fit(small_log(30), **QUICK, out=tmp_path, overwrite=True)
    assert fastrec.load(tmp_path).metrics == other.metrics and not (tmp_path / "report.html").exists()


def test_a_report_of_the_users_own_is_kept(tmp_path, rec):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(FileExistsError, match=r"report\.html"):
        rec.save(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "movieId,title,genres\n7,Up,a|b\n8,,c\n",
        "label;sku\nUp;7\n;8\n",
        "user_id,product_id,Product Name\n1,7,Up\n2,7,Up\n",
        "7::Up::Drama\n8::::Drama\n",
        '{"id": 7, "name": "Up"}\n{"id": 8}\n',
    ],
)
def test_titles_from_files(tmp_path, text):
    (tmp_path / "titles").write_text(text)
    assert Titles.read(tmp_path / "titles", Form()).of([7, "7", 8, 9]).tolist() == ["Up", "Up", "", ""]


def test_titles_on_the_command_line(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (log := small_log(9)).to_parquet("log")
    train = ["train", "log", "--out", "run", "--epochs", "1", "--titles", "titles"]
    pd.DataFrame({"item_id": log.items.ids, "a": "A film", "b": 1}).to_csv("titles", index=False)
    status, _, errors = command(*train)
    assert status == 2 and "named title or name" in errors and "epoch" not in errors
    pd.DataFrame({"item_id": log.items.ids, "a": "A film"}).to_csv("titles", index=False)
    assert command(*train)[0] == 0 and "A film" in page_of(tmp_path / "run")
