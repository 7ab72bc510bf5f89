"""From a log to a trained and tested recommender."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastrec import team
from fastrec.data.counts import popularity, users_repeat
from fastrec.data.log import Log
from fastrec.data.split import split_log
from fastrec.engines import ENGINES
from fastrec.engines.base import Trained
from fastrec.ops.random import seeded
from fastrec.reading.log import read_log
from fastrec.reading.sources import Source
from fastrec.reading.titles import Titles
from fastrec.recommender import folder
from fastrec.recommender.device import Device, choose_device, in_bfloat16, plain_torch
from fastrec.recommender.further import Further
from fastrec.recommender.histories import log_checksum
from fastrec.recommender.limits import check_model
from fastrec.recommender.serving import Recommender
from fastrec.recommender.training import Job, train
from fastrec.settings import Settings, check_choice, check_number
from fastrec.train.loop import Execution


@plain_torch
def fit(
    log: Log | Source,
    model: str | torch.nn.Module | None = None,
    split: str | float | None = "auto",
    out: folder.Where | None = None,
    preset: str | None = None,
    *,
    start: folder.Where | Recommender | None = None,
    device: Device = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_every: float | None = None,
    accumulate: int = 1,
    precision: str | None = None,
    distributed: bool = True,
    progress: bool = True,
    callback: Callable[[dict[str, float]], object] | None = None,
    titles: Any = None,
    **settings: Any,
) -> Recommender:
    """Trains a model on `log`, or on what `read_log` reads from it, and tests it.

    model: "sasrec" (the default), "dumn", "acf", or a sequence model of your own, which is trained in place.
        That maps (items [tokens], offsets [sequences + 1]) to states [tokens, dim], and has a `table`
        [items, dim].
    split: the test part. "last" is each user's last event, 0.1 each user's last tenth, and a condition such
        as "time >= 2024-03-01" the rows that meet it. Validation, to stop early, is cut from the end of the
        rest. None trains on everything for exactly `epochs`. By default "last", or 0.1 for DUMN.
    out: a folder to save the run in. An existing run is replaced only with `overwrite`.
    resume: go on from the checkpoint in `out`, or start where there is none yet.
    checkpoint_every: seconds between checkpoints. By default they take about 2% of the time.
    accumulate: work each batch out in this many pieces, to save memory.
    precision: "float32" or "bfloat16", which is SASRec's default on a GPU that has it.
    distributed: under torchrun or in a process group, train one model together. `batch_size` is their sum.
    callback: gets each line of metrics, as a dict.
    start: a run to train further from, with its weights and settings. `log` is then a newer export: the
        whole log again, or only the new rows. The run itself is left as it is.
    refit: after the test, also train on the held-out events. The metrics stay those from before.
    preset: "paper" for the settings of the model's paper.
    titles: for the run's report, {item id: title} or a table with those two columns.
    settings: fields of `fastrec.settings.Settings`, such as `dim` or `epochs`. They override the preset.
        Without either, they follow from the log's statistics.

    SASRec and DUMN also take `items` (a table of features) and `types` ({column: "category", "number",
    "list", "vector" or "ignore"}), and DUMN `users` and `context` (columns of the log).
    ACF also takes `components`: a file as `fastrec.embed` writes, or {item id: array [count, width]}.
    """
    if isinstance(model, torch.nn.Module):
        model, settings["module"] = "custom", model
    given = {name: value for name, value in (settings | {"model": model}).items() if value is not None}
    given |= {} if isinstance(split, str) and split == "auto" else {"split": split}
    further = None if start is None else Further(start, out)
    given = further.arguments(preset, given) if further else {"model": "sasrec"} | given
    check_choice("model", given["model"], tuple(ENGINES))
    kind = ENGINES[given["model"]]
    inputs = {name: given.pop(name) for name in kind.inputs if name in given}
    inputs |= {"older": further.older} if further else {}
    asked, device = Settings.resolve(preset, **given), choose_device(device)  # refused before a long read
    accumulate = check_number("accumulate", accumulate, int, 1, 1024)
    how = Execution(accumulate, in_bfloat16(precision, device, kind.half))
    if checkpoint_every is not None:
        checkpoint_every = check_number("checkpoint_every", checkpoint_every, float, 0, 10**9)
    if resume and out is None:
        raise ValueError("resume=True needs out=, the folder of the run")
    if not (callback is None or callable(callback)):
        raise ValueError(f"callback must be a function, got {type(callback).__name__}")
    if further:
        log = further.join(log)
    elif not isinstance(log, Log):
        log = read_log(log)
    titles = None if titles is None else Titles.read(titles, log.form)
    job = Job(out, overwrite, resume, checkpoint_every, progress, callback, titles, how, asked.refit, inputs)
    with team.together(device) if distributed else team.alone():
        log = kind.select(log, asked, **inputs)
        parts = further.split(log, asked) if further else split_log(log, asked.split, asked.since)
        suggested, repeats = kind.suggest(log, parts, asked), users_repeat(parts, log.num_items)
        suggested |= further.suggest(log) if further else {}
        suggested |= {"skip_seen": False} if repeats else {}
        chosen = replace(Settings.resolve(preset, suggested, **given), refit=False)  # until it has happened
        check_model(chosen, log.num_users, log.num_items, device, parts.train.lengths)
        with seeded(chosen.seed, device), torch.enable_grad():
            picks, checksum = popularity(log, parts.train), log_checksum(log)
            trained = Trained(chosen, log.users, log.items, picks, not repeats, checksum, log.form)
            engine = (further or kind).prepare(trained, log, parts, **inputs)
            engine.model.to(device, torch.float32)
            return train(engine, parts, job)
