"""The engines of next-item models: SASRec, and a user's own."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec.data.batches import Batches
from fastrec.data.counts import popularity
from fastrec.data.directory import Directory
from fastrec.data.features import check_typed, checked_types
from fastrec.data.log import Log
from fastrec.data.spans import Spans
from fastrec.data.split import Split
from fastrec.defaults import DENSE_ITEMS, suggest
from fastrec.engines.base import Request, Trained, weights_frame
from fastrec.engines.ranking import RankingEngine
from fastrec.models.custom import Custom
from fastrec.models.described import DescribedSASRec
from fastrec.models.sasrec import NextItem, SASRec, ages_of
from fastrec.ops.dispatch import MAX_TRITON_WIDTH, route
from fastrec.rank import Scorer, by_model
from fastrec.reading.table import read_features
from fastrec.settings import Settings

MAP_USERS, MAP_SIZE = 1000, 15  # of the average attention map
MAX_VALUES = 64  # of a list that count: a step is padded to the longest


class NextItemEngine(RankingEngine):
    model: NextItem

    @cached_property
    def scorer(self) -> Scorer:
        return by_model(self.model)

    @classmethod
    def suggest(cls, log: Log, parts: Split, asked: Settings) -> dict[str, Any]:
        lengths = parts.train.lengths
        windows = (lengths - 1).clamp(0, asked.max_len)
        users = max(int((windows > 0).sum()), 1)
        picked = int(log.events.values.bincount().count_nonzero())  # a table of features may list more
        sizes = users, picked, int(lengths.sum()), int(windows.sum())
        suggested = suggest(*sizes, asked.split is not None, softmax=asked.loss == "softmax")
        return suggested | {"row_updates": log.num_items >= DENSE_ITEMS}

    def batches(self, parts: Split) -> Batches:
        return self._batches(parts.train, self.trained.popularity)

    def _batches(self, train: Spans, popularity: Tensor) -> Batches:
        self.model.filled = self.fixed
        return Batches(train, popularity, self.settings, self.device, self.fixed)

    @property
    def fixed(self) -> bool:
        """Whether batches are filled up to one shape."""
        return False


class SASRecEngine(NextItemEngine):
    """With a table of features, the catalogue also holds the items that only the table lists."""

    inputs = ("items", "types")
    half = True
    model: SASRec

    def __init__(self, trained: Trained, log: Log | None) -> None:
        super().__init__(trained, log)
        if "items" not in self.tables:
            self.model = SASRec(len(trained.users), len(trained.items), trained.settings)
            return
        directory = self.directory("items")
        items = directory.entities.take(torch.arange(len(trained.items)))
        self.model = DescribedSASRec(len(trained.users), items, directory.features.size, trained.settings)

    @classmethod
    def select(cls, log: Log, settings: Settings, **inputs: Any) -> Log:
        picks = super().select(log, settings)
        if older := inputs.get("older"):
            picks = picks.with_items(picks.items.union(older.trained.items))
        if "items" not in inputs:
            return picks
        listed, _ = read_features(inputs["items"], "item", picks, strict="older" not in inputs)
        return picks.with_items(picks.items.union(listed))

    @classmethod
    def prepare(cls, trained: Trained, log: Log, parts: Split, **inputs: Any) -> "SASRecEngine":
        types, older = checked_types(inputs.get("types", {})), inputs.get("older")
        before = older.directory("items") if older and older.tables else None
        table = read_features(inputs["items"], "item", log) if "items" in inputs else None
        if table is None and before is None:
            if types:
                raise ValueError("types= is for the columns of items= (--items), which is missing")
            return cls(trained, log)
        known = trained.popularity > 0
        directory = Directory.learn(log.items, known, table, "item", types, before, MAX_VALUES)
        check_typed(types, {"items": directory.features})
        if all(feature.type == "ignore" for feature in directory.features):
            raise ValueError("the table of items has no feature: no column in which a value occurs twice")
        engine = cls(trained.listing("items", directory), log)
        for own in engine.model.items, engine.model.outputs:
            if own is not None:
                own.data[~known] = 0  # so that its features alone speak for such an item
        return engine

    def sources(self, older: "SASRecEngine") -> dict[str, Tensor]:
        rows = super().sources(older)
        codes = {"content.codes": self.tables["items"].sources(older.tables["items"])} if self.tables else {}
        return rows | codes | {"outputs": rows["items"]}

    def batches(self, parts: Split) -> Batches:
        """With features, only of the items in `parts.train`.

        The others would only ever be negatives, and teach the model that what is new is unwanted.
        """
        if not isinstance(self.model, DescribedSASRec):
            return super().batches(parts)
        met = popularity(self.log, parts.train) > 0
        self.model.train_on(met.nonzero()[:, 0])
        places = (met.cumsum(0) - 1).clamp_(min=0).numpy()
        values = self.log.room.apply(places.take, parts.train.values.numpy())
        train = parts.train._replace(values=torch.from_numpy(values))
        return self._batches(train, self.trained.popularity[met])

    @property
    def fixed(self) -> bool:
        """Where a graph can replay the step. Attention's reference waits for the device."""
        narrow = self.settings.dim // self.settings.heads <= MAX_TRITON_WIDTH
        return route(self.model.places, triton=narrow) == "triton"

    @torch.no_grad()
    def explain(self, request: Request | None, item: int | None, context: Any) -> pd.DataFrame:
        if item is not None or context is not None:
            raise ValueError("sasrec's attention is the same for every item, and it takes no context")
        if request is None:
            return self._average()
        window = request.events.last(self.settings.max_len).row(0)
        items = self.trained.items.decode(window.numpy())
        maps = enumerate(self._attention(window, 1)[:, 0], 1)
        return pd.concat(
            [weights_frame("attention", f"block {n}", x, items) for n, x in maps], ignore_index=True
        )

    def _attention(self, window: Tensor, last: int) -> Tensor:
        window = window.to(self.device)
        return self.model.attention(window, ages_of(window), last).cpu()

    def _average(self) -> pd.DataFrame:
        """Each query is averaged over the users whose window reaches back to it."""
        windows = Spans.of(self.log.events).last(self.settings.max_len)
        users = np.unique(np.linspace(0, self.log.num_users - 1, MAP_USERS).astype(int)).tolist()
        lengths = windows.lengths[users]
        size, sums = min(MAP_SIZE, int(lengths.max())), torch.zeros(())
        for user in users:
            corner = self._attention(windows.row(user), size)[:, :, -size:]
            sums = sums + F.pad(corner, (size - corner.shape[2], 0) * 2)
        backs = ages_of(torch.empty(size))
        means = sums / (lengths > backs[:, None]).sum(1, keepdim=True)
        frames = [
            weights_frame("average", f"block {n}", row).assign(query=int(back))
            for n, block in enumerate(means, 1)
            for back, row in zip(backs, block, strict=True)
        ]
        return pd.concat(frames, ignore_index=True)


class CustomEngine(NextItemEngine):
    inputs = ("module",)
    model: Custom

    def __init__(self, trained: Trained, log: Log | None, module: nn.Module | None = None) -> None:
        super().__init__(trained, log)
        if module is None:
            raise ValueError("a run holds no code: pass the module itself as model=, to fit and to load")
        self.model = Custom(module, trained.settings)
        self.model.check(len(trained.items))

    @classmethod
    def select(cls, log: Log, settings: Settings, **inputs: Any) -> Log:
        if log.feedback is not None and not log.feedback[:, 0].all():
            raise ValueError(
                "only clicks are trained on: pass log.clicks(), and build the module for its items"
            )
        return super().select(log, settings)

    @classmethod
    def suggest(cls, log: Log, parts: Split, asked: Settings) -> dict[str, Any]:
        """The module's own lookups give its table a dense gradient, unless it is made for updates by rows."""
        own = asked.own().keys() - {"row_updates"}
        return {name: value for name, value in super().suggest(log, parts, asked).items() if name in own}

    @classmethod
    def prepare(cls, trained: Trained, log: Log, parts: Split, **inputs: Any) -> "CustomEngine":
        return cls(trained, log, **inputs)
