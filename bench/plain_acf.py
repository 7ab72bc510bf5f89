"""ACF as a competent user writes it in plain PyTorch, for items that all have as many components.

Histories are packed, each distinct item of a batch is projected once, and the components need no gradient.
Negatives are never checked against the history, and pairs have no weights: both are less work than fastrec's.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import Log
from fastrec.bench.attention import pool_by_products, pool_by_sums
from fastrec.settings import Settings


class PlainACF(nn.Module):
    def __init__(self, users: int, components: Tensor, s: Settings, pool: Callable[..., Tensor]) -> None:
        super().__init__()
        (items, _, width), dim, hidden = components.shape, s.dim, s.attention_dim
        self.x, self.s, self.pool = components, s, pool
        self.u, self.v, self.p = (nn.Parameter(0.01 * torch.randn(n, dim)) for n in (users, items, items))
        self.w1u, self.w2u = nn.Linear(dim, hidden), nn.Linear(dim, hidden)
        self.w1vp, self.w1x, self.w2x = (nn.Linear(n, hidden, bias=False) for n in (2 * dim, width, width))
        self.w1, self.w2 = (nn.Parameter(0.01 * torch.randn(hidden)) for _ in range(2))

    def forward(self, users: Tensor, owners: Tensor, items: Tensor, slots: Tensor, wrong: Tensor) -> Tensor:
        """A pair is users[owner] and items[slot]; wrong: [pairs, negatives]."""
        u, v, p, x = self.u[users], self.v[items], self.p[items], self.x.index_select(0, items)
        xbar = self.pool(self.w2u(u).index_select(0, owners), self.w2x(x), x, self.w2, slots)
        hidden = self.w1u(u).index_select(0, owners) + self.w1vp(torch.cat([v, p], 1)).index_select(0, slots)
        scores = (hidden + self.w1x(xbar)).relu() @ self.w1
        exps = (scores - scores.detach().max()).exp()
        a = (exps / exps.new_zeros(len(u)).index_add(0, owners, exps)[owners])[:, None]
        terms = a * p.index_select(0, slots)
        pooled = torch.zeros_like(u).index_add(0, owners, terms).index_select(0, owners)
        if self.s.leave_out:
            pooled = (pooled - terms) / (1 - a).clamp(min=1e-4)
        state = u.index_select(0, owners) + pooled
        right, worst = (
            (state * v.index_select(0, slots)).sum(1),
            (F.embedding(wrong, self.v) * state[:, None]).sum(2),
        )
        sizes = u.square().sum(1)[owners] + (v.square() + p.square()).sum(1)[slots]
        return (F.softplus(worst.max(1).values - right) + self.s.l2 * sizes).mean()


def trainer(log: Log, components: Tensor, s: Settings, compiled: bool) -> Callable[..., float]:
    """A function that trains for one epoch on all events, or for so many steps, and returns the mean loss."""
    device = components.device
    model = PlainACF(log.num_users, components.float(), s, pool_by_sums if compiled else pool_by_products)
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), s.lr, betas=(0.9, 0.98), fused=True)
    forward, (values, offsets) = torch.compile(model) if compiled else model, log.events.to(device)

    def epoch(steps: int | None = None) -> float:
        losses = []
        for users in torch.randperm(log.num_users, device=device).split(s.batch_size)[:steps]:
            lengths = offsets[users + 1] - offsets[users]
            owners = torch.repeat_interleave(lengths)
            index = (
                torch.arange(len(owners), device=device) + (offsets[users + 1] - lengths.cumsum(0))[owners]
            )
            items, slots = values[index].unique(return_inverse=True)
            negatives = torch.randint(log.num_items, (len(owners), s.negatives), device=device)
            batch = users, owners, items, slots, negatives
            for x in batch if compiled else ():  # the widths stay fixed
                torch._dynamo.maybe_mark_dynamic(x, 0)
            optimizer.zero_grad()
            (loss := forward(*batch)).backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return epoch
