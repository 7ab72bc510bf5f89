"""The users or the items that a model can tell apart: by an id that it trained on, or by features."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data.features import Features
from fastrec.data.ids import IdMap
from fastrec.data.impressions import Entities
from fastrec.data.packed import Packed
from fastrec.data.spans import Spans

Table = tuple[IdMap, pd.DataFrame]  # ids, and their features in the same order


class Directory:
    """Its rows are the log's ids, then those of the table of features, then one for all others.

    `arrays` are what a run stores: which of the log's ids were `trained`, and the table's `ids`, its `codes`
    with their `offsets`, and its `vectors`.
    """

    def __init__(self, ids: IdMap, features: Features, arrays: dict[str, Tensor]) -> None:
        self.ids, self.features, self.arrays = ids, features, arrays
        self.listed = IdMap.from_tensor(arrays["ids"]) if "ids" in arrays else None
        count = len(self.listed) if self.listed else 0
        in_log = self.listed.encode(ids.ids) if self.listed else np.full(len(ids), -1)
        # The table's last row is one of missing values.
        rows = torch.cat([torch.from_numpy(in_log), torch.arange(count + 1)])
        own = torch.cat([torch.arange(1, len(ids) + 1) * arrays["trained"], rows.new_zeros(count + 1)])
        vectors, places = arrays.get("vectors", torch.zeros(count + 1, 0)), torch.arange(count + 1)
        self.table = Spans.of(Packed(arrays["codes"], arrays["offsets"])), Spans(vectors, places, places + 1)
        self.entities = Entities(own, self.table[0].take(rows), self.table[1].take(rows))

    @classmethod
    def learn(
        cls,
        ids: IdMap,
        trained: Tensor,
        table: Table | None,
        role: str,
        types: Mapping[str, str],
        older: "Directory | None" = None,
        most: int | None = None,
    ) -> Self:
        """`trained` marks the ids that training will meet. `most` is as for `Features.encode`.

        An `older` directory lends its columns, and its rows for the ids that `table` lacks.
        """
        if older is not None and table is None:
            return cls(ids, older.features, older.arrays | {"trained": trained})
        listed, frame = table or (None, pd.DataFrame())
        what = f"{role}s="
        features = older.features.grown(frame, what) if older else Features.learn(frame, f"{role}s", types)
        codes, vectors = features.encode(frame, what, most), features.vectors(frame, what)
        if older and older.listed and listed:
            listed, codes, vectors = older._updated(listed, codes, vectors, features)
        values = torch.cat([codes.values, features.missing])
        arrays = {
            "trained": trained,
            "codes": values,
            "offsets": F.pad(codes.offsets, (0, 1), value=len(values)),
        }
        if listed:
            arrays["ids"] = listed.to_tensor()
        if vectors.shape[1]:
            arrays["vectors"] = F.pad(vectors, (0, 0, 0, 1))
        return cls(ids, features, arrays)

    def _updated(
        self, newer: IdMap, codes: Packed, vectors: Tensor, grown: Features
    ) -> tuple[IdMap, Packed, Tensor]:
        """A newer table's rows and, for the ids that it lacks, this one's with their codes renumbered."""
        assert self.listed
        both, (own_codes, own_vectors) = self.listed.union(newer), self.table
        at = newer.encode(both.ids)
        rows = torch.from_numpy(np.where(at < 0, len(newer) + self.listed.encode(both.ids), at))
        values = torch.cat([codes.values, grown.places(self.features)[own_codes.values]])
        offsets = torch.cat([codes.offsets, own_codes.ends + len(codes.values)])
        codes = Spans.of(Packed(values, offsets)).take(rows).packed()
        return both, codes, torch.cat([vectors, own_vectors.values])[rows]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of the model's tables of ids and of codes, and the width of the vectors."""
        return len(self.ids) + 1, self.features.size, self.entities.vectors.values.shape[1]

    def rows(self, names: Any) -> Tensor:
        rows = self.ids.encode(names)
        if (rows < 0).any():
            listed = self.listed.encode(names) if self.listed else np.full(len(rows), -1)
            rows = np.where(rows >= 0, rows, np.where(listed >= 0, len(self.ids) + listed, self.unknown))
        return torch.from_numpy(rows)

    def names(self, rows: np.ndarray) -> np.ndarray:
        new = rows >= len(self.ids)
        names = self.ids.decode(np.where(new, 0, rows))
        if self.listed and new.any():
            listed = self.listed.decode(rows[new] - len(self.ids))
            names = names if names.dtype == listed.dtype else names.astype(object)
            names[new] = listed.astype(str) if self.ids.is_text else listed
        return names

    @property
    def unknown(self) -> int:
        return len(self.entities.ids) - 1
