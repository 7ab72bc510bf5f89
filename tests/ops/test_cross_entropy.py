from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastrec import ops
from tests.ops.harness import CPU, FLOAT32, GPU, KERNELS, REFERENCE, Target, on, same

REDUCTIONS = ["mean", "sum", "none"]


def loss(target, **options):
    return lambda x, weight, bias=None: ops.linear_cross_entropy(x, weight, target, bias=bias, **options)


def case(target, rows, items, width, ignored=-100):
    labels = torch.randint(items, (rows,)).masked_fill(torch.rand(rows) < 0.2, ignored).to(target.device)
    return labels, [
        target.randn(rows, width),
        target.randn(items, width) * 2 / width**0.5,
        target.randn(items),
    ]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_it_is_torchs_cross_entropy(reduction):
    labels, inputs = case(CPU[0], 30, 50, 8)
    expected = F.cross_entropy(F.linear(*inputs), labels, reduction=reduction)
    torch.testing.assert_close(loss(labels, reduction=reduction)(*inputs), expected)


@on(KERNELS)
@pytest.mark.parametrize(
    ("reduction", "width", "inputs"), [("mean", 64, 2), ("sum", 50, 3), ("none", 1, 3), ("none", 256, 2)]
)
def test_against_float64(target, reduction, width, inputs):
    labels, tensors = case(target, 70, 203, width, ignored=0)
    target.check(loss(labels, reduction=reduction, ignore_index=0), *tensors[:inputs])


@on(CPU + GPU)
@given(
    rows=st.sampled_from([0, 1, 63, 65, 200, 530]),
    items=st.sampled_from([1, 191, 193, 769, 3416, 30_001]),
    width=st.sampled_from([25, 64]),
    reduction=st.sampled_from(REDUCTIONS),
)
def test_sizes_around_the_tiles(target, rows, items, width, reduction):
    labels, inputs = case(target, rows, items, width)
    target.check(loss(labels, reduction=reduction), *inputs)


@on(FLOAT32)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_given_target_logit(target, reduction):
    labels, inputs = case(target, 70, 803, 16)
    labels[::3] = -1

    def call(x, weight, bias, logit):
        return ops.linear_cross_entropy(x, weight, labels, bias=bias, target_logit=logit, reduction=reduction)

    target.check(call, *inputs, target.randn(70) * 5)


@on(CPU)
def test_threads_that_take_whole_blocks(target, threads):
    labels, inputs = case(target, 1100, 403, 16)
    exclude = torch.arange(1100) // 300, torch.randint(2200, (4, 403))

    def call(x, weight, bias, logit):
        return ops.linear_cross_entropy(x, weight, labels, bias=bias, target_logit=logit, exclude=exclude)

    inputs.append(target.randn(1100))
    target.check(call, *inputs)
    with torch.no_grad():
        target.check(call, *inputs)
    assert same(*(target.run(call, *inputs) for count in (1, 3) if not threads(count)))


@on(FLOAT32)
def test_strides_leading_dimensions_and_no_grad(target):
    x, weight = target.randn(5, 3, 32).transpose(0, 1)[..., :16], target.randn(16, 900).T
    call = loss(torch.randint(900, (5, 3), device=target.device).T.int(), reduction="none")
    target.check(lambda x, weight: call(x, weight).sum(), x, weight)
    with torch.no_grad():
        target.check(call, x, weight)


@on(FLOAT32 + REFERENCE)
def test_with_every_target_ignored_all_is_zero(target):
    labels, inputs = case(target, 9, 20, 16)
    assert not any(x.any() for x in target.run(loss(labels.fill_(-100)), *inputs))


@on(FLOAT32)
def test_huge_logits_and_barred_items_stay_finite(target):
    labels, (x, weight, bias) = case(target, 9, 500, 16)
    bias[:400] = -torch.inf
    assert all(x.isfinite().all() for x in target.run(loss(labels % 100 + 400), x * 5e3, weight, bias))


@pytest.mark.parametrize("bad", [-1, 20])
def test_a_target_out_of_range_raises_on_a_cpu(bad):
    with pytest.raises(ValueError, match=f"target holds {bad}"):
        ops.linear_cross_entropy(torch.ones(1, 4), torch.ones(20, 4), torch.tensor([bad]))


@on(FLOAT32)
@pytest.mark.parametrize(("reduction", "sampled"), [("mean", False), ("none", True)])
def test_excluded_items(target, reduction, sampled):
    labels, inputs = case(target, 70, 403, 16)
    groups = target.ints([0] * 30 + [2, 1, 2] + [3] * 37)
    since = torch.randint(-20, 140, (4, 403), device=target.device)
    since[3] = -1  # all but the target
    options = {"reduction": reduction, "exclude": (groups, since)}
    if sampled:
        options["target_logit"], labels[::3] = torch.randn(70, device=target.device), -1
    target.check(loss(labels, **options), *inputs)


def test_what_is_excluded():
    since, labels = torch.tensor([[0, 1, 9, 0]]), torch.tensor([2, 2, 0])
    losses = loss(labels, reduction="none", exclude=(labels * 0, since))(torch.zeros(3, 1), torch.ones(4, 1))
    torch.testing.assert_close(losses.exp(), torch.tensor([2.0, 1.0, 2.0]))
    with pytest.raises(ValueError, match="groups holds 2"):
        loss(labels, exclude=(labels, since))(torch.zeros(3, 1), torch.ones(4, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_call_of_so_few_rows_that_torch_takes_it_keeps_the_ops_promises(dtype):
    hidden, weight = torch.randn(2, 4, dtype=dtype, requires_grad=True), torch.randn(5, 4, dtype=dtype)
    loss = ops.linear_cross_entropy(hidden, weight, torch.tensor([3, 3]), ignore_index=3)
    assert loss == 0
    assert not torch.autograd.grad(loss, hidden)[0].any()
    with pytest.raises(ValueError, match="target holds 5"):
        ops.linear_cross_entropy(hidden, weight, torch.tensor([0, 5]))
    for reduction in "mean", "sum", "none":
        call = partial(ops.linear_cross_entropy, target=torch.tensor([4, 0]), reduction=reduction)
        Target("auto").check(call, hidden, weight)
        assert call(hidden, weight).dtype is torch.float32
