"""Models that score an item by a dot product, and so share evaluation and serving."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrec.data.log import Log
from fastrec.data.prepare import frequent, shuffle_baskets
from fastrec.data.spans import Spans
from fastrec.data.split import Split, split_columns
from fastrec.engines.base import Engine, Metrics, Request, Trial
from fastrec.metrics.ranking import evaluate, sample_of
from fastrec.rank import Scorer, by_popularity, top_items
from fastrec.settings import Settings

# Beyond so many pairs of users and items a sample of the users has to do, within these sizes.
VALID_PAIRS, VALID_USERS = 10**9, (5_000, 100_000)
TEST_PAIRS, TEST_USERS = 10**11, 20_000


class RankingEngine(Engine):
    goal = "ndcg@10"

    @property
    @abstractmethod
    def scorer(self) -> Scorer: ...

    @classmethod
    def select(cls, log: Log, settings: Settings, **inputs: Any) -> Log:
        """Of impressions, only the clicks are picks."""
        if log.feedback is not None:
            log = log.clicks().keeping(split_columns(log, settings.split))
        log = frequent(log, settings.min_user_events, settings.min_item_events)
        return shuffle_baskets(log) if settings.ties == "shuffle" else log

    def validator(self, parts: Split) -> Callable[[], Metrics]:
        part, s, count = parts.held_out(parts.valid), self.settings, len(self.trained.items)
        if not s.valid_negatives:
            part = sample_of(part, min(max(VALID_PAIRS // count, VALID_USERS[0]), VALID_USERS[1]))
        options = count, self.trained.exclude_seen, 10, s.valid_negatives or None, s.seed
        return lambda: evaluate(self.scorer, part, *options)

    def evaluate(self, trial: Trial) -> Metrics:
        counts, newer = self.trained.popularity, trial.newer
        every = (parts := self.parts).held_out(parts.test) if newer is None else newer.held_out(self.log)
        most = len(every.users) if trial.negatives else max(TEST_PAIRS // len(counts), TEST_USERS)
        part = sample_of(every, trial.sample or most)
        scorer = self.scorer if trial.source == "model" else by_popularity(counts)
        options = len(counts), trial.exclude_seen, trial.k, trial.negatives, self.settings.seed
        repeats = not (trial.exclude_seen and self.trained.exclude_seen)
        metrics = evaluate(scorer, part, *options, popularity=counts, repeats=repeats)
        return metrics if part is every else metrics | {"sampled_users": len(part.users)}

    def vectors(self) -> Tensor:
        first = torch.tensor([0])
        return self.scorer(Spans(first, first, first + 1), None)[1]

    def top(
        self, request: Request, k: int, exclude_seen: bool, candidates: Tensor | None, context: Any
    ) -> tuple[Tensor, Tensor]:
        if context is not None:
            raise ValueError(f"{self.settings.model} takes no context")
        return top_items(self.scorer, request.events, request.users, k, exclude_seen, candidates)
