"""A SASRec epoch through `fit`, set-up included, against the plain baseline, RecTools and RePlay."""

import time
from functools import cache, partial

import numpy as np
import pytest

import fastrec
from bench import baseline, peers, workloads
from bench.peers import BATCH, Task
from bench.peers.ours import IN_FIT
from fastrec.bench import measure
from fastrec.bench.measure import OURS
from fastrec.settings import Settings

GAMES = {"max_len": 50, "dropout": 0.5}
CASES = {  # the data, the settings, and the targets against plain padded, plain by length and the best peer
    "ML-1M": ("ml-1m", {}, (7, 3.5, 4)),
    "Games": ("games", GAMES, (15, 3, 5)),
    "ML-1M, softmax": ("ml-1m", {"loss": "softmax"}, (4, 3, 3.5)),
    "Games, softmax": ("games", GAMES | {"loss": "softmax"}, (None, None, 4)),
}
SPREAD = 8  # batches that stand for an epoch at least, where their lengths differ


def task_of(name):
    return Task(str(workloads.sequences(CASES[name][0])), **CASES[name][1])


@cache
def batches_of(file):
    return (np.bincount(Task(file).events()[0]) > 1).sum() / BATCH


def race_epochs(name, task, forms, turn, rounds, whole=(OURS,)):
    """A form runs as many batches as fill a turn, and its time is scaled to the epoch."""
    batches, timers, memory, notes, warm_up = batches_of(task.file), {}, {}, {}, {}
    for form, run in forms.items():
        start = time.perf_counter()
        peak = run(memory=True) if form in whole else run(-2, memory=True)
        if peak and "compiled" not in form:  # whose first call is the compiler's
            memory[form] = peak
        steps = batches if form in whole else max(round(turn / run(1)), SPREAD if "length" in form else 1)
        if steps >= int(batches):
            timers[form] = run if form in whole else partial(run, None)
        else:
            timers[form] = lambda run=run, steps=steps: run(steps) * batches / steps
            notes[form] = f"{steps} of {np.ceil(batches):.0f}"
        if "compiled" in form:  # other lengths may need other graphs
            timers[form]()
        warm_up[form] = time.perf_counter() - start
    result = measure.race(name, timers, rounds, warm=True)
    result.memory, result.notes, result.warm_up = memory, notes, warm_up
    return result


@pytest.mark.parametrize("name", CASES)
def test_cpu(record, report, request, name):
    task, turn = task_of(name), request.config.getoption("--turn")
    with peers.started("epochs", task, "ours", "plain", *peers.OUTSIDE) as forms:
        record("epochs", result := race_epochs(name, task, forms, turn, 3 if task.loss == "bce" else 2))
    groups, met = ("plain, padded", "plain, by length", "Re"), []  # the last is RecTools and RePlay
    for among, target in zip(groups, CASES[name][2], strict=True):
        if result.best(among):
            met.append(report(f"epoch, {name}", result.seconds, target, among=among, unit="s", scale=1))
    for among, target in ("plain", 2 if name == "ML-1M" else None), ("Re", 2):
        if result.best(among) and result.memory:
            options = {"among": among, "unit": "MB", "scale": 1e-6}
            met.append(report(f"epoch's memory, {name}", result.memory, target, **options))
    assert all(met)


@pytest.mark.parametrize("name", list(CASES)[:3])
def test_cpu_ladder(record, request, name):
    task, turn = task_of(name), request.config.getoption("--turn") / 2
    with peers.started("rungs", task, "plain", "ours") as rungs:
        result = race_epochs(name, task, rungs, turn, 3 if task.loss == "bce" else 1, (IN_FIT, OURS))
    record("ladder", result)
    assert result.seconds[OURS] < 1.1 * result.seconds[result.best()]


def test_cpu_accelerated_rectools(record, report):
    if not peers.python("rectools").exists():
        pytest.skip("`make peers` installs RecTools")
    with peers.started("accelerated", task_of("ML-1M"), "rectools") as forms:
        results = []
        for name in dict.fromkeys(form.partition(": ")[0] for form in forms):
            timers = {side: partial(forms[f"{name}: {side}"], 1) for side in (OURS, "RecTools")}
            results.append(measure.race(name, timers, 3 if "BCE" in name else 2))
    record("rectools", *results)
    met = [report(f"RecTools' step, {r.case}", r.seconds, 1.5 if "BCE" in r.case else None) for r in results]
    assert all(met)


def plain_epoch(name, log, by_length, device="cpu"):
    return baseline.trainer(
        log, Settings.resolve("paper", **task_of(name).settings()), by_length, False, device
    )


def test_cpu_time_to_quality(report):
    """The first nine epochs of the default run, with reading, validation and the test."""
    start = time.perf_counter()
    rec = fastrec.fit(workloads.sequences("ml-1m"), epochs=9, device="cpu", progress=False)
    seconds = {OURS: time.perf_counter() - start}
    seconds["ten padded softmax epochs"] = 10 * measure.timed(plain_epoch("ML-1M, softmax", rec.log, False))
    assert report(f"ML-1M to NDCG@10 {rec.metrics['ndcg@10']:.4f}", seconds, 1, unit="s", scale=1)
    assert rec.metrics["ndcg@10"] >= 0.18
