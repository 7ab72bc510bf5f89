"""Training on a GPU: each model against its baseline, with a profile of the kernels in SASRec's step."""

import os
import statistics
import time
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import fastrec
from bench import plain_acf, workloads
from bench.gpu import baseline
from bench.gpu.profiling import format_profile
from bench.test_dumn import measure_step_seconds
from fastrec.bench.measure import OURS
from fastrec.data.ids import IdMap
from fastrec.engines.sasrec import SASRecEngine
from fastrec.settings import Settings
from fastrec.train.step import Step
from tests.logs import untrained

# name -> users and items of a generated log (None for ML-1M), settings beside the paper's, target ratio
SASREC_CASES = {
    "paper": (None, {}, 2),
    "dim=64": (None, {"dim": 64}, None),
    "wide": ((12_288, 1_000_000), {"dim": 256, "heads": 4, "blocks": 4, "batch_size": 1024}, None),
}
REHEARSAL_SETTINGS = {"dim": 20, "blocks": 1, "max_len": 8, "batch_size": 4}
NDCG_TOLERANCE = 0.003


@cache
def generate_log(user_count, item_count):
    """Random items, with history lengths distributed as in ML-1M."""
    generator = np.random.default_rng(0)
    lengths = np.clip(generator.lognormal(4.6, 1.0, user_count), 18, 2277).astype(int)
    users = np.arange(user_count).repeat(lengths)
    id_maps = (IdMap(np.arange(count)) for count in (user_count, item_count))
    return fastrec.Log.from_rows(*id_maps, users, generator.integers(item_count, size=len(users)), None)


def load_log(gpu, sizes=None):
    """Returns a log and its description."""
    if gpu.type == "cpu":
        sizes = 12, 300
    if sizes is None and "FASTREC_DATA" in os.environ:
        return fastrec.read_log(workloads.sequences("ml-1m")), "ML-1M"
    user_count, item_count = sizes or (6040, 3416)
    return generate_log(user_count, item_count), f"generated log with {item_count:,} items"


@pytest.mark.parametrize("name", SASREC_CASES)
def test_cuda_sasrec_step(gpu, race, report, monkeypatch, name):
    """Both steps get the same ready batches. The second row adds fastrec's batching and training loop."""
    sizes, settings, target = SASREC_CASES[name]
    log, log_name = load_log(gpu, sizes)
    options = {"preset": "paper", "split": None, "precision": "bfloat16"} | settings
    if gpu.type == "cpu":
        options |= REHEARSAL_SETTINGS
        monkeypatch.setattr(SASRecEngine, "fixed", True)
    engine = untrained(log, "sasrec", gpu, **options)
    batches = list(engine.batches(engine.parts).epoch(1))
    baseline_batches = list(map(baseline.convert_batch, batches))
    step = Step(engine.model.train(), engine.settings.lr, bfloat16=True, fixed=True)
    torch.compiler.reset()
    baseline_step = baseline.make_step(log.num_items, engine.settings, gpu)

    epochs = {
        OURS: lambda: [step([(batch, 1.0)]) for batch in batches],
        baseline.NAME: lambda: [baseline_step(batch) for batch in baseline_batches],
    }
    seconds = race(epochs[OURS], {baseline.NAME: epochs[baseline.NAME]}, 7, gpu)
    assert step.total.isfinite() and baseline_step(baseline_batches[0]).isfinite()
    label, scale = f"SASRec step, {name}, {log_name}", 1e3 / len(batches)
    meets_target = report(label, seconds, target, scale=scale)

    history = fastrec.fit(log, device=gpu, epochs=6, progress=False, **options).history
    report(f"{label}, in `fit`", seconds | {OURS: statistics.median(history.seconds[1:])}, scale=scale)
    for implementation, run_epoch in epochs.items():
        print(f"\n{label}: {implementation}\n{format_profile(run_epoch, gpu, len(batches))}")
    assert meets_target


def test_cuda_dumn_step(gpu, race, report):
    log, log_name = load_log(gpu)
    ratings = np.random.default_rng(0).choice(5, log.num_events, p=[0.06, 0.11, 0.26, 0.35, 0.22]) + 1
    frame = pd.DataFrame({"user": log.owners.numpy(), "item": log.events.values.numpy(), "rating": ratings})
    impressions = fastrec.read_log(frame, click="rating >= 4", like="rating = 5", dislike="rating = 1")
    settings = {"batch_size": 16, "max_len": 4} if gpu.type == "cpu" else {}
    seconds = measure_step_seconds(race, impressions, gpu, **settings)
    report(f"DUMN step, paper preset, {log_name}, random ratings", seconds)


def test_cuda_acf_epoch(gpu, race, report):
    log, log_name = load_log(gpu)
    components = torch.randn(log.num_items, *((49, 128) if gpu.type == "cuda" else (3, 8))).half()
    components_by_item = dict(zip(log.items.ids, components.numpy(), strict=True))
    engine = untrained(log, "acf", gpu, preset="paper", split=None, components=components_by_item)
    batches, step = engine.batches(engine.parts), Step(engine.model.train(), engine.settings.lr, False, False)
    settings = Settings.resolve("paper", model="acf")
    baselines = {
        name: plain_acf.trainer(log, components.to(gpu), settings, name == "compiled")
        for name in ("eager", "compiled")
    }
    seconds = race(lambda: [step([(batch, 1.0)]) for batch in batches.epoch(1)], baselines, 3, gpu)
    report(f"ACF epoch, paper preset, {log_name}, random components", seconds)


def test_cuda_quality(gpu):
    """Default SASRec in bfloat16 against the CPU in float32. The GPU's result is printed first."""
    assert gpu.type == "cpu" or "FASTREC_DATA" in os.environ, "set FASTREC_DATA: this test needs ML-1M"
    log, log_name = load_log(gpu)
    settings, scores = REHEARSAL_SETTINGS | {"epochs": 1} if gpu.type == "cpu" else {}, []
    torch.set_num_threads(min(len(os.sched_getaffinity(0)), 16))
    for device, precision in (gpu, "bfloat16"), ("cpu", "float32"):
        start = time.perf_counter()
        rec = fastrec.fit(log, device=device, precision=precision, progress=False, **settings)
        scores.append(rec.metrics["ndcg@10"])
        seconds = time.perf_counter() - start
        print(
            f"\n{log_name} on {device} in {precision}: NDCG@10 {scores[-1]:.4f} in {seconds:.1f} s",
            flush=True,
        )
    assert gpu.type == "cpu" or abs(scores[0] - scores[1]) <= NDCG_TOLERANCE
