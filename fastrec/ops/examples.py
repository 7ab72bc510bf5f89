"""A small call of each op, for `fastrec doctor`, the GPU self-check and the tests.

Each function takes an `InputFactory` and, as keywords, the options that select a compiled variant of the
op's GPU kernels. It returns the call and its floating-point inputs, scaled so that results are of order 1.
Sizes are not multiples of the tile sizes, nor so small that the op would fall back to torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastrec import ops
from fastrec.ops import sdpa
from fastrec.ops.bce import pair_bce
from fastrec.ops.block import Options, block
from fastrec.ops.dispatch import launcher

Call = Callable[..., Tensor]
Example = tuple[Call, list[Tensor]]

TOKENS, ITEMS, DIM, DROPOUT_P = 75, 33, 50, 0.2


class InputFactory:
    """Makes seeded inputs on `device`, without using torch's global generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)
        # One token, an empty sequence, a sequence longer than a tile, and padding.
        self.offsets = torch.tensor([0, 1, 1, 70], device=device)

    def make_floats(self, *shapes: tuple[int, ...], scale: float = 1.0) -> list[Tensor]:
        tensors = (torch.randn(shape, generator=self.generator) * scale for shape in shapes)
        return [x.to(self.device, self.dtype) for x in tensors]

    def make_ids(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self.generator).to(self.device)


def make_attention(
    factory: InputFactory, head_dim: int = 25, packed: bool = True, causal: bool = True, decay: bool = False,
    dropout: bool = True,
) -> Example:  # fmt: skip
    def run_op(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        offsets = factory.offsets if packed else None
        return ops.attention(
            q, k, v, offsets, causal=causal, dropout_p=DROPOUT_P * dropout, decay=1.0 * decay
        )

    return run_op, factory.make_floats(*[(TOKENS, 2, head_dim) if packed else (1, TOKENS, 2, head_dim)] * 3)


def make_sdpa(
    factory: InputFactory, head_dim: int = 25, group_size: int = 2,
    mask_dtype: torch.dtype | None = torch.float32, mask_grad: bool = True, causal: bool = False,
    dropout: bool = True,
) -> Example:  # fmt: skip
    # Mask rows are aligned, which lets Triton pipeline them: that variant needs the most shared memory.
    heads, queries, keys = 2 * group_size, 48 if causal else 19, 48
    inputs = factory.make_floats((2, heads, queries, head_dim), *[(2, 2, keys, head_dim)] * 2)
    (bias,) = factory.make_floats((heads, queries, keys))

    def run_op(q: Tensor, k: Tensor, v: Tensor, bias: Tensor = bias) -> Tensor:
        mask = None
        if mask_dtype is not None:
            mask = bias > 0 if mask_dtype is torch.bool else bias.to(torch.promote_types(mask_dtype, q.dtype))
        if q.dtype is torch.float64:  # The public function would call torch, whose dropout mask differs.
            return sdpa.attend([q, k, v], None, mask, DROPOUT_P * dropout, causal, head_dim**-0.5)
        return ops.scaled_dot_product_attention(q, k, v, mask, DROPOUT_P * dropout, causal, enable_gqa=True)

    return run_op, [*inputs, bias] if mask_grad else inputs


def make_attention_pool(
    factory: InputFactory, key_dim: int = DIM, value_dim: int = 25, grouped: bool = True,
    log_weights: bool = False, value_grad: bool = True,
) -> Example:  # fmt: skip
    segments = 9 if grouped else 3
    options: dict[str, Any] = {"groups": factory.make_ids(3, segments) if grouped else None}
    inputs = factory.make_floats((segments, key_dim), (TOKENS, key_dim))
    inputs += factory.make_floats((key_dim,), scale=key_dim**-0.5)
    (value,) = factory.make_floats((TOKENS, value_dim))

    def run_op(query: Tensor, key: Tensor, weight: Tensor, value: Tensor = value) -> Tensor:
        arguments = query, key, value.to(query.dtype), weight, factory.offsets
        if not log_weights:
            return ops.attention_pool(*arguments, **options)
        out, logs = ops.attention_pool(*arguments, log_weights=True)
        return torch.cat([out.flatten(), logs.exp()])

    return run_op, [*inputs, value] if value_grad else inputs


def make_dot_pool(factory: InputFactory) -> Example:
    query_offsets = torch.tensor([0, 2, 3, 30], device=factory.device)
    inputs = factory.make_floats((33, DIM), (33,), (TOKENS, DIM))
    return lambda q, bias, v: ops.dot_pool(q / 4, bias, v, query_offsets, factory.offsets), inputs


def make_dropout(factory: InputFactory) -> Example:
    return lambda x: ops.dropout(x, DROPOUT_P), factory.make_floats((TOKENS, DIM))


def make_embed(factory: InputFactory, dim: int = DIM, dropout: bool = True) -> Example:
    ids, positions = (factory.make_ids(ITEMS, TOKENS) for _ in range(2))
    tables = factory.make_floats((ITEMS, dim), (ITEMS, dim))
    return lambda a, b: ops.embed(a, ids, b, positions, dropout_p=DROPOUT_P * dropout), tables


def make_gather_dot(factory: InputFactory, dim: int = DIM, ids_per_row: int = 2) -> Example:
    ids = factory.make_ids(ITEMS, TOKENS, ids_per_row)
    return lambda x, table: ops.gather_dot(x, table, ids), factory.make_floats((TOKENS, dim), (ITEMS, dim))


def make_layer_norm(factory: InputFactory, dim: int = DIM) -> Example:
    # The large epsilon keeps rows of one or two elements well-conditioned.
    return partial(ops.layer_norm, eps=0.1), factory.make_floats((675, dim), (dim,), (dim,))


def make_linear(factory: InputFactory) -> Example:
    def run_op(x: Tensor, weight: Tensor, bias: Tensor, norm_weight: Tensor, norm_bias: Tensor) -> Tensor:
        return ops.linear(
            x, weight, bias, norm=(norm_weight, norm_bias, 1e-5), dropout_p=DROPOUT_P, residual=x
        )

    return run_op, factory.make_floats((TOKENS, DIM), (DIM, DIM), *[(DIM,)] * 3)


def make_linear_cross_entropy(
    factory: InputFactory, dim: int = DIM, reduction: str = "mean", bias: bool = False,
    target_logit: bool = False, exclude: bool = False,
) -> Example:  # fmt: skip
    item_count = 57
    target = factory.make_ids(item_count, TOKENS)
    excluded = factory.make_ids(3, TOKENS), factory.make_ids(4 * TOKENS, 3, item_count)

    def run_op(hidden: Tensor, table: Tensor) -> Tensor:
        loss = ops.linear_cross_entropy(
            hidden, table, target, reduction=reduction, exclude=excluded if exclude else None,
            bias=table[:, 0] if bias else None, target_logit=hidden[:, 0] if target_logit else None,
        )  # fmt: skip
        return loss * TOKENS if reduction == "mean" else loss

    return run_op, factory.make_floats((TOKENS, dim), (item_count, dim), scale=dim**-0.25)


def make_masked_softmax(factory: InputFactory) -> Example:
    """Covers short rows and rows longer than a tile. As an option, the length would make dynamo recompile."""
    mask = factory.make_ids(4, 2100, 1) > 0

    def run_op(x: Tensor) -> Tensor:
        return ops.masked_softmax(x, mask, 0) + ops.masked_softmax(x, mask, 1)

    return run_op, factory.make_floats((2100, 5), scale=2)


def make_memory_read(factory: InputFactory, shared: bool = True) -> Example:
    keys = (2, TOKENS) if shared else (2,)
    return ops.memory_read, factory.make_floats((2, 33, DIM), (*keys, DIM), keys)


def make_memory_update(factory: InputFactory, shared: bool = False) -> Example:
    keys = (2, TOKENS) if shared else (2,)
    inputs = factory.make_floats((2, 33, DIM), *[(*keys, DIM)] * 4, keys)
    return lambda *inputs: torch.cat([out.flatten() for out in ops.memory_update(*inputs)]), inputs


def make_orthogonal_project(factory: InputFactory) -> Example:
    return ops.orthogonal_project, factory.make_floats((TOKENS, DIM), (TOKENS, DIM))


def make_topk(factory: InputFactory) -> Example:
    return lambda x, table: ops.topk(x, table, 5)[0], factory.make_floats((TOKENS, DIM), (ITEMS, DIM))


def make_block(
    factory: InputFactory, dim: int = DIM, ffn_dim: int = DIM, heads: int = 1, packed: bool = True,
    causal: bool = True, decay: bool = False, dropout: bool = True,
) -> Example:  # fmt: skip
    """The inputs are float32. `factory.dtype` is that of the products, as under autocast."""
    inputs = factory.make_floats(
        (530, dim)
    )  # As in a real batch, the weights' gradients have many partial sums.
    for norm, out_dim, in_dim in (
        (True, 3 * dim, dim),
        (False, dim, dim),
        (True, ffn_dim, dim),
        (False, dim, ffn_dim),
    ):
        inputs += factory.make_floats(*[(dim,)] * 2 * norm, scale=0.7)
        inputs += factory.make_floats((out_dim, in_dim), (out_dim,), scale=in_dim**-0.5)
    # A ReLU input near 0 could change its sign by rounding, and with it a whole gradient.
    inputs[9], inputs[10] = inputs[9] / 4, torch.where(inputs[10] > 0, 2.0, -2.0)
    options, offsets = Options(heads, causal, 1.0 * decay, 0.1, 0.1), factory.offsets if packed else None

    def run_op(x: Tensor, *weights: Tensor) -> Tensor:
        with torch.autocast(x.device.type, factory.dtype, enabled=factory.dtype.itemsize == 2):
            return block(x, list(weights), offsets, options, DROPOUT_P * dropout)

    return run_op, [x.float() for x in inputs]


def make_pair_bce(factory: InputFactory, padded: bool = True) -> Example:
    negative_mask, token_mask = (factory.make_ids(4, TOKENS) > 0 for _ in range(2))
    inputs = factory.make_floats((TOKENS, 2), scale=3)
    return lambda scores: pair_bce(scores, negative_mask, token_mask if padded else None) * TOKENS, inputs


def make_adam(factory: InputFactory) -> Example:
    def run_op(*inputs: Tensor) -> Tensor:
        # Two parameters, of which the first is longer than a tile.
        weights, grads, exp_avgs, exp_avg_sqs = ([y.clone() for y in x.detach().split(600)] for x in inputs)
        exp_avg_sqs = [x.abs() + 1 for x in exp_avg_sqs]
        steps = [x.new_full((), 3) for x in weights]
        if inputs[0].dtype is torch.float32:
            states = list(zip(weights, grads, steps, exp_avg_sqs, exp_avgs, strict=True))
            launcher("adam")(states, 1.0, (0.9, 0.98), 1e-8)
        else:
            adam(
                weights, grads, exp_avgs, exp_avg_sqs, [], [x.cpu() for x in steps], foreach=False,
                lr=1.0, beta1=0.9, beta2=0.98, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
            )  # fmt: skip
        return torch.cat([*weights, *exp_avgs, *exp_avg_sqs])

    return run_op, factory.make_floats(*[(650,)] * 4)


OP_EXAMPLES: dict[str, Callable[..., Example]] = {
    "attention": make_attention,
    "dot_pool": make_dot_pool,
    "attention_pool": make_attention_pool,
    "dropout": make_dropout,
    "embed": make_embed,
    "gather_dot": make_gather_dot,
    "layer_norm": make_layer_norm,
    "linear": make_linear,
    "linear_cross_entropy": make_linear_cross_entropy,
    "masked_softmax": make_masked_softmax,
    "memory_read": make_memory_read,
    "memory_update": make_memory_update,
    "orthogonal_project": make_orthogonal_project,
    "scaled_dot_product_attention": make_sdpa,
    "topk": make_topk,
}
# GPU kernels of the training step that are not in `fastrec.ops`.
STEP_EXAMPLES: dict[str, Callable[..., Example]] = {
    "block": make_block,
    "pair_bce": make_pair_bce,
    "adam": make_adam,
}
EXAMPLES = OP_EXAMPLES | STEP_EXAMPLES
