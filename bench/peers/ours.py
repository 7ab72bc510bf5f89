"""fastrec, as a user calls it. Set-up, ids and frames are all within its time."""

from functools import partial
from typing import Any
from unittest.mock import patch

import fastrec
from bench.peers import HISTORY, K, Task
from fastrec.bench.measure import OURS
from fastrec.models.sasrec import SASRec

IN_FIT = "+ `fit`: a block as one kernel, Adam's kernel and batches made in bulk"


def epochs(task: Task) -> dict[str, Any]:
    options = {"preset": "paper", "split": None, "epochs": 1, "device": "cpu", "progress": False}
    return {OURS: partial(fastrec.fit, fastrec.read_log(task.file), **options, **task.settings())}


def rungs(task: Task) -> dict[str, Any]:
    """The last two of the ladder."""

    def through_autograd() -> None:
        with patch.object(SASRec, "learn", None):
            fit()

    fit = epochs(task)[OURS]
    return {IN_FIT: through_autograd, OURS: fit}


def answers(task: Task) -> dict[str, Any]:
    def top(everyone: bool, times: int) -> None:
        for _ in range(times):
            best = rec.recommend(histories=None if everyone else history, k=K, exclude_seen=True)
        assert len(best) == K * (rec.log.num_users if everyone else 1)

    rec = epochs(task)[OURS]()
    history = {"guest": rec.log.items.ids[:HISTORY].tolist()}
    return {OURS: top}
