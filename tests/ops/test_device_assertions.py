"""On a GPU, invalid offsets and ids fail a device-side assertion, as they do in torch's own ops."""

import subprocess
import sys

import pytest
import torch

import fastrec
from fastrec import ops
from fastrec.ops.tensors import assert_offsets
from tests.ops.harness import GPU, TRITON

INVALID_OFFSETS = [[0, 7, 5], [0, 4, 11], [-1, 4, 10], [2, 4, 10], [0, 4, 2**40]]
INVALID_IDS = [[0, -1], [10, 0], [0, 2**32]]


def get_valid_offsets(x):
    return torch.tensor([0, 4, 10], device=x.device)


# name -> function of x [10, 16] and the indices
OFFSET_CALLS = {
    "attention": lambda x, offsets: ops.attention(*[x[:, None]] * 3, offsets),
    "key_offsets": lambda x, offsets: ops.attention(
        *[x[:, None]] * 3, get_valid_offsets(x), key_offsets=offsets
    ),
    "block": lambda x, offsets: fastrec.nn.PackedBlock(16).to(x.device)(x, offsets),
    "pool": lambda x, offsets: ops.attention_pool(x[:2], x, x, x[0], offsets),
}
ID_CALLS = {
    "embed_ids": lambda x, ids: ops.embed(x, ids, x, ids * 0),
    "embed_positions": lambda x, ids: ops.embed(x, ids * 0, x, ids),
    "gather_dot": lambda x, ids: ops.gather_dot(x[:2], x, ids[:, None]),
    "target": lambda x, ids: ops.linear_cross_entropy(x[:2], x, ids),
    "exclude": lambda x, ids: ops.linear_cross_entropy(
        x[:2], x, ids * 0, exclude=(ids, ids.new_zeros(10, 10))
    ),
    "pool_groups": lambda x, ids: ops.attention_pool(x[:2], x, x, x[0], get_valid_offsets(x), groups=ids),
}
CALLS = OFFSET_CALLS | ID_CALLS


def run_call(name, indices, device):
    CALLS[name](torch.randn(10, 16, device=device), torch.tensor(indices, device=device)).sum().item()


@pytest.mark.skipif(GPU or not TRITON, reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", CALLS)
def test_interpreter_asserts_on_invalid_indices(name):
    takes_offsets = name in OFFSET_CALLS
    with fastrec.backend("triton"):
        run_call(name, [0, 4, 10] if takes_offsets else [1, 0], "cpu")
        for indices in INVALID_OFFSETS if takes_offsets else INVALID_IDS:
            with pytest.raises(
                Exception, match="offsets must start at 0" if takes_offsets else "out of range"
            ):
                run_call(name, indices, "cpu")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["attention", "gather_dot", "target"])  # one for each asserting kernel
def test_cuda_asserts_on_invalid_indices(name):
    """In a subprocess, because a failed assertion destroys the CUDA context."""
    indices = (INVALID_OFFSETS if name in OFFSET_CALLS else INVALID_IDS)[0]
    program = f"from {__name__} import run_call; run_call({name!r}, {indices}, 'cuda')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr, result.stderr
    assert ("offsets must" if name in OFFSET_CALLS else "out of range") in result.stdout + result.stderr


@pytest.mark.parametrize("offsets", [*INVALID_OFFSETS, [0, 1, 10]])
def test_torch_assertion_rejects_invalid_offsets_and_long_sequences(offsets):
    assert_offsets(torch.tensor([0, 2, 10]), 10, 8)
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        assert_offsets(torch.tensor(offsets), 10, 8)


def test_compiled_padding_asserts_on_invalid_lengths():
    options = {"fullgraph": True, "backend": "aot_eager"}
    with pytest.raises(RuntimeError, match="offsets must"):
        torch.compile(fastrec.nn.unpack, **options)(torch.ones(10), torch.tensor([0, 1, 10]), 8)
    with pytest.raises(RuntimeError, match="offsets must"):
        torch.compile(fastrec.nn.pack, **options)(torch.ones(2, 8), torch.tensor([9, 1]))
