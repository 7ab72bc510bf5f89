"""Device-side assertions on offsets and ids, as torch's indexing kernels make them.

The host does not wait: a failure surfaces as a CUDA error at a later call. These are separate launches
because an assertion is a function call, and on sm_90 a call serializes a kernel's `wgmma` instructions.
The kernels that follow still clamp their indices, so they stay inside their tensors in any case.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.rows import launch

BLOCK = tl.constexpr(1024)
# Launch options that compile `tl.device_assert` in. The dropout hash overflows on purpose.
ASSERTION_OPTIONS = {"debug": True, "sanitize_overflow": False}


@triton.jit(do_not_specialize=["sequence_count", "row_count"])
def assert_offsets_kernel(Offsets: tl.tensor, sequence_count: tl.int64, row_count: tl.int64) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(Offsets + index, index <= sequence_count, row_count)
    end = tl.load(Offsets + index + 1, index < sequence_count, row_count)
    tl.device_assert(
        (start <= end) & ((index > 0) | (start == 0)),
        "offsets must start at 0, never decrease and end within the rows",
    )


@triton.jit(do_not_specialize=["id_count", "row_count", "ignore_index"])
def assert_ids_kernel(
    Ids: tl.tensor, id_count: tl.int64, row_count: tl.int64, ignore_index: tl.int64, HAS_IGNORED: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(Ids + index, index < id_count, 0)
    is_valid = ((ids >= 0) & (ids < row_count)) | (index >= id_count)
    if HAS_IGNORED:
        is_valid |= ids == ignore_index
    tl.device_assert(is_valid, "a target or group id is out of range")


def assert_offsets(offsets: Tensor, row_count: int) -> None:
    """Asserts that `offsets` [sequences + 1] start at 0, never decrease and end within `row_count`."""
    programs = triton.cdiv(len(offsets), BLOCK.value)
    launch(assert_offsets_kernel, programs, offsets, len(offsets) - 1, row_count, **ASSERTION_OPTIONS)


def assert_ids(ids: Tensor, row_count: int, ignore_index: int | None = None) -> None:
    """Asserts that each of `ids` [n] lies in [0, row_count) or equals `ignore_index`."""
    arguments = ids, len(ids), row_count, ignore_index or 0, ignore_index is not None
    launch(assert_ids_kernel, triton.cdiv(len(ids), BLOCK.value), *arguments, **ASSERTION_OPTIONS)
