"""`refit=True`: once a model has been tested, it also learns from the events that were held out."""

import math
from dataclasses import replace
from typing import Any

from fastrec.data.counts import popularity
from fastrec.data.split import Split, split_log
from fastrec.engines.base import LEARNED, Engine
from fastrec.recommender.further import Further
from fastrec.recommender.serving import Recommender
from fastrec.settings import Settings

EFFORT = 0.25  # of the epochs that gave the best model


def refitting(
    tested: Recommender, parts: Split, best_epoch: int, inputs: dict[str, Any]
) -> tuple[Engine, Split, Settings]:
    """An engine that starts from the tested weights, what it is to train on, and how."""
    engine, log, settings = tested._engine, tested.log, tested.settings
    whole = split_log(log, None, settings.since)
    picks = popularity(log, whole.train)
    trained = replace(engine.trained, settings=replace(settings, split=None), popularity=picks, private={})
    if settings.model == "custom":
        grown = type(engine).prepare(trained, log, whole, **inputs)
    else:  # ids that only the held-out events have may need vectors of their own
        grown = Further(tested, None).prepare(trained, log, whole, **inputs | {"older": engine})
        grown.model.to(engine.device)
    # It was prepared as if nothing were held out, but the run records the split of its metrics.
    grown.settings = replace(settings, refit=True)
    grown.trained = replace(grown.trained, settings=grown.settings)
    if LEARNED in engine.trained.arrays:
        grown.trained.arrays[LEARNED] = engine.trained.arrays[LEARNED]
    if settings.model == "dumn":  # a second pass over an impression would learn it by heart
        unseen = parts.test if settings.catch_up else parts.test._replace(starts=parts.valid.starts)
        return grown, parts._replace(train=unseen), gently(settings)
    return grown, whole, replace(settings, epochs=math.ceil(EFFORT * best_epoch))


def gently(settings: Settings) -> Settings:
    """For one pass over the newest events."""
    return replace(settings, epochs=1, lr=settings.lr / 3)
