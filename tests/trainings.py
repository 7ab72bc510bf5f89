"""Small trainings of every kind, which tests repeat on several processes, in pieces, or with breaks."""

import os
import socket
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import fastrec
from fastrec.data.synthetic import feed_log
from tests.logs import CLICKS, FEEDBACK, QUICK, small_log

SASREC = QUICK | {"batch_size": 20}  # 61 users: the last batch has one
DUMN = CLICKS | {"model": "dumn", "epochs": 2, "dim": 8, "slots": 8, "max_len": 8}
ACF = {"model": "acf", "dim": 8, "epochs": 2, "batch_size": 20, "progress": False, "device": "cpu"}
CASES = {
    "softmax": SASREC | {"skip_seen": True},
    "sampled": SASREC | {"loss": "sampled", "negatives": 32, "row_updates": True, "user_embedding": True},
    "bce": SASREC | {"loss": "bce", "valid_negatives": 10},
    "features": SASREC | {"loss": "sampled", "negatives": 32, "row_updates": True, "hide_items": 0.0},
    "dumn": DUMN,
    "dumn by rows": DUMN | {"row_updates": True},
    "acf": ACF,
    "acf by rows": ACF | {"row_updates": True},
}


def fit(case, size=61, **options):
    options, log = CASES[case] | options, small_log(size)
    if options.get("model") == "dumn":
        log = fastrec.read_log(feed_log(20), **FEEDBACK)
    if case == "features":
        options["items"] = pd.DataFrame({"item_id": log.items.ids, "show": [x[:4] for x in log.items.ids]})
    if options.get("model") == "acf":
        draw = np.random.default_rng(0).normal
        options["components"] = {item: draw(size=(3, 4)).astype("float32") for item in log.items.ids}
    # With its own epsilon, Adam turns a gradient that is nothing but rounding into a whole step.
    with patch("fastrec.train.adam.EPSILON", 1e-4):
        return fastrec.fit(log, **options)


def calm(case):
    """Without dropout, whose masks follow a token's place in its piece."""
    return {} if "model" in CASES[case] else {"dropout": 0.0}


def assert_alike(ours, theirs):
    """Within rounding."""
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-5)
    np.testing.assert_allclose(ours.history.loss, theirs.history.loss, rtol=1e-5)
    assert ours.metrics.keys() == theirs.metrics.keys()
    np.testing.assert_allclose(list(ours.metrics.values()), list(theirs.metrics.values()), atol=1e-4)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)
    assert ours.metrics == theirs.metrics
    np.testing.assert_allclose(*(x.history.drop(columns="seconds") for x in (ours, theirs)), rtol=1e-14)


def torchrun(processes, *arguments, **options):
    """Starts torchrun on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launch.split(), str(processes), *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, **options)
