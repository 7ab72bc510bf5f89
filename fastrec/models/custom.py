"""A user's own sequence model, given the interface that the loop and the ranking know."""

import torch
from torch import Tensor, nn

from fastrec.models.sasrec import NextItem
from fastrec.settings import Settings


class Custom(NextItem):
    """module(items [tokens], offsets [sequences + 1]) -> states [tokens, dim]; module.table: [items, dim]."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__(settings)
        self.module = module

    @property
    def table(self) -> Tensor:
        return self.module.table  # type: ignore[return-value]

    def states(
        self, items: Tensor, ages: Tensor, offsets: Tensor | None, users: Tensor | None, last: bool = False,
        sparse: bool = False,
    ) -> Tensor:  # fmt: skip
        if offsets is None:
            offsets = items.new_tensor([0, len(items)])
        states = self.module(items, offsets)
        return states[offsets[1:] - 1] if last else states

    @torch.no_grad()
    def check(self, num_items: int) -> None:
        """A model that sees the item that it is to predict would train without any sign of the fault."""
        table = getattr(self.module, "table", None)
        if not isinstance(table, Tensor) or table.ndim != 2 or len(table) != num_items:
            found = list(table.shape) if isinstance(table, Tensor) else type(table).__name__
            raise ValueError(f"the model's `table` must be a tensor [{num_items} items, dim], got {found}")
        length = min(self.max_len, 4)
        items = torch.arange(2 * length, device=table.device) % num_items
        offsets, changed = items.new_tensor([0, length, 2 * length]), items.clone()
        changed[length - 1] = length % num_items
        before, after = (self.eval().module(each, offsets) for each in (items, changed))
        if not isinstance(before, Tensor) or before.shape != (len(items), table.shape[1]):
            raise ValueError(
                f"the model must return a tensor [tokens, {table.shape[1]}], a state for each token"
            )
        moved = ~torch.isclose(before, after, atol=1e-5).all(1)
        if moved[: length - 1].any() or moved[length:].any():
            raise ValueError("the model's state at a token depends on later tokens or on another sequence")
