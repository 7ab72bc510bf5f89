"""The ops that work row by row: small fusions, the loss and the top-k."""

import importlib.util
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import ops
from fastrec.bench.problem import Draw, Problem


def dropout(draw: Draw, rows: int, width: int, *, dropout: float = 0.2) -> Problem:
    return Problem(
        partial(ops.dropout, p=dropout), {"eager": partial(F.dropout, p=dropout)}, [draw(rows, width)]
    )


def layer_norm(draw: Draw, rows: int, width: int) -> Problem:
    def plain(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, (width,), gain, shift)

    return Problem(ops.layer_norm, {"eager": plain}, [draw(rows, width), draw(width), draw(width)])


def linear(
    draw: Draw, rows: int, ins: int, outs: int,
    *, norm: bool = False, relu: bool = False, residual: bool = False, dropout: float = 0.0,
) -> Problem:  # fmt: skip
    def ours(x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        before, added = (rest[0], rest[1], 1e-5) if norm else None, rest[-1] if residual else None
        return ops.linear(x, weight, bias, norm=before, relu=relu, dropout_p=dropout, residual=added)

    def plain(x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        y = F.linear(F.layer_norm(x, (ins,), rest[0], rest[1]) if norm else x, weight, bias)
        y = y.relu_() if relu else y
        y = F.dropout(y, dropout) if dropout else y
        return y + rest[-1] if residual else y

    draw.fits(rows, outs)
    inputs = [draw(rows, ins), draw(outs, ins, scale=ins**-0.5), draw(outs)]
    inputs += [draw(*shape) for shape in [(ins,)] * 2 * norm + [(rows, outs)] * residual]
    return Problem(ours, {"eager": plain}, inputs, 2 * rows * ins * outs)


def embed(draw: Draw, tokens: int, items: int, places: int, width: int, *, dropout: float = 0.0) -> Problem:
    def plain(table: Tensor, ids: Tensor, spots: Tensor, positions: Tensor) -> Tensor:
        x = F.embedding(positions, spots).add_(F.embedding(ids, table), alpha=8.0)
        return F.dropout(x, dropout) if dropout else x

    draw.fits(tokens, width)
    inputs = [draw(items, width), draw.ids(items, tokens), draw(places, width), draw.ids(places, tokens)]
    ours = partial(ops.embed, scale=8.0, dropout_p=dropout)
    return Problem(ours, {"eager": plain}, inputs, unread=_unread(*inputs[:2]) + _unread(*inputs[2:]))


def gather_dot(draw: Draw, rows: int, items: int, picks: int, width: int) -> Problem:
    def by_sums(x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return (F.embedding(ids, table) * x[:, None]).sum(2)

    def by_products(x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return (x[:, None] @ F.embedding(ids, table).mT)[:, 0]

    draw.fits(rows, picks, width)
    inputs = [draw(rows, width), draw(items, width), draw.ids(items, rows, picks)]
    rivals = {"eager": by_sums, "eager, by products": by_products}
    return Problem(ops.gather_dot, rivals, inputs, 2 * rows * picks * width, unread=_unread(*inputs[1:]))


def _unread(table: Tensor, ids: Tensor) -> int:
    return (len(table) - len(ids.unique())) * table[0].nbytes


class _Chunked(torch.autograd.Function):
    """Three products, as in the kernel: each chunk's gradients are made while its logits exist."""

    @staticmethod
    def forward(ctx: Any, rows: int, wanted: bool, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        if not wanted:
            parts = zip(hidden.split(rows), target.split(rows), strict=True)
            losses = [F.cross_entropy(x @ weight.T, labels, reduction="none") for x, labels in parts]
            return torch.cat(losses).float().mean()
        loss, dhidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        dweight = torch.zeros_like(weight)
        for x, labels, dx in zip(hidden.split(rows), target.split(rows), dhidden.split(rows), strict=True):
            probs = (x @ weight.T).softmax(1)
            at = torch.arange(len(x), device=x.device), labels
            loss -= probs[at].float().log().sum()
            probs[at] -= 1
            torch.mm(probs, weight, out=dx)
            dweight.addmm_(probs.T, x)
        ctx.save_for_backward(dhidden, dweight)
        return loss / len(hidden)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight = ctx.saved_tensors
        return None, None, dhidden * (scale := dout / len(dhidden)), dweight * scale, None


def chunked_loss(rows: int, *inputs: Tensor) -> Tensor:
    return _Chunked.apply(rows, torch.is_grad_enabled(), *inputs)


def liger_loss(rows: int, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Liger's fused loss in chunks of about `rows`. Its own choice is a few rows at a recommender's width."""
    fused = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return fused(hidden, weight, target, chunk_mem_const=math.ceil(rows * len(weight) / hidden.numel()))


def linear_cross_entropy(draw: Draw, rows: int, items: int, width: int) -> Problem:
    def plain(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(hidden @ weight.T, target)

    gpu = draw.device.type == "cuda"
    rivals: dict[str, Any] = {"eager": plain} if draw.room(rows, items) else {}
    sizes = [n for n in ((256, 2048) if gpu else (64, 256, 1024)) if n < rows]
    draw.fits(min([*sizes, rows]), items)
    rivals |= {f"eager, chunks of {n}": partial(chunked_loss, n) for n in sizes}
    if gpu and importlib.util.find_spec("liger_kernel"):
        rivals |= {f"Liger, chunks of {n}": partial(liger_loss, n) for n in sizes or [rows]}
    inputs = [draw(rows, width), draw(items, width, scale=width**-0.5), draw.ids(items, rows)]
    return Problem(ops.linear_cross_entropy, rivals, inputs, 2 * rows * items * width, graph=False)


def topk(draw: Draw, queries: int, items: int, width: int, k: int) -> Problem:
    """The scores are compared. The indices of near ties may differ."""

    def plain(query: Tensor, table: Tensor) -> Tensor:
        return (query @ table.T).topk(k).values

    def chunked(rows: int, query: Tensor, table: Tensor) -> Tensor:
        return torch.cat([plain(part, table) for part in query.split(rows)])

    k, sizes = min(k, items), [n for n in (64, 512) if n < queries]
    draw.fits(min([*sizes, queries]), items)
    rivals: dict[str, Any] = {"eager": plain} if draw.room(queries, items) else {}
    rivals |= {f"eager, chunks of {n}": partial(chunked, n) for n in sizes}
    inputs, flops = [draw(queries, width), draw(items, width)], 2 * queries * items * width
    return Problem(lambda query, table: ops.topk(query, table, k)[0], rivals, inputs, flops, graph=False)
