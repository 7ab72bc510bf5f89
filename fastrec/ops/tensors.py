"""What every op does to its tensors on the way to a kernel."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import fastrec._C as _C

# glibc hands freed blocks back to the system, and touching their pages anew costs as much as a kernel's
# arithmetic. Once it has seen a block this large freed, it keeps smaller ones (mallopt(3), M_MMAP_THRESHOLD).
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def rows(x: Tensor) -> Tensor:
    """`x` with a last stride of 1, which is all that kernels ask of a layout."""
    return x if x.stride()[-1] == 1 or x.shape[-1] == 1 else x.contiguous()


def matrix(x: Tensor) -> Tensor:
    """[..., width] as [rows, width]."""
    return rows(x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x.reshape(1, x.numel()))


def shaped(out: Tensor, like: Tensor) -> Tensor:
    """Undoes `matrix`. Even a view that changes nothing costs a step in each direction."""
    return out if like.ndim == 2 else out.view_as(like)


def empty(like: Tensor, *shape: int) -> Tensor:
    """A contiguous output of the dtype and device of `like`, and of its shape unless one is given."""
    # Sizes passed as one tuple take torch four times as long.
    return like.new_empty(*shape) if shape else torch.empty_like(like, memory_format=torch.contiguous_format)


def autocasting(x: Tensor) -> bool:
    # Autocast rejects the meta device. torch 2.11 cannot trace `torch.amp.is_autocast_available`.
    return torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast(x: Tensor) -> Tensor:
    """`x` as a matrix product would take it under torch.autocast."""
    if autocasting(x) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def promoted(**tensors: Tensor) -> list[Tensor]:
    """Checked floats of one dtype. Under torch.autocast they may differ, and all take the widest."""
    given = list(tensors.values())
    if autocasting(given[0]):
        dtype = reduce(torch.promote_types, [x.dtype for x in given])
        tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
    check_floats(**tensors)
    return list(tensors.values())


def widened(x: Tensor) -> Tensor:
    """Half precision as float32."""
    return x.float() if x.dtype.itemsize < 4 else x


def native(x: Tensor) -> bool:
    """Whether the processor multiplies this half precision itself. torch's products then outrun ours."""
    return x.dtype is torch.bfloat16 and _C.multiplies_bfloat16


class _NoContext:
    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Without gradients this skips autograd's bookkeeping, which costs more than a small kernel."""
    if not torch.is_grad_enabled():
        return function.forward(_NoContext(), *args)
    if is_dynamo_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return function.apply(*args)
    # Function.apply's own Python serves only those three.
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def distinct(*tensors: Tensor) -> Sequence[Tensor]:
    """torch.compile cannot trace a Function that is given one tensor twice."""
    return [x.view_as(x) for x in tensors] if is_dynamo_compiling() else tensors


def first_order(op: str) -> None:
    """Called in backward. Without it, a second derivative through a kernel would silently be zero."""
    if torch.is_grad_enabled():
        raise RuntimeError(f'{op} has no second derivative; run it under fastrec.backend("reference")')


def check_floats(**tensors: Tensor | None) -> None:
    """The tensors that are given share one floating dtype and one device. The first is given."""
    first, *others = tensors.values()
    assert first is not None
    dtype, cpu = first.dtype, first.is_cpu
    sound = dtype.is_floating_point
    for x in others:
        if x is not None and not (x.dtype is dtype and (x.is_cpu if cpu else x.device == first.device)):
            sound = False
    if not sound:
        found = ", ".join(f"{name}: {x.dtype} on {x.device}" for name, x in tensors.items() if x is not None)
        raise ValueError(f"expected one floating dtype on one device, got {found}")


def check_shape(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")


def check_broadcast(name: str, x: Tensor, *shape: int) -> None:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or not all(size == 1 or size == full for size, full in sizes):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got {list(x.shape)}")


def indices(name: str, x: Tensor, like: Tensor) -> Tensor:
    """Integers as kernels read them: int64 and contiguous."""
    if (kind := getattr(x, "dtype", type(x))) not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be a tensor of int32 or int64, got {kind}")
    if not (x.is_cpu and like.is_cpu) and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with the other inputs, got {x.device}")
    return (x if kind is torch.int64 else x.long()).contiguous()


def as_offsets(name: str, x: Tensor, like: Tensor) -> Tensor:
    x = indices(name, x, like)
    if x.ndim != 1 or x.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(x.shape)}")
    return x


def assert_offsets(offsets: Tensor, row_count: int, max_len: int) -> None:
    """`check_offsets` as an asynchronous assertion. No sequence may be longer than `max_len`."""
    lengths = offsets.diff()
    is_valid = (lengths == lengths.clamp(0, max_len)).all() & (offsets[0] == 0) & (offsets[-1] <= row_count)
    torch._assert_async(
        is_valid, "offsets must start at 0, never decrease, end within the rows, and fit the maximum length"
    )


def check_offsets(offsets: Tensor, count: int) -> tuple[int, int]:
    """-> the last offset, and the longest sequence's length. It waits for the device."""
    if not is_dynamo_compiling() and offsets.is_cpu and _C.plain((offsets,)):
        return _C.check_offsets(offsets, count)
    bounds = offsets.tolist()
    lengths = [end - start for start, end in pairwise(bounds)] or [0]
    if bounds[0] != 0 or min(lengths) < 0 or bounds[-1] > count:
        raise ValueError(f"offsets must start at 0, never decrease and end within the {count} rows")
    return bounds[-1], max(lengths)
