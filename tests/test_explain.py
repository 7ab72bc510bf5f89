"""`explain`: its weights are the ones that the models use, and they can be drawn."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread

import fastrec
from fastrec import ops
from fastrec.data.synthetic import feed_log
from tests.logs import CLICKS, FEEDBACK, QUICK, log_of, small_log


@pytest.fixture(scope="module")
def sasrec():
    return fastrec.fit(small_log(60), **QUICK, heads=2, decay=1.0)


@pytest.fixture(scope="module")
def dumn():
    return fastrec.fit(fastrec.read_log(feed_log(60), **FEEDBACK), "dumn", max_len=8, **CLICKS)


def test_a_blocks_weights_are_those_of_its_attention():
    block, x = fastrec.nn.PackedBlock(8, heads=2, decay=1.0), torch.randn(9, 8)
    qkv = block.qkv(block.attention_norm(x)).view(9, 3, 2, 4)
    mixed = ops.self_attention(qkv, torch.tensor([0, 9]), decay=1.0)
    torch.testing.assert_close(torch.einsum("hij,jhd->ihd", block.weights(x, 4), qkv[:, 2]), mixed[-4:])


def test_sasrec_weighs_the_window(sasrec):
    history = sasrec.log.to_frame().query("user_id == 5").item_id.tolist()
    frame = sasrec.explain(5)
    pd.testing.assert_frame_equal(sasrec.explain(history=["unknown", *history]), frame)
    assert frame.group.unique().tolist() == ["block 1", "block 2"]
    for _, block in frame.groupby("group"):
        assert block.sort_values("position").item_id.tolist() == history[::-1][:12]
        assert block.weight.sum() == pytest.approx(1)


def test_the_average_map_is_the_mean_over_users(sasrec):
    frame = sasrec.explain()
    assert (frame.weight[frame.position < frame["query"]] == 0).all()
    np.testing.assert_allclose(frame.groupby(["group", "query"]).weight.sum(), 1, atol=1e-5)
    each = pd.concat(map(sasrec.explain, range(60))).groupby(["group", "position"]).weight.sum() / 60
    np.testing.assert_allclose(
        frame[frame["query"] == 0].groupby(["group", "position"]).weight.sum(), each, atol=1e-6
    )


def test_dumn_weighs_each_kind_and_its_slots(dumn):
    frame, events = dumn.explain(5), dumn.log.to_frame().query("user_id == 5")
    assert frame.attrs["item"] == dumn.recommend(5, k=1).item_id[0]
    np.testing.assert_allclose(frame.groupby(["part", "group"]).weight.sum(), 1, atol=1e-5)
    for kind, own in ("click", events.click), ("unclick", ~events.click), ("dislike", events.dislike):
        assert frame[frame.group == kind].item_id.dropna().tolist() == events.item_id[own].tolist()[-8:]
    assert not frame.weight.equals(dumn.explain(5, item=events.item_id.iloc[0]).weight)
    assert dumn.explain().groupby(["part", "group"]).size().tolist() == [dumn.settings.slots] * 4


def test_dumns_weights_give_its_interests_and_reads(dumn):
    engine, model = dumn._engine, dumn.model
    example = engine._logged.examples(engine._shown.take(engine.log.events.offsets[1:2] - 1))
    user, item, catalogue, f = model.encode(example)
    for interest, windows, weights in zip(
        model.interests, example.windows, model.pooling(example), strict=True
    ):
        torch.testing.assert_close(
            weights @ interest.attend(catalogue, windows), interest(catalogue, windows, user, item)[0]
        )
    memory = model.memory
    torch.testing.assert_close(memory.narrow(memory.address(f, user) @ memory.banks), memory.read(f, user))


def test_pictures(sasrec, dumn, tmp_path, command):
    dumn.explain(5, out=tmp_path / "dumn.png")
    sasrec.save(tmp_path / "run")
    status, out, _ = command("explain", str(tmp_path / "run"), "--out", str(tmp_path / "map.png"))
    assert not status
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out)).weight, sasrec.explain().weight, atol=1e-6)
    for name in "dumn.png", "map.png":
        assert imread(tmp_path / name).std() > 0.05
    with pytest.raises(FileExistsError):
        sasrec.explain(out=tmp_path / "map.png")


def test_ids_stay_text_in_a_picture(tmp_path):
    rec = fastrec.fit(log_of({"$\\x$": ["$\\bad{$", "<script>", "b"]}), split=None, **QUICK)
    rec.explain("$\\x$", out=tmp_path / "ids.svg")
    assert "<script>" not in (tmp_path / "ids.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "nobody"}, "user nobody is not in the log"),
        ({"history": ["nothing"]}, "no item of the history"),
        ({"user": 1, "history": []}, "not both"),
        ({"user": 1, "item": "nothing"}, "item nothing is not in the log"),
        ({"out": "picture.txt"}, "must end in .png"),
    ],
)
def test_mistakes(dumn, options, message):
    with pytest.raises(ValueError, match=message):
        dumn.explain(**options)
