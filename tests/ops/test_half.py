"""Half precision on a CPU, which is converted on its way to and from a kernel."""

import pytest
import torch

import fastrec
from fastrec import ops
from fastrec.ops.dispatch import on_cpu
from fastrec.ops.verify import examples
from tests.ops.harness import CPU, CPU_HALF, HALVES, on

each_half = pytest.mark.parametrize("half", HALVES, ids=str)


def converts_as_torch_does(target, x, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    with fastrec.backend(target.backend):
        on_cpu("dropout", (x, None, 0.0, out), inputs=3)  # without a seed, a copy
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@on(CPU)
@each_half
def test_every_value_and_every_tie(target, half):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half).view(-1, 64)
    converts_as_torch_does(target, every, torch.float32)
    values = every.float().flatten()
    ties = values[:-1] + (values[1:] - values[:-1]) / 2
    beyond = torch.tensor([65519, 65520, 1e10, 3.4e38, 1e-30])
    for x in values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), beyond:
        converts_as_torch_does(target, x[None], half)


@on(CPU)
@each_half
def test_strided_broadcast_and_empty_tensors(target, half):
    x = torch.randn(700, 3, 50).to(half)
    for view in x[:, 1], x[::2, 0, 3:14], x[:, 0, :1], x[0, 0].expand(9, -1), x[:0, 0]:
        converts_as_torch_does(target, view, torch.float32)


@on(CPU_HALF)
@pytest.mark.parametrize(
    "name", ["attention_pool", "dot_pool", "embed", "gather_dot", "linear", "linear_cross_entropy"]
)
def test_examples(target, name):
    call, inputs = next(case[1:] for case in examples(torch.device("cpu")) if case[0] == name)
    target.check(call, *(x.to(target.dtype) for x in inputs))


@each_half
@pytest.mark.parametrize("queries", [1, 9])
def test_topk_scores_in_float32(half, queries):
    query, items = torch.randn(queries, 20).to(half), torch.randn(500, 30).to(half)[:, :20]
    scores, best = ops.topk(query.float(), items.float(), 7)
    torch.testing.assert_close(ops.topk(query, items, 7), (scores.to(half), best), rtol=0, atol=0)
