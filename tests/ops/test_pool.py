import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import ops
from tests.ops.harness import CPU, FLOAT32, KERNELS, REFERENCE, TRITON, on, same


def case(target, lengths, groups=None, width=24, value_width=10, spare=0):
    """A call, whose result has the log weights after the sums where there are any, and its inputs."""
    offsets, rows = F.pad(target.ints(lengths).cumsum(0), (1, 0)), sum(lengths) + spare

    def call(*inputs):
        if groups is not None:
            return ops.attention_pool(*inputs, offsets, groups=target.ints(groups, torch.int32))
        out, logs = ops.attention_pool(*inputs, offsets, log_weights=True)
        assert (logs[rows - spare :] == -torch.inf).all()
        return torch.cat([out.flatten(), logs[: rows - spare].to(out.dtype)])

    shapes = (len(lengths if groups is None else groups), width), (rows, width), (rows, value_width)
    return call, [*(target.randn(*shape) for shape in shapes), target.randn(width) / width**0.5]


def test_reference_is_the_formula():
    call, inputs = case(REFERENCE[0], [3, 0, 5], [2, 0, 1, 2])
    query, key, value, weight = inputs = [x.double() for x in inputs]
    spans = slice(3, 8), slice(0, 3), slice(3, 3), slice(3, 8)
    expected = [
        ((key[j] + q).relu() @ weight).softmax(0) @ value[j] for q, j in zip(query, spans, strict=True)
    ]
    torch.testing.assert_close(call(*inputs), torch.stack(expected))


@on(KERNELS)
@pytest.mark.parametrize("groups", [None, [4, 0, 2, 2, 1, 6, 4]])
def test_lengths_around_the_tiles(target, groups):
    call, inputs = case(target, [1, 0, 49, 7, 65, 16, 33], groups, spare=3)
    target.check(call, *inputs)


@on(FLOAT32)
@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (25, 50), (128, 128), (16, 2048)])
def test_head_widths(target, width, value_width):
    call, inputs = case(target, [9, 3], [1, 0, 0], width, value_width)
    target.check(call, *inputs)


@on(CPU)
@pytest.mark.parametrize(("lengths", "groups"), [([49, 5], [0] * 73 + [1] * 24), ([5000, 1], None)])
def test_many_segments_of_a_group_and_many_rows(target, lengths, groups):
    call, inputs = case(target, lengths, groups)
    target.check(call, *inputs)


@on(CPU)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 40), st.integers(1, 40), st.data()
)
def test_any_shape(target, lengths, width, value_width, data):
    torch.manual_seed(0)
    groups = data.draw(st.none() | st.lists(st.integers(0, len(lengths) - 1), max_size=30))
    call, inputs = case(target, lengths, groups, width, value_width)
    target.check(call, *inputs)


@on(FLOAT32 + REFERENCE)
@pytest.mark.parametrize(("lengths", "groups"), [([], None), ([0, 0], None), ([4], []), ([0, 4], [0, 0])])
def test_empty_gives_zeros(target, lengths, groups):
    call, inputs = case(target, lengths, groups)
    assert not any(x.any() for x in target.run(call, *inputs))


@on(FLOAT32)
def test_any_layout_and_values_without_a_gradient(target):
    query, key, value, weight = (
        target.randn(24, 3).T,
        target.randn(9, 48)[:, :24],
        *target.randn(2, 48)[:, ::2],
    )
    offsets, value = target.ints([0, 4, 4, 9]), value.expand(9, 24) * target.randn(9, 1)

    def call(query, key, weight):
        out, logs = ops.attention_pool(query, key, value.to(key), weight / 5, offsets, log_weights=True)
        return out.sum() + logs.sum()

    target.check(call, query, key, weight)


@on(FLOAT32)
def test_scores_with_a_large_offset_stay_exact(target):
    query, key, value, weight = (
        target.randn(2, 25) * 1e3,
        target.randn(40, 25),
        target.randn(40, 8),
        target.randn(25),
    )
    offsets = target.ints([0, 25, 40])
    target.check(
        lambda q, k, w: ops.attention_pool(q, k, value.to(q), w, offsets, log_weights=True)[1],
        query,
        key,
        weight,
    )


@on(FLOAT32)
def test_huge_scores_stay_finite(target):
    call, (*inputs, weight) = case(target, [20, 3])
    assert all(x.isfinite().all() for x in target.run(call, *inputs, weight * 1e4))


@on(FLOAT32)
@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_shows_in_its_own_segment_only(target, spoiled):
    call, inputs = case(target, [20, 3], [0, 1])
    before = target.run(call, *inputs)
    inputs[spoiled][0, 0] = torch.nan
    after = target.run(call, *inputs)
    assert after[0][0].isnan().any()
    assert same([x[-1] for x in before[:4]], [x[-1] for x in after[:4]])


def test_no_result_depends_on_the_thread_count(threads):
    call, inputs = case(CPU[0], [49] * 300, torch.randint(300, (2000,)).tolist())
    runs = [CPU[0].run(call, *inputs) for count in (1, 2, 5) if not threads(count)]
    assert same(runs[0], runs[1])
    assert same(runs[0], runs[2])


BAD = [
    ([0, 5, 3], [0, 1]),
    ([0, 3, 99], [0, 1]),
    ([-4, 3, 8], [0, 1]),
    ([0, 3, 8], [-1, 0]),
    ([0, 3, 8], [0, 2]),
]


@on(CPU[:1] + REFERENCE + TRITON[:1])
@pytest.mark.parametrize(("offsets", "groups"), BAD)
def test_bad_offsets_and_groups(target, offsets, groups, monkeypatch):
    """The GPU kernels stay inside their tensors even without the assertions."""
    inputs = case(target, [3, 5])[1]

    def call(*inputs):
        return ops.attention_pool(*inputs, target.ints(offsets), groups=target.ints(groups))

    if target in TRITON:
        for assertion in "assert_offsets", "assert_ids":
            monkeypatch.setattr(f"fastrec.kernels.pool.{assertion}", lambda *_: None)
        assert target.run(call, *inputs)[0].isfinite().all()
    else:
        with pytest.raises(ValueError, match=r"offsets must|groups holds"):
            target.run(call, *inputs)


def test_bad_arguments_are_named():
    (q, k, v, w), offsets = case(CPU[0], [3, 5])[1], torch.tensor([0, 3, 8])
    for text, inputs, options in [
        ("query must", (q[:1], k, v, w), {}),
        ("value must", (q, k, v[1:], w), {}),
        ("weight must", (q, k, v, w[1:]), {}),
        ("matrices", (q, k[None], v, w), {}),
        ("one floating dtype", (q, k, v.half(), w), {}),
        ("groups must", (q, k, v, w), {"groups": offsets}),
        ("cannot go with groups", (q, k, v, w), {"groups": offsets[:2], "log_weights": True}),
    ]:
        with pytest.raises(ValueError, match=text):
            ops.attention_pool(*inputs, offsets, **options)


def test_autocast_is_obeyed_and_a_second_derivative_refused():
    call, inputs = case(CPU[0], [3, 5], [1, 0])
    with torch.autocast("cpu", torch.bfloat16):
        assert call(*inputs).dtype == torch.bfloat16
    leaves = [x.requires_grad_() for x in inputs]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(*leaves).sum(), leaves, create_graph=True)
    with fastrec.backend("reference"):
        assert torch.autograd.grad(call(*leaves).sum(), leaves, create_graph=True)[0].requires_grad
