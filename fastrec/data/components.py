"""Items' components, such as the regions of a picture or the frames of a clip, and the file that holds them.

The file is safetensors, as docs/acf.md describes. It is mapped and written here, since the library maps a
file as private memory and writes one from whole tensors, and this one may be larger than memory.
"""

import json
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastrec.data.ids import IdMap
from fastrec.data.spans import Spans, runs
from fastrec.storage import as_path

Source = str | PathLike[str] | Mapping[Any, Any]

FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
CHUNK = 1 << 21  # numbers that are read at a time
HEADER = 1024  # bytes that describe the tensors


@dataclass(frozen=True, eq=False)
class Components:
    """Row `i` of `spans` holds the components [count, width] of item `items[i]`."""

    items: IdMap
    spans: Spans
    columns: Tensor  # [items]: how many regions lie side by side, or 0 where components form no grid
    about: dict[str, str] = field(default_factory=dict)  # the file's metadata

    @property
    def width(self) -> int:
        return self.spans.values.shape[1]

    @classmethod
    def read(cls, source: Source) -> Self:
        """From a file, or from {item id: array}."""
        if isinstance(source, Mapping):
            ids, arrays, columns = zip(*_checked(source.items(), torch.float32), strict=True)
            offsets = np.cumsum([0, *map(len, arrays)])
            return cls._assemble(list(ids), torch.cat(arrays), offsets, np.array(columns), {})
        if not isinstance(source, str | PathLike):
            raise ValueError(f"components must be a file or {{item id: array}}, got {type(source).__name__}")
        path = as_path(source)
        if not path.exists():
            raise FileNotFoundError(f"no such components file: {path}")
        try:
            return cls._assemble(*_open(path))
        except (SafetensorError, OSError, TypeError) as error:
            raise ValueError(f"{path} is no components file, as `fastrec embed` writes: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def _assemble(
        cls, ids: Any, values: Tensor, offsets: np.ndarray, columns: np.ndarray, about: dict[str, str]
    ) -> Self:
        if offsets.dtype.kind not in "iu" or not offsets.shape == (len(ids) + 1,) == (len(columns) + 1,):
            raise ValueError(f"there are {len(ids):,} ids, but components for {offsets.size - 1:,} items")
        bounds = torch.tensor(offsets.astype(np.int64))
        if bounds[0] != 0 or bounds[-1] != len(values) or (bounds.diff() < 0).any():
            raise ValueError(f"offsets must start at 0, never decrease and end at the {len(values):,} rows")
        if (columns < 0).any():
            raise ValueError("columns must not be negative")
        items, rows = IdMap.build(np.fromiter(ids, object) if isinstance(ids, list) else ids)
        if (rows < 0).any():
            raise ValueError(f"an item's id must be text or an integer, got {ids[rows.argmin()]!r}")
        if len(items) < len(rows):
            raise ValueError(f"item {_names(items, np.bincount(rows) > 1)} is listed more than once")
        order = torch.from_numpy(rows.argsort())
        spans = Spans(values, bounds[:-1], bounds[1:]).take(order)
        return cls(items, spans, torch.tensor(columns.astype(np.int64))[order], about)

    def of(self, items: IdMap) -> Self:
        """With a row for each of `items`, which is empty for those that have no components."""
        rows = torch.from_numpy(self.items.encode(items.ids))
        spans = self.spans.take(rows)
        spans = spans._replace(ends=spans.ends.where(rows >= 0, spans.starts))
        if not spans.lengths.any():
            raise ValueError(
                f"no item of the log has components: their ids are such as {_names(self.items)},"
                f" and the log's such as {_names(items)}"
            )
        return type(self)(items, spans, self.columns[rows], self.about)

    def strangers(self, items: IdMap) -> str:
        """A sentence on the ids that are not among `items`, if there are any."""
        lost = items.encode(self.items.ids) < 0
        text = f"{lost.sum():,} of {len(lost):,} component ids match no item of the log and are left out"
        return f"{text}, such as {_names(self.items, lost)}" if lost.any() else ""

    def spread(self) -> float:
        """The root mean square of all values, which must be finite. It reads them all once."""
        total = 0.0
        for part in runs(self.spans.lengths * self.width, CHUNK):
            owners, index, _ = self.spans.take(part).locate()
            norms = self.spans.values.index_select(0, index).float().double().norm(dim=1)
            if len(bad := owners[~norms.isfinite()]):
                name = _names(self.items, part.start + bad[:1].numpy())
                raise ValueError(f"the components of item {name} are not finite: they hold NaN or infinity")
            total += norms.square().sum().item()
        return (total / (self.spans.lengths.sum().item() * self.width)) ** 0.5 or 1.0

    def fingerprint(self) -> int:
        """Tells these components from others, by each item's count and a sample of the values."""
        some = self.spans.take(self.spans.lengths > 0)
        sample = some.take(slice(None, None, len(some.starts) // 64 + 1)).last(256).packed().values.half()
        return zlib.crc32(sample.numpy().tobytes(), zlib.crc32(self.spans.lengths.numpy().tobytes()))


def write(path: Path, entries: Iterable[tuple[Any, Any]], about: dict[str, str]) -> None:
    """Writes (item id, array) pairs in half precision, one at a time."""
    ids, offsets, columns = [], [0], []
    room = HEADER + len(json.dumps(about)) // 64 * 64 + 56  # the header is known last; spaces may follow it
    with path.open("wb") as file:
        file.seek(8 + room)
        for name, array, across in _checked(entries, torch.float16):
            file.write(array.numpy().tobytes())
            ids.append(name)
            offsets.append(offsets[-1] + len(array))
            columns.append(across)
        header: dict[str, Any] = {"__metadata__": about}

        def add(name: str, dtype: str, shape: list[int], size: int) -> None:
            end = file.tell() - 8 - room
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end - size, end]}

        add("components", "F16", [offsets[-1], array.shape[1]], offsets[-1] * array.shape[1] * 2)
        for name, numbers in ("offsets", offsets), ("columns", columns):
            add(name, "I64", [len(numbers)], file.write(np.array(numbers, "<i8").tobytes()))
        add("ids", "U8", [size := file.write(json.dumps(ids).encode())], size)
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
    Components._assemble(*_open(path))  # refuses bad and repeated ids


def _checked(entries: Iterable[tuple[Any, Any]], dtype: torch.dtype) -> Iterator[tuple[Any, Tensor, int]]:
    """-> (id, [count, width], columns) from arrays [width], [count, width] or [rows, columns, width]."""
    first, largest = None, 0.0
    for entry in entries:
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise ValueError("components must be {item id: array}, or pairs of an id and an array")
        name, given = entry
        if isinstance(name, np.generic | Tensor):
            name = name.tolist()
        elif isinstance(name, UUID):
            name = str(name)
        if not isinstance(name, str | int | float):
            raise ValueError(f"an item's id must be text or an integer, got {name!r}")
        what = f"the components of item {name!r}"
        try:
            array = given.detach().cpu() if isinstance(given, Tensor) else torch.tensor(np.array(given))
        except (TypeError, ValueError):
            raise ValueError(f"{what} are no array of numbers, or mix widths") from None
        if not 1 <= array.ndim <= 3 or not array.shape[-1]:
            raise ValueError(f"{what} must have shape [count, width], got {list(array.shape)}")
        first = first or (name, array.shape[-1])
        if array.shape[-1] != first[1]:
            raise ValueError(
                f"mixed widths: {what} have width {array.shape[-1]}, item {first[0]!r} {first[1]}"
            )
        if not (cast := array.to(dtype)).isfinite().all():
            if array.isfinite().all():
                raise ValueError(f"{what} are too large for {dtype}")
            raise ValueError(f"{what} are not finite: they hold NaN or infinity")
        largest = max(largest, array.double().abs().max().item() if array.numel() else 0)
        yield name, cast.reshape(-1, first[1]), array.shape[1] if array.ndim == 3 else 0
    if first is None:
        raise ValueError("there are no components")
    if 0 < largest < torch.finfo(dtype).tiny:
        raise ValueError(f"the components are too small for {dtype}; scale them up")


def _open(path: Path) -> tuple[Any, Tensor, np.ndarray, np.ndarray, dict[str, str]]:
    with safe_open(path, "np") as file:  # it checks the header against the file
        names, about = set(file.keys()), file.metadata() or {}
        if missing := {"ids", "components"} - names:
            raise TypeError(f"it has no tensor named {min(missing)!r}")
        small = {name: file.get_tensor(name) for name in names & {"ids", "offsets", "columns"}}
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    entry = json.loads(data[8:start].tobytes())["components"]
    shape, (first, end) = entry["shape"], entry["data_offsets"]
    if entry["dtype"] not in FLOATS or not 2 <= len(shape) <= (2 if "offsets" in small else 4) or 0 in shape:
        raise ValueError(f"components must be floats of shape [rows, width], got {entry['dtype']} {shape}")
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        values = torch.frombuffer(data[start + first : start + end], dtype=FLOATS[entry["dtype"]])
    values, ids = values.view(-1, shape[-1]), small["ids"].ravel()
    if ids.dtype == np.uint8 and not isinstance(ids := json.loads(ids.tobytes()), list):
        raise ValueError("ids must be integers, or the bytes of a JSON list")
    offsets = small.get("offsets", np.arange(shape[0] + 1) * (len(values) // shape[0]))
    columns = small.get("columns", np.full(len(ids), shape[2] if len(shape) == 4 else 0))
    return ids, values, offsets, columns.ravel(), about


def _names(items: IdMap, which: Any = slice(None)) -> str:
    return ", ".join(map(repr, items.ids[which][:3].tolist()))
