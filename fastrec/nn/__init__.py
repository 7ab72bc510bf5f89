"""Layers on the fused ops."""

from fastrec.nn.attention import MultiheadAttention
from fastrec.nn.block import PackedBlock
from fastrec.nn.dropout import Dropout
from fastrec.nn.encoder import TransformerEncoderLayer
from fastrec.nn.memory import MaskedSoftmax, Memory, OrthogonalProjection
from fastrec.nn.padding import pack, unpack
from fastrec.nn.swap import accelerate

__all__ = [
    "Dropout",
    "MaskedSoftmax",
    "Memory",
    "MultiheadAttention",
    "OrthogonalProjection",
    "PackedBlock",
    "TransformerEncoderLayer",
    "accelerate",
    "pack",
    "unpack",
]
