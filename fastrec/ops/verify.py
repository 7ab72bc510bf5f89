"""Compares an op with its reference. `fastrec doctor`, the GPU self-check and the tests share it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastrec.ops.block import SEEDS
from fastrec.ops.dispatch import backend
from fastrec.ops.examples import OP_EXAMPLES, Call, InputFactory
from fastrec.ops.random import seeded, supply_seeds
from fastrec.ops.self_check import Failure

# Of the self-check, relative to a tensor's largest value: several times the error of a correct kernel.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TF32_TOLERANCE = 2e-2
MIN_SCALE = 0.1  # Replaces a smaller largest value, since some gradients are zero but for rounding.


def results(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """call(*inputs) and its gradients. Every run has the same dropout masks and incoming gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with seeded(0, inputs[0].device):
        out = call(*leaves)
        dout = torch.randn(out.shape).bfloat16().to(out)  # exact in every dtype
    return [out.detach(), *(torch.autograd.grad(out, leaves, dout) if out.requires_grad else ())]


def error_shares(call: Call, inputs: Sequence[Tensor]) -> list[float]:
    """The error against float64 of the output and of each gradient, as a share of what is allowed.

    Allowed is twice the error of eager PyTorch in the same dtype, plus rounding: one unit in the last place
    of the result, and eight in that of the float32 sums. NaN gives infinity.
    """
    with backend("reference"):
        exact, eager = results(call, [x.double() for x in inputs]), results(call, inputs)
    rounding = torch.finfo(inputs[0].dtype).eps + 8 * torch.finfo(torch.float32).eps
    shares = []
    for ours, theirs, truth in zip(results(call, inputs), eager, exact, strict=True):
        if ours.shape != truth.shape or ours.dtype != theirs.dtype:
            raise AssertionError(f"got {ours.dtype} {ours.shape}, not {theirs.dtype} {truth.shape}")
        allowed = 2 * _largest(theirs - truth) + rounding * _largest(truth).clamp(min=1)
        shares.append((_largest(ours - truth) / allowed).nan_to_num(torch.inf, torch.inf).item())
    return shares


def _largest(x: Tensor) -> Tensor:
    return x.abs().max() if x.numel() else x.new_zeros(())


def examples(device: torch.device) -> Iterator[tuple[str, Call, list[Tensor]]]:
    """Yields the name, the call and the floating-point inputs of each public op's default example."""
    for name, make_example in OP_EXAMPLES.items():
        yield name, *make_example(InputFactory(device))


def find_kernel_failure(
    call: Call, inputs: Sequence[Tensor], dtype: torch.dtype, needs_grad: bool
) -> Failure | None:
    """Returns why `call(*inputs)` raises or differs from its float64 reference, or None.

    Unlike `error_shares`, this changes neither the backend nor a global generator, so other threads may run.
    dtype: that of the products, which selects the tolerance.
    """
    expected = _run_isolated(call, [x.double() for x in inputs], needs_grad)
    try:
        actual = _run_isolated(call, inputs, needs_grad)
    except Exception as error:  # Compilers and drivers raise many types.
        if "out of memory" in str(error):  # This says nothing about the kernel.
            raise
        last_line = (str(error).strip().splitlines() or [""])[-1]
        return Failure(f"{type(error).__name__}: {last_line}", is_exception=True)
    uses_tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = TF32_TOLERANCE if uses_tf32 else TOLERANCES[dtype]
    for index, (x, reference) in enumerate(zip(actual, expected, strict=True)):
        relative_error = (_largest(x - reference) / _largest(reference).clamp(min=MIN_SCALE)).item()
        if not relative_error <= tolerance:
            name = f"the gradient of input {index}" if index else "the output"
            return Failure(f"{name} has a relative error of {relative_error:.2g}, above {tolerance}")
    return None


def _run_isolated(call: Call, inputs: Sequence[Tensor], needs_grad: bool) -> list[Tensor]:
    """As `results`, with fixed dropout seeds. Copying to the CPU surfaces asynchronous errors."""
    factory = InputFactory(inputs[0].device, torch.bfloat16)
    leaves = [x.detach().requires_grad_(needs_grad) for x in inputs]
    with torch.set_grad_enabled(needs_grad), supply_seeds(factory.make_ids(2**62, SEEDS)):
        out = call(*leaves)
    grads: Sequence[Tensor] = ()
    if out.requires_grad:
        grads = torch.autograd.grad(out, leaves, factory.make_floats(out.shape)[0].to(out.dtype))
    return [x.detach().cpu() for x in (out, *grads)]
