"""What `fit` and `Recommender` ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fastrec.data.directory import Directory
from fastrec.data.features import Features
from fastrec.data.ids import IdMap
from fastrec.data.log import Form, Log
from fastrec.data.newer import Newer
from fastrec.data.plan import Planned
from fastrec.data.spans import Spans
from fastrec.data.split import Split, split_log
from fastrec.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metrics = dict[str, float]

LEARNED = "learned"  # in the arrays of a run that was trained further, as `split_log` takes it


@dataclass(frozen=True)
class Trained:
    """What a model file holds besides the weights."""

    settings: Settings
    users: IdMap
    items: IdMap
    popularity: Tensor  # [items]: picks in the training part
    exclude_seen: bool  # what the training part suggests
    log_checksum: int  # ties the model to its histories
    form: Form
    notes: dict[str, Any] = field(default_factory=dict)  # the engine's own, as JSON can hold them
    arrays: dict[str, Tensor] = field(default_factory=dict)  # the same, as tensors
    # Tensors from which a history could be worked out. They are stored beside the model file, not in it.
    private: dict[str, Tensor] = field(default_factory=dict)

    def describing(self, name: str, features: Features, arrays: dict[str, Tensor]) -> "Trained":
        """With the features of one more table."""
        notes = self.notes | {"features": self.notes.get("features", {}) | {name: features}}
        return replace(self, notes=notes, arrays=self.arrays | arrays)

    def listing(self, name: str, directory: Directory) -> "Trained":
        arrays = {f"{name}.{key}": x for key, x in directory.arrays.items()}
        return self.describing(name, directory.features, arrays)


class Request(NamedTuple):
    """Whom to recommend for."""

    users: Tensor | None  # rows of the log's users; then `events` are views of the log's
    events: Spans  # empty where nothing is known

    def take(self, rows: Tensor | slice) -> "Request":
        return Request(None if self.users is None else self.users[rows], self.events.take(rows))


class Trial(NamedTuple):
    """What `evaluate` is asked for."""

    k: Any
    negatives: int | None
    exclude_seen: bool
    source: str
    sample: int | None  # of the users
    newer: Newer | None  # events to score instead of the test part


class Engine(ABC):
    """Making one makes its `model`, with fresh weights. `log` is None where the histories were not loaded."""

    goal: ClassVar[str]  # the validation metric that picks the epoch
    inputs: ClassVar[tuple[str, ...]] = ()  # the arguments of `fit` that go to `prepare`
    places: ClassVar[tuple[str, ...]] = ()  # the notes that only say where an input was found
    half: ClassVar[bool] = False  # whether it trains in bfloat16 by default, on a GPU that has it
    model: nn.Module

    def __init__(self, trained: Trained, log: Log | None) -> None:
        self.trained, self.settings, self.stored = trained, trained.settings, log
        self.tables = {name: Features.stored(fs) for name, fs in trained.notes.get("features", {}).items()}

    @property
    def log(self) -> Log:
        if self.stored is None:
            raise ValueError("this model was loaded without histories.parquet, so it only serves histories=")
        return self.stored

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def parts(self) -> Split:
        return split_log(self.log, self.settings.split, self.settings.since, self.trained.arrays.get(LEARNED))

    @classmethod
    @abstractmethod
    def select(cls, log: Log, settings: Settings, **inputs: Any) -> Log:
        """The events and columns that the model trains on and keeps."""

    @classmethod
    @abstractmethod
    def suggest(cls, log: Log, parts: Split, asked: Settings) -> dict[str, Any]:
        """Default settings that follow from the training part."""

    @classmethod
    def prepare(cls, trained: Trained, log: Log, parts: Split, **inputs: Any) -> "Engine":
        """An engine to train. One with `inputs` adds to `trained` what it will need when it is loaded.

        In training further, the input `older` is the engine whose weights it will get.
        """
        return cls(trained, log)

    def has(self, name: str) -> bool:
        """Whether it was trained with this one of its `inputs`."""
        return bool(self.tables.get(name))

    def sources(self, older: Any) -> dict[str, Tensor]:
        """For each weight with a row for an id or a code: that row in an `older` engine's model, or -1."""
        return {
            name: torch.from_numpy(getattr(older.trained, name).encode(getattr(self.trained, name).ids))
            for name in ("users", "items")
        }

    @abstractmethod
    def batches(self, parts: Split) -> Planned: ...

    @abstractmethod
    def validator(self, parts: Split) -> Callable[[], Metrics]: ...

    def settle(self) -> None:  # noqa: B027
        """Called once training has ended, to add to `trained.arrays` what follows from the final weights."""

    @abstractmethod
    def evaluate(self, trial: Trial) -> Metrics:
        """The model's metrics, and those of its baselines under a prefix."""

    def rows(self, names: Any) -> np.ndarray:
        """Of items, with -1 for those that the model cannot score."""
        return self.trained.items.encode(names)

    @abstractmethod
    def vectors(self) -> Tensor:
        """One for each of those rows."""

    def names(self, items: np.ndarray) -> np.ndarray:
        return self.trained.items.ids[items]

    @abstractmethod
    def top(
        self, request: Request, k: int, exclude_seen: bool, candidates: Tensor | None, context: Any
    ) -> tuple[Tensor, Tensor]:
        """As `rank.top_items`."""

    def predict(self, rows: Any, events: Any, time_format: str | None) -> np.ndarray:
        raise ValueError(f"{self.settings.model} ranks items, so use recommend; predict is for model='dumn'")

    def explain(self, request: Request | None, item: int | None, context: Any) -> pd.DataFrame:
        """As `weights_frame` makes them. `request` is one history, not empty, or None for all users."""
        raise ValueError(f"a {self.settings.model} model has no weights to show")

    def with_components(self, source: Any) -> "Engine":
        """One that explains with these components, instead of looking where they were in training."""
        raise ValueError("components are for an acf model that was trained on them")

    def draw(self, figure: "Figure", weights: pd.DataFrame, media: Any) -> None:
        from fastrec.drawing import panels  # matplotlib is slow to import

        panels(figure, weights)

    @property
    def features(self) -> pd.DataFrame:
        """How the columns that the model uses were typed."""
        rows = [(table, f.name, f.type, f.extent) for table, fs in self.tables.items() for f in fs]
        return pd.DataFrame(rows, columns=["table", "column", "type", "levels"])

    def directory(self, name: str) -> Directory:
        """Of the "users" or the "items", as `Trained.listing` stored it."""
        arrays = under(self.trained.arrays, f"{name}.")
        return Directory(getattr(self.trained, name), self.tables[name], arrays)


def weights_frame(part: str, group: str, weights: Tensor, items: np.ndarray | None = None) -> pd.DataFrame:
    """Weights over a history, oldest first. Its `position` counts back from the latest event, which is 0."""
    # As objects, since a gap would turn integers into floats, which round.
    ids = pd.Series([None] * len(weights) if items is None else items.tolist(), dtype=object)
    columns = {"part": part, "group": group, "item_id": ids, "position": np.arange(len(weights))[::-1]}
    return pd.DataFrame(columns | {"weight": weights.numpy(force=True)})


def under[T](named: dict[str, T], prefix: str) -> dict[str, T]:
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
