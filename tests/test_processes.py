"""Two processes under torchrun. Starting them is slow, so one launch does the work of all the tests."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
import torch.distributed as dist

import fastrec
from fastrec import storage, team
from tests.logs import DEVICES
from tests.trainings import CASES, assert_alike, assert_same, calm, fit, torchrun


def test_two_processes(tmp_path, subtests):
    fit("sampled", **calm("sampled"), epochs=1, out=tmp_path / "begun alone")
    options = {"cwd": Path(__file__).parents[1], "stdout": PIPE, "stderr": STDOUT}
    with torchrun(2, "--max-restarts", 1, "-m", "tests.worker", tmp_path, **options) as job:
        try:
            said = job.communicate(timeout=600)[0]
        finally:
            job.terminate()
    assert job.returncode == 0, said
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    def run(name):
        return fastrec.load(tmp_path / name, "cpu")

    for case in CASES:
        with subtests.test("they train what one process does, and their copies are equal", case=case):
            assert_alike(run(case), fit(case, **calm(case)))
            assert first[case] == second[case]
    with subtests.test("accumulation and the number of processes at a resume change nothing"):
        assert_alike(run("accumulated"), run("softmax"))
        assert_alike(run("begun alone"), run("sampled"))
        longer = calm("acf") | {"epochs": 3}
        assert_alike(fit("acf", **longer, out=tmp_path / "acf", resume=True), fit("acf", **longer))
    with subtests.test("a restart goes on where the dead worker left off, and only one process reports"):
        assert (first["epochs"], second["epochs"]) == ([2, 3], [])
        assert_same(run("restarted"), run("unbroken"))
    with subtests.test("a signal to one process stops both, and the first saves"):
        at = storage.read(tmp_path / "terminated/checkpoint/state.safetensors")[1]["state"]["at"]
        assert at["epoch"] == 1 and 1 < at["step"] < 5
    with subtests.test("traffic does not grow with the catalogue"):
        assert sum(first["traffic"][1]) / sum(first["traffic"][0]) == pytest.approx(1, abs=0.03)
    assert (first["alone"], second["alone"]) == (0, 1)


def test_a_roll_call_heeds_no_answer_of_an_earlier_attempt():
    store, names = dist.HashStore(), []
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            early = [pool.submit(team.roll_call, store, rank, 3) for rank in (2, 0)]
            assert not wait(early, timeout=0.2).done
            names.append({team.roll_call(store, 1, 3), *(each.result() for each in early)})
    assert len(names[0]) == len(names[1]) == 1 and names[0] != names[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["sampled", "dumn by rows", "acf"])
def test_it_joins_the_callers_process_group(device, case, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = calm(case) | {"device": device, "precision": "float32"}
    alone = fit(case, **options)
    dist.init_process_group(
        {"cpu": "gloo", "cuda": "nccl"}[device], store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        assert_alike(fit(case, **options, out=tmp_path), alone)
    finally:
        dist.destroy_process_group()


def test_ranks_that_share_a_gpu_are_rejected():
    team.check_distinct_gpus(["a", "b"])
    with pytest.raises(ValueError, match="ranks 1 and 2 use the same GPU"):
        team.check_distinct_gpus(["a", "b", "b"])
