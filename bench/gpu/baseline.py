"""The GPU baseline: SASRec's training step as an expert writes it in PyTorch.

Tokens are packed, attention is FlashAttention with offsets and dropout, everything else is compiled, the
products are bfloat16, Adam is fused, and the whole step is replayed as one CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.baseline import PlainSASRec
from fastrec import ops, replay
from fastrec.settings import Settings

NAME = "FlashAttention, compiled, CUDA graph"
FLASH_HEAD_ALIGNMENT = 8  # FlashAttention requires a head dimension that is a multiple of this.


class PackedBatch(NamedTuple):
    """`offsets` is int32 [sequences + 1]. The other fields are [tokens]."""

    items: Tensor
    positions: Tensor
    offsets: Tensor
    targets: Tensor
    negatives: Tensor
    token_mask: Tensor


def convert_batch(batch: Sequence[Tensor]) -> PackedBatch:
    """Converts one of fastrec's static-shape batches for the BCE loss. This is not timed."""
    items, positions, offsets, _, targets, negatives, _ = batch
    token_mask = torch.arange(len(items), device=items.device) < offsets[-1]
    return PackedBatch(items, positions, offsets.int(), targets, negatives, token_mask)


class MaskGradient(torch.autograd.Function):
    """The identity, whose gradient is zero where `mask` is False."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return dout.where(*ctx.saved_tensors, 0), None


def compute_attention(qkv: Tensor, batch: PackedBatch, max_len: int, dropout_p: float) -> Tensor:
    """Causal attention: `qkv` [tokens, 3, heads, head_dim] -> [tokens, heads, head_dim].

    FlashAttention skips the padding past the last offset, and leaves its output and gradient uninitialized.
    """
    head_dim, offsets, mask = qkv.shape[-1], batch.offsets, batch.token_mask[:, None, None]
    qkv = MaskGradient.apply(qkv, mask[..., None])
    if padding := -head_dim % FLASH_HEAD_ALIGNMENT:
        qkv = F.pad(qkv, (0, padding))
    if qkv.is_cpu:  # A rehearsal: torch has no packed attention on a CPU.
        out = ops.self_attention(qkv, offsets, dropout_p=dropout_p, scale=head_dim**-0.5)
    else:
        out = torch.ops.aten._flash_attention_forward(
            *qkv.unbind(1), offsets, offsets, max_len, max_len, dropout_p, True, False, scale=head_dim**-0.5
        )[0]
    return out[..., :head_dim].where(mask, 0)


class PackedSASRec(PlainSASRec):
    """The weights of `PlainSASRec`, applied to packed tokens."""

    def forward(self, batch: PackedBatch) -> Tensor:
        """Returns the mean BCE loss."""
        input_dropout, *blocks, final_norm = self.body
        # One lookup, so one dense gradient.
        inputs, targets, negatives = self.items(torch.stack([batch.items, batch.targets, batch.negatives]))
        x = input_dropout(inputs * inputs.shape[1] ** 0.5 + self.places(batch.positions))
        for block in blocks:
            qkv = block.qkv(block.norm(x)).unflatten(1, (3, block.heads, -1))
            attended = compute_attention(qkv, batch, self.places.num_embeddings, block.p)
            x = x + F.dropout(block.merge(attended.flatten(1)), block.p)
            x = x + block.network(x)
        x = final_norm(x)
        losses = F.softplus(-(x * targets).sum(1)) + F.softplus((x * negatives).sum(1))
        return losses.where(batch.token_mask, 0).sum() / batch.token_mask.sum()


def make_step(item_count: int, settings: Settings, device: torch.device) -> Callable[[PackedBatch], Tensor]:
    """Returns a function that trains a new model on one batch and returns the loss."""
    with device:
        model = PackedSASRec(item_count, settings)
    is_graphed = replay.can_capture(device)
    optimizer = torch.optim.Adam(
        model.parameters(), settings.lr, betas=(0.9, 0.98), fused=True, capturable=is_graphed
    )
    compiled_model = torch.compile(model, fullgraph=True, dynamic=False)

    def run_step(batch: PackedBatch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            loss = compiled_model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return replay.Replay(run_step, device) if is_graphed else run_step
