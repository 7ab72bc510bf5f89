"""The names by which people know items."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastrec.data.cells import Cells
from fastrec.data.columns import matches
from fastrec.data.ids import IdMap
from fastrec.data.log import Form
from fastrec.reading.table import id_column, read_table


class Titles(NamedTuple):
    ids: IdMap
    texts: np.ndarray

    @classmethod
    def read(cls, source: Any, form: Form) -> "Titles":
        """From {item id: title}, or a table whose ids are named as in the log or as usual."""
        if isinstance(source, Mapping | pd.Series):
            pairs = pd.DataFrame(list(source.items()), columns=["id", "title"], dtype=object)
            return cls.read(pairs, Form())
        frame, at = id_column(read_table(source), "item", form.names.get("item", "id"), "titles")
        names = list(map(str, frame.columns))
        found = matches(names, "title") or matches(names, "name")
        found = found or [i for i, name in enumerate(names) if name.lower().endswith(("title", "name"))]
        if not found and (len(names) == 2 or names[:2] == ["0", "1"]):  # or no header
            found = [1 - at]
        if len(found) != 1:
            raise ValueError(f"the table of titles needs one column named title or name: it has {names[:40]}")
        ids, rows = IdMap.build(frame.iloc[:, at])
        cells, texts = Cells(frame.iloc[:, found[0]]), np.full(len(ids) + 1, "", object)
        if not len(ids):
            raise ValueError("the table of titles has no ids")
        texts[rows] = cells.spelled.to_numpy(object)[cells.codes]
        texts[-1] = ""  # of unknown ids
        return cls(ids, texts)

    def of(self, ids: np.ndarray) -> np.ndarray:
        return self.texts[self.ids.encode(ids)]
