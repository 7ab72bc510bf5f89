"""`recommend`, frame included, against the model, filter and topk of RePlay and the plain baseline."""

from functools import partial

import numpy as np
import pandas as pd

import fastrec
from bench import peers, workloads
from fastrec.bench import measure
from fastrec.bench.measure import OURS

CALLS = 20  # for one user, in a turn


def test_cpu(record, report):
    task = peers.Task(str(workloads.sequences("ml-1m")))
    scale = int(task.events()[0].max() + 1) / peers.SERVED
    with peers.started("answers", task, "ours", "plain", "replay") as forms:
        timers = {form: lambda run=run: run(True, 1) * scale for form, run in forms.items()}
        everyone = measure.race("all ML-1M users", timers | {OURS: partial(forms[OURS], True, 1)}, 3)
        timers = {
            form.removesuffix(", batches of 32"): lambda run=run: run(False, CALLS) / CALLS
            for form, run in forms.items()
            if "128" not in form
        }
        one = measure.race(f"one history of {peers.HISTORY} items", timers, 15)
    record("serving", everyone, one)
    goals = {"plain, padded": (4, 2), "RePlay, padded": (4, 3), "by length": (None, None)}
    met = [
        report(f"top 10 for {result.case}", result.seconds, target, among=among)
        for among, targets in goals.items()
        for result, target in zip((everyone, one), targets, strict=True)
        if result.best(among)
    ]
    assert all(met)


def peak_bytes(users, items):
    log = pd.DataFrame(
        {"user": np.arange(items) % users, "item": np.random.default_rng(0).permutation(items)}
    )
    rec = fastrec.fit(log, split=None, epochs=1, max_len=20, device="cpu", progress=False)
    peaks = []
    return measure.timed(lambda: peaks.append(measure.growth(rec.recommend))), *peaks


def test_cpu_memory(record, report):
    case, (seconds, peak) = (
        "top 10 for 10,000 users from 1,000,000 items",
        workloads.afresh(peak_bytes, 10_000, 10**6),
    )
    record("models", measure.Result.of(f"SASRec: {case}", {OURS: seconds}, {OURS: peak}))
    assert report(case, {OURS: peak, "the limit": 300e6}, 1, unit="MB", scale=1e-6)
