"""SASRec on items with features: an item is its own vector, plus those of its codes, plus a projection."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec.models.sasrec import SASRec
from fastrec.settings import Settings

if TYPE_CHECKING:
    from fastrec.data.impressions import Entities

CHUNK = 1 << 14  # items whose features are added up at a time, for serving
DENSE_CODES = 1 << 14  # up to here, a dense gradient is cheaper than a row for each use of a code


class Content(nn.Module):
    """What the features add to each item. It starts at zero, so a value never trained on does nothing."""

    values: Tensor
    starts: Tensor
    lengths: Tensor
    rows: Tensor
    vectors: Tensor

    def __init__(self, items: "Entities", codes: int, settings: Settings) -> None:
        super().__init__()
        _, features, vectors = items
        facts = {"values": features.values, "starts": features.starts, "lengths": features.lengths}
        for name, x in (facts | {"rows": vectors.starts, "vectors": vectors.values}).items():
            self.register_buffer(name, x, persistent=False)  # the run holds them as the table's arrays
        self.longest, self.sparse = int(self.lengths.max()), settings.row_updates and codes > DENSE_CODES
        self.codes, self.project = (
            nn.Parameter(torch.zeros(size, settings.dim)) if size else None
            for size in (codes, self.vectors.shape[1])
        )

    def forward(self, items: Tensor) -> Tensor:
        """[items, dim]. The codes are added over the root of their number, as DUMN's are."""
        parts = []
        if self.codes is not None:
            # Padded with an item's last code at no weight, so that no shape depends on which items these are.
            starts, lengths = (x.index_select(0, items)[:, None] for x in (self.starts, self.lengths))
            slots = torch.arange(self.longest, device=items.device)
            codes = self.values[starts + slots.minimum(lengths - 1)]
            weights = (slots < lengths) * lengths.to(self.codes.dtype).rsqrt()
            parts.append(
                F.embedding_bag(codes, self.codes, mode="sum", per_sample_weights=weights, sparse=self.sparse)
            )
        if self.project is not None:
            parts.append(self.vectors.index_select(0, self.rows.index_select(0, items)) @ self.project)
        return sum(parts[1:], parts[0])


class DescribedSASRec(SASRec):
    """A step works out only the items that it needs. Serving works out all, once.

    The items of a batch are places among those given to `train_on`; everywhere else they are rows.
    """

    met: Tensor

    def __init__(self, num_users: int, items: "Entities", codes: int, settings: Settings) -> None:
        super().__init__(num_users, len(items.ids), settings)
        self.settings, self.content = settings, Content(items, codes, settings)
        self.register_buffer("met", torch.arange(len(items.ids)), persistent=False)
        self._served: list[Tensor] | None = None

    def train_on(self, rows: Tensor) -> None:
        self.met = rows.to(self.items.device)

    def forward(
        self, items: Tensor, ages: Tensor, offsets: Tensor, users: Tensor, targets: Tensor, *drawn: Any,
        lean: bool = False,
    ) -> Tensor:  # fmt: skip
        rows, loss, self._served = self.met, self.loss, None
        if self.settings.loss != "softmax" and len(rows) > 2 * len(items) + len(drawn[0]):
            # Each item gets its first place among the sorted ones. Order and equality stay, as losses need.
            used = torch.cat([items, targets, drawn[0]]).sort().values
            items, targets, negatives = (torch.searchsorted(used, x) for x in (items, targets, drawn[0]))
            loss = partial(loss, size=len(rows)) if self.settings.loss == "gbce" else loss
            rows, drawn = rows.index_select(0, used), (negatives, *drawn[1:])
        # Some pass for items without events, which is how the features learn to stand on their own.
        kept = torch.rand(len(rows), 1, device=rows.device) >= self.settings.hide_items * self.training
        content = self.content(rows)
        tables = [content + F.embedding(rows, own, sparse=self.sparse) * kept for own in self._own]
        states = self._encode(self._embed(tables[0], items, ages, False), offsets, users)
        return loss(states, tables[-1], targets, *drawn, sparse=False, counted=self._counted(items, offsets))

    @property
    def lean_tables(self) -> list[Tensor]:
        return []

    def learn(self, batch: Sequence[Any], share: float) -> None:
        """That kernel knows no features."""

    @property
    def inputs(self) -> Tensor:
        return self._tables()[0]

    @property
    def table(self) -> Tensor:
        return self._tables()[-1]

    def plain(self) -> SASRec:
        """A model without features that gives the same scores. It shares its weights with this one."""
        with torch.device("meta"):
            model = SASRec(0 if self.users is None else len(self.users), len(self.items), self.settings)
        weights = self.state_dict() | dict(zip(("items", "outputs"), self._tables(), strict=False))
        model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
        return model.eval()

    @property
    def _own(self) -> list[Tensor]:
        return [self.items] if self.outputs is None else [self.items, self.outputs]

    def _tables(self) -> list[Tensor]:
        if (served := self._served) is None:
            with torch.no_grad():
                rows = torch.arange(len(self.items), device=self.items.device)
                content = torch.cat([self.content(part) for part in rows.split(CHUNK)])
                served = self._served = [content + own for own in self._own]
        return served

    # The weights may have changed wherever the mode is set, or they are loaded or moved.
    def train(self, mode: bool = True) -> Self:
        self._served = None
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._served = None
        super()._load_from_state_dict(*args)

    def _apply(self, *args: Any, **options: Any) -> Self:
        self._served = None
        return super()._apply(*args, **options)
