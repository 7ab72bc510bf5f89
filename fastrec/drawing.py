"""Draws the weights that `explain` returns."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

BARS = 20  # the heaviest of a panel
PANEL = 3.4, 4.2  # inches
HEAT_MAPS, ACROSS = 6, 3  # in all, and side by side


def save(draw: Callable[[Figure], None], title: str, path: Path) -> None:
    """A figure of its own, not pyplot's, so that threads and the caller's plots are left alone."""
    figure = Figure(layout="constrained")
    draw(figure)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)


def panels(figure: Figure, weights: pd.DataFrame) -> None:
    """A row for each part, and a panel for each of its groups."""
    parts = [list(part.groupby("group", sort=False)) for _, part in weights.groupby("part", sort=False)]
    columns = max(map(len, parts), default=1)
    figure.set_size_inches(PANEL[0] * max(columns, 1.5), PANEL[1] * max(len(parts), 1))
    for row, groups in enumerate(parts):
        for column, (group, rows) in enumerate(groups):
            axes = figure.add_subplot(len(parts), columns, row * columns + column + 1)
            part = rows.part.iloc[0]
            {"slots": _slots, "average": _map}.get(part, _bars)(axes, rows)
            axes.set_title(f"{part}: {group}", fontsize="medium")


def _bars(axes: Axes, rows: pd.DataFrame) -> None:
    shown = rows.nlargest(BARS, "weight").sort_values("position", ascending=False)
    labels = [f"{_label(item)} ({back})" for item, back in zip(shown.item_id, shown.position, strict=True)]
    axes.barh(range(len(shown)), shown.weight)
    axes.set_yticks(range(len(shown)), labels, fontsize="small", parse_math=False)
    axes.set(xlabel="weight", ylabel="item (steps back)", ylim=(max(len(shown), 5) - 0.5, -0.5))


def _label(name: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(name)[:24])


def _slots(axes: Axes, rows: pd.DataFrame) -> None:
    axes.stairs(rows.weight, np.arange(len(rows) + 1) - 0.5, fill=True)
    axes.set(xlabel="slot", ylabel="weight of the read")


def _map(axes: Axes, rows: pd.DataFrame) -> None:
    grid = rows.pivot(index="query", columns="position", values="weight").sort_index().sort_index(axis=1)
    axes.figure.colorbar(axes.imshow(grid, vmin=0), orientation="horizontal", label="mean weight")
    axes.set(xlabel="attended position (steps back)", ylabel="attending position (steps back)")
    axes.locator_params(integer=True)
    axes.invert_xaxis()
    axes.invert_yaxis()


class Heat(NamedTuple):
    name: object
    caption: str
    weights: np.ndarray  # [components]
    columns: int  # of a grid of regions, or 0 for frames, which are laid out in reading order
    seen: np.ndarray | None  # the picture [height, width, 3], or the frames [count, height, width, 3]


def heat_maps(figure: Figure, items: pd.DataFrame, heats: list[Heat]) -> None:
    """ACF's weights: the past items that mattered, and a heat map over the components of each."""
    figure.set_size_inches(11 if heats else 5, 5.6)
    halves: Any = figure.subfigures(1, 2, width_ratios=(1, 2.4)) if heats else (figure, figure)
    left, right = halves
    _bars(axes := left.add_subplot(), items)
    axes.set_title("past items", fontsize="medium")
    # One scale for all, on which a mean would be 1 everywhere.
    scale = Normalize(0, max([2, *(heat.weights.max() * len(heat.weights) for heat in heats)]))
    across = min(len(heats), ACROSS)
    for place, heat in enumerate(heats, 1):
        _heat(right.add_subplot(-(-len(heats) // across), across, place), heat, scale)
    if heats:
        right.colorbar(right.axes[0].images[-1], ax=right.axes, label="weight / mean weight", shrink=0.8)


def _heat(axes: Axes, heat: Heat, scale: Normalize) -> None:
    count, picture = len(heat.weights), heat.seen
    columns = heat.columns or math.ceil(count**0.5)
    rows = -(-count // columns)
    grid = np.append(heat.weights * count, [np.nan] * (rows * columns - count)).reshape(rows, columns)
    if picture is not None and picture.ndim == 4:
        frames = np.pad(picture, [(0, rows * columns - count), (2, 2), (2, 2), (0, 0)], constant_values=255)
        picture = np.vstack([np.hstack(list(row)) for row in np.split(frames, rows)])
    height, width = grid.shape if picture is None else picture.shape[:2]
    if picture is not None:
        axes.imshow(picture, extent=(0, width, height, 0))
    alpha = 1 if picture is None else 0.55
    axes.imshow(grid, "inferno", scale, alpha=alpha, extent=(0, width, height, 0), interpolation="nearest")
    axes.set_title(f"{_label(heat.name)}\n{heat.caption}", fontsize="small", parse_math=False)
    axes.set_axis_off()
