"""Under torchrun, one process of a node prepares a log, and the others map its arrays.

They meet at a locked note in the scratch folder, and wait only while another is at work: the lock ends with
its holder. The arrays lie in a file without a name, which the others open through the holder's descriptor in
/proc, so no user's data outlives the processes. Whoever finds nothing to open prepares the log itself.
"""

import fcntl
import hashlib
import json
import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fastrec.data.log import Log
from fastrec.data.scratch import Room
from fastrec.reading import files

JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
ERRORS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError)}
ALIGN = 64


def once(prepare: Callable[[], Log], source: object, options: object, room: Room) -> Log:
    """What `prepare` gives, or gave to another process that read these files with the same `options`."""
    alone = os.environ.get("LOCAL_WORLD_SIZE", "1") in ("", "0", "1") or not Path("/proc/self/fd").is_dir()
    if alone or not isinstance(source, str | os.PathLike):
        return prepare()
    key = _key(source, options)
    if not (note := _lock(path := room.place / f"fastrec-{key.hex()}.lock")):
        return prepare()
    with note:
        try:
            said = json.loads(note.read())
        except ValueError:  # It is new, or its writer died.
            said = {}
        if "error" in said and not os.fstat(note.fileno()).st_nlink:
            raise ERRORS[said["error"]](said["text"])
        with suppress(OSError, KeyError):
            return _open(said, key)
        try:
            file, said = _store(prepare(), key, room)
        except BaseException as error:
            # Those who wait have the note open. Who comes later tries anew: the cause may be gone by then.
            path.unlink(missing_ok=True)
            if name := next((name for name, kind in ERRORS.items() if isinstance(error, kind)), None):
                _write(note, {"error": name, "text": str(error)})
            raise
        _write(note, said)
        memory = mmap.mmap(file.fileno(), 0)
        weakref.finalize(memory, _withdraw, file, path, os.getpid())
        return _load(memory, said["sizes"])


def _key(source: str | os.PathLike[str], options: object) -> bytes:
    job = os.uname().nodename, os.getuid(), *map(os.environ.get, JOB)
    identities = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files.paths(source))]
    return hashlib.sha256(ascii((job, os.fspath(source), identities, options)).encode()).digest()[:16]


def _lock(path: Path) -> IO[bytes] | None:
    """None where there can be no note, or another user has put one."""
    with suppress(OSError):
        note = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)
        if _is_private(note):
            fcntl.flock(note, fcntl.LOCK_EX)
            return note
        note.close()
    return None


def _is_private(file: IO[bytes]) -> bool:
    status = os.fstat(file.fileno())
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _write(note: IO[bytes], said: dict[str, Any]) -> None:
    with suppress(OSError):  # The others then read for themselves.
        note.truncate(0)
        os.pwrite(note.fileno(), json.dumps(said).encode(), 0)


def _withdraw(file: IO[bytes], note: Path, owner: int) -> None:
    file.close()
    if os.getpid() == owner:  # and not a fork of it
        note.unlink(missing_ok=True)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """numpy can keep an array's bytes out of the pickle, and torch cannot."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _store(log: Log, key: bytes, room: Room) -> tuple[IO[bytes], dict[str, Any]]:
    """A file of the key, the log without its arrays, and the arrays; and what the note is to say."""
    arrays: list[pickle.PickleBuffer] = []
    _Pickler(rest := BytesIO(), protocol=5, buffer_callback=arrays.append).dump(log)
    parts = [memoryview(key), rest.getbuffer(), *(array.raw() for array in arrays)]
    sizes = [part.nbytes for part in parts]
    file = room.file(_starts(sizes)[-1])
    with room.checked():
        for start, part in zip(_starts(sizes), parts, strict=False):
            file.seek(start)
            file.write(part)
        file.flush()
    return file, {"file": f"/proc/{os.getpid()}/fd/{file.fileno()}", "sizes": sizes}


def _open(said: dict[str, Any], key: bytes) -> Log:
    """After a crash, the descriptor may belong to anything."""
    if (path := Path(said["file"])).is_file():
        with path.open("r+b") as file:
            if _is_private(file) and file.read(len(key)) == key:
                return _load(mmap.mmap(file.fileno(), 0), said["sizes"])
    raise FileNotFoundError(path)


def _load(memory: mmap.mmap, sizes: list[int]) -> Log:
    _, rest, *arrays = (memoryview(memory)[at : at + n] for at, n in zip(_starts(sizes), sizes, strict=False))
    return pickle.loads(rest, buffers=arrays)


def _starts(sizes: list[int]) -> list[int]:
    return np.cumsum([0, *(-(-size // ALIGN) * ALIGN for size in sizes)]).tolist()
