"""Pooling by additive attention, without a tensor of segments x rows x width."""

from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, route
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import (
    apply,
    as_offsets,
    autocast,
    check_floats,
    check_offsets,
    check_shape,
    empty,
    first_order,
    indices,
    rows,
)

MAX_TRITON_WIDTH = 4096  # a row must fit a program's registers

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor weight, Tensor offsets, Tensor? groups, Tensor? order"
)


@define_operator(
    f"attention_pool_forward({_INPUTS}, bool is_gpu, bool log_weights) -> (Tensor, Tensor?, Tensor?)",
    triton="pool",
)
def _forward(launch: Launch, *args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the output, on a GPU its log-sum-exp, and the log weights."""
    query, _, value, *_, is_gpu, log_weights = args
    lse = query.new_empty(query.shape[0], 2, dtype=torch.float32) if is_gpu else None
    logs = value.new_full((value.shape[0],), -torch.inf, dtype=torch.float32) if log_weights else None
    out = empty(value if lse is None else lse, query.shape[0], value.shape[1])
    launch(args[:-2], out, lse, logs)
    return out, lse, logs


@define_operator(
    f"attention_pool_backward(Tensor dout, Tensor? dlogs, {_INPUTS}, Tensor? out, Tensor? lse,"
    " bool value_grad) -> (Tensor, Tensor, Tensor?, Tensor)",
    triton="pool",
)
def _backward(launch: Launch, *args: Any) -> tuple[Tensor | None, ...]:
    _, _, query, key, value, weight, *_, value_grad = args
    grads = empty(query), empty(key), empty(value) if value_grad else None, empty(weight)
    launch(args[:-1], *grads)
    return grads


@overload
def attention_pool(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, offsets: Tensor,
    *, groups: Tensor | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def attention_pool(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, offsets: Tensor,
    *, log_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_pool(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, offsets: Tensor,
    *, groups: Tensor | None = None, log_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """For each segment, sum_j softmax_j(weight . relu(key[j] + query)) value[j] over the rows of a group.

    query: [segments, width]; key: [rows, width]; value: [rows, value width]; weight: [width].
    offsets: [groups + 1], which packs the rows. An empty group gives zeros.
    groups: [segments], the group that each segment pools. By default segment i pools group i.
    log_weights: also return the logarithm of each row's weight, [rows], in float32 at least.
    """
    inputs = [query, key, value, weight]
    if torch._C._is_any_autocast_enabled():
        inputs = query, key, value, weight = [autocast(x) for x in inputs]
    check_floats(query=query, key=key, value=value, weight=weight)
    if not query.ndim == key.ndim == value.ndim == 2:
        raise ValueError(f"query, key and value must be matrices, got {[list(x.shape) for x in inputs[:3]]}")
    offsets = as_offsets("offsets", offsets, query)
    if groups is not None:
        groups = indices("groups", groups, query)
        check_shape("groups", groups, query.shape[0])
        if log_weights:
            raise ValueError("log_weights cannot go with groups, which give a row a weight for each segment")
    check_shape("query", query, offsets.shape[0] - 1 if groups is None else groups.shape[0], key.shape[1])
    check_shape("value", value, key.shape[0], value.shape[1])
    check_shape("weight", weight, key.shape[1])

    where = route(query, triton=max(key.shape[1], value.shape[1]) <= MAX_TRITON_WIDTH)
    has_kernel = where != "reference" and 0 not in (query.numel(), value.numel())
    if not has_kernel or not is_verified(
        "attention_pool", *inputs, key_dim=key.shape[1], value_dim=value.shape[1],
        grouped=groups is not None, log_weights=log_weights, value_grad=value.requires_grad,
    ):  # fmt: skip
        out, used = reference(query, key, value, weight, offsets, groups)
        logs = [F.pad(used, (0, len(key) - len(used)), value=-torch.inf)] if log_weights else []
    else:
        gpu = where == "triton"
        by_group = groups.sort(stable=True) if gpu and groups is not None else (groups, None)
        out, *logs = apply(_Pool, gpu, log_weights, *map(rows, inputs), offsets, *by_group)
    out = out if out.dtype is value.dtype else out.to(value.dtype)
    return (out, logs[0]) if log_weights else out


def reference(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, offsets: Tensor, groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sums, and the log weights of one segment after another."""
    check_offsets(offsets, len(key))
    starts, lengths = offsets[:-1], offsets.diff()
    if groups is not None:
        if ((groups < 0) | (groups >= len(starts))).any():
            raise ValueError(f"groups holds an id outside the {len(starts)} groups")
        starts, lengths = starts[groups], lengths[groups]
    segment = torch.repeat_interleave(lengths)
    row = torch.arange(len(segment), device=key.device) + (starts + lengths - lengths.cumsum(0))[segment]
    scores = (key[row] + query[segment]).relu() @ weight
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    zeros = scores.new_zeros(len(query))
    scores = scores - zeros.scatter_reduce(0, segment, scores.detach(), "amax", include_self=False)[segment]
    logs = scores - zeros.index_add(0, segment, scores.exp())[segment].log()
    terms = logs.exp()[:, None] * value[row]
    return terms.new_zeros(len(query), value.shape[1]).index_add(0, segment, terms), logs


class _Pool(torch.autograd.Function):
    """A GPU gets `groups` sorted, and its backward pass reads `lse` and `out`, in float32."""

    @staticmethod
    def forward(ctx: Any, gpu: bool, log_weights: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        out, lse, logs = _forward(*inputs, gpu, log_weights)
        ctx.save_for_backward(*inputs, out if gpu else None, lse)
        return (out,) if logs is None else (out, logs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlogs: Tensor | None = None) -> tuple[Tensor | None, ...]:
        first_order("attention_pool")
        dlogs = None if dlogs is None else rows(dlogs)
        grads = _backward(rows(dout), dlogs, *ctx.saved_tensors, ctx.needs_input_grad[4])
        return None, None, *grads, None, None, None
