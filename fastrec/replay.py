"""A function as a CUDA graph: one launch instead of hundreds, and no Python between them."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from inspect import ismethod
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastrec.ops.self_check import has_failed

WARM_UP = 3  # plain calls, in which kernels compile and lazy state is made

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process.


class Replay:
    """Calls `function` on tensors, perhaps in tuples. A change of their shapes means a new graph.

    The function must not wait for the device, and what it reads from Python must stay the same. Each call
    overwrites the results of the one before.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        # Or a method's owner and its graph would hold each other, and the GPU's memory.
        self.function: Any = WeakMethod(function) if ismethod(function) else lambda: function
        self.device = device
        self.shapes: Any = None
        self.calls = 0
        self.args: tuple[Any, ...] = ()
        self.inputs: list[tuple[list[Tensor], list[int]]] = []
        self.graph: Callable[[], Any] | None = None

    def __call__(self, *args: Any) -> Any:
        leaves, tree = tree_flatten(args)
        if (shapes := [x.shape if isinstance(x, Tensor) else x for x in leaves]) != self.shapes:
            self.shapes, self.calls, self.graph = shapes, 0, None
            # Also for the warm-up: a kernel is compiled anew for tensors that are aligned otherwise.
            own = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            kinds = [getattr(x, "dtype", None) for x in own]
            groups = [[i for i, its in enumerate(kinds) if its is kind] for kind in set(kinds) - {None}]
            self.inputs = [([own[place] for place in places], places) for places in groups]
            self.args = tree_unflatten(own, tree)
        for tensors, places in self.inputs:  # with one dtype, a list is copied by one launch
            torch._foreach_copy_(tensors, [leaves[place] for place in places])
        self.calls += 1
        if self.graph is None:
            if has_failed(self.device):  # The references synchronize, which a capture forbids.
                return self.function()(*self.args)
            if self.calls <= WARM_UP:
                with use_capture_stream(self.device):
                    return self.function()(*self.args)
            self.graph = capture(lambda: self.function()(*self.args), self.device)
        return self.graph()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the side stream that captures use, in order with the current stream.

    torch requires the warm-up to run on a side stream too.
    """
    if device.type != "cuda":
        yield
        return
    with _capture_lock, torch.cuda.device(device):
        current_stream, capture_stream = torch.cuda.current_stream(), _get_capture_stream(device)
        capture_stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(capture_stream):
                yield
        finally:
            current_stream.wait_stream(capture_stream)


def capture(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Records `work` without doing it."""
    gc.collect()  # freeing an older graph during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    # In the default mode, "global", an allocation or a copy in any other thread invalidates the capture.
    with (
        use_capture_stream(device),
        torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"),
    ):
        results = work()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"
