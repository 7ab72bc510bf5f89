"""Keeps the memory that one step frees for the next.

glibc hands the top of its heap back to the system once 64 MB of it are free, at the latest. A large step then
faults thousands of pages in again.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt(3)
LARGEST = 32 << 20  # block in the heap: where glibc's own threshold ends up


@contextmanager
def kept() -> Iterator[None]:
    """Does nothing with another C library, or where the environment tunes this one."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if libc is None or tuned or not hasattr(libc, "gnu_get_libc_version"):
        yield
        return
    libc.mallopt(MMAP_THRESHOLD, LARGEST)  # setting either stops both from adapting
    libc.mallopt(TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(TRIM_THRESHOLD, 2 * LARGEST)
