import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec.nn import PackedBlock
from fastrec.ops.block import Options, block
from fastrec.ops.verify import results
from tests.ops.harness import CPU, on, same
from tests.test_torch_features import Recorder

shapes = st.sampled_from([(3, 1, 1), (7, 1, 3), (16, 1, 8), (50, 1, 1), (64, 1, 1), (18, 3, 1), (64, 4, 4)])
batches = st.sampled_from([[1], [5, 0, 17], [0, 49, 1, 150, 0], [200, 3, 90, 130, 60, 41]])


def inputs(tokens, dim, expansion):
    """Hidden units stay well away from zero: there a rounding error would switch a ReLU's gradient."""
    *_, hidden_bias, _, _ = weights = [
        torch.randn(w.shape) / w.shape[-1] ** 0.5 for w in PackedBlock(dim, expansion=expansion).parameters()
    ]
    weights[0] += 1
    hidden_bias.sign_().mul_(2)
    return torch.randn(tokens, dim) + torch.arange(dim) % 2 * 4, *weights


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


@on(CPU)
@given(shape=shapes, lengths=batches, filler=st.sampled_from([0, 9]), decay=st.sampled_from([None, 0.0, 1.0]))
@pytest.mark.parametrize("p", [0, 0.3])
def test_block(target, shape, lengths, filler, decay, p):
    dim, heads, expansion = shape
    options = Options(heads, decay is not None, decay or 0.0, 0.01, 0.1)
    offsets = None if len(lengths) == 1 else offsets_of(lengths)
    given = inputs(sum(lengths) + filler, dim, expansion)
    target.check(lambda x, *weights: block(x, list(weights), offsets, options, p), *given)


@on(CPU)
@given(shape=shapes, lengths=batches, packed=st.booleans(), last=st.booleans(), p=st.sampled_from([0, 0.3]))
def test_without_gradients(target, shape, lengths, packed, last, p):
    dim, heads, expansion = shape
    offsets, options = offsets_of(lengths) if packed else None, Options(heads, True, 1.0, 0.01, 0.1)
    call = torch.no_grad()(lambda x, *weights: block(x, list(weights), offsets, options, p, last=last))
    target.check(call, *inputs(sum(lengths), dim, expansion))


@pytest.mark.parametrize("heads", [1, 4])
def test_no_result_depends_on_the_thread_count(threads, heads):
    offsets, options, given = offsets_of([70] * 30), Options(heads, True, 0.0, 0.01, 0.1), inputs(2100, 64, 1)
    runs = [
        results(lambda x, *weights: block(x, list(weights), offsets, options, 0.2), given)
        for count in (1, 2, 5)
        if not threads(count)
    ]
    assert same(runs[0], runs[1])
    assert same(runs[0], runs[2])


@pytest.mark.parametrize("heads", [1, 4])
@torch.no_grad()
def test_a_sequence_does_not_depend_on_its_batch(heads):
    layer, x = PackedBlock(64, heads), torch.randn(500, 64)
    assert layer(x, offsets_of([3, 7, 490]))[3:10].equal(layer(x[3:10], None))
    assert layer(x, offsets_of([3, 7, 490]), last=True)[1:2].equal(layer(x[3:10], None, last=True))


@pytest.mark.parametrize("grad", [False, True])
def test_the_kernels_pass_opcheck(grad):
    with Recorder() as recorder, torch.set_grad_enabled(grad):
        results(lambda x: PackedBlock(8, dropout=0.2)(x, offsets_of([4, 5])), [torch.randn(9, 8)])
    assert len(recorder.calls) == 1 + grad
    for op, args in recorder.calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_no_tokens():
    layer, x, offsets = PackedBlock(8), torch.zeros(0, 8), offsets_of([0, 0])
    layer(x, offsets).sum().backward()
    assert not any(w.grad.any() for w in layer.parameters())
    for backend in "auto", "reference":
        with torch.no_grad(), fastrec.backend(backend):
            assert layer(x, offsets, last=True).equal(torch.zeros(2, 8))
            assert layer(x, None, last=True).equal(torch.zeros(1, 8))


def test_strided_inputs_and_a_missing_bias():
    layer, x = PackedBlock(8), torch.randn(30, 20)[:, 3:11]
    layer.qkv.weight.data = layer.qkv.weight.data.T.contiguous().T
    for bias in layer.merge.bias, None:
        layer.merge.bias = bias
        with fastrec.backend("reference"):
            expected = results(lambda x: layer(x, None), [x])
        torch.testing.assert_close(results(lambda x: layer(x, None), [x]), expected)


@pytest.mark.parametrize("last", [False, True])
@torch.no_grad()
def test_bad_input_is_named(last):
    with pytest.raises(ValueError, match="offsets must start at 0"):
        PackedBlock(8)(torch.zeros(3, 8), torch.tensor([0, 4]), last=last)
    with pytest.raises(ValueError, match="weight must have shape"):
        PackedBlock(8)(torch.zeros(3, 9), None, last=last)
