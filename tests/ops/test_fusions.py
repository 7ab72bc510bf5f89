import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import ops
from tests.ops.harness import CPU, on

rows = st.sampled_from([0, 1, 47, 49, 200, 3100])
widths = st.sampled_from([1, 7, 16, 25, 50, 64, 130])


@on(CPU)
@given(rows=rows, width=widths.filter(lambda width: width > 1))
def test_layer_norm(target, rows, width):
    x = target.randn(2, rows, width) + 3
    target.check(ops.layer_norm, x, target.randn(width), target.randn(2 * width)[::2])


@on(CPU)
@given(
    rows=rows, ins=widths, outs=widths, steps=st.sets(st.sampled_from(["bias", "norm", "relu", "residual"]))
)
@pytest.mark.parametrize("p", [0, 0.3])
def test_linear(target, rows, ins, outs, steps, p):
    shapes = {"x": (rows, ins + 1), "weight": (outs, ins + 1)}
    shapes |= {"bias": (outs,)} if "bias" in steps else {}
    shapes |= {"gain": (ins + 1,), "shift": (ins + 1,)} if "norm" in steps else {}
    shapes |= {"residual": (rows, outs)} if "residual" in steps else {}

    def call(*inputs):
        given = dict(zip(shapes, inputs, strict=True))
        norm = (given.pop("gain"), given.pop("shift"), 0.01) if "norm" in steps else None
        return ops.linear(**given, norm=norm, relu="relu" in steps, dropout_p=p)

    target.check(call, *(target.randn(*shape) for shape in shapes.values()))


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}])
def test_a_norm_without_gain_or_shift(options):
    norm, x = torch.nn.LayerNorm(5, **options), torch.randn(5, 5)
    torch.testing.assert_close(ops.linear(x, x, norm=(norm.weight, norm.bias, norm.eps)), norm(x) @ x.T)


@on(CPU)
@pytest.mark.parametrize("sparse", [False, True])
def test_gather_dot_gradient_layouts(target, sparse):
    ids = torch.tensor([[0, 2], [2, 2]])
    _, dx, dtable = target.run(
        lambda *x: ops.gather_dot(*x, ids, sparse=sparse), torch.ones(2, 3), torch.ones(4, 3)
    )
    assert dtable.is_sparse == sparse
    torch.testing.assert_close(dtable.to_dense().sum(0), dx.sum(0))


def test_sparse_gradients_add_up():
    ids, table = torch.randint(90, (300, 2)), torch.randn(90, 50)

    def grad(sparse):
        def call(table, places):
            x = ops.embed(table, ids[:, 0], places, ids[:, 1], scale=3, dropout_p=0.2, sparse=sparse)
            return ops.gather_dot(x, table, ids, sparse=sparse)

        return CPU[0].run(call, table, table)[1]

    assert grad(True).is_sparse
    torch.testing.assert_close(grad(True).to_dense(), grad(False), atol=1e-3, rtol=1e-5)


@on(CPU)
def test_linear_on_strided_batches(target):
    x, weight = target.randn(5, 3, 40)[..., :20].transpose(0, 1), target.randn(20, 20).T
    target.check(lambda x, weight: ops.linear(x, weight, residual=x).sum(), x, weight)


@on(CPU)
@given(rows=rows, width=widths, p=st.sampled_from([0, 0.3]))
def test_embed(target, rows, width, p):
    ids, positions = torch.randint(901, (rows,)), torch.randint(50, (rows,), dtype=torch.int32)
    target.check(
        lambda table, places: ops.embed(table, ids, places, positions, scale=3, dropout_p=p),
        target.randn(901, width),
        target.randn(50, width + 2)[:, 2:],
    )


@on(CPU)
@given(rows=rows, width=widths, picks=st.integers(1, 5))
def test_gather_dot(target, rows, width, picks):
    ids = torch.randint(901, (picks, rows)).T
    target.check(
        lambda x, table: ops.gather_dot(x, table, ids), target.randn(rows, width), target.randn(901, width)
    )


@pytest.mark.parametrize("bad", [-1, 5])
def test_ids_out_of_range_raise(bad):
    table, good, ids = torch.zeros(5, 4), torch.tensor([0, 1]), torch.tensor([0, bad])
    with pytest.raises(ValueError, match=f"ids holds {bad}"):
        ops.embed(table, ids, table, good)
    with pytest.raises(ValueError, match=f"positions holds {bad}"):
        ops.embed(table, good, table, ids)
    with pytest.raises(ValueError, match=f"ids holds {bad}"):
        ops.gather_dot(table[:1], table, ids[None])


def test_wrong_shapes_are_named():
    x = torch.zeros(3, 4)
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.linear(x, x.T)
    with pytest.raises(ValueError, match="residual must have shape"):
        ops.linear(x, x, residual=x)
    with pytest.raises(ValueError, match="gain must have shape"):
        ops.layer_norm(x, x[:, 0], x[0])
    with pytest.raises(ValueError, match="ids must have shape"):
        ops.gather_dot(x, x, torch.zeros(2, 1, dtype=torch.int64))
