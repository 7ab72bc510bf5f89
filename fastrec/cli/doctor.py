"""`fastrec doctor`: versions, what was built, and each op held to its reference on each device."""

import platform
from importlib import metadata

import torch

import fastrec
import fastrec._C as _C
from fastrec.ops.dispatch import CUDA_KERNELS, CUDA_STATE, HAS_TRITON, ISAS, TRITON_MODULES, route
from fastrec.ops.examples import STEP_EXAMPLES, Call
from fastrec.ops.self_check import bypass_checks, check_kernel, clear_cache
from fastrec.ops.verify import error_shares, examples


@bypass_checks()
def examine() -> bool:
    """Prints the findings, and says whether every op passed. Clears the GPU's cached self-checks."""
    gpu = torch.cuda.is_available()
    versions = {name: metadata.version(name) for name in ["torch", "numpy", *["triton"] * HAS_TRITON]}
    print(
        f"fastrec {fastrec.__version__}, Python {platform.python_version()}",
        *map(" ".join, versions.items()),
        sep=", ",
    )
    threads = f"{torch.get_num_threads()} threads" if _C.openmp else "one thread (built without OpenMP)"
    print(f"CPU kernels: {', '.join(ISAS)} on {platform.machine()}; {threads}; compiler {_C.compiler}")
    print(f"Triton kernels: {'ready' if HAS_TRITON else 'none, since Triton is not installed'}")
    print(f"CUDA kernels (memory, projection): {CUDA_STATE}")
    print(f"GPU: {torch.cuda.get_device_name() if gpu else 'none that torch can use'}\n")

    print(f"{'op':30}{'device':8}{'back end':11}error, as a share of what is allowed")
    passed = True
    for device in ["cpu", *["cuda"] * gpu]:
        for name, call, inputs in examples(torch.device(device)):
            verdict = _check(call, inputs)
            passed &= verdict.endswith(" ok")
            own = name.replace("scaled_dot_product_attention", "sdpa")
            names = {own, f"{own}_forward", f"{own.split('_')[0]}_forward"}
            where = route(
                inputs[0], triton=bool(names & set(TRITON_MODULES)), cuda=bool(names & CUDA_KERNELS)
            )
            print(f"{name:30}{device:8}{where:11}{verdict}", flush=True)
    if gpu:
        clear_cache(torch.device("cuda"))
        for name in STEP_EXAMPLES if HAS_TRITON else ():
            failure = check_kernel(name, torch.device("cuda"), torch.float32, True, {})
            passed &= failure is None
            status = f"FAILED: {failure.reason}" if failure else "ok"
            print(f"{name:30}{'cuda':8}{'triton':11}{status}", flush=True)
    return passed


def _check(call: Call, inputs: list[torch.Tensor]) -> str:
    try:
        share = max(error_shares(call, inputs))
    except Exception as error:  # a broken driver or compiler is a finding too
        return f"FAILED: {error!r}"
    return f"{share:.2f} {'ok' if share <= 1 else 'FAILED'}"
