"""Small logs for tests."""

from unittest.mock import patch

import pandas as pd
import torch

import fastrec
from fastrec.data.packed import Packed
from fastrec.data.spans import Spans
from fastrec.data.synthetic import binge_log
from fastrec.recommender import fitting

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
QUICK = {"dim": 16, "max_len": 12, "epochs": 2, "lr": 0.01, "progress": False, "device": "cpu"}
FEEDBACK = {"click": "clicked", "like": "event = like", "dislike": "event = hide"}
CLICKS = {"context": ["tab"], "epochs": 1, "batch_size": 256, "lr": 0.01, "progress": False, "device": "cpu"}


def untrained(log, model, device="cpu", **options):
    """The engine that `fit` would train."""
    with patch.object(fitting, "train", lambda engine, *_: engine):
        return fastrec.fit(log, model, device=device, **options)


def log_of(histories, times=None):
    """{user: items}, and perhaps {user: times}."""
    frame = pd.DataFrame([(u, i) for u, items in histories.items() for i in items], columns=["user", "item"])
    if times:
        frame["time"] = [time for user in histories for time in times[user]]
    return fastrec.read_log(frame)


def small_log(users=200):
    return fastrec.read_log(binge_log(users, seasons=2, episodes=10))


def spans_of(rows):
    values = torch.tensor([value for row in rows for value in row], dtype=torch.int64)
    return Spans.of(Packed(values, torch.tensor([0, *map(len, rows)]).cumsum(0)))


def rows_of(spans):
    return [spans.values[a:b].tolist() for a, b in zip(spans.starts, spans.ends, strict=True)]
