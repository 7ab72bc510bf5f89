"""The whole model as one kernel, against the model that the other ops compose."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.stateless import _reparametrize_module

from fastrec.models.sasrec import SASRec, ages_of
from fastrec.ops.random import seeded
from fastrec.settings import Settings
from tests.ops.harness import CPU, on, same
from tests.ops.test_block import inputs, offsets_of
from tests.test_torch_features import Recorder

ITEMS = 37
shapes = st.sampled_from([(3, 1, 1, 1), (16, 1, 3, 3), (50, 1, 1, 2), (18, 3, 1, 2), (32, 4, 4, 2)])
batches = st.sampled_from(
    [[1], [5, 0, 17], [0, 0, 200, 190, 0], [200, 3, 90, 0, 130, 60, 41], [7, 1, 12] * 45]
)


def model_of(dim=16, heads=1, expansion=1, blocks=2, **settings):
    model = SASRec(1, ITEMS, Settings(dim=dim, heads=heads, expansion=expansion, blocks=blocks, **settings))
    model.places.data.normal_()
    for block in model.blocks:
        for own, values in zip(block.parameters(), inputs(1, dim, expansion)[1:], strict=True):
            own.data = values
    return model


def batch_of(lengths):
    items, targets, negatives = torch.randint(ITEMS, (3, sum(lengths)))
    ages = torch.cat([ages_of(window) for window in items.split(lengths)])
    return items, ages, offsets_of(lengths), None, targets, negatives, torch.rand(len(items)) < 0.9


def learned(model, batch, share=1.0):
    model.zero_grad()
    with seeded(0, torch.device("cpu")):
        return [model.learn(batch, share), *(w.grad.to_dense() for w in model.parameters())]


def with_weights(model, work):
    def call(*weights):
        with _reparametrize_module(model, dict(zip(names, weights, strict=True))):
            return work(weights)

    names = [name for name, _ in model.named_parameters()]
    return call, *(w.detach() for w in model.parameters())


@on(CPU)
@given(shape=shapes, lengths=batches, sparse=st.booleans(), decay=st.sampled_from([0.0, 1.0]))
@pytest.mark.parametrize("p", [0, 0.3])
def test_a_step(target, shape, lengths, sparse, decay, p):
    model, batch = model_of(*shape, dropout=p, decay=decay), batch_of(lengths)

    def loss(weights):
        model.sparse = sparse
        if (value := model.learn(batch, 0.5)) is None:  # the reference
            model.sparse = False
            return model(*batch) * 0.5
        assert model.items.grad.is_sparse == (sparse or 4 * sum(lengths) < ITEMS)
        return value + sum(((w - w.detach()) * w.grad.to_dense()).sum() for w in weights)

    target.check(*with_weights(model, loss))


@on(CPU)
@given(shape=shapes, lengths=batches, filler=st.sampled_from([0, 9]))
def test_last_states(target, shape, lengths, filler):
    model, (items, ages, *_) = model_of(*shape, decay=1.0).eval(), batch_of([*lengths, filler])
    offsets = offsets_of(lengths) if len(lengths) > 1 else None
    work = torch.no_grad()(lambda _: model.states(items, ages, offsets, None, last=True))
    target.check(*with_weights(model, work))


@pytest.mark.parametrize("heads", [1, 4])
def test_no_result_depends_on_the_thread_count(threads, heads):
    model, batch = model_of(32, heads), batch_of([70, 3, 20] * 20)
    runs = [learned(model, batch) for count in (1, 2, 5) if not threads(count)]
    assert same(runs[0], runs[1]) and same(runs[0], runs[2])


@pytest.mark.parametrize("heads", [1, 4])
@torch.no_grad()
def test_a_state_does_not_depend_on_its_batch(heads):
    model, (items, ages, offsets, *_) = model_of(64, heads).eval(), batch_of([150, 200, 7, 190, 190, 50])
    alone = model.states(items[350:357], ages[350:357], None, None, last=True)
    assert model.states(items, ages, offsets, None, last=True)[2:3].equal(alone)


@pytest.mark.parametrize("order", [(3, 100), (100, 3), (3, 3)])
def test_sparse_and_dense_pieces_add_up(order):
    model, pieces = model_of(dropout=0.0), [batch_of([length]) for length in order]
    plain = copy.deepcopy(model)
    for piece in pieces:
        model.learn(piece, 0.5)
        (plain(*piece) / 2).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.parametrize(
    "settings", [{"loss": "gbce"}, {"separate_output": True}, {"user_embedding": True}, {"max_len": 513}]
)
def test_other_models_are_left_to_autograd(settings):
    assert model_of(**settings).learn(batch_of([4, 5]), 1) is None


@torch.no_grad()
def test_a_changed_model_is_served_as_it_is():
    model, (items, ages, offsets, *_) = model_of().eval(), batch_of([4, 5])
    changes = [
        lambda: model.blocks[1].register_forward_hook(lambda _, inputs, out: out.flip(1)),
        lambda: model.norm.register_parameter("bias", None),
        lambda: setattr(model.blocks[0], "decay", 2.0),
        lambda: setattr(model.places, "data", model.places.T.contiguous().T),
        lambda: model.blocks.append(model.blocks[0]),
        lambda: model.double(),
    ]
    for change, model in zip(changes, [copy.deepcopy(model) for _ in changes], strict=True):
        change()
        expected = model.states(items, ages, offsets, None)[offsets[1:] - 1]
        torch.testing.assert_close(model.states(items, ages, offsets, None, last=True), expected)


def test_the_kernels_pass_opcheck():
    model, batch = model_of(), batch_of([4, 5])
    with Recorder() as recorder, torch.no_grad():
        model.learn(batch, 1)
        model.eval().states(*batch[:4], last=True)
    assert sorted(op.name() for op in recorder.calls) == ["fastrec::sasrec_bce", "fastrec::sasrec_last"]
    for op, args in recorder.calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x + ITEMS, "ids holds"),
        (1, lambda x: x - 1, "positions holds -1"),
        (1, lambda x: x[1:], "ages must have shape"),
        (2, lambda x: x * 2, "offsets must start at 0"),
        (2, lambda x: x // 2, "offsets must end at the last token"),
        (5, lambda x: x + ITEMS, "ids holds"),
        (6, lambda x: x[1:], "real must have shape"),
    ],
)
def test_bad_input_is_named(place, change, message):
    batch = list(batch_of([100] * 9))
    batch[place] = change(batch[place])
    with pytest.raises(ValueError, match=message):
        model_of().learn(batch, 1)
