"""A transformer block on packed sequences."""

from typing import Any

from torch import Tensor, nn

from fastrec.ops.attention import weights
from fastrec.ops.block import Options, block, project

LAYERS = "attention_norm", "qkv", "merge", "network_norm", "hidden", "output"


class PackedBlock(nn.Module):
    """Self-attention, then a ReLU network dim -> expansion * dim -> dim, each
    as x + dropout(g(layer_norm(x))).

    Dropout also acts on the attention weights and inside the network. `decay` is that of `ops.attention`.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 1,
        dropout: float = 0.0,
        causal: bool = True,
        expansion: int = 1,
        decay: float = 0.0,
    ) -> None:
        super().__init__()
        if dim % heads:
            raise ValueError(f"dim ({dim}) must be a multiple of heads ({heads})")
        self.heads, self.dropout, self.causal, self.decay = heads, dropout, causal, decay
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv, self.merge = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.network_norm = nn.LayerNorm(dim)
        self.hidden, self.output = nn.Linear(dim, expansion * dim), nn.Linear(expansion * dim, dim)

    def forward(
        self, x: Tensor, offsets: Tensor | None, max_len: int | None = None, last: bool = False
    ) -> Tensor:
        """x: [tokens, dim]; offsets: [sequences + 1], or None for a single sequence. -> [tokens, dim].

        With `last`, only the last token of each sequence is computed: -> [sequences, dim], zero if empty.
        """
        weights, options = self.parts()
        return block(x, weights, offsets, options, self.dropout if self.training else 0.0, max_len, last)

    def weights(self, x: Tensor, last: int) -> Tensor:
        """The attention of the `last` tokens of one sequence: [heads, at most last, tokens]."""
        q, k, _ = project(x, *self.parts())[None].unbind(2)
        q = q[:, -last:]
        return weights(q, k, q.shape[1], k.shape[1], self.causal, self.decay, q.shape[3] ** -0.5)[0]

    def parts(self) -> tuple[list[Tensor], Options]:
        """The weights and options, as the kernels take them."""
        # A module's attributes take a microsecond each to find, which adds up to a fifth of a request.
        layers: Any = self._modules
        tensors: list[Tensor] = []
        for name in LAYERS:
            own = (layer := layers[name])._parameters
            plain = "weight" in own and "bias" in own  # not pruned or parametrised
            tensors += (own["weight"], own["bias"]) if plain else (layer.weight, layer.bias)
        eps = layers["attention_norm"].eps, layers["network_norm"].eps
        return tensors, Options(self.heads, self.causal, float(self.decay), *eps)
