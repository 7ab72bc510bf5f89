"""The plain baseline, with fastrec's optimisations switched on one by one. Every rung has the same loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baseline import PlainSASRec
from fastrec import ops
from fastrec.settings import Settings

RUNGS = (
    "plain PyTorch, padded",
    "+ the attention kernel",
    "+ packed batches",
    "+ dropout without a stored mask",
    "+ norm, product, ReLU, dropout and residual fused",
    "+ fused lookups and losses",
)
ATTENTION, PACKED, DROPOUT, LINEAR, LOOKUPS = range(1, 6)


class Rung(PlainSASRec):
    def __init__(self, num_items: int, s: Settings, height: int) -> None:
        super().__init__(num_items, s)
        self.height, self.p, self.heads, self.scale = height, s.dropout, s.heads, s.dim**0.5
        self.drop = ops.dropout if height >= DROPOUT else F.dropout

    def forward(self, windows: Tensor, negatives: Tensor | None, lengths: Tensor) -> Tensor:
        if self.height < ATTENTION:
            return super().forward(windows, negatives, lengths)
        ages = lengths[:, None] - 1 - torch.arange(windows.shape[1] - 1)
        ids = torch.stack([windows[:, :-1], windows[:, 1:], *([] if negatives is None else [negatives])], -1)
        real, offsets, table = ages >= 0, None, self.items.weight
        if self.height >= PACKED:
            ids, ages, offsets = ids[real], ages[real], F.pad(lengths.cumsum(0), (1, 0))
        if self.height >= LOOKUPS:
            x = ops.embed(table, ids[:, 0], self.places.weight, ages, scale=self.scale, dropout_p=self.p)
        else:
            vectors = self.items(ids if negatives is not None else ids[..., :1]).unbind(-2)
            x = self.drop(vectors[0] * self.scale + self.places(ages.clamp(min=0)), self.p)
        _, *blocks, last = self.body
        for block in blocks:
            norm, widen, _, _, narrow, _ = block.network
            qkv = self.step(block.qkv, x, block.norm).unflatten(-1, (3, self.heads, -1))
            mixed = ops.self_attention(qkv, offsets, dropout_p=self.p).flatten(-2)
            x = self.step(block.merge, mixed, p=self.p, residual=x)
            x = self.step(narrow, self.step(widen, x, norm, relu=True, p=self.p), p=self.p, residual=x)
        x = ops.layer_norm(x, last.weight, last.bias) if self.height >= LINEAR else last(x)

        if negatives is None:
            x, targets = (x, ids[:, 1]) if self.height >= PACKED else (x[real], ids[..., 1][real])
            if self.height >= LOOKUPS:
                return ops.linear_cross_entropy(x, table, targets)
            return F.cross_entropy(x @ table.T, targets)
        if self.height >= LOOKUPS:
            right, wrong = ops.gather_dot(x, table, ids[:, 1:]).unbind(1)
        else:
            right, wrong = ((x * vector).sum(-1) for vector in vectors[1:])
        return ((F.softplus(-right) + F.softplus(wrong)) * (ages >= 0)).sum() / lengths.sum()

    def step(
        self,
        layer: nn.Linear,
        x: Tensor,
        norm: Any = None,
        relu: bool = False,
        p: float = 0,
        residual: Any = None,
    ) -> Tensor:
        if self.height >= LINEAR:
            before = norm and (norm.weight, norm.bias, norm.eps)
            return ops.linear(
                x, layer.weight, layer.bias, norm=before, relu=relu, dropout_p=p, residual=residual
            )
        y = layer(norm(x) if norm else x)
        y = self.drop(y.relu() if relu else y, p)
        return y if residual is None else residual + y
