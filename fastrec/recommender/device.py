"""The device that a model trains and serves on, and the modes that torch is in."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps

import torch

from fastrec.settings import check_choice

Device = str | torch.device | None


def choose_device(device: Device) -> torch.device:
    """The GPU when there is one, unless `device` names another. Under torchrun, each process's own."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        probe = torch.ones(1, device=device)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(f"device {str(device)!r} cannot be used: {str(error).splitlines()[0]}") from None


def in_bfloat16(precision: str | None, device: torch.device, by_default: bool) -> bool:
    check_choice("precision", precision, (None, "float32", "bfloat16"))
    if precision is None:
        return by_default and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return precision == "bfloat16"


def plain_torch[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Resets the caller's inference mode, autocast and default device for the duration of the call."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Reading the default device is slow beside a small request, and setting one slows every torch call.
        has_modes = torch.is_inference_mode_enabled() or torch._C._is_torch_function_mode_enabled()
        if not (has_modes or torch._C._is_any_autocast_enabled()):
            return function(*args, **kwargs)
        with ExitStack() as stack:
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            stack.enter_context(torch.inference_mode(False))
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*args, **kwargs)

    return call
