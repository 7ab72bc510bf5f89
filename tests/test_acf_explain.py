"""ACF's `explain`: its weights are the ones that the model uses, and they are drawn on the media."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import fastrec
from tests.logs import log_of
from tests.media import save_backbone, save_video
from tests.test_acf import HISTORIES, setup


@pytest.mark.parametrize("options", [{}, {"component_pool": "mean"}, {"item_pool": "mean"}, {"counts": {}}])
def test_the_weights_give_the_served_score(options):
    engine, x = setup(**options)
    engine.settle()
    rec, model = fastrec.Recommender(engine, {}, None), engine.model.requires_grad_(False)
    frame, u = rec.explain(2, item=7), model.users[2]
    items = frame[frame.part == "items"]
    assert (items.item_id.tolist(), items.position.tolist()) == ([5, 3, 1, 6], [3, 2, 1, 0])
    assert items.weight.sum() == pytest.approx(1)
    score = rec.recommend([2], candidates=[7]).score[0]
    assert items.contribution.sum() + (u @ model.items[7]).item() == pytest.approx(score, abs=1e-5)
    if model.content is None:
        assert len(frame) == 4
        return
    net, ids = model.over_items, items.item_id.tolist()
    shares = [
        torch.tensor(frame.query(f"part == 'components' and item_id == {i}").weight.tolist()) for i in ids
    ]
    xbar = (
        torch.stack([b @ x.get(i, torch.empty(0, 6)) for i, b in zip(ids, shares, strict=True)])
        / model.spread
    )
    hidden = net.user(u) + net.key(torch.cat([model.items, model.auxiliary], 1)[ids]) + model.content(xbar)
    np.testing.assert_allclose(items.weight, (hidden.relu() @ net.weight).softmax(0), atol=1e-5)


def test_it_draws_on_the_media_and_says_what_has_moved(tmp_path, command):
    rng, media, file, run = (
        np.random.default_rng(0),
        *(tmp_path / n for n in ("media", "c.safetensors", "run")),
    )
    media.mkdir()
    for item in 0, 1:
        Image.fromarray(rng.integers(256, size=(60, 40, 3), dtype=np.uint8)).save(media / f"{item}.png")
    save_video(media / "2.mp4", rng.integers(256, size=(5, 32, 32, 3)))
    fastrec.embed(media, file, backbone=save_backbone(tmp_path / "net"), progress=False)
    fastrec.fit(log_of(HISTORIES), "acf", None, run, components=file, epochs=1, progress=False)

    def layers(media=None):
        rec, figure = fastrec.load(run), Figure()
        rec._engine.draw(figure, rec.explain(0), media)
        return [len(axes.images) for axes in figure.axes if axes.images]

    frame = fastrec.load(run).explain(0, out=tmp_path / "a.png")
    assert frame.groupby("group").size().to_dict() == {"history": 4, "regions": 8, "frames": 5}
    assert layers() == [2, 2, 2]
    media = media.rename(tmp_path / "moved")
    assert (layers(), layers(media=media)) == ([1, 1, 1], [2, 2, 2])

    moved = file.rename(tmp_path / "moved.safetensors")
    status, _, errors = command("explain", str(run), "--user", "0")
    assert (status, "no longer at" in errors, "--components" in errors) == (2, True, True)
    options = ["--components", str(moved), "--media", str(media), "--out", str(tmp_path / "b.png")]
    assert command("explain", str(run), "--user", "0", *options)[0] == 0
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()
    rec = fastrec.load(run)
    pd.testing.assert_frame_equal(rec.explain(0, components=moved), frame)
    assert len(rec.explain(history=[7, 3], components=moved, out=tmp_path / "none.png")) == 2
    with pytest.raises(ValueError, match="differ from those"):
        rec.explain(0, components={0: [1.0]})
    with pytest.raises(ValueError, match="a user or a history"):
        rec.explain()
