"""A DUMN training step at the paper's settings on ML-1M, batching included."""

from copy import deepcopy
from itertools import islice

import torch

from bench import plain_dumn, workloads
from fastrec.bench.measure import Result
from fastrec.train.adam import Adam
from tests.logs import untrained

STEPS = 4


def plain(engine, loss):
    model = deepcopy(engine.model)
    batches = plain_dumn.PaddedBatches(engine.log, engine.settings.max_len, engine.device)
    optimizer = torch.optim.Adam(model.parameters(), engine.settings.lr, fused=True)
    order = iter(
        torch.randperm(engine.log.num_events, device=engine.device).split(engine.settings.batch_size)
    )

    def run():
        for rows in islice(order, STEPS):
            optimizer.zero_grad()
            value, banks = loss(model, *batches.batch(rows))
            value.backward()
            optimizer.step()
            model.memory.banks = banks

    return run


def measure_step_seconds(race, log, device="cpu", **settings):
    engine = untrained(log, "dumn", device, preset="paper", split=None, **settings)
    optimizer, batches = (
        Adam(engine.model.parameters(), engine.settings.lr),
        engine.batches(engine.parts).epoch(1),
    )

    def ours():
        for batch in islice(batches, STEPS):
            engine.model(*batch).backward()
            optimizer.step()

    rivals = {
        "eager": plain(engine, plain_dumn.loss),
        "compiled": plain(engine, torch.compile(plain_dumn.loss)),
    }
    return {form: time / STEPS for form, time in race(ours, rivals, 5, engine.device).items()}


def test_cpu_step(race, record, report):
    seconds = measure_step_seconds(race, workloads.impressions("ml-1m")[0])
    record("models", result := Result.of("DUMN: a step of 512 impressions, paper preset", seconds))
    assert report(result.case, seconds, 4)
