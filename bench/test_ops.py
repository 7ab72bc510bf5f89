"""Every op and layer of the list: at its own shapes, at the edges, and at shapes that are drawn at random."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fastrec.bench import measure
from fastrec.bench.cases import LAYERS, OPS
from fastrec.bench.measure import OURS
from tests import calls

CPU = torch.device("cpu")
LEANER = {"linear_cross_entropy": 10, "attention_pool": 4}  # than plain eager, at the models' shapes
each_case = pytest.mark.parametrize("case", OPS + LAYERS, ids=lambda case: case.name)


def each_trial(kind):
    pairs = [(case, trial) for case in OPS + LAYERS for trial in getattr(case, kind)]
    return pytest.mark.parametrize(("case", "trial"), pairs, ids=[c.label(t, True) for c, t in pairs])


def judge(report, name, result, trial):
    name += f" ({result.share:.0%} of the roofline)"
    seconds = result.seconds
    if trial.among:
        seconds = {form: seconds[form] for form in (OURS, trial.among)}
    met = report(name, seconds, trial.target or (2 if trial.model else None))
    assert met or not trial.target
    assert not trial.model or result.near_limit


@each_trial("trials")
def test_cpu(record, report, case, trial):
    result = case.run(trial, CPU, compiled=True, seconds=0.7)
    record("ops" if case in OPS else "layers", result)
    assert not result.notes
    if trial.model and case.name in LEANER and result.memory:
        options = {"unit": "MB", "scale": 1e-6}
        peaks = {form: result.memory[form] for form in (OURS, "eager")}
        assert report(f"memory of {result.case}", peaks, LEANER[case.name], **options)
    judge(report, result.case, result, trial)


@each_trial("gpu")
def test_cuda(gpu, record, report, case, trial):
    if is_rehearsal := gpu.type == "cpu":
        trial = replace(trial, shape=tuple(min(size, 16) for size in trial.shape), model=False)
    record("gpu", result := case.run(trial, gpu, compiled=not is_rehearsal, seconds=0.2))
    print(*result.notes.items(), sep="\n")
    judge(report, f"GPU {result.case}", result, trial)


def against_eager(run):
    """The result of run(seconds=) with its fastest rival alone. A longer look at a loss rules out noise."""
    result = run(seconds=0.02)
    if result.excess > 1:
        result = run(seconds=min(max(20 * result.seconds[OURS], 0.1), 1))
    samples = {form: result.samples[form] for form in (OURS, result.best("eager"))}
    return replace(result, samples=samples, warm_up={}, notes={})


def never_slower(results):
    slow = [f"{r.case}: {r.seconds[OURS] * 1e6:.0f} us, {r.ratio():.2f}x" for r in results if r.excess > 1]
    assert not slow, "\n".join(slow)


def both_passes(case, trials):
    runs = [partial(case.run, t, CPU, backward=back, full=False) for t in trials for back in case.passes]
    return list(map(against_eager, runs))


@each_case
def test_cpu_edges(record, case):
    record("edges", *(results := both_passes(case, case.edges())))
    never_slower(results)


def summarise(record, report, name, results):
    """Keeps the median, the best and all that pass the limit, with the counts of calls and of those."""
    results.sort(key=measure.Result.ratio)
    closest = max(results, key=lambda result: result.excess)
    picks = {"median": results[len(results) // 2], "best": results[-1], "worst": closest}
    for which, result in picks.items():
        report(f"sweep of {len(results)} calls, {name}, {which}", result.seconds, unit="us", scale=1e6)
    misses = [result for result in results if result.excess > 1]
    counts = {OURS: f"{len(results)} {len(misses)}"}
    record("sweep", *(replace(picks[k], case=f"{name}: {k}", notes=counts) for k in ("median", "best")))
    record("misses", *misses)
    never_slower(results)


@each_case
def test_cpu_sweep(record, report, request, case):
    first, draws = map(request.config.getoption, ("--first-seed", "--draws"))
    summarise(record, report, case.name, both_passes(case, map(case.drawn, range(first, first + draws))))


@pytest.mark.parametrize("kind", calls.KINDS)
def test_cpu_sweep_of_arguments(record, report, request, kind):
    """The drop-in layers with every mask, layout and option: the calls whose results the tests compare."""

    def run(call, grad, seconds):
        forms = {OURS: call.ours, "eager": call.theirs}
        timers = {form: measure.timer(partial(call.run, function, grad)) for form, function in forms.items()}
        return measure.race(f"{call.name} grad={grad}", timers, 3, seconds)

    results, first = [], request.config.getoption("--first-seed")
    for seed in range(first, first + 80):
        call = calls.case(kind, seed, 1 << 28, (0.0, 0.1, 0.1) if kind == "dropout" else (0.0, 0.0, 0.1))
        results += [against_eager(partial(run, call, grad)) for grad in (False, True)]
    summarise(record, report, f"drop-in {kind}, any arguments", results)
