"""A transformer block: attention, and four layers out = residual + dropout(relu(norm(x) weight^T + bias)).

At these widths a launch costs more than its arithmetic, so a layer is one launch in each direction, and one
more adds up the gradients of all the weights. Weights and the residual stream are float32. The products
take the dtype of what lies between two layers, which is autocast's. Under a norm, a tile holds whole rows.
Each head of qkv and of the attention output, and the hidden layer, may be padded with zero columns.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.attention import attention_backward, attention_forward
from fastrec.kernels.norm import norm, norm_backward
from fastrec.kernels.rate import rescale, threshold
from fastrec.kernels.rows import Sums, dropped, get, own_rows, padded, put
from fastrec.kernels.tiles import Tile, held_size, precision

COUNTS = ["rows", "bar", "seed"]  # never compiled in
QKV, MERGE, HIDDEN, OUTPUT = slice(4), slice(4, 6), slice(6, 10), slice(10, 12)  # among the weights


@triton.jit
def _map_columns(
    columns: tl.tensor, FEATURES: tl.constexpr, GROUP: tl.constexpr, PITCH: tl.constexpr
) -> tl.tuple:
    """Returns the feature that each of `columns` holds, and whether it holds one.

    An activation stores each GROUP features in PITCH columns, of which the last are zero.
    """
    features, is_feature = columns, columns < FEATURES // GROUP * PITCH
    if GROUP != PITCH:
        features = columns // PITCH * GROUP + columns % PITCH
        is_feature &= columns % PITCH < GROUP
    return features, is_feature


@triton.jit(do_not_specialize=COUNTS)
def linear_fwd_kernel(
    X: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    Residual: tl.tensor, Out: tl.tensor, seed: tl.tensor, bar: int, gain: float, eps: float, rows: int,
    RELU: tl.constexpr, INS: tl.constexpr, IN_GROUP: tl.constexpr, IN_PITCH: tl.constexpr,
    OUTS: tl.constexpr, OUT_GROUP: tl.constexpr, OUT_PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes M rows and N output columns."""
    dtype: tl.constexpr = (X if Gain is None else Out).dtype.element_ty
    IN_COLUMNS: tl.constexpr = INS // IN_GROUP * IN_PITCH
    OUT_COLUMNS: tl.constexpr = OUTS // OUT_GROUP * OUT_PITCH
    i, j = own_rows(M), tl.program_id(1) * N + tl.arange(0, N)
    outputs, is_output = _map_columns(j, OUTS, OUT_GROUP, OUT_PITCH)
    y = tl.zeros([M, N], tl.float32)
    for first in range(0, IN_COLUMNS, K):
        d = first + tl.arange(0, K)[None, :]
        inputs, is_input = _map_columns(d, INS, IN_GROUP, IN_PITCH)
        x = get(X, i, d, rows, IN_COLUMNS)
        weight = tl.load(Weight + outputs[:, None] * INS + inputs, is_output[:, None] & is_input, 0.0)
        if Gain is not None:
            x = norm(x, d, Gain, Shift, eps, INS)[0]
        y = tl.dot(x.to(dtype), weight.to(dtype).T, y, input_precision=DOT)
    y += tl.load(Bias + outputs, is_output, 0.0)[None, :]
    if RELU:
        y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
    y = dropped(y, i, outputs[None, :], seed, bar, gain)
    if Residual is not None:
        y += get(Residual, i, j[None, :], rows, OUT_COLUMNS)
    put(Out, i, j[None, :], rows, OUT_COLUMNS, y)


@triton.jit(do_not_specialize=COUNTS)
def linear_bwd_kernel(
    DOut: tl.tensor, ReluOut: tl.tensor, X: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, Weight: tl.tensor,
    Added: tl.tensor, DX: tl.tensor, DGain: tl.tensor, DShift: tl.tensor, DWeight: tl.tensor,
    DBias: tl.tensor, pitch: int, seed: tl.tensor, bar: int, gain: float, eps: float, rows: int,
    INS: tl.constexpr, IN_GROUP: tl.constexpr, IN_PITCH: tl.constexpr,
    OUTS: tl.constexpr, OUT_GROUP: tl.constexpr, OUT_PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes M rows and K input columns. `Added` is the gradient of the residual connection."""
    dtype: tl.constexpr = (X if Gain is None else DOut).dtype.element_ty
    IN_COLUMNS: tl.constexpr = INS // IN_GROUP * IN_PITCH
    OUT_COLUMNS: tl.constexpr = OUTS // OUT_GROUP * OUT_PITCH
    i, d = own_rows(M), tl.program_id(1) * K + tl.arange(0, K)[None, :]
    inputs, is_input = _map_columns(d, INS, IN_GROUP, IN_PITCH)
    x, part = get(X, i, d, rows, IN_COLUMNS), tl.program_id(0).to(tl.int64) * pitch
    if Gain is not None:
        x, unit, inverse = norm(x, d, Gain, Shift, eps, INS)
    x, dx = x.to(dtype), tl.zeros([M, K], tl.float32)
    bias_columns = tl.where(tl.program_id(1) == 0, OUT_COLUMNS, 0)  # One writer for each block of rows.
    for first in range(0, OUT_COLUMNS, N):
        j = first + tl.arange(0, N)
        outputs, is_output = _map_columns(j, OUTS, OUT_GROUP, OUT_PITCH)
        dy = get(DOut, i, j[None, :], rows, OUT_COLUMNS).to(tl.float32)
        dy = dropped(dy, i, outputs[None, :], seed, bar, gain)
        if ReluOut is not None:  # which is also zero where it was dropped
            dy = tl.where(get(ReluOut, i, j[None, :], rows, OUT_COLUMNS) > 0, dy * gain, 0.0)
        tl.store(DBias + part + outputs, tl.sum(dy, 0), is_output & (j < bias_columns))
        dy = dy.to(dtype)
        row_offsets, is_weight = outputs[:, None] * INS, is_output[:, None] & is_input
        weight = tl.load(Weight + row_offsets + inputs, is_weight, 0.0)
        dx = tl.dot(dy, weight.to(dtype), dx, input_precision=DOT)
        tl.store(DWeight + part + row_offsets + inputs, tl.dot(dy.T, x, input_precision=DOT), is_weight)
    if Gain is not None:
        dx = norm_backward(dx, unit, inverse, d, Gain, DGain + part, DShift + part, INS)
        dx += get(Added, i, d, rows, INS)
    put(DX, i, d, rows, IN_COLUMNS, dx)


# By the bytes in a row of the products, up to: forward and backward. M counts rows, and N outputs.
TILES = {
    128: (Tile(64, 64, 4, 1), Tile(128, 64, 8, 1)),
    256: (Tile(64, 32, 4, 1), Tile(64, 32, 8, 1)),
    512: (Tile(32, 32, 4, 1), Tile(32, 16, 8, 1)),
}


def _options(x: Tensor, mixed: Tensor, p: float, backward: bool) -> dict[str, Any]:
    rows, width = len(x), padded(x.shape[1])
    tile = TILES[min(size for size in TILES if size >= width * held_size(mixed))][backward]
    rates = {"bar": threshold(p), "gain": rescale(p)}
    return {"rows": rows, "K": width, "DOT": precision(mixed), **rates, **tile._asdict()}


def _describe_layer(
    weight: Tensor, x: Tensor, out: Tensor, in_groups: int, out_groups: int
) -> dict[str, int]:
    """Returns the kernels' sizes for a layer from `x` to `out`, given the group count of each."""
    outs, ins = weight.shape
    sizes = {"INS": ins, "IN_GROUP": ins // in_groups, "IN_PITCH": x.shape[1] // in_groups}
    return sizes | {"OUTS": outs, "OUT_GROUP": outs // out_groups, "OUT_PITCH": out.shape[1] // out_groups}


def _heads(x: Tensor, parts: int, heads: int, offsets: Tensor | None) -> Sequence[Tensor]:
    """[tokens, parts * dim] as attention's tensors. Without offsets, those are one padded sequence."""
    return (x[None] if offsets is None else x).unflatten(-1, (parts, heads, -1)).unbind(-3)


def _attention(qkv: Tensor, dim: int, *args: Any) -> tuple[Sequence[Tensor], tuple[Any, ...], Sequence[Any]]:
    """-> q, k and v; attention's options; the seeds of the three layers after it"""
    offsets, max_len, heads, causal, decay, _, _, seeds, p = args
    seed, *others = [None] * 4 if seeds is None else seeds.split(1)
    inputs = _heads(qkv, 3, heads, offsets)
    return inputs, (offsets, offsets, max_len, causal, decay, (dim // heads) ** -0.5, seed, p), others


def block_forward(x: Tensor, w: list[Tensor], *args: Any) -> None:
    offsets, _, heads, _, _, eps1, eps2, _, p, _, out, (qkv, mixed, lse, middle, hidden) = args
    options, x = _options(x, mixed, p, False), x.contiguous()
    inputs, attends, seeds = _attention(qkv, x.shape[1], *args[:9])

    def layer(
        own: slice, x: Tensor, out: Tensor, seed: Any,
        residual: Any = None, eps: float = 0.0, relu: bool = False, groups: tuple[int, int] = (1, 1),
    ) -> None:  # fmt: skip
        sizes = _describe_layer(w[own][-2], x, out, *groups)
        linear_fwd_kernel[triton.cdiv(len(x), options["M"]), triton.cdiv(out.shape[1], options["N"])](
            x, *_with_norm(w[own]), residual, out, seed, eps=eps, RELU=relu, **sizes, **options
        )

    layer(QKV, x, qkv, None, eps=eps1, groups=(1, 3 * heads))
    attention_forward(*inputs, *attends, *_heads(mixed, 1, heads, offsets), lse)
    layer(MERGE, mixed, middle, seeds[0], residual=x, groups=(heads, 1))
    layer(HIDDEN, middle, hidden, seeds[1], eps=eps2, relu=True)
    layer(OUTPUT, hidden, out, seeds[2], residual=middle)


def block_backward(dout: Tensor, x: Tensor, w: list[Tensor], kept: list[Tensor], *args: Any) -> None:
    (qkv, mixed, lse, middle, hidden), (offsets, _, heads, _, _, eps1, eps2, _, p, dx, grads) = kept, args
    options, dout, x = _options(x, mixed, p, True), dout.contiguous(), x.contiguous()
    inputs, attends, seeds = _attention(qkv, x.shape[1], *args[:9])
    sums = Sums(grads, triton.cdiv(len(x), options["M"]))
    dqkv, dmixed, dmiddle, dhidden = (y.new_empty(y.shape) for y in (qkv, mixed, middle, hidden))

    def layer(
        own: slice, dout: Tensor, x: Tensor, dx: Tensor,
        seed: Any = None, added: Any = None, eps: float = 0.0, relu_out: Any = None,
        groups: tuple[int, int] = (1, 1),
    ) -> None:  # fmt: skip
        sizes = _describe_layer(w[own][-2], x, dout, *groups)
        linear_bwd_kernel[sums.count, triton.cdiv(x.shape[1], options["K"])](
            dout, relu_out, x, *_with_norm(w[own])[:3], added, dx,
            *_with_norm(sums.parts[own]), sums.pitch, seed, eps=eps, **sizes, **options,
        )  # fmt: skip

    layer(OUTPUT, dout, hidden, dhidden, seeds[2])
    layer(HIDDEN, dhidden, middle, dmiddle, added=dout, eps=eps2, relu_out=hidden)
    layer(MERGE, dmiddle, mixed, dmixed, seeds[0], groups=(heads, 1))
    (dattended,), (attended,) = (_heads(y, 1, heads, offsets) for y in (dmixed, mixed))
    attention_backward(dattended, *inputs, attended, lse, *attends, *_heads(dqkv, 3, heads, offsets))
    layer(QKV, dqkv, x, dx, added=dmiddle, eps=eps1, groups=(1, 3 * heads))
    sums.finish()


def _with_norm(own: Sequence[Tensor]) -> list[Tensor | None]:
    """gain, shift, weight and bias, for a layer with a norm or without."""
    return [None, None, *own][-4:]
