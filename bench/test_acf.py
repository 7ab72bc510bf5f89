"""One epoch of ACF on MovieLens-1M through `fit`, its set-up included, against the plain baseline.

Random components of the posters' shape stand in for them, so that no backbone is needed.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastrec
from bench import plain_acf, workloads
from bench.posters import poster_log
from fastrec.bench.measure import Result
from fastrec.settings import Settings

CASES = {"paper": {"preset": "paper"}, "default": {"preset": None, "batch_size": 128}}
STEPS = 6  # of a rival, whose time is scaled to the epoch's 48


def measured(case, path, form):
    """An epoch's seconds and its growth in memory, after a warm-up that leaves out compiling."""
    torch.set_num_threads(2)
    log, options = poster_log(), dict(CASES[case])
    if form == "fastrec":
        fit = partial(fastrec.fit, log, "acf", None, components=path, device="cpu", progress=False, **options)
        warm_up, epoch = partial(fit, epochs=1, components=None), partial(fit, epochs=1)
    else:
        settings = Settings.resolve(options.pop("preset"), model="acf", **options)
        train = plain_acf.trainer(log, load_file(path)["components"], settings, form == "compiled")
        warm_up, epoch = partial(train, 2), partial(train, STEPS)
    warm_up()
    start = time.perf_counter()
    share = 1 if form == "fastrec" else STEPS * settings.batch_size / log.num_users
    return workloads.growth(epoch), (time.perf_counter() - start) / share


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("case", CASES)
def test_cpu(record, report, tmp_path, case):
    ids, path = torch.tensor(poster_log().items.ids), tmp_path / "components.safetensors"
    save_file({"ids": ids, "components": torch.randn(len(ids), 49, 128).half()}, path)
    peaks, seconds = {}, {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for form in "fastrec", "compiled", "eager":
            peaks[form], seconds[form] = pool.submit(measured, case, path, form).result()
    name = f"ACF: an epoch, {case} settings, 49 components of 128"
    record("models", Result.of(name, seconds, peaks))
    fast = report(f"ACF's epoch, {case} settings", seconds, 4, unit="s", scale=1)
    small = report(f"ACF's epoch's memory, {case} settings", peaks, 4, unit="MB", scale=1e-6)
    assert fast
    assert small
