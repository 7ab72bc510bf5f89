"""Between padded batches and packed ones."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fastrec.ops.tensors import as_offsets, assert_offsets, check_offsets, check_shape, indices

SMALL = 1 << 17  # elements. From here on indexing by rows pays for its steps, above all in backward.


def pack(padded: Tensor, lengths: Tensor, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """padded [sequences, length, ...] -> values [tokens, ...] and offsets [sequences + 1].

    lengths: [sequences], or a boolean mask [sequences, length] that is True at the tokens.
    left: with lengths, the padding comes before the tokens.
    """
    if padded.ndim < 2:
        raise ValueError(f"padded must have shape [sequences, length, ...], got {list(padded.shape)}")
    count, length = padded.shape[:2]
    if getattr(lengths, "dtype", None) == torch.bool:
        check_shape("the mask", lengths, count, length)
        mask, lengths = lengths, lengths.sum(1)
    else:
        lengths = indices("lengths", lengths, padded)
        check_shape("lengths", lengths, count)
        mask = _mask(lengths, length, left)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    if is_compiling():
        assert_offsets(offsets, count * length, length)
    elif not _within(offsets, length):
        raise ValueError(f"lengths must lie between 0 and the padded length, {length}")
    if not is_compiling() and (padded.numel() < SMALL or padded.dtype.itemsize < 4):
        return padded[mask], offsets
    return padded.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0]), offsets


def unpack(
    values: Tensor, offsets: Tensor, length: int | None = None, *, left: bool = False, fill: float = 0
) -> Tensor:
    """values [tokens, ...] and offsets [sequences + 1] -> [sequences, length, ...].

    length: the longest sequence's by default. left: the padding comes before the tokens. fill: its value.
    """
    if values.ndim == 0:
        raise ValueError("values must have shape [tokens, ...], got []")
    offsets = as_offsets("offsets", offsets, values)
    lengths = offsets.diff()
    if is_compiling():  # where no shape may depend on the offsets
        length = int(F.pad(lengths, (0, 1)).max()) if length is None else length
        assert_offsets(offsets, values.shape[0], length)
        mask = _mask(lengths, length, left)
        tokens = (mask.flatten().cumsum(0) - 1).view_as(mask).where(mask, values.shape[0])
        return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[tokens]
    used, longest = check_offsets(offsets, values.shape[0])
    if length is not None and longest > length:
        raise ValueError(f"length is {length}, but the longest sequence has {longest} tokens")
    mask = _mask(lengths, longest if length is None else length, left)
    values, shape = values if used == values.shape[0] else values[:used], mask.shape + values.shape[1:]
    if shape.numel() < 4 * SMALL:
        return values.new_full(shape, fill).index_put_((mask,), values)
    out = values.new_full((mask.numel(), *shape[2:]), fill)
    return out.index_copy_(0, mask.flatten().nonzero()[:, 0], values).view(shape)


def _within(offsets: Tensor, length: int) -> bool:
    try:
        return check_offsets(offsets, sys.maxsize)[1] <= length
    except ValueError:
        return False


def _mask(lengths: Tensor, length: int, left: bool) -> Tensor:
    """Which cells [sequences, length] hold a token."""
    places = (length - 1, -1, -1) if left else (0, length, 1)
    return torch.arange(*places, device=lengths.device) < lengths.unsqueeze(1)
