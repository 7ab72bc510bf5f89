"""The attention ops, against torch's SDPA and, on a GPU, its kernels for ragged batches."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastrec import ops
from fastrec.bench.problem import Draw, Form, Problem

Lengths = Literal["full", "skewed", "uniform"]
Mask = Literal["none", "padding", "causal", "bias"]
GROUP = 16  # sequences of like length that a user pads together


def offsets_of(draw: Draw, sequences: int, length: int, lengths: Lengths) -> Tensor:
    """Skewed lengths are, at 200, like those of MovieLens-1M's users: 47% of a padded batch is padding."""
    draw.fits(sequences, length)
    shares = torch.ones(sequences)
    if lengths != "full":
        ranks = (torch.randperm(sequences, generator=draw.generator) + 0.5) / sequences
        shares = ranks if lengths == "uniform" else 0.075 + 0.37 * (1.25 * torch.special.ndtri(ranks)).exp()
    return F.pad((shares * length).ceil().long().clamp(1, length).cumsum(0), (1, 0)).to(draw.device)


def padded(call: Callable[..., Tensor], offsets: Tensor, by_length: bool = False, along: int = 1) -> Form:
    """A causal `call` on batches that are padded on the right, which needs no other mask.

    by_length: in groups of like length, trimmed. along: the dimension in which `call` wants the tokens.
    """
    lengths, places, real = offsets.diff(), [], []
    for group in lengths.argsort(stable=True).split(GROUP if by_length else len(lengths)):
        steps = torch.arange(int(lengths[group].max()), device=offsets.device)
        places.append((offsets[group, None] + steps).clamp(max=int(offsets[-1]) - 1))
        real.append(steps < lengths[group, None])

    def into(*inputs: Tensor) -> list[Tensor]:
        batches = [[x.index_select(0, at.flatten()).unflatten(0, at.shape) for x in inputs] for at in places]
        return [x.movedim(1, along).contiguous() for batch in batches for x in batch]

    def each(*inputs: Tensor) -> list[Tensor]:
        count = len(inputs) // len(places)
        return [call(*inputs[first : first + count]) for first in range(0, len(inputs), count)]

    def back(*outs: Tensor) -> Tensor:
        order = torch.cat([at[kept] for at, kept in zip(places, real, strict=True)]).argsort()
        return torch.cat([x.movedim(along, 1)[kept] for x, kept in zip(outs, real, strict=True)])[order]

    return Form(each if len(places) > 1 else call, into, back)


def padded_rivals(call: Callable[..., Tensor], offsets: Tensor, along: int = 1) -> dict[str, Any]:
    rivals = {"eager": padded(call, offsets, along=along)}
    if len(offsets) > GROUP + 1 and len(offsets.diff().unique()) > 1:
        rivals["eager, by length"] = padded(call, offsets, True, along)
    return rivals


def causal_flops(offsets: Tensor, dim: int) -> int:
    lengths = offsets.diff()
    return 2 * dim * int((lengths * (lengths + 1)).sum())


def attention(
    draw: Draw, sequences: int, length: int, heads: int, width: int,
    *, lengths: Lengths = "full", dropout: float = 0.0,
) -> Problem:  # fmt: skip
    offsets = offsets_of(draw, sequences, length, lengths)
    sdpa = partial(F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True)
    rivals = padded_rivals(sdpa, offsets, 2)
    if draw.device.type == "cuda":
        rivals |= gpu_rivals(offsets, dropout, draw.dtype)
    elif dropout:  # torch then holds all the scores
        draw.fits(sequences, heads, length, length)
    ours = partial(ops.attention, offsets=offsets, dropout_p=dropout, max_len=length)
    inputs = [draw(int(offsets[-1]), heads, width) for _ in "qkv"]
    return Problem(ours, rivals, inputs, causal_flops(offsets, heads * width))


def self_attention(
    draw: Draw, sequences: int, length: int, heads: int, width: int,
    *, lengths: Lengths = "full", dropout: float = 0.0,
) -> Problem:  # fmt: skip
    def plain(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True).transpose(1, 2)

    draw.fits(sequences, heads, length, length if dropout else width)
    offsets = offsets_of(draw, sequences, length, lengths)
    ours = partial(ops.self_attention, offsets=offsets, dropout_p=dropout, max_len=length)
    qkv = draw(int(offsets[-1]), 3, heads, width)
    return Problem(ours, padded_rivals(plain, offsets), [qkv], causal_flops(offsets, heads * width))


def gpu_rivals(offsets: Tensor, p: float, dtype: torch.dtype) -> dict[str, Any]:
    """Each padded kernel of torch's, and its three ways to take a ragged batch. Two of those lack dropout."""
    bounds, longest = offsets.int(), int(offsets.diff().max())

    def pinned(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)

    def jagged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The kernel behind SDPA on jagged nested tensors, without the copies that those add."""
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, bounds, bounds, longest, longest, p, True, False)[0]

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))

    half, kernels = dtype.itemsize == 2, {"efficient": SDPBackend.EFFICIENT_ATTENTION}
    if half:
        kernels |= {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    rivals: dict[str, Any] = {
        f"eager, padded, {name}": padded(partial(pinned, kernel), offsets, along=2)
        for name, kernel in kernels.items()
    }
    if half:
        rivals["eager, jagged"] = jagged
    if half and not p:
        rivals["eager, varlen"] = varlen
    if not p:
        rivals["compiled, flex"] = flex(offsets)
    return rivals


def flex(offsets: Tensor) -> Form:
    """FlexAttention on the packed tokens as one sequence. Its block mask is made beforehand, for free."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    owners = torch.repeat_interleave(offsets.diff())
    masks: list[Any] = []

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (owners[query] == owners[key])

    def into(*inputs: Tensor) -> list[Tensor]:
        if not masks:  # uncompiled, this would hold tokens x tokens
            make = torch.compile(create_block_mask) if offsets.is_cuda else create_block_mask
            masks.append(make(visible, None, None, len(owners), len(owners), offsets.device))
        return [x.transpose(0, 1)[None].contiguous() for x in inputs]

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, block_mask=masks[0])

    return Form(call, into, lambda out: out[0].transpose(0, 1))


def scaled_dot_product_attention(
    draw: Draw, batch: int, length: int, heads: int, width: int,
    *, mask: Mask = "none", dropout: float = 0.0,
) -> Problem:  # fmt: skip
    """The padding hides the first half of the keys, and the bias is learned."""
    draw.fits(batch, heads, length, length)
    inputs, places = (
        [draw(batch, heads, length, width) for _ in "qkv"],
        torch.arange(length, device=draw.device),
    )
    if mask == "bias":
        inputs.append(draw(1, heads, length, length))
    elif mask != "none":
        inputs.append(
            places <= places[:, None] if mask == "causal" else places.repeat(batch, 1, 1, 1) >= length // 2
        )
    ours, plain = (partial(home.scaled_dot_product_attention, dropout_p=dropout) for home in (ops, F))
    share = 0.5 if mask in ("padding", "causal") else 1
    return Problem(ours, {"eager": plain}, inputs, 4 * batch * heads * length**2 * width * share)


def pool_by_products(query: Tensor, key: Tensor, value: Tensor, weight: Tensor, groups: Tensor) -> Tensor:
    """Attention pooling in the form that runs best eagerly. key, value: [groups, count, width]."""
    scores = key.index_select(0, groups).add_(query[:, None]).relu_() @ weight
    return (scores.softmax(1)[:, None] @ value.index_select(0, groups))[:, 0]


def pool_by_sums(query: Tensor, key: Tensor, value: Tensor, weight: Tensor, groups: Tensor) -> Tensor:
    """The same in the form that the compiler can fuse with the gathers."""
    scores = ((key[groups] + query[:, None]).relu() * weight).sum(2)
    return (scores.softmax(1)[:, :, None] * value[groups]).sum(1)


def attention_pool(draw: Draw, pairs: int, groups: int, rows: int, width: int) -> Problem:
    def flat(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> list[Tensor]:
        return [query, key.unflatten(0, (groups, rows)), value.unflatten(0, (groups, rows)), *rest]

    def ours(query: Tensor, key: Tensor, value: Tensor, weight: Tensor, which: Tensor) -> Tensor:
        return ops.attention_pool(query, key, value, weight, offsets, groups=which)

    draw.fits(pairs, rows, width)
    offsets = offsets_of(draw, groups, rows, "full")
    shapes = (pairs, width), (groups * rows, width), (groups * rows, width), (width,)
    inputs = [*(draw(*shape, scale=1 / 3) for shape in shapes), draw.ids(groups, pairs)]
    rivals = {"eager": Form(pool_by_products, flat), "compiled": Form(pool_by_sums, flat)}
    unread = 2 * (groups - len(inputs[-1].unique())) * rows * width * draw.dtype.itemsize
    return Problem(ours, rivals, inputs, 6 * pairs * rows * width, unread=unread, graph=False)


def dot_pool(draw: Draw, sequences: int, length: int, queries: int, width: int) -> Problem:
    def plain(query: Tensor, bias: Tensor, values: Tensor) -> Tensor:
        return torch.baddbmm(bias[:, :, None], query, values.mT).relu_().softmax(2) @ values

    draw.fits(sequences, length, queries)
    readers, offsets = (offsets_of(draw, sequences, n, "full") for n in (queries, length))
    inputs = [draw(sequences * queries, width, scale=width**-0.5), draw(sequences * queries)]
    rival = Form(plain, lambda *xs: [x.unflatten(0, (sequences, -1)) for x in xs], lambda x: x.flatten(0, 1))
    ours = partial(ops.dot_pool, query_offsets=readers, offsets=offsets)
    flops = 4 * sequences * length * queries * width
    return Problem(ours, {"eager": rival}, [*inputs, draw(sequences * length, width)], flops, graph=False)
