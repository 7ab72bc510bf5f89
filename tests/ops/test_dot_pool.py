import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import ops
from tests.ops.harness import CPU, REFERENCE, on


@on(CPU)
@given(
    sizes=st.lists(
        st.tuples(st.sampled_from([0, 1, 2, 17, 40]), st.sampled_from([0, 1, 7, 16, 33, 100])), max_size=20
    ),
    width=st.sampled_from([1, 16, 25, 50]),
    spare=st.integers(0, 2),
)
def test_against_float64(target, sizes, width, spare):
    readers, offsets = torch.tensor([(0, 0), *sizes]).cumsum(0).T
    queries, tokens = readers[-1] + spare, offsets[-1] + spare
    inputs = target.randn(queries, width) / width**0.5, target.randn(queries), target.randn(width, tokens).T
    target.check(lambda *x: ops.dot_pool(*x, readers, offsets), *inputs)


@on(CPU[:1] + REFERENCE)
def test_by_hand_and_with_huge_scores(target):
    def pool(queries, values):
        return ops.dot_pool(queries, torch.zeros(4), values, target.ints([0, 3, 4]), target.ints([0, 2, 2]))

    out, *grads = target.run(pool, torch.tensor([[1e4], [-1e4], [0.5], [1]]), torch.tensor([[1.0], [3.0]]))
    assert out[:, 0].tolist() == pytest.approx([3, 2, 1 + 2 * torch.tensor(1.0).sigmoid().item(), 0])
    assert all(grad.isfinite().all() for grad in grads)


@on(CPU[:1] + REFERENCE)
@pytest.mark.parametrize(("readers", "offsets"), [([0, 4], [0, 3]), ([0, 3], [0, 4]), ([0, 2, 1], [0, 1, 2])])
def test_bad_offsets(target, readers, offsets):
    with pytest.raises(ValueError, match="offsets must"):
        target.run(
            lambda x: ops.dot_pool(x, x[:, 0], x, target.ints(readers), target.ints(offsets)),
            torch.ones(3, 2),
        )
