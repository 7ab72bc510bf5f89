"""out[s] = sum_j softmax_j(weight . relu(key[j] + query[s])) value[j], over the rows j of segment s's group.

There is no matrix product: a program holds a tile of rows at their whole width. Forward and dquery take a
segment and walk over its rows. `Groups` ascends and `Order` names each one's segment, so that neighbouring
programs find the same rows in the cache. dkey and dvalue take a tile of rows and walk over the segments of
its group. Every gradient has one writer. Scores are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.assertions import assert_ids, assert_offsets
from fastrec.kernels.tiles import LOG2E, as_matrix, extent, load, store

COUNTS = ["groups", "rows"]  # never compiled in
TILE = 1024  # elements


@triton.jit
def _row(x: tl.tuple, i: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load(x, i, None, 1, WIDTH).to(tl.float32)


@triton.jit
def _segment(Offsets: tl.tensor, Groups: tl.tensor, Order: tl.tensor, groups: int, rows: int) -> tl.tuple:
    """This program's segment and where its rows start and end. A group out of range has none."""
    segment = tl.program_id(0).to(tl.int64)
    group = segment
    if Groups is not None:
        group, segment = tl.load(Groups + segment), tl.load(Order + segment)
    exists = (group >= 0) & (group < groups)
    start, _, length = extent(Offsets, tl.where(exists, group, 0), groups, rows)
    return segment, start, start + tl.where(exists, length, 0)


@triton.jit
def _scores(key: tl.tensor, query: tl.tensor, weight: tl.tensor, inside: tl.tensor) -> tl.tuple:
    hidden = tl.maximum(key.to(tl.float32) + query, 0.0, tl.PropagateNan.ALL)
    return hidden, tl.where(inside, tl.sum(hidden * weight, 1) * LOG2E, -float("inf"))


@triton.jit
def _probs(scores: tl.tensor, Lse: tl.tensor, segment: tl.tensor) -> tl.tensor:
    """The maximum and the log of the sum are kept apart: large scores would swallow the second."""
    return tl.exp2(scores - tl.load(Lse + 2 * segment) - tl.load(Lse + 2 * segment + 1))


@triton.jit
def _dscores(
    probs: tl.tensor, value: tl.tensor, dout: tl.tensor, mean: tl.tensor,
    DLogs: tl.tensor, j: tl.tensor, end: tl.tensor,
) -> tl.tensor:  # fmt: skip
    dscores = probs * (tl.sum(value.to(tl.float32) * dout, 1) - mean)
    if DLogs is not None:
        dscores += tl.load(DLogs + j, j < end, 0.0)
    return dscores[:, None]


@triton.jit(do_not_specialize=COUNTS)
def pool_fwd_kernel(
    Query: tl.tuple, Key: tl.tuple, Value: tl.tuple, Weight: tl.tuple,
    Offsets: tl.tensor, Groups: tl.tensor, Order: tl.tensor, Out: tl.tuple, Lse: tl.tensor, Logs: tl.tensor,
    groups: int, rows: int, N: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    segment, start, end = _segment(Offsets, Groups, Order, groups, rows)
    query, weight = _row(Query, segment, WIDTH), _row(Weight, 0, WIDTH)
    top, total = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    mix = tl.zeros([N, max(16, triton.next_power_of_2(VALUE))], tl.float32)
    for row in range(start, end, N):
        j = row + tl.arange(0, N)
        _, scores = _scores(load(Key, row, end, N, WIDTH), query, weight, j < end)
        high = tl.maximum(top, tl.max(scores))
        exps, fade = tl.exp2(scores - high), tl.exp2(top - high)
        top, total = high, total * fade + tl.sum(exps)
        mix = mix * fade + exps[:, None] * load(Value, row, end, N, VALUE).to(tl.float32)
    total = tl.where(end > start, total, 1.0)
    store(Out, segment, None, tl.sum(mix, 0, keep_dims=True) / total, VALUE)
    tl.store(Lse + 2 * segment, top)
    tl.store(Lse + 2 * segment + 1, tl.log2(total))
    if Logs is not None:
        for row in range(start, end, N):
            j = row + tl.arange(0, N)
            _, scores = _scores(load(Key, row, end, N, WIDTH), query, weight, j < end)
            tl.store(Logs + j, (scores - top - tl.log2(total)) / LOG2E, j < end)


@triton.jit(do_not_specialize=COUNTS)
def pool_bwd_dquery_kernel(
    DOut: tl.tuple, DLogs: tl.tensor, Means: tl.tensor,
    Query: tl.tuple, Key: tl.tuple, Value: tl.tuple, Weight: tl.tuple,
    Offsets: tl.tensor, Groups: tl.tensor, Order: tl.tensor, Out: tl.tuple, Lse: tl.tensor,
    DQuery: tl.tuple, DWeights: tl.tuple,
    groups: int, rows: int, N: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    segment, start, end = _segment(Offsets, Groups, Order, groups, rows)
    query, weight, dout = _row(Query, segment, WIDTH), _row(Weight, 0, WIDTH), _row(DOut, segment, VALUE)
    mean = tl.sum(dout * _row(Out, segment, VALUE))
    if DLogs is not None:
        for row in range(start, end, N):
            j = row + tl.arange(0, N)
            mean += tl.sum(tl.load(DLogs + j, j < end, 0.0))
    tl.store(Means + segment, mean)
    dquery, dweight = tl.zeros([N, query.shape[1]], tl.float32), tl.zeros([N, query.shape[1]], tl.float32)
    for row in range(start, end, N):
        j = row + tl.arange(0, N)
        hidden, scores = _scores(load(Key, row, end, N, WIDTH), query, weight, j < end)
        probs = _probs(scores, Lse, segment)
        dscores = _dscores(probs, load(Value, row, end, N, VALUE), dout, mean, DLogs, j, end)
        dquery += tl.where(hidden > 0, dscores, 0.0)
        dweight += dscores * hidden
    store(DQuery, segment, None, tl.sum(dquery, 0, keep_dims=True) * weight, WIDTH)
    store(DWeights, segment, None, tl.sum(dweight, 0, keep_dims=True), WIDTH)


@triton.jit(do_not_specialize=COUNTS)
def pool_bwd_dkv_kernel(
    DOut: tl.tuple, DLogs: tl.tensor, Means: tl.tensor,
    Query: tl.tuple, Key: tl.tuple, Value: tl.tuple, Weight: tl.tuple,
    Offsets: tl.tensor, Bounds: tl.tensor, Order: tl.tensor, Lse: tl.tensor, DKey: tl.tuple, DValue: tl.tuple,
    groups: int, rows: int, N: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    start, _, length = extent(Offsets, group, groups, rows)
    first, last = group, tl.minimum(group + 1, groups)  # no segment pools the rows after the last group
    if Bounds is not None:
        first, last = tl.load(Bounds + first), tl.load(Bounds + last)
    weight, end = _row(Weight, 0, WIDTH), start + length
    for row in range(start + tl.program_id(1) * N, end, tl.num_programs(1) * N):
        j = row + tl.arange(0, N)
        key, value = load(Key, row, end, N, WIDTH), load(Value, row, end, N, VALUE)
        dkey, dvalue = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
        for i in range(first, last):
            segment = i if Order is None else tl.load(Order + i)
            hidden, scores = _scores(key, _row(Query, segment, WIDTH), weight, j < end)
            probs, dout = _probs(scores, Lse, segment), _row(DOut, segment, VALUE)
            dscores = _dscores(probs, value, dout, tl.load(Means + segment), DLogs, j, end)
            dkey += tl.where(hidden > 0, dscores, 0.0)
            dvalue += probs[:, None] * dout
        store(DKey, row, end, dkey * weight, WIDTH)
        if DValue is not None:
            store(DValue, row, end, dvalue, VALUE)


def _matrices(*tensors: Tensor | None) -> list[Any]:
    return list(map(as_matrix, tensors))


def _options(key: Tensor, value: Tensor, offsets: Tensor) -> dict[str, Any]:
    widest = triton.next_power_of_2(max(key.shape[1], value.shape[1], 64))
    sizes = {"N": max(TILE // widest, 1), "WIDTH": key.shape[1], "VALUE": value.shape[1]}
    return {"groups": len(offsets) - 1, "rows": len(key), "enable_fp_fusion": True, **sizes}


def attention_pool_forward(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor,
    offsets: Tensor, groups: Tensor | None, order: Tensor | None,
    out: Tensor, lse: Tensor, logs: Tensor | None,
) -> None:  # fmt: skip
    assert_offsets(offsets, len(key))
    if groups is not None:
        assert_ids(groups, len(offsets) - 1)
    inputs = *_matrices(query, key, value, weight), offsets, groups, order
    pool_fwd_kernel[(len(query),)](*inputs, *_matrices(out), lse, logs, **_options(key, value, offsets))


def attention_pool_backward(
    dout: Tensor, dlogs: Tensor | None, query: Tensor, key: Tensor, value: Tensor, weight: Tensor,
    offsets: Tensor, groups: Tensor | None, order: Tensor | None, out: Tensor, lse: Tensor,
    dquery: Tensor, dkey: Tensor, dvalue: Tensor | None, dweight: Tensor,
) -> None:  # fmt: skip
    options, dweights = _options(key, value, offsets), lse.new_empty(query.shape)
    inputs = *_matrices(dout), dlogs, lse.new_empty(len(lse)), *_matrices(query, key, value, weight), offsets
    pool_bwd_dquery_kernel[(len(query),)](
        *inputs, groups, order, *_matrices(out), lse, *_matrices(dquery, dweights), **options
    )
    dweight.copy_(dweights.sum(0))
    every = torch.arange(len(offsets), device=key.device)
    bounds = None if groups is None else torch.searchsorted(groups, every)
    across = min(triton.cdiv(len(key), len(offsets) * options["N"]), 65535)  # enough for a mean group
    pool_bwd_dkv_kernel[len(offsets), across](
        *inputs, bounds, order, lse, *_matrices(dkey, dvalue), **options
    )
