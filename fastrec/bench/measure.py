"""Time, peak memory, and what the machine can do at best."""

import ctypes
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastrec.replay import capture, use_capture_stream

OURS = "fastrec"
SAMPLE = 1e-3  # seconds. Shorter calls are repeated until they fill it.
COPY = 1 << 28  # bytes read and written by a copy that no cache holds

Call = Callable[[], Any]
Timer = Callable[[], float]  # runs something, and says how many seconds one call of it took


@dataclass
class Result:
    """One contest, by form: ours, and rivals whose names begin with "eager", "compiled" or a library's."""

    case: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    warm_up: dict[str, float] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    roofline: float | None = None  # the seconds that its arithmetic, or its memory traffic, takes at least
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, case: str, seconds: dict[str, float], memory: dict[str, int] | None = None) -> "Result":
        return cls(case, {form: [time] for form, time in seconds.items()}, memory=memory or {})

    @property
    def seconds(self) -> dict[str, float]:
        return {form: statistics.median(times) for form, times in self.samples.items()}

    def best(self, among: str = "") -> str | None:
        """The fastest rival that has `among` in its name."""
        seconds = {form: time for form, time in self.seconds.items() if form != OURS and among in form}
        return min(seconds, key=seconds.__getitem__, default=None)

    def ratio(self, among: str = "") -> float | None:
        return None if (rival := self.best(among)) is None else self.seconds[rival] / self.seconds[OURS]

    @property
    def share(self) -> float | None:
        return self.roofline and self.roofline / self.seconds[OURS]

    @property
    def near_limit(self) -> bool:
        """The goal at the models' shapes: twice the best rival's speed, or 75% of the roofline."""
        return (self.ratio() or 0) >= 2 or (self.share or 0) >= 0.75

    @property
    def excess(self) -> float:
        """Above 1, we are both 10% and 20 microseconds slower than eager PyTorch."""
        theirs = self.seconds[self.best("eager") or OURS]
        return self.seconds[OURS] / max(1.1 * theirs, theirs + 20e-6)


def timed(call: Call, times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times


def timer(call: Call, device: torch.device | None = None, graph: bool = False) -> Timer:
    """On a GPU it waits for the device. With `graph` it replays a CUDA graph, which leaves out Python."""
    if device is not None and device.type == "cuda":

        def waited() -> None:
            call()
            torch.cuda.synchronize()

        times = min(math.ceil(20 * SAMPLE / timed(replayed(call, 1))), 200) if graph else 1
        run = replayed(call, times) if graph else waited
        return lambda: timed(run) / times
    last = math.inf

    def sample() -> float:
        nonlocal last
        last = timed(call, max(int(SAMPLE / last), 1))
        return last

    return sample


def race(
    case: str, timers: Mapping[str, Timer], rounds: int = 5, seconds: float = 0.0, warm: bool = False
) -> Result:
    """The forms take turns for at least so many rounds and seconds, after a warm-up unless already `warm`."""
    result = Result(case, {form: [] for form in timers})
    result.warm_up = {} if warm else {form: run() for form, run in timers.items()}
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for form, run in timers.items():
            result.samples[form].append(run())
    return result


def replayed(step: Call, times: int) -> Callable[[], None]:
    """`step` as a CUDA graph. The result replays it `times` times and waits for the device."""
    device = torch.device("cuda", torch.cuda.current_device())
    with use_capture_stream(device):
        step()
    replay_graph = capture(step, device)

    def replay(_inputs: object = step) -> None:  # the graph alone would not keep its inputs alive
        for _ in range(times):
            replay_graph()
        torch.cuda.synchronize()

    return replay


def resident(name: str, status: str | None = None) -> int:
    """A field of Linux's /proc/self/status, in bytes."""
    return int(re.findall(rf"{name}:\s+(\d+)", status or Path("/proc/self/status").read_text())[-1]) * 1024


def growth(call: Call, device: torch.device | None = None) -> int | None:
    """By how many bytes memory grows at most while `call` runs. On a CPU, only Linux can tell."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None
    with suppress(AttributeError):  # glibc would serve the call from what earlier ones have freed
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = resident("VmRSS")
    call()
    return max(resident("VmHWM") - before, 0)


def roofline(flops: float, traffic: int, device: torch.device, dtype: torch.dtype) -> float:
    """The seconds for the arithmetic or for moving the bytes, whichever takes longer.

    Bytes move at the rate of a copy of as many, or of a large copy if that is faster. Each call measures the
    rates anew: one slow moment of a shared machine would otherwise flatter every later case.
    """
    size = min(1 << max(traffic, 8).bit_length() - 1, COPY)
    moving = traffic / max(copy_rate(n, device) for n in {size, COPY})
    return max(flops and flops / product_rate(device, dtype), moving)


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product. The CPU kernels always multiply in float32."""
    if device.type == "cpu" and dtype.itemsize < 4:
        return product_rate(device, torch.float32)
    size = 1536 if device.type == "cpu" else 8192
    x, out = torch.rand(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / _least(partial(torch.mm, x, x, out=out), device)


def copy_rate(traffic: int, device: torch.device) -> float:
    """Bytes a second, read and written."""
    source, sink = torch.ones(2, traffic // 8, device=device)
    return traffic / _least(partial(sink.copy_, source), device)


def _least(call: Call, device: torch.device) -> float:
    return min(race("", {"": timer(call, device, graph=True)}, 7).samples[""])


def machine(device: torch.device) -> str:
    """The hardware and its rates, in words."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        isa, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        name = f"{(names or [platform.machine()])[0]} ({isa}), {threads} thread{'s' * (threads > 1)}"
    return (
        f"{name}: {product_rate(device, torch.float32) / 1e9:,.0f} GFLOPS in float32, copies at"
        f" {copy_rate(COPY, device) / 1e9:,.0f} GB/s; torch {torch.__version__}"
    )
