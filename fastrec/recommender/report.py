"""report.html: a run on one page, which holds no script and loads nothing."""

import math
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fastrec import __version__, storage
from fastrec.data.log import Log
from fastrec.engines.base import Engine
from fastrec.engines.ranking import RankingEngine
from fastrec.reading.summary import contents
from fastrec.reading.titles import Titles
from fastrec.recommender import folder
from fastrec.recommender.results import beaten_by, side_by_side, spelled

if TYPE_CHECKING:
    from jinja2 import Template

    from fastrec.recommender.serving import Recommender

USERS, SHOWN = 5, 5  # of the samples, and the items of each list
CANDIDATES = 2000  # for a model that scores each pair on its own
POINTS = 300  # of a curve


class Curve(NamedTuple):
    name: str
    xs: np.ndarray  # from 0 to 1
    ys: np.ndarray
    epochs: tuple[int, int]
    span: tuple[float, float]
    kept: float | None  # where the best epoch is


def write(run: Path, rec: "Recommender", engine: Engine, titles: Titles | None) -> None:
    """The model is saved by now, so a fault only costs the page."""
    try:
        (run / folder.REPORT).unlink(missing_ok=True)  # It is of another model.
        page = _template().render(_facts(rec, engine, titles)).encode(errors="replace")
        storage.publish(run, {folder.REPORT: lambda file: file.write_bytes(page)})
    except Exception as error:
        warnings.warn(f"{run} is saved, but without {folder.REPORT}: {error!r}", stacklevel=3)


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # Serving does not need it.

    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    pages = Environment(loader=PackageLoader("fastrec.recommender", "."), autoescape=True, **options)
    return pages.get_template("report.html.jinja")


def _facts(rec: "Recommender", engine: Engine, titles: Titles | None) -> dict[str, Any]:
    log, goal = engine.stored, f"valid_{engine.goal}"
    best = int(rec.history.epoch.iloc[rec.history[goal].argmax()]) if goal in rec.history else None
    table = side_by_side(rec.metrics, rec.settings.model).map(spelled)
    return {
        "version": __version__,
        "settings": rec.settings.own(),
        "data": {} if log is None else _data(log, engine),
        "rankers": list(table.columns),
        "metrics": list(table.itertuples()),
        "beaten_by": beaten_by(rec.metrics, engine.goal),
        "epochs": len(rec.history),
        "seconds": rec.history.seconds.sum() if len(rec.history) else 0,
        "goal": engine.goal,
        "best": best,
        "curves": [
            _curve(rec.history, name, best)
            for name in rec.history.columns.drop(["epoch", "seconds"], errors="ignore")
            if np.isfinite(rec.history[name].astype(float)).any()
        ],
        "features": rec.features.to_numpy().tolist(),
        **({"samples": []} if log is None else _samples(rec, engine, titles)),
    }


def _data(log: Log, engine: Engine) -> dict[str, str]:
    sizes = (int(part.lengths.sum()) for part in engine.parts)
    return contents(log) | {"split": "{:,} events train, {:,} validate and {:,} test".format(*sizes)}


def _curve(history: pd.DataFrame, name: str, best: int | None) -> Curve:
    epochs, values = history.epoch.to_numpy(), history[name].to_numpy(float)
    (rows,) = np.isfinite(values).nonzero()
    rows = np.union1d(rows[:: math.ceil(len(rows) / POINTS)], rows[-1:])
    first, last, low, high = int(epochs[0]), int(epochs[-1]), values[rows].min(), values[rows].max()
    kept = None if best is None else float(_scaled(np.array(best), first, last))
    xs, ys = _scaled(epochs[rows], first, last), _scaled(values[rows], low, high)
    return Curve(name.replace("valid_", "validation "), xs, ys, (first, last), (low, high), kept)


def _scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (values - low) / (high - low) if high > low else np.full(values.shape, 0.5)


def _samples(rec: "Recommender", engine: Engine, titles: Titles | None) -> dict[str, Any]:
    """Users from short histories to long ones, with their latest picks and their best items."""
    log, counts = engine.log, engine.trained.popularity
    places = ((torch.arange(USERS) + 0.5) / USERS * log.num_users).long().unique()
    users = log.events.lengths.argsort(stable=True)[places].tolist()
    limited = not isinstance(engine, RankingEngine) and len(counts) > CANDIDATES
    candidates = log.items.decode(counts.topk(CANDIDATES).indices.numpy()) if limited else None
    best = rec.recommend(names := log.users.decode(np.array(users)), k=SHOWN, candidates=candidates)

    def titled(ids: np.ndarray) -> list[tuple[Any, str]]:
        return list(zip(ids, [""] * len(ids) if titles is None else titles.of(ids), strict=True))

    samples = []
    for user, name in zip(users, names, strict=True):
        own = slice(*log.events.offsets[user : user + 2].tolist())
        picks = log.events.values[own]
        picks = picks if log.feedback is None else picks[log.feedback[own, 0]]
        latest = log.items.decode(picks[-SHOWN:].flip(0).numpy())
        theirs = best.item_id[best.user_id == name].to_numpy()
        samples.append((name, len(picks), titled(latest), titled(theirs)))
    picks_are = "events" if log.feedback is None else "clicks"
    return {"samples": samples, "picks": picks_are, "candidates": CANDIDATES * limited}
