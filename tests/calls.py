"""Seeded random calls of what fastrec replaces. The tests compare their results, and bench/ their times."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import fastrec


@dataclass
class Case:
    name: str
    ours: Callable
    theirs: Callable
    call: Callable  # call(ours or theirs) -> a list of tensors
    inputs: list
    dropout: float

    def run(self, function, grad):
        """The results, and with `grad` the gradients of the first."""
        with torch.set_grad_enabled(grad):
            outs = self.call(function)
        if not grad:
            return outs
        leaves = [*self.inputs, *(function.parameters() if isinstance(function, nn.Module) else ())]
        return [*outs, *torch.autograd.grad(outs[0], leaves, outs[0].detach())]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def sizes(rng, budget, widths):
    """(batch, heads, queries, keys, width of a head), at most `budget` multiply-adds."""
    lengths = [1, 2, 5, 9, 20, 50, 100, 200, 512, 1100]
    while True:
        batch, heads = rng.choice([1, 1, 2, 3, 8, 32, 128]), rng.choice([1, 2, 4, 8])
        queries, width = rng.choice(lengths), rng.choice(widths)
        keys = rng.choice([queries, queries, rng.choice(lengths)])
        if batch * heads * width * max(queries, keys) * (max(queries, keys) + 2 * heads * width) <= budget:
            return batch, heads, queries, keys, width


def padding(rng, batch, keys):
    """True at the tokens. Every sequence has one."""
    keep = torch.arange(keys) < torch.randint(1, keys + 1, (batch, 1))
    return keep.flip(1) if rng.random() < 0.5 else keep


def sdpa(rng, budget, p):
    batch, heads, queries, keys, width = shape = sizes(rng, budget, [4, 16, 25, 32, 64, 64, 128, 256])
    groups, dtype = rng.choice([heads, heads, heads, 1]), rng.choice([torch.float32] * 7 + [torch.bfloat16])
    inputs = [
        leaf(batch, h, n, width, dtype=dtype) for h, n in [(heads, queries), (groups, keys), (groups, keys)]
    ]
    kind = rng.choice(["none", "causal", "padding", "random", "bias", "learned bias"])
    options = {"dropout_p": p, "is_causal": kind == "causal", "enable_gqa": groups != heads}
    if kind == "padding":
        options["attn_mask"] = padding(rng, batch, keys)[:, None, None]
    elif kind == "random":
        options["attn_mask"] = torch.rand(queries, keys) < 0.7
    elif kind == "bias":
        options["attn_mask"] = torch.randn(batch, heads, queries, keys, dtype=dtype)
    elif kind == "learned bias":
        options["attn_mask"] = leaf(1, heads, queries, keys, dtype=dtype)
    if kind in ("none", "causal", "random") and groups == heads and rng.random() < 0.3:
        inputs, kind = [x.detach().flatten(0, 1).requires_grad_() for x in inputs], f"{kind}, no heads"
    return Case(
        f"sdpa {shape} groups={groups} {dtype} mask={kind} p={p}",
        fastrec.ops.scaled_dot_product_attention,
        F.scaled_dot_product_attention,
        lambda function: [function(*inputs, **options)],
        [*inputs, options["attn_mask"]] if kind == "learned bias" else inputs,
        p,
    )


def layer_masks(rng, batch, heads, queries, keys):
    """-> their kind, attn_mask, key_padding_mask and is_causal. No query is left without a key."""
    kind = rng.choice(["none", "causal", "hint", "padding", "both", "each head"])
    mask = torch.ones(queries, keys, dtype=torch.bool).triu(1) if kind in ("causal", "hint", "both") else None
    hidden = ~padding(rng, batch, keys) if kind in ("padding", "both") else None
    if kind == "each head":
        mask = torch.rand(batch * heads, queries, keys) < 0.3
        mask[..., 0] = False
    if kind == "both":
        hidden[:, 0] = False
    if floats := rng.random() < 0.5:
        mask, hidden = (
            x if x is None else torch.zeros(x.shape).masked_fill(x, -torch.inf) for x in (mask, hidden)
        )
    return f"{'float' if floats else 'bool'} {kind}", mask, hidden, kind == "hint"


def layer_case(name, layer, call, inputs, p):
    for parameter in layer.parameters():  # biases start at 0 and gains at 1, which would hide mistakes
        parameter.data += torch.randn_like(parameter) * 0.02
    return Case(name, fastrec.accelerate(copy.deepcopy(layer.train(p > 0))), layer, call, inputs, p)


def attention(rng, budget, p):
    batch, heads, queries, keys, width = shape = sizes(rng, budget, [4, 16, 25, 32, 64, 128])
    dim, first = heads * width, rng.random() < 0.6
    shared = rng.choice(["qkv", "qkv", "kv", "none", "kdim"] if queries == keys else ["kv", "none", "kdim"])
    dims = {"kdim": dim + 3, "vdim": 7} if shared == "kdim" else {}
    options = {"bias": rng.random() < 0.8, "batch_first": first, "add_zero_attn": rng.random() < 0.05, **dims}
    layer = nn.MultiheadAttention(dim, heads, p, **options)
    extents = [(queries, dim), (keys, layer.kdim), (keys, layer.vdim)][: {"qkv": 1, "kv": 2}.get(shared, 3)]
    inputs = [leaf(batch, n, d) if first else leaf(n, batch, d) for n, d in extents]
    kind, mask, hidden, hint = layer_masks(rng, batch, heads, queries, keys)
    weights, average = rng.random() < 0.3, rng.random() < 0.5
    arguments = *(inputs + inputs[-1:] * 2)[:3], hidden, weights, mask, average, hint
    name = f"MultiheadAttention {shape} shared={shared} {options} mask={kind} weights={weights} p={p}"
    return layer_case(name, layer, lambda f: list(f(*arguments))[: 1 + weights], inputs, p)


def encoder(rng, budget, p):
    batch, heads, length, _, width = sizes(rng, budget // 4, [4, 16, 25, 32, 64])
    dim = heads * width
    options = {name: rng.random() < 0.7 for name in ("batch_first", "norm_first", "bias")}
    options |= {"activation": rng.choice(["relu", "gelu"]), "dim_feedforward": dim * rng.choice([1, 4])}
    x = leaf(batch, length, dim) if options["batch_first"] else leaf(length, batch, dim)
    kind, *masks = layer_masks(rng, batch, heads, length, length)
    name = f"TransformerEncoderLayer {batch, heads, length, width} {options} mask={kind} p={p}"
    layer = nn.TransformerEncoderLayer(dim, heads, dropout=p, **options)
    return layer_case(name, layer, lambda f: [f(x, *masks)], [x], p)


def dropout(rng, budget, p):
    batch, _, length, _, width = sizes(rng, budget, [1, 4, 50, 64, 256])
    x, turned = leaf(batch, length, width), rng.random() < 0.3
    name = f"Dropout {batch, length, width} transposed={turned} p={p}"
    return layer_case(name, nn.Dropout(p), lambda f: [f(x.mT if turned else x)], [x], p)


KINDS = {make.__name__: make for make in (sdpa, attention, encoder, dropout)}


def case(kind, seed, budget, dropouts=(0.0,)):
    rng = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    return KINDS[kind](rng, budget, rng.choice(dropouts))
