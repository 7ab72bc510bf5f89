"""ACF: Chen et al., "Attentive Collaborative Filtering", SIGIR 2017."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fastrec import ops
from fastrec.settings import Settings

if TYPE_CHECKING:
    from fastrec.data.itemsets import ItemSets, Part

HELD = 1 << 25  # numbers that component attention keeps for backward; what exceeds them is worked out again


class Attention(nn.Module):
    """The weights of `weight . relu(user(u) + key(x))`."""

    def __init__(self, dim: int, key_width: int, width: int) -> None:
        super().__init__()
        self.user, self.key = nn.Linear(dim, width), nn.Linear(key_width, width, bias=False)
        self.weight = nn.Parameter(torch.randn(width) * 0.1 / width**0.5)  # nearly a mean at first


class ACF(nn.Module):
    """Item j scores (u + sum_l a_l p_l) . v_j, over the items l of a user's history.

    a = softmax_l(w1 . relu(W1u u + W1v v_l + W1p p_l + W1x xbar_l + b1))
    xbar_l = sum_m softmax_m(w2 . relu(W2u u + W2x x_lm + b2)) x_lm

    `width` is that of the components, and 0 for none. They are divided by `spread`, their root mean square.
    """

    spread: Tensor

    def __init__(self, num_users: int, num_items: int, width: int, settings: Settings) -> None:
        super().__init__()
        dim, hidden, self.settings = settings.dim, settings.attention_dim, settings
        self.users = nn.Parameter(torch.zeros(num_users, dim))  # u, as it stays for a user who is new
        self.items, self.auxiliary = (nn.Parameter(0.01 * torch.randn(num_items, dim)) for _ in "vp")
        # Components act only through the attention over items.
        attends = settings.item_pool == "attention"
        self.over_items = Attention(dim, 2 * dim, hidden) if attends else None
        self.content = nn.Linear(width, hidden, bias=False) if attends and width else None  # W1x
        attends = self.content is not None and settings.component_pool == "attention"
        self.over_components = Attention(dim, width, hidden) if attends else None
        self.register_buffer("spread", torch.ones(()))

    def forward(self, batch: "ItemSets", negatives: Tensor, weights: Tensor, known: Tensor) -> Tensor:
        """BPR with L2, as a mean over the pairs with `weights`.

        Of a pair's `negatives` [pairs, count], the best scored counts. Users who are not `known` get u = 0.
        """
        u, v, p = self.vectors(batch)
        u = u * known[:, None]
        own = p.index_select(0, batch.slots)
        pooled, logs = self.pool(batch, u, v, p, own)
        if self.settings.leave_out:
            # Without the positive the sum is (pooled - a p) / (1 - a) = pooled + (pooled - p) a / (1 - a).
            # Where a is nearly 1, rounding leaves nothing of the others, and the positive must not stand in.
            rest, least = -torch.expm1(logs), torch.finfo(logs.dtype).eps ** 0.5
            odds = (logs.exp() / rest.clamp(min=least)).to(own.dtype)[:, None]
            others = pooled.to(own.dtype).index_select(0, batch.owners).lerp(own, -odds)
            state = others * (rest > least)[:, None] + u.index_select(0, batch.owners)
        else:
            state = (u + pooled).index_select(0, batch.owners)
        picks = torch.cat([batch.items.index_select(0, batch.slots)[:, None], negatives], 1)
        scores = ops.gather_dot(state, self.items, picks, sparse=self.settings.row_updates)
        ranking = F.softplus(scores[:, 1:].max(1).values - scores[:, 0])
        sizes = u.square().sum(1)[batch.owners] + (v.square() + p.square()).sum(1)[batch.slots]
        return ((ranking + self.settings.l2 * sizes) * weights).mean()

    def attend(self, batch: "ItemSets") -> tuple[Tensor, Tensor]:
        """The queries u + sum_l a_l p_l [users, width], and log a [pairs]."""
        u, v, p = self.vectors(batch)
        pooled, logs = self.pool(batch, u, v, p, p.index_select(0, batch.slots))
        return u + pooled, logs

    def newcomers(self, items: Tensor, logs: Tensor, offsets: Tensor) -> Tensor:
        """The queries of new users, from their packed `items`.

        With u = 0 an item has one score in every history, and `logs` are these scores, up to a constant.
        """
        owners = torch.repeat_interleave(offsets.diff(), output_size=len(items))
        shares = (logs - torch.segment_reduce(logs, "max", offsets=offsets)[owners]).exp()
        shares /= torch.segment_reduce(shares, "sum", offsets=offsets)[owners]
        return F.embedding_bag(items, self.auxiliary, offsets[:-1], mode="sum", per_sample_weights=shares)

    def shares(self, u: Tensor, x: Tensor) -> Tensor:
        """The weights that a user u [dim] gives to the components x [count, width] of one item."""
        if (net := self.over_components) is None:
            return x.new_ones(len(x)) / len(x)
        return ((net.user(u) + net.key(x / self.spread)).relu() @ net.weight).softmax(0)

    def vectors(self, batch: "ItemSets") -> tuple[Tensor, Tensor, Tensor]:
        """u of the batch's users, and v and p of its distinct items."""
        sparse = self.settings.row_updates
        v, p = (F.embedding(batch.items, table, sparse=sparse) for table in (self.items, self.auxiliary))
        if batch.users is None:
            return v.new_zeros(len(batch.offsets) - 1, v.shape[1]), v, p
        return F.embedding(batch.users, self.users, sparse=sparse), v, p

    def pool(self, batch: "ItemSets", u: Tensor, v: Tensor, p: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """sum_l a_l own_l [users, width], and log a [pairs]."""
        if (net := self.over_items) is None:
            counts = batch.offsets.diff().to(u.dtype)
            sums = own.new_zeros(len(u), own.shape[1]).index_add(0, batch.owners, own)
            return sums / counts.clamp(min=1)[:, None], -counts.log()[batch.owners]
        keys = net.key(torch.cat([v, p], 1)).index_select(0, batch.slots)
        if self.content is not None:
            keys = keys + self.contents(batch, u)
        return ops.attention_pool(net.user(u), keys, own, net.weight, batch.offsets, log_weights=True)

    def contents(self, batch: "ItemSets", u: Tensor) -> Tensor:
        """W1x xbar of each pair."""
        query = u if self.over_components is None else self.over_components.user(u)
        reader, held, results = batch.reader(self.spread), 0, []
        for part in batch.parts:
            read = partial(reader, part)
            held += len(part.rows) * self.settings.attention_dim + len(part.owners) * reader.table.shape[1]
            if held > HELD and torch.is_grad_enabled():
                results.append(checkpoint(self._content, part, query, read, use_reentrant=False))
            else:
                with nullcontext() if reader.room is None else _read_again(reader.room, read):
                    results.append(self._content(part, query, read))
        return torch.cat(results).index_select(0, batch.places)

    def _content(self, part: "Part", query: Tensor, read: Callable[[], Tensor]) -> Tensor:
        """Pooling before W1x spares the components a second projection, and they need no gradient."""
        assert self.content is not None
        x, project = read(), self.content.weight / self.spread
        if (net := self.over_components) is None:
            rows = torch.arange(len(x), device=x.device)
            means = F.embedding_bag(rows, x, part.offsets, mode="mean", include_last_offset=True)
            return F.linear(means, project).index_select(0, part.groups)
        query, keys = query.index_select(0, part.owners), F.linear(x, net.key.weight / self.spread)
        pooled = ops.attention_pool(query, keys, x, net.weight, part.offsets, groups=part.groups)
        return F.linear(pooled, project)


def _read_again(room: Tensor, read: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Within it autograd keeps nothing that lies in `room`, and backward calls `read` instead."""
    return saved_tensors_hooks(
        lambda x: None if x._base is room else x.detach(), lambda x: read() if x is None else x
    )
