"""Every op in `verify.examples`, and every layer, under the parts of torch that wrap a model."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fastrec
from fastrec.ops.dispatch import ISAS, OPERATOR_FUNCTIONS
from fastrec.ops.verify import examples

OPS = {name: (call, inputs) for name, call, inputs in examples(torch.device("cpu"))}


def future(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def hidden(x):
    return torch.arange(x.shape[1]) > 4 * torch.arange(x.shape[0])[:, None]


def packed(block, x):
    values, offsets = fastrec.nn.pack(x, ~hidden(x))
    return fastrec.nn.unpack(block(values, offsets), offsets, x.shape[1])


def attention():
    return fastrec.nn.MultiheadAttention(16, 2, 0.2, batch_first=True)


def encoder(**options):
    return lambda: fastrec.nn.TransformerEncoderLayer(16, 2, 24, 0.2, batch_first=True, **options)


LAYERS = {
    "Dropout": (fastrec.nn.Dropout, lambda f, x: f(x)),
    "MultiheadAttention": (attention, lambda f, x: f(x[:, 1:], x, x, hidden(x), False)[0]),
    "MultiheadAttention with weights": (attention, lambda f, x: f(x, x, x, attn_mask=future(x))[0]),
    "TransformerEncoderLayer": (encoder(), lambda f, x: f(x, future(x), is_causal=True)),
    "pre-norm GELU": (encoder(norm_first=True, activation="gelu"), lambda f, x: f(x, future(x), hidden(x))),
    "pack, PackedBlock, unpack": (lambda: fastrec.nn.PackedBlock(16, 2, 0.2), packed),
}


class Model(nn.Module):
    """An op or a layer, with its inputs as parameters."""

    def __init__(self, name):
        super().__init__()
        self.layer = LAYERS[name][0]() if name in LAYERS else None
        self.call, inputs = (LAYERS[name][1], [torch.randn(3, 11, 16)]) if name in LAYERS else OPS[name]
        self.inputs = nn.ParameterList(x.clone() for x in inputs)

    def forward(self, *inputs):
        return self.call(*inputs) if self.layer is None else self.call(self.layer, *inputs)


@pytest.fixture(params=[*OPS, *LAYERS])
def model(request):
    with fastrec.backend(ISAS[0]):  # or the layers would hand such small calls to torch
        yield Model(request.param)


def step(model, forward=None, inputs=None):
    """The output and every gradient, with the same masks each time."""
    inputs = inputs or list(model.inputs)
    torch.manual_seed(0)
    out = (model if forward is None else forward)(*inputs)
    model.zero_grad()
    if out.requires_grad:
        out.float().sin().sum().backward()
    return [out.detach(), *(x.grad for x in (*model.parameters(), *inputs) if x.grad is not None)]


def test_compile_traces_it_whole_with_dynamic_shapes(model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, length in [(3, 11), (5, 70)] if model.layer else [(0, 0)]:
        # Parameters would keep their shapes.
        inputs = [torch.randn(batch, length, 16)] if model.layer else model.inputs
        ours, eager = ([x.detach().requires_grad_() for x in inputs] for _ in range(2))
        with torch.compiler.set_stance("fail_on_recompile" if length > 11 else "default"):
            torch.testing.assert_close(step(model, compiled, ours), step(model, None, eager))


def test_autocast_gives_the_dtypes_and_about_the_values_of_the_reference(model):
    def cast(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return model(*inputs)

    ours = step(model, cast)
    with fastrec.backend("reference"):
        expected, exact = step(model, cast), step(model)
    assert [x.dtype for x in ours] == [x.dtype for x in expected]
    for a, b, truth in zip(ours, expected, exact, strict=True):
        assert (a - truth).norm() <= 3 * (b - truth).norm() + 0.02 * truth.norm() + 1e-4


def test_inference_mode(model):
    expected = step(model)[0]
    with torch.inference_mode():
        torch.testing.assert_close(step(model, inputs=[x.clone() for x in model.inputs]), [expected])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_masks(model, reentrant):
    expected = step(model)
    if len(expected) == 1:
        pytest.skip("it has no gradient")
    torch.testing.assert_close(
        step(model, lambda *x: checkpoint(model, *x, use_reentrant=reentrant)), expected
    )


@pytest.mark.parametrize("namespace", ["fastrec", "aten"])
def test_selective_checkpointing_may_cache_any_operator(model, namespace):
    def choose_policy(context, op, *args, **kwargs):
        is_cached = op.namespace == namespace and (namespace == "fastrec" or op.name().endswith("mm"))
        return CheckpointPolicy.MUST_SAVE if is_cached else CheckpointPolicy.PREFER_RECOMPUTE

    def forward(*inputs):
        context_fn = partial(create_selective_checkpoint_contexts, choose_policy)
        return checkpoint(model, *inputs, use_reentrant=False, context_fn=context_fn)

    torch.testing.assert_close(step(model, forward), step(model))


def test_every_operator_is_functional():
    for name in OPERATOR_FUNCTIONS:
        assert not getattr(torch.ops.fastrec, name).default._schema.is_mutable, name


def test_a_deep_copy_repeats_it_bit_for_bit_in_deterministic_mode(model):
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(step(copy.deepcopy(model)), step(model), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("error:Grad strides")
def test_ddp(model, group):
    expected, wrapped = step(model), nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    for _ in range(2 if len(expected) > 1 else 1):  # the second raises if a gradient was missed in the first
        torch.testing.assert_close(step(wrapped.module, wrapped), expected)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "fastrec":
            self.calls[op] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
        return result


@pytest.mark.parametrize("name", OPS)
def test_opcheck_passes_the_kernels_that_an_op_calls(name):
    with Recorder() as recorder:
        step(Model(name))
    if not recorder.calls:
        pytest.skip("it has no kernel")
    torch.use_deterministic_algorithms(True)  # An element that no kernel writes is then NaN, and differs.
    try:
        for op, args in recorder.calls.items():
            assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    finally:
        torch.use_deterministic_algorithms(False)


def test_inductor_compiles_operators_with_optional_and_list_outputs():
    models = [Model(name) for name in ("attention", "linear_cross_entropy", "memory_update")]
    model = nn.ModuleList(models)
    model.inputs = [x for part in models for x in part.inputs]

    def forward(*_):
        return sum(part(*part.inputs).sin().mean() for part in models)

    compiled = torch.compile(forward, fullgraph=True, options={"fallback_random": True})
    torch.testing.assert_close(step(model, compiled), step(model, forward))
