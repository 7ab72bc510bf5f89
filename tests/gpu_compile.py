"""Compiles the launches that the ops really make for each supported GPU architecture, without one at hand.

    python -m tests.gpu_compile [--all | ARCHITECTURE ...]

Exits with 1 if a kernel needs more shared memory than its card has, or spills more than it may.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from fastrec import nn, ops
from fastrec.ops import block, dispatch
from fastrec.ops.bce import pair_bce

# KiB of shared memory that one thread block may use, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100, where the accumulators of matrix products are stored
CUDA_STACK = 64  # bytes for each thread
FEW = [
    (75, torch.float32, 256, True, 0.2),
    (86, torch.float16, 50, False, 0.0),
    (100, torch.bfloat16, 128, True, 0.2),
    (120, torch.bfloat16, 64, False, 0.0),
    (90, torch.bfloat16, 64, True, 0.2),
    (90, torch.float32, 64, True, 0.2),
]
HALVES = {arch: torch.float16 if arch == 75 else torch.bfloat16 for arch in SHARED_KIB}
SHAPES = [
    (1, True, 0.2),
    (50, True, 0.2),
    (64, True, 0.2),
    (64, False, 0.0),
    (128, True, 0.2),
    (256, True, 0.2),
]
ALL = [
    (arch, dtype, *shape)
    for arch, half in HALVES.items()
    for dtype in (half, torch.float32)
    for shape in SHAPES
]


def spill_limit(arch, dtype, width):
    """Bytes of stack for each thread."""
    if arch == 75:  # without tensor cores it need only fit
        return float("inf")
    if dtype.itemsize == 2 and width in (32, 64):
        return 0 if arch in (80, 90) else 128  # The tiles are chosen for these two.
    return 2048


class Launch(TorchDispatchMode):
    """Meta tensors stop at an operator's fake. This hands them on to its Triton launcher."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "fastrec":
            return op(*args, **(kwargs or {}))
        name = op.name().removeprefix("fastrec::")
        launcher = dispatch.launcher(name)
        return dispatch.OPERATOR_FUNCTIONS[name](lambda inputs, *outputs: launcher(*inputs, *outputs), *args)


def passes(value, kind):
    """Whether Triton's launcher would take the argument. An annotation overrides the type of its value."""
    if isinstance(kind, tuple):
        return all(map(passes, value, kind))
    if kind in ("i32", "i64"):
        return isinstance(value, int) and -(half := 1 << int(kind[1:]) - 1) <= value < half
    return kind == "constexpr" or isinstance(value, torch.Tensor if kind[0] == "*" else int | float)


def launches(arch, dtype, width, causal, p):
    """Runs the ops on meta tensors, but only compiles. -> (kernel, shared, registers, stack)"""
    card = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(card)
    compiled = []

    def launch(jit, grid, *args, **options):
        compiled.append(kernel := jit.warmup(*args, grid=grid, **options))
        assert options["enable_fp_fusion"]
        assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        for name, value in (dict(zip(jit.arg_names, args, strict=False)) | options).items():
            assert passes(value, kernel.src.signature.get(name, "constexpr")), (
                f"{kernel.name}: {name}={value}"
            )

    triton.JITFunction.__getitem__ = lambda jit, grid: partial(launch, jit, grid)
    x = torch.empty(1000, 2, width, dtype=dtype, device="meta", requires_grad=True)
    offsets = torch.empty(9, dtype=torch.int64, device="meta")
    with Launch():
        if not causal:
            ops.linear_cross_entropy(x[:8, 0].detach(), x[:, 1].detach(), offsets[1:])
        seen = (offsets[1:], offsets.new_empty(3, 1000)) if causal else None
        bias, given = (None, None) if p else (x[:, 0, 0], x[:8, 0, 0])
        ops.linear_cross_entropy(x[:8, 0], x[:, 1], offsets[1:], bias=bias, target_logit=given, exclude=seen)
        pooled = x[:8, 0], x[:, 0], x[:, 1], x[0, 0], offsets
        if p:
            ops.attention_pool(*pooled, groups=offsets[1:]).sum().backward()
        else:
            sum(out.sum() for out in ops.attention_pool(*pooled, log_weights=True)).backward()
        ops.dropout(
            ops.attention(x, x, x, offsets, causal=causal, dropout_p=p, decay=causal and p), p
        ).backward(x.detach())
        if width in (50, 64) and dtype.itemsize == 2:
            q = x.view(5, 200, 2, width).transpose(1, 2)
            kv, bias = q[:, : 2 if p else 1], x.new_empty(2, 200, 200)
            mask = bias.bool() if p else bias.requires_grad_()
            ops.scaled_dot_product_attention(q, kv, kv, mask, p, enable_gqa=True).backward(q.detach())
        # Short rows under a broadcast mask, or long ones along the first dimension.
        scores, dim = (x, -1) if causal else (x.flatten(0, 1).repeat(50, 1), 0)
        mask = torch.empty(len(scores), *[1] * (scores.ndim - 2), width, dtype=torch.bool, device="meta")
        ops.masked_softmax(scores, mask, dim).backward(scores.detach())
        if not causal:  # Sizes and strides past int32, which the interpreter would not reject.
            ops.dropout(x.new_empty(2, 2**31).detach(), 0.5)
            wide_rows = x.new_empty(2, 2**31)[:, :width].detach()
            ops.linear_cross_entropy(wide_rows, wide_rows, offsets[:2], ignore_index=-(2**40))
        if causal and width > 1:
            step(dtype, width, p, offsets)
    return [(kernel.name, kernel.metadata.shared, *resources(kernel.asm["cubin"])) for kernel in compiled]


def step(dtype, width, p, offsets):
    """The small fusions of SASRec's training. Autocast knows no meta device, so its choice is put in."""
    if width * dtype.itemsize > block.GPU_ROW:
        return
    table = torch.empty(100, width, device="meta", requires_grad=True)
    ids, layer = offsets.new_empty(1000, 2), nn.PackedBlock(width, dropout=p, expansion=4).to("meta")
    with patch.object(block, "_products", lambda _: dtype):
        x = layer(ops.embed(table, ids[:, 0], table, ids[:, 1], dropout_p=p), offsets)
    scores = ops.gather_dot(ops.layer_norm(x, table[0], table[1]), table, ids)
    pair_bce(scores, ids[:, 0] > 0, ids[:, 0] > 0).backward()
    dispatch.launcher("adam")([(x.detach(),) * 5 for x in layer.parameters()], 0.1, (0.9, 0.9), 0.1)


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage(file.name)).groups())


def usage(path):
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)


def cuda_fails():
    """The kernels that nvcc built. The build forgives a failure of nvcc; this does not."""
    if dispatch.CUDA is None:
        print(f"CUDA kernels: {dispatch.CUDA_STATE}")
        return bool(shutil.which(os.environ.get("NVCC", "nvcc")))
    sections = re.findall(r"arch = (sm_\d+)(.*?)(?=arch = |\Z)", usage(dispatch.CUDA.__file__), re.S)
    missing = {f"sm_{arch}" for arch in SHARED_KIB} - {arch for arch, code in sections if "REG:" in code}
    if failed := bool(missing) and dispatch.CUDA.version >= 12080:  # The first nvcc that knows them all.
        print(f"CUDA kernels: FAILED, not built for {', '.join(sorted(missing))}")
    for arch, code in sections:
        mangled = r"\d((?:memory|project)_[a-z_]+)I(f|6__half|13__nv_bfloat16)\S*"
        pattern = mangled + r"\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
        for name, dtype, registers, stack, shared in re.findall(pattern, code):
            failed |= (spills := int(stack) > CUDA_STACK)
            print(
                f"{arch} {dtype.lstrip('0123456789_')} {name}:"
                f" shared={shared} registers={registers} stack={stack} {'FAILED' if spills else 'ok'}"
            )
    return failed


def main(cases):
    failed = cuda_fails()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for case, kernels in zip(cases, pool.map(launches, *zip(*cases, strict=True)), strict=True):
            arch, dtype, width, causal, p = case
            for name, shared, registers, stack in kernels:
                fits = shared <= SHARED_KIB[arch] << 10 and stack <= spill_limit(arch, dtype, width)
                failed |= not fits
                print(
                    f"sm_{arch} {dtype} width={width} causal={causal} p={p} {name}:"
                    f" shared={shared} registers={registers} stack={stack} {'ok' if fits else 'FAILED'}",
                    flush=True,
                )
    return failed


if __name__ == "__main__":
    selected = [case for case in ALL if {"--all", f"sm_{case[0]}"} & set(sys.argv)]
    sys.exit(main(selected or FEW))
