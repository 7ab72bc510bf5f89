"""refit=True."""

import pandas as pd
import pytest

import fastrec
from examples.gru import GRU
from fastrec.data.synthetic import binge_log
from tests.logs import QUICK, small_log
from tests.trainings import CASES, assert_same, fit


@pytest.mark.parametrize("case", CASES)
def test_it_keeps_the_metrics_from_before_and_gives_no_new_ones(case, tmp_path):
    tested, refitted = fit(case, out=tmp_path), fit(case, refit=True)
    assert refitted.metrics == tested.metrics and not refitted.recommend(k=2).equals(tested.recommend(k=2))
    assert_same(fit(case, refit=True, out=tmp_path, resume=True), refitted)
    loaded = fastrec.load(tmp_path, "cpu")
    pd.testing.assert_frame_equal(loaded.recommend(k=2), refitted.recommend(k=2))
    for rec in refitted, loaded:
        with pytest.raises(ValueError, match="refitted on its test events"):
            rec.evaluate()
    with pytest.raises(ValueError, match="refit=True, not False"):
        fit(case, out=tmp_path, resume=True)


def test_it_learns_what_only_the_held_out_events_show():
    """Each history ends on two items that occur nowhere else."""
    log = binge_log(300, seasons=2, episodes=10)[["user_id", "item_id"]]
    ends = pd.DataFrame([(u, i) for u in range(300) for i in ("credits", "after")], columns=log.columns)
    options = QUICK | {"epochs": 8, "batch_size": 16, "eval_every": 8}
    runs = [fastrec.fit(pd.concat([log, ends]), **options, refit=refit) for refit in (False, True)]
    best = [rec.recommend(histories={0: ["orbit-s1e01", "credits"]}, k=1).item_id[0] for rec in runs]
    assert best[0] != "after" == best[1]
    assert runs[1].recommend(histories={0: []}, k=2).score.tolist() == [300, 300]


def test_a_module_of_your_own():
    log, options = small_log(50), {name: x for name, x in QUICK.items() if name != "dim"}
    rec = fastrec.fit(log, module := GRU(log.num_items), **options, refit=True)
    assert rec.settings.refit and rec.model.module is module and rec.metrics


def test_the_summary_points_to_it(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    binge_log(50).to_csv("log.csv", index=False)
    train = ["train", "log.csv", "--out", "run", "--dim", "8", "--epochs", "1"]
    _, before, said = command(*train)
    status, after, again = command(*train, "--refit", "--resume")
    assert (status, after) == (0, before) and "--refit --resume" in said and "--refit" not in again
    assert command("evaluate", "run")[0] == 2
