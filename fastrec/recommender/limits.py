"""Refuses what cannot fit in memory, before any of it is taken. The sizes are lower bounds."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fastrec.settings import Settings

ROW_BYTES = 64  # of a frame of results, and of the pages that it is made from
KEPT = 8  # vectors that a block keeps of each token for the backward pass


def check_model(
    s: Settings, users: int, items: int, device: torch.device, lengths: Tensor | None = None
) -> None:
    """Given the `lengths` of the histories it is to be trained, with Adam's state and a best copy."""
    if s.model == "custom":  # which exists already
        return
    if s.model == "sasrec":
        rows = items * (1 + s.separate_output) + users * s.user_embedding + s.max_len
        rows += s.blocks * s.dim * (4 + 2 * s.expansion)
    else:
        rows = users + items * (2 if s.model == "acf" else 1)
    floats, names = rows * s.dim, ["dim"]
    if s.model == "dumn" and s.memory:
        floats += 4 * (s.slots * s.slot_width + s.controller * (2 * s.dim + 4 * s.slot_width))
    if lengths is not None:
        floats *= 1 + 3 * (not s.row_updates) + s.averaging + (device.type == "cpu")
    if s.model == "sasrec":
        names += ["blocks", "max_len"]
        if lengths is not None:  # a batch may be worked out in pieces, but a window is not
            floats += min(int(lengths.max()), s.max_len) * s.dim * s.blocks * (KEPT + s.expansion)
    if 4 * floats > (room := capacity(device)):
        raise ValueError(
            f"with {items:,} items and {users:,} users, {', '.join(f'{n}={getattr(s, n)}' for n in names)}"
            f" needs at least {_gb(4 * floats)} of memory{' to train' * (lengths is not None)},"
            f" and {device} has {_gb(room)}; choose a lower dim"
        )


def check_rows(lists: int, k: int, advice: str = "") -> None:
    if (size := lists * k * ROW_BYTES) > 1 << 28 and size > (room := capacity(torch.device("cpu"))):
        raise ValueError(
            f"{lists:,} lists of k={k:,} items need {_gb(size)} of memory, and there is {_gb(room)}{advice}"
        )


def capacity(device: torch.device) -> float:
    """In bytes: the device's memory, or a container's share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    sizes = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
