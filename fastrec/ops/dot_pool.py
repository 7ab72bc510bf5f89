"""Pools each sequence for several queries, with scores that pass a ReLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops.dispatch import Launch, define_operator, fusable
from fastrec.ops.tensors import (
    apply,
    as_offsets,
    assert_offsets,
    check_offsets,
    check_shape,
    empty,
    first_order,
    rows,
)

_INPUTS = "Tensor queries, Tensor bias, Tensor values, Tensor query_offsets, Tensor offsets"


@define_operator(f"dot_pool_forward({_INPUTS}) -> Tensor")
def _forward(launch: Launch, *inputs: Tensor) -> Tensor:
    launch(inputs, out := empty(inputs[0]))
    return out


@define_operator(f"dot_pool_backward(Tensor dout, {_INPUTS}) -> (Tensor, Tensor, Tensor)")
def _backward(launch: Launch, *inputs: Tensor) -> tuple[Tensor, ...]:
    launch(inputs, *(grads := tuple(map(empty, inputs[1:4]))))
    return grads


def dot_pool(
    queries: Tensor,
    bias: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    *,
    max_len: int | None = None,
) -> Tensor:
    """sum_j softmax_j(relu(query . value_j + bias)) value_j, over the values of the query's sequence.

    queries: [queries, width]; bias: [queries]; values: [tokens, width]; both offsets: [sequences + 1].
    An empty sequence gives zeros, as do queries past the last offset.
    max_len: a bound on the sequences' lengths. Without it a GPU is waited for.
    """
    check_shape("queries", queries, queries.shape[0], values.shape[-1])
    check_shape("values", values, values.shape[0], max(queries.shape[-1], 1))
    check_shape("bias", bias, queries.shape[0])
    query_offsets, offsets = (
        as_offsets("query_offsets", query_offsets, values),
        as_offsets("offsets", offsets, values),
    )
    check_shape("query_offsets", query_offsets, *offsets.shape)
    if not fusable(queries, bias, values, half=True):
        return reference(queries, bias, values, query_offsets, offsets, max_len)
    return apply(_DotPool, rows(queries), rows(bias), rows(values), query_offsets, offsets)


def reference(
    queries: Tensor,
    bias: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    max_len: int | None = None,
) -> Tensor:
    if max_len is None or values.is_cpu:
        check_offsets(query_offsets, len(queries))
        _, max_len = check_offsets(offsets, len(values))
    else:
        assert_offsets(query_offsets, len(queries), len(queries))
        assert_offsets(offsets, len(values), max_len)
    which = torch.searchsorted(
        query_offsets[1:], torch.arange(len(queries), device=values.device), right=True
    )
    tokens = offsets[which, None] + torch.arange(max_len, device=values.device)
    real = tokens < torch.cat([offsets[1:], offsets[-1:]])[which, None]
    with_zeros = torch.cat([values, values.new_zeros(1, values.shape[1])])
    padded = F.embedding(tokens.where(real, len(values)), with_zeros)
    scores = ((padded * queries[:, None]).sum(-1) + bias[:, None]).relu()
    weights = scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights[:, :, None] * padded).sum(1)


class _DotPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("dot_pool")
        return *_backward(rows(dout), *ctx.saved_tensors), None, None
