"""An engine's training from start to end, with its run folder. Of several processes, the first writes."""

import json
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fastrec import storage, team
from fastrec.data.split import Split
from fastrec.engines.base import Engine
from fastrec.reading.titles import Titles
from fastrec.recommender import folder
from fastrec.recommender.refit import gently, refitting
from fastrec.recommender.serving import Recommender
from fastrec.settings import Settings
from fastrec.train.checkpoint import Checkpoint, differences
from fastrec.train.loop import Execution, Trainer
from fastrec.train.progress import Reporter, Row
from fastrec.train.signals import Signals


@dataclass(frozen=True)
class Job:
    """The arguments of `fit` beside the engine's settings."""

    out: folder.Where | None
    overwrite: bool
    resume: bool
    checkpoint_every: float | None
    progress: bool
    callback: Callable[[Row], object] | None
    titles: Titles | None
    how: Execution
    refit: bool  # the engine's settings say so only once it has been refitted
    inputs: dict[str, Any]


def train(engine: Engine, parts: Split, job: Job) -> Recommender:
    settings, crew = engine.settings, team.current()
    validate = engine.validator(parts) if settings.split else None
    trainer = Trainer(engine.model, engine.batches(parts), settings, validate, engine.goal, job.how)
    identity = _identity(engine) if job.out is not None or crew.joined else {}
    first, *others = crew.everyones(identity)
    for rank, other in enumerate(others, 1):
        if text := differences(other, first) or differences(first, other):
            raise ValueError(
                f"the processes are to train one model, but process {rank} has {text};"
                " for a model in each, pass distributed=False"
            )
    with ExitStack() as stack:
        reporter = Reporter() if crew.rank else Reporter(job.progress, job.callback)

        def occupy() -> Path | None:
            if job.out is None:
                return None
            run = _claim(job, engine)
            reporter.file = stack.enter_context(folder.occupied(run, keep=job.resume))
            return run

        run, signals = crew.lead(occupy), stack.enter_context(Signals())

        def follow(trainer: Trainer, name: str, reporter: Reporter) -> None:
            checkpoint = run and Checkpoint(run / folder.CHECKPOINT / name, identity, job.checkpoint_every)
            trainer.run(reporter, checkpoint or None, signals)

        def afterwards(name: str, engine: Engine, parts: Split, settings: Settings, shown: bool) -> None:
            later = Trainer(engine.model, engine.batches(parts), settings, None, engine.goal, job.how)
            # More epochs lead to other weights, for which an earlier state is of no use.
            follow(later, folder.LATER_STATE.replace("*", f"{name}-{trainer.at.epoch}"), Reporter(shown))

        if job.progress and not crew.rank and len(features := engine.features):
            print(features.to_string(index=False), file=sys.stderr)
        try:
            follow(trainer, folder.STATE, reporter)
            if validate and settings.catch_up:
                afterwards("catch-up", engine, parts._replace(train=parts.valid), gently(settings), False)
            rec = _settled(engine, trainer, job)
            if settings.split:
                rec.metrics = rec.evaluate()
                if job.refit:
                    grown, events, how = refitting(rec, parts, trainer.at.best_epoch, job.inputs)
                    afterwards("refit", grown, events, how, job.progress and not crew.rank)
                    metrics, rec = rec.metrics, _settled(grown, trainer, job)
                    rec.metrics = metrics
            if run:
                crew.lead(lambda: _finish(rec, run))
        except BaseException as error:  # Ctrl-C too
            if run and not crew.rank:
                with team.alone():
                    _salvage(error, run, engine, trainer, job)
            raise
    return rec


def _identity(engine: Engine) -> dict[str, Any]:
    """What all processes, and a checkpoint, must agree on. A key is also the words for its difference."""
    trained, columns = engine.trained, engine.log.columns
    notes = {name: value for name, value in trained.notes.items() if name not in engine.places}
    cells = pd.util.hash_pandas_object(columns, index=False).to_numpy().tobytes() if columns.size else b""
    return engine.settings.own() | {
        "other events": zlib.crc32(cells, trained.log_checksum),
        "other users": zlib.crc32(trained.users.to_bytes()),
        "other items": zlib.crc32(trained.items.to_bytes()),
        "other features or inputs": storage.seal(json.dumps(notes), trained.arrays),
    }


def _claim(job: Job, engine: Engine) -> Path:
    """Resuming may replace a finished model only by the next stage of the same training."""
    assert job.out is not None
    run = folder.claim(job.out, job.overwrite or job.resume)
    if job.resume and not job.overwrite and (run / folder.MODEL).exists():
        with storage.blamed(run / folder.MODEL):
            about = storage.read(run / folder.MODEL)[1]
        theirs = about["settings"] | {"other events": about["log_checksum"]}
        ours = engine.settings.own() | {"refit": job.refit, "other events": engine.trained.log_checksum}
        if text := differences(theirs, ours):
            raise ValueError(
                f"{run} cannot be resumed, as its model has {text}; if --overwrite was replacing that model,"
                " pass both --overwrite and --resume"
            )
        if not (run / folder.CHECKPOINT / folder.STATE).exists():
            raise FileExistsError(
                f"{run} is finished and has no checkpoint; pass overwrite=True (--overwrite) to train it anew"
            )
    return run


def _settled(engine: Engine, trainer: Trainer, job: Job) -> Recommender:
    engine.settle()
    return Recommender(engine, {}, pd.DataFrame(trainer.history), job.titles)


def _finish(rec: Recommender, run: Path) -> None:
    rec.save(run, overwrite=True)
    for path in (run / folder.CHECKPOINT).glob(folder.LATER_STATE):
        path.unlink()


def _salvage(error: BaseException, run: Path, engine: Engine, trainer: Trainer, job: Job) -> None:
    """Leaves the best model so far as a run of its own, and says what there is."""
    if trainer.began and trainer.best_weights:
        with suppress(OSError):  # a full disk, which `error` tells of already
            _settled(engine, trainer, job).save(run / folder.CHECKPOINT, overwrite=True)
            error.add_note(f"the model of epoch {trainer.at.best_epoch} is in {run / folder.CHECKPOINT}")
    if not isinstance(error, ValueError) and (run / folder.CHECKPOINT / folder.STATE).exists():
        error.add_note("resume=True (--resume) goes on from the last checkpoint")
