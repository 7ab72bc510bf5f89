import io
import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

import fastrec
from fastrec.cli import doctor
from tests.logs import QUICK, log_of, small_log


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    small_log().to_frame().to_csv(folder / "log.csv", index=False)
    fastrec.fit(folder / "log.csv", **QUICK, out=folder / "run")
    return folder


@pytest.fixture
def shell(trained, tmp_path, monkeypatch, command):
    """Runs a command line in a folder that holds log.csv and a run. -> (status, output, errors)"""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "here"))
    return lambda line: command(*line.split())


def test_the_commands_mirror_python(shell):
    rec = fastrec.load("run")
    status, out, err = shell(
        "train log.csv --out new --dim 16 --max-len 12 --epochs 2 --lr 0.01 --device cpu"
    )
    assert (status, json.loads(out)) == (0, rec.metrics) and "epoch 2/2" in err
    assert json.loads(shell("evaluate new --k 5 --negatives 20")[1]) == rec.evaluate(5, 20)
    assert shell("recommend new --user 7 --user x -k 3")[1] == rec.recommend([7, "x"], k=3).to_csv(
        index=False
    )
    raw = rec.recommend(histories={"history": ["orbit-s1e01"]}, exclude_seen=False).to_csv(index=False)
    assert shell("recommend new --history orbit-s1e01 --include-seen")[1] == raw
    assert shell("train log.csv --out new --overwrite --split none --no-time --epochs 1")[:2] == (0, "{}\n")


def test_formulas_stay_text_in_csv_and_exact_in_parquet(shell):
    ids = ["=1+1", "@cmd", "-2+3", "-5", "a,b"]
    fastrec.fit(log_of(dict.fromkeys(ids, ids)), **QUICK, out="odd")
    for out in ("out.csv", "out.parquet"):
        assert shell(f"recommend odd --include-seen --out {out}")[0] == 0
    for source in ("out.csv", io.StringIO(shell("recommend odd --include-seen")[1])):
        frame = pd.read_csv(source)
        assert set(frame.user_id) == set(frame.item_id) == {"'=1+1", "'@cmd", "'-2+3", "-5", "a,b"}
    assert set(fastrec.read_log("out.parquet").items.ids) == set(ids)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train missing.csv --out new", "missing.csv"),
        ("train log.csv --out new --item sku", "sku"),
        ("train log.csv --out run", "--overwrite"),
        ("train log.csv --out log.csv", "is a file"),
        ("train log.csv --out new --dim 0", "dim must be"),
        ("train log.csv --out new --dim wide", "--dim"),
        ("train log.csv --out new --lr 1e30 --epochs 3", "stopped being finite"),
        ("train log.csv", "--out"),
        ("train ~$log.csv --out new", "no such file"),
        ("train log.csv --out new --encoding hex", "hex"),
        ("train log.csv --out new --device meta", "meta"),
        ("evaluate nowhere", "no run at nowhere"),
        ("evaluate log.csv", "no model file"),
        ("recommend run --out log.csv", "--overwrite"),
        ("recommend run --out best.xlsx", ".csv or .parquet"),
        ("recomend run", "recomend"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(shell, line, cause):
    status, out, err = shell(line)
    (message,) = [text for text in err.splitlines() if not text.startswith("Log(")]
    assert (status, out) == (2, "") and cause in message


def test_running_out_of_memory_is_one_line(shell, monkeypatch):
    monkeypatch.setattr(fastrec, "load", lambda *_: torch.empty(2**58))
    assert shell("evaluate run")[::2] == (
        2,
        "fastrec: out of memory: try a lower --batch-size, --dim or --max-len\n",
    )


def test_demo_beats_popularity(shell):
    status, out, _ = shell("demo")
    ndcg = {
        line.split()[0]: float(line.split()[2])
        for line in out.splitlines()
        if line.startswith(("SAS", "pop"))
    }
    assert status == 0 and ndcg["SASRec"] > 5 * ndcg["popularity"]
    assert "->  orbit-s2e05" in out


def test_doctor_passes_and_can_fail(shell, monkeypatch):
    status, out, _ = shell("doctor")
    assert status == 0 and "attention" in out and "FAILED" not in out
    monkeypatch.setattr(doctor, "error_shares", lambda *_: [3.0])
    assert shell("doctor")[0] == 1


def test_help_names_no_default_that_only_some_models_have(command):
    text = " ".join(command("train", "--help")[1].split())
    defaults = dict(re.findall(r"--(l2|patience|epochs|blocks) <.*?\[default: (.*?)\]", text))
    assert defaults == {"l2": "by model", "patience": "by model", "epochs": "from the log", "blocks": "2"}


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastrec", "--help"], capture_output=True, text=True
    )
    assert "recommend" in done.stdout and "torch" not in done.stderr
