"""The drop-in layers against torch's."""

import contextlib

import pytest
import torch
from torch import nn

import fastrec
from fastrec.ops.dispatch import ISAS
from tests.calls import case
from tests.ops.harness import CPU, REFERENCE, TRITON, on


@pytest.mark.parametrize("backend", ["auto", ISAS[0], "reference"])
@pytest.mark.parametrize("kind", ["sdpa", "attention", "encoder"])
def test_random_calls_give_torchs_results_and_gradients(kind, backend):
    for seed in range(40):
        call = case(kind, seed, budget=1 << 22)
        for grad in False, True:
            with fastrec.backend(backend):
                ours = call.run(call.ours, grad)
            for a, b in zip(ours, call.run(call.theirs, grad), strict=True):
                allowed = (0.05 if b.dtype == torch.bfloat16 else 1e-4) * max(b.abs().max().item(), 1)
                torch.testing.assert_close(a, b, atol=allowed, rtol=0, msg=lambda s, c=call: f"{c.name}\n{s}")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MultiheadAttention", {}),
        ("MultiheadAttention", {"kdim": 5, "add_bias_kv": True, "bias": False}),
        ("TransformerEncoderLayer", {"dim_feedforward": 8, "norm_first": True}),
    ],
)
def test_a_seed_gives_torchs_state_dict_and_it_loads_both_ways(name, options):
    ours, theirs = (
        torch.manual_seed(1) and getattr(home, name)(8, 2, **options) for home in (fastrec.nn, nn)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


def twins(name, *args, **options):
    ours, theirs = (getattr(home, name)(*args, **options) for home in (fastrec.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("backend", ["auto", ISAS[0]])
def test_unbatched_inputs(batch_first, backend):
    x, memory = torch.randn(9, 8), torch.randn(5, 8)
    masks = {"attn_mask": torch.randn(2, 9, 5), "key_padding_mask": torch.randn(5)}
    with fastrec.backend(backend):
        for options in {"need_weights": False}, {}, {"average_attn_weights": False}:
            layers = twins("MultiheadAttention", 8, 2, batch_first=batch_first)
            torch.testing.assert_close(*(f(x, memory, memory, **masks, **options) for f in layers))
        layers = twins("TransformerEncoderLayer", 8, 2, 16, 0, batch_first=batch_first)
        torch.testing.assert_close(
            *(f(x, torch.ones(9, 9).triu(1).bool(), torch.arange(9) > 6) for f in layers)
        )


def test_options_without_a_kernel_run_torchs_code_with_its_masks():
    x = torch.randn(9, 2, 8)
    layers = twins("MultiheadAttention", 8, 2, 0.5, add_bias_kv=True)
    torch.testing.assert_close(*(torch.manual_seed(0) and f(x, x, x) for f in layers), atol=0, rtol=0)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("length", [3, 80])
def test_a_sequence_of_padding_alone_gives_no_nan(grad, length):
    x, hidden = torch.randn(4, length, 8, requires_grad=True), torch.zeros(4, length, dtype=torch.bool)
    hidden[0] = True
    layer = fastrec.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.set_grad_enabled(grad):
        (out, weights), bare = layer.self_attn(x, x, x, hidden), layer.self_attn(x, x, x, hidden, False)[0]
        total = (out + bare + layer(x, None, hidden)).square().sum()
    assert not weights[0].any() and not out[0].any() and not bare[0].any()
    assert total.isfinite() and (not grad or torch.autograd.grad(total, x)[0].isfinite().all())


@pytest.mark.parametrize("length", [3, 80])
def test_a_bias_means_the_same_in_inference_as_in_training(length):
    """torch's inference kernel reads it as a boolean mask."""
    x, bias = torch.randn(4, length, 8), -(torch.arange(length) - torch.arange(length)[:, None]).abs() / 4
    ours, theirs = twins("TransformerEncoderLayer", 8, 2, 16, 0, batch_first=True)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x, bias), theirs(x, bias))


@on(CPU[:1] + TRITON[:1])
@pytest.mark.parametrize("first", [False, True])
def test_training_with_dropout_against_float64(target, first):
    layer = fastrec.nn.TransformerEncoderLayer(16, 2, 24, 0.2, batch_first=first, norm_first=first)
    layer.to(target.device)
    hidden = torch.arange(20, device=target.device) > target.ints([[19], [4]])

    def call(x):
        return layer.to(x.dtype)(x if first else x.transpose(0, 1), None, hidden)

    target.check(call, target.randn(2, 20, 16))


@on(CPU[:1] + REFERENCE)
@pytest.mark.parametrize("part", ["dropout", "dropout1", "dropout2", "self_attn"])
def test_each_dropout_of_the_encoder_layer_acts_where_torchs_does(target, part):
    layers = twins("TransformerEncoderLayer", 8, 2, 16, 0)
    for layer in layers:
        setattr(getattr(layer, part), "dropout" if part == "self_attn" else "p", 1.0)
    x = torch.randn(9, 2, 8)
    torch.testing.assert_close(*(target.run(f, x)[0] for f in layers))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("shape", [(4, 5), (300, 400), (300, 200, 2)])
def test_dropout_keeps_the_share_the_mean_and_the_layout(shape, inplace):
    layer, leaf = fastrec.nn.Dropout(0.25, inplace), torch.ones(shape, requires_grad=True)
    x = (leaf * 3).transpose(0, 1)
    out = layer(x)
    assert (out is x) == inplace and out.stride() == x.stride()
    assert set(out.unique().tolist()) == {0, 4}
    assert out.mean().item() == pytest.approx(3, abs=7 * x.numel() ** -0.5)
    assert torch.equal(torch.autograd.grad(out.sum(), leaf)[0].transpose(0, 1), out)
    assert layer.eval()(x) is x


@pytest.mark.parametrize(
    "change",
    [
        {"query": torch.zeros(5, 3, 7)},
        {"query": torch.zeros(5, 8)},
        {"query": torch.zeros(5, 3, 8).double()},
        {"key": torch.zeros(4, 3, 8)},
        {"key": torch.zeros(5, 2, 8), "value": torch.zeros(5, 2, 8)},
        {"attn_mask": torch.zeros(1, 5)},
        {"attn_mask": torch.zeros(3, 5, 5)},
        {"attn_mask": torch.zeros(3, 2, 5, 5)},
        {"attn_mask": torch.zeros(5, 5).long()},
        {"attn_mask": torch.zeros(5, 5).double()},
        {"key_padding_mask": torch.zeros(5, 3)},
        {"key_padding_mask": torch.zeros(5)},
        {"is_causal": True},
    ],
)
def test_wrong_arguments_raise_torchs_kind_of_error(change):
    x = torch.zeros(5, 3, 8)
    ours, theirs = twins("MultiheadAttention", 8, 2, 0.1)
    arguments = {"query": x, "key": x, "value": x, "need_weights": False, **change}
    with pytest.raises((AssertionError, RuntimeError)) as error:
        theirs(**arguments)
    with pytest.raises(error.type):
        ours(**arguments)


@pytest.mark.parametrize("autocast", [False, True])
def test_results_have_torchs_dtypes_under_autocast(autocast):
    x, mask = torch.randn(40, 30, 8), torch.randn(40, 40)
    with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
        for ours, theirs in (twins("TransformerEncoderLayer", 8, 2, 16, 1e-9, norm_first=f) for f in (0, 1)):
            torch.testing.assert_close(ours(x, mask), theirs(x, mask), atol=0.05, rtol=0.05)
            for weights in False, True:
                pair = (f.self_attn(x, x, x, None, weights, mask) for f in (ours, theirs))
                torch.testing.assert_close(*pair, atol=0.05, rtol=0.05)
