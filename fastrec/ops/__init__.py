"""Fused operations. Each has a plain-PyTorch reference, which runs wherever no kernel does."""

from fastrec.ops.attention import attention, self_attention
from fastrec.ops.cross_entropy import linear_cross_entropy
from fastrec.ops.dot_pool import dot_pool
from fastrec.ops.dropout import dropout
from fastrec.ops.layer_norm import layer_norm
from fastrec.ops.linear import linear
from fastrec.ops.lookup import embed, gather_dot
from fastrec.ops.masked_softmax import masked_softmax
from fastrec.ops.memory import memory_read, memory_update
from fastrec.ops.pool import attention_pool
from fastrec.ops.projection import orthogonal_project
from fastrec.ops.sdpa import scaled_dot_product_attention
from fastrec.ops.topk import topk

__all__ = [
    "attention",
    "attention_pool",
    "dot_pool",
    "dropout",
    "embed",
    "gather_dot",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "masked_softmax",
    "memory_read",
    "memory_update",
    "orthogonal_project",
    "scaled_dot_product_attention",
    "self_attention",
    "topk",
]
