"""Room for a log: memory up to a limit, and beyond it files that are mapped into memory."""

import errno
import mmap
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch

from fastrec.defaults import MEMORY_LIMIT
from fastrec.storage import as_path

LEAST_MEMORY = 256 * 10**6  # also what a thread needs, for a row group of Parquet and a block of its own
EVENT_BYTES = 128  # what preparing an event in memory takes at most, DuckDB's copy included
BLOCK = 1 << 20  # events that are worked on at a time
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Room(NamedTuple):
    """By default there is no limit, and all stays in memory."""

    limit: int = sys.maxsize  # bytes
    place: Path = Path()

    @classmethod
    def of(cls, memory_limit: int | str | None = None, scratch: str | os.PathLike[str] | None = None) -> Self:
        """From the arguments of `read_log`."""
        limit = _bytes(MEMORY_LIMIT if memory_limit is None else memory_limit)
        if scratch is None:
            return cls(limit, _on_disk())
        if not _writable(place := as_path(scratch).absolute()):
            raise ValueError(f"scratch={os.fspath(scratch)!r} is not a folder that can be written to")
        return cls(limit, place)

    @property
    def events(self) -> int:
        """How many are kept in memory."""
        return self.limit // EVENT_BYTES

    @property
    def threads(self) -> int:
        return max(self.limit // LEAST_MEMORY, 1)

    def blocks(self, count: int) -> list[slice]:
        return [slice(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK)]

    def each[T](self, work: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
        """On several threads. Ctrl-C drops the parts that have not begun."""
        with ThreadPoolExecutor(min(torch.get_num_threads(), self.threads)) as pool:
            return list(pool.map(work, parts))

    def array(self, count: int, dtype: Any = np.int64) -> np.ndarray:
        """Zeros. The file behind a large array has no name, so it goes with the array or the process."""
        if count <= self.events:
            return np.zeros(count, dtype)
        with self.file(count * np.dtype(dtype).itemsize) as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)

    def apply(
        self, function: Callable[..., np.ndarray], *arrays: np.ndarray, reuse: bool = False
    ) -> np.ndarray:
        """An elementwise `function` of the arrays. With `reuse`, the result may take the first one's file."""
        if (count := len(arrays[0])) <= self.events:
            return function(*arrays)
        dtype = function(*(x[:1] for x in arrays)).dtype
        out = arrays[0] if reuse and dtype == arrays[0].dtype else self.array(count, dtype)
        self.each(lambda rows: np.copyto(out[rows], function(*(x[rows] for x in arrays))), self.blocks(count))
        return out

    def join(self, parts: Iterable[np.ndarray], most: int, dtype: Any = np.int64) -> np.ndarray:
        """The parts end to end. Together they have at `most` so many values."""
        out, end = self.array(most, dtype), 0
        for part in parts:
            out[end : (end := end + len(part))] = part
        return out[:end]

    def arange(self, count: int) -> np.ndarray:
        return self.join((np.r_[rows] for rows in self.blocks(count)), count)

    def where(self, values: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """`values[kept]`."""
        parts = (values[rows][kept[rows]] for rows in self.blocks(len(values)))
        return self.join(parts, int(np.count_nonzero(kept)), values.dtype)

    def file(self, size: int) -> IO[bytes]:
        """Its space is claimed now: a full disk would kill a process that writes to a mapped page."""
        with self.checked(), ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self.place))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(rows.stop - rows.start) for rows in self.blocks(size))
                file.flush()
            stack.pop_all()
            return file

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """For files that need names. Only its owner can open it."""
        with self.checked(), ExitStack() as stack:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastrec-", dir=self.place))
            with suppress(FileNotFoundError):  # A shell outlives us to remove it, should we be killed.
                command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read _; rm -rf -- "$0"', name]
                shell = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
                stack.callback(stack.enter_context(shell).kill)
            yield Path(name)

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise (self.full() if error.errno in FULL else error) from None

    def full(self) -> OSError:
        return OSError(
            f"no space left in the scratch folder {self.place}: a large log needs about 50 bytes an event"
            " there; free some, or name another folder with scratch= (--scratch) or TMPDIR"
        )


MEMORY = Room()


def _bytes(limit: object) -> int:
    parts = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", str(limit).upper())
    size = float(parts[1]) * (1024 if parts[3] else 1000) ** " KMGT".index(parts[2] or " ") if parts else 0
    if size < LEAST_MEMORY:
        raise ValueError(f"memory_limit must be a size such as '4GB', and at least 256MB; got {limit!r}")
    return int(min(size, 2**60))


def _writable(place: Path) -> bool:
    return os.access(place, os.W_OK | os.X_OK) and place.is_dir()


def _on_disk() -> Path:
    """The temporary folder, unless that is memory itself, as /tmp often is."""
    places = [Path(os.environ.get("TMPDIR") or "/tmp").absolute(), Path("/var/tmp"), as_path("~/.cache")]
    return min(filter(_writable, places), key=_is_memory, default=places[0])


def _is_memory(place: Path) -> bool:
    device = place.stat().st_dev
    with suppress(OSError):
        mount = rf"^\S+ \S+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
        return bool(re.search(mount, Path("/proc/self/mountinfo").read_text(errors="replace"), re.M))
    return False
