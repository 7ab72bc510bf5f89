"""Checks each GPU kernel against its reference before the first call that would rely on it.

Triton compiles a kernel anew for each dtype, width and set of options, and any one variant can fail. So an
op asks `is_verified` about the variant that it is about to launch, and runs its reference if that
is False. Results are cached on disk, by GPU model, library versions and the kernels' source.
"""

import hashlib
import importlib.util
import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrec.ops import dispatch

PASSED, FAILED = "passed", "failed: "  # The content of a cache file. The reason follows FAILED.

_results: dict[tuple[Any, ...], bool] = {}  # A result never changes within a process.
_failed_devices: set[torch.device] = set()
_lock = threading.Lock()
_is_bypassed = ContextVar("is_bypassed", default=False)


class Failure(NamedTuple):
    reason: str
    is_exception: bool = False  # Otherwise the kernel ran, and its result was wrong.


def is_verified(op: str, *inputs: Tensor | None, dtype: torch.dtype | None = None, **options: Any) -> bool:
    """Returns whether `op` may run its kernel on `inputs`. CPU kernels are not checked.

    op, options: a name in `examples.EXAMPLES`, and keywords of its factory.
    inputs: the differentiable inputs. The first gives the device and, by default, `dtype`.
    """
    first = inputs[0]
    assert first is not None
    if not dispatch.uses_gpu_kernels(first):
        return True
    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        options = {name: guard_scalar(x) if isinstance(x, int) else x for name, x in options.items()}
    return _is_variant_verified(op, first.device, dtype or first.dtype, needs_grad, **options)


def _is_variant_verified(
    op: str, device: torch.device, dtype: torch.dtype, needs_grad: bool, **options: Any
) -> bool:
    if _is_bypassed.get():
        return True
    allows_tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    key = op, device, dtype, needs_grad, allows_tf32, *options.values()
    if (result := _results.get(key)) is not None:
        return result
    with _lock:
        # After one failure, no further variant is checked on `device`, so that there is one warning.
        if key not in _results and device not in _failed_devices:
            settings = {"dtype": dtype, "backward": needs_grad, "tf32": allows_tf32, **options}
            variant = f"{op} ({', '.join(f'{name}={value}' for name, value in settings.items())})"
            reason = _get_failure(variant, op, device, dtype, needs_grad, options)
            _results[key] = reason is None
            if reason is not None:
                _failed_devices.add(device)
                warnings.warn(
                    f"fastrec's kernel {variant} failed its self-check on {get_device_name(device)}:"
                    f" {reason}. Continuing with the slower PyTorch references. `fastrec doctor` clears"
                    " cached results.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return _results.setdefault(key, False)


# What `torch.compiler.assume_constant_result` sets. That decorator would import the compiler.
_is_variant_verified._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _get_failure(variant: str, op: str, device: torch.device, *args: Any) -> str | None:
    """Returns why `variant` fails, or None: from the cache, or else from a new check."""
    path = get_cache_directory(device) / hashlib.sha256(variant.encode()).hexdigest()[:32]
    with suppress(OSError):
        if (cached := path.read_text(errors="replace")) == PASSED or cached.startswith(FAILED):
            return None if cached == PASSED else cached.removeprefix(FAILED)
    failure = check_kernel(op, device, *args)
    is_context_lost = failure is not None and _is_context_lost(device)
    # Other exceptions are not cached: a signal, a full disk or a missing compiler causes them too.
    if failure is None or not failure.is_exception or is_context_lost:
        with suppress(OSError):  # Without a writable cache, each process repeats the check.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(PASSED if failure is None else FAILED + failure.reason)
    if is_context_lost:
        raise RuntimeError(
            f"fastrec's kernel {variant} destroyed the CUDA context on {get_device_name(device)} in its"
            " self-check. Restart the program, which will then use the PyTorch reference."
        )
    return None if failure is None else failure.reason


def _is_context_lost(device: torch.device) -> bool:
    """After an error such as an illegal memory access, every CUDA call of the process fails."""
    try:
        torch.ones(1, device=device).item()
    except torch.AcceleratorError:
        return True
    return False


def check_kernel(
    op: str, device: torch.device, dtype: torch.dtype, needs_grad: bool, options: dict[str, Any]
) -> Failure | None:
    """Runs one variant's example, without the cache. Returns why it fails, or None."""
    from fastrec.ops.examples import EXAMPLES, InputFactory
    from fastrec.ops.verify import find_kernel_failure

    result: Future[Failure | None] = Future()

    def run_check() -> None:
        try:
            call, inputs = EXAMPLES[op](InputFactory(device, dtype), **options)
            # The caller may be autograd's own device thread, which could not run this backward pass.
            with (
                bypass_checks(),
                torch.autograd.set_multithreading_enabled(False),
                torch.cuda.device_of(inputs[0]),
            ):
                result.set_result(find_kernel_failure(call, inputs, dtype, needs_grad))
        except BaseException as error:
            result.set_exception(error)

    # A new thread has none of the caller's torch state: autocast, inference mode, tracing or hooks.
    # ThreadPoolExecutor would refuse the work once the main thread has returned.
    thread = threading.Thread(target=run_check)
    thread.start()
    thread.join()
    return result.result()


@contextmanager
def bypass_checks() -> Iterator[None]:
    """Within the block, this thread runs kernels whether or not they are verified."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def has_failed(device: torch.device) -> bool:
    """Returns whether a kernel has failed its check on `device` in this process."""
    return device in _failed_devices


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU emulation of a GPU"


def get_cache_directory(device: torch.device) -> Path:
    """Returns the directory of the results for `device`'s GPU model and the installed libraries."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastrec")  # noqa: PTH111
    return Path(
        os.environ.get("FASTREC_CACHE_DIR") or default_root, _compute_fingerprint(get_device_name(device))
    )


def forget_results() -> None:
    """Returns to the state of a new process. The cache on disk is kept."""
    _results.clear()
    _failed_devices.clear()
    _compute_fingerprint.cache_clear()


def clear_cache(device: torch.device) -> None:
    shutil.rmtree(get_cache_directory(device), ignore_errors=True)


@cache
def _compute_fingerprint(device_name: str) -> str:
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("kernels/*.py"), *package.glob("ops/*.py")])
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        sources.append(Path(triton.origin))  # It states the version, and reading it is faster than importing.
    cuda_build_time = dispatch.CUDA and Path(dispatch.CUDA.__file__).stat().st_mtime_ns
    versions = repr((device_name, torch.__version__, torch.version.cuda, cuda_build_time)).encode()
    return hashlib.sha256(b"".join([versions, *(path.read_bytes() for path in sources)])).hexdigest()[:32]
