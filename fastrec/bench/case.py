"""A case is something to time. A trial is a case at one shape, with its options and dtype."""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter, signature
from typing import Any, get_args

import torch

from fastrec.bench.jobs import Job, time_job
from fastrec.bench.measure import Result
from fastrec.bench.problem import Contest, Draw
from fastrec.ops.random import seeded
from fastrec.settings import check_choice, check_number

DTYPES = ("float32", "bfloat16", "float16")
SWEEP_FLOPS = 2e9  # in a forward pass of a drawn trial; a twentieth in half precision, where torch is slow


@dataclass(frozen=True)
class Trial:
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    model: bool = False  # a shape of the models, which must reach 2x or 75% of the roofline
    target: float | None = None  # a ratio that it must reach besides
    among: str | None = None  # the one rival that `target` is set against, if not the fastest


@dataclass
class Case:
    """`make(draw, *shape, **options)` gives a Problem or a Job. Its signature names the sizes and options."""

    name: str
    make: Callable[..., Any]
    trials: list[Trial]  # the first is the default
    large: tuple[int, ...] = ()  # a shape beyond the cache
    limits: tuple[int, ...] = ()  # of the sweep's sizes
    gpu: list[Trial] = field(default_factory=list)
    backward: bool = True

    def __post_init__(self) -> None:
        _, *parameters = (about := signature(self.make)).parameters.values()
        self.sizes = [p.name for p in parameters if p.kind is not Parameter.KEYWORD_ONLY]
        self.options = {p.name: p for p in parameters if p.kind is Parameter.KEYWORD_ONLY}
        self.is_job = about.return_annotation is Job
        self.passes = (False, True) if self.backward and not self.is_job else (False,)

    def choices(self, option: str) -> tuple[Any, ...]:
        """All that an option takes. For the dropout probability, the two that a sweep tries."""
        kind, default = self.options[option].annotation, self.options[option].default
        return (False, True) if kind is bool else get_args(kind) or (default, 0.2)

    def parse(self, shape: str, given: dict[str, str], dtype: str) -> Trial:
        """A user's trial. What it leaves out is as in the first trial."""
        trial, options = self.trials[0], {}
        sizes = shape.lower().replace(",", "x").split("x") if shape else trial.shape
        with suppress(ValueError):
            sizes = tuple(map(int, sizes))
        if len(sizes) != len(self.sizes) or not all(isinstance(n, int) and n > 0 for n in sizes):
            raise ValueError(
                f"the shape of {self.name} is {' x '.join(self.sizes)}, in positive whole numbers such as"
                f" {'x'.join(map(str, trial.shape))}; got {shape!r}"
            )
        for name, text in given.items():
            if name not in self.options:
                raise ValueError(
                    f"{self.name} has no option {name!r}; it has {', '.join(self.options) or 'none'}"
                )
            if self.options[name].annotation is float:
                number: Any = text
                with suppress(ValueError):
                    number = float(text)
                options[name] = check_number(name, number, float, 0, 0.99)
            else:
                named = {str(choice).lower(): choice for choice in self.choices(name)}
                check_choice(name, text.lower(), tuple(named))
                options[name] = named[text.lower()]
        return Trial(tuple(map(int, sizes)), trial.options | options, dtype)

    def edges(self) -> list[Trial]:
        """One row and odd sizes in each dtype, and a shape beyond the cache."""
        (first, *rest), options = self.trials[0].shape, self.trials[0].options
        shapes = (1, *rest), (first // 32 | 1, *(n // 3 | 1 for n in rest))
        return [Trial(s, options, dtype) for s in shapes for dtype in DTYPES] + [Trial(self.large, options)]

    def drawn(self, seed: int) -> Trial:
        """A trial that nobody tuned for. Sizes are uniform in their logarithm, and a third of them round."""
        rng = random.Random(f"{self.name} {seed}")
        dtype = rng.choice(["float32"] * 6 + list(DTYPES))
        options = {name: rng.choice(self.choices(name)) for name in self.options}
        while True:
            powers = [rng.uniform(0, math.log2(limit)) for limit in self.limits]
            shape = tuple(round(2 ** (round(power) if rng.random() < 1 / 3 else power)) for power in powers)
            with suppress(ValueError):
                draw = Draw(torch.device("cpu"), torch.float32, most=1 << 22)
                if self.make(draw, *shape, **options).flops <= SWEEP_FLOPS / (
                    1 if dtype == "float32" else 20
                ):
                    return Trial(shape, options, dtype)

    def label(self, trial: Trial, backward: bool) -> str:
        parts = [f"{self.name} {'x'.join(map(str, trial.shape))}"]
        for name, value in trial.options.items():
            if value != self.options[name].default or name == "model":
                parts.append(name if value is True else f"{name}={value}")
        parts += [trial.dtype] * (trial.dtype != "float32")
        return ", ".join(parts + ["forward"] * (len(self.passes) > 1 and not backward))

    def run(
        self,
        trial: Trial,
        device: torch.device,
        *,
        backward: bool = True,
        compiled: bool = False,
        seconds: float = 0.5,
        full: bool = True,
    ) -> Result:
        """Checks and times a trial, with backward if the case has one. `full` adds memory and roofline."""

        @cache
        def make(dtype: torch.dtype, calm: bool) -> Any:
            if calm and not options.get("dropout"):
                return make(dtype, False)
            return self.make(
                Draw(device, dtype), *trial.shape, **options | ({"dropout": 0.0} if calm else {})
            )

        options = {name: option.default for name, option in self.options.items()} | trial.options
        dtype, label = getattr(torch, trial.dtype), self.label(trial, backward)
        try:
            with seeded(0, device), torch.cuda.device(device if device.type == "cuda" else -1):
                if self.is_job:
                    return time_job(label, make(dtype, False), device, seconds)
                with torch.set_grad_enabled(backward := backward and self.backward):
                    return Contest(make, dtype, backward).run(label, compiled, seconds, full)
        finally:
            make.cache_clear()  # it refers to itself, so its tensors would wait for the garbage collector
