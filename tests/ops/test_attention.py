from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import ops
from tests.ops.harness import CPU, FLOAT32, GPU, KERNELS, REFERENCE, TRITON, on, same


def batch(target, lengths, heads=2, width=16, rest=0):
    offsets = target.ints([0, *accumulate(lengths)])
    return [target.randn(sum(lengths) + rest, heads, width) for _ in range(3)], offsets


def attend(offsets, **options):
    return lambda q, k, v: ops.attention(q, k, v, offsets, **options)


@pytest.mark.parametrize("causal", [True, False])
def test_reference_is_torchs_attention(causal):
    qkv, offsets = batch(REFERENCE[0], [5, 1, 9])
    with fastrec.backend("reference"):
        out = ops.attention(*qkv, offsets, causal=causal)
    for a, b in pairwise(offsets.tolist()):
        expected = F.scaled_dot_product_attention(*(x[a:b].transpose(0, 1) for x in qkv), is_causal=causal)
        torch.testing.assert_close(out[a:b], expected.transpose(0, 1))


@on(KERNELS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("p", [0, 0.3])
def test_lengths_around_the_tiles(target, causal, p):
    qkv, offsets = batch(target, [1, 0, 17, 64, 65, 200, 31], width=64, rest=3)
    target.check(attend(offsets, causal=causal, dropout_p=p), *qkv)


@on(KERNELS)
@pytest.mark.parametrize("width", [1, 25, 50, 128, 200, 256])
def test_head_widths(target, width):
    qkv, offsets = batch(target, [70, 3], heads=2, width=width)
    target.check(attend(offsets, dropout_p=0.2), *qkv)


@on(CPU)
@pytest.mark.parametrize("options", [{"decay": 2.0}, {"causal": False, "dropout_p": 0.3}])
def test_every_pair_of_short_extents(target, options):
    (q, _, _), offsets = batch(target, sorted([*range(8)] * 8), width=25)
    (_, k, v), keys = batch(target, [*range(8)] * 8, width=25)
    target.check(attend(offsets, key_offsets=keys, **options), q, k, v)


@on(CPU + GPU)
@pytest.mark.parametrize("causal", [True, False])
def test_long_sequence(target, causal):
    qkv, offsets = batch(target, [2100], heads=1, width=64)
    target.check(attend(offsets, causal=causal, dropout_p=0.3), *qkv)


@on(FLOAT32)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=1, max_size=3),
    causal=st.booleans(),
    max_len=st.sampled_from([None, 1, 150]),
    scale=st.sampled_from([None, -0.3, 0]),
)
def test_any_query_and_key_extents(target, lengths, causal, max_len, scale):
    (q, _, _), offsets = batch(target, [n for n, _ in lengths], rest=2)
    (_, k, v), keys = batch(target, [n for _, n in lengths], rest=1)
    options = {"causal": causal, "dropout_p": 0.3, "max_len": max_len, "scale": scale}
    target.check(attend(offsets.int(), key_offsets=keys, **options), q, k, v)


@on(FLOAT32)
def test_padded_batch_is_a_packed_one_with_equal_lengths(target):
    qkv = [target.randn(3, 2, 40, 16).transpose(1, 2) for _ in range(3)]
    padded = target.run(attend(None, dropout_p=0.3), *qkv)
    packed = target.run(attend(target.ints([0, 40, 80, 120]), dropout_p=0.3), *(x.flatten(0, 1) for x in qkv))
    assert same([x.flatten(0, 1) for x in padded], packed)
    target.check(attend(None, dropout_p=0.3), qkv[0][:, :7], *qkv[1:])


@on(FLOAT32)
def test_self_attention_on_one_tensor(target):
    qkv, offsets = batch(target, [20, 45], rest=2)
    out, dqkv = target.run(lambda x: ops.self_attention(x, offsets, dropout_p=0.3), torch.stack(qkv, 1))
    assert same([out, *dqkv.unbind(1)], target.run(attend(offsets, dropout_p=0.3), *qkv))


@on(FLOAT32)
def test_strided_inputs_and_gradients(target):
    offsets = target.ints([0, 9, 20, 30, 99])[::2]
    q, k, v = target.randn(16, 2, 99).permute(2, 1, 0), target.randn(198, 2, 32), target.randn(1, 2, 16)
    target.check(attend(offsets), q, k[::2, :, 16:], v.expand(99, 2, 16))
    target.check(lambda x: ops.attention(x, x, x, offsets).sum(), q)


@on(FLOAT32 + REFERENCE)
@pytest.mark.parametrize(("lengths", "rest"), [([], 0), ([], 3), ([0, 0], 0), ([0, 0], 70)])
def test_empty_batches_give_zeros(target, lengths, rest):
    qkv, offsets = batch(target, lengths, rest=rest)
    assert same(target.run(attend(offsets), *qkv), [torch.zeros_like(qkv[0])] * 4)


@on(FLOAT32 + REFERENCE)
def test_other_sequences_and_the_future_change_nothing(target):
    qkv, offsets = batch(target, [10, 40], rest=5)
    before = target.run(attend(offsets, dropout_p=0.3), *qkv)
    for x in qkv:
        x[:10], x[30:50], x[50:] = torch.nan, 1e4, torch.nan
    after = target.run(attend(offsets, dropout_p=0.3), *qkv)
    assert same([x[10:30] for x in after[:2]], [x[10:30] for x in before[:2]])
    assert all(x[10:].isfinite().all() and not x[50:].any() for x in after)


@on(KERNELS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on rows that are never stored
def test_huge_scores_stay_finite(target, sign):
    (q, _, v), offsets = batch(target, [70])
    q = F.normalize(q + 5, dim=-1) * 200
    assert all(x.isfinite().all() for x in target.run(attend(offsets), q, sign * q, v))


@on(FLOAT32)
def test_dropout_of_everything(target):
    qkv, offsets = batch(target, [20])
    assert not any(x.any() for x in target.run(attend(offsets, dropout_p=1), *qkv))


@on(FLOAT32)
def test_calls_heads_and_rows_get_their_own_masks(target):
    q, offsets = target.randn(128, 2, 64) * 0, target.ints([0, 64, 128])
    v = torch.eye(64).repeat(2, 1)[:, None].expand_as(q).to(q)  # so that the output is the mask
    with fastrec.backend(target.backend):
        masks = torch.cat([ops.attention(q, q, v, offsets, causal=False, dropout_p=0.3) > 0 for _ in "ab"])
    assert len(masks.flatten(0, 1).unique(dim=0)) == 512
    assert masks.float().mean().item() == pytest.approx(0.7, abs=0.01)


@on(CPU[:1] + REFERENCE)
@pytest.mark.parametrize("offsets", [[0, 7, 5, 10], [0, 11], [-1, 10], [2, 10]])
def test_bad_offsets_raise_on_a_cpu(target, offsets):
    with pytest.raises(ValueError, match="offsets must start at 0"):
        target.run(attend(target.ints(offsets)), *batch(target, [10])[0])


@on(TRITON[:1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_offsets_stay_inside_the_tensors_without_the_assertion(target, monkeypatch):
    monkeypatch.setattr("fastrec.kernels.attention.assert_offsets", lambda *_: None)
    fenced = target.randn(3, 210, 2, 16)
    fenced[:, :100] = fenced[:, 110:] = torch.nan
    out, *_ = target.run(attend(target.ints([-50, 4, 90, 2**40])), *fenced[:, 100:110])
    assert same([out], target.run(attend(target.ints([0, 4, 10, 10])), *fenced[:, 100:110])[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(10, 16)}, "must have shape"),
        ({"k": torch.zeros(9, 2, 16)}, r"k must have shape \[10, 2, 16\], got \[9, 2, 16\]"),
        ({"v": torch.zeros(10, 2, 8)}, "v must have shape"),
        ({"v": torch.zeros(10, 2, 16).half()}, "one floating dtype"),
        ({"offsets": torch.tensor([0.0, 10])}, "int32 or int64"),
        ({"offsets": torch.tensor([[0, 10]])}, r"\[sequences \+ 1\]"),
        ({"offsets": torch.tensor([0, 10], device="meta")}, "must be on cpu"),
        ({"key_offsets": torch.tensor([0, 5, 10])}, "key_offsets must have shape"),
        ({"offsets": [0, 10]}, "must be a tensor"),
        ({"scale": torch.ones(())}, "scale must be a number"),
        ({"dropout_p": 1.5}, "between 0 and 1"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    x = torch.zeros(10, 2, 16)
    with pytest.raises(ValueError, match=message):
        ops.attention(**{"q": x, "k": x, "v": x, "offsets": torch.tensor([0, 10]), **change})


@on(CPU[:1] + GPU)
def test_seventy_thousand_sequences(target):
    qkv, offsets = batch(target, [2] * 70_000)
    target.check(attend(offsets, dropout_p=0.3), *qkv)


@on(KERNELS)
def test_decay(target):
    offsets, keys = target.ints([0, 1, 40, 40, 190]), target.ints([0, 20, 60, 62, 212])
    inputs = target.randn(190, 3, 16), target.randn(212, 3, 16), target.randn(212, 3, 16)
    target.check(lambda *x: ops.attention(*x, offsets, key_offsets=keys, decay=1.5, dropout_p=0.2), *inputs)


def test_decay_is_a_slope_for_each_head():
    values = torch.tensor([1.0, 0]).view(1, 2, 1, 1).expand(1, 2, 4, 1)
    out = ops.attention(values * 0, values, values, None, decay=2)
    torch.testing.assert_close(out[0, 1, :, 0], (-torch.tensor([1, 1 / 4, 1 / 16, 1 / 64])).sigmoid())
    with pytest.raises(ValueError, match="decay needs causal"):
        ops.attention(values, values, values, None, causal=False, decay=1)
