import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import fastrec
from fastrec.ops.dispatch import ISAS


class Preset(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(8, 2)

    def describe(self):
        return "mine"


class OwnForward(nn.Dropout):
    def forward(self, x):
        return x + 1


class OwnBlock(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x * 2


@pytest.fixture(autouse=True)
def kernels():
    with fastrec.backend(ISAS[0]):  # or the layers would hand such small calls to torch
        yield


def encoder(dropout=0.0):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True), 2)


def kinds(model):
    return [type(layer) for layer in model.modules()]


def test_only_classes_change_and_twice_is_once():
    model = encoder()
    model.layers[1].eval()
    layers, parameters, state = (
        list(model.modules()),
        list(model.parameters()),
        copy.deepcopy(model.state_dict()),
    )
    assert fastrec.accelerate(model) is model
    assert list(model.modules()) == layers
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [layer.self_attn.training for layer in model.layers] == [True, False]
    once = kinds(model)
    assert not {nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.Dropout} & set(once)
    with warnings.catch_warnings(action="error"):
        assert kinds(fastrec.accelerate(model)) == once


def test_an_optimiser_from_before_goes_on_as_it_would_have():
    models, x = [model := encoder(), copy.deepcopy(model)], torch.randn(3, 9, 8)
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in range(4):
            if step == 2 and model is models[0]:
                fastrec.accelerate(model)
            optimiser.zero_grad()
            (model(x) - x).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("name", ["", "self_attn", "linear1", "dropout", "norm2", "activation"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_still_run(name, kind):
    layer, calls = nn.TransformerEncoderLayer(8, 2, 16, activation=nn.ReLU()), []
    getattr(layer.get_submodule(name), f"register_{kind}")(lambda *_: calls.append(kind))
    fastrec.accelerate(layer)(torch.randn(5, 2, 8, requires_grad=True)).sum().backward()
    assert calls == [kind]


def test_replaced_sublayers_and_blocks_still_run():
    wrapped, x = nn.TransformerEncoderLayer(8, 2, 16, 0), torch.randn(5, 2, 8)
    wrapped.linear2 = nn.Sequential(wrapped.linear2, nn.Tanh())
    for layer in wrapped, OwnBlock(8, 2, 16, 0):
        expected = layer(x)
        torch.testing.assert_close(fastrec.accelerate(layer)(x), expected)


def test_it_says_what_it_changed_and_what_it_left(capsys):
    patched, normed = nn.Dropout(), nn.MultiheadAttention(8, 2)
    patched.forward = torch.neg
    nn.utils.parametrizations.weight_norm(normed, "in_proj_weight")
    model = nn.Sequential(nn.Dropout(), OwnForward(), patched, normed, fastrec.nn.Dropout(), nn.Dropout1d())
    before = kinds(model)
    fastrec.accelerate(model, verbose=True)
    assert kinds(model)[2:] == before[2:]
    assert capsys.readouterr().err.splitlines() == [
        "0 (Dropout): changed",
        "1 (OwnForward): left, since it has its own forward",
        "2 (Dropout): left, since it has its own forward",
        "3 (ParametrizedMultiheadAttention): left, since torch.nn.utils.parametrize manages its class",
        "4 (Dropout): already accelerated",
    ]


def test_it_warns_when_it_finds_nothing_and_refuses_what_is_no_module():
    with pytest.warns(UserWarning, match="found nothing.*own forward"):
        fastrec.accelerate(nn.Sequential(nn.Linear(2, 2), OwnForward()))
    with pytest.raises(ValueError, match=r"takes a torch\.nn\.Module, got dict"):
        fastrec.accelerate({})


def test_a_subclass_with_torchs_forward_keeps_its_methods_and_pickles():
    layer, x = fastrec.accelerate(Preset()), torch.randn(5, 2, 8)
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert isinstance(twin, Preset) and isinstance(twin, fastrec.nn.MultiheadAttention)
        assert twin.describe() == "mine"
        torch.testing.assert_close(twin(x, x, x), nn.MultiheadAttention.forward(layer, x, x, x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("grad", [False, True])
def test_whole_transformers_with_padding_on_the_right(grad):
    """Without gradients, torch's encoder hands its layers nested tensors."""
    model, x = nn.Transformer(8, 2, 2, 1, 16, batch_first=True).eval(), torch.randn(2, 9, 8)
    hidden = torch.arange(9) > torch.tensor([[3], [8]])
    masks = {"src_key_padding_mask": hidden, "memory_key_padding_mask": hidden}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(4)
    with torch.set_grad_enabled(grad):
        expected = model(x, x[:, :4], **masks)
        torch.testing.assert_close(fastrec.accelerate(model)(x, x[:, :4], **masks), expected)


@pytest.mark.filterwarnings("ignore:.*trace", "ignore::DeprecationWarning")
def test_exporters_see_only_torchs_operators():
    model, x = fastrec.accelerate(encoder()), torch.randn(2, 9, 8)
    assert "fastrec." not in torch.export.export(model, (x,)).graph_module.code
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert "fastrec::" not in str(torch.jit.trace(model, x, check_trace=False).inlined_graph)
