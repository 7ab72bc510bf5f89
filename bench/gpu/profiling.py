"""Time by kernel, from torch's profiler."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from bench import figures

MAX_ROWS, MAX_NAME_LENGTH = 30, 70


class KernelTime(NamedTuple):
    microseconds: float
    launch_count: int


def profile_kernels(call: Callable[[], object], device: torch.device) -> dict[str, KernelTime]:
    """Returns the total time of each kernel in one call. On a CPU, operators stand in for kernels."""
    is_gpu = device.type == "cuda"
    with profile(
        activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU], acc_events=True
    ) as trace:
        call()
        if is_gpu:
            torch.cuda.synchronize()
    times = {
        event.key: KernelTime(
            event.self_device_time_total if is_gpu else event.self_cpu_time_total, event.count
        )
        for event in trace.key_averages()
    }
    return {name: time for name, time in times.items() if time.microseconds}


def format_profile(call: Callable[[], object], device: torch.device, step_count: int) -> str:
    """Returns a Markdown table of the costliest kernels, for each of the `step_count` steps in `call`."""
    times = profile_kernels(call, device)
    total = KernelTime(
        sum(x.microseconds for x in times.values()), sum(x.launch_count for x in times.values())
    )
    costliest = sorted(times.items(), key=lambda item: item[1], reverse=True)[:MAX_ROWS]
    rows = [
        (
            name[:MAX_NAME_LENGTH],
            f"{time.launch_count / step_count:.1f}",
            f"{time.microseconds / step_count:.1f}",
        )
        for name, time in [("total", total), *costliest]
    ]
    return figures.markdown(("kernel", "launches", "us"), rows)
