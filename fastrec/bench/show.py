"""Results as rows of a table, as JSON and as a plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastrec.bench.measure import OURS, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADER = ("case", "time", "memory", "vs eager", "vs compiled", "of roofline")
COLOURS = {"eager": "#2a78d6", "compiled": "#eb6834"}


def duration(seconds: float) -> str:
    scale, unit = next((s for s in [(1, "s"), (1e3, "ms")] if seconds * s[0] >= 0.9995), (1e6, "us"))
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def size(count: float | None) -> str:
    """Resident memory is not known to less than a megabyte."""
    return "" if count is None else "<1 MB" if count < 1e6 else f"{count / 1e6:,.0f} MB"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}x"


def cells(result: Result) -> tuple[str, ...]:
    share, ratios = "" if result.share is None else f"{result.share:.0%}", map(result.ratio, COLOURS)
    return (
        result.case,
        duration(result.seconds[OURS]),
        size(result.memory.get(OURS)),
        *map(times, ratios),
        share,
    )


def as_json(result: Result) -> dict[str, Any]:
    forms = {
        form: {
            "seconds": seconds,
            "warm_up_seconds": result.warm_up.get(form),
            "bytes": result.memory.get(form),
        }
        for form, seconds in result.seconds.items()
    }
    ratios = {f"vs_{kind}": result.ratio(kind) for kind in COLOURS}
    summary = {"case": result.case, **forms[OURS], **ratios, "roofline_share": result.share}
    return summary | {"rivals": {form: forms[form] for form in forms if form != OURS}, "notes": result.notes}


def plot(figure: "Figure", results: Sequence[Result]) -> None:
    """Bars of the ratios, from 1x on a logarithmic axis. Where nothing has a rival, of the times."""
    results = [result for result in results if result.best()] or results
    figure.set_size_inches(10, 1.4 + 0.36 * len(results))
    axes, kinds = figure.add_subplot(), [k for k in COLOURS if any(r.ratio(k) for r in results)]
    for number, kind in enumerate(kinds):
        ratios, height = [r.ratio(kind) for r in results], 0.8 / len(kinds)
        places = [row - 0.4 + height * (number + 0.5) for row in range(len(results))]
        lengths = [math.log2(ratio or 1) for ratio in ratios]
        bars = axes.barh(places, lengths, 0.9 * height, color=COLOURS[kind], label=kind)
        axes.bar_label(bars, list(map(times, ratios)), padding=2, fontsize="x-small")
    if kinds:
        axes.axvline(0, color="black", linewidth=0.8)
        axes.xaxis.set_major_formatter(lambda power, _: f"{2**power:.3g}x")
        axes.use_sticky_edges = False
        figure.legend(loc="outside lower right", ncols=2, frameon=False)
    else:
        seconds = [r.seconds[OURS] for r in results]
        axes.bar_label(axes.barh(range(len(results)), seconds), list(map(duration, seconds)), padding=2)
    axes.set_yticks(range(len(results)), [r.case for r in results], fontsize="small")
    axes.set(xlabel="times as fast as PyTorch" if kinds else "seconds", ylim=(len(results) - 0.5, -0.5))
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
