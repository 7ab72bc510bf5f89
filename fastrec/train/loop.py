"""The training loop. It knows a model only as a module that turns a batch into a loss."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec import team
from fastrec.data.plan import Planned, Shard
from fastrec.data.unseen import derive
from fastrec.ops.random import reseed
from fastrec.settings import Settings
from fastrec.train import heap
from fastrec.train.average import Average
from fastrec.train.checkpoint import Checkpoint
from fastrec.train.progress import Reporter, Row
from fastrec.train.signals import Signals
from fastrec.train.step import Step

LINE_STEPS = 1000  # between the lines of metrics within an epoch


class Execution(NamedTuple):
    """How a step is worked out. A run may resume with others."""

    accumulate: int = 1
    bfloat16: bool = False


@dataclass
class Position:
    """Batches and dropout follow from the epoch and the step, so these are also the random state."""

    epoch: int = 1
    step: int = 0  # how many of the epoch's are done
    seconds: float = 0  # that they took
    best_epoch: int = 0
    best_score: float = -math.inf
    stopped: bool = False
    lines: list[Row] = field(default_factory=list)


class Trainer:
    """`validate` returns the model's metrics; the one named `goal` decides which epoch is kept."""

    def __init__(
        self,
        model: nn.Module,
        batches: Planned,
        settings: Settings,
        validate: Callable[[], Row] | None,
        goal: str,
        how: Execution = Execution(),  # noqa: B008
    ) -> None:
        self.model, self.batches, self.settings = model, batches, settings
        self.validate, self.goal, self.team = validate, goal, team.current()
        self.shard = Shard(self.team.rank, self.team.size, how.accumulate)
        self.step = Step(model, settings.lr, how.bfloat16, batches.fixed and how.accumulate == 1)
        self.average = Average(self.weights.values() if settings.averaging else [])
        self.at, self.between_steps = Position(), True
        self.best_weights: dict[str, Tensor] = {}
        self.began = False

    @property
    def history(self) -> list[Row]:
        """A row for each epoch."""
        ends = (row for row in self.at.lines if isinstance(row["epoch"], int))
        return [{name: value for name, value in row.items() if name != "step"} for row in ends]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's state, with what is tied under one name."""
        return dict({id(x): (name, x) for name, x in self.model.state_dict(keep_vars=True).items()}.values())

    def run(
        self, reporter: Reporter, checkpoint: Checkpoint | None = None, signals: Signals | None = None
    ) -> None:
        """However it ends, the model is left in eval mode, with the best weights if any were set aside."""
        self.checkpoint, self.signals = checkpoint, signals or Signals()
        if checkpoint:
            checkpoint.restore(self)
            checkpoint.saved = self.at.epoch, self.at.step
        if self.team.joined:
            for x in self.tensors().values():
                self.team.copy_(x)
        at, steps, self.began = self.at, len(self.batches), True
        showing = reporter.showing(self.settings.epochs, steps, (at.epoch - 1) * steps + at.step, at.lines)
        try:
            with self.signals.held(), showing, heap.kept():
                while at.epoch <= self.settings.epochs and not at.stopped:
                    self._train(reporter)
                    reporter.line(self._judge())
                    self._save("epoch")
                if at.epoch <= self.settings.epochs:
                    reporter.console.print(f"stopped early: epoch {at.best_epoch} validated best")
        finally:
            try:
                with self.signals.held():
                    self._save("now")
            finally:
                self.model.eval().zero_grad()
                if self.best_weights:
                    self.model.load_state_dict(self.best_weights)
        self.signals.stop(max(self.team.everyones(self.signals.pending)))

    def _train(self, reporter: Reporter) -> None:
        at, steps, start = self.at, len(self.batches), time.perf_counter() - self.at.seconds
        plan, every = self.batches.plan(at.epoch, at.step, self.shard), max(steps // 16, 16)
        pieces = zip(self.batches.build(plan), plan.shares.tolist(), strict=True)
        self.model.train()
        while at.step < steps:
            reseed(derive(plan.seed, at.step, self.team.rank, -1), self.step.device)
            self.between_steps = False
            signal = self.step(islice(pieces, self.shard.pieces), self.signals.pending)
            at.step += 1
            if (steps - at.step) % every == 0:
                self.average.add()
            at.seconds, self.between_steps = time.perf_counter() - start, True
            if at.step % LINE_STEPS == 0 and at.step < steps:
                at.lines.append(self._line(at.epoch - 1 + at.step / steps))
                reporter.line(at.lines[-1])
            reporter.step()
            self.signals.stop(signal if self.team.joined else self.signals.pending)
            self._save("step")
        self.step.total.item()  # a GPU is still at work
        at.seconds = time.perf_counter() - start

    def _line(self, epoch: float) -> Row:
        at = self.at
        if not self._is_finite():
            raise ValueError(f"the loss stopped being finite in epoch {at.epoch}; try a lower lr")
        step, loss = (at.epoch - 1) * len(self.batches) + at.step, self.step.total.item() / at.step
        return {"epoch": epoch, "step": step, "loss": loss, "seconds": at.seconds}

    def _is_finite(self) -> bool:
        sums = [self.step.total.float(), *(p.detach().sum() for p in self.model.parameters())]
        return bool(torch.stack(sums).isfinite().all())

    def _judge(self) -> Row:
        """Ends the epoch, and validates when that is due. Until there is a score, the latest is the best."""
        at, settings, metrics = self.at, self.settings, {}
        row = self._line(at.epoch)
        for x in self.weights.values():
            if not isinstance(x, nn.Parameter):  # such as a batch norm's, which differ between processes
                self.team.copy_(x)
        self.model.eval()
        with self.average.applied():
            if self.validate and (at.epoch % settings.eval_every == 0 or at.epoch == settings.epochs):
                with self.signals.held(False):  # it may take longer than a scheduler waits
                    self.signals.stop(self.signals.pending)
                    metrics = self.validate()
                metrics = self.team.lead(lambda: metrics)  # rounding must not make one process stop alone
            score = metrics.get(self.goal, -math.inf)
            if score > at.best_score or at.best_score == -math.inf:
                at.best_epoch, at.best_score = at.epoch, score
                # Otherwise the last weights are the result, and after a failure no one holds the model.
                if self.validate or self.checkpoint or settings.averaging or settings.model == "custom":
                    self._keep_best()
        at.stopped = bool(metrics) and at.epoch - at.best_epoch >= settings.patience
        at.lines.append(row | {f"valid_{name}": value for name, value in metrics.items()})
        at.epoch, at.step, at.seconds = at.epoch + 1, 0, 0
        self.step.total.zero_()
        return at.lines[-1]

    def _keep_best(self) -> None:
        for name, x in self.model.state_dict().items():
            if name not in self.best_weights:
                self.best_weights[name] = torch.empty(x.shape, dtype=x.dtype, device="cpu")
            self.best_weights[name].copy_(x)

    def _save(self, occasion: str) -> None:
        position = self.at.epoch, self.at.step
        if not (self.checkpoint and self.between_steps):
            return
        if self.checkpoint.due(occasion, position) and self._is_finite():
            self.checkpoint.save(self, position)

    def facts(self) -> dict[str, Any]:
        """With `tensors`, all that training needs to go on."""
        return {"at": asdict(self.at), "averaged": self.average.count, "adam": self.step.optimizer.layout}

    def adopt(self, facts: dict[str, Any]) -> None:
        """Afterwards `tensors` has a place for each tensor that came with these `facts`."""
        self.at, self.average.count = Position(**facts["at"]), facts["averaged"]
        for place, by_rows in facts["adam"]:
            self.step.optimizer.start(place, by_rows)
        if self.at.best_epoch:
            self._keep_best()

    def tensors(self) -> dict[str, Tensor]:
        adam = {f"{i}.{j}": x for i, state in self.step.optimizer.state.items() for j, x in enumerate(state)}
        groups: dict[str, dict[Any, Any]] = {"weights": self.weights, "best": self.best_weights, "adam": adam}
        groups |= {"average": dict(enumerate(self.average.means)), "loss": {"total": self.step.total}}
        return {f"{group}.{name}": x.detach() for group, each in groups.items() for name, x in each.items()}
