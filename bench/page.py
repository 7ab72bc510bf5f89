"""Rewrites the tables of docs/benchmarks.md and the README's chart from the CSV: python -m bench.page

A table stands between `<!-- NAME -->` and `<!-- end -->`, and the function of that name here makes it.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from bench import figures
from bench.figures import markdown
from fastrec.bench import show
from fastrec.bench.cases import CASES, LAYERS, OPS
from fastrec.bench.measure import OURS, Result
from fastrec.bench.show import duration, size, times

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CSV, CHART = PAGE.with_suffix(".csv"), PAGE.with_suffix(".png")
Tables = dict[str, list[Result]]


def _by_form(results: list[Result], cell: Callable[[Result, str], str]) -> str:
    """A column for each case. Of forms that differ only in their batch size, the fastest stands for all."""
    forms = dict.fromkeys(form.partition(", batches")[0] for result in results for form in result.samples)
    rows = [
        [form, *(cell(r, form if form in r.samples else r.best(form)) for r in results)] for form in forms
    ]
    return markdown(["", *(result.case for result in results)], [row for row in rows if any(row[1:])])


def _against_ours(result: Result, form: str) -> str:
    if form == OURS:
        return f"**{duration(result.seconds[OURS])}**"
    ratio = times(result.seconds[form] / result.seconds[OURS])
    share = f" ({result.notes[form]})" if form in result.notes else ""
    return f"{duration(result.seconds[form])}, {f'**{ratio}**' if form == result.best() else ratio}{share}"


def machine(tables: Tables) -> str:
    return "\n".join(f"{result.notes[OURS]}." for result in tables["machine"])


def epochs(tables: Tables) -> str:
    return _by_form(tables["epochs"], _against_ours)


def peaks(tables: Tables) -> str:
    return _by_form(tables["epochs"], lambda result, form: size(result.memory.get(form)))


def ladder(tables: Tables) -> str:
    def cell(result: Result, form: str) -> str:
        forms, seconds = list(result.seconds), result.seconds
        gain = f", {times(seconds[forms[at - 1]] / seconds[form])}" if (at := forms.index(form)) else ""
        return duration(seconds[form]) + gain

    top = "+ with BCE, the whole step as one kernel"
    return _by_form(tables["ladder"], cell).replace(f"| {OURS} |", f"| {top} |")


def serving(tables: Tables) -> str:
    return _by_form(tables["serving"], _against_ours)


def _duels(results: list[Result]) -> str:
    rows = []
    for r in results:
        rival = r.best()
        theirs = [rival, duration(r.seconds[rival]), size(r.memory.get(rival))] if rival else [""] * 3
        rows.append([r.case, duration(r.seconds[OURS]), size(r.memory.get(OURS)), *theirs, times(r.ratio())])
    columns = zip(
        ["case", "time", "memory", "best rival", "its time", "its memory", "ratio"], *rows, strict=True
    )
    header, *rows = zip(*(column for column in columns if any(column[1:]) or not rows), strict=True)
    return markdown(header, rows)


def models(tables: Tables) -> str:
    return _duels(tables["models"])


def rectools(tables: Tables) -> str:
    return _duels(tables["rectools"])


def _listed(results: list[Result]) -> str:
    goals = {case.label(trial, True) for case in CASES.values() for trial in case.trials if trial.model}
    rows = []
    for r in results:
        name, time, memory, *rest = show.cells(r)
        leanest = min((peak for form, peak in r.memory.items() if form != OURS), default=None)
        goal = "" if name not in goals else "met" if r.near_limit else "**missed**"
        rows.append([name, time, *rest, memory, size(leanest), goal])
    return markdown([*show.HEADER[:2], *show.HEADER[3:], "memory", "leanest rival's", "goal"], rows)


def ops(tables: Tables) -> str:
    return _listed(tables["ops"])


def layers(tables: Tables) -> str:
    return _listed(tables["layers"])


def edges(tables: Tables) -> str:
    found, rows = {result.case: times(result.ratio()) for result in tables["edges"]}, []
    for case in OPS + LAYERS:
        cells = [[found.get(case.label(trial, back), "") for back in case.passes] for trial in case.edges()]
        rows.append([case.name, *(" / ".join(cells[column]) for column in (0, 3, 4, 5, 6))])
    return markdown(["", "one row", "odd sizes", "in bfloat16", "in float16", "beyond the cache"], rows)


def _grouped(results: list[Result]) -> dict[str, dict[str, Result]]:
    groups: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in results:
        name, _, part = result.case.rpartition(": ")
        groups[name][part] = result
    return groups


def _both(result: Result) -> str:
    return f"{duration(result.seconds[OURS])} against {duration(result.seconds[result.best()])}"


def sweep(tables: Tables) -> str:
    rows = [
        [
            name,
            *picks["best"].notes[OURS].split(),
            times(picks["median"].ratio()),
            times(picks["best"].ratio()),
        ]
        for name, picks in _grouped(tables["sweep"]).items()
    ]
    return markdown(["", "calls", "past the limit", "median", "best"], rows)


def losses(tables: Tables) -> str:
    groups = defaultdict(list)
    for result in tables["edges"] + tables["misses"]:
        if result.excess > 1:
            groups[result.case.split()[0]].append(result)
    worst = [(max(group, key=lambda r: r.excess), len(group)) for group in groups.values()]
    rows = [[r.case, _both(r), times(r.ratio()), str(count)] for r, count in worst]
    return markdown(["the worst call", "its time", "ratio", "such calls"], rows)


def jobs(tables: Tables) -> str:
    def cell(result: Result | None) -> str:
        return f"{duration(result.seconds[OURS])}, {size(result.memory.get(OURS))}" if result else ""

    def growth(small: Result, large: Result) -> str:
        return f"{large.seconds[OURS] / small.seconds[OURS]:.1f}x, {size(large.memory.get(OURS))}"

    axes, rows = ("users", "items", "events"), []
    for name, own in _grouped(tables["jobs"]).items():
        python = own["python"]
        rows.append(
            [name, cell(python), cell(own.get("command")), *(growth(python, own[axis]) for axis in axes)]
        )
    return markdown(["", "Python", "command line", *(f"10x the {axis}" for axis in axes)], rows)


def filled(page: str, tables: Tables) -> str:
    def table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{globals()[match[1]](tables)}\n\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", table, page, flags=re.S)


def chart(tables: Tables) -> Figure:
    """Each library at its fastest."""
    panels = {f"an epoch, {r.case if ',' in r.case else f'{r.case}, BCE'}": r for r in tables["epochs"]}
    panels |= {f"top 10, {r.case}": r for r in tables["serving"]}
    names = {OURS: OURS, "plain": "plain PyTorch", "RePlay": "RePlay", "RecTools": "RecTools"}
    figure = Figure((10.5, 4.2), layout="constrained")
    grid = figure.add_gridspec(2, 3, hspace=0.12)
    for number, (title, result) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[number % 2, number // 2])
        forms = {
            name: form for key, name in names.items() if (form := OURS if key == OURS else result.best(key))
        }
        ours, *theirs = seconds = [result.seconds[form] for form in forms.values()]
        bars = axes.barh(
            list(forms), seconds, 0.65, color=[show.COLOURS["eager"], *["#b4b2ab"] * len(theirs)]
        )
        labels = [duration(ours), *(f"{duration(time)} ({times(time / ours)})" for time in theirs)]
        axes.bar_label(bars, labels, padding=3, fontsize="small")
        axes.set(xlim=(0, 1.6 * max(seconds)), ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("SASRec on two CPU cores, each library at its fastest. Shorter is better.")
    return figure


if __name__ == "__main__":
    results = figures.read(CSV)
    PAGE.write_text(filled(PAGE.read_text(), results))
    chart(results).savefig(CHART, dpi=100)
