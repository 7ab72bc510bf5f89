"""losses = logsumexp(z) - z[target] with z = hidden weight^T + bias, and the gradients of factors . losses.

One kernel takes a block of rows and walks over the items, as attention does with `weight` for both keys and
values; that gives the losses and dhidden. The other takes a block of items, walks over the rows and makes
their logits again for dweight; with few items, several programs share the rows, and their parts are added
up afterwards. There are no atomics. Logits are in base 2.
`Given` logits take the place of z[target], which need not exist.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.assertions import assert_ids
from fastrec.kernels.tiles import LOG2E, Tile, as_matrix, held_size, load, precision, store

COUNTS = ["rows", "items", "count", "ignored"]  # never compiled in
PROGRAMS = 512  # that fill a large GPU


@triton.jit
def _bias(Bias: tl.tensor, j: tl.tensor, items: int) -> tl.tensor:
    """Items past the end get -inf."""
    if Bias is None:
        bias = tl.where(j < items, 0.0, -float("inf"))
    else:
        bias = tl.load(Bias + j, j < items, -float("inf")).to(tl.float32) * LOG2E
    return bias


@triton.jit
def _seen(
    Groups: tl.tensor, Since: tl.tensor, i: tl.tensor, j: tl.tensor, rows: int, items: int, count: int
) -> tl.tensor:
    """Whether row i leaves item j out. `count` is the number of groups."""
    group = tl.load(Groups + i, i < rows, -1)
    return tl.load(Since + group * items + j, (group >= 0) & (group < count) & (j < items), rows) <= i


@triton.jit(do_not_specialize=COUNTS)
def cross_entropy_row_kernel(
    Hidden: tl.tuple, Weight: tl.tuple, Bias: tl.tensor, Given: tl.tensor, Target: tl.tensor,
    Groups: tl.tensor, Since: tl.tensor, Factors: tl.tensor,
    Lse: tl.tensor, Losses: tl.tensor, DHidden: tl.tuple,
    rows: int, items: int, count: int, ignored: tl.int64,
    M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * M
    i = row + tl.arange(0, M)
    hidden, target = load(Hidden, row, rows, M, WIDTH), tl.load(Target + i, i < rows, ignored)
    top, total = tl.full([M], -3e38, tl.float32), tl.zeros([M], tl.float32)
    if Given is not None:
        picked = tl.load(Given + i, i < rows, 0.0).to(tl.float32) * LOG2E
        top, total = picked, total + 1
    mix = tl.zeros(hidden.shape, tl.float32)
    for item in range(0, items, N):
        weight = load(Weight, item, items, N, WIDTH)
        z = tl.dot(hidden, weight.T, input_precision=DOT) * LOG2E
        j = item + tl.arange(0, N)
        z += _bias(Bias, j, items)[None, :]
        if Groups is not None:
            seen = _seen(Groups, Since, i[:, None], j[None, :], rows, items, count)
            z = tl.where(seen & (j[None, :] != target[:, None]), -float("inf"), z)
        if Given is not None:
            z = tl.where(j[None, :] == target[:, None], -float("inf"), z)
        high = tl.maximum(top, tl.max(z, 1))
        exps, fade = tl.exp2(z - high[:, None]), tl.exp2(top - high)
        top, total = high, total * fade + tl.sum(exps, 1)
        if Factors is not None:
            mix = tl.dot(exps.to(weight.dtype), weight, mix * fade[:, None], input_precision=DOT)

    counts = target != ignored
    total = tl.where(counts, total, 1.0)  # an ignored row may have left out every item
    mix /= total[:, None]
    if Given is None:
        exists, d = (target >= 0) & (target < items), tl.arange(0, hidden.shape[1])[None, :]
        chosen = tl.load(Weight[0] + target[:, None] * Weight[1] + d, exists[:, None] & (d < WIDTH), 0.0)
        picked = tl.sum(hidden.to(tl.float32) * chosen.to(tl.float32), 1) * LOG2E
        picked += _bias(Bias, tl.where(exists, target, 0), items)
        mix -= chosen
    tl.store(Losses + i, tl.where(counts, (top - picked + tl.log2(total)) / LOG2E, 0.0), i < rows)
    if Factors is not None:
        factor = tl.where(counts, tl.load(Factors + i, i < rows, 0.0), 0.0)
        store(DHidden, row, rows, mix * factor[:, None], WIDTH)
        tl.store(Lse + i, top + tl.log2(total), i < rows)


@triton.jit(do_not_specialize=COUNTS)
def cross_entropy_item_kernel(
    Hidden: tl.tuple, Weight: tl.tuple, Bias: tl.tensor, Given: tl.tensor, Target: tl.tensor,
    Groups: tl.tensor, Since: tl.tensor, Factors: tl.tensor,
    Lse: tl.tensor, DWeight: tl.tuple, DBias: tl.tensor,
    rows: int, items: int, count: int, ignored: tl.int64,
    M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0) * N
    j = item + tl.arange(0, N)
    weight, bias = load(Weight, item, items, N, WIDTH), _bias(Bias, j, items)
    dweight, dbias = tl.zeros(weight.shape, tl.float32), tl.zeros([N], tl.float32)
    for row in range(tl.program_id(1) * M, rows, tl.num_programs(1) * M):
        i = row + tl.arange(0, M)
        hidden, target = load(Hidden, row, rows, M, WIDTH), tl.load(Target + i, i < rows, ignored)
        factor = tl.where(target != ignored, tl.load(Factors + i, i < rows, 0.0), 0.0)
        z = tl.dot(weight, hidden.T, input_precision=DOT) * LOG2E + bias[:, None]
        probs = tl.exp2(z - tl.load(Lse + i, i < rows, float("inf"))[None, :])
        own = j[:, None] == target.to(tl.int32)[None, :]
        if Groups is not None:
            probs = tl.where(
                _seen(Groups, Since, i[None, :], j[:, None], rows, items, count) & ~own, 0.0, probs
            )
        dz = tl.where(own, probs - 1 if Given is None else 0.0, probs) * factor[None, :]
        dweight = tl.dot(dz.to(hidden.dtype), hidden, dweight, input_precision=DOT)
        if Bias is not None:
            dbias += tl.sum(dz, 1)
    part = tl.program_id(1) * items
    store(DWeight, part + item, part + items, dweight, WIDTH)
    if Bias is not None:
        tl.store(DBias + part + j, dbias, j < items)


# By the bytes in a row, up to: by row, and by item. M counts rows, and N items.
TILES = {
    128: (Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    256: (Tile(64, 32, 4, 2), Tile(16, 64, 4, 2)),
    512: (Tile(32, 32, 4, 1), Tile(16, 32, 4, 1)),
    1024: (Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, given: Tensor | None,
    target: Tensor, groups: Tensor | None, since: Tensor | None, ignored: int, factors: Tensor | None,
    losses: Tensor, total: Tensor | None, part: Tensor | None,
    dhidden: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
) -> None:  # fmt: skip
    (rows, width), items = hidden.shape, len(weight)
    if given is None:
        assert_ids(target, items, ignored)
    if groups is not None and since is not None:
        assert_ids(groups, len(since))
    by_row, by_item = TILES[min(size for size in TILES if size >= width * held_size(hidden))]
    if factors is None and dhidden is not None:
        factors = torch.ones_like(losses)
    matrices = as_matrix(hidden), as_matrix(weight)
    inputs = *matrices, bias, given, target, groups, since, factors, torch.empty_like(losses)
    options = {"rows": rows, "items": items, "ignored": ignored, "WIDTH": width, "DOT": precision(hidden)}
    options["count"] = 0 if since is None else len(since)
    cross_entropy_row_kernel[(triton.cdiv(rows, by_row.M),)](
        *inputs, losses, as_matrix(dhidden), **options, **by_row._asdict()
    )
    if factors is not None:
        blocks = triton.cdiv(items, by_item.N)
        shares = max(min(PROGRAMS // blocks, rows // (4 * by_item.M)), 1)
        parts = [x if x is None or shares == 1 else x.new_empty(shares, *x.shape) for x in (dweight, dbias)]
        cross_entropy_item_kernel[blocks, shares](
            *inputs, as_matrix(parts[0]), parts[1], **options, **by_item._asdict()
        )
        for own, whole in zip(parts, (dweight, dbias), strict=True):
            if own is not None and own is not whole:
                torch.sum(own, 0, out=whole)
    if total is not None:
        torch.sum(losses, 0, out=total)
        if part is not None:
            total *= part.copy_(1 / (target != ignored).sum().clamp(min=1))
