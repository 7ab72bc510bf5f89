"""DUMN at the paper's settings as a competent user writes it in plain PyTorch.

Batches are cut by tensor ops from one array for each kind of feedback, and each kind is padded only to its
longest window in the batch. Attention is SDPA, and the shared memory is matrix products. It borrows the
parameters of fastrec's model, and none of its code, so that a test can hold the two equal.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import Log

Window = tuple[Tensor, Tensor]  # items and which are real, [examples, length]


class PaddedBatches:
    def __init__(self, log: Log, max_len: int, device: torch.device | None = None) -> None:
        click, like, dislike = log.feedback.to(device).unbind(1)
        self.users, self.items, self.clicks, self.max_len = (
            log.owners.to(device) + 1,
            log.events.values.to(device) + 1,
            click.float(),
            max_len,
        )
        firsts, befores = log.events.offsets[log.owners].to(device), log.baskets().to(device)
        self.kinds = []
        for own in click, ~click, like, dislike:
            counts = F.pad(own.cumsum(0), (1, 0))
            self.kinds.append((F.pad(self.items[own], (0, 1)), counts[firsts], counts[befores]))

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Window], Tensor]:
        windows, picks = [], []
        for items, firsts, ends in self.kinds:
            end = ends[rows]
            lengths = (end - firsts[rows]).clamp(max=self.max_len)
            back = torch.arange(max(int(lengths.max()), 1), device=rows.device)
            windows.append((items[(end[:, None] - 1 - back).clamp(min=0)], back < lengths[:, None]))
            pick_ages = (torch.rand(len(rows), device=rows.device) * lengths).long()
            picks.append(items[(end - 1 - pick_ages).clamp(min=0)])
        return self.users[rows], self.items[rows], self.clicks[rows], windows, torch.stack(picks)


def loss(
    model: Any, users: Tensor, items: Tensor, clicks: Tensor, windows: list[Window], picks: Tensor
) -> tuple[Tensor, Tensor]:
    """-> the loss and the new banks."""
    s, memory, table = model.settings, model.memory, model.items.ids
    user, item = F.embedding(users, model.users.ids), F.embedding(items, table)
    f = torch.stack(
        [
            interest(net, F.embedding(ids, table), real, user, item, s.heads)
            for net, (ids, real) in zip(model.interests, windows, strict=True)
        ]
    )
    along = f[2:].flip(0)
    shares = (f[:2] * along).sum(-1, keepdim=True) / along.square().sum(-1, keepdim=True).clamp(min=1e-12)
    f = torch.cat([f[:2] - shares * along, f[2:]])

    def address(banks: Tensor, key: Tensor) -> Tensor:
        return (
            F.normalize(key, dim=-1) * memory.log_strength.exp()[:, None] @ F.normalize(banks, dim=-1).mT
        ).softmax(-1)

    state = linear(memory.hidden, torch.cat([f, user.expand_as(f)], -1)).relu()
    key, (write_key, erase, add) = (
        linear(memory.read_key, state),
        linear(memory.write_heads, state).chunk(3, -1),
    )
    r = linear(memory.narrow, address(memory.banks, key) @ memory.banks)
    written = address(memory.banks, write_key).mT
    banks = memory.banks * (1 - written @ erase.sigmoid() / len(users)) + written @ add.tanh() / len(users)

    fused = [
        x for part, gate in zip((f, r), model.gates, strict=True) for x in part * linear(gate, part).sigmoid()
    ]
    x = torch.cat([*fused, user, item, torch.zeros_like(item)], 1)
    logits = model.head[2](model.head[1](model.head[0](x).relu()).relu())[:, 0]

    anchor = F.normalize(linear(memory.anchor, address(banks, key) @ banks), dim=-1)
    picked, opposite = F.normalize(F.embedding(picks, table), dim=-1), [1, 0, 3, 2]
    some = torch.stack([real[:, 0] for _, real in windows])
    triplets = (s.margin - (anchor * (picked - picked[opposite])).sum(-1)).relu() * (some & some[opposite])
    return F.binary_cross_entropy_with_logits(logits, clicks) + s.triplet * triplets.mean(
        1
    ).sum(), banks.detach()


def interest(net: Any, x: Tensor, real: Tensor, user: Tensor, item: Tensor, heads: int) -> Tensor:
    q, k, v = net.qkv(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    o = net.merge(F.scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2).flatten(2))
    scores = (o @ net.pool[2] + (user @ net.pool[0] + item @ net.pool[1] + net.bias)[:, None]).relu()
    return ((scores.masked_fill(~real, -1e9).softmax(1) * real)[:, None] @ o)[:, 0]


def linear(layers: Any, x: Tensor) -> Tensor:
    return torch.baddbmm(layers.bias, x, layers.weight)
