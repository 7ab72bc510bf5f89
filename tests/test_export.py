"""The ONNX graph against `recommend`, in onnxruntime."""

import json

import numpy as np
import pytest
import torch

import fastrec
from tests.logs import QUICK, small_log

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def test_the_graph_ranks_as_recommend_does(tmp_path, command):
    options = {"heads": 2, "decay": 1.0, "expansion": 2, "user_embedding": True, "separate_output": True}
    rec = fastrec.fit(small_log(), **QUICK, **options, out=tmp_path / "run")
    assert not command("export", str(tmp_path / "run"), "--out", str(tmp_path / "model.onnx"))[0]
    graph = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    assert b".py" not in graph.SerializeToString()
    ids = np.array(json.loads((tmp_path / "model.items.json").read_text()))
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for length in 1, 2, 3, 12, 13, 100:
        rows = np.random.default_rng(length).integers(len(ids), size=length)
        (scores,) = session.run(None, {"items": rows})
        expected, best = (
            rec.recommend(histories={0: ids[rows]}, k=20, exclude_seen=False),
            np.argsort(-scores)[:20],
        )
        assert ids[best].tolist() == expected.item_id.tolist()
        np.testing.assert_allclose(scores[best], expected.score, atol=1e-4)
    with pytest.raises(FileExistsError):
        rec.export(tmp_path / "model.onnx")


def test_training_leaves_nothing_behind_in_the_model(tmp_path):
    rec = fastrec.fit(small_log(), **QUICK, loss="sampled", blocks=1)
    rec.export(tmp_path / "model.onnx")
    (scores,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"items": np.array([3])})
    best = rec.recommend(histories={0: rec.log.items.ids[3:4]}, k=1, exclude_seen=False)
    assert scores.max() == pytest.approx(best.score[0], abs=1e-4)
    rec.model.train().states(torch.tensor([3]), torch.tensor([0]), None, None).sum().backward()
    assert not rec.model.items.grad.is_sparse  # which torch's Adam would refuse
