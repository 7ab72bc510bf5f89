"""The map between a log's own ids and the rows 0..n-1 that models work with."""

import json
import re
import zlib
from functools import cached_property
from itertools import repeat
from typing import Any, Self
from uuid import UUID

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype

from fastrec.data.scratch import MEMORY, Room

# The one spelling of an integer that stands for it: "7" does, "007" and "+7" do not.
is_plain_integer = re.compile(r"0|-?[1-9][0-9]{0,19}").fullmatch
HASHED = 1 << 17  # integer ids that are also kept in a dict, which answers a small request soonest


class IdMap:
    """Row `i` is `ids[i]`. The ids are distinct, and either all text or all integers, ascending.

    A map never changes, so threads may share it.
    """

    def __init__(self, ids: Any) -> None:
        ids = _array(ids)
        if ids.dtype.kind in "iu":
            valid = bool((ids[1:] > ids[:-1]).all())
        else:
            valid = infer_dtype(ids, skipna=False) in ("string", "empty") and len(set(ids)) == len(ids)
        if not valid:
            raise ValueError("ids must be distinct strings, or distinct integers in ascending order")
        self.ids = ids.copy()
        self.ids.flags.writeable = False

    @classmethod
    def build(cls, column: Any, room: Room = MEMORY) -> tuple[Self, np.ndarray]:
        """The map of a column's ids, and each value's row in it: -1 for a value that is no id.

        Text that only spells integers is ordered by value, so that a log gets the same rows from a
        CSV file as from a DataFrame. Other text is ordered by code point.
        A column that is too large for the `room`'s memory is overwritten.
        """
        if _are_small(column, room):  # They index a table, which is quicker than hashing them.
            present = np.zeros(int(column.max()) + 1, bool)
            present[column] = True
            return cls(present.nonzero()[0]), room.apply((present.cumsum() - 1).take, column, reuse=True)
        if len(column) > room.events:
            known = pd.Index(pd.unique(column))
            ids, rows = cls.build(known.to_numpy())
            return ids, room.apply(lambda values: rows.take(known.get_indexer(values)), column, reuse=True)
        try:
            codes, distinct = pd.factorize(column, size_hint=1024)
        except TypeError as error:
            where = f" in the column {column.name!r}" if isinstance(column, pd.Series) else ""
            raise ValueError(f"each row must hold one id{where} ({error})") from None
        distinct = _array(distinct)
        if distinct.dtype.kind in "iu":
            ids = cls(np.sort(distinct))
        elif all(map(is_plain_integer, names := dict.fromkeys(filter(None, _spell(distinct))))):
            numbers = _array(sorted(map(int, names)))
            is_text = numbers.dtype == object or any(isinstance(value, str) for value in distinct)
            ids = cls(_spell(numbers) if is_text else numbers)
        else:
            ids = cls(sorted(names))
        return ids, np.append(ids.encode(distinct), -1).take(codes)

    def narrow(self, rows: np.ndarray, room: Room = MEMORY) -> tuple[Self, np.ndarray]:
        """The map that `build` gives for only these rows' ids, which may sort anew, and their new rows."""
        used, places = self.build(rows, room)
        ids, order = self.build(self.decode(used.ids))
        return ids, room.apply(order.take, places, reuse=True)

    def union(self, other: "IdMap") -> Self:
        """These ids and the other's. Integers stay integers, unless an id of the other spells none."""
        new = other.ids[self.encode(other.ids) < 0]
        if not len(new):
            return self
        if not self.is_text and all(map(is_plain_integer, names := _spell(new))):
            new = np.array(list(map(int, names)), object)
        return self.build(np.concatenate([self.ids.astype(object), new.astype(object)]))[0]

    def encode(self, ids: Any) -> np.ndarray:
        """The row of each id, or -1. An integer and its plain spelling find each other."""
        kinds = {str if self.is_text else int}
        if type(ids) is list and (self.is_text or len(self) <= HASHED) and set(map(type, ids)) == kinds:
            return np.fromiter(map(self._rows.get, ids, repeat(-1)), np.int64, len(ids))
        ids = _array(ids)
        if self.is_text:
            return np.fromiter(map(self._rows.get, _spell(ids), repeat(-1)), np.int64, len(ids))
        if ids.dtype.kind in "iu":
            known = np.ones(len(ids), bool)
        else:
            names = _spell(ids)
            known = np.fromiter(map(bool, map(is_plain_integer, names)), bool, len(ids))
            ids = np.array(list(map(int, np.where(known, np.array(names, object), 0))), object)
        # Only ids within range are cast: numpy would compare int64 with uint64 as floats.
        known &= (ids >= int(self.ids[0])) & (ids <= int(self.ids[-1]))
        wanted = ids[known].astype(self.ids.dtype)
        found = self.ids.searchsorted(wanted)
        rows = np.full(len(ids), -1, np.int64)
        rows[known] = np.where(self.ids[found] == wanted, found, -1)
        return rows

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """The id of each row: int64, uint64 where an id needs it, or `str` objects."""
        rows = np.asarray(rows, np.int64)
        if rows.size and rows.min() < 0:
            raise IndexError(f"row {rows.min()} has no id")
        return self.ids[rows]

    @property
    def is_text(self) -> bool:
        return self.ids.dtype == object

    @cached_property
    def _rows(self) -> dict[Any, int]:
        return dict(zip(self.ids.tolist(), range(len(self)), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ids,)  # without the index of `encode`

    def to_bytes(self) -> bytes:
        """The ids as a JSON list, after its CRC-32."""
        body = json.dumps(self.ids.tolist(), separators=(",", ":")).encode()
        return _checksum(body) + body

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        checksum, body = data[:4], data[4:]
        if checksum != _checksum(body) or not body.startswith(b"["):
            raise ValueError("the stored ids are damaged")
        return cls(json.loads(body))

    def to_tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.to_bytes()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls.from_bytes(tensor.numpy().tobytes())

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdMap) and np.array_equal(self.ids, other.ids)

    def __repr__(self) -> str:
        return f"IdMap({len(self):,} {'text' if self.is_text else 'integer'} ids)"


def _are_small(column: Any, room: Room) -> bool:
    is_integer = isinstance(column.dtype, np.dtype) and column.dtype.kind == "i"
    most = min(4 * len(column), 2 * room.events)
    return is_integer and len(column) > 0 and column.min() >= 0 and column.max() < most


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _array(ids: Any) -> np.ndarray:
    """Ids as int64 or uint64 where they all fit, else as objects: never through floats, which round."""
    if isinstance(ids, str | bytes) or not np.iterable(ids):
        ids = [ids]
    if not hasattr(ids, "dtype"):
        ids = np.fromiter(ids, object)
    elif isinstance(ids.dtype, pd.api.extensions.ExtensionDtype):
        ids = ids.astype(object)
    ids = np.asarray(ids)
    if len(ids) and infer_dtype(ids, skipna=False) == "integer":
        low, high = int(ids.min()), int(ids.max())
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return ids.astype(dtype, copy=False)
    return ids if ids.dtype == object else np.fromiter(ids, object)


def _spell(ids: np.ndarray) -> list[str]:
    """Ids as text, with "" for a value that is no id."""
    if ids.dtype.kind in "iu" or infer_dtype(ids, skipna=False) == "string":
        return list(map(str, ids.tolist()))
    return list(map(_spell_one, ids))


def _spell_one(value: object) -> str:
    if isinstance(value, float | np.floating):
        # One gap turns a pandas column of integers into floats. A large float may have been rounded.
        exact = float(value).is_integer() and abs(np.spacing(value)) <= 1
        return str(int(value)) if exact else ""
    return str(value) if isinstance(value, str | int | np.integer | UUID) and type(value) is not bool else ""
