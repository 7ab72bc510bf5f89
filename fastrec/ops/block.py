"""A whole transformer block as one operator, because a call costs as much as a small layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrec.ops import random
from fastrec.ops.attention import attention, self_attention
from fastrec.ops.dispatch import Launch, define_operator, fusable, on_triton
from fastrec.ops.linear import MAX_WEIGHTS, linear
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, as_offsets, autocasting, empty, first_order, rows

WEIGHTS, SEEDS = 12, 4  # of one block
GPU_ROW = 256  # bytes of a token in the products. Wider tiles leave room for too few rows.
GPU_ALIGNMENT = 16  # elements
GPU_WORK = 1 << 32  # tokens x weights. Backward holds the weights' gradients for each tile of tokens.

_OPTIONS = (
    "Tensor? offsets, SymInt max_len, int heads, bool causal, float decay, float eps1, float eps2,"
    " Tensor? seeds, float p"
)


@define_operator(
    f"block_forward(Tensor x, Tensor[] weights, {_OPTIONS}, bool last, ScalarType? saved_dtype, bool padded)"
    " -> (Tensor, Tensor[])",
    triton="block",
)
def _forward(launch: Launch, *args: Any) -> tuple[Tensor, list[Tensor]]:
    """Returns the output, and with a `saved_dtype` the activations that the backward pass reads.

    saved_dtype: that of the products. padded: whether they have the widths of `_pad_widths`.
    """
    x, weights, offsets, _, heads, *_, last, saved_dtype, padded = args
    (tokens, dim), ffn_dim, saved = x.shape, weights[8].shape[0], []
    out = empty(x, tokens if not last else 1 if offsets is None else offsets.shape[0] - 1, dim)
    if saved_dtype is not None:
        if padded:
            dim, ffn_dim = _pad_widths(dim, heads, ffn_dim)
        qkv = x.new_empty(tokens, 3 * dim, dtype=saved_dtype)
        saved = [qkv, empty(qkv, tokens, dim), empty(x, heads, tokens), empty(x), empty(qkv, tokens, ffn_dim)]
    launch(args[:-2], out, saved)
    return out, saved


@define_operator(
    f"block_backward(Tensor dout, Tensor x, Tensor[] weights, Tensor[] saved, {_OPTIONS})"
    " -> (Tensor, Tensor[])",
    triton="block",
)
def _backward(launch: Launch, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
    launch(inputs, dx := empty(inputs[1]), grads := list(map(torch.empty_like, inputs[2])))
    return dx, grads


class Options(NamedTuple):
    heads: int
    causal: bool
    decay: float
    eps1: float  # of the first norm
    eps2: float


def block(
    x: Tensor,
    weights: list[Tensor],
    offsets: Tensor | None,
    options: Options,
    p: float,
    max_len: int | None = None,
    last: bool = False,
) -> Tensor:
    """`fastrec.nn.PackedBlock`. weights: the weight and bias of each of its six layers, in their order."""
    wanted = torch.is_grad_enabled()
    shapes = [None if w is None else w.shape for w in weights]
    cpu = fusable(x, *weights) and not (last and wanted)
    gpu = not (cpu or last) and on_triton(x, *weights) and x.shape[-1] * _products(x).itemsize <= GPU_ROW
    gpu = gpu and not (wanted and x.shape[0] * sum(w.numel() for w in weights) > GPU_WORK)
    is_supported = (cpu or gpu) and x.ndim == 2 and fits(x.shape[1], shapes, options)
    if not is_supported or (gpu and not _is_block_verified(x, weights, offsets, options, p)):
        if x.is_cpu or is_dynamo_compiling():
            return stepwise(x, weights, offsets, options, p, max_len, last)
        with random.supply_seeds(random.draw_seed(p, x, SEEDS)):  # The same masks as the fused kernels'.
            return stepwise(x, weights, offsets, options, p, max_len, last)
    x, weights = rows(x), [w.contiguous() for w in weights]
    offsets = None if offsets is None else as_offsets("offsets", offsets, x)
    seeds = random.draw_seed(p, x, SEEDS)
    if wanted or gpu:
        return apply(_Block, gpu, offsets, max_len or 0, options, seeds, p, x, *weights)
    return _forward(x, weights, offsets, 0, *options, seeds, p, last, None, False)[0]


def project(x: Tensor, weights: list[Tensor], options: Options) -> Tensor:
    """-> [tokens, 3, heads, width]"""
    qkv = linear(x, *weights[2:4], norm=(weights[0], weights[1], options.eps1))
    return qkv.unflatten(1, (3, options.heads, -1))


def stepwise(
    x: Tensor,
    weights: list[Tensor],
    offsets: Tensor | None,
    options: Options,
    p: float,
    max_len: int | None,
    last: bool,
) -> Tensor:
    shared: dict[str, Any] = {"dropout_p": p, "decay": options.decay}
    qkv = project(x, weights, options)
    if last and not x.shape[0]:
        return x.new_zeros(1 if offsets is None else offsets.shape[0] - 1, x.shape[1])
    if not last:
        qkv = qkv[None] if offsets is None else qkv
        mixed = self_attention(qkv, offsets, causal=options.causal, max_len=max_len, **shared)
    elif offsets is None:
        x, (q, k, v) = x[-1:], qkv[None].unbind(2)
        mixed = attention(q[:, -1:], k, v, None, **shared)
    else:
        ends, each = offsets[1:] - 1, torch.arange(len(offsets), device=x.device)
        x, (q, k, v) = x[ends], qkv.unbind(1)
        mixed = attention(q[ends], k, v, each, key_offsets=offsets, max_len=1, **shared)
    x = linear(mixed.view_as(x), *weights[4:6], dropout_p=p, residual=x)
    hidden = linear(x, *weights[8:10], norm=(weights[6], weights[7], options.eps2), relu=True, dropout_p=p)
    x = linear(hidden, *weights[10:], dropout_p=p, residual=x)
    return x.where(offsets.diff()[:, None] > 0, 0) if last and offsets is not None else x


def fits(dim: int, shapes: Sequence[Any], options: Options) -> bool:
    """Whatever the kernel does not take, the steps either compute or refuse by name."""
    if options.decay < 0 or (options.decay and not options.causal):
        return False
    one, wide = (dim,), shapes[8][0]
    expected = [one, one, (3 * dim, dim), (3 * dim,), (dim, dim), one]
    expected += [one, one, (wide, dim), (wide,), (dim, wide), one]
    return (
        list(shapes) == expected and dim % options.heads == 0 and 0 < max(3 * dim, wide) * dim <= MAX_WEIGHTS
    )


def _is_block_verified(
    x: Tensor, weights: list[Tensor], offsets: Tensor | None, options: Options, p: float
) -> bool:
    """Attention is checked first, so that a failure is attributed to the right kernel."""
    dim, heads, ffn_dim = x.shape[1], options.heads, weights[8].shape[0]
    head_dim = _pad_widths(dim, heads, ffn_dim)[0] // heads
    shared: dict[str, Any] = {"dtype": _products(x), "packed": offsets is not None, "causal": options.causal}
    shared |= {"decay": options.decay > 0, "dropout": p > 0}
    return is_verified("attention", x, *weights, head_dim=head_dim, **shared) and is_verified(
        "block", x, *weights, dim=dim, ffn_dim=ffn_dim, heads=heads, **shared
    )


def _products(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if autocasting(x) else x.dtype


def _pad_widths(dim: int, heads: int, ffn_dim: int) -> tuple[int, int]:
    """Returns the widths in which a GPU stores the heads and the hidden layer.

    Triton vectorizes and pipelines loads only for strides that are multiples of 16. Heads are padded to one
    if their tiles, which are powers of two, do not grow by it.
    """
    padded_dim = heads * (dim // heads + -(dim // heads) % GPU_ALIGNMENT)
    tile_width = GPU_ALIGNMENT
    while tile_width < dim:
        tile_width *= 2
    return padded_dim if padded_dim <= tile_width else dim, ffn_dim + -ffn_dim % GPU_ALIGNMENT


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        is_gpu, offsets, ctx.max_len, options, seeds, p, x, *weights = args
        out, kept = _forward(
            x, weights, offsets, ctx.max_len, *options, seeds, p, False, _products(x), is_gpu
        )
        ctx.save_for_backward(offsets, seeds, x, *weights, *kept)
        ctx.options, ctx.p = options, p
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("PackedBlock")
        offsets, seeds, x, *saved = ctx.saved_tensors
        weights, kept = saved[:WEIGHTS], saved[WEIGHTS:]
        dx, grads = _backward(rows(dout), x, weights, kept, offsets, ctx.max_len, *ctx.options, seeds, ctx.p)
        return None, None, None, None, None, None, dx, *grads
