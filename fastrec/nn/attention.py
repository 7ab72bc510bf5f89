"""torch.nn.MultiheadAttention on the attention kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastrec.nn.dropout import drop
from fastrec.ops.dispatch import may_hand_over, needs_torch, watched
from fastrec.ops.sdpa import LEAST_SCORES, Heads, attend_heads


class MultiheadAttention(nn.MultiheadAttention):
    """torch's layer: the same arguments, results and state dict. A query that sees no key gets no NaN."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        padding = key_padding_mask
        arguments = query, key, value, padding, need_weights, attn_mask, average_attn_weights, is_causal
        if torch_wins(self, query, key, need_weights):
            result = super().forward(*arguments)
            # Only torch's inference kernel and its matrix of weights make NaN of a query that sees no key.
            safe = (padding is None and attn_mask is None) or (self.training and not need_weights)
            if safe or not has_nan(result[0]):
                return result
        if not covers(self, query, key, value, padding, attn_mask, is_causal):
            return super().forward(*arguments)
        parts = _project(self, query, key, value)
        if single := query.ndim == 2:
            parts = [x.unsqueeze(1 - self.batch_first) for x in parts]
        causal = bool(is_causal) and padding is None and not need_weights  # when torch trusts the hint
        mask = None if causal else merged(attn_mask, padding, self.num_heads, query.dtype)
        heads, p = Heads(self.num_heads, self.head_dim, self.batch_first), self.dropout * self.training
        weights = None
        if need_weights:
            q, k, v = heads.split(parts)
            weights = drop(_weights(q, k, mask), p) if p else _weights(q, k, mask)
            mixed = heads.merge(weights @ v)
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = attend_heads(parts, heads, mask, p, causal)
        last = self.out_proj
        out = F.linear(mixed, last.weight, last.bias)
        if single:
            return out.squeeze(1 - self.batch_first), None if weights is None else weights.squeeze(0)
        return out, weights


def torch_wins(
    layer: nn.MultiheadAttention, query: Tensor, key: Tensor, weights: bool, slack: int = 1
) -> bool:
    """Whether to try torch's code first: a call on the CPU that is small, or has nothing to fuse."""
    if not may_hand_over(query) or needs_torch(query, key) or key.ndim < 2:
        return False
    drops = layer.training and layer.dropout > 0
    if weights and not drops:
        return True
    keys = key.shape[-2 if layer.batch_first else 0]
    queries = query.numel() // layer.head_dim
    if weights:
        return queries * keys < 2 * LEAST_SCORES
    # A query also has a cost of its own.
    return queries * (keys + min(2 * keys, 16)) < (LEAST_SCORES // 2 if drops else 2 * slack * LEAST_SCORES)


def has_nan(x: Tensor) -> bool:
    return not torch.equal(x, x)  # one call, where `isnan` and `any` are three


def covers(
    layer: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    causal: bool,
) -> bool:
    """Whether this call is ours. All others, and so all wrong ones, run torch's code."""
    if needs_torch(query, key, value, padding, mask) or layer.bias_k is not None or layer.add_zero_attn:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not (2 <= len(q) <= 3 and len(q) == len(k) == len(v)) or 0 in q or 0 in k:
        return False
    along = int(layer.batch_first and len(q) == 3)
    batch, queries, keys = (q[1 - along],) if len(q) == 3 else (), q[along], k[along]
    if (q[-1], k[-1], v[-1]) != (layer.embed_dim, layer.kdim, layer.vdim) or (k[0], k[-2]) != (v[0], v[-2]):
        return False
    if batch and k[1 - along] != batch[0]:
        return False
    for x in padding, mask:
        if x is not None and (x.dtype not in (torch.bool, query.dtype) or x.device != query.device):
            return False
    if padding is not None and padding.shape != (*batch, keys):
        return False
    if mask is None:
        return not causal
    each = (layer.num_heads * (batch[0] if batch else 1),) if mask.ndim == 3 else ()
    return mask.shape == (*each, queries, keys)


def merged(mask: Tensor | None, padding: Tensor | None, heads: int, dtype: torch.dtype) -> Tensor | None:
    """A layer's two masks, in which True hides, as one for scaled_dot_product_attention, where it keeps."""
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        padding = padding.view(-1, 1, 1, padding.shape[-1])
        if mask is None:
            mask = padding
        elif mask.dtype == padding.dtype:
            mask = mask | padding if mask.dtype == torch.bool else mask + padding
        else:
            mask = _additive(mask, dtype) + _additive(padding, dtype)
    return ~mask if mask is not None and mask.dtype == torch.bool else mask


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if hidden.dtype != torch.bool:
        return hidden
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _project(layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """[qkv], [q, kv] or [q, k, v]: one product for each distinct input."""
    weight, bias, width = layer.in_proj_weight, layer.in_proj_bias, layer.embed_dim
    weights: Any
    if weight is None:
        inputs, sizes = [query, key, value], [width] * 3
        weights = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    elif query is key and key is value:
        return [F.linear(query, weight, bias)]
    else:
        inputs, sizes = (
            ([query, key], [width, 2 * width]) if key is value else ([query, key, value], [width] * 3)
        )
        weights = weight.split_with_sizes(sizes)
    biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
    return [F.linear(*args) for args in zip(inputs, weights, biases, strict=True)]


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """A caller who asks for the matrix of weights leaves nothing to fuse."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return scores.softmax(-1)
    bias = _additive(~mask, scores.dtype) if mask.dtype == torch.bool else mask
    blind = bias.detach().amax(-1, keepdim=True) == -torch.inf
    if watched():  # Selective checkpointing may have cached `scores`, which must then stay unchanged.
        scores = scores.clone()
    if q.is_cpu and not is_dynamo_compiling() and not blind.any():  # saves two passes where asking is free
        return scores.add_(bias).softmax(-1)
    return scores.add_(bias.masked_fill(blind, 0)).softmax(-1) * ~blind
