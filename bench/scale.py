"""Several processes: `make processes`. It starts torchrun itself, with one thread in each process."""

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import fastrec
from bench import workloads
from fastrec import storage, team
from fastrec.data.batches import Batches
from fastrec.data.plan import Shard
from fastrec.data.spans import Spans
from fastrec.models.sasrec import SASRec
from fastrec.settings import Settings
from fastrec.train.step import Step

CPU = torch.device("cpu")


def stepper(items: int, users: int, length: int, dim: int) -> tuple[Callable[[], object], SASRec]:
    """Steps of all the processes on `users` random histories each time, and their model."""
    settings = Settings.resolve(None, loss="sampled", row_updates=True, batch_size=users, dim=dim)
    torch.manual_seed(0)
    starts = torch.arange(100 * users) * (length + 1)
    train = Spans(torch.randint(items, (len(starts) * (length + 1),)), starts, starts + length + 1)
    batches, model = Batches(train, torch.ones(items).long(), settings, CPU), SASRec(0, items, settings)
    with team.together(CPU) as crew:
        step, plan = Step(model, settings.lr, False, False), batches.plan(1, 0, Shard(crew.rank, crew.size))
    pieces = zip(batches.build(plan), plan.shares.tolist(), strict=True)
    return lambda: step([next(pieces)]), model


def catalogue() -> bool:
    from tests.worker import traffic

    steppers = {items: stepper(items, 120, 50, 64) for items in (50_000, 5_000_000)}
    seconds: dict[int, list[float]] = {items: [] for items in steppers}
    for _ in range(40):
        for items, (step, _) in steppers.items():
            start = time.perf_counter()
            step()
            seconds[items].append(time.perf_counter() - start)
    small, large = (statistics.median(times) for times in seconds.values())
    sent = [traffic(step)[1][0] for step, _ in steppers.values()]
    with team.together(CPU) as crew:
        equal = len(set(crew.everyones(storage.checksum(steppers[5_000_000][1].parameters())))) == 1
    say(f"a step at 50,000 items: {small * 1e3:.1f} ms, {sent[0]:,} bytes from each process")
    say(
        f"at 5,000,000: {large * 1e3:.1f} ms ({large / small:.2f}x), {sent[1]:,} bytes; equal copies: {equal}"
    )
    return equal and sent[1] <= 1.01 * sent[0] and large <= 1.5 * small


def speed_up(name: str, batch_size: int, **options: object) -> bool:
    """One epoch on ML-1M, in turns. While the first process trains alone, the second sleeps."""
    log, seconds = fastrec.read_log(workloads.sequences("ml-1m")), ([], [])

    def epoch(size: int) -> float:
        given = {"batch_size": batch_size * size, "distributed": size > 1, "split": None, "epochs": 1}
        return fastrec.fit(log, **given, **options, device="cpu", progress=False).history.seconds[0]

    for _ in range(2):
        seconds[0].append(team.Team(dist.group.WORLD).lead(lambda: epoch(1)))
        seconds[1].append(epoch(2))
    one, two = map(statistics.mean, seconds)
    say(f"an ML-1M epoch, {name}: {one:.2f} s on one process, {two:.2f} s on two ({one / two:.2f}x)")
    return one >= 1.7 * two


def say(text: str) -> None:
    if os.environ["RANK"] == "0":
        print(text, flush=True)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        from tests.trainings import torchrun

        raise SystemExit(torchrun(2, "-m", "bench.scale").wait())
    met = catalogue(), speed_up("paper preset", 128, preset="paper", dim=64), speed_up("defaults", 27)
    raise SystemExit(0 if all(met) else "a target was missed")
