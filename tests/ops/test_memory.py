import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

import fastrec
from fastrec import ops
from fastrec.ops import dispatch
from fastrec.ops.verify import results
from tests.ops.harness import CPU, CPU_HALF, CUDA, GPU, REFERENCE, on, same

FLOAT32 = CPU + CUDA[:1]
both_kinds = pytest.mark.parametrize("n", [None, 5], ids=["own", "shared"])


def inputs(target, banks, n, slots, width):
    """memory, read_key, write_key, erase, add, strength. Without `n`, each key has its own bank."""
    keys = (*banks, *([] if n is None else [n]))
    read, write, erase, add = (target.randn(*keys, width) for _ in range(4))
    strength = 3 * target.randn(*keys, 1)[..., 0]
    return target.randn(*banks, slots, width), read, write, erase.sigmoid(), add.tanh(), strength


def update(*args):
    return torch.cat([out.flatten() for out in ops.memory_update(*args)])


def test_the_reference_is_the_looped_equations():
    memory, *vectors, strength = (x.double() for x in inputs(REFERENCE[0], (), 3, 7, 4))
    reads, banks = [], []
    for read_key, write_key, erase, add, beta in zip(*vectors, strength, strict=True):
        r, w = ((beta * F.cosine_similarity(key[None], memory)).softmax(0) for key in (read_key, write_key))
        reads.append(sum(r[j] * memory[j] for j in range(7)))
        banks.append((1 - w.outer(erase)) * memory + w.outer(add))
    reads, banks = torch.stack(reads), torch.stack(banks)
    torch.testing.assert_close(ops.memory_update(memory, *vectors, strength), (reads, banks.mean(0)))
    torch.testing.assert_close(ops.memory_update(memory.expand(3, 7, 4), *vectors, strength), (reads, banks))
    torch.testing.assert_close(ops.memory_read(memory, vectors[0], strength), reads)


@on(CPU + CPU_HALF + CUDA)
@pytest.mark.parametrize(
    "shape",
    [
        ((3,), None, 33, 50),
        ((), None, 1, 25),
        ((2, 2), 1, 70, 129),
        ((2,), 17, 33, 50),
        ((), 70, 67, 68),
        ((1, 2), 2, 5, 3),
    ],
    ids=str,
)
def test_shapes_around_the_tiles(target, shape):
    target.check(update, *inputs(target, *shape))


@on(CPU + GPU)
@pytest.mark.parametrize(
    "shape", [((4,), 800, 256, 64), ((40,), 200, 20, 16), ((9,), None, 256, 64), ((), 3, 5000, 8)], ids=str
)
def test_larger_shapes(target, shape):
    target.check(update, *inputs(target, *shape))


@on(CPU[:1] + GPU)
@given(st.integers(1, 3), st.none() | st.integers(2, 220), st.integers(2, 70), st.integers(4, 70))
def test_any_shape(target, banks, n, slots, width):
    torch.manual_seed(0)
    target.check(update, *inputs(target, (banks,), n, slots, width))


@on(FLOAT32)
@both_kinds
def test_width_one_is_addressed_by_signs(target, n):
    args = inputs(target, (2,), n, 9, 1)
    with fastrec.backend("reference"):
        exact = [x.float() for x in results(update, [x.double() for x in args])]
    torch.testing.assert_close(target.run(update, *args), exact, atol=1e-4, rtol=1e-4)


@on(FLOAT32)
@pytest.mark.parametrize("n", [None, 5, 100])
def test_results_and_inputs_without_gradients(target, n):
    memory, key, write, erase, add, strength = inputs(target, (1,), n, 19, 12)
    target.check(ops.memory_read, memory, key, strength)
    target.check(lambda m, k: ops.memory_update(m, k, *[k.detach()] * 3, 2.5)[0], memory, key)
    target.check(lambda m, *x: ops.memory_update(m, key.to(m), *x)[1], memory, write, erase, add, strength)
    target.check(lambda *x: update(memory.to(x[0]), *x), key, write, erase, add, strength)


@on(FLOAT32)
@both_kinds
def test_strided_and_expanded_tensors(target, n):
    memory, key, *_ = inputs(target, (3,), n, 9, 4 * 6 + 1)

    def call(bank, keys, strength):
        banks = bank[1:7].T.expand(3, -1, -1), bank[:, 1:7].expand(3, -1, -1)
        outs = [ops.memory_update(x, *keys[..., 1:].chunk(4, -1), strength) for x in banks]
        return sum(out.sum() for pair in outs for out in pair) / 16

    target.check(call, memory[0], key, target.randn(*[3, 1][: key.ndim - 1]))


@on(FLOAT32 + CUDA[1:2] + REFERENCE)
@both_kinds
@pytest.mark.parametrize("strength", [1, 1e4, -1e4])
def test_zero_vectors_and_sharp_addressing_stay_finite(target, n, strength):
    memory, key, write, erase, add, _ = inputs(target, (3,), n, 9, 6)
    memory[0], memory[1, 2], key[1], write[2] = 0, 0, 0, 0
    outs = target.run(lambda *x: update(*x, strength), memory, key, write, erase, add)
    assert all(x.isfinite().all() for x in outs)
    mean = memory[1].float().mean(0).to(key).expand_as(key[1])
    torch.testing.assert_close(outs[0][: key.numel()].view_as(key)[1], mean)


@on(CPU[:1] + CUDA[:1])
@pytest.mark.parametrize("shape", [((0,), None), ((0,), 4), ((2,), 0)], ids=str)
def test_an_empty_batch_changes_nothing(target, shape):
    args = inputs(target, *shape, 5, 3)
    out, *grads = target.run(update, *args)
    assert torch.equal(out, args[0].flatten())
    assert all(grad.isfinite().all() for grad in grads)


@on(FLOAT32)
@both_kinds
def test_banks_do_not_affect_each_other(target, n):
    args = inputs(target, (3,), n, 9, 6)
    with fastrec.backend(target.backend):
        before = ops.memory_update(*args)
        for x in args:
            x[1] = torch.nan
        assert same([x[::2] for x in ops.memory_update(*args)], [x[::2] for x in before])


@on(GPU)
def test_70000_banks_fit_the_grid(target):
    target.check(update, *inputs(target, (70_000,), None, 3, 8))


@pytest.mark.parametrize("n", [None, 400])
def test_no_result_depends_on_the_thread_count(threads, n):
    args = inputs(CPU[0], (3 if n else 30,), n, 70, 40)
    runs = [results(update, args) for count in (1, 2, 5) if not threads(count)]
    assert same(runs[0], runs[1])
    assert same(runs[0], runs[2])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_shared_bank_is_never_copied_for_each_key(backend):
    with fastrec.backend(backend), profile(profile_memory=True) as trace:
        results(update, inputs(CPU[0], (), 100, 64, 64))
    assert 0 < max(event.cpu_memory_usage for event in trace.events()) < 100 * 64 * 64


def test_a_large_shared_bank_goes_to_torch(monkeypatch):
    monkeypatch.setattr(ops.memory, "MAX_SHARED_BANK", 50)
    for n, slots, fused in [(4, 5, True), (4, 6, False), (None, 6, True)]:
        memory, key, *_ = inputs(CPU[0], (2,), n, slots, 10)
        assert ("Access" in ops.memory_read(memory.requires_grad_(), key).grad_fn.name()) == fused


@on(CPU[:1] + GPU)
@both_kinds
def test_autocast_keeps_the_memory_wide_and_inference_changes_nothing(target, n):
    memory, *rest = inputs(target, (2,), n, 9, 6)
    rest = [x.bfloat16() for x in rest]
    expected = ops.memory_update(memory.requires_grad_(), *[x.float() for x in rest])
    with torch.autocast(target.device, torch.bfloat16), torch.inference_mode():
        assert same(ops.memory_update(memory, *rest), expected)


def step(memory, key, write, erase, add, strength):
    """As a model calls the ops: one result goes unused, and one tensor is passed twice."""
    _, new = ops.memory_update(memory, key, key, erase, add, strength)
    found = ops.orthogonal_project(ops.memory_read(new, write, strength), write)
    return ops.masked_softmax(found, erase > 0.3)


@on(CPU[:1] + GPU)
@pytest.mark.parametrize("shared", [False, True])
def test_one_compiled_graph_serves_every_size(target, shared):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in [(3, "default"), (21, "fail_on_recompile")]:
        args = inputs(target, (4,) if shared else (size,), size if shared else None, 9, 6)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, args), results(step, args))


@both_kinds
def test_nothing_waits_for_the_device(n):
    args = [x.to("meta").requires_grad_() for x in inputs(CPU[0], (2,), n, 9, 6)]
    assert dispatch.route(args[0], cuda=True) == "cuda"
    assert [x.shape for x in torch.autograd.grad(step(*args).sum(), args)] == [x.shape for x in args]


def test_without_the_nvcc_build_a_gpu_takes_the_reference():
    program = """
import sys, types; sys.modules["fastrec._cuda"] = None
import torch
from fastrec.ops import dispatch
on_gpu = types.SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, is_meta=False)
assert dispatch.route(on_gpu, cuda=True) == "reference" and "not built" in dispatch.CUDA_STATE
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_second_derivative_is_refused_but_for_the_reference():
    args = [x.requires_grad_() for x in inputs(CPU[0], (), 2, 3, 4)]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(update(*args).sum(), args, create_graph=True)
    assert torch.autograd.gradgradcheck(update, [x.double() for x in args], fast_mode=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory": torch.ones(4)}, "memory must be"),
        ({"memory": torch.ones(2, 0, 4)}, "neither of them 0"),
        ({"read_key": torch.ones(2, 5)}, r"read_key must have shape \[2, 4\]"),
        ({"read_key": torch.ones(4)}, "read_key must have shape"),
        ({"add": torch.ones(2, 1, 4)}, "add must have shape"),
        ({"erase": torch.ones(2, 4).double()}, "one floating dtype"),
        ({"strength": torch.ones(2, 1)}, r"strength must broadcast to \[2\]"),
        ({"strength": torch.ones(2, device="meta")}, "strength must be on cpu"),
    ],
)
def test_bad_input_is_named(change, message):
    vectors = dict.fromkeys(["read_key", "write_key", "erase", "add"], torch.ones(2, 4))
    with pytest.raises(ValueError, match=message):
        ops.memory_update(**{"memory": torch.ones(2, 3, 4), **vectors, **change})
