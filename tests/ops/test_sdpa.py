import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import ops
from fastrec.ops.verify import results
from tests.ops.harness import CPU, FLOAT32, GPU, KERNELS, REFERENCE, on, same

sdpa = ops.scaled_dot_product_attention


def qkv(target, batch=2, heads=2, queries=37, keys=70, width=16, groups=None):
    kv = batch, groups or heads, keys, width
    return [target.randn(batch, heads, queries, width), target.randn(*kv), target.randn(*kv)]


def additive(keep, dtype=torch.float32, low=-torch.inf):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, low)


def assert_as_torch(target, call, *inputs):
    """call(function, *inputs), with its gradients."""
    theirs = results(lambda *x: call(F.scaled_dot_product_attention, *x), inputs)
    torch.testing.assert_close(target.run(lambda *x: call(sdpa, *x), *inputs), theirs, atol=2e-5, rtol=1e-4)


@on(CPU + REFERENCE + GPU)
@given(
    sizes=st.tuples(st.integers(1, 3), st.sampled_from([1, 4]), st.integers(1, 70), st.integers(1, 300)),
    width=st.sampled_from([1, 8, 25]),
    spread=st.lists(st.booleans(), min_size=2, max_size=4),
    share=st.sampled_from([0.02, 0.5, 1]),
    learned=st.booleans(),
)
def test_any_mask_means_what_it_does_in_torch(target, sizes, width, spread, share, learned):
    shape = [1 if one else n for one, n in zip(spread, sizes[-len(spread) :], strict=True)]
    keep, inputs = torch.rand(shape, device=target.device) < share, qkv(target, *sizes, width)
    if learned:
        assert_as_torch(target, lambda f, *x: f(*x), *inputs, additive(keep) + target.randn(*shape))
    else:
        assert_as_torch(target, lambda f, *x: f(*x, keep), *inputs)


@on(FLOAT32 + REFERENCE)
@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((2, 2, 20, 8), (2, 2, 50, 8), {"is_causal": True}),
        ((2, 2, 50, 8), (2, 2, 20, 8), {"is_causal": True}),
        ((2, 6, 20, 8), (2, 2, 20, 8), {"is_causal": True, "enable_gqa": True, "scale": 0.1}),
        ((2, 3, 20, 8), (1, 1, 9, 8), {}),
        ((1, 3, 20, 8), (2, 3, 9, 8), {}),
        ((3, 20, 8), (3, 9, 8), {}),
        ((20, 8), (9, 8), {"scale": 1}),
        ((2, 2, 2, 5, 8), (2, 2, 2, 5, 8), {}),
        ((0, 2, 5, 8), (0, 2, 5, 8), {}),
        ((2, 2, 5, 8), (2, 2, 0, 8), {}),
    ],
)
def test_shapes_and_options_mean_what_they_do_in_torch(target, q, k, options):
    assert_as_torch(
        target, lambda f, *x: f(*x, **options), target.randn(*q), target.randn(*k), target.randn(*k)
    )


@on(KERNELS)
@pytest.mark.parametrize("learned", [False, True])
def test_padding_and_holes_with_dropout_against_float64(target, learned):
    j = torch.arange(200, device=target.device)
    keep = torch.stack([j >= 131, (j < 9) | (j > 150)])[:, None, None] & (j <= 5 * j[:41, None])
    inputs = qkv(target, 2, 2, 41, 200, 25, groups=1)
    if learned:
        bias = target.randn(2, 41, 200)
        target.check(lambda q, k, v, b: sdpa(q, k, v, b.where(keep, -torch.inf), 0.3), *inputs, bias)
    else:
        target.check(lambda *x: sdpa(*x, keep, 0.3), *inputs)


@on(FLOAT32 + REFERENCE)
@pytest.mark.parametrize("kind", [lambda keep: keep, additive], ids=["bool", "float"])
def test_a_query_that_sees_nothing_gives_zeros(target, kind):
    keep = torch.ones(2, 1, 37, 70, dtype=torch.bool, device=target.device)
    keep[0], keep[1, :, 5] = False, False
    out, dq, dk, dv = target.run(lambda *x: sdpa(*x, kind(keep)), *qkv(target))
    assert all(x.isfinite().all() and not x[0].any() for x in (out, dq, dk, dv))
    assert not out[1, :, 5].any() and not dq[1, :, 5].any()


@on(FLOAT32)
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's
def test_a_row_of_very_low_biases_is_a_mean_as_in_torch(target, low):
    keep = torch.rand(37, 70, device=target.device) < 0.5
    keep[3] = False
    assert_as_torch(target, lambda f, *x: f(*x), *qkv(target), additive(keep, low=low))


@on(CPU)
def test_padded_keys_are_never_read(target):
    inputs, keep = qkv(target), (torch.arange(70) >= 11) & (torch.arange(70) < 45)
    before = target.run(lambda *x: sdpa(*x, keep[None]), *inputs)
    for x in inputs[1:]:
        x[:, :, ~keep] = torch.nan
    assert same(target.run(lambda *x: sdpa(*x, keep[None]), *inputs), before)


@on(FLOAT32)
def test_nan_in_a_bias_shows(target):
    bias = target.randn(37, 70)
    bias[2, 3] = torch.nan
    out = target.run(lambda *x: sdpa(*x, bias), *qkv(target))[0]
    assert out.isnan().all(-1).nonzero()[:, 2].unique().tolist() == [2]


@on(FLOAT32)
def test_strided_inputs_masks_and_gradients(target):
    q, k = target.randn(2, 37, 2, 16).transpose(1, 2), target.randn(2, 2, 16, 40).mT
    target.check(lambda q, k, bias: sdpa(q, k, k, bias).sum(2), q, k, target.randn(40, 74).T[::2])


@pytest.mark.parametrize("p", [0, 0.1])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_result_is_laid_out_as_torchs(p, transposed):
    x = torch.randn(2, 9, 3, 8).transpose(1, 2) if transposed else torch.randn(2, 3, 9, 8)
    with fastrec.backend(CPU[0].backend):
        assert sdpa(x, x, x, None, p).stride() == F.scaled_dot_product_attention(x, x, x, None, p).stride()


@on(FLOAT32)
def test_dropout_is_that_of_packed_attention(target):
    inputs = qkv(target, keys=37)
    ours = target.run(lambda *x: sdpa(*x, dropout_p=0.3, is_causal=True), *inputs)

    def padded(*x):
        return ops.attention(*(y.transpose(1, 2) for y in x), None, dropout_p=0.3).transpose(1, 2)

    assert same(ours, target.run(padded, *inputs))


@pytest.mark.parametrize(
    "change",
    [
        {"query": torch.zeros(8)},
        {"query": [1.0]},
        {"key": torch.zeros(2, 4, 5, 7)},
        {"key": torch.zeros(2, 4, 5, 8).half()},
        {"value": torch.zeros(2, 4, 6, 8)},
        {"key": torch.zeros(2, 2, 5, 8), "value": torch.zeros(2, 2, 5, 8)},
        {"key": torch.zeros(2, 3, 5, 8), "value": torch.zeros(2, 3, 5, 8), "enable_gqa": True},
        {"key": torch.zeros(3, 4, 5, 8), "value": torch.zeros(3, 4, 5, 8)},
        dict.fromkeys(["query", "key", "value"], torch.zeros(2, 4, 5, 8).long()),
        {"attn_mask": torch.zeros(5, 6)},
        {"attn_mask": torch.zeros(3, 1, 5, 5)},
        {"attn_mask": torch.zeros(5, 5).long()},
        {"attn_mask": torch.zeros(5, 5).double()},
        {"attn_mask": torch.zeros(5, 5), "is_causal": True},
        dict.fromkeys(["query", "key", "value"], torch.zeros(5, 8)) | {"attn_mask": torch.zeros(1, 5, 5)},
        {"dropout_p": 1.5},
        {"is_causal": 1},
        {"scale": "big"},
    ],
)
def test_wrong_arguments_raise_torchs_error(change):
    x = torch.zeros(2, 4, 5, 8)
    arguments = {"query": x, "key": x, "value": x, "dropout_p": 0.1, **change}
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        F.scaled_dot_product_attention(**arguments)
    with pytest.raises(theirs.type) as ours:
        sdpa(**arguments)
    assert str(ours.value)[-15:] == str(theirs.value)[-15:]


def test_function_transforms_get_torchs_code():
    x = torch.randn(3, 2, 2, 40, 8)
    with fastrec.backend(CPU[0].backend):
        grads = torch.vmap(torch.func.grad(lambda x: sdpa(x, x, x, x[0, 0] @ x[0, 0].T).sum()))(x)
    assert grads.shape == x.shape and grads.isfinite().all()
