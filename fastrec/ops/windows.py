"""Self-attention within windows that overlap, as those of a user's consecutive impressions do.

Window w begins at the token `starts[w]`. Results are packed by `offsets`, whose last is `total`.
"""

import torch
from torch import Tensor

from fastrec.ops.attention import self_attention
from fastrec.ops.dispatch import Launch, define_operator, fusable
from fastrec.ops.tensors import check_shape, empty, rows

SHARED = 2  # windows for each token, from which the kernel is quicker than attending in each


@define_operator("window_attention(Tensor qkv, Tensor starts, Tensor offsets, SymInt total) -> Tensor")
def _forward(launch: Launch, qkv: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    launch((qkv, starts, offsets), out := empty(qkv, total, *qkv.shape[2:]))
    return out


def window_attention(qkv: Tensor, starts: Tensor, offsets: Tensor, total: int, max_len: int) -> Tensor:
    """[tokens, 3, heads, width] -> [total, heads, width]. Only a CPU without gradients shares the work."""
    check_shape("offsets", offsets, len(starts) + 1)
    if total <= SHARED * len(qkv) or qkv.requires_grad or not fusable(qkv):
        return self_attention(unfold(qkv, starts, offsets, total), offsets, causal=False, max_len=max_len)
    return _forward(rows(qkv), starts, offsets, total)


def unfold(x: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Each window's rows of `x`, end to end."""
    shifts = (starts - offsets[:-1]).repeat_interleave(offsets.diff(), output_size=total)
    return x.index_select(0, shifts + torch.arange(total, device=x.device))
