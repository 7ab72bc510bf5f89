"""The whole of SASRec as one CPU kernel. `fastrec.models.sasrec` composes the same from the other ops."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import fastrec._C as _C
from fastrec.ops import block, random
from fastrec.ops.dispatch import Launch, define_operator, fusable
from fastrec.ops.tensors import as_offsets, check_shape, empty, indices

MAX_LEN = 512  # a thread takes whole sequences, and a few long ones would leave the others idle

_MODEL = (
    "Tensor items, Tensor ages, Tensor? offsets, Tensor[] weights, int heads, bool causal, float decay,"
    " float eps1, float eps2, float eps, float scale"
)


@define_operator(f"sasrec_last({_MODEL}) -> Tensor")
def _compute_last_states(launch: Launch, *inputs: Any) -> Tensor:
    offsets, table = inputs[2], inputs[3][0]
    launch(inputs, out := empty(table, 1 if offsets is None else offsets.shape[0] - 1, table.shape[1]))
    return out


@define_operator(
    f"sasrec_bce({_MODEL}, Tensor targets, Tensor negatives, Tensor real, Tensor? seeds, float p,"
    " float factor, bool sparse) -> (Tensor, Tensor, Tensor[])"
)
def _compute_bce(launch: Launch, *inputs: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the loss, the ids of the table's sparse gradient, and the weights' gradients."""
    items, _, _, (table, *others), *_, sparse = inputs
    loss, ids = table.new_empty(()), empty(items, 3 * items.shape[0])
    grads = [empty(table, ids.shape[0], table.shape[1]) if sparse else empty(table)]
    grads += map(torch.empty_like, others)
    launch(inputs, loss, ids, grads)
    return loss, ids, grads


class Model(NamedTuple):
    """Packed windows of `items` and `ages` [tokens] go through the embedding, the blocks and a norm."""

    weights: list[Tensor]  # the items' table, the places', the norm's gain and shift, then each block's
    options: tuple[Any, ...]  # the blocks', the norm's eps, and the factor of the items' table

    @classmethod
    def of(
        cls, own: list[Tensor], blocks: list[tuple[list[Tensor], block.Options]], eps: float, scale: float
    ) -> "Model | None":
        """None unless the weights are contiguous float32 on a CPU, of like blocks that `block.fits`."""
        if is_dynamo_compiling() or not fusable(own[0]):
            return None
        weights, options = own + [w for its, _ in blocks for w in its], tuple(its for _, its in blocks)
        return cls(weights, (*options[0], eps, scale)) if _fits(_C.shapes(weights), options) else None

    def last_states(self, items: Tensor, ages: Tensor, offsets: Tensor | None) -> Tensor:
        """[windows, dim], without gradients. No `offsets` stand for one window."""
        table = self.weights[0]
        offsets = None if offsets is None else as_offsets("offsets", offsets, table)
        return _compute_last_states(
            *self._by_token(items=items, ages=ages), offsets, self.weights, *self.options
        )

    def bce(
        self, items: Tensor, ages: Tensor, offsets: Tensor, targets: Tensor, negatives: Tensor, real: Tensor,
        p: float, factor: float, sparse: bool,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """`factor` times `fastrec.models.losses.bce` of the states, and its gradient for each weight.

        The windows hold every token. `p` is the dropout, whose masks are those that the other ops would draw.
        """
        (table, *others), tokens = self.weights, items.shape[0]
        items, ages, *picks = self._by_token(items=items, ages=ages, targets=targets, negatives=negatives)
        check_shape("real", real, tokens)
        seeds = random.draw_seed(p, table, 1 + len(others) // block.WEIGHTS * block.SEEDS)
        model = items, ages, as_offsets("offsets", offsets, table), self.weights, *self.options
        loss, ids, grads = _compute_bce(*model, *picks, real.contiguous(), seeds, p, factor, sparse)
        if sparse:
            grads[0] = torch.sparse_coo_tensor(ids[None], grads[0], table.shape, check_invariants=False)
        return loss, grads

    def _by_token(self, **ids: Tensor) -> list[Tensor]:
        for name, x in ids.items():
            check_shape(name, x, ids["items"].numel())
        return [indices(name, x, self.weights[0]) for name, x in ids.items()]


@lru_cache
def _fits(shapes: Any, options: tuple[block.Options, ...]) -> bool:
    if shapes is None or len(set(options)) != 1:
        return False
    (table, places, gain, shift), starts = shapes[:4], range(4, len(shapes), block.WEIGHTS)
    if not (table[1:] == places[1:] == gain == shift and len(gain) == 1 and places[0] <= MAX_LEN):
        return False
    return all(block.fits(gain[0], shapes[i : i + block.WEIGHTS], options[0]) for i in starts)
