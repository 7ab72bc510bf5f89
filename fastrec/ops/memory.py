"""A memory of slots, addressed by content as in a neural Turing machine."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import (
    apply,
    autocasting,
    check_broadcast,
    check_shape,
    distinct,
    empty,
    first_order,
    promoted,
    rows,
    widened,
)

TINY = 1e-16  # a vector whose squared length is no more counts as zero
MAX_SHARED_BANK = 1 << 19  # slots x width that a CPU's caches serve
MAX_SHARED_WORK = 1 << 27  # keys x slots x width up to which launches, not products, take a GPU's time

# csrc/memory.h describes these tensors.
_INPUTS = "Tensor memory, Tensor strength, Tensor read_key, Tensor? write_key, Tensor? erase, Tensor? add"


@define_operator(
    f"memory_forward({_INPUTS}, bool is_cuda, bool needs_grad, bool memory_grad)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor, Tensor?)",
    cuda=True,
)
def _forward(launch: Launch, *args: Any) -> tuple[Tensor | None, ...]:
    """Returns `weights`, `cosines`, `inverse` and `kept` for the backward pass, then `read` and `updated`."""
    memory, strength, key, write_key, _, _, is_cuda, needs_grad, memory_grad = args
    (banks, slots, width), writes = memory.shape, write_key is not None
    n = key.shape[1] if key.ndim == 3 else 1
    # Rows a power of two apart would compete for a few cache sets.
    heads, pitch = 2 if writes else 1, slots + 16
    scores = (banks, heads, n, slots), (heads * n * pitch, n * pitch, pitch, 1)
    detailed = is_cuda or n == 1
    outputs = (
        strength.new_empty_strided(*scores) if detailed or needs_grad else None,
        strength.new_empty_strided(*scores) if detailed else None,
        empty(strength, banks, slots) if detailed else None,
        empty(strength, banks, slots, width) if writes and memory_grad and n > 1 else None,
        empty(key),
        empty(memory) if writes else None,
    )
    launch(args[:-3], *outputs)
    return outputs


@define_operator(
    f"memory_backward({_INPUTS}, Tensor weights, Tensor? cosines, Tensor? inverse, Tensor? kept,"
    " Tensor? dread, Tensor? dupdated, bool is_cuda, bool memory_grad)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    cuda=True,
)
def _backward(launch: Launch, *args: Any) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `strength`, `memory`, `read_key`, `write_key`, `erase` and `add`."""
    memory, strength, key, _, _, _, weights, *_, dread, dupdated, is_cuda, memory_grad = args
    dkeys = [None if x is None else empty(key) for x in (dread, dupdated, dupdated, dupdated)]
    dmemory, dstrength = empty(memory) if memory_grad else None, empty(strength)
    launch(args[:-2], empty(weights) if is_cuda else None, dmemory, dstrength, *dkeys)
    return dstrength, dmemory, *dkeys


def memory_read(memory: Tensor, key: Tensor, strength: float | Tensor = 1.0) -> Tensor:
    """sum_j w_j memory_j, with w = softmax_j(strength cosine(key, memory_j)). -> the shape of `key`.

    memory: [..., slots, width]; key: [..., width] for a bank of its own, or [..., n, width] for n keys
    that share one; strength: a number, or a tensor that broadcasts to one value per key.
    """
    return _access(strength, memory=memory, key=key)[0]


def memory_update(
    memory: Tensor,
    read_key: Tensor,
    write_key: Tensor,
    erase: Tensor,
    add: Tensor,
    strength: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """Reads as `memory_read` does, and then writes. -> (read, new_memory)

    new_memory_j = memory_j (1 - w_j erase) + w_j add, where `write_key` gives w. A shared bank takes the
    mean of its n writes. write_key, erase, add: the shape of `read_key`.
    """
    read, new = _access(strength, memory=memory, read_key=read_key, write_key=write_key, erase=erase, add=add)
    return read, new


def _access(strength: float | Tensor, **tensors: Tensor) -> Sequence[Tensor]:
    memory, *vectors = promoted(**tensors)
    if memory.ndim < 2 or 0 in memory.shape[-2:]:
        raise ValueError(f"memory must be [..., slots, width], neither of them 0, got {list(memory.shape)}")
    *banks, slots, width = memory.shape
    shape = vectors[0].shape
    each = [shape[-2]] if len(shape) == memory.ndim else []
    for name, x in zip(list(tensors)[1:], vectors, strict=True):
        check_shape(name, x, *banks, *each, width)
    strength = _strengths(strength, vectors[0])

    where, n = route(memory, cuda=True), each[0] if each else 1
    # Large shared banks are plain matrix products, which torch's BLAS does better.
    large = n * memory.numel() > MAX_SHARED_WORK if where == "cuda" else slots * width > MAX_SHARED_BANK
    has_kernel = where != "reference" and strength.numel() > 0 and not (n > 1 and large)
    op = "memory_read" if len(vectors) == 1 else "memory_update"
    if not (has_kernel and is_verified(op, memory, strength, *vectors, shared=n > 1)):
        vectors = [widened(x).reshape(*banks, n, width) for x in vectors]
        with torch.autocast(memory.device.type, enabled=False) if autocasting(memory) else nullcontext():
            outs = reference(widened(memory), strength.reshape(*banks, n), *vectors)
        outs = [x.to(memory.dtype) for x in outs]
    else:
        inputs = [memory, strength, *vectors]
        if len(banks) != 1:
            inputs = [x.reshape(-1, *x.shape[len(banks) :]) for x in inputs]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        options = where == "cuda", trains, trains and memory.requires_grad
        outs = apply(_Access, *options, *distinct(inputs[1], rows(inputs[0]), *map(rows, inputs[2:])))
    return [x if x.shape == to else x.view(to) for x, to in zip(outs, (shape, memory.shape), strict=False)]


def _strengths(strength: float | Tensor, key: Tensor) -> Tensor:
    """One for each key, in the dtype that sums are made in."""
    shape, dtype = key.shape[:-1], torch.promote_types(key.dtype, torch.float32)
    if not isinstance(strength, Tensor):
        return key.new_full(shape, strength, dtype=dtype)
    if strength.device != key.device and not (strength.is_cpu and strength.ndim == 0):
        raise ValueError(f"strength must be on {key.device} with the other inputs, got {strength.device}")
    check_broadcast("strength", strength, *shape)
    if strength.dtype != dtype or strength.device != key.device:
        strength = strength.to(key.device, dtype)
    return strength if strength.shape == shape else strength.expand(shape)


def reference(memory: Tensor, strength: Tensor, read_key: Tensor, *write: Tensor) -> list[Tensor]:
    """memory: [..., slots, width]; strength: [..., n]; the keys, erase and add: [..., n, width]."""
    slots = _unit(memory).mT

    def address(key: Tensor) -> Tensor:
        return ((strength[..., None] * _unit(key)) @ slots).softmax(-1)

    read = address(read_key) @ memory
    if not write:
        return [read]
    key, erase, add = write
    shares = address(key).mT / max(key.shape[-2], 1)
    return [read, memory * (1 - shares @ erase) + shares @ add]


def _unit(x: Tensor) -> Tensor:
    square = (x * x).sum(-1, keepdim=True)
    return x * square.clamp(min=TINY).rsqrt().masked_fill(square <= TINY, 0)


class _Access(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.cuda, trains, ctx.learns, strength, memory, key, *write = args
        inputs = memory, strength, key, *(write or [None] * 3)
        *saved, read, updated = _forward(*inputs, ctx.cuda, trains, ctx.learns)
        ctx.save_for_backward(*inputs, *saved)
        if trains and not torch.compiler.is_dynamo_compiling():  # which cannot trace it
            ctx.set_materialize_grads(False)
        return (read,) if updated is None else (read, updated)

    @staticmethod
    def backward(ctx: Any, dread: Tensor | None, dupdated: Tensor | None = None) -> tuple[Tensor | None, ...]:
        first_order("memory_read or memory_update")
        _, _, _, write_key, *_ = saved = ctx.saved_tensors
        inputs = 6 if write_key is None else 9
        if dread is None and dupdated is None:
            return (None,) * inputs
        douts = [None if x is None else rows(x) for x in (dread, dupdated)]
        return (None, None, None, *_backward(*saved, *douts, ctx.cuda, ctx.learns))[:inputs]
