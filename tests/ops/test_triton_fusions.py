"""The Triton kernels of SASRec's training step, on a GPU or in the interpreter."""

import pytest
import torch

import fastrec
from fastrec import ops
from fastrec.ops.bce import pair_bce
from fastrec.ops.block import Options, block
from fastrec.ops.verify import results
from fastrec.train.adam import BETAS, EPSILON, Adam
from tests.ops.harness import GPU, TRITON, on
from tests.ops.test_block import inputs, offsets_of
from tests.test_torch_features import Recorder

pytestmark = on(TRITON[:1])
HALF = torch.bfloat16 if GPU else torch.float16  # the interpreter's bfloat16 products are wrong
shapes = pytest.mark.parametrize(("rows", "width"), [(1, 7), (139, 50), (5000 if GPU else 90, 130)])


def check(target, kernel, call, *inputs):
    with Recorder() as recorder:
        target.run(call, *inputs)
    assert f"fastrec::{kernel}" in [op.name() for op in recorder.calls]
    target.check(call, *inputs)


@pytest.mark.parametrize(
    ("dim", "heads", "expansion", "lengths", "p", "half"),
    [
        (50, 1, 1, [5, 0, 31], 0.3, False),
        (50, 1, 1, [5, 0, 131], 0.3, True),
        (18, 3, 3, [17], 0.0, False),
        (50, 2, 3, [9, 4], 0.3, False),  # Each head and the hidden layer are padded.
        (40, 4, 1, [9, 4], 0.3, True),
        (64, 1, 4, [200, 3, 90] * 60 if GPU else [9, 30], 0.3, True),
        (128, 2, 1, [700 if GPU else 7, 1], 0.0, True),
    ],
)
def test_block(target, dim, heads, expansion, lengths, p, half):
    offsets = None if len(lengths) == 1 else offsets_of(lengths).to(target.device)

    @torch.autocast(target.device, HALF, enabled=half)
    def call(x, *weights):
        return block(x, list(weights), offsets, Options(heads, True, float(heads > 1), 0.01, 0.1), p)

    given = inputs(sum(lengths) + 21, dim, expansion)
    check(target, "block_backward", call, *(x.to(target.device) for x in given))


@shapes
def test_layer_norm(target, rows, width):
    given = target.randn(rows, width + 2)[:, 2:] + 3, target.randn(width), target.randn(2 * width)[::2]
    check(target, "layer_norm_backward", lambda *x: ops.layer_norm(*x, 0.0), *given)


@shapes
@pytest.mark.parametrize("p", [0, 0.3])
def test_embed(target, rows, width, p):
    ids, positions = (target.ints(torch.randint(count, (rows,))) for count in (91, 5))

    def call(table, places):
        return ops.embed(table, ids, places, positions, scale=3, dropout_p=p)

    check(target, "embed_backward", call, target.randn(91, width), target.randn(5, width + 2)[:, 2:])


@shapes
def test_gather_dot(target, rows, width):
    ids, given = target.ints(torch.randint(91, (3, rows))).T, (target.randn(n, width) for n in (rows, 91))
    check(target, "gather_dot_backward", lambda *x: ops.gather_dot(*x, ids), *given)


def table_gradient(target, x):
    """Of one row that every row of `x` picks, and of one that none does."""
    table, ids = target.randn(2, 1).requires_grad_(), target.ints([[0]] * len(x))
    with fastrec.backend(target.backend):
        ops.gather_dot(torch.tensor(x, device=target.device)[:, None], table, ids).sum().backward()
    return table.grad[:, 0].tolist()


@pytest.mark.parametrize("size", [0.0, 2.0**-100, 1.0, -(2.0**110)])
def test_integer_sums_hold_any_size(target, size):
    assert table_gradient(target, [size * 1.9921875] * 127) == [size * 1.9921875 * 127, 0]
    assert table_gradient(target, [size, size * 2**-20, -size]) == [size * 2**-20, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_integer_sums_hide_no_overflow(target, bad):
    assert torch.tensor(table_gradient(target, [1.0, bad])).isnan().all()


@pytest.mark.parametrize(("tokens", "count"), [(1, None), (700, None), (20_000, 17_001)])
def test_bce(target, tokens, count):
    real = torch.rand(tokens, device=target.device) < 0.9
    counted = count and torch.arange(tokens, device=target.device) < count
    check(target, "pair_bce", lambda x: pair_bce(x, real, counted) * tokens, target.randn(tokens, 2) * 30)


def test_adam_takes_torchs_steps(target):
    ours = [target.randn(*shape) for shape in [(1,), (512,), (3, 400), (), *[(5,)] * 31]]
    theirs = [x.double() for x in ours]
    optimizers = Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1, BETAS, EPSILON)
    for step in range(3):
        for x, y in list(zip(ours, theirs, strict=True))[step == 0 :]:  # the first is a step behind
            x.grad = torch.randn_like(x)
            y.grad = x.grad.double()
        with fastrec.backend(target.backend):
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours, [y.float() for y in theirs])


def test_torch_compile_traces_them_whole(target):
    layer, ids = fastrec.nn.PackedBlock(8).to(target.device), target.ints([0, 2, 1])

    def call(table):
        x = ops.layer_norm(layer(ops.embed(table, ids, table * 2, ids + 0), None), table[0], table[1])
        return pair_bce(ops.gather_dot(x, table, ids[:, None].repeat(1, 2)), ids > 0, None)

    with fastrec.backend(target.backend):
        given, compiled = [target.randn(3, 8)], torch.compile(call, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(results(compiled, given), results(call, given))
