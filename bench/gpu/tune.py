"""Times the Triton kernels with candidate tiles, and prints entries for the tables named TILES in kernels/.

python -m bench.gpu.tune [--rehearse] [MODULE:DTYPE:WIDTH ...]
"""

import importlib
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources, PTXASError

import fastrec
from bench.gpu.profiling import profile_kernels
from fastrec.bench import attention, layers, rowwise
from fastrec.bench.problem import Draw, Form, Problem
from fastrec.kernels.tiles import Tile
from fastrec.ops.self_check import bypass_checks

Shape = tuple[Any, ...]

DEFAULT_JOBS = ["block:bfloat16:64", "attention:bfloat16:64", "cross_entropy:bfloat16:64"]
REPEATS = 3
PRINTED_CANDIDATES = 5
MAX_WORKERS = 16


class KernelFamily(NamedTuple):
    kernels: tuple[str, ...]  # in the order of an entry of TILES
    make_problem: Callable[..., Problem]  # of (draw, width, *shape)
    shapes: list[Shape]
    rehearsal_shape: Shape


class TuningJob(NamedTuple):
    module_name: str
    dtype: torch.dtype
    width: int
    device: torch.device


def make_attention(draw: Draw, width: int, *sizes: Any) -> Problem:
    return attention.attention(draw, *sizes[:3], width, lengths=sizes[3], dropout=0.2)


def make_cross_entropy(draw: Draw, width: int, rows: int, items: int) -> Problem:
    return rowwise.linear_cross_entropy(draw, rows, items, width)


def make_block(draw: Draw, width: int, sequences: int, length: int, wide: bool) -> Problem:
    full = Draw(draw.device, torch.float32)
    problem = layers.packed_block(full, sequences, length, 1, width, lengths="skewed", wide=wide, dropout=0.2)
    problem.ours = torch.autocast(draw.device.type, draw.dtype, draw.dtype.itemsize == 2)(problem.ours)
    return problem


FAMILIES = {
    "attention": KernelFamily(
        ("attention_fwd_kernel", "attention_bwd_dq_kernel", "attention_bwd_dkv_kernel"),
        make_attention,
        [(128, 200, 1, "skewed"), (256, 1024, 4, "uniform")],
        (2, 8, 1, "skewed"),
    ),
    "cross_entropy": KernelFamily(
        ("cross_entropy_row_kernel", "cross_entropy_item_kernel"),
        make_cross_entropy,
        [(3000, 3416), (25_600, 100_000)],
        (8, 8),
    ),
    "block": KernelFamily(
        ("linear_fwd_kernel", "linear_bwd_kernel"),
        make_block,
        [(128, 200, False), (32, 200, True)],
        (2, 8, False),
    ),
}


def list_candidates(job: TuningJob) -> list[Tile]:
    if job.dtype.itemsize * job.width > 256:
        return [Tile(m, n, 4, stages) for m in (16, 32, 64) for n in (16, 32, 64) for stages in (1, 2)]
    sizes = [(32, 64, 4), (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 8), (128, 64, 8)]
    if job.module_name == "block":
        return [Tile(*size, stages) for size in [*sizes, (64, 64, 8), (32, 64, 8)] for stages in (1, 2)]
    tiles = [Tile(*size, stages) for size in [*sizes, (32, 32, 4), (128, 64, 4)] for stages in (2, 3)]
    return tiles + [Tile(*size, 3, limit) for size in sizes for limit in (128, 168)[: 8 // size[2]]]


@cache
def make_problem(job: TuningJob, shape: Shape) -> Problem:
    return FAMILIES[job.module_name].make_problem(Draw(job.device, job.dtype), job.width, *shape)


def measure_microseconds(job: TuningJob, tile: Tile, shape: Shape) -> list[float]:
    """Returns each kernel's time in one forward and backward pass, or infinity if `tile` fails."""
    module = importlib.import_module(f"fastrec.kernels.{job.module_name}")
    kernels, problem = FAMILIES[job.module_name].kernels, make_problem(job, shape)
    tiles = dict.fromkeys(module.TILES, (tile,) * len(kernels))
    is_rehearsal = job.device.type == "cpu"
    try:
        with (
            patch.object(module, "TILES", tiles),
            bypass_checks(),
            fastrec.backend("triton" if is_rehearsal else "auto"),
        ):
            (step := problem.step(Form(problem.ours), backward=True))()
            times = profile_kernels(lambda: [step() for _ in range(REPEATS)], job.device)
    except torch.AcceleratorError:  # Later candidates would fail too.
        raise
    except (OutOfResources, PTXASError, RuntimeError) as error:  # MLIR's passes raise RuntimeError.
        print(f"# {format_tile(tile)} failed: {error!r:.200}", flush=True)
        return [math.inf] * len(kernels)
    if is_rehearsal:  # The profiler does not see interpreted kernels.
        return [sum(time.microseconds for time in times.values())] * len(kernels)
    return [times[kernel].microseconds / REPEATS for kernel in kernels]


def format_tile(tile: Tile) -> str:
    return f"Tile{tuple(tile)[: 5 if tile.maxnreg else 4]}"


def tune_tiles(executor: ProcessPoolExecutor, job: TuningJob) -> None:
    """Prints the tiles with the lowest product of times over the shapes, and the table entry of the best."""
    kernels, _, shapes, rehearsal_shape = FAMILIES[job.module_name]
    table = importlib.import_module(f"fastrec.kernels.{job.module_name}").TILES
    size = (
        (job.dtype.itemsize, job.width) if job.module_name == "attention" else job.dtype.itemsize * job.width
    )
    key = min(key for key in table if key >= size)
    tiles, measure = (
        list(dict.fromkeys([*table[key], *list_candidates(job)])),
        partial(measure_microseconds, job),
    )
    if job.device.type == "cpu":
        tiles, shapes = list(dict.fromkeys(table[key])), [rehearsal_shape]
    # This pass only fills Triton's cache. A block's kernels depend on its shape, the others' do not.
    compiled_shapes = shapes if job.module_name == "block" else shapes[:1]
    for future in [executor.submit(measure, tile, shape) for tile in tiles for shape in compiled_shapes]:
        future.result()
    times = torch.tensor([[measure(tile, shape) for shape in shapes] for tile in tiles])
    if not times.prod(1).isfinite().any():
        raise RuntimeError(f"every candidate tile failed for {job}")
    rankings = times.prod(1).argsort(0).T.tolist()
    print(f"# kernels/{job.module_name}.py, {job.dtype}, width {job.width}: microseconds at {shapes}")
    for index, ranking in enumerate(rankings):
        current = tiles.index(table[key][index])
        for i in dict.fromkeys([*ranking[:PRINTED_CANDIDATES], current]):
            cells = [f"{time:.1f}" for time in times[i, :, index]] + ["(current)"] * (i == current)
            print("#", kernels[index], format_tile(tiles[i]), *cells)
    print(f"    {key}: ({', '.join(format_tile(tiles[ranking[0]]) for ranking in rankings)}),", flush=True)


def main(arguments: list[str]) -> None:
    is_rehearsal = "--rehearse" in arguments
    device = torch.device("cpu" if is_rehearsal else "cuda")
    worker_count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as executor:
        for spec in [argument for argument in arguments if argument != "--rehearse"] or DEFAULT_JOBS:
            module_name, dtype_name, width = spec.split(":")
            # The interpreter's bfloat16 products are wrong.
            dtype = torch.float16 if is_rehearsal else getattr(torch, dtype_name)
            tune_tiles(executor, TuningJob(module_name, dtype, int(width), device))


if __name__ == "__main__":
    main(sys.argv[1:])
