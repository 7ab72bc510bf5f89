"""ACF on generated pictures, with components of our own: python -m examples.baits OUT.png

Each picture is a grid of discs, and one of them has a ring. Its colour tells a real pick (green) from a bait
(red), which says nothing of a user's taste. The model is told none of this.
"""

import sys
import tempfile

import numpy as np
from PIL import Image

import fastrec
from fastrec.data.synthetic import bait_log

SIDE, CELL = 4, 24


def picture(rng: np.random.Generator, bait: bool) -> np.ndarray:
    """[rows, columns, height, width, 3], from 0 to 1."""
    radius = np.hypot(*np.mgrid[:CELL, :CELL] - (CELL - 1) / 2)[..., None] / CELL
    cells = np.where(radius < 0.28, rng.random((SIDE, SIDE, 1, 1, 3)), 0.9)
    marked = np.where(radius < 0.28, (0.8, 0.2, 0.2) if bait else (0.2, 0.8, 0.2), 0.9)
    cells[*rng.integers(SIDE, size=2)] = np.where((radius > 0.34) & (radius < 0.46), 0.2, marked)
    return cells


def main(out: str) -> None:
    log = fastrec.read_log(bait_log())
    pictures = {
        item: np.uint8(255 * picture(np.random.default_rng(item), item >= 400)) for item in log.items.ids
    }
    # Of each cell, the colours at its middle and where a ring would be.
    components = {
        item: x[:, :, CELL // 2, [CELL // 2, 2]].reshape(SIDE, SIDE, 6) / 255 for item, x in pictures.items()
    }
    mean = np.mean(list(components.values()), axis=(0, 1, 2))
    options = {
        "components": {item: x - mean for item, x in components.items()},
        "dim": 16,
        "epochs": 8,
        "progress": False,
    }
    for pool in "mean", "attention":
        rec = fastrec.fit(log, "acf", component_pool=pool, **options)
        print(pool, {name: rec.metrics[name] for name in ("hr@10", "ndcg@10")})
    with tempfile.TemporaryDirectory() as media:
        for item in log.to_frame().query("user_id == 0").item_id:
            Image.fromarray(np.hstack(np.hstack(pictures[item]))).save(f"{media}/{item}.png")
        rec.explain(0, out=out, media=media, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
