import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from fastrec import ops
from fastrec.ops.verify import results
from tests.ops.harness import CPU, FLOAT32, GPU, KERNELS, REFERENCE, on, same


def softmax(mask, dim=-1):
    return lambda x: ops.masked_softmax(x, mask, dim)


def test_the_reference_is_a_softmax_of_what_is_kept():
    x, mask = torch.randn(20, 4).double(), torch.randn(20, 4) > 0.5
    for out, row, keep in zip(ops.masked_softmax(x, mask), x, mask, strict=True):
        torch.testing.assert_close(out[keep], row[keep].softmax(0))
        assert not out[~keep].any()


@on(KERNELS)
@pytest.mark.parametrize("shape", [(9, 1), (7,), (3, 11, 16), (70, 50), (17, 201), (3, 2049)], ids=str)
def test_shapes_around_the_tiles(target, shape):
    target.check(softmax(target.randn(*shape) > -0.5), 3 * target.randn(*shape))


@on(FLOAT32)
def test_rows_of_100000(target):
    mask = torch.arange(100_000, device=target.device) > 5000
    target.check(softmax(mask), 4 * target.randn(1 if target.interpreted else 3, 100_000))


@on(CPU)
def test_a_long_row_sums_to_one_however_narrow_the_vectors(target):
    x = 4 * target.randn(1 << 20)
    out, _ = target.run(softmax(torch.tensor(True)), x)
    assert abs(out.double().sum() - 1) < 1e-6


@on(FLOAT32)
@pytest.mark.parametrize("dim", [0, 2, -1])
@pytest.mark.parametrize("mask", [(), (19,), (5, 1), (3, 1, 1, 19), (2, 5, 19), (3, 2, 1, 1)], ids=str)
def test_any_dim_and_any_broadcast(target, dim, mask):
    target.check(softmax(target.randn(*mask) > -0.5, dim), target.randn(3, 2, 5, 19))


@on(CPU[:1] + GPU)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 9]), st.booleans()), max_size=6), st.integers(0, 5))
def test_any_shape(target, dims, dim):
    torch.manual_seed(0)
    mask = target.randn(*[size if own else 1 for size, own in dims]) > -0.5
    target.check(softmax(mask, dim % max(len(dims), 1)), target.randn(*[size for size, _ in dims]))


@on(FLOAT32)
@pytest.mark.parametrize("dim", [0, 1])
def test_strided_tensors_and_gradients(target, dim):
    call = softmax((target.randn(21, 36) > 0).T[::2], dim)
    target.check(lambda x: call(x.T[1:]).sum(1 - dim), target.randn(21, 19))


@on(KERNELS + REFERENCE)
@pytest.mark.parametrize("dim", [0, 1])
def test_masked_values_and_their_gradients_change_nothing(target, dim):
    x, mask = target.randn(20, 20), target.randn(20, 20) > 0
    mask[3], mask[:, 3] = False, False
    call = softmax(mask, dim)
    clean = target.run(call, x)
    assert not any(out[~mask].any() for out in clean)
    for junk in (torch.nan, torch.inf):
        factor = torch.ones_like(x).where(mask, junk)
        out, dx = target.run(lambda x, factor=factor: call(x) * factor, x.where(mask, junk))
        assert same([out[mask], dx], [clean[0][mask], clean[1]])


@on(FLOAT32 + REFERENCE)
def test_extreme_scores_and_empty_tensors(target):
    x = torch.tensor([[1e4, -1e4, 1e4], [-1e4, -1e4, -torch.inf], [-torch.inf] * 3], device=target.device)
    out, dx = target.run(softmax(x == x), x)
    assert out.tolist() == [[0.5, 0, 0.5], [0.5, 0.5, 0], [0, 0, 0]]
    assert dx.isfinite().all()
    for empty in (x[:0], x[:, :0]):
        target.check(softmax(empty > 0), empty)


def test_the_mask_is_never_expanded():
    x, mask = torch.randn(8, 4, 50, 50), torch.randn(8, 1, 1, 50) > 0
    with profile(profile_memory=True) as trace:
        ops.masked_softmax(x, mask)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in trace.events()) == x.nbytes


@pytest.mark.parametrize("dim", [1, 2])
def test_no_result_depends_on_the_thread_count(threads, dim):
    x, mask = torch.randn(30, 70, 50), torch.randn(30, 1, 50) > 0
    CPU[0].check(softmax(mask, dim), x)
    runs = [results(softmax(mask, dim), [x]) for count in (1, 5) if not threads(count)]
    assert same(*runs)


def test_a_second_derivative_is_refused():
    x = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.masked_softmax(x, x > 0).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("mask", "dim", "message"),
    [
        (torch.ones(2, 4), 0, "tensor of bool"),
        (None, 0, "tensor of bool"),
        (torch.ones(3, 2, 4).bool(), 0, "mask must broadcast"),
        (torch.ones(4, device="meta").bool(), 0, "mask must be on cpu"),
        (torch.ones(4).bool(), 2, "dim 2 is out of range"),
    ],
)
def test_bad_input_is_named(mask, dim, message):
    with pytest.raises(ValueError, match=message):
        ops.masked_softmax(torch.ones(2, 4), mask, dim)
