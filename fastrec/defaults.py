"""Default settings, from the statistics of a log's training part. docs/quality.md has what they reach."""

import math
from typing import Any

SOFTMAX_ITEMS = 8_000  # above this, the whole softmax takes most of a step's time
DENSE_ITEMS = 50_000  # from this on, so does a dense Adam step
BATCH_TOKENS = 3000
RICH = 100  # events for each item, from which a larger model pays and learns in fewer steps
LONG = 30  # events in a history, on average
BATCH_PAIRS = 20_000  # for ACF
MEMORY_LIMIT = "2GB"  # for reading a log
BACKBONE, WIDTH, FRAMES = "resnet50.a1_in1k", 128, 16  # for embed


def suggest(
    users: int, items: int, events: int, tokens: int, validated: bool, softmax: bool = False
) -> dict[str, Any]:
    """`tokens` is the size of an epoch: one window for each user. `softmax` says that it was asked for."""
    steps = max(tokens / BATCH_TOKENS, 8)
    rich = events / items >= RICH and items <= SOFTMAX_ITEMS  # sampled negatives need the gentler settings
    return {
        "loss": "softmax" if items <= SOFTMAX_ITEMS else "sampled",
        "row_updates": items >= DENSE_ITEMS,
        # It takes a table of a batch's users x the softmax's items.
        "skip_seen": events / users >= LONG and not (softmax and items > DENSE_ITEMS),
        # The fewer events an item has, the sooner its embedding learns them by heart.
        "dropout": round(min(max(0.5 - 0.13 * math.log(events / items / 13), 0.1), 0.5), 2),
        "lr": 0.005 if rich else 0.003,
        "expansion": 4 if rich else 1,
        "batch_size": math.ceil(users / steps),
        "epochs": min(max(round((5000 if rich else 12_000) / steps), 20), 200 if validated else 30),
        "patience": min(max(round(500 / steps), 5), 40),
    }


def suggest_dumn(ids: int, impressions: int, validated: bool) -> dict[str, Any]:
    """`ids` counts users and items. A click model learns its ids by heart within a few passes."""
    batch_size = min(max(impressions // 200, 32), 1024)
    steps = math.ceil(max(impressions, 1) / batch_size)
    return {
        "row_updates": ids > 4 * DENSE_ITEMS,
        "batch_size": batch_size,
        "l2": float(f"{min(50 / max(impressions, 1), 3e-4):.1g}"),  # a prior, which more data outweighs
        "epochs": min(max(round(3000 / steps), 4), 20) if validated else min(max(round(600 / steps), 2), 10),
    }


def suggest_acf(users: int, items: int, events: int) -> dict[str, Any]:
    """A batch holds whole histories. A small log still gets a few dozen steps in an epoch."""
    batch_size = max(
        math.ceil(users / max(events / BATCH_PAIRS, 48)), min(8, BATCH_PAIRS * users // max(events, 1)), 1
    )
    return {
        "row_updates": users + 2 * items > 4 * DENSE_ITEMS,
        "batch_size": batch_size,
        "epochs": min(max(round(6000 * batch_size / max(users, 1)), 10), 30),
    }
