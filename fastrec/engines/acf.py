"""ACF's engine.

Components only steer the attention over a history, so once training ends, what they contribute is worked
out and kept with the model. It then evaluates and serves without them, however large they are.
"""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastrec.data.components import Components
from fastrec.data.itemsets import ItemSetBatches, ItemSets, as_sets
from fastrec.data.log import Log
from fastrec.data.spans import Spans, runs
from fastrec.data.split import Split
from fastrec.defaults import FRAMES, suggest_acf
from fastrec.engines.base import Engine, Request, Trained, weights_frame
from fastrec.engines.ranking import RankingEngine
from fastrec.models.acf import ACF
from fastrec.rank import Scorer
from fastrec.settings import Settings, check_number
from fastrec.storage import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAIRS = 1 << 15  # of users and items that go through the model at a time
MAX_NEGATIVES = 256  # for each positive


class ACFEngine(RankingEngine):
    inputs = places = ("components",)
    model: ACF

    def __init__(self, trained: Trained, log: Log | None, components: Components | None = None) -> None:
        super().__init__(trained, log)
        self.components = components
        self.model = ACF(len(trained.users), len(trained.items), trained.notes["width"], trained.settings)

    @classmethod
    def suggest(cls, log: Log, parts: Split, asked: Settings) -> dict[str, Any]:
        check_number("negatives", asked.negatives, int, 1, MAX_NEGATIVES)
        lengths = parts.train.lengths
        return suggest_acf(int((lengths > 0).sum()), log.num_items, int(lengths.sum()))

    @classmethod
    def prepare(cls, trained: Trained, log: Log, parts: Split, **inputs: Any) -> "ACFEngine":
        source, older = inputs.get("components"), inputs.get("older")
        if source is None and older and older.has("components"):
            source = older.place("training further")
        if source is None:
            return cls(replace(trained, notes=trained.notes | {"width": 0}), log)
        given = Components.read(source)
        if older and given.width != (width := older.trained.notes["width"]):
            raise ValueError(f"the components have the width {given.width}, and the older run's had {width}")
        own = given.of(log.items)
        if older and own.of(older.trained.items).fingerprint() != older.trained.notes["fingerprint"]:
            warnings.warn("the old items' components differ from those of the older run", stacklevel=3)
        if text := given.strangers(log.items):
            warnings.warn(text, stacklevel=3)
        path = None if isinstance(source, Mapping) else str(as_path(source).absolute())
        notes = {"width": own.width, "components": path, "fingerprint": own.fingerprint()}
        engine = cls(replace(trained, notes=trained.notes | notes), log, own)
        engine.model.spread.fill_(own.spread())
        return engine

    def has(self, name: str) -> bool:
        return bool(self.trained.notes["width"])

    def sources(self, older: "ACFEngine") -> dict[str, Tensor]:
        rows = super().sources(older)
        return rows | {"auxiliary": rows["items"]}

    def place(self, what: str) -> str:
        """Where the components were in training. `what` needs them."""
        if not Path(path := self.trained.notes["components"] or "").is_file():
            where = f"they are no longer at {path}" if path else "they were given as arrays"
            raise ValueError(f"{what} needs the components, and {where}; pass components= (--components)")
        return path

    def batches(self, parts: Split) -> ItemSetBatches:
        return ItemSetBatches(parts.train, self.log.num_items, self._content, self.settings, self.device)

    @torch.no_grad()
    def settle(self) -> None:
        """Keeps the users' queries, before their test events and after all, and a new user's log weights."""
        count, users, every = self.log.num_items, torch.arange(self.log.num_users), Spans.of(self.log.events)
        catalogue = Spans(torch.arange(count), torch.tensor([0]), torch.tensor([count]))
        new = self.model.attend(ItemSets.of(catalogue, None, self._content, self.device))[1]
        queries = {"whole": self._queries(every, users)}
        if self.settings.split:
            queries["tested"] = self._queries(every._replace(ends=self.parts.test.starts), users)
        self.trained.arrays["new"] = new.cpu()
        self.trained.private.update({name: x.cpu() for name, x in queries.items()})

    @property
    def scorer(self) -> Scorer:
        @torch.no_grad()
        def score(histories: Spans, users: Tensor | None) -> tuple[Tensor, Tensor]:
            kept, table = self.trained.arrays | self.trained.private, self.model.items.detach()
            if "new" not in kept:  # still training
                return self._queries(histories, users), table
            if users is None:
                items, starts, ends = as_sets(histories, len(table))
                offsets = torch.cat([starts, ends[-1:]])
                moved = (x.to(self.device) for x in (items, kept["new"][items], offsets))
                return self.model.newcomers(*moved), table
            whole = histories.ends == self.log.events.offsets[users + 1]
            queries = kept["whole"][users]
            if not whole.all():
                queries = queries.where(whole[:, None], kept["tested"][users])
            return queries.to(self.device), table

        return score

    def with_components(self, source: Any) -> Engine:
        if not self.trained.notes["width"]:
            return super().with_components(source)
        engine = copy(self)
        engine.components = self._reread(source)
        return engine

    @torch.no_grad()
    def explain(self, request: Request | None, item: int | None, context: Any) -> pd.DataFrame:
        if request is None or context is not None:
            raise ValueError("acf's weights belong to a user or a history, and it takes no context")
        sets, content = as_sets(request.events, len(self.trained.items)), self._content
        batch, events = ItemSets.of(sets, request.users, content, self.device), request.events.row(0)
        (u,), _, p = self.model.vectors(batch)
        weights, slots = self.model.attend(batch)[1].exp(), torch.searchsorted(sets.values, events)
        frame = weights_frame("items", "history", weights[slots], self.trained.items.decode(events.numpy()))
        if item is not None:
            frame["contribution"] = (weights * (p @ self.model.items[item]))[slots].numpy(force=True)
        frames = [frame := frame.drop_duplicates("item_id", keep="last")]
        for name, row in zip(frame.item_id, events[frame.index.tolist()].tolist(), strict=True):
            if content is not None and len(x := content.row(row)):
                group = "regions" if self._found.columns[row] else "frames"
                shares = self.model.shares(u, x.to(u))
                own = weights_frame("components", group, shares, np.full(len(x), name, object))
                frames.append(own.assign(position=range(len(x))))
        frame = pd.concat(frames, ignore_index=True)
        if item is not None:
            frame.attrs["item"] = self.trained.items.ids[item]
        return frame

    def draw(self, figure: "Figure", weights: pd.DataFrame, media: Any) -> None:
        from fastrec import drawing  # matplotlib is slow to import

        items, parts = (weights[weights.part == part] for part in ("items", "components"))
        by, heats = "contribution" if "contribution" in items else "weight", []
        shown = items[items.item_id.isin(parts.item_id)].nlargest(drawing.HEAT_MAPS, by)
        found = _media(self._found.about, media, list(map(str, shown.item_id))) if len(shown) else {}
        for name, value in zip(shown.item_id, shown[by], strict=True):
            own, seen = parts.weight[parts.item_id == name].to_numpy(), found.get(str(name))
            columns = int(self._found.columns[self.trained.items.encode([name])[0]])
            fits = seen is not None and (seen.ndim == 3 if columns else seen.shape[:-3] == own.shape)
            heats.append(drawing.Heat(name, f"{by} {value:.3g}", own, columns, seen if fits else None))
        drawing.heat_maps(figure, items, heats)

    @property
    def _content(self) -> Spans | None:
        return None if self.model.content is None else self._found.spans

    @property
    def _found(self) -> Components:
        """A loaded run looks where they were in training. Only `explain` asks."""
        if self.components is None:
            self.components = self._reread(self.place("explain"))
        return self.components

    def _reread(self, source: Any) -> Components:
        own = Components.read(source).of(self.trained.items)
        if own.fingerprint() != self.trained.notes["fingerprint"]:
            raise ValueError("these components differ from those that the model was trained on")
        return own

    def _queries(self, histories: Spans, users: Tensor | None) -> Tensor:
        queries = []
        for run in runs(histories.lengths + 1, PAIRS):
            sets = as_sets(histories.take(run), len(self.trained.items))
            batch = ItemSets.of(sets, None if users is None else users[run], self._content, self.device)
            queries.append(self.model.attend(batch)[0])
        return torch.cat(queries)


def _media(about: dict[str, str], where: Any, names: list[str]) -> dict[str, np.ndarray]:
    """The pictures and frames of these items. Unless the caller says `where`, they may as well be gone."""
    with suppress(ImportError, OSError, ValueError, KeyError) if where is None else nullcontext():
        from fastrec.reading.media import thumbnails

        return thumbnails(where or about["media"], names, int(about.get("frames", FRAMES)))
    return {}
