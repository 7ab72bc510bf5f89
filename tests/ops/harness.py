"""The harness that every op plugs into: where its kernels can run, and what each of them must satisfy."""

from dataclasses import dataclass

import pytest
import torch

import fastrec
from fastrec.ops.dispatch import EMULATED, HAS_TRITON, ISAS
from fastrec.ops.verify import error_shares, results


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def __str__(self):
        return f"{self.device}-{self.backend}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def ints(self, values, dtype=torch.int64):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def run(self, call, *inputs):
        with fastrec.backend(self.backend):
            return results(call, inputs)

    def check(self, call, *inputs):
        """Output and gradients are as exact as eager's, repeat bit for bit, and leave the inputs alone."""
        before = [x.clone() for x in inputs]
        with fastrec.backend(self.backend):
            shares = error_shares(call, inputs)
        assert max(shares) <= 1, shares
        if not self.interpreted:  # which has no races to catch, and is slow
            assert same(self.run(call, *inputs), self.run(call, *inputs))
        assert same(inputs, before)


def same(these, those):
    return all(torch.equal(a, b) for a, b in zip(these, those, strict=True))


def on(targets):
    return pytest.mark.parametrize("target", targets, ids=str)


HALVES = (torch.float16, torch.bfloat16)
CPU = [Target(isa) for isa in ISAS]
CPU_HALF = [Target("auto", "cpu", dtype) for dtype in HALVES]
REFERENCE = [Target("reference")]
GPU = [Target("auto", "cuda")] if torch.cuda.is_available() else []
if GPU:
    TRITON = [*GPU, *(Target("auto", "cuda", dtype) for dtype in HALVES)]
else:  # the interpreter's bfloat16 products are wrong
    TRITON = [Target("triton", "cpu", dtype) for dtype in (torch.float32, torch.float16) if HAS_TRITON]
CUDA = [*GPU, *(Target("auto", "cuda", dtype) for dtype in HALVES if GPU)]
if EMULATED:  # in the process that tests/test_shim.py starts
    CUDA = [Target("cuda", "cpu", dtype) for dtype in (torch.float32, *HALVES)]
KERNELS = CPU + CPU_HALF + TRITON
FLOAT32 = CPU + TRITON[:1]
