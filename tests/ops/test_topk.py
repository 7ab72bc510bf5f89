import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import ops
from tests.ops.harness import CPU, GPU, REFERENCE, on


@on(CPU + REFERENCE + GPU)
@given(
    queries=st.sampled_from([0, 1, 65, 130]),
    items=st.sampled_from([0, 1, 47, 49, 301]),
    width=st.sampled_from([1, 25, 64]),
    k=st.sampled_from([1, 10, 60]),
    share=st.sampled_from([0, 0.2, 1]),
)
def test_equals_a_stable_sort(target, monkeypatch, queries, items, width, k, share):
    monkeypatch.setattr(importlib.import_module("fastrec.ops.topk"), "CHUNK", 3000)
    query, table = target.randn(queries, width).round(), target.randn(items, width).round()  # many exact ties
    barred = torch.rand(queries, items, device=target.device) < share
    exclude = barred.nonzero()[:, 1], torch.cat([target.ints([0]), barred.sum(1).cumsum(0)])
    with fastrec.backend(target.backend):
        scores, best = ops.topk(query, table, k, exclude=exclude if share else None)

    full = torch.nn.functional.pad(
        (query @ table.T).masked_fill(barred, -torch.inf), (0, k), value=-torch.inf
    )
    expected, order = (x[:, :k] for x in full.sort(descending=True, stable=True))
    assert torch.equal(scores, expected)
    assert torch.equal(best, order.masked_fill(expected == -torch.inf, -1))


@on(CPU + REFERENCE)
def test_nan_is_never_chosen(target):
    with fastrec.backend(target.backend):
        _, best = ops.topk(torch.ones(1), torch.tensor([[1], [torch.nan], [2]]), 3)
    assert best.tolist() == [2, 0, -1]


@on(CPU[:1] + REFERENCE)
@pytest.mark.parametrize(
    ("values", "offsets"), [([3], [0, 1]), ([-1], [0, 1]), ([0], [0, 2]), ([0], [0, 1, 1])]
)
def test_bad_exclusions_raise(target, values, offsets):
    with fastrec.backend(target.backend), pytest.raises(ValueError, match=r"exclude|offsets"):
        ops.topk(torch.ones(1, 2), torch.ones(3, 2), 1, exclude=(target.ints(values), target.ints(offsets)))


@on(CPU)
@pytest.mark.parametrize("width", [3, 50, 64])
def test_a_query_alone_gets_the_same_bits(target, width):
    query, items = torch.randn(20, width), torch.randn(40, width).repeat(3, 1)[:-9]
    exclude = torch.randint(111, (200,)), torch.arange(0, 201, 10)
    with fastrec.backend(target.backend):
        together = ops.topk(query, items, 111, exclude=exclude)
        for count in 1, 2:
            alone = ops.topk(query[:count], items, 111, exclude=(exclude[0], exclude[1][: count + 1]))
            assert all(a.equal(b[:count]) for a, b in zip(alone, together, strict=True))


@pytest.mark.parametrize(("queries", "k"), [(1, 5), (3, 900), (70, 40)])
@pytest.mark.parametrize("rising", [False, True])
def test_threads_that_split_the_items_agree_with_one(threads, queries, k, rising):
    query, items = torch.rand(queries, 8).round() + 1, torch.randn(20_000, 8).round()
    items = items.sort(0).values if rising else items
    exclude = (query @ items.T).argmax(1), torch.arange(queries + 1)
    with fastrec.backend("reference"):
        expected = ops.topk(query, items, k, exclude=exclude)
    for count in 1, 3:
        threads(count)
        torch.testing.assert_close(ops.topk(query, items, k, exclude=exclude), expected, rtol=0, atol=0)
