"""torch.nn.Dropout, without a stored mask."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastrec import ops
from fastrec.ops.dispatch import KERNEL_DTYPES, may_hand_over, needs_torch, pinned

LEAST = 1 << 14  # elements; below this, the cost of a call outweighs torch's slow random numbers


class Dropout(nn.Dropout):
    """torch's layer, with other random masks."""

    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p, self.training, self.inplace)


def drop(x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
    """F.dropout. A GPU keeps torch's kernel, which is fused already."""
    if not (training and 0 < p < 1) or needs_torch(x) or x.dtype not in KERNEL_DTYPES:
        return F.dropout(x, p, training, inplace)
    if (may_hand_over(x) and x.numel() < LEAST) or not (x.is_cpu or pinned()):
        return F.dropout(x, p, training, inplace)
    if x.is_contiguous() or is_dynamo_compiling():
        out = _in_rows(x, p)
    else:  # torch keeps the order of the dimensions in memory, and callers take views that rely on it
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        out = torch.movedim(_in_rows(x.permute(order), p), tuple(range(x.ndim)), order)
    return x.copy_(out) if inplace else out


def _in_rows(x: Tensor, p: float) -> Tensor:
    """The kernel pays for each row, so narrow ones are joined."""
    return ops.dropout(x.flatten(), p).view_as(x) if x.ndim > 1 and x.shape[-1] < 8 else ops.dropout(x, p)
