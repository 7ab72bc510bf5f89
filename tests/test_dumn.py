"""The DUMN model against its equations, and the inputs that its batches hold."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from bench import plain_dumn
from bench.clicks import likeness
from fastrec.data.synthetic import feed_log
from fastrec.settings import RECENT
from tests.logs import CLICKS, DEVICES, FEEDBACK, untrained

SMALL = {"dim": 6, "heads": 2, "max_len": 4, "slots": 5, "slot_width": 3, "controller": 7, "batch_size": 24}
SWITCHES = [
    {},
    {"pooling": "concat", "counts": False, "matching": False, "standardise": False, "l2": 0},
    {"pooling": "mean"},
    {"purification": False, "gates": False},
    {"memory": False, "self_attention": False},
    {"triplet": 0},
]


def tiny(seed=0, users=4, events=70):
    rng = np.random.default_rng(seed)
    columns = {"user": users, "item": 9, "time": events // 3, "rating": 5, "tab": 3}
    return pd.DataFrame({name: rng.integers(0, count, events) + 1 for name, count in columns.items()})


def engine_of(frame, **options):
    log = fastrec.read_log(frame, click="rating >= 3", like="rating = 5", dislike="rating = 1")
    return untrained(log, "dumn", split=None, context=["tab"], **SMALL | options)


def vector(table, codes):
    return sum((table[code] for code in codes), table.new_zeros(table.shape[1])) / max(len(codes), 1) ** 0.5


def row(packed, i):
    return packed.values[packed.offsets[i] : packed.offsets[i + 1]].tolist()


def window(examples, kind, i):
    windows = examples.windows[kind]
    w = int(torch.searchsorted(windows.readers, i, right=True)) - 1
    return windows.items[windows.starts[w] :][: windows.offsets.diff()[w]].tolist()


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def literal(model, examples, clicks, picks):
    """The paper's equations, one example, kind, token and slot at a time. -> logits, loss, new banks."""
    s, memory, count = model.settings, model.memory, len(clicks)

    def embedded(table, ids, features, vectors):
        return [table.ids[id] + vector(table.codes, row(features, i)) for i, id in enumerate(ids)]

    def layer(layers, kind, x):
        return x @ layers.weight[kind] + layers.bias[kind, 0]

    def address(bank, key, kind):
        return (memory.log_strength[kind].exp() * torch.stack([cosine(key, slot) for slot in bank])).softmax(
            0
        )

    def interest(net, tokens, user, item):
        if not tokens:
            return torch.zeros_like(user)
        outs = tokens
        if s.self_attention:
            q, k, v = torch.stack([net.qkv(x).view(3, s.heads, -1) for x in tokens], 2)
            width = s.dim // s.heads
            outs = [
                net.merge(
                    torch.cat([(k[h] @ q[h, j] / width**0.5).softmax(0) @ v[h] for h in range(s.heads)])
                )
                for j in range(len(tokens))
            ]
        used = 4 if s.pooling == "product" else 3
        a = [
            (torch.cat([user, item, o, item * o][:used]) @ net.pool[:used].flatten() + net.bias).relu()
            for o in outs
        ]
        return (torch.stack(a) * (s.pooling != "mean")).softmax(0) @ torch.stack(outs)

    users, items = embedded(model.users, *examples.users), embedded(model.items, *examples.catalogue)
    logits, keys, written = [], {}, [[] for _ in range(4)]
    for i, user in enumerate(users):
        item = items[examples.items[i]]
        f = [
            interest(model.interests[k], [items[j] for j in window(examples, k, i)], user, item)
            for k in range(4)
        ]
        for implicit, explicit in [(0, 3), (1, 2)] * s.purification:
            if f[explicit].any():
                f[implicit] = (
                    f[implicit] - f[implicit] @ f[explicit] / (f[explicit] @ f[explicit]) * f[explicit]
                )
        parts = [f]
        if memory:
            parts.append([])
            for k, bank in enumerate(memory.banks):
                x = torch.cat([f[k], user])
                if s.standardise:
                    x = ((x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()).detach()
                state = layer(memory.hidden, k, x).relu() - memory.centre[k, 0] * s.standardise
                keys[i, k], (key, erase, add) = (
                    layer(memory.read_key, k, state),
                    layer(memory.write_heads, k, state).chunk(3),
                )
                parts[1].append(layer(memory.narrow, k, address(bank, keys[i, k], k) @ bank))
                w = address(bank, key, k)
                written[k].append((1 - w.outer(erase.sigmoid())) * bank + w.outer(add.tanh()))
        x = [
            x * layer(model.gates[n], k, x).sigmoid() if s.gates else x
            for n, part in enumerate(parts)
            for k, x in enumerate(part)
        ]
        x += [user, item, vector(model.context, row(examples.context, i))]
        x = torch.cat(x + [examples.counts[i].double().log1p() - 1] * s.counts)
        logits.append(model.head[2](model.head[1](model.head[0](x).relu()).relu())[0])
        logits[-1] = logits[-1] + s.matching * sum(model.match[k, 0] @ (f[k] * item) for k in range(4))

    p = torch.stack(logits).sigmoid()
    loss = -(clicks * p.log() + (1 - clicks) * (1 - p).log()).mean()
    loss = loss + s.l2 * sum(
        p.square().sum() for table in (model.users, model.items) for p in table.parameters()
    )
    banks = torch.stack([torch.stack(each).mean(0) for each in written]) if memory else None
    for (i, k), key in keys.items() if s.triplet else ():
        if window(examples, k, i) and window(examples, k ^ 1, i):
            anchor = layer(memory.anchor, k, address(banks[k], key, k) @ banks[k])
            near, far = (1 - cosine(anchor, items[picks[kind, i]]) for kind in (k, k ^ 1))
            loss = loss + s.triplet * F.relu(near - far + s.margin) / count
    return torch.stack(logits), loss, banks


def scrambled(switches, device="cpu"):
    tables = {"users": pd.DataFrame({"user": [1, 2, 3], "age": ["a", "a", "b"]})}
    tables["items"] = pd.DataFrame({"item": range(1, 7), "genres": ["x|y", "x", "y|z|x"] * 2})
    engine = engine_of(tiny(), device=device, **tables, **{"triplet": 0.7, "pooling": "product"} | switches)
    for p in engine.model.parameters():
        torch.nn.init.normal_(p, std=0.4 if p.numel() < 1000 else 0.1)
    for buffer in engine.model.buffers():
        buffer.normal_()
    return engine.model.train(), next(engine.batches(engine.parts).epoch(1))


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_the_model_is_the_equations(switches):
    model, (examples, clicks, picks) = scrambled(switches)
    weights = list(model.double().parameters())
    logits, loss, banks = literal(model, examples, clicks.double(), picks)
    expected = torch.autograd.grad(loss, weights, materialize_grads=True)
    torch.testing.assert_close(model.logits(examples), logits)
    torch.testing.assert_close(ours := model(examples, clicks.double(), picks), loss)
    torch.testing.assert_close(torch.autograd.grad(ours, weights, materialize_grads=True), expected)
    if banks is not None:
        torch.testing.assert_close(model.memory.banks, banks)


@pytest.mark.parametrize("device", DEVICES)
def test_kernels_and_references_give_one_gradient(device):
    def gradient(backend):
        torch.manual_seed(0)
        model, batch = scrambled({}, device)
        with fastrec.backend(backend):
            return torch.autograd.grad(model(*batch), list(model.parameters()))

    torch.testing.assert_close(gradient("auto"), gradient("reference"), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("row_updates", [False, True])
def test_a_step_neither_waits_for_the_device_nor_mixes_devices(row_updates):
    engine = engine_of(tiny(0, 5), row_updates=row_updates)
    engine.model.to("meta")
    engine.model(*next(engine.batches(engine.parts).epoch(1))).backward()
    assert engine.model.items.ids.grad.is_meta


@given(st.integers(0, 1000), st.integers(1, 6), st.booleans())
def test_an_example_holds_what_came_strictly_before(seed, users, timed):
    frame = tiny(seed, users)
    engine = engine_of(frame if timed else frame.drop(columns="time"), hide_users=0, hide_items=0)
    events = engine.log.to_frame().assign(unclick=lambda x: ~x.click)
    events = events if timed else events.assign(time=events.index)
    order = torch.randperm(len(events), generator=torch.Generator().manual_seed(seed))
    for rows in order, order.sort().values:
        examples = engine._logged.examples(engine._shown.take(rows))
        names = engine.log.items.ids[examples.catalogue[0] - 1]
        for i, event in enumerate(events.iloc[rows].itertuples()):
            past = events[(events.user_id.values == event.user_id) & (events.time.values < event.time)]
            kinds = past[["click", "unclick", "like", "dislike"]].to_numpy()
            assert names[examples.items[i]] == event.item_id
            spans = [kinds[-span:] for span in (*RECENT, 10**6)] + [kinds[past.item_id == event.item_id]]
            assert examples.counts[i].tolist() == [n for span in spans for n in span.sum(0)]
            for k in range(4):
                assert (
                    names[window(examples, k, i)].tolist() == past.item_id.values[kinds[:, k]][-4:].tolist()
                )


def test_an_epoch_shows_every_target_once_and_picks_from_its_windows():
    engine = engine_of(tiny().assign(item=range(70)), since=9, hide_items=0)
    batches, expected = engine.batches(engine.parts), engine.log.to_frame().query("time >= 9")
    epoch = list(batches.epoch(3))
    assert len(epoch) == len(batches)
    shown = [(e.catalogue[0][e.items] - 1, clicks) for e, clicks, _ in epoch]
    pairs = zip(*(torch.cat(each).tolist() for each in zip(*shown, strict=True)), strict=True)
    assert sorted(pairs) == sorted(zip(expected.item_id, expected.click, strict=True))
    for (examples, clicks, picks), again in zip(epoch, batches.epoch(3), strict=True):
        assert picks.equal(again[2])
        for k, i in np.ndindex(4, len(clicks)):
            assert picks[k, i] in (window(examples, k, i) or [-1])


def test_neither_its_label_nor_a_later_event_reaches_a_prediction():
    frame = feed_log(60)
    rec = fastrec.fit(fastrec.read_log(frame, **FEEDBACK), "dumn", **CLICKS)
    new = frame.assign(time=frame.time + 10**6)
    cut = new.time.median()
    changed = new.assign(
        event=new.event.where(new.time < cut, "hide"), clicked=new.clicked & (new.time < cut)
    )
    before, after = (rec.predict(new, events=events) for events in (new, changed))
    first = (
        new.time
        <= new[new.time >= cut].groupby("user_id").time.min().reindex(new.user_id).fillna(np.inf).values
    )
    np.testing.assert_allclose(before[first], after[first], atol=1e-6)
    assert (abs(before - after)[~first] > 1e-6).mean() > 0.8


def test_trained_slots_differ_and_so_do_users_reads():
    rec = fastrec.fit(fastrec.read_log(feed_log(200), **FEEDBACK), "dumn", **CLICKS | {"epochs": 3})
    cosines = likeness(rec)
    assert cosines["slots_cosine"] < 0.6 and cosines["reads_cosine"] < 0.95


def test_the_benchmarks_baseline_is_the_same_model():
    engine = untrained(
        fastrec.read_log(feed_log(5), **FEEDBACK), "dumn", preset="paper", split=None, max_len=9
    )
    model, rows = engine.model, torch.arange(engine.log.num_events)
    *batch, picks = plain_dumn.PaddedBatches(engine.log, 9).batch(rows)
    examples = engine._logged.examples(engine._shown)
    own = torch.searchsorted(examples.catalogue[0], picks).where(
        torch.stack([real[:, 0] for _, real in batch[3]]), -1
    )
    theirs, banks = plain_dumn.loss(model, *batch, picks)
    expected = torch.autograd.grad(theirs, list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close(ours := model(examples, batch[2], own), theirs)
    torch.testing.assert_close(model.memory.banks, banks)
    torch.testing.assert_close(
        torch.autograd.grad(ours, list(model.parameters()), materialize_grads=True), expected
    )
