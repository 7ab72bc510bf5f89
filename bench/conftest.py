"""Collects results, for pytest-benchmark's saved runs, a CSV, and a table of ratios beside their targets."""

from functools import cache
from pathlib import Path

import pytest
import torch

from bench import figures
from fastrec.bench import measure
from fastrec.bench.measure import OURS
from fastrec.ops import self_check

HEADER = ("case", "fastrec", "best rival", "its figure", "ratio", "target")
rows: list[tuple[str, ...]] = []


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the table of ratios to this file")
    parser.addoption("--csv", type=Path, help="put the results into this file, in place of older ones")
    parser.addoption("--rehearse", action="store_true", help="run the GPU benchmarks on a CPU, at tiny sizes")
    parser.addoption("--first-seed", type=int, default=0, help="draws other calls for the sweeps")
    parser.addoption("--draws", type=int, default=24, help="calls of each op in the sweep")
    parser.addoption(
        "--turn", type=float, default=1.0, help="about the seconds of a rival's share of an epoch"
    )


def pytest_configure():
    torch.set_num_threads(2)


def save_samples(benchmark, result):
    """pytest-benchmark cannot let rivals take turns, so it is handed the samples of a finished race."""
    if benchmark.stats is None and not benchmark.disabled:
        benchmark._mode, stats = "race", benchmark._make_stats(1)
        for seconds in result.samples[OURS]:
            stats.update(seconds)
        benchmark.extra_info.update(seconds=result.seconds, warm_up=result.warm_up, bytes=result.memory)


@pytest.fixture
def race(benchmark):
    """race(ours, rivals, rounds) -> median seconds by name, ours as "fastrec". One warm-up is left out."""

    def run(ours, rivals, rounds, device=None):
        timers = {name: measure.timer(call, device) for name, call in {**rivals, OURS: ours}.items()}
        save_samples(benchmark, result := measure.race("", timers, rounds))
        return result.seconds

    return run


@pytest.fixture
def gpu(request):
    """The device of the GPU benchmarks, which is the CPU in a rehearsal."""
    device = torch.device("cpu" if request.config.getoption("--rehearse") else "cuda:0")
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    self_check.forget_results()
    yield device
    assert not self_check.has_failed(device), "a kernel failed its self-check, so its reference was timed"


@pytest.fixture
def report(request):
    """report(case, figures, target) adds a row against the best rival, and says whether it met the target."""

    def add(case, figures, target=None, *, among="", unit="ms", scale=1e3):
        best = min((name for name in figures if name != OURS and among in name), key=figures.get)
        ratio = figures[best] / max(figures[OURS], 1e-30)
        ours, theirs = (f"{float(f'{figures[name] * scale:.3g}'):g} {unit}" for name in (OURS, best))
        rows.append((case, ours, best, theirs, f"{ratio:.2f}x", f"{target}x" if target else ""))
        if path := request.config.getoption("--table"):  # After each row, in case the run is interrupted.
            path.write_text(format_table())
        return ratio >= (target or 0) or request.config.getoption("--rehearse")

    return add


@pytest.fixture
def record(benchmark, request):
    """record(table, *results) keeps them for a table of docs/benchmarks.md."""

    def add(table, *results):
        for result in results[:1]:
            save_samples(benchmark, result)
        if path := request.config.getoption("--csv"):
            figures.update(path, table, results)

    return add


@cache
def describe_machine(device):
    return measure.machine(torch.device(device))


def format_table():
    machines = map(describe_machine, ["cpu", *["cuda"] * torch.cuda.is_available()])
    return "\n".join([*machines, "", figures.markdown(HEADER, rows), ""])


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write(format_table())
    if path := config.getoption("--csv"):
        figures.update(path, "machine", [measure.Result("cpu", notes={OURS: describe_machine("cpu")})])
