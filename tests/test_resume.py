"""Checkpoints, signals and the lines of metrics."""

import json
import resource
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

import fastrec
from bench import kills
from fastrec import storage
from fastrec.data.synthetic import binge_log
from fastrec.engines.ranking import RankingEngine
from fastrec.train.step import Step
from tests.logs import QUICK, small_log
from tests.trainings import CASES, assert_same, fit

STATE = "checkpoint/state.safetensors"


def breaking(step, how):
    """Calls `how` in the middle of that step, counted from now."""
    learn, count = Step._learn, iter(range(1, 10**6))

    def wrapped(*args):
        loss = learn(*args)
        if next(count) == step:
            how()
        return loss

    return patch.object(Step, "_learn", wrapped)


def crash():
    raise RuntimeError("crash")


def position(run):
    at = storage.read(run / STATE)[1]["state"]["at"]
    return at["epoch"], at["step"]


def lines(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_keeps_crashing_ends_as_the_unbroken_one(case, tmp_path, monkeypatch):
    monkeypatch.setattr("fastrec.train.loop.LINE_STEPS", 2)
    unbroken, crashes = fit(case, out=tmp_path / "unbroken"), 0
    while True:
        try:
            with breaking(4, crash):
                resumed = fit(case, out=tmp_path / "broken", resume=True, checkpoint_every=0)
            break
        except RuntimeError:
            crashes += 1
    assert crashes >= 2
    assert_same(resumed, unbroken)
    assert lines(tmp_path / "broken") == lines(tmp_path / "unbroken")
    assert [path.name for path in (tmp_path / "broken/checkpoint").iterdir()] == ["state.safetensors"]


def test_runs_that_are_killed_end_as_the_unbroken_one(tmp_path):
    assert kills.trial(1, tmp_path, ("sampled",)).total() == kills.KILLS


def test_the_pass_over_the_newest_events_resumes_too(tmp_path):
    options = {"batch_size": 32, "epochs": 1}
    unbroken = fit("dumn", **options, out=tmp_path / "unbroken")
    with breaking(lines(tmp_path / "unbroken")[-1]["step"] + 2, crash), pytest.raises(RuntimeError):
        fit("dumn", **options, out=tmp_path, checkpoint_every=0)
    assert len(list(tmp_path.glob("checkpoint/state*"))) == 2
    assert_same(fit("dumn", **options, out=tmp_path, resume=True), unbroken)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_waits_for_the_step_and_saves(tmp_path, number, error):
    with breaking(6, lambda: signal.raise_signal(number)), pytest.raises(error) as caught:
        fit("softmax", out=tmp_path)
    assert "--resume" in caught.value.__notes__[-1]
    assert position(tmp_path) == (2, 2)
    assert signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    with pytest.raises(FileExistsError, match="--resume"):
        fit("softmax", out=tmp_path)
    assert_same(fit("softmax", out=tmp_path, resume=True), fit("softmax"))


def test_a_signal_does_not_wait_for_validation(tmp_path):
    def validate():
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("validation went on")

    with patch.object(RankingEngine, "validator", lambda *_: validate), pytest.raises(SystemExit):
        fit("softmax", out=tmp_path)
    assert position(tmp_path) == (1, 4)
    assert_same(fit("softmax", out=tmp_path, resume=True), fit("softmax"))


@pytest.mark.parametrize("case", ["softmax", "dumn"])
def test_a_finished_run_resumes_to_itself_or_to_more_epochs(tmp_path, case):
    first = fit(case, out=tmp_path)
    assert_same(fit(case, out=tmp_path, resume=True), first)
    assert_same(fit(case, out=tmp_path, resume=True, epochs=4), fit(case, epochs=4))


@pytest.mark.parametrize("finished", [False, True])
def test_a_resume_with_other_settings_or_data_is_refused(tmp_path, finished):
    fastrec.fit(small_log(50), **QUICK, out=tmp_path)
    if not finished:
        (tmp_path / "model.safetensors").unlink()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    renamed = small_log(50).to_frame().assign(user_id=lambda x: x.user_id + 1)
    for log, options, message in [
        (small_log(50), {"lr": 0.5, "dim": 8}, "dim=16, not 8; .*lr=0.01, not 0.5"),
        (small_log(50), {"epochs": 1}, "epochs=2, not 1"),
        (small_log(51), {}, "other events"),
        (renamed, {}, "other users"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be resumed.*{message}"):
            fastrec.fit(log, **QUICK | options, out=tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_resume_replaces_no_model_that_is_not_its_own(tmp_path):
    fit("bce").save(tmp_path)
    with pytest.raises(FileExistsError, match="no checkpoint"):
        fit("bce", out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="needs out="):
        fit("bce", resume=True)


def test_a_checkpoint_of_a_released_format_resumes(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored/format3", tmp_path / "run")
    before, rec = lines(run), fit("features", dim=8, blocks=1, epochs=4, out=run, resume=True)
    assert lines(run)[:3] == before and rec.history.loss[3] < before[0]["loss"]


def test_a_damaged_checkpoint_is_named(tmp_path):
    fit("bce", out=tmp_path)
    (tmp_path / STATE).write_bytes((tmp_path / STATE).read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
        fit("bce", out=tmp_path, resume=True)


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            breaking(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))),
            pytest.raises(OSError, match=r"could not write .*state\.safetensors.*too large"),
        ):
            fit("bce", out=tmp_path, checkpoint_every=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert position(tmp_path) == (1, 2) and not list(tmp_path.rglob(".*"))
    assert_same(fit("bce", out=tmp_path, resume=True), fit("bce"))


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(ValueError, match="stopped being finite"):
        fit("softmax", lr=1e18, epochs=9, out=tmp_path, checkpoint_every=0)
    assert all(x.isfinite().all() for name, x in load_file(tmp_path / STATE).items() if "weights" in name)


def test_the_callback_gets_each_line_once_it_is_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("fastrec.train.loop.LINE_STEPS", 3)
    seen = []
    rec = fit(
        "bce", out=tmp_path, callback=lambda row: seen.append((row["epoch"], row["step"], lines(tmp_path)))
    )
    assert [(epoch, step, len(file)) for epoch, step, file in seen] == [
        (0.75, 3, 1),
        (1, 4, 2),
        (1.75, 7, 3),
        (2, 8, 4),
    ]
    assert [row["valid_ndcg@10"] for row in lines(tmp_path)[1::2]] == rec.history["valid_ndcg@10"].tolist()


def test_one_training_at_a_time_writes_a_folder(tmp_path):
    with pytest.raises(FileExistsError, match="another training"):
        fit("bce", out=tmp_path, callback=lambda _: fit("bce", out=tmp_path, resume=True))


def test_the_command_resumes(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    binge_log(50).to_csv("log.csv", index=False)
    train = "train log.csv --out run --dim 8 --epochs 2 --accumulate 2 --resume"
    with breaking(5, lambda: signal.raise_signal(signal.SIGTERM)):
        status, _, errors = command(*train.split())
    assert status == 143 and "--resume" in errors
    status, _, errors = command(*train.split())
    assert status == 0 and "resuming after step 3 of" in errors
