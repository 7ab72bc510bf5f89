"""torch.nn.TransformerEncoderLayer on the fused ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as registry

from fastrec import ops
from fastrec.nn.attention import MultiheadAttention, covers, has_nan, merged, torch_wins
from fastrec.nn.dropout import Dropout, drop
from fastrec.ops.dispatch import may_hand_over, needs_torch
from fastrec.ops.linear import MAX_WEIGHTS, apply_relu
from fastrec.ops.sdpa import Heads, attend_heads

NARROW = 128  # on wider rows torch's own steps are as fast

_DROPOUTS = (nn.Dropout, Dropout)
_PARTS = {
    "self_attn": (nn.MultiheadAttention, MultiheadAttention),
    "linear1": (nn.Linear,),
    "linear2": (nn.Linear,),
    "norm1": (nn.LayerNorm,),
    "norm2": (nn.LayerNorm,),
    "dropout": _DROPOUTS,
    "dropout1": _DROPOUTS,
    "dropout2": _DROPOUTS,
}


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """torch's layer: the same arguments, results and state dict. A query that sees no key gets no NaN."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn.__class__ = MultiheadAttention
        for part in self.dropout, self.dropout1, self.dropout2:
            part.__class__ = Dropout

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        padding, parts = src_key_padding_mask, _stock_parts(self)
        if parts is None or not covers(parts[0], src, src, src, padding, src_mask, is_causal):
            return super().forward(src, src_mask, padding, is_causal)
        if (out := _infer(self, parts, src, src_mask, padding)) is not None:
            return out
        attention, widen, narrow, norm1, norm2, *dropouts = parts
        inner, first, second = (part.p * part.training for part in dropouts)
        causal = bool(is_causal) and padding is None
        mask = None if causal else merged(src_mask, padding, attention.num_heads, src.dtype)
        heads = Heads(attention.num_heads, attention.head_dim, attention.batch_first and src.ndim == 3)
        before1, before2 = (norm1, norm2) if self.norm_first else (None, None)

        x, outer, merge = src.flatten(0, -2), src.shape[0], attention.out_proj
        qkv = _step(x, attention.in_proj_weight, attention.in_proj_bias, before1)
        qkv = qkv.view(outer, -1, qkv.shape[-1])
        mixed = attend_heads([qkv], heads, mask, attention.dropout * attention.training, causal)
        x = _step(mixed.flatten(0, 1), merge.weight, merge.bias, p=first, residual=x)
        x = x if self.norm_first else _norm(norm1, x)

        activation = self.activation
        if _is_relu(activation):
            hidden = _step(x, widen.weight, widen.bias, before2, relu=True, p=inner)
        else:
            hidden = activation(_step(x, widen.weight, widen.bias, before2).view(*src.shape[:-1], -1))
            hidden = drop(hidden, inner).flatten(0, -2)
        x = _step(hidden, narrow.weight, narrow.bias, p=second, residual=x)
        return (x if self.norm_first else _norm(norm2, x)).view(src.shape)


def _infer(
    layer: nn.TransformerEncoderLayer,
    parts: list[Any],
    x: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
) -> Tensor | None:
    """The result of torch's inference kernel, where that is the faster one and is right.

    It reads a bias as a hidden key, and makes NaN where all keys are hidden. Calling it directly saves the
    time that it takes to look for both.
    """
    attention, widen, narrow, norm1, norm2 = parts[:5]
    if torch.is_grad_enabled() or attention.num_heads % 2 or not attention.batch_first or x.ndim != 3:
        return None
    if any(part.training for part in parts) or torch._C._is_any_autocast_enabled() or norm1.eps != norm2.eps:
        return None
    if layer.activation is not F.gelu and not _is_relu(layer.activation):
        return None
    bare = mask is None and padding is None  # its masked softmax is slow
    if not (
        torch_wins(attention, x, x, False, 4 if bare else 1) and torch.backends.mha.get_fastpath_enabled()
    ):
        return None
    weights = [attention.in_proj_weight, attention.in_proj_bias]
    for part in attention.out_proj, norm1, norm2, widen, narrow:
        weights += part.weight, part.bias
    if any(w is None for w in weights) or needs_torch(*weights) or _has_bias(mask) or _has_bias(padding):
        return None
    mask, padding = (m if m is None else m.bool() for m in (mask, padding))
    options = layer.activation is F.gelu, layer.norm_first, norm1.eps
    arguments: Any = *weights[:4], *options, *weights[4:], *attention.merge_masks(mask, padding, x)
    out = torch._transformer_encoder_layer_fwd(x, attention.embed_dim, attention.num_heads, *arguments)
    return out if bare or not has_nan(out) else None


def _is_relu(activation: Any) -> bool:
    return activation is F.relu or (type(activation) is nn.ReLU and not _customised(activation))


def _has_bias(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point() and bool(torch.threshold(mask, -1e4, 0).any())


def _customised(part: nn.Module) -> bool:
    return bool(
        part._forward_hooks
        or part._forward_pre_hooks
        or part._backward_hooks
        or part._backward_pre_hooks
        or "forward" in part.__dict__
    )


def _stock_parts(layer: nn.TransformerEncoderLayer) -> list[Any] | None:
    """The sublayers, unless one is replaced or hooked. Fused steps read their weights and never call them."""
    stock, own = nn.TransformerEncoderLayer, type(layer)
    if own._sa_block is not stock._sa_block or own._ff_block is not stock._ff_block:
        return None
    if "_sa_block" in layer.__dict__ or "_ff_block" in layer.__dict__ or registry._has_any_global_hook():
        return None
    parts: list[Any] = []
    for name, kinds in _PARTS.items():
        part: Any = layer._modules.get(name)
        if type(part) not in kinds or _customised(part):
            return None
        parts.append(part)
    return parts if len(parts[3].normalized_shape) == len(parts[4].normalized_shape) == 1 else None


def _fuses(x: Tensor, weight: Tensor, least: int) -> bool:
    """Whether a fused step wins. It saves trips to memory, which takes `least` rows to matter."""
    if not x.is_cpu or x.dtype is not torch.float32 or needs_torch(weight):
        return False
    return not (may_hand_over(x) and x.shape[0] < least)


def _norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    gain = layer.weight
    if x.shape[1] <= NARROW and _fuses(x, gain, 1024):
        return ops.layer_norm(x, gain, layer.bias, layer.eps)
    return F.layer_norm(x, layer.normalized_shape, gain, layer.bias, layer.eps)


def _step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: nn.LayerNorm | None = None,
    relu: bool = False,
    p: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """ops.linear, or its steps one by one where those are faster."""
    saves = p > 0 or ((relu or residual is not None) and min(weight.shape) <= NARROW // 2)
    if saves and weight.numel() <= MAX_WEIGHTS and _fuses(x, weight, 512 if p else 4096):
        before = None if norm is None else (norm.weight, norm.bias, norm.eps)
        return ops.linear(x, weight, bias, norm=before, relu=relu, dropout_p=p, residual=residual)
    y = F.linear(x if norm is None else _norm(norm, x), weight, bias)
    y = apply_relu(y) if relu else y
    y = drop(y, p) if p else y
    return y if residual is None else residual + y
