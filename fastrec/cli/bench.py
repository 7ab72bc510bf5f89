"""`fastrec bench`: chooses the trials, and prints their results as they come."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fastrec import storage
from fastrec.bench import measure, show
from fastrec.bench.case import DTYPES, Case, Trial
from fastrec.bench.cases import CASES, JOBS, LAYERS, OPS
from fastrec.bench.problem import WrongResult
from fastrec.recommender import folder
from fastrec.recommender.device import choose_device
from fastrec.settings import check_choice, check_number


def describe() -> None:
    for case in CASES.values():
        shape = f"{' x '.join(case.sizes)} ({'x'.join(map(str, case.trials[0].shape))})"
        options = [
            f"{name}={'P' if about.annotation is float else '|'.join(map(str, case.choices(name))).lower()}"
            for name, about in case.options.items()
        ]
        print(f"{case.name:30}{shape}", *options, sep="  ")


def choose(
    op: str | None, shapes: list[str], options: dict[str, str], dtype: str, sweep: int, seed: int
) -> list[tuple[Case, Trial]]:
    check_choice("dtype", dtype, DTYPES)
    check_number("sweep", sweep, int, 0, 10_000)
    if op is not None and op not in CASES:
        raise ValueError(f"there is no case {op!r}; choose from {', '.join(CASES)}")
    if (shapes or options) and (op is None or sweep):
        raise ValueError("--shape and --set need an OP, and cannot go with --sweep; --list shows each OP's")
    if sweep:
        if op is not None and CASES[op].is_job:
            raise ValueError(f"--sweep is for ops and layers, and {op} is neither")
        cases = OPS + LAYERS if op is None else [CASES[op]]
        drawn = [(case, case.drawn(seed + number)) for case in cases for number in range(sweep)]
        return drawn if dtype == "float32" else [(case, replace(trial, dtype=dtype)) for case, trial in drawn]
    if op is not None:
        return [(CASES[op], CASES[op].parse(shape, options, dtype)) for shape in shapes or [""]]
    # Without OP it must be quick, and the plain attention pool takes seconds at the models' shape.
    jobs = [case for case in JOBS if case.name != "predict" and dtype == "float32"]
    trials = [(case, case.trials[case.name == "attention_pool"]) for case in OPS + LAYERS + jobs]
    return [(case, replace(trial, dtype=dtype)) for case, trial in trials]


def run(
    trials: list[tuple[Case, Trial]],
    *,
    thorough: bool,
    compiled: bool,
    device: str | None,
    threads: int | None,
    as_json: bool,
    plot: Path | None,
    overwrite: bool,
) -> bool:
    """Whether every result was right. `thorough` also times the forward pass alone, and for longer."""
    where, right = choose_device(device), True
    results: list[measure.Result] = []
    check_choice("the device's type", where.type, ("cpu", "cuda"))
    plot = plot and folder.claim_file(plot, (".png", ".svg", ".pdf"), overwrite)
    if threads is not None:
        torch.set_num_threads(check_number("threads", threads, int, 1, 1024))
    passes = [(case, trial, back) for case, trial in trials for back in case.passes[0 if thorough else -1 :]]
    width = max(len(case.label(trial, backward)) for case, trial, backward in passes)

    def line(first: str, *rest: str) -> None:
        cells = (cell.rjust(max(len(title), 8)) for cell, title in zip(rest, show.HEADER[1:], strict=True))
        print(first.ljust(width), *cells, sep="  ", file=sys.stderr if as_json else sys.stdout, flush=True)

    for case, trial, backward in passes:
        try:
            result = case.run(
                trial, where, backward=backward, compiled=compiled, seconds=1 if thorough else 0.3
            )
        except WrongResult as error:
            print(f"FAILED: {error}", file=sys.stderr)
            right = False
            continue
        if not results:  # only now, so that a shape that is refused gives one line
            print(measure.machine(where), file=sys.stderr)
            line(*show.HEADER)
        results.append(result)
        line(*show.cells(result))
        for form, note in result.notes.items():
            print(f"  {form}: {note}", file=sys.stderr)
    if as_json:
        print(json.dumps({"machine": measure.machine(where), "results": list(map(show.as_json, results))}))
    if plot and results:
        from fastrec.drawing import save  # matplotlib is slow to import

        draw, title = partial(show.plot, results=results), measure.machine(where).partition(": ")[0]
        storage.publish(plot.parent, {plot.name: partial(save, draw, title)})
    return right
