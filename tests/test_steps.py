"""How a step is worked out changes nothing: in pieces, filled up to one shape, or replayed."""

from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import fastrec
from fastrec import replay
from fastrec.data import batches
from fastrec.data.plan import Shard
from fastrec.engines.sasrec import SASRecEngine
from fastrec.ops.dispatch import HAS_TRITON
from fastrec.settings import Settings
from fastrec.train import adam
from fastrec.train.step import Step
from tests.logs import DEVICES, spans_of
from tests.trainings import CASES, assert_alike, assert_same, calm, fit

NEXT = [case for case in CASES if "model" not in CASES[case]]
# With features, a CPU draws a number for each token, which moves dropout's seeds.
VARIANTS = [
    *((case, calm(case) if case == "features" else {}) for case in NEXT),
    ("sampled", {"skip_seen": True}),
    ("sampled", {"loss": "gbce"}),
]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=40), *[st.integers(1, n) for n in (9, 4, 3)])
def test_the_pieces_make_up_each_batch_and_are_balanced(lengths, batch_size, processes, pieces):
    settings, cpu = Settings(batch_size=batch_size, max_len=20), torch.device("cpu")
    made = batches.Batches(spans_of([[0] * n for n in lengths]), torch.ones(2).long(), settings, cpu)
    plans = [made.plan(1, 0, Shard(rank, processes, pieces)) for rank in range(processes)]
    parts = [
        (*piece, share) for plan in plans for piece, share in zip(plan.pieces(), plan.shares, strict=True)
    ]
    for step, users in made.plan(1).pieces():
        own, tokens = [(rows, share) for at, rows, share in parts if at == step], made.sizes[users].sum()
        assert torch.cat([rows for rows, share in own if share]).equal(users)
        for rows, share in own:
            assert len(rows) and torch.isin(rows, users).all()
            assert not share or share * tokens == pytest.approx(made.sizes[rows].sum())
            assert abs(share - 1 / (processes * pieces)) * tokens <= 20.5


@pytest.mark.parametrize("case", [*NEXT, "acf", "acf by rows"])
def test_accumulation(case):
    assert_alike(fit(case, **calm(case), accumulate=3), fit(case, **calm(case)))


def test_dumns_memory_takes_each_pieces_write():
    pieces, whole = (fit("dumn", accumulate=n).history.loss for n in (3, 1))
    assert pieces.tolist() == pytest.approx(whole.tolist(), rel=0.02)


@pytest.mark.filterwarnings("error:There is a performance drop")  # vmap's, of an operator that it loops over
@pytest.mark.parametrize(("case", "options"), [*VARIANTS, ("sampled", {"accumulate": 2, "dropout": 0.0})])
def test_filler_changes_nothing_and_gives_one_shape(case, options, monkeypatch):
    plain, shapes, learn = fit(case, **options), set(), Step._learn

    def watched(self, batch, share):
        shapes.add(tuple(x.shape for x in batch if isinstance(x, torch.Tensor)))
        return learn(self, batch, share)

    monkeypatch.setattr(SASRecEngine, "fixed", True)
    monkeypatch.setattr(Step, "_learn", watched)
    assert_alike(fit(case, **options, epochs=2), plain)
    assert len(shapes) <= 2  # the budget may rise


def traced(work, device):
    """As a CUDA graph does, it keeps the operators and their buffers, forgets Python, and refuses to wait."""
    done, calls = [], count()
    graph = make_fx(lambda: done.append(result := work()) or result)()
    traced.graphs += 1

    @torch.no_grad()
    def again():
        if next(calls):  # tracing has done the work once
            for kept, new in zip(tree_leaves(done[0]), tree_leaves(graph()), strict=True):
                if torch.is_tensor(kept):
                    kept.data.copy_(new)
        return done[0]

    return again


@pytest.mark.parametrize(("case", "options"), VARIANTS)
def test_a_replayed_step_is_the_same_step(case, options, monkeypatch):
    options = options | {"batch_size": 12, "blocks": 1}
    plain, traced.graphs = fit(case, **options), 0
    monkeypatch.setattr(SASRecEngine, "fixed", True)
    monkeypatch.setattr(replay, "can_capture", lambda device: True)
    monkeypatch.setattr(replay, "capture", traced)
    monkeypatch.setattr(adam, "_merged", adam._summed)
    assert_alike(fit(case, **options), plain)
    assert traced.graphs >= 1


@pytest.mark.skipif("cuda" in DEVICES or not HAS_TRITON, reason="needs Triton's interpreter")
@pytest.mark.parametrize("case", ["bce", "softmax"])
def test_the_interpreter_trains_as_the_cpu_kernels_do(case):
    options = {"size": 5, "split": None, "valid_negatives": None, "epochs": 1, "heads": 1, "batch_size": 3}
    with fastrec.backend("triton"):
        interpreted = fit(case, **options)
    assert interpreted.model.filled
    assert_alike(interpreted, fit(case, **options))


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(("case", "options"), VARIANTS)
def test_filled_batches_reach_the_device_without_waiting(case, options, fits, monkeypatch):
    monkeypatch.setattr(batches, "fits", lambda *_: fits)
    given = {name: x for name, x in (CASES[case] | options).items() if name not in ("progress", "device")}
    made = batches.Batches(
        spans_of([[1, 2, 3], [4, 5]]), torch.ones(9).long(), Settings(**given), torch.device("meta"), True
    )
    (batch,) = made.epoch(1)
    assert made.inputs.values.is_meta == fits
    assert all(x.is_meta for x in tree_leaves(batch))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_follows_float32(case, device):
    half, full = (fit(case, precision=x, device=device).history.loss for x in ("bfloat16", "float32"))
    assert half.tolist() == pytest.approx(full.tolist(), rel=0.02) and not half.equals(full)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(("case", "options"), VARIANTS)
def test_cuda_graphs_train_as_plain_launches_do(case, options, fits, monkeypatch):
    options = options | {"device": "cuda", "precision": "float32", "batch_size": 12}
    monkeypatch.setattr(batches, "fits", lambda *_: fits)
    replayed = fit(case, **options)
    monkeypatch.setattr(SASRecEngine, "fixed", False)
    assert_alike(replayed, fit(case, **options))


@pytest.mark.parametrize("case", ["softmax", "dumn", "acf"])
def test_callers_autocast_changes_nothing(case):
    expected = fit(case)
    with torch.autocast("cpu", torch.bfloat16):
        actual = fit(case)
        assert torch.is_autocast_enabled("cpu")
        recommendations = actual.recommend(actual.log.users.ids[:2])
    assert_same(actual, expected)
    assert recommendations.equals(expected.recommend(expected.log.users.ids[:2]))
