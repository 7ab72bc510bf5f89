"""Kills training with SIGKILL at random moments, and resumes it: `make kills`.

Each run must end bit for bit as the unbroken one. A checkpoint follows every step, so many kills hit one.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import torch

import fastrec
from tests.trainings import CASES, assert_same, fit

KILLS = 3  # of each run


def train(case: str, out: Path) -> None:
    torch.set_num_threads(1)
    fit(case, epochs=6, patience=6, out=out, resume=True, checkpoint_every=0)


def trial(runs: int, folder: Path, cases: tuple[str, ...] = tuple(CASES)) -> Counter[str]:
    """-> when the kills came."""
    context, draw, moments = multiprocessing.get_context("forkserver"), random.Random(0), Counter[str]()
    context.set_forkserver_preload(["tests.trainings"])

    def attempt(case: str, out: Path, seconds: float | None) -> float:
        """-> the seconds until the model was written."""
        (out / "metrics.jsonl").unlink(missing_ok=True)
        (process := context.Process(target=train, args=(case, out))).start()
        while process.is_alive() and not (out / "metrics.jsonl").exists():
            time.sleep(0.002)
        start = time.time()
        process.join(seconds)
        process.kill()
        process.join()
        if process.exitcode > 0:
            raise RuntimeError(f"{case} could not go on in {out}")
        if seconds is None:
            return (out / "model.safetensors").stat().st_mtime - start
        saving = any(out.rglob(".partial-*"))
        moments[
            "while saving" if saving else "after" if (out / "model.safetensors").exists() else "in training"
        ] += 1
        return seconds

    lasts = {case: attempt(case, folder / case, None) for case in cases[:runs]}
    for run, case in enumerate(islice(cycle(cases), runs)):
        out, shares = folder / str(run), sorted(draw.uniform(0, 1.1) for _ in range(KILLS))
        for before, share in zip([0, *shares], shares, strict=False):
            attempt(case, out, (share - before) * lasts[case])
        attempt(case, out, None)
        assert_same(fastrec.load(out, "cpu"), fastrec.load(folder / case, "cpu"))
        assert not any(out.rglob(".partial-*"))
    return moments


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        moments = trial(runs := int(sys.argv[1]), Path(name))
    print(f"all {runs} runs ended bit for bit as the unbroken ones; kills: {dict(moments)}")
