import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import ops
from tests.ops.harness import CPU, CPU_HALF, CUDA, GPU, REFERENCE, on

KERNELS = CPU + CPU_HALF + CUDA


@on(KERNELS)
@pytest.mark.parametrize("shape", [(3,), (17, 25), (2, 9, 64), (33, 50), (3, 1030), (0, 4), (4, 0)], ids=str)
def test_shapes_around_the_tiles(target, shape):
    target.check(ops.orthogonal_project, target.randn(*shape), target.randn(*shape))


@on(CPU[:1] + GPU)
@given(st.integers(1, 3000), st.integers(4, 80))
def test_the_result_is_orthogonal_and_differs_along_the_direction(target, rows, width):
    torch.manual_seed(0)
    x, d = target.randn(2, rows, width)
    target.check(ops.orthogonal_project, x, d)
    out = ops.orthogonal_project(x, d)
    assert (out * d).sum(-1).abs().max() < 1e-4
    assert ops.orthogonal_project(x - out, d).abs().max() < 1e-5


@on(CPU + CUDA[:1])
def test_width_one_leaves_nothing(target):
    outs = target.run(ops.orthogonal_project, target.randn(20, 1), target.randn(20, 1).abs() + 1)
    assert max(x.abs().max() for x in outs) < 1e-5


@on(CPU + CUDA[:1])
def test_strided_and_broadcast_tensors(target):
    x, d = target.randn(2, 21, 13), target.randn(12, 21)
    target.check(lambda x, d: ops.orthogonal_project(x[..., 1:], d.T), x, d)
    target.check(lambda x, d: ops.orthogonal_project(x[0, :, 1:], d[0, 1:13]).sum() / 16, x, d)


@on(KERNELS + REFERENCE)
def test_a_zero_direction_changes_nothing(target):
    x = target.randn(5, 9)
    out, dx, dd = target.run(ops.orthogonal_project, x, 0 * x)
    assert torch.equal(out, x)
    assert dx.isfinite().all()
    assert not dd.any()


@on(CPU + CUDA[:1])
def test_eps_bounds_the_divisor(target):
    target.check(lambda x, d: ops.orthogonal_project(x, d, eps=9), *target.randn(2, 40, 9))


def test_autocast_takes_the_widest_dtype():
    x, d = torch.randn(3, 4), torch.randn(3, 4).bfloat16()
    with torch.autocast("cpu"):
        out = fastrec.nn.OrthogonalProjection()(x, d)
    assert torch.equal(out, ops.orthogonal_project(x, d.float()))


def test_a_second_derivative_is_refused():
    x = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.orthogonal_project(*x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("direction", "eps", "message"),
    [
        (torch.ones(2, 1), 1, "one width"),
        (torch.ones(3, 4), 1, "direction must broadcast"),
        (torch.ones(2, 4).long(), 1, "one floating dtype"),
        (torch.ones(2, 4), 0, "eps must be positive"),
    ],
)
def test_bad_input_is_named(direction, eps, message):
    with pytest.raises(ValueError, match=message):
        ops.orthogonal_project(torch.ones(2, 4), direction, eps)
