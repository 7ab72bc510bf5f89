"""The memory ops, the projection and the masked softmax.

The rivals are the shortest plain versions. None takes care of zero vectors or of rows with nothing kept.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import ops
from fastrec.bench.problem import Draw, Problem

Pair = tuple[Tensor, Tensor]


def own_read(memory: Tensor, key: Tensor, strength: Tensor) -> Tensor:
    scores = (
        (F.normalize(key, dim=-1) * strength[:, None])[:, None] @ memory.mT / memory.norm(dim=-1)[:, None]
    )
    return (scores.softmax(-1) @ memory)[:, 0]


def own_update(
    memory: Tensor, read_key: Tensor, write_key: Tensor, erase: Tensor, add: Tensor, strength: Tensor
) -> Pair:
    keys = F.normalize(torch.stack([read_key, write_key], 1), dim=-1) * strength[:, None, None]
    w = (keys @ memory.mT / memory.norm(dim=-1)[:, None]).softmax(-1)
    change = add[:, None] - memory * erase[:, None]
    return (w[:, :1] @ memory)[:, 0], torch.addcmul(memory, w[:, 1, :, None], change)


def _weights_by_sums(memory: Tensor, strength: Tensor, *keys: Tensor) -> list[Tensor]:
    """Without matrix products, so that the compiler can fuse all of it."""
    scale = (memory * memory).sum(-1).rsqrt() * strength[:, None]
    return [
        ((memory * F.normalize(key, dim=-1)[:, None]).sum(-1) * scale).softmax(-1)[..., None] for key in keys
    ]


def own_read_by_sums(memory: Tensor, key: Tensor, strength: Tensor) -> Tensor:
    return (_weights_by_sums(memory, strength, key)[0] * memory).sum(1)


def own_update_by_sums(
    memory: Tensor, read_key: Tensor, write_key: Tensor, erase: Tensor, add: Tensor, strength: Tensor
) -> Pair:
    r, w = _weights_by_sums(memory, strength, read_key, write_key)
    return (r * memory).sum(1), memory + w * (add[:, None] - memory * erase[:, None])


def _address(units: Tensor, key: Tensor, strength: Tensor) -> Tensor:
    return (key * (strength / key.norm(dim=-1))[..., None] @ units.mT).softmax(-1)


def shared_read(memory: Tensor, key: Tensor, strength: Tensor) -> Tensor:
    return _address(F.normalize(memory, dim=-1), key, strength) @ memory


def shared_update(
    memory: Tensor, read_key: Tensor, write_key: Tensor, erase: Tensor, add: Tensor, strength: Tensor
) -> Pair:
    units = F.normalize(memory, dim=-1)
    sums = _address(units, write_key, strength).mT @ torch.cat([erase, add], -1) / erase.shape[-2]
    gone, added = sums.chunk(2, -1)
    return _address(units, read_key, strength) @ memory, memory * (1 - gone) + added


def _problem(draw: Draw, shape: tuple[int, ...], vectors: int, ours: Any, *plain: Any) -> Problem:
    """plain: the rivals for a shared bank, and the two for one key to each bank."""
    banks, keys, slots, width = shape
    draw.fits(banks, keys, slots)
    lead = (banks,) if keys == 1 else (banks, keys)
    inputs = [draw(banks, slots, width), *(draw(*lead, width) for _ in range(vectors)), draw(*lead)]
    rivals = {"eager": plain[0]}
    if keys == 1:
        rivals = {"eager": plain[1], "eager, by sums": plain[2]}
        rivals |= {name.replace("eager", "compiled"): call for name, call in rivals.items()}
    return Problem(ours, rivals, inputs, 2 * (2 if vectors == 1 else 5) * banks * keys * slots * width)


def memory_read(draw: Draw, banks: int, keys: int, slots: int, width: int) -> Problem:
    return _problem(
        draw, (banks, keys, slots, width), 1, ops.memory_read, shared_read, own_read, own_read_by_sums
    )


def memory_update(
    draw: Draw, banks: int, keys: int, slots: int, width: int, *, then_read: bool = False
) -> Problem:
    """then_read is DUMN's step: the banks are a buffer, and the writes learn from reading the new ones."""

    def step(update: Callable[..., Pair], read: Callable[..., Tensor]) -> Callable[..., Pair]:
        def both(memory: Tensor, key: Tensor, *rest: Tensor) -> Pair:
            found, new = update(memory, key, *rest)
            return found, read(new, key, rest[-1])

        return both if then_read else update

    forms = step(ops.memory_update, ops.memory_read), step(shared_update, shared_read)
    own = step(own_update, own_read), step(own_update_by_sums, own_read_by_sums)
    problem = _problem(draw, (banks, keys, slots, width), 4, *forms, *own)
    if then_read:  # 7 products forward and 11 backward, in place of 5 and 10
        problem.inputs[0].requires_grad_(False)
        problem.flops *= 18 / 15
    return problem


def project(x: Tensor, d: Tensor) -> Tensor:
    return x - (x * d).sum(-1, keepdim=True) / (d * d).sum(-1, keepdim=True).clamp(min=1e-12) * d


def orthogonal_project(draw: Draw, rows: int, width: int) -> Problem:
    return Problem(ops.orthogonal_project, {"eager": project}, [draw(rows, width), draw(rows, width)])


def masked_softmax(draw: Draw, rows: int, width: int) -> Problem:
    def plain(x: Tensor, mask: Tensor) -> Tensor:
        return x.where(mask, -torch.inf).softmax(-1)

    mask = draw.ids(10, rows, width) < 7
    mask[:, 0] = True
    return Problem(ops.masked_softmax, {"eager": plain}, [draw(rows, width), mask])
