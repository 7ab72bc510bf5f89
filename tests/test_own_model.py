"""A user's own module through fit, load and recommend."""

import pytest
import torch
from pandas.testing import assert_frame_equal

import fastrec
from examples import gru
from tests.logs import DEVICES, small_log

OPTIONS = {"max_len": 12, "epochs": 3, "lr": 0.03, "progress": False}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["softmax", "sampled", "bce"])
def test_it_learns_and_is_stored(tmp_path, loss, device):
    log = small_log(400)
    module = gru.GRU(log.num_items)
    module.tied = module.table
    rec = fastrec.fit(log, module, loss=loss, out=tmp_path, device=device, batch_size=16, **OPTIONS)
    assert rec.metrics["ndcg@10"] > 2 * rec.evaluate(source="popular")["ndcg@10"]
    assert rec.model.module is module
    fresh = gru.GRU(log.num_items)
    fresh.tied = fresh.table
    assert_frame_equal(fastrec.load(tmp_path, device, model=fresh).recommend(), rec.recommend())
    assert rec.recommend(3).item_id.tolist() == rec.recommend([3, 4]).item_id.tolist()[:10]
    with pytest.raises(ValueError, match="pass the module itself"):
        fastrec.load(tmp_path)
    with pytest.raises(ValueError, match="does not fit the module"):
        fastrec.load(tmp_path, model=gru.GRU(log.num_items, 8))


class Faulty(gru.GRU):
    def forward(self, items, offsets):
        return self.fault(self.table[items])


@pytest.mark.parametrize(
    ("extra", "fault", "message"),
    [
        (1, None, "`table` must be"),
        (0, lambda x: x[None], "a state for each token"),
        (0, lambda x: x.roll(-1, 0), "later tokens"),
        (0, lambda x: x.cumsum(0), "another sequence"),
    ],
)
def test_a_faulty_module_is_refused(extra, fault, message):
    log = small_log(20)
    module = Faulty(log.num_items + extra)
    module.fault = fault
    with pytest.raises(ValueError, match=message):
        fastrec.fit(log, module, **OPTIONS)


def test_the_example_reports_mean_and_spread(tmp_path, capsys):
    small_log(30).to_parquet(tmp_path / "log")
    with torch.random.fork_rng():
        gru.main(str(tmp_path / "log"))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["hr@10", "mean", "std"]


def test_a_training_that_diverges_leaves_the_module_its_last_good_weights():
    log = small_log()
    module, good = gru.GRU(log.num_items), []

    def spoil(line):
        good.append(module.table.detach().clone())
        module.table.data.fill_(torch.nan)

    with pytest.raises(ValueError, match="stopped being finite"):
        fastrec.fit(log, module, split=None, averaging=False, callback=spoil, device="cpu", **OPTIONS)
    assert module.table.equal(good[0])
