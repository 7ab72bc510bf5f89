"""Training further: what a new run takes from an older one."""

import os
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastrec.data.log import Log
from fastrec.data.merge import merged, reach
from fastrec.data.split import Split, split_log
from fastrec.engines.base import LEARNED, Engine, Trained
from fastrec.reading.log import read_like
from fastrec.recommender import folder, modelfile
from fastrec.recommender.loading import load
from fastrec.recommender.serving import Recommender
from fastrec.settings import MODELS, Settings
from fastrec.storage import as_path

# They decide what the weights are or mean, or which of the old ids there are.
FIXED = {
    "model", "dim", "blocks", "heads", "max_len", "expansion", "decay", "separate_output", "user_embedding",
    "self_attention", "pooling", "purification", "memory", "slots", "slot_width", "controller", "standardise",
    "gates", "matching", "counts", "attention_dim", "item_pool", "component_pool",
    "min_user_events", "min_item_events",
}  # fmt: skip
OWN_MODULE = (
    "start= cannot grow a module of your own for new items; build one for the whole log, copy the rows of"
    " the old ids into it, and fit that"
)
EFFORT = 0.3  # of the epochs that training anew would spend on the new events, or on its patience
ANEW = "epochs_anew"  # in the notes: the most epochs of the first run, by which each later one is measured


class Further:
    """`start` is only read, so it may go on serving."""

    def __init__(self, start: Any, out: folder.Where | None) -> None:
        if isinstance(start, str | os.PathLike):
            _check_apart(start, out)
            _described(start)
            start = load(start, "cpu")
        if not isinstance(start, Recommender):
            raise ValueError(f"start must be a run's folder or a Recommender, got {type(start).__name__}")
        self.older, self.settings = start._engine, start.settings
        self.learned: Tensor | None = None  # once it has split a log
        self.pieced = 0  # the joined log's events, if the newer log was not the whole export
        _check_own(self.settings)
        if self.older.stored is None:
            raise ValueError(f"start needs the run's {folder.HISTORIES}, to know what it was trained on")

    def arguments(self, preset: str | None, given: dict[str, Any]) -> dict[str, Any]:
        """The older run's settings, overridden by what is `given` to `fit`."""
        older, own = self.older, self.settings.own()
        if given.get("model") == "custom":
            raise ValueError(OWN_MODULE)
        if preset is not None or "types" in given:
            name = "types" if preset is None else "preset"
            raise ValueError(f"{name}= cannot be given with start=: the older run has decided it")
        if "triplet" in given and "triplet" in own and bool(given["triplet"]) != bool(own["triplet"]):
            raise ValueError("triplet cannot be switched on or off with start=; train anew to change that")
        for name in given:
            if name in FIXED & own.keys() and given[name] != own[name]:
                raise ValueError(
                    f"{name} cannot change with start=: the run has {name}={own[name]!r},"
                    f" not {given[name]!r}; train anew to change it"
                )
            if name in older.inputs and not older.has(name):
                raise ValueError(
                    f"{name}= cannot be added with start=: the run has none; train anew to add it"
                )
        if "split" not in given and own["split"] != "last" and isinstance(own["split"], str):
            own["split"] = MODELS[own["model"]].get("split", "last")
            warnings.warn(
                f"the run's split={self.settings.split!r} would keep the newer events from training;"
                f" using split={own['split']!r}",
                stacklevel=4,
            )
        return {name: x for name, x in own.items() if name not in ("epochs", "skip_seen")} | given

    def join(self, source: Any) -> Log:
        """The older run's events and the newer ones."""
        newer = read_like(source, self.older.trained.form)
        newer = newer if self.settings.model == "dumn" else newer.clicks()
        log = merged(self.older.log, newer)
        self.pieced = log.num_events if log.num_events > newer.num_events else 0
        return log

    def split(self, log: Log, asked: Settings) -> Split:
        """Nothing that the older run was trained on is held out."""
        s, parts = self.settings, self.older.parts
        if (lost := self.pieced - log.num_events) > 0:
            warnings.warn(
                f"min_user_events={s.min_user_events} and min_item_events={s.min_item_events} drop {lost:,}"
                " of the newer events, which will not count on later nights; send the whole export,"
                " so that new users and items can add up",
                stacklevel=4,
            )
        last = parts.test if s.refit else parts.valid if s.catch_up else parts.train
        self.learned = reach(log, self.older.log, last.ends)
        return split_log(log, asked.split, asked.since, self.learned)

    def suggest(self, log: Log) -> dict[str, Any]:
        """The epochs follow the share of events that are new. `skip_seen` stays, unless users now repeat."""
        s, new = self.settings, 1 - self.older.log.num_events / log.num_events
        epochs = min(max(round(EFFORT * max(s.patience, new * self._anew)), 1), self._anew)
        return {"epochs": epochs} | ({"skip_seen": s.skip_seen} if "skip_seen" in s.own() else {})

    def prepare(self, trained: Trained, log: Log, parts: Split, **inputs: Any) -> Engine:
        """An engine with the older weights, each row at the place that its id now has."""
        arrays = {} if self.learned is None else {LEARNED: self.learned}
        trained = replace(trained, notes={ANEW: self._anew}, arrays=arrays)
        engine = type(self.older).prepare(trained, log, parts, **inputs)
        sources, fresh = engine.sources(self.older), engine.model.state_dict()
        for name, old in self.older.model.state_dict().items():
            if name in sources:
                (rows,) = (sources[name] >= 0).nonzero(as_tuple=True)
                fresh[name][rows] = old.to(fresh[name])[sources[name][rows]]
            else:
                fresh[name].copy_(old)
        return engine

    @property
    def _anew(self) -> int:
        return self.older.trained.notes.get(ANEW, self.settings.epochs)


def read_newer(start: folder.Where, source: Any, **options: Any) -> Log:
    """As the run at `start` read its log, but for the `options` of `read_log`."""
    return read_like(source, _described(start).form, **options)


def _described(start: folder.Where) -> Trained:
    """From the model file alone. `load` would ask for the module of a run that is refused in any case."""
    trained, _ = modelfile.read(folder.model_file(as_path(start)))
    _check_own(trained.settings)
    return trained


def _check_own(settings: Settings) -> None:
    if settings.model == "custom":
        raise ValueError(OWN_MODULE)


def _check_apart(start: folder.Where, out: folder.Where | None) -> None:
    if out is None:
        return
    old, new = as_path(start).resolve(), as_path(out).resolve()
    if new.is_relative_to(old) or old == new / folder.CHECKPOINT:
        raise ValueError(
            f"out must be a folder apart from start, which is left as it is; got {out} and {start}"
        )
