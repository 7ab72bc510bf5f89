"""The run folder: saving, loading, and all that must not harm it."""

import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file, save_file

import fastrec
from fastrec.data.database import connect
from fastrec.recommender import modelfile
from fastrec.train.loop import Trainer
from tests.logs import DEVICES, QUICK, log_of, small_log

RAW = {"ann": ["orbit-s1e01"]}


@pytest.fixture
def run(tmp_path):
    fastrec.fit(small_log(), **QUICK, out=tmp_path / "run")
    return tmp_path / "run"


def contents(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if path.is_file() and path.suffix != ".jsonl"
    }


@pytest.mark.parametrize("device", DEVICES)
def test_a_loaded_run_is_the_saved_one(tmp_path, device):
    options = QUICK | {"device": device, "user_embedding": True, "separate_output": True}
    rec = fastrec.fit(small_log(), **options, out=tmp_path / "it's [a] run*")
    loaded = fastrec.load(tmp_path / "it's [a] run*", device)
    assert set(contents(tmp_path / "it's [a] run*")) == {
        "model.safetensors",
        "histories.parquet",
        "metrics.json",
        "report.html",
    }
    assert (loaded.settings, loaded.metrics, loaded.evaluate()) == (rec.settings, rec.metrics, rec.metrics)
    assert_frame_equal(loaded.history, rec.history)
    assert_frame_equal(loaded.recommend(), rec.recommend(), check_exact=True)
    on_cpu = fastrec.load(tmp_path / "it's [a] run*", "cpu").recommend()
    assert on_cpu.score.tolist() == pytest.approx(rec.recommend().score.tolist(), abs=1e-4)


@pytest.mark.parametrize("ids", [["007", "7", "NA", "é ;", "=1+1"], [2**53 + 1, 2**53, -1, 0, 7]])
def test_ids_come_back_as_they_went_in(tmp_path, ids):
    fastrec.fit(log_of(dict.fromkeys(ids, ids)), **QUICK, out=tmp_path)
    frame = fastrec.load(tmp_path).recommend(exclude_seen=False)
    assert set(frame.user_id) == set(frame.item_id) == set(ids)


def test_the_model_file_alone_serves_raw_histories(run):
    alone = fastrec.load(run / "model.safetensors")
    assert_frame_equal(alone.recommend(histories=RAW), fastrec.load(run).recommend(histories=RAW))
    with pytest.raises(ValueError, match="only serves histories="):
        alone.recommend([1])
    with pytest.raises(FileExistsError, match="holds histories"):
        alone.save(run, overwrite=True)


def test_a_run_is_replaced_only_on_request(run):
    before = contents(run)
    with pytest.raises(FileExistsError, match="--overwrite"):
        fastrec.fit(small_log(), **QUICK | {"epochs": 10**6}, out=run)
    with pytest.raises(FileExistsError, match="--overwrite"):
        fastrec.load(run).save(run)
    assert contents(run) == before
    (run / "notes.txt").write_text("mine")
    fastrec.fit(small_log(50), **QUICK, out=run, overwrite=True)
    assert (fastrec.load(run).log.num_users, (run / "notes.txt").read_text()) == (50, "mine")


def test_a_save_that_fails_leaves_the_old_run(run, monkeypatch):
    def disk_full(path, *_):
        raise OSError("No space left on device")

    before = contents(run)
    monkeypatch.setattr(modelfile, "write", disk_full)
    with pytest.raises(OSError, match="No space"):
        fastrec.fit(small_log(50), **QUICK, out=run, overwrite=True)
    assert contents(run) == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_training_that_breaks_off_leaves_the_last_good_model(run, monkeypatch, error):
    train = Trainer._train

    def sabotaged(self, reporter):
        if self.at.epoch == 3:
            self.model.norm.bias.data[0] = torch.inf
            if error is KeyboardInterrupt:
                raise error
        return train(self, reporter)

    before = contents(run)
    monkeypatch.setattr(Trainer, "_train", sabotaged)
    with pytest.raises(error, match="the model of epoch 2 is in"):
        fastrec.fit(small_log(), **QUICK | {"epochs": 9}, out=run, overwrite=True)
    assert contents(run) == before
    served = (fastrec.load(path).recommend() for path in (run, run / "checkpoint"))
    assert_frame_equal(*served)
    fastrec.load(run / "checkpoint").save(run, overwrite=True)
    assert not (run / "checkpoint" / "model.safetensors").exists()


def test_an_interrupted_test_pass_loses_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr(fastrec.Recommender, "evaluate", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fastrec.fit(small_log(), **QUICK, user_embedding=np.True_, out=tmp_path)
    assert fastrec.load(tmp_path / "checkpoint").settings.user_embedding is True


def test_ctrl_c_reaches_the_caller_through_duckdb():
    with pytest.raises(KeyboardInterrupt), connect() as db:
        db.execute("SET threads = 1")  # DuckDB heeds no signal while another thread has a query's only task.
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        db.execute("SELECT max(hash(range)) FROM range(10_000_000_000)")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
def test_the_callers_torch_modes_change_nothing(run, mode):
    with mode():
        rec = fastrec.fit(small_log(), **QUICK)
        frames = rec.recommend([1, "new"]), fastrec.load(run, "cpu").recommend([1, "new"])
    assert_frame_equal(*frames)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_models_are_float32_whatever_the_default(run, dtype):
    expected = fastrec.load(run).recommend([1, "new"])
    torch.set_default_dtype(dtype)
    try:
        assert_frame_equal(fastrec.load(run).recommend([1, "new"]), expected)
        assert fastrec.fit(small_log(), **QUICK).model.items.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("name", ["model.safetensors", "histories.parquet", "metrics.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"hello\n"]
)
def test_a_cut_or_foreign_file_is_named(run, name, damage):
    (run / name).write_bytes(damage((run / name).read_bytes()))
    with pytest.raises(ValueError, match=name):
        fastrec.load(run)


def test_a_flipped_bit_anywhere_in_the_model_is_noticed(run):
    path = run / "model.safetensors"
    data = path.read_bytes()
    for at in [*range(0, 3000, 37), *range(3000, len(data), 997)]:
        path.write_bytes(flip(data, at))
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            fastrec.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "not a fastrec model"), ({"fastrec_format": "4"}, "upgrade")]
)
def test_other_formats_are_refused(run, metadata, message):
    save_file(load_file(run / "model.safetensors"), run / "other", metadata)
    with pytest.raises(ValueError, match=message):
        fastrec.load(run / "other")


def test_histories_of_another_run_are_refused(run):
    small_log(199).to_parquet(run / "histories.parquet")
    with pytest.raises(ValueError, match="belongs to another model"):
        fastrec.load(run)


@pytest.mark.parametrize("version", ["1", "2-sasrec", "2-dumn", "2-acf", "3"])
def test_a_run_of_a_released_format_opens_whole(version, tmp_path):
    stored = Path(__file__).parent / "stored" / f"format{version}"
    fastrec.load(stored, "cpu").save(tmp_path)
    for rec in fastrec.load(stored, "cpu"), fastrec.load(tmp_path, "cpu"):
        assert_frame_equal(rec.recommend(k=3), pd.read_csv(f"{stored}.csv"), check_dtype=False, atol=1e-5)
        now = rec.evaluate()
        assert rec.metrics and {name: now[name] for name in rec.metrics} == pytest.approx(rec.metrics)
        assert len(rec.history) == 3
