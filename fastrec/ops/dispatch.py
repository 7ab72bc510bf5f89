"""Which code runs an op: its reference, a CPU kernel, a Triton kernel or a CUDA kernel."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

import fastrec._C as _C

Launch = Callable[..., None]  # launch(inputs, *outputs) runs a kernel, which writes into the outputs

ISAS: list[str] = _C.isas  # the instruction sets that this processor runs, widest first
HAS_TRITON = importlib.util.find_spec("triton") is not None
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_TRITON_WIDTH = 256  # wider tiles do not fit a GPU's shared memory
TRITON_MODULES: dict[str, str] = {}  # by kernel, filled as they register
CUDA_KERNELS: set[str] = set()
OPERATOR_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # what `define_operator` has decorated, by name
OLDEST_CARD = (7, 5)  # that setup.py builds for


def _load_cuda() -> tuple[Any, str]:
    """The CUDA kernels if they can run beside this torch, and how they stand, in words."""
    try:
        module = importlib.import_module("fastrec._cuda")
    except ImportError:
        return None, "not built (that needs nvcc)"
    # A driver runs no newer CUDA than its own, and torch's is the only one that it is known to run.
    if torch.version.hip or int((torch.version.cuda or "99").split(".")[0]) < module.version // 1000:
        return None, f"built for CUDA {module.version // 1000}, which is too new for this torch"
    return module, f"built for CUDA {module.version // 1000}"


CUDA, CUDA_STATE = _load_cuda()
EMULATED = CUDA is not None and CUDA.emulated  # the tests' build, which runs on the CPU

_PLAIN = (Tensor, torch.nn.Parameter)
# By back end. Under "reference", kernels run only in a backward pass whose forward came before it.
_CPU = {isa: getattr(_C, isa) for isa in ISAS} | dict.fromkeys(("auto", "reference"), getattr(_C, ISAS[0]))
_library = torch.library.Library("fastrec", "DEF")
_backend = "auto"  # one for the process: backward passes run on threads of torch's own


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses the code behind every op, for the whole process, while the block runs.

    "reference" is plain PyTorch. An instruction set ("avx2", ...) pins the CPU kernels to it. "triton" also
    sends CPU tensors to the Triton kernels, for TRITON_INTERPRET=1. "auto" is the default.
    """
    global _backend
    choices = ["auto", "reference", "triton", *ISAS, *["cuda"] * EMULATED]
    if name not in choices:
        raise ValueError(f"unknown backend {name!r}; this machine has {', '.join(choices)}")
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def route(x: Tensor, *, triton: bool = False, cuda: bool = False) -> str:
    """The back end for `x`: "reference", "triton", "cuda" or an instruction set.

    triton, cuda: whether the op has such a kernel.
    """
    if _backend == "reference" or x.dtype not in KERNEL_DTYPES:
        return "reference"
    if x.is_cpu and _backend == "cuda":
        return "cuda" if cuda else "reference"
    if x.is_cpu and _backend != "triton":
        return ISAS[0] if _backend == "auto" else _backend
    if cuda and (x.is_meta or (x.is_cuda and CUDA is not None)):
        return (
            "cuda" if x.is_meta or torch.cuda.get_device_capability(x.device) >= OLDEST_CARD else "reference"
        )
    # The meta device stands in for a GPU, so that it tests the same path.
    return "triton" if triton and HAS_TRITON and (x.is_cuda or x.is_meta or x.is_cpu) else "reference"


def uses_gpu_kernels(x: Tensor) -> bool:
    """Returns whether a kernel launched for `x` is GPU code: on a GPU, interpreted or emulated."""
    return x.is_cuda or (_backend in ("triton", "cuda") and x.is_cpu)


def pinned() -> bool:
    """Whether a back end was asked for by name."""
    return _backend != "auto"


def may_hand_over(x: Tensor) -> bool:
    """The one rule for a CPU call that torch would run faster: it goes there, unless a back end is pinned.

    Ops ask this before they look at sizes, since under torch.compile each such test would cost a graph.
    """
    return _backend == "auto" and x.is_cpu and not is_dynamo_compiling()


def needs_torch(*tensors: Tensor | None) -> bool:
    """Whether a drop-in replacement has to run torch's own code, whatever the shapes.

    Exporters, torch.func and forward-mode gradients know only torch's operators, and so do tensor subclasses.
    """
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or x.is_nested or x.layout is not torch.strided):
            return True
    if is_dynamo_compiling():
        # torch 2.11 traces `torch.compiler.is_exporting()` as True, also under torch.compile.
        is_exporting = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
        return is_exporting or torch._C._are_functorch_transforms_active()
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def fusable(first: Tensor, *others: Tensor | None, half: bool = False) -> bool:
    """Whether a small fusion takes its CPU kernel. Mixed precision is better served by torch."""
    dtype = first.dtype
    if not (dtype is torch.float32 or (half and dtype in KERNEL_DTYPES)) or not first.is_cpu:
        return False
    for x in others:
        if x is not None and not (x.dtype is dtype and x.is_cpu):
            return False
    return _backend not in ("reference", "triton") and not torch.is_autocast_enabled("cpu")


def on_triton(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a small fusion takes its Triton kernel, as float32 does on a GPU, also under autocast."""
    if route(first, triton=True) != "triton" or needs_torch(first, *others):
        return False
    for x in (first, *others):
        if x is None or x.dtype is not torch.float32 or x.device != first.device or 0 in x.shape:
            return False
    return True


def launcher(name: str) -> Callable[..., None]:
    """Triton is imported only when one of its kernels first runs."""
    return getattr(importlib.import_module(f"fastrec.kernels.{TRITON_MODULES.get(name, name)}"), name)


def watched() -> bool:
    """Whether anything records or intercepts operators, and so has to see them pass the dispatcher."""
    return bool(
        is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
    )


def _stored(x: Any) -> Any:
    """The dispatcher turns a gradient that is known to be zero, and has no memory, into one expanded 0."""
    return x.contiguous() if isinstance(x, Tensor) and x.is_floating_point() and not any(x.stride()) else x


def _launch_cuda(name: str, x: Tensor, *args: Any) -> None:
    with torch.cuda.device_of(x):
        if x.is_cuda:
            CUDA.use(x.device.index, torch.cuda.current_stream().cuda_stream)
        getattr(getattr(CUDA, str(x.dtype).removeprefix("torch.")), name)(x, *args)


def on_cpu(name: str, args: tuple[Any, ...], inputs: int | None = None) -> None:
    """inputs: how many of `args` are only read. Half precision after those is written."""
    function = getattr(_CPU.get(_backend, _CPU["auto"]), name)
    function(torch.get_num_threads(), len(args) if inputs is None else inputs, *args)


def define_operator(
    schema: str, *, triton: str | None = None, cuda: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the decorated function as a functional operator, which torch's transforms can trace or cache.

    The function takes `launch` and the arguments of `schema`. It allocates the outputs, calls
    `launch(inputs, *outputs)` and returns them. It also serves as the meta kernel, with a `launch` that does
    nothing, so the outputs' shapes must depend on no tensor's device or values.

    The operator's name is that of a kernel in `_C`, in the module `triton` of `fastrec.kernels`, and with
    `cuda` in `_cuda`. On plain CPU tensors, calls skip the dispatcher, which costs more than a small kernel.
    """
    name = _library.define(schema)

    def launch_on_cpu(inputs: tuple[Any, ...], *outputs: Any) -> None:
        getattr(_CPU[_backend], name)(torch.get_num_threads(), len(inputs), *inputs, *outputs)

    def launch(inputs: tuple[Any, ...], *outputs: Any) -> None:
        x, *args = *map(_stored, inputs), *outputs
        if cuda and (x.is_cuda or _backend == "cuda"):
            _launch_cuda(name, x, *args)
        elif x.is_cuda or route(x, triton=triton is not None) == "triton":
            with torch.cuda.device_of(x):
                launcher(name)(x, *args)
        else:
            on_cpu(name, (x, *args), len(inputs))

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATOR_FUNCTIONS[name] = function
        if triton:
            TRITON_MODULES[name] = triton
        if cuda:
            CUDA_KERNELS.add(name)
        for dispatch_key in ("CPU", "CUDA") if triton or cuda else ("CPU",):
            _library.impl(name, partial(function, launch), dispatch_key)
        _library.impl(name, partial(function, lambda *args: None), "Meta")
        # Each op's autograd Function, not the operator, defines its gradients.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        operator = getattr(torch.ops.fastrec, name).default

        def call(*args: Any) -> Any:
            if not watched() and _backend in _CPU and _C.plain(args):
                return function(launch_on_cpu, *args)
            return operator(*args)

        return call

    return register
