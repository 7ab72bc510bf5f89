"""out = dropout(softmax(scale q k^T)) v, for each sequence and head.

Forward and dq take a block of queries and walk over the keys; dk and dv take a block of keys and walk over
the queries. So every gradient has one writer: no atomics, no float32 copy, the same sums on every run.
Each walk has two parts, tiles that are wholly visible and tiles on an edge, and only the second pays for
masks. A sequence's programs stride over its blocks, so the grid needs no length from the device.
Scores and the log-sum-exp are in base 2. Under a mask its two terms, the maximum and the log of the sum, are
kept apart: a bias such as -1e9 would swallow the second. A tile that a mask hides is skipped.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.assertions import assert_offsets
from fastrec.kernels.mask import any_seen, biased, load_mask, store_mask
from fastrec.kernels.random import col_key, row_key
from fastrec.kernels.rate import rescale, threshold
from fastrec.kernels.tiles import (
    LOG2E,
    LOWEST,
    Tile,
    as_batch,
    card,
    extent,
    head_of,
    held_size,
    launch_options,
    load,
    precision,
    store,
)

COUNTS = ["sequences", "heads", "q_rows", "k_rows", "tokens", "programs", "bar", "seed"]  # never compiled in
SPARE = 16  # tasks, at most, that clear a batch's filler, which is as long as many sequences


@triton.jit
def _edit(scores: tl.tensor, i: tl.tensor, j: tl.tensor, nq: int, nk: int, CAUSAL: tl.constexpr) -> tl.tensor:
    """Hides the future and the keys past the end, on the edge tiles of queries i and keys j."""
    return tl.where(j <= i + (nk - nq) if CAUSAL else j < nk, scores, -float("inf"))


@triton.jit
def _fade(
    scores: tl.tensor, i: tl.tensor, j: tl.tensor, decay: tl.tensor, head: tl.tensor, heads: int
) -> tl.tensor:
    """Lowers the scores by how far key j lies behind place i."""
    if decay is not None:
        slope = decay * LOG2E * tl.exp2(-8 * (head.to(tl.float32) + 0.5) / heads)
        scores -= slope * (i - j).to(tl.int32).to(tl.float32)
    return scores


@triton.jit
def _drop(keep: tl.tensor, probs: tl.tensor, gain: float) -> tl.tensor:
    # Given a literal zero, the compiler selects after the cast to half precision, and then has to repack.
    return tl.where(keep, probs, gain * 0)


@triton.jit
def _task(
    q_offsets: tl.tensor, k_offsets: tl.tensor, sequences: int, heads: int, q_rows: int, k_rows: int,
    programs: int,
) -> tl.tuple:  # fmt: skip
    """A program's sequence, head and first block, and the extents of their queries and keys.

    A head's programs are neighbours, so they share its rows in L2.
    """
    task, first = tl.program_id(0) // programs, tl.program_id(0) % programs
    s, head = (task // heads).to(tl.int64), (task % heads).to(tl.int64)
    spare = tl.num_programs(0) // (programs * heads) - sequences
    q_start, token, nq = extent(q_offsets, s, sequences, q_rows, spare)
    k_start, _, nk = extent(k_offsets, s, sequences, k_rows, spare)
    return s, head, first, q_start, token, nq, k_start, nk


@triton.jit
def _key_bounds(
    query: int, nq: int, nk: int, M: tl.constexpr, N: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tuple:
    """Where the whole tiles of keys end for a block of queries, and where the edge tiles do."""
    whole, end = nk, nk
    if CAUSAL:
        whole, end = tl.maximum(query + 1 + nk - nq, 0), tl.minimum(query + M + nk - nq, nk)
    return 0, whole // N * N, end


@triton.jit(do_not_specialize=COUNTS)
def attention_fwd_kernel(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Out: tl.tuple, Lse: tl.tensor,
    q_offsets: tl.tensor, k_offsets: tl.tensor, sequences: int, heads: int, q_rows: int, k_rows: int,
    tokens: int, scale: float, seed: tl.tensor, bar: int, gain: float, programs: int, Mask: tl.tuple,
    decay: tl.tensor, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    DOT: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    task = _task(q_offsets, k_offsets, sequences, heads, q_rows, k_rows, programs)
    s, head, first, q_start, token, nq, k_start, nk = task
    nk = tl.where(s < sequences, nk, 0)
    keys, values = head_of(K, s, k_start, head // GROUP), head_of(V, s, k_start, head // GROUP)

    for block in tl.range(first, tl.cdiv(nq, M), programs, disable_licm=True):
        query = (tl.cdiv(nq, M) - 1 - block) * M  # the last queries have most to do, and start first
        i = query + tl.arange(0, M)
        q = load(head_of(Q, s, q_start, head), query, nq, M, WIDTH)
        if seed is not None:
            rows = row_key(tl.load(seed), (token + i) * heads + head)
        # A finite first maximum, so that a masked score less the maximum is never inf - inf.
        top, total = tl.full([M], LOWEST, tl.float32), tl.zeros([M], tl.float32)
        acc = tl.zeros(q.shape, tl.float32)

        bounds = _key_bounds(query, nq, nk, M, N, CAUSAL)
        for EDGE in tl.static_range(2):
            for key in range(bounds[EDGE], bounds[EDGE + 1], N):
                j = key + tl.arange(0, N)
                bias = None if Mask is None else load_mask(Mask, s, head, i[:, None], j[None, :], nq, nk)
                if Mask is None or any_seen(bias):
                    k = load(keys, key, nk if EDGE else None, N, WIDTH)
                    scores = tl.dot(q, k.T, input_precision=DOT) * (scale * LOG2E)
                    scores = _fade(scores, i[:, None] + (nk - nq), j[None, :], decay, head, heads)
                    if Mask is not None:
                        scores = biased(scores, bias)
                    elif EDGE:
                        scores = _edit(scores, i[:, None], j[None, :], nq, nk, CAUSAL)
                    high = tl.maximum(top, tl.max(scores, 1))
                    weights, fade = tl.exp2(scores - high[:, None]), tl.exp2(top - high)
                    top, total = high, total * fade + tl.sum(weights, 1)
                    if seed is not None:
                        weights = _drop(rows[:, None] * col_key(j)[None, :] >= bar, weights, gain)
                    v = load(values, key, nk if EDGE else None, N, WIDTH)
                    acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision=DOT)

        # A query that sees no key gets zeros, and +inf, which makes its probabilities zero in backward.
        blind = total == 0
        total = tl.where(blind, 1.0, total)
        store(head_of(Out, s, q_start, head), query, nq, acc * (gain / total)[:, None], WIDTH)
        if Mask is not None:
            tl.store(Lse + (heads + head) * tokens + token + i, tl.log2(total), i < nq)
        else:
            top += tl.log2(total)
        tl.store(Lse + head * tokens + token + i, tl.where(blind, float("inf"), top), i < nq)


@triton.jit
def _notes(Notes: tl.tensor, at: tl.tensor) -> tl.tensor:
    """A query's lse (both terms), dropout key and delta share 16 bytes: one wide load is much cheaper."""
    return Notes + at[:, None] * 4 + tl.arange(0, 4)[None, :]


# With P the probabilities and D the mask of 0 and 1: dv = gain (D P)^T dout, dq = gain scale dS k and
# dk = gain scale dS^T q, where dS = P (D (dout v^T) - delta) and delta = dout . out / gain.
@triton.jit(do_not_specialize=COUNTS)
def attention_bwd_dq_kernel(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Out: tl.tuple, DOut: tl.tuple, DQ: tl.tuple,
    Lse: tl.tensor, Notes: tl.tensor, DMask: tl.tuple,
    q_offsets: tl.tensor, k_offsets: tl.tensor, sequences: int, heads: int, q_rows: int, k_rows: int,
    tokens: int, scale: float, seed: tl.tensor, bar: int, gain: float, programs: int, Mask: tl.tuple,
    decay: tl.tensor, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    DOT: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the notes for the dk and dv kernel, which would otherwise compute them for every tile."""
    task = _task(q_offsets, k_offsets, sequences, heads, q_rows, k_rows, programs)
    s, head, first, q_start, token, nq, k_start, nk = task
    nk = tl.where(s < sequences, nk, 0)
    keys, values = head_of(K, s, k_start, head // GROUP), head_of(V, s, k_start, head // GROUP)

    for block in tl.range(first, tl.cdiv(nq, M), programs, disable_licm=True):
        query = (tl.cdiv(nq, M) - 1 - block) * M
        i = query + tl.arange(0, M)
        at = head * tokens + token + i
        q = load(head_of(Q, s, q_start, head), query, nq, M, WIDTH)
        dout = load(head_of(DOut, s, q_start, head), query, nq, M, WIDTH)
        out = load(head_of(Out, s, q_start, head), query, nq, M, WIDTH)
        lse = tl.load(Lse + at, i < nq, float("inf"))
        delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1) / tl.maximum(gain, 1.0)
        rows = i if seed is None else row_key(tl.load(seed), (token + i) * heads + head)
        bits = rows.to(tl.float32, bitcast=True)
        rest = bits if Mask is None else tl.load(Lse + (heads + head) * tokens + token + i, i < nq, 0.0)
        notes = tl.join(tl.join(lse, delta), tl.join(bits, rest)).reshape(M, 4)
        tl.store(_notes(Notes, at), notes, (i < nq)[:, None])
        dq = tl.zeros(q.shape, tl.float32)

        bounds = _key_bounds(query, nq, nk, M, N, CAUSAL)
        for EDGE in tl.static_range(2):
            for key in range(bounds[EDGE], bounds[EDGE + 1], N):
                j = key + tl.arange(0, N)
                bias = None if Mask is None else load_mask(Mask, s, head, i[:, None], j[None, :], nq, nk)
                if Mask is None or any_seen(bias):
                    k = load(keys, key, nk if EDGE else None, N, WIDTH)
                    v = load(values, key, nk if EDGE else None, N, WIDTH)
                    scores = tl.dot(q, k.T, input_precision=DOT) * (scale * LOG2E)
                    scores = _fade(scores, i[:, None] + (nk - nq), j[None, :], decay, head, heads)
                    dprobs = tl.dot(dout, v.T, input_precision=DOT)
                    if Mask is not None:
                        scores = biased(scores, bias)
                    elif EDGE:
                        scores = _edit(scores, i[:, None], j[None, :], nq, nk, CAUSAL)
                    if seed is not None:
                        dprobs = tl.where(rows[:, None] * col_key(j)[None, :] >= bar, dprobs, 0.0)
                    scores -= lse[:, None]
                    if Mask is not None:
                        scores -= rest[:, None]
                    dscores = tl.exp2(scores) * (dprobs - delta[:, None])
                    if DMask is not None:
                        store_mask(DMask, s, head, i[:, None], j[None, :], nq, nk, dscores * gain)
                    dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=DOT)
        store(head_of(DQ, s, q_start, head), query, nq, dq * (gain * scale), WIDTH)


@triton.jit(do_not_specialize=COUNTS)
def attention_bwd_dkv_kernel(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, DOut: tl.tuple, DK: tl.tuple, DV: tl.tuple, Notes: tl.tensor,
    q_offsets: tl.tensor, k_offsets: tl.tensor, sequences: int, heads: int, q_rows: int, k_rows: int,
    tokens: int, scale: float, seed: tl.tensor, bar: int, gain: float, programs: int, Mask: tl.tuple,
    decay: tl.tensor, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    DOT: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are keys x queries here, which makes both gradients plain products."""
    task = _task(q_offsets, k_offsets, sequences, heads, q_rows, k_rows, programs)
    s, head, first, q_start, token, nq, k_start, nk = task
    nq = tl.where(s < sequences, nq, 0)
    queries, douts = head_of(Q, s, q_start, head), head_of(DOut, s, q_start, head)
    at = head * tokens + token

    for key in tl.range(first * N, nk, programs * N, disable_licm=True):
        j = key + tl.arange(0, N)
        k = load(head_of(K, s, k_start, head // GROUP), key, nk, N, WIDTH)
        v = load(head_of(V, s, k_start, head // GROUP), key, nk, N, WIDTH)
        cols = col_key(j)
        dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)

        # The edge is the diagonal. Queries past the end need no mask: their q and dout are zero.
        begin = tl.maximum(key + nq - nk, 0) if CAUSAL else 0
        bounds = begin, (begin + tl.cdiv(N, M) * M if CAUSAL else 0), nq
        for WHOLE in tl.static_range(0 if CAUSAL else 1, 2):
            for query in range(bounds[WHOLE], tl.minimum(bounds[WHOLE + 1], nq), M):
                i = query + tl.arange(0, M)
                bias = None if Mask is None else load_mask(Mask, s, head, i[None, :], j[:, None], nq, nk)
                if Mask is None or any_seen(bias):
                    q, dout = load(queries, query, nq, M, WIDTH), load(douts, query, nq, M, WIDTH)
                    scores = tl.dot(k, q.T, input_precision=DOT) * (scale * LOG2E)
                    scores = _fade(scores, i[None, :] + (nk - nq), j[:, None], decay, head, heads)
                    dprobs = tl.dot(v, dout.T, input_precision=DOT)
                    if Mask is not None:
                        scores = biased(scores, bias)
                    elif not WHOLE:
                        scores = _edit(scores, i[None, :], j[:, None], nq, nk, CAUSAL)
                    notes = tl.load(_notes(Notes, at + i), (i < nq)[:, None], 0.0)
                    floats, others = notes.reshape(M, 2, 2).split()
                    lse, delta = floats.split()
                    bits, rest = others.split()
                    scores -= lse[None, :]
                    if Mask is not None:
                        scores -= rest[None, :]
                    probs = tl.exp2(scores)
                    kept = probs
                    if seed is not None:
                        keep = cols[:, None] * bits.to(tl.int32, bitcast=True)[None, :] >= bar
                        kept, dprobs = _drop(keep, probs, gain), tl.where(keep, dprobs, 0.0)
                    dscores = probs * (dprobs - delta[None, :])
                    dv = tl.dot(kept.to(q.dtype), dout, dv, input_precision=DOT)
                    dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=DOT)
        store(head_of(DK, s, k_start, head), key, nk, dk * (gain * scale), WIDTH)
        store(head_of(DV, s, k_start, head), key, nk, dv * gain, WIDTH)


# By (bytes in an element, widest head): forward, dq, dk and dv. bench/gpu/tune.py times the candidates.
TILES = {
    (2, 64): (Tile(64, 64, 4, 3, 168), Tile(64, 32, 4, 3, 168), Tile(32, 64, 4, 3)),
    (2, 128): (Tile(64, 32, 4, 3), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    (2, 256): (Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 16, 4, 1)),
    (4, 64): (Tile(64, 32, 4, 2), Tile(64, 32, 4, 1), Tile(16, 64, 4, 1)),
    (4, 128): (Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 32, 4, 1)),
    (4, 256): (Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 8, 4, 1)),
}


def _launch(
    kernel: Any, tensors: tuple[Tensor, ...], extras: tuple[Any, ...], *options: Any, mask: Tensor | None
) -> None:
    q_offsets, k_offsets, max_len, causal, decay, scale, seed, p = options
    q, k = tensors[:2]
    q_rows, heads, width = q.shape[-3:]
    k_rows, tokens = k.shape[-3], q.shape[:-2].numel()
    size = min(size for size in TILES if size >= (held_size(q), width))
    tile = TILES[size][
        (attention_fwd_kernel, attention_bwd_dq_kernel, attention_bwd_dkv_kernel).index(kernel)
    ]
    settings = launch_options(tile, q)
    if mask is not None:  # its tile needs registers too, and left to itself the assembler may settle for 32
        settings["maxnreg"] = 255
        if (
            kernel is not attention_bwd_dkv_kernel and card(q) != 90
        ):  # only sm_90 keeps an operand out of its registers
            settings["N"] = max(tile.N // 2, 16)
    rows, block = (k_rows, tile.N) if kernel is attention_bwd_dkv_kernel else (q_rows, tile.M)

    sequences = len(q) if q_offsets is None else len(q_offsets) - 1
    tasks = sequences if q_offsets is None else sequences + min(1 + sequences // 4, SPARE)
    if q_offsets is not None:  # a few long sequences must not cost every short one a row of idle programs
        mean = triton.cdiv(rows, max(sequences, 1))
        rows = min(max_len, 8 * mean) if max_len > 0 else 2 * mean
    programs = triton.cdiv(rows, block)
    kernel[(tasks * heads * programs,)](
        *map(as_batch, tensors), *extras,
        q_offsets, k_offsets, sequences, heads, q_rows, k_rows, tokens,
        float(scale), seed, threshold(p), rescale(p), programs, None if mask is None else as_batch(mask),
        decay or None,  # so it must not be annotated as a float, which Triton would hold it to
        WIDTH=width, CAUSAL=causal, DOT=precision(q), GROUP=heads // k.shape[-2], **settings,
    )  # fmt: skip


def attention_forward(q: Tensor, k: Tensor, v: Tensor, *args: Any, mask: Tensor | None = None) -> None:
    *options, out, lse = args
    q_offsets, k_offsets = options[:2]
    if q_offsets is not None:
        assert_offsets(q_offsets, len(q))
        if k_offsets is not q_offsets or len(k) != len(q):
            assert_offsets(k_offsets, len(k))
    _launch(attention_fwd_kernel, (q, k, v, out), (lse,), *options, mask=mask)


def attention_backward(*args: Any, mask: Tensor | None = None, dmask: Tensor | None = None) -> None:
    dout, q, k, v, out, lse, *options, dq, dk, dv = args
    notes = lse.new_empty(q.shape[-2], lse.shape[1], 4)
    extras = (lse, notes, None if dmask is None else as_batch(dmask.zero_()))  # skipped tiles write nothing
    _launch(attention_bwd_dq_kernel, (q, k, v, out, dout, dq), extras, *options, mask=mask)
    _launch(attention_bwd_dkv_kernel, (q, k, v, dout, dk, dv), (notes,), *options, mask=mask)


def _padded(*tensors: Tensor) -> list[Tensor]:
    """From torch's [sequences, heads, length, width]."""
    return [x.transpose(1, 2) for x in tensors]


def _mask(q: Tensor, keep: Tensor | None, bias: Tensor | None) -> Tensor | None:
    mask = bias if keep is None else keep
    return None if mask is None else mask.expand(*q.shape[:3], mask.shape[-1])


def sdpa_forward(*args: Any) -> None:
    q, k, v, keep, bias, causal, *options, out, lse = args
    attention_forward(
        *_padded(q, k, v), None, None, 0, causal, 0.0, *options, *_padded(out), lse, mask=_mask(q, keep, bias)
    )


def sdpa_backward(*args: Any) -> None:
    dout, q, k, v, out, lse, keep, bias, causal, *options, dq, dk, dv, dbias = args
    attention_backward(
        *_padded(dout, q, k, v, out), lse, None, None, 0, causal, 0.0, *options, *_padded(dq, dk, dv),
        mask=_mask(q, keep, bias), dmask=dbias,
    )  # fmt: skip
