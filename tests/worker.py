"""What each process of tests/test_processes.py does. It leaves its results in the folder that it is given."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fastrec import storage
from tests.trainings import CASES, calm, fit


def traffic(work):
    """The bytes of tensors that this process hands to torch's collectives in gradient exchanges."""
    from fastrec.train import step

    sent, exchange = [], step.exchange

    def counted(*args):
        with (
            patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        ):
            result = exchange(*args)
        tensors = [call.args[1] for call in gathers.call_args_list] + [c.args[0] for c in sums.call_args_list]
        sent.append(sum(x.nbytes for x in tensors))
        return result

    with patch.object(step, "exchange", counted):
        return work(), sent


def main(folder):
    rank, found = int(os.environ["RANK"]), {}
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":  # the second process dies in the second epoch
        from fastrec.train.loop import Trainer

        judge = Trainer._judge

        def dying(self):
            if rank and self.at.epoch == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return judge(self)

        Trainer._judge = dying
    epochs = []
    fit(
        "sampled", epochs=3, out=folder / "restarted", resume=True, checkpoint_every=0, callback=epochs.append
    )
    found["epochs"] = [row["epoch"] for row in epochs]
    fit("sampled", epochs=3, out=folder / "unbroken")

    for case in CASES:
        rec = fit(case, **calm(case), out=folder / case)
        found[case] = storage.checksum(rec.model.state_dict().values()), rec.metrics
    fit("softmax", **calm("softmax"), accumulate=3, out=folder / "accumulated")
    fit("sampled", **calm("sampled"), out=folder / "begun alone", resume=True)

    with pytest.raises(FileExistsError, match="--overwrite"):
        fit("bce", out=folder / "bce")
    with pytest.raises(ValueError, match="process 1 has seed=1, not 0"):
        fit("bce", seed=rank)
    found["alone"] = fit("bce", seed=rank, distributed=False).settings.seed
    if rank:  # nothing outside fit is collective
        rec.evaluate()

    def stop(row):
        if row["step"] == 1:
            os.kill(pids[1], signal.SIGTERM)

    dist.all_gather_object(pids := [0, 0], os.getpid())
    with patch("fastrec.train.loop.LINE_STEPS", 1), pytest.raises(SystemExit):
        fit("bce", batch_size=4, out=folder / "terminated", callback=stop)
    dist.barrier()

    found["traffic"] = [traffic(lambda n=n: catalogue(n))[1] for n in (1000, 100_000)]
    (folder / f"{rank}.json").write_text(json.dumps(found))


def catalogue(items):
    from bench.scale import stepper

    step = stepper(items, users=16, length=8, dim=8)[0]
    return step(), step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
