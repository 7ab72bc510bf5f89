"""SASRec as a competent user writes it in plain PyTorch: SDPA, fused Adam, and batches made by tensor ops.

Windows are padded on the right, so that attention needs only `is_causal`, its fastest form. Negatives are
uniform and never checked against the history, which is less work than fastrec does.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.peers import user_batches
from fastrec import Log
from fastrec.settings import Settings


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, p: float) -> None:
        super().__init__()
        self.heads, self.p = heads, p
        self.norm, self.qkv, self.merge = nn.LayerNorm(dim), nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.network = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, dim),
            nn.ReLU(),
            nn.Dropout(p),
            nn.Linear(dim, dim),
            nn.Dropout(p),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p * self.training, is_causal=True)
        x = x + F.dropout(self.merge(mixed.transpose(1, 2).flatten(2)), self.p, self.training)
        return x + self.network(x)


class PlainSASRec(nn.Module):
    def __init__(self, num_items: int, s: Settings) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(num_items, s.dim), nn.Embedding(s.max_len, s.dim)
        blocks = (Block(s.dim, s.heads, s.dropout) for _ in range(s.blocks))
        self.body = nn.Sequential(nn.Dropout(s.dropout), *blocks, nn.LayerNorm(s.dim))
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.xavier_normal_(weight)

    def states(self, vectors: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """vectors: [users, length, dim]; lengths: [users]. -> the states, and which of them are real."""
        ages = lengths[:, None] - 1 - torch.arange(vectors.shape[1], device=lengths.device)
        return self.body(vectors * vectors.shape[2] ** 0.5 + self.places(ages.clamp(min=0))), ages >= 0

    def forward(self, windows: Tensor, negatives: Tensor | None, lengths: Tensor) -> Tensor:
        """windows: [users, length + 1]; negatives: [users, length], or None for the softmax loss."""
        if negatives is None:
            states, real = self.states(self.items(windows[:, :-1]), lengths)
            return F.cross_entropy(states[real] @ self.items.weight.T, windows[:, 1:][real])
        vectors = self.items(torch.cat([windows, negatives], 1))  # one lookup, so one dense gradient
        own, wrong = vectors.split([windows.shape[1], negatives.shape[1]], 1)
        states, real = self.states(own[:, :-1], lengths)
        losses = F.softplus(-(states * own[:, 1:]).sum(2)) + F.softplus((states * wrong).sum(2))
        return (losses * real).sum() / lengths.sum()

    @torch.no_grad()
    def top(self, windows: Tensor, lengths: Tensor, seen: tuple[Tensor, Tensor] | None = None) -> Tensor:
        states, _ = self.states(self.items(windows), lengths)
        scores = states[torch.arange(len(states)), lengths - 1] @ self.items.weight.T
        if seen is not None:
            scores[seen] = -torch.inf
        return scores.topk(10).indices


def last_windows(log: Log, length: int) -> tuple[Tensor, Tensor]:
    """[users, length], padded on the right, and the real lengths."""
    values, offsets = log.events
    sizes = offsets.diff().clamp(max=length)
    return values[((offsets[1:] - sizes)[:, None] + torch.arange(length)).clamp(max=len(values) - 1)], sizes


def trainer(
    log: Log,
    s: Settings,
    by_length: bool,
    compiled: bool,
    device: str = "cpu",
    make: Callable[[int, Settings], nn.Module] = PlainSASRec,
) -> Callable[..., float]:
    """A function that trains for one epoch on all events, or for so many steps, and returns the mean loss."""
    windows, sizes = last_windows(log, s.max_len + 1)
    windows, lengths = windows[sizes > 1].to(device), sizes[sizes > 1] - 1
    model = make(log.num_items, s).to(device)
    optimizer = torch.optim.Adam(model.parameters(), s.lr, betas=(0.9, 0.98), fused=True)
    forward = torch.compile(model, dynamic=True if by_length else None) if compiled else model

    def epoch(steps: int | None = None) -> float:
        losses = []
        for users in user_batches(lengths, s.batch_size, by_length, steps):
            length = int(lengths[users].max()) if by_length else s.max_len
            negatives = (
                torch.randint(log.num_items, (len(users), length), device=device) if s.loss == "bce" else None
            )
            optimizer.zero_grad()
            loss = forward(windows[users, : length + 1].contiguous(), negatives, lengths[users].to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return epoch
