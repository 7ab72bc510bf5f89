"""The one list of cases. Shapes marked as the models' are those of a training step on MovieLens-1M."""

from typing import Any

from fastrec.bench import attention, jobs, layers, memory, rowwise
from fastrec.bench.case import Case, Trial


def at(
    *shape: int, dtype: str = "float32", target: float | None = None, among: str | None = None, **options: Any
) -> Trial:
    return Trial(shape, options, dtype, False, target, among)


def model(*shape: int, target: float | None = None, among: str | None = None, **options: Any) -> Trial:
    return Trial(shape, options, "float32", True, target, among)


TOKENS, ITEMS = 13_500, 3416  # in a batch of 128 users, and in the catalogue
ML1M: dict[str, Any] = {"lengths": "skewed", "dropout": 0.2}
RAGGED: dict[str, Any] = {"lengths": "uniform", "dtype": "bfloat16"}
SEQUENCES, ROWS, BANKS = (256, 1024, 8, 256), (1 << 17, 4096), (512, 2048, 1024, 256)  # the sweep's limits

OPS = [
    Case(
        "attention",
        attention.attention,
        [
            model(128, 200, 1, 64, **ML1M, target=10, among="eager"),
            at(128, 200, 1, 64, dropout=0.2, target=5),
            at(128, 200, 1, 64, target=2),
            at(128, 200, 1, 50),
            at(256, 37, 4, 24),
            at(4, 2048, 2, 64),
            at(1, 20, 1, 64),
        ],
        (512, 128, 4, 64),
        SEQUENCES,
        gpu=[
            at(128, 200, 1, 64, **ML1M, dtype="bfloat16", target=2),
            at(1024, 1024, 4, 64, **RAGGED, dropout=0.2, target=1.3),
            at(1024, 1024, 4, 64, **RAGGED),
            at(1024, 1024, 4, 32, **RAGGED, dropout=0.2),
            at(1024, 1024, 2, 128, **RAGGED, dropout=0.2),
            at(128, 200, 1, 64, dropout=0.2, dtype="bfloat16"),
            at(128, 200, 1, 64, **ML1M),
        ],
    ),
    Case(
        "self_attention",
        attention.self_attention,
        [model(128, 200, 1, 64, **ML1M)],
        (512, 128, 4, 64),
        SEQUENCES,
    ),
    Case(
        "scaled_dot_product_attention",
        attention.scaled_dot_product_attention,
        [at(128, 200, 2, 32, mask=mask) for mask in ("causal", "none", "padding", "bias")],
        (256, 128, 4, 64),
        SEQUENCES,
    ),
    Case(
        "attention_pool",
        attention.attention_pool,
        [
            model(20_000, 2292, 49, 128, target=5),
            at(5000, 5000, 13, 50),
            at(128, 128, 160, 32),
            at(8, 4, 5, 16),
        ],
        (4000, 4000, 49, 128),
        (20_000, 4096, 256, 256),
        gpu=[at(20_000, 2292, 49, 128)],
    ),
    Case("dot_pool", attention.dot_pool, [model(512, 100, 1, 16)], (8192, 100, 1, 16), (2048, 512, 256, 256)),
    Case("dropout", rowwise.dropout, [model(TOKENS, 64)], (1 << 18, 64), ROWS),
    Case(
        "embed",
        rowwise.embed,
        [model(TOKENS, ITEMS, 200, 64, dropout=0.2)],
        (1 << 16, 1 << 18, 200, 64),
        (1 << 16, 1 << 17, 512, 512),
        gpu=[at(TOKENS, ITEMS, 200, 64, dropout=0.2)],
    ),
    Case(
        "gather_dot",
        rowwise.gather_dot,
        [model(TOKENS, ITEMS, 2, 64)],
        (1 << 16, 1 << 18, 2, 64),
        (1 << 15, 1 << 17, 128, 512),
        gpu=[at(TOKENS, ITEMS, 2, 64)],
    ),
    Case("layer_norm", rowwise.layer_norm, [model(TOKENS, 64)], (1 << 18, 64), ROWS, gpu=[at(TOKENS, 64)]),
    Case(
        "linear",
        rowwise.linear,
        [
            model(TOKENS, 64, 64, norm=True, relu=True, dropout=0.2),
            model(TOKENS, 64, 64, residual=True, dropout=0.2),
            model(TOKENS, 64, 192, norm=True),
        ],
        (1 << 17, 64, 64),
        (1 << 16, 1024, 1024),
    ),
    Case(
        "linear_cross_entropy",
        rowwise.linear_cross_entropy,
        [model(14_000, ITEMS, 64), model(900, 57_000, 64), model(3001, 9999, 50)],
        (128, 200_000, 64),
        (1 << 14, 1 << 17, 512),
        gpu=[at(25_600, 1_000_000, 64, dtype="bfloat16", target=2), at(14_000, ITEMS, 64, dtype="bfloat16")],
    ),
    Case(
        "masked_softmax",
        memory.masked_softmax,
        [model(25_600, 200), model(4096, 50), at(16, 100_000)],
        (1 << 16, 200),
        ROWS,
        gpu=[model(25_600, 200), at(409_600, 50, dtype="bfloat16")],
    ),
    Case("memory_read", memory.memory_read, [model(4, 512, 256, 64)], (1024, 1, 256, 64), BANKS),
    Case(
        "memory_update",
        memory.memory_update,
        [
            model(4, 512, 256, 64, then_read=True),
            at(512, 1, 256, 64, target=2),
            at(1, 512, 256, 64, target=1.5),
            at(32, 1, 100, 20),
            at(3, 70, 50, 25),
        ],
        (1024, 1, 256, 64),
        BANKS,
        gpu=[
            at(512, 1, 256, 64, target=2),
            at(1, 512, 256, 64, target=2),
            at(4, 2048, 256, 64, then_read=True),
        ],
    ),
    Case(
        "orthogonal_project",
        memory.orthogonal_project,
        [model(512, 64), model(65_536, 64), at(2048, 20)],
        (1 << 18, 64),
        ROWS,
        gpu=[model(65_536, 64)],
    ),
    Case(
        "topk",
        rowwise.topk,
        [model(6040, ITEMS, 64, 10)],
        (64, 500_000, 64, 10),
        (4096, 1 << 17, 512, 1000),
        backward=False,
    ),
]

LAYERS = [
    Case(
        "MultiheadAttention",
        layers.multihead_attention,
        [at(128, 200, 2, 32, dropout=0.1)],
        (256, 100, 2, 64),
        SEQUENCES,
    ),
    Case(
        "TransformerEncoderLayer",
        layers.encoder,
        [
            at(128, 200, 2, 32, dropout=0.1, target=2.5),
            at(128, 200, 2, 32, mask="padded", norm_first=True, gelu=True, dropout=0.1),
        ],
        (512, 50, 2, 32),
        SEQUENCES,
    ),
    Case("PackedBlock", layers.packed_block, [model(128, 200, 1, 64, **ML1M)], (1024, 100, 1, 64), SEQUENCES),
    Case(
        "Memory", layers.memory_layer, [at(512, 64, 256, 64)], (16_384, 64, 256, 64), (4096, 256, 1024, 256)
    ),
    Case("Dropout", layers.dropout_layer, [at(TOKENS, 64)], (1 << 18, 64), ROWS),
    Case("MaskedSoftmax", layers.softmax_layer, [at(4096, 50)], (1 << 16, 200), ROWS),
    Case("OrthogonalProjection", layers.projection_layer, [at(512, 64)], (1 << 18, 64), ROWS),
    Case("pack", layers.pack, [at(128, 200, 64)], (2048, 200, 64), (1024, 1024, 256)),
    Case("unpack", layers.unpack, [at(128, 200, 64)], (2048, 200, 64), (1024, 1024, 256)),
]

JOBS = [
    Case(job.__name__, job, [at(1000, 2000, 20)])
    for job in (jobs.read, jobs.train, jobs.evaluate, jobs.recommend, jobs.predict, jobs.save, jobs.load)
]

CASES = {case.name: case for case in OPS + LAYERS + JOBS}
