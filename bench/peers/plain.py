"""The plain baseline, padded and in batches of like length."""

from functools import partial
from typing import Any

import torch

import fastrec
from bench import baseline, ladder
from bench.peers import HISTORY, SERVED, Task, user_batches
from fastrec.settings import Settings

FORMS = {"padded": False, "by length": True}


def epochs(task: Task) -> dict[str, Any]:
    log, settings = fastrec.read_log(task.file), Settings.resolve("paper", **task.settings())
    return {
        f"plain, {form}, {mode}": baseline.trainer(log, settings, by_length, mode == "compiled")
        for mode in ("eager", "compiled")
        for form, by_length in FORMS.items()
    }


def rungs(task: Task) -> dict[str, Any]:
    log, settings = fastrec.read_log(task.file), Settings.resolve("paper", **task.settings())
    return {
        name: baseline.trainer(log, settings, False, False, make=partial(ladder.Rung, height=height))
        for height, name in enumerate(ladder.RUNGS)
    }


def answers(task: Task) -> dict[str, Any]:
    def top(by_length: bool, size: int, everyone: bool, times: int) -> None:
        for _ in range(times):
            for batch in batches[by_length, size] if everyone else [single[by_length]]:
                model.top(*batch)

    def batch(users: torch.Tensor, by_length: bool) -> tuple[Any, ...]:
        seen = torch.repeat_interleave(offsets.diff()[users]), torch.cat([histories[user] for user in users])
        return windows[users, : lengths[users].max() if by_length else None], lengths[users], seen

    log = fastrec.read_log(task.file)
    model = baseline.PlainSASRec(log.num_items, Settings.resolve("paper", **task.settings())).eval()
    (windows, lengths), (values, offsets) = baseline.last_windows(log, task.max_len), log.events
    histories = values.split(offsets.diff().tolist())
    batches = {
        (by_length, size): [
            batch(users, by_length) for users in user_batches(lengths, size, by_length, SERVED // size)
        ]
        for by_length in FORMS.values()
        for size in (32, 128)
    }
    single = [(torch.arange(n)[None], torch.tensor([HISTORY])) for n in (task.max_len, HISTORY)]
    return {
        f"plain, {form}, batches of {size}": partial(top, by_length, size)
        for form, by_length in FORMS.items()
        for size in (32, 128)
    }
