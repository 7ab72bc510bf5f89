"""An op or a layer beside its rivals in plain PyTorch: how they are checked and timed."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.bench import measure
from fastrec.bench.measure import OURS, Result

TOLERANCE = {4: 2e-3, 2: 0.15}  # by bytes of the dtype. A ReLU that rounding flips sets the scale.
MAX_FLOPS = {"cpu": 1e13, "cuda": 1e16}  # in a forward pass

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # outputs and gradients


class WrongResult(Exception):
    """fastrec's result is not that of plain PyTorch, so its time would mean nothing."""


@dataclass
class Form:
    """A rival with a layout of its own. `into` and `back` convert to and from it, and are never timed."""

    call: Callable[..., Any]
    into: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs
    back: Callable[..., Any] = lambda *outs: outs


@dataclass
class Problem:
    """Every form is called on `inputs`, and shares `weights`. The first rival is the judge of the others.

    Rivals named "compiled..." go through torch.compile. Without one, the rival named "eager" does as well.
    """

    ours: Callable[..., Any]
    rivals: dict[str, Any]  # a function or a Form
    inputs: list[Tensor]
    flops: float = 0  # of the forward pass. With backward it is three times as many.
    weights: list[Any] = field(default_factory=list)
    unread: int = 0  # bytes of the inputs that need not be read
    graph: bool = True  # whether CUDA graphs can capture it

    def forms(self, compiled: bool) -> dict[str, Form]:
        forms = {name: f if isinstance(f, Form) else Form(f) for name, f in self.rivals.items()}
        if "eager" in forms and not any(name.startswith("compiled") for name in forms):
            forms["compiled"] = forms["eager"]
        for name, form in list(forms.items()):
            if name.startswith("compiled") and compiled:
                forms[name] = Form(torch.compile(form.call, dynamic=False), form.into, form.back)
            elif name.startswith("compiled"):
                del forms[name]
        return {OURS: Form(self.ours), **forms}

    def step(self, form: Form, backward: bool) -> Callable[[], Any]:
        """What is timed."""
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in form.into(*self.inputs)]
        if not backward:
            return partial(form.call, *inputs)
        leaves, douts = self._leaves(inputs), [torch.randn_like(x) for x in _tuple(form.call(*inputs))]
        return lambda: torch.autograd.grad(form.call(*inputs), leaves, douts)

    def results(self, form: Form, backward: bool) -> Results:
        """The outputs in our layout, and the gradients for an incoming one that is always the same."""
        outs = _tuple(form.back(*_tuple(form.call(*form.into(*self.inputs)))))
        if not backward:
            return outs, ()
        draw = Draw(outs[0].device, torch.float32)
        douts = [draw(*x.shape).detach().to(x.dtype) for x in outs]
        return [x.detach() for x in outs], torch.autograd.grad(outs, self._leaves(self.inputs), douts)

    def traffic(self, outs: Sequence[Tensor], grads: Sequence[Tensor]) -> int:
        """Bytes. Forward moves the inputs and outputs; backward as much again, and the gradients."""
        floats = [x for x in (*self.inputs, *self.weights, *outs) if x.is_floating_point()]
        once = [*(x for x in self.inputs if not x.is_floating_point()), *grads]
        return (sum(x.nbytes for x in floats) - self.unread) * (1 + bool(grads)) + sum(x.nbytes for x in once)

    def _leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [x for x in (*inputs, *self.weights) if x.requires_grad]


class Draw:
    """Seeded inputs on a device, with the same values in every dtype. No tensor may pass `most` elements."""

    def __init__(self, device: torch.device, dtype: torch.dtype, most: int | None = None) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)
        self.floats = self.generator
        if device.type == "cuda":
            self.floats = torch.Generator(device).manual_seed(0)
            memory = torch.cuda.get_device_properties(device).total_memory
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.most = most or memory // (12 * 4)  # the forms and the check hold a dozen of the largest

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal numbers that want a gradient."""
        self.fits(*shape)
        x = torch.randn(shape, generator=self.floats, device=self.floats.device).mul_(scale).bfloat16()
        return x.to(self.device, self.dtype).requires_grad_()

    def ids(self, count: int, *shape: int) -> Tensor:
        self.fits(*shape)
        return torch.randint(count, shape, generator=self.generator).to(self.device)

    def layer(self, layer: nn.Module) -> Any:
        for weight in layer.parameters():
            weight.data = self(*weight.shape, scale=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5).data
        return layer

    def room(self, *shape: int) -> bool:
        return math.prod(shape) <= self.most

    def fits(self, *shape: int) -> None:
        if not self.room(*shape):
            sizes = " x ".join(f"{n:,}" for n in shape)
            raise ValueError(
                f"this shape needs tensors of {sizes}, which is too much for this machine's memory"
            )


class Contest:
    """Checks every form of a problem, and times them in turns.

    make(dtype, calm) gives the problem in that dtype and, with `calm`, without its dropout.
    """

    def __init__(
        self, make: Callable[[torch.dtype, bool], Problem], dtype: torch.dtype, backward: bool
    ) -> None:
        self.make, self.dtype, self.backward = make, dtype, backward
        self.problem, self.calm = make(dtype, False), make(dtype, True)
        self.device = self.problem.inputs[0].device

    def run(self, case: str, compiled: bool, seconds: float, full: bool) -> Result:
        """`full` also checks the rivals, and adds the memory and the roofline."""
        problem, notes, steps, timers, warm_up = self.problem, {}, {}, {}, {}
        if problem.flops > MAX_FLOPS[self.device.type]:
            raise ValueError(f"{case} takes {problem.flops:.0e} operations a call, which is too long to time")
        if compiled:
            torch.compiler.reset()
        for name, form in problem.forms(compiled).items():
            try:
                start = time.perf_counter()
                found = problem.results(form, self.backward) if full or name == OURS else None
                warm_up[name], steps[name] = time.perf_counter() - start, problem.step(form, self.backward)
                timers[name] = measure.timer(steps[name], self.device, problem.graph)
            except Exception as error:  # no compiler, or a kernel of torch's that refuses the shape
                if name in (OURS, "eager"):
                    raise
                notes[name] = f"left out: {(str(error).strip() or repr(error)).splitlines()[0]}"
                continue
            if found and (fault := self._fault(name, found)):
                if name == OURS:
                    raise WrongResult(f"{case}: {fault}")
                notes[name] = f"timed, although {fault}"
        result = measure.race(case, timers, 3 if full else 1, seconds, warm=full)
        result.notes = notes
        if full:
            result.warm_up = warm_up
            peaks = {name: measure.growth(steps[name], self.device) for name in timers}
            result.memory = {name: peak for name, peak in peaks.items() if peak is not None}
            traffic = problem.traffic(*([x.to(self.dtype) for x in part] for part in self._truth))
            flops = problem.flops * (3 if self.backward else 1)
            result.roofline = measure.roofline(flops, traffic, self.device, self.dtype)
        return result

    @cached_property
    def _truth(self) -> Results:
        return self._judged(torch.float32)

    @cached_property
    def _dropped(self) -> float:
        """By how much dropout changes plain PyTorch's output."""
        return _size(self._judged(self.dtype, calm=False)[0][0] - self._truth[0][0])

    def _judged(self, dtype: torch.dtype, calm: bool = True) -> Results:
        problem = self.make(dtype, calm)
        return problem.results(list(problem.forms(False).values())[1], self.backward)

    def _fault(self, name: str, found: Results) -> str | None:
        if self.calm is not self.problem:  # Masks differ, but in a large output they change as much.
            out, forms = found[0][0], self.calm.forms(False)
            change, usual = _size(out - self._truth[0][0]), self._dropped
            if not (
                math.isfinite(change) and (out.numel() < 1 << 16 or usual / 1.5 <= change <= usual * 1.5)
            ):
                return f"dropout changes the output by {change:.3g}, and plain PyTorch's by {usual:.3g}"
            if name not in forms:
                return None
            found = self.calm.results(forms[name], self.backward)
        tolerance, errors = TOLERANCE[self.dtype.itemsize], _errors(found, self._truth)
        usuals = dict.fromkeys(errors, 0.0)
        if not all(error <= tolerance for error in errors.values()):  # The problem may be ill-conditioned.
            exact = self._judged(torch.float64)
            errors, usuals = _errors(found, exact), _errors(self._judged(self.dtype), exact)
        faults = (what for what, error in errors.items() if not error <= max(tolerance, 4 * usuals[what]))
        return next((f"{what} differs from plain PyTorch's by {errors[what]:.2%}" for what in faults), None)


def _errors(found: Results, truth: Results) -> dict[str, float]:
    """A gradient that should be zero is rounding alone, so each is also judged by the largest of them."""
    errors = {}
    for kind, ours, theirs in zip(("output", "gradient"), found, truth, strict=True):
        floor = max([1e-3, *map(_size, theirs)]) / 10
        for number, (x, y) in enumerate(zip(ours, theirs, strict=True), 1):
            errors[f"{kind} {number}"] = (
                _size(x - y) / max(_size(y), floor) if x.shape == y.shape else math.inf
            )
    return errors


def _size(x: Tensor) -> float:
    return x.detach().float().square().mean().sqrt().item()


def _tuple(outs: Any) -> Sequence[Tensor]:
    return (outs,) if isinstance(outs, Tensor) else outs
