"""SASRec and the loop."""

import math

import pytest
import torch

import fastrec
from bench.baseline import PlainSASRec
from fastrec.data.batches import Batches
from fastrec.data.spans import Spans
from fastrec.models.losses import LOSSES
from fastrec.models.sasrec import SASRec
from fastrec.settings import Settings
from fastrec.train.adam import Adam
from fastrec.train.loop import Trainer
from fastrec.train.progress import Reporter
from tests.logs import DEVICES, QUICK, log_of, small_log, spans_of

ROWS = [[1, 2, 3, 4, 5, 6, 7], [8, 9], [3, 1, 4, 1]]


def setup(device="cpu", items=200, **settings):
    settings = Settings(dim=16, heads=2, max_len=5, batch_size=3, **settings)
    batches = Batches(spans_of(ROWS), torch.ones(items, dtype=torch.int64), settings, torch.device(device))
    return SASRec(3, items, settings).to(device), batches, settings


@pytest.mark.parametrize("items", [10, 200])  # a dense and a sparse gradient from the loss
def test_it_is_the_plain_pytorch_model(items):
    model, batches, settings = setup(items=items, dropout=0, loss="bce")
    plain = PlainSASRec(items, settings)
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    for ours, theirs in pairs:
        theirs.data.copy_(ours.data.add_(torch.randn_like(ours) / 10))
    (batch,) = batches.epoch(1)
    lengths = batch[2].diff()
    inputs, targets, negatives = (batch[i].split(lengths.tolist()) for i in (0, 4, 5))
    windows = [torch.cat([a[:1], b]) for a, b in zip(inputs, targets, strict=True)]
    padded = [torch.nn.utils.rnn.pad_sequence(x, batch_first=True) for x in (windows, negatives)]
    losses = model(*batch), plain(*padded, lengths)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_serving_computes_the_last_state_of_training():
    model, batches, _ = setup()
    for weight in model.parameters():
        weight.data.normal_()
    (batch,) = batches.epoch(1)
    inputs = *batch[:3], None
    torch.testing.assert_close(
        model.eval().states(*inputs, last=True), model.states(*inputs)[batch[2][1:] - 1]
    )


def test_an_empty_sequence_has_no_last_token():
    out = fastrec.nn.PackedBlock(8)(torch.randn(3, 8), torch.tensor([0, 0, 3, 3]), last=True)
    assert out.any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_neither_waits_for_the_device_nor_mixes_devices(loss):
    model, batches, _ = setup("meta", loss=loss, separate_output=True, user_embedding=True)
    for batch in batches.epoch(1):
        model(*batch).backward()
    assert all(p.grad.is_meta for p in model.parameters())


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_cuda_step_does_not_synchronise():
    model, batches, _ = setup("cuda")
    optimizer, (batch,) = Adam(model.parameters(), 0.1), batches.epoch(1)
    before = model.items.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(*batch).backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model.items, before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["bce", "softmax", "sampled"])
def test_kernels_and_references_give_the_same_loss_curve(device, loss):
    def curve(backend):
        with fastrec.backend(backend):
            options = QUICK | {"epochs": 8, "dropout": 0.3, "heads": 2, "batch_size": 32, "device": device}
            return fastrec.fit(small_log(), split=None, loss=loss, **options).history.loss.tolist()

    ours = curve("auto")
    assert ours[-1] < 0.9 * ours[0]
    assert ours == pytest.approx(curve("reference"), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"loss": "bce", "separate_output": True},
        {"loss": "gbce", "negatives": 32},
        {
            "loss": "sampled",
            "negatives": 32,
            "sampling": "popularity",
            "row_updates": True,
            "user_embedding": True,
        },
    ],
)
def test_it_learns_the_planted_pattern(device, variant):
    options = QUICK | {"epochs": 15, "dim": 32, "batch_size": 64, "device": device} | variant
    rec = fastrec.fit(small_log(600), **options)
    assert rec.metrics["ndcg@10"] > 0.45 > 0.2 > rec.evaluate(source="popular")["ndcg@10"]
    assert rec.evaluate(negatives=20)["ndcg@10"] > rec.metrics["ndcg@10"]
    assert "orbit-s1e05" in rec.recommend(histories={0: ["orbit-s1e03", "orbit-s1e04"]}, k=3).item_id.tolist()


def test_the_seed_alone_decides_the_model():
    state = torch.get_rng_state()
    runs = [fastrec.fit(small_log(), **QUICK, seed=seed).model.items for seed in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_held_out_events_do_not_reach_training():
    def trained(tail):
        log = log_of({"ann": [0, 1, 2, 3, *tail], "bob": [*range(10), 0, 1]})
        rec = fastrec.fit(log, **QUICK, eval_every=2)  # so that validation has no epoch to choose
        return rec.model.items.tolist(), rec.recommend(histories={"new": []}).to_dict()

    assert trained([4, 5]) == trained([9, 0])


def test_early_stopping_keeps_the_best_epoch():
    model, batches, settings = setup(epochs=50, eval_every=2, patience=4)
    scores, seen = iter([0.1, 0.3, 0.3, math.nan]), []

    def validate():
        seen.append(model.items.clone())
        return {"ndcg@10": next(scores)}

    trainer = Trainer(model, batches, settings, validate, "ndcg@10")
    trainer.run(Reporter())
    assert (len(trainer.history), trainer.at.best_epoch) == (8, 4)
    assert torch.equal(model.items, seen[1]) and not model.training


def test_without_a_split_every_event_trains_for_exactly_the_epochs():
    rec = fastrec.fit(small_log(), split=None, **QUICK | {"epochs": 7, "patience": 1})
    assert (rec.history.epoch.tolist(), rec.metrics) == (list(range(1, 8)), {})
    assert Spans.of(rec.log.events).lengths.sum() == rec.recommend(histories={0: []}, k=999).score.sum()
    with pytest.raises(ValueError, match="none is left to test on"):
        rec.evaluate()


def test_explicit_settings_override_the_preset():
    settings = Settings.resolve("paper", max_len=50)
    assert (settings.dim, settings.max_len, settings.dropout, settings.batch_size) == (50, 50, 0.2, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 10**9}, "dim must be a whole number from 1 to 4,096"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"dropout": math.nan}, "dropout must be a number"),
        ({"heads": 3}, "multiple of heads"),
        ({"dims": 3}, "got 'dims'"),
        ({"preset": "best"}, "preset must be one of"),
        ({"model": "gru"}, "model must be one of"),
        ({"split": "first"}, "split must be .last., a share"),
        ({"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        ({"device": "gpu"}, "device 'gpu' cannot be used"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fastrec.fit(small_log(), **QUICK | options)


@pytest.mark.parametrize(
    ("items", "message"), [([1, 2], "nothing can be held out"), ([1, 2, 3], "no next item")]
)
def test_logs_with_nothing_to_learn_say_so(items, message):
    with pytest.raises(ValueError, match=message):
        fastrec.fit(log_of({"ann": items}), **QUICK)
