"""Element offsets of 2^31 and more. The buffers are huge, but only the accessed pages are allocated."""

import mmap

import pytest
import torch

from fastrec import ops
from tests.ops.harness import TRITON, on

ROWS, DIM = 17, 16
STRIDE = 150_000_000  # Row 15 starts past element 2^31, within even the smallest tile.

pytestmark = on(TRITON[1:2])


def copy_with_row_stride(x, stride):
    """Returns a copy of `x` [rows, dim] whose rows are `stride` elements apart."""
    size = (len(x) - 1) * stride + x.shape[1]
    if x.is_cuda:
        buffer = x.new_empty(size)
    else:  # Reading a private anonymous mapping allocates nothing.
        buffer = torch.frombuffer(mmap.mmap(-1, size * x.itemsize, mmap.MAP_PRIVATE), dtype=x.dtype)
    return buffer.as_strided(x.shape, (stride, 1)).copy_(x)


CALLS = {
    "attention": lambda x: ops.attention(*[x[None, :, None]] * 3, None),
    "sequence_first_sdpa": lambda x: ops.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.2),
    "cross_entropy": lambda x: ops.linear_cross_entropy(x, x, torch.arange(len(x), device=x.device)),
    "pool": lambda x: ops.attention_pool(x[-1:], x, x, x[0], torch.tensor([0, len(x)], device=x.device)),
}


def assert_stride_invariant(target, call, x, stride):
    torch.testing.assert_close(
        target.run(call, copy_with_row_stride(x, stride)), target.run(call, x), atol=4e-3, rtol=4e-3
    )


@pytest.mark.parametrize("name", CALLS)
def test_offsets_within_a_tile_exceed_int32(target, name):
    assert_stride_invariant(target, CALLS[name], target.randn(ROWS, DIM), STRIDE)


def test_dropout_stride_of_2_to_the_31(target):
    assert_stride_invariant(target, lambda x: ops.dropout(x, 0.5), target.randn(2, DIM), 2**31)
