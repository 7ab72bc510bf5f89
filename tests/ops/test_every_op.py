"""Properties that all ops share, on the examples that `fastrec doctor` runs."""

import subprocess
import sys

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastrec
from fastrec import ops
from fastrec.ops.verify import error_shares, examples, results
from tests.ops.harness import CPU, GPU, on, same

EXAMPLES = {name: (call, inputs) for name, call, inputs in examples(torch.device("cpu"))}
every_op = pytest.mark.parametrize("name", EXAMPLES)


def example(name, target):
    return next(case[1:] for case in examples(torch.device(target.device)) if case[0] == name)


def test_every_op_has_an_example():
    assert {*EXAMPLES, "self_attention"} == set(ops.__all__)


def test_the_harness_catches_a_small_error_and_an_unwritten_element():
    def off(x):
        return x * (1 + 1e-5 * (fastrec.ops.dispatch.route(x) != "reference"))

    def unwritten(x):
        return x if fastrec.ops.dispatch.route(x) == "reference" else x + fastrec.ops.tensors.empty(x) * 0

    for fault in (off, unwritten):
        assert max(error_shares(fault, [torch.randn(300, 300)])) > 1


@on(CPU + GPU)
@every_op
def test_example(target, name):
    call, inputs = example(name, target)
    assert max(error_shares(call, inputs)) <= 1


@on(CPU[:1] + GPU)
@pytest.mark.parametrize("name", ["attention", "dropout", "embed", "linear"])
def test_checkpointing_keeps_the_masks(target, name):
    call, inputs = example(name, target)
    for a, b in zip(
        results(lambda *x: checkpoint(call, *x, use_reentrant=False), inputs),
        results(call, inputs),
        strict=True,
    ):
        torch.testing.assert_close(a, b)


@pytest.mark.parametrize(
    "name", ["attention", "embed", "gather_dot", "layer_norm", "linear", "linear_cross_entropy"]
)
def test_second_derivative_is_refused(name):
    call, inputs = EXAMPLES[name]
    leaves = [x.clone().requires_grad_() for x in inputs]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(*leaves).sum(), leaves, create_graph=True)


@on(CPU[:1] + GPU)
@pytest.mark.parametrize("op", [lambda x: ops.attention(x, x, x, None), lambda x: ops.linear(x, x[0, 0])])
def test_autocast_is_obeyed(target, op):
    with torch.autocast(target.device, torch.bfloat16):
        out, *grads = results(op, [target.randn(2, 9, 2, 16)])
    assert out.dtype == torch.bfloat16
    assert all(grad.dtype == torch.float32 for grad in grads)


@every_op
def test_torch_compile_traces_it_whole(name):
    call, inputs = EXAMPLES[name]
    assert same(
        results(torch.compile(call, fullgraph=True, backend="aot_eager"), inputs), results(call, inputs)
    )


def test_no_result_depends_on_the_thread_count(threads):
    ids, offsets = torch.randint(900, (5000, 2)), torch.arange(0, 5001, 100)

    def network(table, weight, gain):
        x = ops.embed(table, ids[:, 0], table, ids[:, 1], dropout_p=0.2)
        qkv = ops.linear(x, weight, norm=(gain, gain, 1e-5), dropout_p=0.2).view(-1, 3, 2, 32)
        x = ops.self_attention(qkv, offsets, dropout_p=0.2).flatten(1)
        x = ops.layer_norm(ops.dropout(x, 0.2), gain, gain)
        return ops.gather_dot(x, table, ids) + ops.linear_cross_entropy(x, table, ids[:, 0])

    inputs = [torch.randn(900, 64), torch.randn(192, 64) / 8, torch.randn(64)]
    runs = [results(network, inputs) for count in (1, 2, 5) if not threads(count)]
    assert same(runs[0], runs[1])
    assert same(runs[0], runs[2])


def test_unknown_backend_lists_the_choices():
    with pytest.raises(ValueError, match="reference"), fastrec.backend("cuda"):
        pass


def test_ops_and_layers_load_nothing_heavy_and_work_without_triton():
    program = """
import sys; sys.modules["triton"] = None
import torch, fastrec.nn, fastrec.ops
x = torch.ones(2, 1, 4)
assert fastrec.ops.attention(x, x, x, torch.tensor([0, 2])).equal(x)
assert not {"duckdb", "pandas", "rich", "typer", "safetensors"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_whatever_watches_the_dispatcher_still_sees_the_kernels():
    x, gain, seen = torch.randn(5000, 8), torch.randn(8), []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    with Mode():
        out = ops.layer_norm(x, gain, gain)
    with torch.profiler.profile() as profile:
        ops.layer_norm(x, gain, gain)
    assert "fastrec::layer_norm_forward" in {event.name for event in profile.events()} & set(seen)
    assert torch.equal(ops.layer_norm(TwoTensor(x, x), gain, gain).b, out)


def test_a_gradient_without_memory_is_zeros():
    """The backward pass of sgn makes one."""
    inputs = [torch.randn(5000, 8), torch.randn(8)]
    grads = results(lambda x, gain: ops.layer_norm(x, gain, gain).sgn(), inputs)
    assert not any(grad.any() for grad in grads[1:])
