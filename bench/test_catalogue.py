"""A training step with the sampled loss, as the catalogue grows."""

import torch

from fastrec.bench.measure import OURS, Result
from fastrec.data.batches import Batches
from fastrec.data.spans import Spans
from fastrec.models.sasrec import SASRec
from fastrec.settings import Settings
from fastrec.train.adam import Adam


def steps(items, row_updates):
    """Twenty steps, each of 100 users with 30 events."""
    settings = Settings(loss="sampled", row_updates=row_updates, batch_size=100)
    values, starts = torch.randint(items, (62_000,)), torch.arange(0, 62_000, 31)
    batches = Batches(
        Spans(values, starts, starts + 31), values.bincount(minlength=items), settings, values.device
    )
    model = SASRec(len(starts), items, settings)
    optimizer = Adam(model.parameters(), settings.lr)

    def run():
        for batch in batches.epoch(1):
            model(*batch).backward()
            optimizer.step()

    return run


def test_cpu(race, record, report):
    rivals = {"10,000 items, dense": steps(10_000, False), "10,000 items, by rows": steps(10_000, True)}
    rivals["1,000,000 items, dense"] = steps(1_000_000, False)
    seconds = {form: time / 20 for form, time in race(steps(1_000_000, True), rivals, rounds=3).items()}
    cases = {
        "SASRec: a sampled step of 3,000 events, 1,000,000 items, by rows": "1,000,000 items, dense",
        "the same, against a small catalogue": "10,000 items, by rows",
    }
    record("models", *(Result.of(c, {form: seconds[form] for form in (OURS, r)}) for c, r in cases.items()))
    report("sampled step, 1,000,000 items", seconds, among="1,000,000")
    assert report("sampled step, 1,000,000 items", seconds, 0.67, among="10,000")
