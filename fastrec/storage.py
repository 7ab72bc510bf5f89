"""Files that appear whole or not at all, and files of tensors with a version and a checksum."""

import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT = 3  # 2 lacks some settings and notes; 1 also `form`, `notes` and the arrays
PARTIAL = ".partial-"

Writers = dict[str, Callable[[Path], object]]


def as_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path's own method fails on a name such as ~$orders.csv."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of a file or a folder, got {type(path).__name__}")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def publish(folder: Path, writers: Writers) -> None:
    """Writes all the files aside, and only then renames them into the folder, in the order given."""
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as staging:
        for name, writer in writers.items():
            try:
                writer(path := Path(staging, name))
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            except (OSError, SafetensorError) as error:
                cause = getattr(error, "strerror", None) or error
                raise OSError(f"could not write {folder / name}, and left it as it was: {cause}") from error
        for name in writers:
            Path(staging, name).replace(folder / name)


def write(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """A table may be most of the memory, so only what safetensors refuses is copied: ties and views."""
    own, storages, text = {}, set(), json.dumps(about)
    for name, x in tensors.items():
        storage = x.untyped_storage()
        shared = storage.data_ptr() in storages or storage.nbytes() != x.nbytes
        own[name] = x.detach().to("cpu", copy=shared).contiguous()
        storages.add(storage.data_ptr())
    path.touch()
    mode = path.stat().st_mode  # safetensors would ignore the umask
    save_file(own, path, {"fastrec_format": str(FORMAT), "about": text, "checksum": seal(text, own)})
    path.chmod(mode)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the file."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if "fastrec_format" not in metadata:
            raise ValueError(f"{path} is not a fastrec model")
        if (found := metadata["fastrec_format"]) not in map(str, range(1, FORMAT + 1)):
            raise ValueError(
                f"{path} has format {found!r}, but this fastrec reads up to {FORMAT}; upgrade it"
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata.get("checksum") != seal(metadata.get("about", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return tensors, json.loads(metadata["about"])


@contextmanager
def blamed(path: Path, problem: str = "is damaged or is no model file") -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} {problem}: {' '.join(str(error).split())}") from None


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    for tensor in tensors:
        start = zlib.crc32(tensor.contiguous().numpy(force=True).data, start)
    return start


def seal(about: str, tensors: dict[str, Tensor]) -> str:
    return str(checksum((tensors[name] for name in sorted(tensors)), zlib.crc32(about.encode())))
