"""The layers, against torch's own or the same steps in plain PyTorch, on shared weights."""

import copy
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastrec.nn
from fastrec.bench import memory, rowwise
from fastrec.bench.attention import Lengths, causal_flops, offsets_of, padded_rivals
from fastrec.bench.problem import Draw, Problem

Mask = Literal["none", "causal", "padded"]  # the last is causal too, with skewed lengths padded on the left


def _drop_in(draw: Draw, stock: nn.Module, call: Any, shape: tuple[int, ...], mask: Mask) -> Problem:
    """call(layer, x, attention mask, padding mask, whether that is only causal) runs either layer."""
    batch, length, heads, width = shape
    draw.fits(batch, heads, length, length)
    weights, places = list(draw.layer(stock).parameters()), torch.arange(length, device=draw.device)
    ours = fastrec.nn.accelerate(copy.deepcopy(stock, {id(weight): weight for weight in weights}))
    future, hidden = None if mask == "none" else places > places[:, None], None
    if mask == "padded":  # the first key stays, or torch's rows of padding would be NaN
        hidden = (places > 0) & (places < length - offsets_of(draw, batch, length, "skewed").diff()[:, None])
    layers = sum(isinstance(part, nn.MultiheadAttention) for part in stock.modules())
    scores = layers * length * heads * width * (2 if mask == "none" else 1)
    flops = 2 * batch * length * (sum(w.numel() for w in weights if w.ndim == 2) + scores)
    rivals = {"eager": lambda x: call(stock, x, future, hidden, mask == "causal")}
    inputs = [draw(batch, length, heads * width)]
    return Problem(lambda x: call(ours, x, future, hidden, mask == "causal"), rivals, inputs, flops, weights)


def multihead_attention(
    draw: Draw,
    batch: int,
    length: int,
    heads: int,
    width: int,
    *,
    mask: Mask = "causal",
    dropout: float = 0.0,
) -> Problem:
    def call(layer: nn.Module, x: Tensor, future: Tensor, hidden: Tensor, causal: bool) -> Tensor:
        return layer(x, x, x, hidden, False, future, is_causal=causal)[0]

    draw.fits(3, heads * width, heads * width)
    stock = nn.MultiheadAttention(heads * width, heads, dropout, batch_first=True)
    return _drop_in(draw, stock, call, (batch, length, heads, width), mask)


def encoder(
    draw: Draw, batch: int, length: int, heads: int, width: int,
    *, mask: Mask = "causal", norm_first: bool = False, gelu: bool = False, dropout: float = 0.0,
) -> Problem:  # fmt: skip
    """Two layers, four times as wide inside."""
    dim, activation = heads * width, "gelu" if gelu else "relu"
    draw.fits(4, dim, max(dim, batch * length))
    layer = nn.TransformerEncoderLayer(dim, heads, 4 * dim, dropout, activation, 1e-5, True, norm_first)
    stock = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return _drop_in(draw, stock, nn.Module.__call__, (batch, length, heads, width), mask)


def packed_block(
    draw: Draw, sequences: int, length: int, heads: int, width: int,
    *, lengths: Lengths = "full", wide: bool = False, dropout: float = 0.0,
) -> Problem:  # fmt: skip
    def plain(x: Tensor) -> Tensor:
        q, k, v = block.qkv(block.attention_norm(x)).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + F.dropout(block.merge(mixed.transpose(1, 2).flatten(2)), dropout)
        hidden = F.dropout(block.hidden(block.network_norm(x)).relu(), dropout)
        return x + F.dropout(block.output(hidden), dropout)

    dim, offsets = heads * width, offsets_of(draw, sequences, length, lengths)
    draw.fits(sequences, length, max(heads * length, 4 * dim))
    draw.fits(4, dim, dim)
    block = draw.layer(fastrec.nn.PackedBlock(dim, heads, dropout, expansion=4 if wide else 1))
    x, weights = draw(int(offsets[-1]), dim), list(block.parameters())
    flops = causal_flops(offsets, dim) + 2 * len(x) * sum(w.numel() for w in weights if w.ndim == 2)
    return Problem(lambda x: block(x, offsets, length), padded_rivals(plain, offsets), [x], flops, weights)


def memory_layer(draw: Draw, rows: int, dim: int, slots: int, width: int) -> Problem:
    def plain(x: Tensor) -> memory.Pair:
        (key, erase, add), strength = layer.writer(x).chunk(3, -1), layer.log_strength.exp()
        return memory.shared_update(
            layer.initial, layer.read_key(x), key, erase.sigmoid(), add.tanh(), strength
        )

    draw.fits(max(rows, width), max(slots, 3 * dim))
    layer, flops = draw.layer(fastrec.nn.Memory(dim, slots, width)), 2 * rows * width * (4 * dim + 5 * slots)
    return Problem(layer, {"eager": plain}, [draw(rows, dim)], flops, list(layer.parameters()))


def dropout_layer(draw: Draw, rows: int, width: int, *, dropout: float = 0.2) -> Problem:
    problem = rowwise.dropout(draw, rows, width, dropout=dropout)
    return replace(problem, ours=fastrec.nn.Dropout(dropout), rivals={"eager": nn.Dropout(dropout)})


def softmax_layer(draw: Draw, rows: int, width: int) -> Problem:
    return replace(memory.masked_softmax(draw, rows, width), ours=fastrec.nn.MaskedSoftmax())


def projection_layer(draw: Draw, rows: int, width: int) -> Problem:
    return replace(memory.orthogonal_project(draw, rows, width), ours=fastrec.nn.OrthogonalProjection())


def pack(draw: Draw, sequences: int, length: int, width: int) -> Problem:
    def plain(x: Tensor) -> Tensor:
        F.pad(lengths.cumsum(0), (1, 0))  # the offsets, which `pack` also makes
        return x[torch.arange(length, device=x.device) < lengths[:, None]]

    lengths, inputs = offsets_of(draw, sequences, length, "skewed").diff(), [draw(sequences, length, width)]
    return Problem(lambda x: fastrec.nn.pack(x, lengths)[0], {"eager": plain}, inputs, graph=False)


def unpack(draw: Draw, sequences: int, length: int, width: int) -> Problem:
    def plain(x: Tensor) -> Tensor:
        real = torch.arange(length, device=x.device) < offsets.diff()[:, None]
        return x.new_zeros(sequences, length, width).index_put_((real,), x)

    draw.fits(sequences, length, width)
    offsets = offsets_of(draw, sequences, length, "skewed")
    inputs = [draw(int(offsets[-1]), width)]
    return Problem(lambda x: fastrec.nn.unpack(x, offsets, length), {"eager": plain}, inputs, graph=False)
