"""DUMN's engine. It scores one pair of a user and an item at a time, so it has a ranking of its own."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import team
from fastrec.data.columns import matches, position
from fastrec.data.conditions import Condition
from fastrec.data.directory import Directory
from fastrec.data.features import Features, check_typed, checked_types
from fastrec.data.impressions import Examples, Feedback, ImpressionBatches, Shown
from fastrec.data.log import Log
from fastrec.data.packed import Packed
from fastrec.data.plan import send
from fastrec.data.prepare import frequent
from fastrec.data.scratch import MEMORY, Room
from fastrec.data.spans import Spans
from fastrec.data.split import Split, split_columns
from fastrec.defaults import suggest_dumn
from fastrec.engines.base import Engine, Metrics, Request, Trained, Trial, weights_frame
from fastrec.engines.dumn_newer import histories, judge_newer
from fastrec.metrics.clicks import beside_additive, click_metrics
from fastrec.models.dumn import DUMN
from fastrec.reading.rows import Rows
from fastrec.reading.table import read_features
from fastrec.settings import KINDS, Settings

TOKENS = 1 << 17  # of one kind that go through the model at a time, at most
PAIRS = 1 << 18  # of users and items that are ranked at a time
SLOT_USERS = 2000  # over whom the use of slots is averaged
ROLES = ("user", "item")


class DUMNEngine(Engine):
    goal = "auc"
    inputs = ("users", "items", "context", "types")
    model: DUMN

    def __init__(self, trained: Trained, log: Log | None) -> None:
        super().__init__(trained, log)
        self.users, self.items = self.directory("users"), self.directory("items")
        self.context = self.tables["context"]
        self.model = DUMN(self.users.sizes, self.items.sizes, self.context.size, trained.settings)

    @classmethod
    def select(cls, log: Log, settings: Settings, **inputs: Any) -> Log:
        if log.feedback is None:
            raise ValueError("dumn needs to know which rows are clicks: read the log with click= (--click)")
        log = frequent(log, settings.min_user_events, settings.min_item_events)
        return log.keeping([*_context(log, inputs), *split_columns(log, settings.split)])

    @classmethod
    def suggest(cls, log: Log, parts: Split, asked: Settings) -> dict[str, Any]:
        return suggest_dumn(
            log.num_users + log.num_items, int(parts.train.lengths.sum()), asked.split is not None
        )

    @classmethod
    def prepare(cls, trained: Trained, log: Log, parts: Split, **inputs: Any) -> "DUMNEngine":
        types, older = checked_types(inputs.get("types", {})), inputs.get("older")
        _check_labels(log, parts, trained.settings)
        train = log.columns[_context(log, inputs)].reindex(parts.train.locate()[1].numpy())
        context = older.context.grown(train, "context") if older else Features.learn(train, "context", types)
        trained = trained.describing("context", context, {"usual": context.usual(train)})
        # Items are also met in the histories of what is trained on.
        active = parts.train.lengths > 0
        met = parts.train._replace(starts=log.events.offsets[:-1]).take(active).packed().values
        seen = active, met.bincount(minlength=log.num_items) > 0
        for role, ids, known in zip(ROLES, (log.users, log.items), seen, strict=True):
            name = f"{role}s"
            table = read_features(inputs[name], role, log, strict=not older) if name in inputs else None
            before = older.directory(name) if older else None
            trained = trained.listing(name, Directory.learn(ids, known, table, role, types, before))
        check_typed(types, trained.notes["features"])
        return cls(trained, log)

    def sources(self, older: "DUMNEngine") -> dict[str, Tensor]:
        """A new id starts as the unknown one, which is what it was taken for until now."""
        rows = {"context": self.context.sources(older.context)}
        for name in "users", "items":
            now, before = getattr(self, name), getattr(older, name)
            rows[f"{name}.ids"] = F.pad(before.entities.ids[before.rows(now.ids.ids)], (1, 0))
            rows[f"{name}.codes"] = now.features.sources(before.features)
        return rows

    def batches(self, parts: Split) -> ImpressionBatches:
        index = parts.train.locate()[1]
        shown, clicks = self._shown.take(index, self.log.room), self._clicks[index]
        return ImpressionBatches(self._logged, shown, clicks, self.settings, self.device)

    def validator(self, parts: Split) -> Callable[[], Metrics]:
        index = parts.valid.locate()[1]
        shown = self._shown.take(index)
        return lambda: click_metrics(
            self.probabilities(self._logged, shown), self._clicks[index], shown.users
        )

    def evaluate(self, trial: Trial) -> Metrics:
        if (trial.k, trial.negatives, trial.source, trial.sample) != (10, None, "model", None):
            raise ValueError(
                "k, negatives, source and sample are for rankings; dumn is judged by its probabilities"
            )
        if trial.newer is not None:
            return judge_newer(self, trial.newer)
        parts, every = self.parts, self._shown
        index, events = parts.test.locate()[1], torch.arange(self.log.num_events)
        known = (events >= parts.train.starts[every.users]) & (events < parts.test.starts[every.users])
        ours = self.probabilities(self._logged, every.take(index))
        columns = self.context.columns(self.log.columns, "context")
        return beside_additive(ours, index, every, self._clicks, known, columns)

    def predict(self, rows: Any, events: Any, time_format: str | None) -> np.ndarray:
        form, log = self.trained.form, self.log if events is None else self.stored
        asked = Rows.read(rows, form, "rows", time_format)
        context = Spans.of(self.context.encode(asked.frame, "rows need the context"))
        if not len(asked.frame):
            return np.empty(0, np.float32)
        past = histories(asked, log, events, form, self.items, time_format)
        shown = Shown(
            self.users.rows(asked.users), self.items.rows(asked.items), context, past.starts, past.ends
        )
        order = past.ends.argsort(stable=True)  # neighbours share windows
        found = self.probabilities(self.feedback(past.items, past.feedback), shown.take(order))
        return found[order.argsort()].numpy()

    def rows(self, names: Any) -> np.ndarray:
        """Also of the items that only the table lists."""
        rows = self.items.rows(names).numpy()
        return np.where(rows == self.items.unknown, -1, rows)

    def vectors(self) -> Tensor:
        return self.model.items(*send(self.items.entities.inputs(), self.device))

    def names(self, items: np.ndarray) -> np.ndarray:
        return self.items.names(items)

    def top(
        self, request: Request, k: int, exclude_seen: bool, candidates: Tensor | None, context: Any
    ) -> tuple[Tensor, Tensor]:
        items = torch.arange(len(self.trained.items)) if candidates is None else candidates
        feedback, best = self._seen_by(request), []
        for some in torch.arange(len(request.events.starts)).split(max(PAIRS // len(items), 1)):
            part = request.take(some)
            scores = self.probabilities(feedback, self.pairs(part, items, context)).view(len(some), -1)
            if exclude_seen:
                owners, index, _ = part.events.locate()
                at = torch.searchsorted(items, seen := part.events.values[index]).clamp_(max=len(items) - 1)
                scores[owners[items[at] == seen], at[items[at] == seen]] = -torch.inf
            scores, places = (x[:, :k].clone() for x in scores.sort(descending=True, stable=True))
            best.append((scores, items[places].where(scores >= 0, -1)))
        return torch.cat([x for x, _ in best]), torch.cat([x for _, x in best])

    @torch.no_grad()
    def explain(self, request: Request | None, item: int | None, context: Any) -> pd.DataFrame:
        on_average = request is None
        if request is None:
            if not self.model.memory:
                raise ValueError("this model has no memory, so there is no average to show; name a user")
            users = torch.arange(self.log.num_users)[:: -(-self.log.num_users // SLOT_USERS)]
            request = Request(users, Spans.of(self.log.events).take(users))
            item = int(self.trained.popularity.argmax()) if item is None else item
        elif item is None:
            item = max(int(self.top(request, 1, self.trained.exclude_seen, None, context)[1]), 0)
        feedback, shown = self._seen_by(request), self.pairs(request, torch.tensor([item]), context)
        frames = [] if on_average else self._pooling(feedback, shown)
        if memory := self.model.memory:
            encoded = map(self.model.encode, self.chunks(feedback, shown))
            reads = torch.cat([memory.address(f, user) for user, _, _, f in encoded], 1)
            for kind, weights in zip(KINDS, reads.mean(1), strict=True):
                frames.append(weights_frame("slots", kind, weights).assign(position=range(len(weights))))
        frame = pd.concat(frames, ignore_index=True)
        frame.attrs["item"] = self.trained.items.ids[[item]].tolist()[0]
        return frame

    def _pooling(self, feedback: Feedback, shown: Shown) -> list[pd.DataFrame]:
        frames = []
        for k, weights in enumerate(self.model.pooling(next(self.chunks(feedback, shown)))):
            items = feedback.window(shown.starts[0], shown.ends[0], k).numpy(force=True)
            frames.append(weights_frame("pooling", KINDS[k], weights, self.trained.items.decode(items)))
        return frames

    def _seen_by(self, request: Request) -> Feedback:
        """The items of a raw history are clicks."""
        if request.users is not None:
            return self._logged
        items = request.events.values
        return self.feedback(items, torch.tensor([True, False, False]).expand(len(items), 3))

    def pairs(self, request: Request, items: Tensor, context: Any) -> Shown:
        """Each of `items` for each user, in the given context or else in the most usual one."""
        codes = self.trained.arrays["usual"]
        if context is not None:
            if not isinstance(context, Mapping) or not self.context:
                raise ValueError(
                    "context must map the context columns that the model was trained with to values"
                )
            codes = self.context.encode(pd.DataFrame([dict(context)]), "context needs all its columns").values
        _, starts, ends = request.events
        users = torch.full_like(starts, self.users.unknown) if request.users is None else request.users
        users, starts, ends = (x.repeat_interleave(len(items)) for x in (users, starts, ends))
        same = Spans(codes, torch.zeros_like(users), torch.full_like(users, len(codes)))
        return Shown(users, items.repeat(len(request.events.starts)), same, starts, ends)

    @torch.no_grad()
    def probabilities(self, feedback: Feedback, shown: Shown) -> Tensor:
        def work(rows: slice) -> list[Tensor]:
            chunks = self.chunks(feedback, shown.take(rows))
            return [torch.cat([self.model.logits(each) for each in chunks]).sigmoid().cpu()]

        return team.current().share_out(work, len(shown.users))[0]

    def chunks(self, feedback: Feedback, shown: Shown) -> Iterator[Examples]:
        size = max(TOKENS // max(self.settings.max_len, 32), 1)
        for first in range(0, len(shown.users), size):
            yield send(feedback.examples(shown.take(slice(first, first + size))), self.device)

    def feedback(self, items: Tensor, feedback: Tensor, room: Room = MEMORY) -> Feedback:
        return Feedback(
            items, feedback, self.users.entities, self.items.entities, self.settings.max_len, room
        )

    @cached_property
    def _logged(self) -> Feedback:
        assert self.log.feedback is not None
        return self.feedback(self.log.events.values, self.log.feedback, self.log.room)

    @property
    def _clicks(self) -> Tensor:
        assert self.log.feedback is not None
        return self.log.feedback[:, 0]

    @property
    def _shown(self) -> Shown:
        """Every event of the log, seeing what came strictly before its time."""
        log, owners = self.log, self.log.owners
        context: Packed = self.context.encode(log.columns.reindex(range(log.num_events)), "context")
        return Shown(owners, log.events.values, Spans.of(context), log.events.offsets[owners], log.baskets())


def _context(log: Log, inputs: dict[str, Any]) -> list[str]:
    """The log's names for the columns. One that says what the user did would give the label away."""
    names, context = list(map(str, log.columns)), inputs.get("context")
    wanted = [] if context is None else context
    wanted = wanted if np.iterable(wanted) and not isinstance(wanted, str) else [wanted]
    if older := inputs.get("older"):
        kept = [feature.name for feature in older.context]
        named = sorted(matches(kept, str(name)) for name in wanted)
        if context is not None and named != [[i] for i in range(len(kept))]:
            raise ValueError(
                f"context cannot change with start=: the run has {kept}; train anew to change it"
            )
        return kept
    chosen = list(dict.fromkeys(names[position(names, str(name), "context")] for name in wanted))
    for kind, text in log.form.conditions.items():
        others = log.form.others
        if (name := others[position(others, Condition.parse(kind, text).column, kind)]) in chosen:
            raise ValueError(
                f"{name!r} cannot be context: {kind}={text!r} is made from it, so it is an outcome"
            )
    return chosen


def _check_labels(log: Log, parts: Split, settings: Settings) -> None:
    assert log.feedback is not None
    names = ("training", "validation", "test") if settings.split else ("training",)
    for name, part in zip(names, parts, strict=False):
        clicks = log.feedback[part.locate()[1], 0]
        if clicks.all() or not clicks.any():
            raise ValueError(
                f"the label has one class: click={log.form.conditions['click']!r} holds for"
                f" {'all' if clicks.any() else 'none'} of the {len(clicks):,} {name} rows"
            )
