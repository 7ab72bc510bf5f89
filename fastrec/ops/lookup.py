"""Ops that read rows of a table by id, without storing the rows that they gather."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrec.ops import random
from fastrec.ops.dispatch import MAX_TRITON_WIDTH, Launch, define_operator, fusable, may_hand_over, on_triton
from fastrec.ops.dropout import dropout
from fastrec.ops.self_check import is_verified
from fastrec.ops.tensors import apply, check_shape, empty, first_order, indices, matrix, native, rows, shaped

# A kernel gets half precision as a copy of whole tables, where torch reads only the rows in use.
WIDENED = 1 << 16  # elements whose copy always pays
MANY_PICKS = 8  # for which torch is quicker with a matrix product than with a sum
GPU_TABLE = 1 << 23  # elements. Their sums take 64 bits each, and beyond this torch's sort is cheaper.
GPU_PICKS = 16  # which a program takes one after the other


@define_operator(
    "embed_forward(Tensor table, Tensor ids, Tensor places, Tensor positions, float scale, Tensor? seed,"
    " float p) -> Tensor",
    triton="lookup",
)
def _embed_forward(launch: Launch, *inputs: Any) -> Tensor:
    table, ids = inputs[:2]
    launch(inputs, out := empty(table, ids.shape[0], table.shape[1]))
    return out


@define_operator(
    "embed_backward(Tensor dout, Tensor? ids, Tensor positions, float scale, Tensor? seed, float p,"
    " SymInt table_rows, SymInt position_rows) -> (Tensor, Tensor)",
    triton="lookup",
)
def _embed_backward(launch: Launch, *args: Any) -> tuple[Tensor, Tensor]:
    """Without `ids`, the table's gradient is the values of a sparse one."""
    dout, ids, positions, *_, table_rows, position_rows = args
    dtable = _values(positions, dout) if ids is None else empty(dout, table_rows, dout.shape[1])
    launch(args[:-2], dtable, dplaces := empty(dout, position_rows, dout.shape[1]))
    return dtable, dplaces


@define_operator("gather_dot_forward(Tensor x, Tensor table, Tensor ids) -> Tensor", triton="lookup")
def _dot_forward(launch: Launch, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    launch((x, table, ids), out := empty(x, *ids.shape))
    return out


@define_operator(
    "gather_dot_backward(Tensor dout, Tensor x, Tensor table, Tensor ids, bool sparse) -> (Tensor, Tensor)",
    triton="lookup",
)
def _dot_backward(launch: Launch, *inputs: Any) -> tuple[Tensor, Tensor]:
    _, x, table, ids, sparse = inputs
    launch(inputs, dx := empty(x), dtable := _values(ids, table) if sparse else empty(table))
    return dx, dtable


def embed(
    table: Tensor,
    ids: Tensor,
    places: Tensor,
    positions: Tensor,
    *,
    scale: float = 1.0,
    dropout_p: float = 0.0,
    sparse: bool = False,
) -> Tensor:
    """dropout(scale table[ids] + places[positions]). Tables: [rows, width]; ids, positions: [...].

    sparse: as in F.embedding, the gradient of `table` is a sparse tensor.
    """
    check_shape("table", table, table.shape[0], table.shape[-1])
    check_shape("places", places, places.shape[0], table.shape[-1])
    check_shape("positions", positions, *ids.shape)
    ids, positions = indices("ids", ids, table), indices("positions", positions, places)
    half = table.dtype is not torch.float32 and not is_dynamo_compiling()
    half = half and table.numel() + places.numel() + ids.numel() * table.shape[1] <= WIDENED
    has_kernel = fusable(table, places, half=half) or _on_gpu(ids, sparse, table, places)
    if not (has_kernel and is_verified("embed", table, places, dim=table.shape[1], dropout=dropout_p > 0)):
        return dropout(
            F.embedding(positions, places).add(F.embedding(ids, table, sparse=sparse), alpha=scale), dropout_p
        )
    seed = random.draw_seed(dropout_p, table)
    out = apply(
        _Embed, sparse, rows(table), ids.flatten(), rows(places), positions.flatten(), scale, seed, dropout_p
    )
    return out if ids.ndim == 1 else out.view(*ids.shape, table.shape[1])


def gather_dot(x: Tensor, table: Tensor, ids: Tensor, *, sparse: bool = False) -> Tensor:
    """x . table[ids]: the scores of chosen rows. x: [..., width]; table: [rows, width]; ids: [..., picks].

    sparse: as in F.embedding, the gradient of `table` is a sparse tensor.
    """
    check_shape("table", table, table.shape[0], x.shape[-1])
    check_shape("ids", ids, *x.shape[:-1], ids.shape[-1])
    ids = indices("ids", ids, table)
    half = table.dtype is not torch.float32 and not is_dynamo_compiling()
    half = half and table.numel() <= WIDENED + ids.numel() * table.shape[1] // 4
    ids_per_row = ids.shape[-1]
    has_kernel = fusable(x, table, half=half) or (ids_per_row <= GPU_PICKS and _on_gpu(ids, sparse, table, x))
    if not (has_kernel and is_verified("gather_dot", x, table, dim=table.shape[1], ids_per_row=ids_per_row)):
        picked = F.embedding(ids, table, sparse=sparse)
        if may_hand_over(x) and native(x) and native(table) and ids_per_row >= MANY_PICKS:
            return (x.unsqueeze(-2) @ picked.mT).squeeze(-2)
        return (picked * x.unsqueeze(-2)).sum(-1)
    return shaped(apply(_GatherDot, matrix(x), rows(table), matrix(ids), sparse), ids)


def _on_gpu(ids: Tensor, sparse: bool, table: Tensor, other: Tensor) -> bool:
    small = table.numel() <= GPU_TABLE and table.shape[1] <= MAX_TRITON_WIDTH
    return small and not sparse and ids.numel() > 0 and on_triton(table, other)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: bool, *args: Any) -> Tensor:
        table, ids, places, positions, ctx.scale, seed, ctx.p = args
        ctx.save_for_backward(ids, positions, seed)
        ctx.sparse, ctx.table_shape, ctx.position_rows = sparse, table.shape, places.shape[0]
        return _embed_forward(*args)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("embed")
        ids, positions, seed = ctx.saved_tensors
        into = None if ctx.sparse else ids
        dtable, dplaces = _embed_backward(
            rows(dout), into, positions, ctx.scale, seed, ctx.p, ctx.table_shape[0], ctx.position_rows
        )
        dtable = _by_rows(ids, dtable, ctx.table_shape) if ctx.sparse else dtable
        return None, dtable, None, dplaces, None, None, None, None


class _GatherDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(x, table, ids)
        ctx.sparse = sparse
        return _dot_forward(x, table, ids)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order("gather_dot")
        x, table, ids = ctx.saved_tensors
        dx, dtable = _dot_backward(rows(dout), x, table, ids, ctx.sparse)
        return dx, _by_rows(ids, dtable, table.shape) if ctx.sparse else dtable, None, None


def _values(ids: Tensor, like: Tensor) -> Tensor:
    """With a gap after each row. torch then adds sparse gradients by joining them, several times faster."""
    return empty(like, ids.numel(), like.shape[1] + 16)[:, :-16]


def _by_rows(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(ids.view(1, -1), values, shape, check_invariants=False)
