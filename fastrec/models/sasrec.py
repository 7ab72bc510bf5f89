"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.models.losses import LOSSES, bce, softmax
from fastrec.nn import PackedBlock
from fastrec.ops import sasrec
from fastrec.settings import Settings


class NextItem(nn.Module, ABC):
    """Inputs are packed windows: `items` and `ages` [tokens], and `offsets` [windows + 1] or None for one.

    A token's age is the number of tokens after it in its window. That is the paper's position, which with
    padding on the left counts back from the window's end.
    """

    row_pace = 2  # of the learning rate, for updates by rows: at 1 they learn more slowly than Adam's
    filled = False  # whether training batches have filler past their last offset

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.loss, self.sparse, self.max_len = LOSSES[settings.loss], settings.row_updates, settings.max_len

    @property
    @abstractmethod
    def table(self) -> Tensor:
        """[items, dim]. An item's score is its row dotted with a state."""

    @abstractmethod
    def states(
        self, items: Tensor, ages: Tensor, offsets: Tensor | None, users: Tensor | None, last: bool = False,
        sparse: bool = False,
    ) -> Tensor:  # fmt: skip
        """[tokens, dim], or with `last` only each window's final state. `users` has a row for each state.

        sparse: the items' table may get a sparse gradient.
        """

    def forward(
        self, items: Tensor, ages: Tensor, offsets: Tensor, users: Tensor, targets: Tensor, *negatives: Any,
        lean: bool = False,
    ) -> Tensor:  # fmt: skip
        """The loss of predicting `targets` [tokens]. `lean` says that the optimiser takes either gradient."""
        sparse, counted = self._sparse(items, lean), self._counted(items, offsets)
        states = self.states(items, ages, offsets, users, sparse=sparse)
        return self.loss(states, self.table, targets, *negatives, sparse=sparse, counted=counted)

    def _counted(self, items: Tensor, offsets: Tensor) -> Tensor | None:
        return torch.arange(len(items), device=items.device) < offsets[-1] if self.filled else None

    def _sparse(self, items: Tensor, lean: bool) -> bool:
        """Whether the tables get sparse gradients. On a CPU those are cheaper for a few rows of many."""
        return self.sparse or (lean and items.is_cpu and self.table.shape[0] > 4 * items.shape[0])


class SASRec(NextItem):
    def __init__(self, num_users: int, num_items: int, settings: Settings) -> None:
        super().__init__(settings)
        dim, self.dropout = settings.dim, settings.dropout
        self.items = _item_table(num_items, dim)
        self.places = nn.Parameter(torch.zeros(self.max_len, dim))
        self.blocks = nn.ModuleList(_block(settings) for _ in range(settings.blocks))
        self.norm = nn.LayerNorm(dim)
        self.outputs = _item_table(num_items, dim) if settings.separate_output else None
        # Zero at first, as it stays for a user who is new.
        self.users = nn.Parameter(torch.zeros(num_users, dim)) if settings.user_embedding else None

    @property
    def table(self) -> Tensor:
        return self.items if self.outputs is None else self.outputs

    @property
    def inputs(self) -> Tensor:
        """[items, dim]: what the items of a history stand for."""
        return self.items

    @property
    def lean_tables(self) -> list[Tensor]:
        """Those that take Adam's dense step, but with `lean` may get a sparse gradient."""
        if self.sparse or self.loss is softmax:  # whose gradient is dense anyway
            return []
        return [self.items] if self.outputs is None else [self.items, self.outputs]

    def learn(self, batch: Sequence[Any], share: float) -> Tensor | None:
        """`share` of the loss, with its gradients added to the weights'. None where no kernel does both."""
        if self.loss is not bce or self.outputs is not None or self.filled or not (fused := self._fused()):
            return None
        items, ages, offsets, _, targets, negatives, real = batch
        sparse = self._sparse(items, lean=True)
        loss, grads = fused.bce(items, ages, offsets, targets, negatives, real, self.dropout, share, sparse)
        for weight, grad in zip(fused.weights, grads, strict=True):
            weight.grad = grad if weight.grad is None else _sum(weight.grad, grad)
        return loss

    def states(
        self, items: Tensor, ages: Tensor, offsets: Tensor | None, users: Tensor | None, last: bool = False,
        sparse: bool = False,
    ) -> Tensor:  # fmt: skip
        if last and not (self.training or torch.is_grad_enabled()) and (fused := self._fused()):
            return fused.last_states(items, ages, offsets)
        return self._encode(self._embed(self.inputs, items, ages, sparse), offsets, users, last)

    def _fused(self) -> sasrec.Model | None:
        """The same model as one kernel. That takes stock blocks, and the sizes that `sasrec.Model` does."""
        table, norm, blocks = self.inputs, self.norm, []
        if self.users is not None or not table.is_cpu:
            return None
        for block in self.blocks:
            if type(block) is not PackedBlock or block._forward_hooks or block._forward_pre_hooks:
                return None
            blocks.append(block.parts())
        own = [table, self.places, norm.weight, norm.bias]
        return sasrec.Model.of(own, blocks, norm.eps, table.shape[1] ** 0.5)

    def _encode(self, x: Tensor, offsets: Tensor | None, users: Tensor | None, last: bool = False) -> Tensor:
        blocks, norm = self.blocks, self.norm
        for depth, block in enumerate(blocks, 1):
            x = block(x, offsets, self.max_len, last=last and depth == len(blocks))
        x = ops.layer_norm(x, norm.weight, norm.bias, norm.eps)
        if self.users is None or users is None:
            return x
        return x + F.embedding(users, self.users, sparse=self.sparse)

    def attention(self, items: Tensor, ages: Tensor, last: int) -> Tensor:
        """Of the `last` tokens of one window, as means over the heads: [blocks, at most last, tokens]."""
        x, maps = self._embed(self.inputs, items, ages, False), []
        for block in self.blocks:
            maps.append(block.weights(x, last).mean(0))  # type: ignore[operator]
            x = block(x, None)
        return torch.stack(maps)

    def _embed(self, table: Tensor, items: Tensor, ages: Tensor, sparse: bool) -> Tensor:
        p = self.dropout if self.training else 0.0
        return ops.embed(
            table, items, self.places, ages, scale=table.shape[1] ** 0.5, dropout_p=p, sparse=sparse
        )


def ages_of(window: Tensor) -> Tensor:
    return torch.arange(window.shape[0] - 1, -1, -1, device=window.device)


def _sum(a: Tensor, b: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, but not the other way round."""
    return b + a if a.is_sparse and not b.is_sparse else a + b


def _item_table(num_items: int, dim: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_normal_(torch.empty(num_items, dim)))


def _block(settings: Settings) -> PackedBlock:
    """It starts as the identity: random sublayers would drown the small item embeddings."""
    block = PackedBlock(
        settings.dim, settings.heads, settings.dropout, expansion=settings.expansion, decay=settings.decay
    )
    for layer in block.qkv, block.hidden:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    for weight in *block.merge.parameters(), *block.output.parameters():
        nn.init.zeros_(weight)
    return block
