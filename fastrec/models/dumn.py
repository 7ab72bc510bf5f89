"""DUMN: Bian et al., "Denoising User-aware Memory Network for Recommendation", RecSys 2021.

Tensors with a leading 4 have a row for each kind of feedback: click, unclick, like, dislike. As in the
paper, o is a token after self-attention, f an interest, and r what is read from the memory.
"""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops, team
from fastrec.ops.windows import unfold, window_attention
from fastrec.settings import KINDS, RECENT, Settings

if TYPE_CHECKING:
    from fastrec.data.impressions import Examples, Windows

OPPOSITE = [1, 0, 3, 2]
STRENGTH = 10.0  # at the start: a softmax of bare cosines is flat, and the slots would grow alike


class DUMN(nn.Module):
    """`users` and `items` are the sizes of their `Embedding`, and `context` the number of its codes."""

    def __init__(
        self, users: tuple[int, int, int], items: tuple[int, int, int], context: int, settings: Settings
    ) -> None:
        super().__init__()
        dim, self.settings = settings.dim, settings
        self.users, self.items = (Embedding(*sizes, dim, settings.row_updates) for sizes in (users, items))
        self.context = nn.Parameter(torch.zeros(context, dim))
        self.interests = nn.ModuleList(Interest(settings) for _ in KINDS)
        self.memory = Memory(settings) if settings.memory else None
        fused = 2 if settings.memory else 1
        self.gates = nn.ModuleList(Linears(dim, dim) for _ in range(fused * settings.gates))
        # Layers are slow to learn a dot product. This starts as a vote for what is like the clicks and likes.
        self.match = nn.Parameter(torch.tensor([2.0, -2, 2, -2])[:, None, None].repeat(1, 1, dim))
        counts = (len(RECENT) + 2) * len(KINDS) * settings.counts
        self.head = nn.ModuleList(
            [nn.Linear((fused * len(KINDS) + 3) * dim + counts, 200), nn.Linear(200, 80), nn.Linear(80, 1)]
        )

    def logits(self, examples: "Examples") -> Tensor:
        """[examples]. It reads the memory, and never writes."""
        user, item, _, f = self.encode(examples)
        return self._predict(examples, user, item, f, self.memory.read(f, user) if self.memory else None)

    def forward(self, examples: "Examples", clicks: Tensor, picks: Tensor) -> Tensor:
        """The loss. The memory takes the batch's write.

        picks: [4, examples], an item of each window or -1.
        """
        user, item, catalogue, f = self.encode(examples)
        read, anchor = self.memory.update(f, user) if self.memory else (None, None)
        loss = F.binary_cross_entropy_with_logits(self._predict(examples, user, item, f, read), clicks)
        if self.settings.l2:
            squares = self.users.squares(examples.users[0]) + self.items.squares(examples.catalogue[0])
            loss = loss + self.settings.l2 * squares
        if anchor is None:
            return loss
        picked = F.embedding(picks.clamp(min=0), F.normalize(catalogue, dim=-1, eps=1e-6))
        ahead = (F.normalize(anchor, dim=-1, eps=1e-6) * (picked - picked[OPPOSITE])).sum(-1)
        triplets = (self.settings.margin - ahead).relu() * ((picks >= 0) & (picks[OPPOSITE] >= 0))
        return loss + self.settings.triplet * triplets.mean(1).sum()

    def encode(self, examples: "Examples") -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Vectors of the users, the candidates and the catalogue, and the interests [4, examples, dim]."""
        user, catalogue = self.users(*examples.users), self.items(*examples.catalogue)
        item = catalogue.index_select(0, examples.items)
        f = torch.stack(
            [each(catalogue, w, user, item) for each, w in zip(self.interests, examples.windows, strict=True)]
        )
        if self.settings.purification:  # clicks lose what is disliked, and unclicks what is liked
            f = torch.cat([ops.orthogonal_project(f[:2], f[2:].flip(0)), f[2:]])
        return user, item, catalogue, f

    def pooling(self, example: "Examples") -> list[Tensor]:
        """For one example, the weights over each kind's window."""
        user, item, catalogue, _ = self.encode(example)
        weights = []
        for interest, windows in zip(self.interests, example.windows, strict=True):
            query, bias = interest.scoring(user, item)  # type: ignore[operator]
            weights.append((interest.attend(catalogue, windows) @ query[0] + bias).relu().softmax(0))  # type: ignore[operator]
        return weights

    def _predict(
        self, examples: "Examples", user: Tensor, item: Tensor, f: Tensor, r: Tensor | None
    ) -> Tensor:
        parts = [f] if r is None else [f, r]
        if self.gates:
            parts = [x * gate(x).sigmoid() for x, gate in zip(parts, self.gates, strict=True)]
        inputs = [*(x for part in parts for x in part), user, item, _sums(self.context, *examples.context)]
        if self.settings.counts:
            inputs.append(examples.counts.to(user.dtype).log1p() - 1)
        x = torch.cat(inputs, 1)
        for depth, layer in enumerate(self.head, 1):
            x = ops.linear(x, layer.weight, layer.bias, relu=depth < len(self.head))  # type: ignore[arg-type]
        return x[:, 0] + (f * self.match * item).sum((0, 2)) if self.settings.matching else x[:, 0]


class Embedding(nn.Module):
    """An id's vector plus those of its features. These start at zero, so one never trained does nothing."""

    def __init__(self, ids: int, codes: int, width: int, dim: int, sparse: bool) -> None:
        super().__init__()
        self.ids = nn.Parameter(torch.randn(ids, dim) * 0.02)
        self.codes = nn.Parameter(torch.zeros(codes, dim))
        self.project = nn.Parameter(torch.zeros(width, dim)) if width else None  # of precomputed vectors
        self.sparse = sparse

    def forward(self, ids: Tensor, features: tuple[Tensor, Tensor], vectors: Tensor) -> Tensor:
        x = F.embedding(ids, self.ids, sparse=self.sparse)
        x = x if self.project is None else x + vectors @ self.project
        return x + _sums(self.codes, *features) if len(self.codes) else x

    def squares(self, ids: Tensor) -> Tensor:
        """The sum of squares of all vectors; with row updates, of the ids' only those in use."""
        size = self.codes.square().sum() + (0 if self.project is None else self.project.square().sum())
        if not self.sparse:
            return size + self.ids.square().sum()
        used = F.embedding(ids, self.ids, sparse=True)
        return size + (used.square().sum(1) * team.current().once(ids)).sum()


class Interest(nn.Module):
    """Self-attention over a window, once for all who see it, and then pooling for each candidate."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim, self.settings = settings.dim, settings
        if settings.self_attention:
            self.qkv, self.merge = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
            # At first f is the window's mean item, and so comparable with the other kinds' and the candidate.
            for layer in self.qkv, self.merge:
                nn.init.eye_(layer.weight[-dim:])
                nn.init.zeros_(layer.bias)
        # The weights of the user, the candidate, o, and candidate * o. The bias keeps the ReLU open at first.
        self.pool = nn.Parameter(torch.cat([torch.zeros(3, dim), torch.ones(1, dim)]))
        self.bias = nn.Parameter(torch.ones(()))

    def forward(self, catalogue: Tensor, windows: "Windows", user: Tensor, item: Tensor) -> Tensor:
        (query, bias), o = self.scoring(user, item), self.attend(catalogue, windows)
        return ops.dot_pool(query, bias, o, windows.readers, windows.offsets, max_len=self.settings.max_len)

    def attend(self, catalogue: Tensor, windows: "Windows") -> Tensor:
        """o: [total, dim], window after window."""
        x, s = catalogue.index_select(0, windows.items), self.settings
        packing = windows.starts, windows.offsets, windows.total
        if not s.self_attention:
            return unfold(x, *packing)
        qkv = ops.linear(x, self.qkv.weight, self.qkv.bias).unflatten(1, (3, s.heads, -1))
        mixed = window_attention(qkv, *packing, s.max_len)
        return ops.linear(mixed.flatten(1), self.merge.weight, self.merge.bias)

    def scoring(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """[user, item, o, item * o] W as query . o + bias, so that nothing is made for each pair."""
        if self.settings.pooling == "mean":
            return torch.zeros_like(item), item.new_zeros(len(item))
        of_user, of_item, of_o, of_product = self.pool
        query = of_o + item * of_product if self.settings.pooling == "product" else of_o.expand_as(item)
        return query, user @ of_user + item @ of_item + self.bias


class Memory(nn.Module):
    """Four banks that all users share, and their controllers."""

    banks: Tensor
    centre: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim, width, hidden = settings.dim, settings.slot_width, settings.controller
        self.register_buffer("banks", torch.randn(len(KINDS), settings.slots, width).tanh())
        self.register_buffer("centre", torch.zeros(len(KINDS), 1, hidden))
        self.standardise = settings.standardise
        self.hidden, self.read_key = Linears(2 * dim, hidden), Linears(hidden, width)
        self.write_heads = Linears(hidden, 3 * width)
        self.log_strength = nn.Parameter(torch.full((len(KINDS), 1), math.log(STRENGTH)))
        self.narrow, self.anchor = Linears(width, dim), Linears(width, dim) if settings.triplet else None

    def control(self, f: Tensor, user: Tensor) -> Tensor:
        """Small embeddings under a bias give every user the same keys, and then the slots grow alike.

        Standardising undoes that. Its gradient would let the embeddings learn by heart, so it is cut.
        """
        x = torch.cat([f, user.expand_as(f)], -1)
        if not self.standardise:
            return self.hidden(x).relu_()
        return self.hidden(F.layer_norm(x.detach(), x.shape[-1:])).relu_() - self.centre

    def address(self, f: Tensor, user: Tensor) -> Tensor:
        """The read's weights, which the fused op keeps to itself: [4, examples, slots]."""
        key, slots = (F.normalize(x, dim=-1) for x in (self.read_key(self.control(f, user)), self.banks))
        return (key @ slots.mT * self.log_strength.exp()[:, None]).softmax(-1)

    def read(self, f: Tensor, user: Tensor) -> Tensor:
        key = self.read_key(self.control(f, user))
        return self.narrow(ops.memory_read(self.banks, key, self.log_strength.exp()))

    def update(self, f: Tensor, user: Tensor) -> tuple[Tensor, Tensor | None]:
        """What is read before the write, and the triplets' anchor after it: the write heads learn by that."""
        state, strength = self.control(f, user), self.log_strength.exp()
        key, (write_key, erase, add) = self.read_key(state), self.write_heads(state).chunk(3, -1)
        read, banks = ops.memory_update(
            self.banks.clone(), key, write_key, erase.sigmoid(), add.tanh(), strength
        )
        average = team.current().mean  # over the whole batch, of which this may be a piece
        banks = average(banks)
        if self.training:
            self.banks.copy_(banks.detach())
            if self.standardise:  # a running mean
                self.centre += 0.2 * average(state.detach().mean(1, keepdim=True))
        return self.narrow(read), self.anchor(ops.memory_read(banks, key, strength)) if self.anchor else None


class Linears(nn.Module):
    """A linear layer for each kind: [4, rows, ins] -> [4, rows, outs]."""

    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(KINDS), ins, outs).uniform_(-(ins**-0.5), ins**-0.5))
        self.bias = nn.Parameter(torch.zeros(len(KINDS), 1, outs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def _sums(table: Tensor, codes: Tensor, offsets: Tensor) -> Tensor:
    """Each row's vectors added, over the root of their number."""
    lengths = offsets.diff()
    rows = torch.repeat_interleave(lengths, output_size=len(codes))
    sums = table.new_zeros(len(lengths), table.shape[1]).index_add(0, rows, table.index_select(0, codes))
    return sums * lengths.clamp(min=1).to(table.dtype).rsqrt()[:, None]
