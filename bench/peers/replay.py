"""RePlay 0.22 at its fastest: its model in a bare loop on ready tensors, with fused Adam.

That leaves out its Parquet reader, its transforms and Lightning. "Buckets" is its own encoder for ragged
batches, which sorts the users within each.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from replay.data import FeatureHint, FeatureType
from replay.data.nn import TensorFeatureInfo, TensorSchema
from replay.nn.lightning.postprocessor import SeenItemsFilter
from replay.nn.loss import BCESampled
from replay.nn.sequential import SasRec
from replay.nn.sequential.length_bucket import LengthBucketedQueryEncoder
from torch import Tensor

from bench.peers import BATCH, BETAS, DIM, HISTORY, LR, SERVED, K, Task, user_batches


def histories(task: Task) -> tuple[Tensor, int]:
    """[users, longest], padded on the left with the number of items, and that number."""
    users, items = task.events()
    count, sizes = int(items.max()) + 1, np.bincount(users)
    table = np.full((len(sizes), sizes.max()), count)
    table[np.arange(sizes.max()) >= sizes.max() - sizes[:, None]] = items[users.argsort(kind="stable")]
    return torch.from_numpy(table), count


def build(task: Task, count: int) -> SasRec:
    item = TensorFeatureInfo(
        "item_id",
        FeatureType.CATEGORICAL,
        is_seq=True,
        feature_hint=FeatureHint.ITEM_ID,
        cardinality=count,
        padding_value=count,
        embedding_dim=DIM,
    )
    model = SasRec.from_params(TensorSchema([item]), DIM, 1, 2, task.max_len, task.dropout)
    return SasRec(model.body, BCESampled()) if task.loss == "bce" else model


def epochs(task: Task) -> dict[str, Any]:
    def trainer(by_length: bool, buckets: bool) -> Any:
        model = build(task, count)
        if buckets:
            model.body.encoder = LengthBucketedQueryEncoder(model.body.encoder, 32, sequence_shift=0)
        optimizer = torch.optim.Adam(model.parameters(), LR, betas=BETAS, fused=True)

        def epoch(steps: int | None) -> None:
            for users in user_batches(lengths, BATCH, by_length, steps):
                window = windows[users, -1 - int(lengths[users].max()) if by_length else 0 :]
                inputs, targets = window[:, :-1], window[:, 1:, None].contiguous()
                real, negatives = inputs != count, torch.randint(count, targets.shape)
                optimizer.zero_grad()
                loss = model({"item_id": inputs}, real, None, targets, negatives, real[..., None])["loss"]
                loss.backward()
                optimizer.step()
            assert loss.isfinite()

        return epoch

    table, count = histories(task)
    windows = table[(table != count).sum(1) > 1, -task.max_len - 1 :]
    lengths = (windows != count).sum(1) - 1
    forms = {"padded": (False, False), "buckets": (False, True), "by length": (True, False)}
    return {f"RePlay, {name}": trainer(*how) for name, how in forms.items()}


def answers(task: Task) -> dict[str, Any]:
    @torch.inference_mode()
    def top(by_length: bool, size: int, everyone: bool, times: int) -> None:
        for _ in range(times):
            for window, real, seen in batches[by_length, size] if everyone else [single[by_length]]:
                scores = unseen.on_prediction({"seen_ids": seen}, model({"item_id": window}, real)["logits"])
                best = scores.topk(K).indices
        assert not torch.isin(best[0], seen[0]).any()

    def batch(rows: Tensor, by_length: bool) -> tuple[Tensor, ...]:
        longest = int((rows != count).sum(1).max())
        window = rows[:, -(min(longest, task.max_len) if by_length else task.max_len) :].contiguous()
        return window, window != count, rows[:, -longest:].contiguous()

    table, count = histories(task)
    model, unseen = build(task, count).eval(), SeenItemsFilter(count)
    lengths = (table != count).sum(1)
    forms = {"padded": False, "by length": True}
    batches = {
        (by_length, size): [
            batch(table[users], by_length) for users in user_batches(lengths, size, by_length, SERVED // size)
        ]
        for by_length in forms.values()
        for size in (32, 128)
    }
    guest = torch.cat([torch.full((task.max_len - HISTORY,), count), torch.arange(HISTORY)])[None]
    single = [batch(guest, by_length) for by_length in forms.values()]
    return {
        f"RePlay, {form}, batches of {size}": partial(top, by_length, size)
        for form, by_length in forms.items()
        for size in (32, 128)
    }
