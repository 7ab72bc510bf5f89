"""Attention within each sequence of a packed or a padded batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import random
from fastrec.ops.dispatch import MAX_TRITON_WIDTH, Launch, define_operator, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import (
    apply,
    as_offsets,
    autocast,
    check_floats,
    check_offsets,
    check_shape,
    distinct,
    empty,
    first_order,
    rows,
)

_OPTIONS = (
    "Tensor? q_offsets, Tensor? k_offsets, SymInt max_len, bool causal, float decay, float scale,"
    " Tensor? seed, float p"
)


@define_operator(f"attention_forward(Tensor[] inputs, {_OPTIONS}) -> (Tensor, Tensor)", triton="attention")
def _forward(launch: Launch, inputs: list[Tensor], *options: Any) -> tuple[Tensor, Tensor]:
    """inputs: [qkv] or [q, k, v]. Returns the output and the log-sum-exp [heads, tokens]."""
    q, k, v = _split(inputs)
    *lead, heads, _ = q.shape
    out, lse = empty(q), q.new_empty(heads, math.prod(lead), dtype=torch.float32)
    if lse.is_cpu and options[0] is not None:  # The CPU kernel skips the rows past the last offset.
        lse.zero_()
    launch((q, k, v, *options), out, lse)
    return out, lse


@define_operator(
    f"attention_backward(Tensor dout, Tensor[] inputs, Tensor out, Tensor lse, {_OPTIONS}) -> Tensor[]",
    triton="attention",
)
def _backward(launch: Launch, dout: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    grads = list(map(empty, inputs))
    launch((dout, *_split(inputs), *rest), *_split(grads))
    return grads


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    *,
    causal: bool = True,
    dropout_p: float = 0.0,
    scale: float | None = None,
    max_len: int | None = None,
    key_offsets: Tensor | None = None,
    decay: float = 0.0,
) -> Tensor:
    """dropout(softmax(scale q k^T)) v for each sequence and head, in the shape of `q`.

    q, k, v: [tokens, heads, width], or [sequences, length, heads, width] with `offsets=None`.
    offsets: [sequences + 1]. Rows past offsets[-1] get zero output and gradient.
    causal: a query sees the keys up to its own place. The last query stands at the last key.
    scale: 1 / sqrt(width) by default.
    max_len: the longest sequence, if known. It only shapes the GPU's grid, and never changes the result.
    key_offsets: the offsets of `k` and `v`, where they differ from those of `q`.
    decay: for causal attention. The scores of head h fall by decay 2^(-8 (h + 1/2) / heads) for each step
        into the past, as with ALiBi (Press et al., 2022).
    """
    return _attend((q, k, v), offsets, key_offsets, causal, decay, dropout_p, scale, max_len)


def self_attention(
    qkv: Tensor,
    offsets: Tensor | None,
    *,
    causal: bool = True,
    dropout_p: float = 0.0,
    scale: float | None = None,
    max_len: int | None = None,
    decay: float = 0.0,
) -> Tensor:
    """`attention` on qkv [..., 3, heads, width], as one projection makes it, with one gradient."""
    if qkv.ndim < 3 or qkv.shape[-3] != 3:
        raise ValueError(f"qkv must have shape [..., 3, heads, width], got {list(qkv.shape)}")
    return _attend((qkv,), offsets, None, causal, decay, dropout_p, scale, max_len)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    decay: float,
    scale: float,
    seed: Tensor | None,
    p: float,
) -> Tensor:
    shape, heads = q.shape, torch.arange(q.shape[-2], device=q.device)
    if q_offsets is None or k_offsets is None:
        tokens = torch.arange(shape[0] * shape[1], device=q.device).view(shape[:2])
        probs = weights(q, k, q.shape[1], k.shape[1], causal, decay, scale)
    else:
        (q, tokens, queries), (k, _, keys), (v, _, _) = (
            _pad(q, q_offsets),
            _pad(k, k_offsets),
            _pad(v, k_offsets),
        )
        probs = weights(q, k, queries, keys, causal, decay, scale)
    probs = random.drop(probs, seed, p, rows=tokens[:, None] * shape[-2] + heads[:, None])
    out = (probs @ v.transpose(1, 2)).transpose(1, 2)
    if q_offsets is None:
        return out.contiguous()
    return out.new_zeros(shape[0] + 1, *shape[1:]).index_put((tokens,), out)[:-1]


def weights(
    q: Tensor, k: Tensor, queries: Tensor | int, keys: Tensor | int, causal: bool, decay: float, scale: float
) -> Tensor:
    """[sequences, heads, queries, keys] of a padded batch, whose real lengths are `queries` and `keys`."""
    i, j, head = (torch.arange(count, device=q.device) for count in (q.shape[1], k.shape[1], q.shape[2]))
    back = i[:, None] + keys - queries - j
    visible = back >= 0 if causal else j < keys
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale
    if decay:
        slopes = decay * 2 ** (-8 * (head.to(torch.promote_types(q.dtype, torch.float32)) + 0.5) / q.shape[2])
        scores = scores - (slopes[:, None, None] * back).to(scores.dtype)
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible


def _pad(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """-> x [sequences, length, heads, width], its token numbers, and lengths [sequences, 1, 1, 1]."""
    tokens = offsets[:-1, None] + torch.arange(check_offsets(offsets, len(x))[1], device=x.device)
    tokens = tokens.where(tokens < offsets[1:, None], len(x))  # padding reads an added row of zeros
    return F.pad(x, (0, 0, 0, 0, 0, 1))[tokens], tokens, offsets.diff()[:, None, None, None]


def _split(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs[0].unbind(-3) if len(inputs) == 1 else inputs


def _attend(
    inputs: tuple[Tensor, ...],
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    decay: float,
    p: float,
    scale: float | None,
    max_len: int | None,
) -> Tensor:
    if torch._C._is_any_autocast_enabled():
        inputs = tuple(autocast(x) for x in inputs)
    q = inputs[0]
    shape: Sequence[int]
    k_shape: Sequence[int]
    if len(inputs) == 1:  # the parts' shape is known without making them
        check_floats(qkv=q)
        *lead, _, heads, width = q.shape
        shape = k_shape = (*lead, heads, width)
    else:
        check_floats(q=q, k=inputs[1], v=inputs[2])
        shape, k_shape = q.shape, inputs[1].shape
    if len(shape) != len(k_shape) or len(shape) != (4 if q_offsets is None else 3) or 0 in shape[-2:]:
        raise ValueError(
            "q and k must have shape [tokens, heads, width], or without offsets [sequences, length, heads,"
            f" width], got {list(shape)} and {list(k_shape)}"
        )
    if q_offsets is None:
        if k_offsets is not None:
            raise ValueError("key_offsets needs offsets")
        expected = (shape[0], k_shape[1], *shape[2:])
    else:
        expected = shape if k_offsets is None else (k_shape[0], *shape[1:])
        q_offsets = as_offsets("offsets", q_offsets, q)
        if k_offsets is None:
            k_offsets = q_offsets
        else:
            k_offsets = as_offsets("key_offsets", k_offsets, q)
            check_shape("key_offsets", k_offsets, *q_offsets.shape)
    if len(inputs) > 1:
        check_shape("k", inputs[1], *expected)
        check_shape("v", inputs[2], *expected)

    if scale is None:
        scale = shape[-1] ** -0.5
    elif isinstance(scale, Tensor):
        raise ValueError("scale must be a number; to learn one, multiply q by it")
    if decay and not (causal and decay > 0):
        raise ValueError(f"decay needs causal attention, and must not be negative; got {decay}")
    seed = random.draw_seed(p, q)
    if route(q, triton=shape[-1] <= MAX_TRITON_WIDTH) == "reference" or not is_verified(
        "attention", *inputs,
        head_dim=shape[-1], packed=q_offsets is not None, causal=causal, decay=decay > 0, dropout=p > 0,
    ):  # fmt: skip
        q, k, v = _split(inputs)
        return reference(q, k, v, q_offsets, k_offsets, causal, decay, scale, seed, p)
    options = max_len or 0, causal, float(decay), scale
    return apply(_Attention, (q_offsets, k_offsets, options, seed, p), *distinct(*map(rows, inputs)))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        q_offsets, k_offsets, ctx.options, seed, ctx.p = rest
        out, lse = _forward(list(inputs), q_offsets, k_offsets, *ctx.options, seed, ctx.p)
        ctx.save_for_backward(q_offsets, k_offsets, seed, out, lse, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("attention")
        q_offsets, k_offsets, seed, out, lse, *inputs = ctx.saved_tensors
        return None, *_backward(rows(dout), inputs, out, lse, q_offsets, k_offsets, *ctx.options, seed, ctx.p)
