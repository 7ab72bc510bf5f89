"""Columns as features. A cell becomes codes, which a model embeds and adds up, or stays a vector."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from fastrec.data.cells import Cells
from fastrec.data.columns import column_named, matches
from fastrec.data.packed import Packed
from fastrec.data.spans import Spans
from fastrec.data.vectors import RANGE, holds_vectors, read_vectors
from fastrec.settings import check_choice

TYPES = ("category", "number", "list", "vector", "ignore")
BINS = 16
FEW = 64  # integers with at most this many values are codes
MAX_COLUMNS = 1000
MISSING, OTHER = 0, 1

_CODE_NAME = re.compile(r"(?i:(?<![a-z])(id|code|type|category|zip|zipcode)\W*$)|[a-z]I[dD]$")
_LIST_NAME = re.compile(r"tag|genre|categories|keywords", re.I)


class Feature(NamedTuple):
    """A number is coded by the quantile that it falls in: `levels` are the edges. For categories and lists
    they are the values that occur more than once. Rarer and new ones share a code, and missing ones another.

    A vector has no codes. Its `levels` are the mean, and then the usual distance from it.
    """

    name: str
    type: str
    levels: list[Any]

    @classmethod
    def learn(cls, column: pd.Series, kind: str | None) -> Self:
        if kind == "vector":
            vectors = read_vectors(column)
            vectors = vectors[~np.isnan(vectors[:, 0])]
            mean, spread = vectors.mean(0, np.float64), vectors.var(0, np.float64).sum() ** 0.5
            return cls(str(column.name), kind, [*mean.tolist(), float(spread) or 1.0])
        if kind == "ignore":
            return cls(str(column.name), kind, [])
        cells = Cells(column)
        chosen = kind or _guess(cells)
        if chosen == "number":
            numbers = _numbers(cells)[cells.codes]
            numbers = numbers[~np.isnan(numbers)]
            shares = np.arange(1, BINS if len(numbers) else 0) / BINS
            return cls(cells.name, chosen, np.unique(np.quantile(numbers, shares, method="higher")).tolist())
        words = _words(cells, chosen)
        counts = pd.Series(np.bincount(cells.codes)[words.index]).groupby(words.to_numpy()).sum()
        levels = [word for word in counts.index[counts > 1] if word]
        return cls(cells.name, chosen if levels or kind else "ignore", levels)

    @property
    def size(self) -> int:
        return len(self.levels) + 2

    @property
    def extent(self) -> int:
        """Of its values, quantiles or dimensions."""
        return len(self.levels) + (self.type == "number") - (self.type == "vector")

    def grown(self, frame: pd.DataFrame, what: str) -> Self:
        """With the newer table's values after its own, whose codes stay."""
        if self.type not in ("category", "list"):
            return self
        newer = self.learn(column_named(frame, self.name, what), self.type)
        return self._replace(levels=list(dict.fromkeys([*self.levels, *newer.levels])))

    def standardised(self, column: pd.Series) -> np.ndarray:
        """Of a vector: about 1 long, whatever its scale. A missing one counts as the mean."""
        vectors = read_vectors(column, self.extent)
        vectors -= np.array(self.levels[:-1], np.float32)
        vectors /= self.levels[-1]
        return np.nan_to_num(vectors, copy=False)

    def encode(self, cells: Cells) -> Spans:
        """Each row's codes, from 0."""
        if self.type == "number":
            numbers = _numbers(cells)
            codes = np.where(np.isnan(numbers), MISSING, 1 + np.searchsorted(self.levels, numbers, "right"))
            offsets = np.arange(len(codes) + 1)
        else:
            words = _words(cells, self.type)
            codes = np.where(
                words == "", MISSING, 2 + pd.Index(self.levels, dtype=object).get_indexer(pd.Index(words))
            )
            offsets = words.index.searchsorted(np.arange(len(cells.values) + 1))
        return Spans.of(Packed(torch.tensor(codes), torch.tensor(offsets))).take(torch.tensor(cells.codes))


class Features(list[Feature]):
    """The columns of one table. Their codes follow each other in one range."""

    @classmethod
    def learn(cls, frame: pd.DataFrame, table: str, types: Mapping[str, str]) -> Self:
        """`types` overrides the guesses, by "column" or "table.column"."""
        if frame.shape[1] > MAX_COLUMNS:
            raise ValueError(f"{table} has {frame.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}")
        if len(twice := frame.columns[frame.columns.duplicated()]):
            raise ValueError(f"{table} has two columns named {twice[0]!r}")
        features = cls()
        for name, column in frame.items():
            kind = _override(types, table, str(name))
            if table == "context" and kind == "vector":
                raise ValueError(f"the context {name!r} cannot be a vector: only users and items have them")
            if table != "context" and kind is None and holds_vectors(column):
                kind = "vector"
            features.append(Feature.learn(column, kind))
        return features

    @classmethod
    def stored(cls, notes: list[Any]) -> Self:
        return cls(Feature(*feature) for feature in notes)

    def grown(self, frame: pd.DataFrame, what: str) -> Self:
        return type(self)(feature.grown(frame, what) for feature in self)

    def places(self, older: "Features") -> torch.Tensor:
        """Where each code is now, of the features from which these have grown."""
        sizes = torch.tensor([feature.size for feature in older.used], dtype=torch.int64)
        return torch.arange(older.size) + (self.missing - older.missing).repeat_interleave(sizes)

    def sources(self, older: "Features") -> torch.Tensor:
        """The reverse: each code's older one, or -1."""
        return torch.full((self.size,), -1).scatter_(0, self.places(older), torch.arange(older.size))

    @property
    def used(self) -> list[Feature]:
        """Those that become codes."""
        return [feature for feature in self if feature.type not in ("vector", "ignore")]

    @property
    def size(self) -> int:
        return sum(feature.size for feature in self.used)

    @property
    def missing(self) -> torch.Tensor:
        """The codes of a row in which every value is missing: the first of each column."""
        return torch.tensor([0, *(feature.size for feature in self.used)]).cumsum(0)[:-1]

    def usual(self, frame: pd.DataFrame) -> torch.Tensor:
        """The most frequent code of each column."""
        modes = [column.packed().values.bincount().argmax() for column in self.columns(frame, "")]
        return self.missing + torch.tensor(modes, dtype=torch.int64)

    def columns(self, frame: pd.DataFrame, what: str) -> list[Spans]:
        return [feature.encode(Cells(column_named(frame, feature.name, what))) for feature in self.used]

    def vectors(self, frame: pd.DataFrame, what: str) -> torch.Tensor:
        """[rows, width]: the vector columns side by side."""
        parts = [f.standardised(column_named(frame, f.name, what)) for f in self if f.type == "vector"]
        return torch.from_numpy(np.hstack([np.empty((len(frame), 0), np.float32), *parts]))

    def encode(self, frame: pd.DataFrame, what: str, most: int | None = None) -> Packed:
        """Each row's codes, column after column. Of a list, only the first `most` values count."""
        columns = self.columns(frame, what)
        if most:
            columns = [column._replace(ends=column.ends.minimum(column.starts + most)) for column in columns]
        lengths = sum((column.lengths for column in columns), torch.zeros(len(frame), dtype=torch.int64))
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        values, at = offsets.new_empty(int(offsets[-1])), offsets[:-1]
        for first, column in zip(self.missing, columns, strict=True):
            values[Spans(values, at, at + column.lengths).locate()[1]] = column.packed().values + first
            at = at + column.lengths
        return Packed(values, offsets)


def checked_types(types: Any) -> dict[str, str]:
    if not isinstance(types, Mapping):
        raise ValueError("types must map columns to their types, such as {'year': 'number'}")
    for kind in types.values():
        check_choice("a column's type", kind, TYPES)
    return {str(name): kind for name, kind in types.items()}


def check_typed(types: Mapping[str, str], tables: Mapping[str, Features]) -> None:
    columns = [name for table, fs in tables.items() for f in fs for name in (f.name, f"{table}.{f.name}")]
    if unknown := [name for name in types if not matches(columns, name)]:
        raise ValueError(f"types names {unknown[0]!r}, which is no column of {' or '.join(tables)}")


def _override(types: Mapping[str, str], table: str, name: str) -> str | None:
    keys = list(types)
    found = matches(keys, f"{table}.{name}") or matches(keys, name)
    return types[keys[found[0]]] if found else None


def _guess(cells: Cells) -> str:
    numeric = cells.stray is None
    if not cells.is_numeric:
        commas = cells.spelled.str.contains(",") & ~cells.spelled.str.fullmatch(RANGE)
        commas &= not cells.may_be_thousands
        tight = not cells.texts.str.contains(", ").any() and not numeric  # not prose, and no decimal comma
        if (
            cells.name.endswith(":token_seq")
            or cells.texts.str.contains("|", regex=False).any()
            or (commas.any() and (tight or _LIST_NAME.search(cells.name)))
        ):
            return "list"
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    whole = (numbers == np.rint(numbers)).all()
    are_codes = whole and (len(numbers) <= FEW or _CODE_NAME.search(cells.name))
    return "number" if numeric and not are_codes else "category"


def _numbers(cells: Cells) -> np.ndarray:
    if cells.stray is not None:
        raise ValueError(f"the column {cells.name!r} is typed as numbers, but holds {cells.stray!r}")
    return cells.numbers


def _words(cells: Cells, kind: str) -> pd.Series:
    """Indexed by the distinct value that they are part of. Each has at least one, if only ""."""
    if kind != "list":
        return cells.texts
    gap = r"\s+" if cells.name.endswith(":token_seq") else r"\s*[|,;]\s*"
    words = cells.spelled.str.casefold().str.strip("|,;[] ").str.split(gap, regex=True).explode()
    return words.str.strip("'\"")
