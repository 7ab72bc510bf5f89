"""ACF against its equations, and its batches."""

import pytest
import torch
import torch.nn.functional as F

import fastrec
from fastrec.data import itemsets
from fastrec.data.itemsets import ItemSetBatches
from fastrec.models import acf
from fastrec.settings import Settings
from tests.logs import DEVICES, log_of, rows_of, spans_of, untrained

HISTORIES = {0: [0, 1, 2, 3], 1: [4], 2: [3, 5, 3, 1, 6], 3: [2, 7]}
COUNTS = {0: 3, 1: 1, 3: 11, 4: 2, 6: 5}  # the other items have no components


def setup(counts=COUNTS, device="cpu", **options):
    """An engine with weights far from their start, and the components."""
    x = {item: 3 * torch.randn(count, 6) for item, count in counts.items()}
    options = {"dim": 5, "attention_dim": 7, "batch_size": 4, "hide_users": 0.4} | options
    engine = untrained(log_of(HISTORIES), "acf", device, split=None, components=x or None, **options)
    for weight in engine.model.parameters():
        torch.nn.init.normal_(weight, std=0.7)
    return engine, x


def literal_query(model, x, u, history):
    """u + sum_l a_l p_l, an item and a component at a time."""
    scores, top, low = [], model.over_items, model.over_components
    for item in history:
        if top is None:
            scores.append(u.new_zeros(()))
            continue
        w1v, w1p = top.key.weight.chunk(2, 1)
        hidden = top.user.weight @ u + w1v @ model.items[item] + w1p @ model.auxiliary[item] + top.user.bias
        if item in x:
            own = list(x[item].to(u) / model.spread)
            b = [
                low.weight @ (low.user.weight @ u + low.key.weight @ m + low.user.bias).relu()
                if low
                else u[0] * 0
                for m in own
            ]
            xbar = sum(share * m for share, m in zip(torch.stack(b).softmax(0), own, strict=True))
            hidden = hidden + model.content.weight @ xbar
        scores.append(top.weight @ hidden.relu())
    shares = torch.stack(scores).softmax(0) if scores else []
    return u + sum(a * model.auxiliary[item] for a, item in zip(shares, history, strict=True))


def literal_loss(model, x, batch, negatives, weights, known):
    terms, v, p = [], model.items, model.auxiliary
    for user, is_known in zip(batch.users.tolist(), known, strict=True):
        u, history = model.users[user] * is_known, sorted(set(HISTORIES[user]))
        for j in history:
            rest = [item for item in history if item != j or not model.settings.leave_out]
            query = literal_query(model, x, u, rest)
            gap = query @ v[j] - max(query @ v[k] for k in negatives[len(terms)])
            terms.append(-F.logsigmoid(gap) + model.settings.l2 * (u @ u + v[j] @ v[j] + p[j] @ p[j]))
    return (torch.stack(terms) * weights).mean()


def with_gradients(model, loss):
    return loss, [grad.to_dense() for grad in torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"counts": dict.fromkeys(range(8), 4)},
        {"counts": {}},
        {"leave_out": False, "negatives": 1},
        {"component_pool": "mean"},
        {"item_pool": "mean"},
        {"row_updates": True},
    ],
)
def test_loss_and_gradients_equal_the_equations(options):
    engine, x = setup(**options)
    (batch,), model = engine.batches(engine.parts).epoch(1), engine.model
    single = with_gradients(model, model(*batch))
    expected = with_gradients(model.double(), literal_loss(model, x, *batch))
    torch.testing.assert_close(with_gradients(model, model(*batch)), expected, atol=1e-12, rtol=1e-10)
    torch.testing.assert_close(single, expected, atol=1e-4, rtol=1e-3, check_dtype=False)  # the kernels


@pytest.mark.parametrize("options", [{}, {"component_pool": "mean"}, {"item_pool": "mean"}])
def test_served_scores_equal_the_equations(options):
    engine, x = setup(**options)
    engine.settle()
    rec, model = fastrec.Recommender(engine, {}, None), engine.model
    for frame, users in (
        (rec.recommend(exclude_seen=False), model.users),
        (rec.recommend(histories=HISTORIES, exclude_seen=False), model.users * 0),
    ):
        queries = [literal_query(model, x, users[user], set(items)) for user, items in HISTORIES.items()]
        served = torch.tensor(frame.pivot(index="user_id", columns="item_id", values="score").to_numpy())
        torch.testing.assert_close(served, torch.stack(queries) @ model.items.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("held", [0, 100, acf.HELD])
def test_parts_and_recomputing_change_nothing(monkeypatch, held):
    engine, _ = setup()

    def step():
        (batch,) = engine.batches(engine.parts).epoch(1)
        return len(batch[0].parts), with_gradients(engine.model, engine.model(*batch))

    whole = step()
    monkeypatch.setattr(itemsets, "CHUNK", 20)
    monkeypatch.setattr(acf, "HELD", held)
    cut = step()
    assert cut[0] > 3 * whole[0]
    torch.testing.assert_close(cut[1], whole[1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_of_nearly_one_leaves_the_loss_finite(device):
    engine, _ = setup(device=device)
    engine.model.over_items.weight.data *= 1e4
    (batch,) = engine.batches(engine.parts).epoch(1)
    loss, grads = with_gradients(engine.model, engine.model(*batch))
    assert all(x.isfinite().all() for x in (loss, *grads))


@pytest.mark.parametrize("options", [{}, {"component_pool": "mean"}, {"item_pool": "mean"}])
def test_a_step_neither_waits_for_the_device_nor_mixes_devices(options):
    engine, _ = setup(**options)
    engine.model.to("meta")
    for batch in engine.batches(engine.parts).epoch(1):
        engine.model(*batch).backward()
    assert all(p.grad.is_meta for p in engine.model.parameters())


def test_batches_hold_each_positive_once_with_unseen_negatives():
    rows = [[4, 1, 4, 0], [], [0, 1, 2, 3, 4], [2]]
    settings = Settings("acf", negatives=9, batch_size=2, recency=1.0)
    batches = ItemSetBatches(spans_of(rows), 5, None, settings, torch.device("cpu"))
    found = {}
    for batch, negatives, weights, _ in batches.epoch(1):
        pairs = zip(batch.users[batch.owners].tolist(), batch.items[batch.slots].tolist(), strict=True)
        for (user, item), wrong, weight in zip(pairs, negatives.tolist(), weights.tolist(), strict=True):
            assert (user, item) not in found
            assert weight == 0 if user == 2 else not set(wrong) & set(rows[user])  # 2 has seen everything
            found[user, item] = weight
    assert set(found) == {(user, item) for user, row in enumerate(rows) for item in row}
    assert [found[3, 2] / found[0, item] for item in (0, 4, 1)] == pytest.approx([3 / 3, 4 / 3, 5 / 3])
    assert rows_of(batches.sets) == [[0, 1, 4], [], [0, 1, 2, 3, 4], [2]]
    first, again, other = (torch.cat([batch[1] for batch in batches.epoch(epoch)]) for epoch in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)
