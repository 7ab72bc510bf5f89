"""Each job of each model, from Python and the command line, and on a log that is ten times as large."""

from dataclasses import replace

import pytest
import torch

from fastrec.bench.cases import JOBS
from fastrec.bench.measure import OURS

AXES = ("users", "items", "events")  # a job's sizes; more events make the histories longer
LEAST = 8e6  # bytes. Below this, the allocator decides a peak.


def run_all(model, via, axis=None):
    """The jobs that this model has, on one log."""
    for case in JOBS:
        if ("model" in case.options or model == "dumn") and ("via" in case.options or via == "python"):
            trial = case.trials[0]
            shape = tuple(n * 10 if name == axis else n for n, name in zip(trial.shape, AXES, strict=True))
            options = {
                name: value for name, value in [("model", model), ("via", via)] if name in case.options
            }
            result = case.run(replace(trial, shape=shape, options=options), torch.device("cpu"), seconds=0.3)
            yield replace(result, case=f"{model}: {case.name}: {axis or via}")


@pytest.mark.parametrize("model", ["sasrec", "dumn", "acf"])
def test_cpu_python(record, report, model):
    base = list(run_all(model, "python"))
    larger = [pair for axis in AXES for pair in zip(base, run_all(model, "python", axis), strict=True)]
    record("jobs", *base, *(result for _, result in larger))
    met = []
    for small, large in larger:
        limits = {OURS: large.seconds[OURS], "12 times the tenth": 12 * small.seconds[OURS]}
        met.append(report(f"{large.case} x 10", limits, 1))
        if large.memory:
            limits = {OURS: large.memory[OURS], "12 times the tenth": 12 * max(small.memory[OURS], LEAST)}
            met.append(report(f"{large.case} x 10, memory", limits, 1, unit="MB", scale=1e-6))
    assert all(met)


@pytest.mark.parametrize("model", ["sasrec", "dumn", "acf"])
def test_cpu_command(record, model):
    """A command that fails, or prints a wrong result, raises."""
    record("jobs", *run_all(model, "command"))
