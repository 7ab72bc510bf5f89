"""torch's scaled_dot_product_attention, on the attention kernels.

A call that no kernel covers, or that torch runs faster, goes to torch. So does a wrong one, for its error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrec.ops import random
from fastrec.ops.dispatch import MAX_TRITON_WIDTH, Launch, define_operator, needs_torch, pinned, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, autocast, distinct, empty, first_order, rows

LEAST_SCORES = 1 << 14  # fewer do not pay for a call

# `layout` is a `Heads` as a list, for inputs that are a layer's projections. Otherwise they are [q, k, v].
_ARGUMENTS = (
    "Tensor[] inputs, SymInt[]? layout, Tensor? mask, bool causal, float scale, Tensor? seed, float p"
)


class Heads(NamedTuple):
    """The layout of a layer's projections: [batch, length, parts * number * width], or length first."""

    number: int
    width: int
    batch_first: bool

    def split(self, projections: Sequence[Tensor]) -> list[Tensor]:
        """Every part of each, as a view [batch, heads, length, width]."""
        number, width, batch_first = self
        parts: list[Tensor] = []
        for x in projections:
            outer, inner, size = x.shape
            if size == number * width:  # the gradient of unbind would be a copy
                x = x.view(outer, inner, number, width)
                parts.append(x.transpose(1, 2) if batch_first else x.permute(1, 2, 0, 3))
            else:
                x = x.view(outer, inner, -1, number, width)
                parts += (x.permute(2, 0, 3, 1, 4) if batch_first else x.permute(2, 1, 3, 0, 4)).unbind()
        return parts

    def merge(self, x: Tensor) -> Tensor:
        return (x.transpose(1, 2) if self.batch_first else x.permute(2, 0, 1, 3)).flatten(2)


@define_operator(f"sdpa_forward({_ARGUMENTS}) -> (Tensor, Tensor)", triton="attention")
def _forward(
    launch: Launch, inputs: list[Tensor], layout: Any, mask: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp."""
    if layout:
        heads = Heads(*layout)
        out = empty(inputs[0], *inputs[0].shape[:2], heads.number * heads.width)
        q, k, v, by_head = heads.split((*inputs, out))
    else:  # laid out as torch's would be, since callers take views of it
        (q, k, v), p = inputs, options[-1]
        out = by_head = empty(q) if p else rows(torch.empty_like(q))
    batch, count, queries, _ = q.shape
    lse = q.new_empty(count if mask is None else 2 * count, batch * queries, dtype=torch.float32)
    launch((q, k, v, *_masks(mask), *options), by_head, lse)
    return out, lse


@define_operator(
    f"sdpa_backward(Tensor dout, Tensor out, Tensor lse, bool mask_grad, {_ARGUMENTS}) -> Tensor[]",
    triton="attention",
)
def _backward(
    launch: Launch, dout: Tensor, out: Tensor, lse: Tensor, mask_grad: bool,
    inputs: list[Tensor], layout: Any, mask: Tensor, *options: Any,
) -> list[Tensor]:  # fmt: skip
    """Returns the gradients of `inputs`, and with `mask_grad` then that of `mask`."""
    tensors, heads = [dout, *inputs, out], Heads(*layout) if layout else None
    dout, q, k, v, out = heads.split(tensors) if heads else tensors
    (batch, count, queries, width), (_, groups, keys, _) = q.shape, k.shape
    # What heads share gets a gradient from each, summed afterwards: no two threads add to one place.
    if groups == count:
        grads = [rows(torch.empty_like(x)) for x in inputs]
    else:
        grads = [empty(q), *(empty(lse, batch, count, keys, width) for _ in "kv")]
    dmask = empty(lse, batch, count, queries, keys) if mask_grad else None
    launch(
        (dout, q, k, v, out, lse, *_masks(mask), *options), *(heads.split(grads) if heads else grads), dmask
    )
    if groups != count:
        grads[1:] = [x.view(batch, groups, -1, keys, width).sum(2).to(q.dtype) for x in grads[1:]]
    return grads if dmask is None else [*grads, dmask.sum_to_size(mask.shape).to(mask.dtype)]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale query key^T + attn_mask)) value, with torch's arguments and meaning.

    query: [..., heads, queries, width]; key, value: [..., heads, keys, width].
    attn_mask: broadcasts to [..., heads, queries, keys]. True keeps a key; a float is added, and may learn.
    is_causal: query i sees the keys 0 to i.
    enable_gqa: `key` and `value` may have fewer heads, each shared by a group.
    A query that sees no key gets zeros.
    """
    out = _on_kernel(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if out is not None:
        return out
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _on_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, scale: Any, grouped: bool
) -> Tensor | None:
    """The result, or None if the call is torch's."""
    if needs_torch(q, k, v, mask) or not (2 <= q.ndim <= 4 and q.ndim == k.ndim):
        return None
    missing = (1,) * (4 - q.ndim)
    batch, heads, queries, width = (*missing, *q.shape)
    k_batch, groups, keys, k_width = (*missing, *k.shape)
    sizes = batch, heads, queries, keys
    # Outside its fused kernel's shapes, torch makes the whole matrix of scores.
    unfused = bool(missing) or k_batch != batch or (groups != heads and not grouped)
    if not (
        _wins(q, mask, sizes, width, p, causal, unfused)
        and (k_width == width and v.shape == k.shape and k_batch in (1, batch))
        and (groups in (1, heads) or (grouped and groups > 0 and heads % groups == 0))
        and (isinstance(causal, bool) and (scale is None or isinstance(scale, (int, float))))
        and (mask is None or mask.ndim <= q.ndim)
    ):
        return None
    q, k, v = autocast(q), autocast(k), autocast(v)
    mask = autocast(mask) if mask is not None and mask.is_floating_point() else mask
    if not _covered(q, k, v, mask, sizes, width, p, causal):
        return None
    if not _is_sdpa_verified([q, k, v], mask, width, heads // groups, p, causal):
        return None
    if causal and keys > queries:  # the kernels stand the last query at the last key
        k, v = k[..., :queries, :], v[..., :queries, :]
    if k_batch != batch:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    inputs = [x.view(*missing, *x.shape) for x in (q, k, v)] if missing else [q, k, v]
    out = attend(inputs, None, mask, p, causal, width**-0.5 if scale is None else scale)
    return out.view(q.shape) if missing else out


def attend_heads(
    projections: list[Tensor], heads: Heads, mask: Tensor | None, p: float, causal: bool
) -> Tensor:
    """For layers: attention on [qkv], [q, kv] or [q, k, v], with no copy to split or merge the heads."""
    first, last = projections[0], projections[-1]
    along = int(heads.batch_first)
    batch, queries, keys = first.shape[1 - along], first.shape[along], last.shape[along]
    sizes = batch, heads.number, queries, keys
    if mask is not None and mask.is_floating_point():
        mask = autocast(mask)
    if (
        _wins(first, mask, sizes, heads.width, p, causal, False)
        and _covered(first, last, last, mask, sizes, heads.width, p, causal)
        and not (causal and keys > queries)
        and _is_sdpa_verified(projections, mask, heads.width, 1, p, causal)
    ):
        return attend(projections, heads, mask, p, causal, heads.width**-0.5)
    q, k, v = heads.split(projections)
    return heads.merge(scaled_dot_product_attention(q, k, v, mask, p, causal))


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    seed: Tensor | None,
    p: float,
) -> Tensor:
    batch, heads, queries, _ = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    probs = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(v.dtype)
    numbers = torch.arange(batch * queries * heads, device=q.device).view(batch, queries, heads)
    return random.drop(probs, seed, p, rows=numbers.mT) @ v


def _wins(
    q: Tensor, mask: Tensor | None, sizes: tuple[int, ...], width: int, p: float, causal: bool, unfused: bool
) -> bool:
    """Whether a kernel runs this faster than torch. bench/test_ops.py holds it to that."""
    if pinned():
        return True
    if route(q, triton=width <= MAX_TRITON_WIDTH) == "reference":
        return False
    if not q.is_cpu:  # torch's kernels skip no tile of a mask
        return mask is not None or p > 0
    batch, heads, queries, keys = sizes
    tasks, compiling = batch * heads, is_dynamo_compiling()  # where a test of a size would cost a new graph
    if p:  # torch makes the whole matrix of scores, and its random numbers on one thread
        return width <= 128 or compiling or (width <= 256 and tasks >= 8 and queries >= 8)
    unfused |= mask is not None and (mask.ndim == 3 or (mask.requires_grad and torch.is_grad_enabled()))
    if not unfused and (q.dtype is not torch.float32 or torch.is_autocast_enabled("cpu")):
        return False
    if width > (256 if causal or unfused else 64 if mask is None else 128):
        return False
    if compiling:
        return True
    # A lane takes a query and a thread takes a head, so enough of both are needed.
    if queries < 8 or tasks * (queries * keys + 256) < LEAST_SCORES:
        return False
    threads = torch.get_num_threads()
    return tasks % threads == 0 or tasks >= 4 * threads or (unfused and width * threads <= 64 * tasks)


def _covered(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sizes: tuple[int, ...],
    width: int,
    p: float,
    causal: bool,
) -> bool:
    if 0 in sizes or width == 0 or not 0 <= p <= 1 or (causal and sizes[2] > sizes[3]):
        return False
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device and q.is_floating_point()):
        return False
    if mask is None:
        return True
    if causal or not 2 <= mask.ndim <= 4 or mask.device != q.device:
        return False
    fits = all(n == 1 or n == size for n, size in zip(mask.shape, sizes[4 - mask.ndim :], strict=True))
    return fits and mask.dtype in (torch.bool, torch.float32, q.dtype)


def _is_sdpa_verified(
    inputs: list[Tensor], mask: Tensor | None, head_dim: int, group_size: int, p: float, causal: bool
) -> bool:
    return route(inputs[0], triton=head_dim <= MAX_TRITON_WIDTH) != "triton" or is_verified(
        "scaled_dot_product_attention", *inputs, mask, head_dim=head_dim, group_size=group_size,
        mask_dtype=None if mask is None else mask.dtype, mask_grad=mask is not None and mask.requires_grad,
        causal=causal, dropout=p > 0,
    )  # fmt: skip


def attend(
    inputs: list[Tensor], heads: Heads | None, mask: Tensor | None, p: float, causal: bool, scale: float
) -> Tensor:
    """Runs the kernel, or `reference` where there is none, on arguments that are already validated."""
    first = inputs[0]
    seed = random.draw_seed(p, first)
    if route(first, triton=(heads.width if heads else first.shape[-1]) <= MAX_TRITON_WIDTH) == "reference":
        q, k, v = heads.split(inputs) if heads else inputs
        out = reference(q, k, v, mask, causal, scale, seed, p)
        return heads.merge(out) if heads else out
    if mask is not None:
        if mask.shape[-1] == 1:
            mask = mask.expand(*mask.shape[:-1], inputs[-1].shape[int(heads.batch_first) if heads else 2])
        mask = rows(mask)
    return apply(_Sdpa, (heads, causal, float(scale), seed, float(p)), mask, *distinct(*map(rows, inputs)))


def _masks(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (mask, None) if mask is not None and mask.dtype is torch.bool else (None, mask)


class _Sdpa(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], mask: Tensor | None, *inputs: Tensor) -> Tensor:
        heads, causal, scale, seed, p = options
        ctx.layout = [heads.number, heads.width, int(heads.batch_first)] if heads else None
        ctx.causal, ctx.scale, ctx.p = causal, scale, p
        out, lse = _forward(list(inputs), ctx.layout, mask, causal, scale, seed, p)
        ctx.save_for_backward(mask, seed, out, lse, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("scaled_dot_product_attention")
        mask, seed, out, lse, *inputs = ctx.saved_tensors
        mask_grad, options = ctx.needs_input_grad[1], (ctx.causal, ctx.scale, seed, ctx.p)
        grads = _backward(rows(dout), out, lse, mask_grad, inputs, ctx.layout, mask, *options)
        return None, grads[-1] if mask_grad else None, *grads[: len(inputs)]
