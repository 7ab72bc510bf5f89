"""The smoke stage of `make gpu-check`: each kernel against its reference, and each model from end to end.

Compilation takes most of the time, so the tasks run in parallel processes. Each prints a line when it ends.
"""

import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch

import fastrec
from fastrec.data.synthetic import binge_log, feed_log
from fastrec.ops import dispatch, self_check
from fastrec.ops.examples import EXAMPLES

FLOAT32_OPS = ("embed", "gather_dot", "layer_norm", "pair_bce", "adam")
TORCH_OPS = ("dot_pool", "linear", "topk")  # They have no GPU kernel.
MAX_WORKERS = 12
MAX_CACHED_CHECK_SECONDS = 0.05


def check_kernel(op: str, dtype: torch.dtype, device: torch.device) -> str:
    if failure := self_check.check_kernel(op, device, dtype, True, {}):
        raise AssertionError(failure.reason)
    return ""


def check_model(model: str, device: torch.device) -> str:
    """Trains and evaluates, then compares the recommendations with those of the same run on the CPU."""
    is_rehearsal = device.type == "cpu"
    options = {"epochs": 1 if is_rehearsal else 3, "max_len": 8 if is_rehearsal else 30}
    if model == "dumn":
        feedback = {"click": "clicked", "like": "event = like", "dislike": "event = hide"}
        log = fastrec.read_log(feed_log(2 if is_rehearsal else 100), **feedback)
    else:
        log = fastrec.read_log(binge_log(4 if is_rehearsal else 1000, seasons=2, episodes=10))
    if model == "acf":
        generator = np.random.default_rng(0)
        components = {item: generator.normal(size=(3, 16)).astype("float32") for item in log.items.ids}
        options = {"epochs": options["epochs"], "components": components}
    if is_rehearsal:
        options |= {"dim": 8} | ({} if model == "dumn" else {"batch_size": 4})
        options |= {"sasrec": {"blocks": 1, "heads": 1, "precision": "float32"}, "dumn": {"heads": 1}}.get(
            model, {}
        )
    with tempfile.TemporaryDirectory() as run_directory:
        rec = fastrec.fit(log, model, out=run_directory, device=device, progress=False, **options)
        users = list(log.users.ids[:2])
        actual = fastrec.load(run_directory, device).recommend(users, k=5)
        with fastrec.backend("auto"):
            expected = fastrec.load(run_directory, "cpu").recommend(users, k=5)
    np.testing.assert_allclose(actual.score, expected.score, rtol=1e-3, atol=1e-3)
    losses, metric = rec.history.loss.tolist(), "auc" if model == "dumn" else "ndcg@10"
    assert np.isfinite(losses).all() and (is_rehearsal or losses[-1] < losses[0]), losses
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}, {metric} {rec.metrics[metric]:.3f}"


def time_cached_check(device: torch.device) -> str:
    """Times what a new process pays for a variant that has been checked before."""
    x = torch.ones(1, device=device)
    assert self_check.is_verified("dropout", x)
    self_check.forget_results()
    start = time.perf_counter()
    assert self_check.is_verified("dropout", x)
    seconds = time.perf_counter() - start
    assert seconds < MAX_CACHED_CHECK_SECONDS, seconds
    return f"{seconds * 1e3:.1f} ms"


def run_task(task: Callable[[torch.device], str], is_rehearsal: bool) -> tuple[bool, str]:
    """Returns whether `task` passed, and its report."""
    warnings.filterwarnings("error", "fastrec's kernel")
    start = time.perf_counter()
    try:
        with fastrec.backend("triton" if is_rehearsal else "auto"):
            passed, report = True, task(torch.device("cpu" if is_rehearsal else "cuda:0"))
    except Exception:
        passed, report = False, traceback.format_exc()
    return passed, f"{'ok' if passed else 'FAILED'} in {time.perf_counter() - start:.1f} s {report}"


def main(is_rehearsal: bool) -> bool:
    """Returns whether all tasks passed."""
    print(f"torch {torch.__version__}; CUDA kernels {dispatch.CUDA_STATE}", flush=True)
    # The interpreter's bfloat16 products are wrong, and GPUs before sm_80 have none.
    has_bfloat16 = not is_rehearsal and torch.cuda.get_device_capability() >= (8, 0)
    dtypes = torch.bfloat16 if has_bfloat16 else torch.float16, torch.float32
    tasks = {model: partial(check_model, model) for model in ("sasrec", "dumn", "acf")}
    for op in (op for op in EXAMPLES if op not in TORCH_OPS):
        for dtype in dtypes[op in FLOAT32_OPS :]:
            tasks[f"{op}, {dtype}"] = partial(check_kernel, op, dtype)
    tasks["cached self-check"] = time_cached_check
    all_passed = dispatch.CUDA is not None or is_rehearsal  # Otherwise the references would pass for them.
    worker_count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as executor:
        names = {executor.submit(run_task, task, is_rehearsal): name for name, task in tasks.items()}
        for future in as_completed(names):
            passed, report = future.result()
            all_passed &= passed
            print(f"{names[future]}: {report}", flush=True)
    return all_passed


if __name__ == "__main__":
    sys.exit(not main("--rehearse" in sys.argv))
