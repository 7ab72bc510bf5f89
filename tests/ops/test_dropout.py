import pytest
import torch

import fastrec
from fastrec import ops
from fastrec.ops import random
from tests.ops.harness import FLOAT32, KERNELS, Target, on, same


@on(KERNELS)
@pytest.mark.parametrize("shape", [(), (5,), (3, 7, 50), (2, 2100)])
def test_against_the_reference(target, shape):
    target.check(lambda x: ops.dropout(x, 0.3), target.randn(*shape))


@on(FLOAT32)
def test_strided_input_and_gradient(target):
    target.check(lambda x: ops.dropout(x, 0.3).sum(), target.randn(40, 60)[::2, 3:50])
    target.check(lambda x: ops.dropout(x, 0.3), target.randn(40, 60).T)


@pytest.mark.parametrize("p", [0, 0.01, 0.2, 0.5, 0.9, 1])
def test_kept_share_and_scale(p):
    out = ops.dropout(torch.ones(2000, 500), p)
    assert (out == 0).double().mean().item() == pytest.approx(p, abs=0.002)
    assert out.mean().item() == pytest.approx(float(p < 1), abs=0.01)


def test_a_tiny_call_that_trains_drops_what_the_kernel_does():
    x = torch.randn(7, 9).T
    assert same(*(Target(name).run(lambda x: ops.dropout(x, 0.3), x) for name in ("auto", "baseline")))


@pytest.mark.parametrize("backend", ["auto", "baseline"])
def test_second_derivative_is_right(backend):
    def second(backend):
        torch.manual_seed(1)
        x = torch.randn(9, 9, requires_grad=True)
        with fastrec.backend(backend):
            (grad,) = torch.autograd.grad(ops.dropout(x, 0.5).pow(2).sum(), x, create_graph=True)
            return torch.autograd.grad(grad.sum(), x)[0]

    torch.testing.assert_close(second(backend), second("reference"))


def largest_correlation(samples):
    """Among all pairs of rows, in standard errors."""
    return torch.corrcoef(samples.float()).fill_diagonal_(0).abs().max() * samples.shape[1] ** 0.5


# Of half a million independent pairs, the largest lies near 5 standard errors.
@pytest.mark.parametrize("p", [0.2, 0.5])
def test_no_pair_of_columns_rows_or_seeds_is_correlated(p):
    seed, many = random.draw_seed(p, torch.empty(0)), torch.arange(20_000)
    assert largest_correlation(random.keep(seed, many, 1024, p).T) < 6
    assert largest_correlation(random.keep(seed, many[:1024], len(many), p)) < 6
    by_seed = [random.keep(seed + i, many[:200], 100, p).flatten() for i in range(100)]
    assert largest_correlation(torch.stack(by_seed)) < 6
