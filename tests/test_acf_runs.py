"""ACF from a log and media to recommendations."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fastrec
from fastrec.data.components import Components
from fastrec.data.synthetic import bait_log
from fastrec.train.loop import Trainer
from tests.logs import DEVICES, small_log
from tests.media import save_backbone, save_video

QUICK = {"dim": 16, "attention_dim": 16, "batch_size": 256, "epochs": 10, "progress": False, "device": "cpu"}


def fit(log, **options):
    return fastrec.fit(log, "acf", **QUICK | options)


def some_components(log):
    return {item: torch.randn(1 + i % 5, 6) for i, item in enumerate(log.items.ids[::2])}


def test_attention_finds_the_component_that_carries_the_signal():
    """One of nine components is marked, and says whether the item is a bait. The others are noise."""
    log = fastrec.read_log(bait_log())
    ids = torch.tensor(log.items.ids)
    x, marked = torch.randn(len(ids), 9, 8), (torch.arange(len(ids)), torch.randint(9, ids.shape))
    x[:, :, 1] *= 2
    x[*marked, 0] += 4.5
    x[*marked, 1] = torch.where(ids < 400, 1.5, -1.5)
    components = dict(zip(ids.tolist(), x, strict=True))
    rec, mean = (
        fit(log, components=components, component_pool=pool, l2=0.01) for pool in ("attention", "mean")
    )
    net = rec.model.over_components
    scores = (net.key(x / rec.model.spread) + net.user(rec.model.users[0])).relu() @ net.weight
    assert (scores.argmax(1) == marked[1]).float().mean() > 0.7  # by chance, a ninth
    assert rec.metrics["hr@10"] > mean.metrics["hr@10"] + 0.05


def test_from_video_files_to_recommendations(tmp_path, command):
    rng, media = np.random.default_rng(0), tmp_path / "clips"
    media.mkdir()
    for item in range(22):  # the last two have no clip
        save_video(media / f"clip{item}.mp4", rng.integers(256, size=(2 + item % 7, 32, 32, 3)))
    (media / "unwatched.mp4").write_bytes((media / "clip0.mp4").read_bytes())
    (media / "broken.mp4").write_bytes(b"no video")
    events = [(user, f"clip{user % 3 * 8 + i}") for user in range(90) for i in rng.permutation(8)[:5]]
    pd.DataFrame(events, columns=["user", "item"]).to_csv(log := str(tmp_path / "log.csv"), index=False)
    file, run = tmp_path / "clips.safetensors", str(tmp_path / "run")

    status, _, errors = command(
        "embed", str(media), "--out", str(file), "--backbone", save_backbone(tmp_path / "net")
    )
    assert status == 0
    assert "could not read 'broken.mp4'" in errors
    options = ["--model", "acf", "--components", str(file), "--epochs", "6"]
    status, metrics, errors = command("train", log, "--out", run, *options)
    assert status == 0
    assert "warning: 1 of 23 component ids match no item of the log" in errors
    file.unlink()
    assert json.loads(command("evaluate", run)[1]) == json.loads(metrics)
    for asked in ["--user", "1"], ["--history", "clip8", "--history", "clip9"]:
        frame = pd.read_csv(io.StringIO(command("recommend", run, "-k", "3", *asked)[1]))
        assert frame.item_id.isin([f"clip{item}" for item in range(8, 16)]).tolist() == [True] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("split", ["last", 0.2, None])
def test_a_run_serves_without_its_components(tmp_path, split, device):
    log = small_log()
    fastrec.write_components(some_components(log), file := tmp_path / "c.safetensors")
    rec = fit(log, components=file, split=split, epochs=2, out=tmp_path / "run", device=device)
    file.unlink()
    loaded, alone = (fastrec.load(tmp_path / name, device) for name in ("run", "run/model.safetensors"))
    histories = {"ann": log.items.ids[:3], "bob": ["unknown"]}
    pd.testing.assert_frame_equal(loaded.recommend(), rec.recommend())
    pd.testing.assert_frame_equal(alone.recommend(histories=histories), rec.recommend(histories=histories))
    assert not split or loaded.evaluate() == rec.metrics


def test_no_test_event_reaches_the_model_or_the_query_that_is_tested():
    frame = small_log().to_frame()
    last, other = ~frame.user_id.duplicated(keep="last"), frame.copy()
    other.loc[last, "item_id"] = np.roll(frame.item_id[last].to_numpy(), 1)
    components = some_components(fastrec.read_log(frame))
    a, b = (fit(log, components=components, epochs=2)._engine for log in (frame, other))
    part = a.parts.held_out(a.parts.test)
    torch.testing.assert_close(a.scorer(part.before, part.users), b.scorer(part.before, part.users))
    assert not torch.allclose(a.trained.private["whole"], b.trained.private["whole"])


def test_an_interrupted_run_leaves_a_model_that_serves(tmp_path, monkeypatch):
    log, train = small_log(), Trainer._train

    def interrupted(self, *rest):
        if self.at.epoch == 2:
            raise KeyboardInterrupt
        return train(self, *rest)

    monkeypatch.setattr(Trainer, "_train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(log, components=some_components(log), out=tmp_path)
    assert len(fastrec.load(tmp_path / "checkpoint").recommend(k=1)) == log.num_users


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"components": {"nothing": [1.0]}}, "no item of the log has components.*'nothing'"),
        ({"components": {"comet-s1e01": [1.0], "comet-s1e02": [1.0, 2.0]}}, "mixed widths"),
        ({"components": {"comet-s1e01": [np.inf]}}, "'comet-s1e01' are not finite"),
        ({"components": np.ones((3, 4))}, "must be a file or"),
        ({"negatives": 1000}, "negatives must be"),
        ({"item_pool": "max"}, "item_pool must be"),
    ],
)
def test_mistakes_are_named(options, text):
    with pytest.raises(ValueError, match=text):
        fit(small_log(), **options)


CAPPED = """
import re, resource, sys, pandas as pd, torch, fastrec, torch._dynamo
torch.set_num_threads(1)
log = fastrec.read_log(pd.DataFrame({"user": list(range(500)) * 8, "item": range(4000)}))
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (150 << 20),) * 2)
fastrec.write_components(((item, torch.full((49, 1024), item % 7.0)) for item in range(4000)), sys.argv[1])
options = {"dim": 8, "attention_dim": 4, "epochs": 1, "batch_size": 500, "device": "cpu"}
print(len(fastrec.fit(log, "acf", None, components=sys.argv[1], **options).recommend(k=1)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_larger_than_the_memory_allowed_is_written_and_trains(tmp_path):
    """400 MB in 150 MB beyond the imports, although the one batch holds every item."""
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, file := tmp_path / "c.safetensors"], capture_output=True, text=True
    )
    file.unlink(missing_ok=True)
    assert done.stdout == "500\n", done.stderr


def test_the_model_file_holds_nothing_made_from_a_history(tmp_path):
    rec = fastrec.fit(bait_log(users=30), "acf", epochs=1, out=tmp_path, progress=False)
    assert {name for name in load_file(tmp_path / "model.safetensors") if "arrays" in name} == {"arrays.new"}
    assert fastrec.load(tmp_path).evaluate() == rec.metrics
    (tmp_path / "queries.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"queries\.safetensors is damaged"):
        fastrec.load(tmp_path)
    fastrec.fit(rec.log, epochs=1, out=tmp_path, overwrite=True, progress=False)
    assert not (tmp_path / "queries.safetensors").exists()


def test_written_ids_and_values_survive_or_are_refused(tmp_path):
    fastrec.write_components(zip(torch.arange(3), torch.ones(3, 2), strict=True), tmp_path / "a.safetensors")
    assert Components.read(tmp_path / "a.safetensors").items.ids.tolist() == [0, 1, 2]
    for given, message in (
        ({b"x": [1.0]}, "text or an integer"),
        ({1: [1e-9]}, "too small"),
        (torch.ones(3, 3), "pairs"),
    ):
        with pytest.raises(ValueError, match=message):
            fastrec.write_components(given, tmp_path / "b.safetensors")
