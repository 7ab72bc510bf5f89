"""Item features for SASRec, and precomputed vectors for it and DUMN."""

import json
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch.utils._python_dispatch import TorchDispatchMode

import fastrec
from fastrec.data.database import write_parquet
from fastrec.data.features import Features
from fastrec.data.synthetic import SHOWS, feed_log
from fastrec.models.described import Content
from fastrec.models.losses import LOSSES
from fastrec.models.sasrec import NextItem
from fastrec.train.adam import Adam
from tests.logs import CLICKS, FEEDBACK, QUICK, untrained

TOPICS, EACH = 6, 10  # Items whose number ends in 0 have no event, so they lie between the others.
CENTRES = np.random.default_rng(0).normal(size=(10, 5))
LONGER = {"epochs": 12, "dropout": 0.1}


def topic_log(users=150, each=EACH):
    """Each user picks six items of one topic."""
    picks = 1 + np.random.default_rng(0).random((users, each - 1)).argsort(1)[:, :6]
    items = picks + each * (np.arange(users) % TOPICS)[:, None]
    return pd.DataFrame({"user_id": np.arange(users).repeat(6), "item_id": items.ravel()})


def table(each=EACH):
    topic = np.arange(TOPICS * each) // each
    columns = {
        "shelf": [f"shelf {t}" for t in topic],
        "tags": [f"a{t // 2}|b{t % 2}" + "|c" * (i % 3 == 1) for i, t in enumerate(topic)],
        "price": topic * 10.5,
        "text": list(100 + 30 * CENTRES[topic]),
    }
    return pd.DataFrame({"item_id": range(len(topic))} | columns)


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit(topic_log(), items=table(), **QUICK, separate_output=True, user_embedding=True)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("shelf", {"loss": "softmax", "skip_seen": True, "row_updates": True}),
        ("tags", {"loss": "sampled", "negatives": 16, "skip_seen": True}),
        ("price", {"loss": "gbce", "negatives": 16, "separate_output": True}),
        ("text", {"loss": "bce", "row_updates": True}),
    ],
)
def test_an_item_without_events_is_recommended_and_counts_in_a_history(column, options):
    rec = fastrec.fit(topic_log(), items=table()[["item_id", column]], **QUICK | LONGER, **options)
    cold = np.arange(TOPICS) * EACH
    assert not rec.model.items[cold].any()
    best = rec.recommend(range(TOPICS), candidates=cold, k=1)
    assert best.item_id.tolist() == cold.tolist()
    assert 20 in rec.recommend(histories={0: [21, 22, 23]}, k=8).item_id.tolist()
    after = rec.recommend(histories={topic: [item] for topic, item in enumerate(cold)}, k=3)
    assert (after.source == "model").all() and (after.item_id // EACH == after.user_id).mean() > 0.8


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("rows", [False, True])
def test_a_step_has_the_loss_and_gradients_of_the_whole_table(loss, rows, monkeypatch):
    monkeypatch.setattr("fastrec.models.described.DENSE_CODES", 0)
    options = {"loss": loss, "row_updates": rows, "negatives": 8, "batch_size": 3, "skip_seen": True}
    engine = untrained(topic_log(each=40), "sasrec", items=table(40), dropout=0, hide_items=0, **options)
    model, batch = engine.model, next(engine.batches(engine.parts).epoch(1))
    for p in (weights := list(model.parameters())):
        p.data += torch.randn_like(p) / 10
    features, vectors = engine.directory("items").entities[1:]
    codes = [model.content.codes[features.row(i)] for i in model.met]
    whole = model.items[model.met] + torch.stack([x.sum(0) / len(x) ** 0.5 for x in codes])
    whole = whole + vectors.values[vectors.starts[model.met]] @ model.content.project
    ours = model(*batch)
    with patch.object(type(model), "_tables", lambda _: [whole]):
        model.sparse = False
        theirs = NextItem.forward(model, *batch)
    torch.testing.assert_close(ours, theirs)
    grads = [torch.autograd.grad(x, weights) for x in (ours, theirs)]
    assert grads[0][0].is_sparse == rows
    torch.testing.assert_close([x.to_dense() for x in grads[0]], grads[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_neither_waits_for_the_device_nor_mixes_devices(loss):
    engine = untrained(topic_log(each=40), "sasrec", items=table(40), loss=loss, negatives=8, batch_size=3)
    engine.model.to("meta")
    engine.model(*next(engine.batches(engine.parts).epoch(1))).backward()
    assert all(p.grad.is_meta for p in engine.model.parameters())


def test_a_sampled_step_makes_no_tensor_of_the_catalogues_size():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if torch.is_tensor(out) and not (out.is_sparse or op.is_view or op._schema.is_mutable):
                sizes.update(out.shape)
            return out

    log = pd.DataFrame({"user_id": np.arange(3000) // 3, "item_id": range(3000)})
    options = {"loss": "sampled", "negatives": 8, "batch_size": 3, "row_updates": True}
    engine, sizes = untrained(log, "sasrec", items=table(500), split=None, **options), set()
    batch, adam = next(engine.batches(engine.parts).epoch(1)), Adam(engine.model.parameters(), 0.1)
    for watch in nullcontext(), Sizes():  # the first step makes Adam's state
        with watch:
            engine.model(*batch).backward()
            adam.step()
    assert 0 < max(sizes) < 1000


def test_items_without_events_are_no_negatives():
    engine = untrained(topic_log(), "sasrec", items=table(), split=None)
    torch.nn.init.zeros_(engine.model.items)
    loss = engine.model(*next(engine.batches(engine.parts).epoch(1)))
    assert loss.item() == pytest.approx(np.log(TOPICS * (EACH - 1)))


def test_serving_keeps_the_table_until_the_weights_change(rec):
    before, weights = rec.recommend([1]), {name: x.clone() for name, x in rec.model.state_dict().items()}
    with patch.object(Content, "forward", side_effect=AssertionError):
        assert_frame_equal(rec.recommend([1]), before)
    rec.model.load_state_dict(weights | {"content.codes": -weights["content.codes"]})
    assert not rec.recommend([1]).score.equals(before.score)
    rec.model.load_state_dict(weights)


def test_a_run_keeps_its_features(rec, tmp_path):
    rec.save(tmp_path)
    loaded, alone, asked = fastrec.load(tmp_path), fastrec.load(tmp_path / "model.safetensors"), {0: [10, 21]}
    assert loaded.features.type.tolist() == ["category", "list", "number", "vector"]
    assert loaded.evaluate() == rec.metrics
    assert_frame_equal(loaded.recommend(), rec.recommend())
    assert_frame_equal(alone.recommend(histories=asked), rec.recommend(histories=asked))
    assert set(alone.explain(history=[10, 21]).item_id) == {10, 21}


def test_the_graph_scores_every_listed_item(rec, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    rec.export(tmp_path / "model.onnx")
    assert json.loads((tmp_path / "model.items.json").read_text()) == list(range(TOPICS * EACH))
    (scores,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"items": np.array([10, 21])})
    expected = rec.recommend(histories={0: [10, 21]}, k=99, exclude_seen=False).sort_values("item_id")
    np.testing.assert_allclose(scores, expected.score, atol=1e-4)


def test_the_command_takes_a_file(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topic_log().to_csv("log.csv", index=False)
    table().replace({"item_id": {0: "=new"}}).to_csv("items.csv", index=False)
    line = "train log.csv --out run --items items.csv --type price=category --epochs 1 --dim 8"
    status, _, errors = command(*line.split())
    assert not status and "vector" in errors
    assert "=new" in command("recommend", "run", "--user", "1", "--candidate", "=new")[1]


def test_the_logs_integer_ids_stay_integers():
    engine = untrained(topic_log(), "sasrec", items=table().astype({"item_id": str}).iloc[5:])
    assert engine.trained.items.ids.tolist() == list(range(1, TOPICS * EACH))


@pytest.mark.parametrize("spell", [list, str, lambda x: ",".join(map(str, x)), lambda x: json.dumps(list(x))])
def test_vectors_are_read_however_they_are_written(spell, tmp_path):
    frame = pd.DataFrame({"text": [*map(spell, CENTRES), None]})
    write_parquet(frame, tmp_path / "items.parquet")
    for source in frame, fastrec.read_table(tmp_path / "items.parquet"):
        centred = np.vstack([CENTRES - CENTRES.mean(0), np.zeros(5)])
        found = Features.learn(source, "items", {}).vectors(source, "")
        np.testing.assert_allclose(found, centred / np.sqrt(CENTRES.var(0).sum()), atol=1e-5)


@pytest.mark.parametrize(
    "cells", [["39,68,7", "39,5,7"], ["1,200.50", "2,100.25"], [[1, 2], [1, 3]], ["7.5|8|9", "7.5"]]
)
def test_lists_and_amounts_are_no_vectors(cells):
    assert Features.learn(pd.DataFrame({"x": cells * 2}), "items", {})[0].type in ("list", "number")


@pytest.mark.parametrize(
    "cells, kind",
    [
        ([[3.0, 7.0], [3.0, np.nan]], "list"),
        (["38.5|39|40", "40|41|42"], "list"),
        (["[0.5, 1.5)", "[1.5, 2.5)"], "category"),
        (["1,200,300.50", "2,100,000.25"], "number"),
        ([[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]], "vector"),
    ],
)
def test_equally_many_floats_need_not_be_a_vector(cells, kind):
    assert Features.learn(pd.DataFrame({"x": cells * 2}), "items", {})[0].type == kind


def test_dumn_knows_a_new_item_by_its_vector(tmp_path):
    log = feed_log(150)
    names = [f"{show}-{clip:02}" for show in SHOWS for clip in range(21)]  # no one has met clip 20
    items = pd.DataFrame({"item_id": names, "text": list(CENTRES.repeat(21, 0))})
    fastrec.fit(fastrec.read_log(log, **FEEDBACK), "dumn", items=items, out=tmp_path, **CLICKS)
    rows, rec = log.drop(columns="time"), fastrec.load(tmp_path)
    found = rec.predict(rows.assign(item_id=rows.item_id.str[:-2] + "20"))
    assert found[rows.clicked].mean() > found[~rows.clicked].mean() + 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"shelf": "list"}}, "which is missing"),
        ({"items": table(), "types": {"colour": "list"}}, "'colour', which is no column"),
        ({"items": table(), "types": {"shelf": "vector"}}, "typed as vectors, but holds 'shelf 0'"),
        ({"items": table()[["item_id"]]}, "has no feature"),
        ({"items": table().assign(item_id=range(900, 960))}, "no id in the table of items"),
        ({"items": table().assign(text=[[0.5, np.inf]] * 60)}, "not finite"),
        (
            {"items": table().assign(text=[[0.5], [1.0, 2.0]] * 30), "types": {"text": "vector"}},
            "has the shape",
        ),
        ({"items": table()[1:2].assign(text=[np.zeros(20_000)])}, "the limit is 16,384"),
    ],
)
def test_bad_tables_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fastrec.fit(topic_log(), **QUICK, **options)
