"""The self-check of the GPU kernels: correct kernels pass, and faulty ones fall back with one warning."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastrec
from fastrec import ops, replay
from fastrec.ops import self_check
from fastrec.ops.examples import EXAMPLES
from tests.ops.harness import CUDA, TRITON, on
from tests.test_torch_features import Recorder
from tests.trainings import assert_alike, fit

pytestmark = [pytest.mark.self_check, pytest.mark.filterwarnings("error:fastrec's kernel")]

CUDA_VARIANTS = [
    *((op, {"shared": shared}) for op in ("memory_read", "memory_update") for shared in (False, True)),
    ("orthogonal_project", {}),
]
FLOAT32_VARIANTS = [
    ("adam", {}),
    ("pair_bce", {"padded": False}),
    ("embed", {"dim": 1, "dropout": False}),
    ("gather_dot", {"dim": 130, "ids_per_row": 1}),
    ("layer_norm", {"dim": 2}),
]
TRITON_VARIANTS = [
    ("attention", {"head_dim": 1, "packed": False, "decay": True, "dropout": False}),
    ("scaled_dot_product_attention", {"mask_dtype": torch.bool, "mask_grad": False, "group_size": 1}),
    ("attention_pool", {"grouped": False, "log_weights": True, "value_grad": False}),
    ("linear_cross_entropy", {"reduction": "none", "bias": True, "target_logit": True, "exclude": True}),
    ("masked_softmax", {}),
    ("dropout", {}),
    ("block", {"dim": 24, "ffn_dim": 96, "heads": 2}),
]
SMALL_TRAINING = {"size": 5, "split": None, "valid_negatives": None, "epochs": 3, "heads": 1, "batch_size": 5}
SMALL_TRAINING |= {"blocks": 1, "precision": "float32"}


def get_device(target):
    return torch.empty(0, device=target.device).device


def inject_fault(monkeypatch, kernel, fault):
    """Makes each launch of `kernel` ("module.name") raise, or corrupts an attention kernel's output."""
    module_name, kernel_name = kernel.split(".")
    module = pytest.importorskip(f"fastrec.kernels.{module_name}")
    original = getattr(module, kernel_name)

    class FaultyKernel:
        def __getitem__(self, grid):
            def launch_kernel(*args, **options):
                if fault == "launch":
                    raise RuntimeError("injected launch failure")
                original[grid](*args, **options)
                output = args[{"attention_fwd_kernel": 3, "attention_bwd_dkv_kernel": 5}[kernel_name]][0]
                output.data[..., 0] += {"wrong": 0.01, "nan": torch.nan}[fault]

            return launch_kernel

    monkeypatch.setattr(module, kernel_name, FaultyKernel())


@pytest.fixture
def checked_ops(monkeypatch):
    """The ops for which a check has run."""
    op_names, check_kernel = [], self_check.check_kernel
    monkeypatch.setattr(
        self_check, "check_kernel", lambda op, *args: op_names.append(op) or check_kernel(op, *args)
    )
    return op_names


@pytest.mark.parametrize(
    ("target", "op", "options"),
    [(target, *variant) for target in TRITON for variant in TRITON_VARIANTS]
    + [(target, *variant) for target in TRITON[:1] for variant in FLOAT32_VARIANTS]
    + [(target, *variant) for target in CUDA for variant in CUDA_VARIANTS],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_correct_kernel_passes_and_is_launched(target, op, options, monkeypatch):
    from fastrec.ops import verify

    launches, run_isolated = [], verify._run_isolated

    def record_launches(call, inputs, needs_grad):
        with Recorder() as recorder:
            outputs = run_isolated(call, inputs, needs_grad)
        launches.append(len(recorder.calls))
        return outputs

    monkeypatch.setattr(verify, "_run_isolated", record_launches)
    with fastrec.backend(target.backend):
        assert self_check.check_kernel(op, get_device(target), target.dtype, True, options) is None
    assert launches[0] == 0 and (launches[1] > 0 or op == "adam")  # Adam is no registered operator.


def test_every_gpu_kernel_has_a_tested_variant():
    tested = {op for op, _ in CUDA_VARIANTS + FLOAT32_VARIANTS + TRITON_VARIANTS}
    assert set(EXAMPLES) - tested == {"dot_pool", "linear", "topk"}  # These run torch's code on a GPU.


@on(TRITON[:1])
@pytest.mark.parametrize(
    ("kernel", "fault", "op"),
    [
        ("attention.attention_fwd_kernel", "wrong", "attention"),
        ("attention.attention_bwd_dkv_kernel", "nan", "attention"),
        ("block.linear_bwd_kernel", "launch", "block"),
        ("scatter.scatter_add_kernel", "launch", "embed"),
        ("adam.adam_kernel", "launch", "adam"),
    ],
)
def test_training_falls_back_on_kernel_failure_with_one_warning(target, kernel, fault, op, monkeypatch):
    options = SMALL_TRAINING | {"device": target.device}
    with fastrec.backend("reference"):
        expected = fit("bce", **options)
    inject_fault(monkeypatch, kernel, fault)
    monkeypatch.setattr(replay, "can_capture", lambda device: True)  # A capture on a CPU would raise.
    monkeypatch.setattr(replay, "WARM_UP", 1)
    with fastrec.backend(target.backend), pytest.warns(RuntimeWarning) as caught:
        actual = fit("bce", **options)
    (message,) = [str(warning.message) for warning in caught if "self-check" in str(warning.message)]
    assert f"kernel {op} (" in message and self_check.get_device_name(get_device(target)) in message
    assert_alike(actual, expected)


@on(TRITON[:1])
def test_loaded_run_falls_back_on_kernel_failure(target, monkeypatch, tmp_path):
    expected = fit("bce", **SMALL_TRAINING, out=tmp_path).recommend(k=3)
    inject_fault(monkeypatch, "attention.attention_fwd_kernel", "wrong")
    with fastrec.backend(target.backend), pytest.warns(RuntimeWarning, match="kernel attention"):
        actual = fastrec.load(tmp_path, target.device).recommend(k=3)
    assert actual.item_id.equals(expected.item_id)
    assert actual.score.tolist() == pytest.approx(expected.score.tolist(), abs=1e-5)


@on(TRITON[:1])
@pytest.mark.parametrize("compiled", [False, True])
def test_accelerated_layer_falls_back_to_torch(target, compiled, monkeypatch):
    layer, x = torch.nn.MultiheadAttention(16, 2).to(target.device), target.randn(5, 3, 16)
    mask = torch.ones(5, 5, dtype=torch.bool, device=target.device).triu(1)

    def run_layer(x):
        return layer(x, x, x, attn_mask=mask, need_weights=False)[0]

    expected = run_layer(x)
    fastrec.accelerate(layer)
    inject_fault(monkeypatch, "attention.attention_fwd_kernel", "wrong")
    torch.compiler.reset()
    call = (
        torch.compile(run_layer, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else run_layer
    )
    with fastrec.backend(target.backend), pytest.warns(RuntimeWarning, match="kernel scaled_dot_product"):
        torch.testing.assert_close(call(x), expected)


@on(TRITON[:1])
def test_results_are_cached_by_variant_and_versions(target, checked_ops, monkeypatch):
    def count_checks(x):
        self_check.forget_results()
        checked_ops.clear()
        with fastrec.backend(target.backend):
            ops.dropout(x, 0.5), ops.dropout(x, 0.1)
        return len(checked_ops)

    x = target.randn(4, 4)
    assert [count_checks(x), count_checks(x), count_checks(x.half())] == [1, 0, 1]
    for path in self_check.get_cache_directory(x.device).iterdir():
        path.write_bytes(b"\xff")
    assert [count_checks(x), count_checks(x)] == [1, 0]
    self_check.clear_cache(x.device)
    assert count_checks(x) == 1
    monkeypatch.setattr(self_check, "get_device_name", lambda device: "another GPU")
    assert count_checks(x) == 1
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert count_checks(x) == 1


@on(TRITON[:1])
@pytest.mark.parametrize(("fault", "check_count"), [("wrong", 1), ("launch", 2)])
def test_mismatch_is_cached_and_exception_is_retried(target, fault, check_count, checked_ops, monkeypatch):
    inject_fault(monkeypatch, "attention.attention_fwd_kernel", fault)
    for _ in range(2):
        self_check.forget_results()
        with fastrec.backend(target.backend), pytest.warns(RuntimeWarning, match="kernel attention"):
            ops.attention(*target.randn(3, 1, 4, 1, 16), None)
    assert len(checked_ops) == check_count


@on(TRITON[:1])
def test_lost_context_raises_once_and_is_cached(target, checked_ops, monkeypatch):
    inject_fault(monkeypatch, "dropout.dropout_kernel", "launch")
    monkeypatch.setattr(self_check, "_is_context_lost", lambda device: True)
    with fastrec.backend(target.backend):
        with pytest.raises(RuntimeError, match="Restart the program"):
            ops.dropout(target.randn(4, 4), 0.5)
        self_check.forget_results()
        with pytest.warns(RuntimeWarning, match="injected launch failure"):
            ops.dropout(target.randn(4, 4), 0.5)
    assert checked_ops == ["dropout"]


@on(TRITON[:1])
def test_out_of_memory_is_raised_and_not_cached(target, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    pytest.importorskip("fastrec.kernels.dropout")
    with fastrec.backend(target.backend):
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr("fastrec.kernels.dropout.dropout", run_out_of_memory)
            ops.dropout(target.randn(4, 4), 0.5)
        assert self_check.is_verified("dropout", target.randn(4, 4))


@on(TRITON[:1])
def test_unwritable_cache_is_not_an_error(target, checked_ops, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTREC_CACHE_DIR", str(tmp_path / "file"))
    with fastrec.backend(target.backend), ThreadPoolExecutor(4) as executor:
        assert all(executor.map(self_check.is_verified, ["dropout"] * 4, target.randn(4, 4)))
    assert checked_ops == ["dropout"]


@on(TRITON[:1])
@pytest.mark.parametrize("mode", ["plain", "inference", "autocast", "checkpoint", "reentrant"])
def test_check_neither_sees_nor_changes_the_callers_state(target, mode, checked_ops):
    def apply_dropout(x):
        if mode in ("checkpoint", "reentrant"):
            return checkpoint(ops.dropout, x, 0.5, use_reentrant=mode == "reentrant")
        contexts = {"inference": torch.inference_mode(), "autocast": torch.autocast(target.device)}
        with contexts.get(mode, nullcontext()):
            return ops.dropout(x, 0.5)

    def run_step():
        torch.manual_seed(0)
        x = target.randn(8, 8).requires_grad_()
        with fastrec.backend(target.backend):
            if (out := apply_dropout(x)).requires_grad:
                out.sum().backward()
        return out, x.grad, target.randn(1)

    torch.testing.assert_close(run_step(), run_step(), atol=0, rtol=0)
    assert checked_ops


def test_cpu_kernels_are_not_checked(checked_ops):
    ops.dropout(torch.ones(4, 4), 0.5)
    assert not checked_ops
