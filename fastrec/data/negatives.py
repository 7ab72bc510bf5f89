"""A batch's negatives. A sampler maps (the epoch's seed, the step's, tokens' users, events) to tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrec.data.spans import Spans
from fastrec.data.unseen import Seed, Unseen, uniform
from fastrec.settings import Settings

Sampler = Callable[[Seed, Seed, Tensor, Tensor], tuple[Tensor, ...]]


def sampler_for(settings: Settings, train: Spans, popularity: Tensor, device: torch.device) -> Sampler:
    if settings.loss == "softmax":
        return lambda seed, step, users, events: ()
    if settings.loss == "bce":
        unseen = Unseen(train, len(popularity), device)
        return lambda seed, step, users, events: unseen.one(users, seed, events)
    # gBCE corrects for uniform draws only. Every item keeps a chance, or nothing would push its score down.
    by_popularity = settings.loss == "sampled" and settings.sampling == "popularity"
    weights = popularity + 1 if by_popularity else torch.ones_like(popularity)
    return shared(weights.to(device), settings.negatives)


def shared(weights: Tensor, count: int) -> Sampler:
    """`count` draws for the whole batch, in proportion to integer `weights`.

    -> the items, ascending; how often each was drawn, at its first place and 0 at the others, so that shapes
    never change; and how often it is expected to be.
    """
    ends, slots = weights.cumsum(0), torch.arange(count, device=weights.device)
    expected = (weights * (count / ends[-1].double())).float()

    def draw(seed: Seed, step: Seed, users: Tensor, events: Tensor) -> tuple[Tensor, ...]:
        points = uniform(step, slots, ends[-1]).sort().values
        items = torch.searchsorted(ends, points, right=True)
        first, after = (torch.searchsorted(items, items, right=right) for right in (False, True))
        return items, ((after - first) * (first == slots)).float(), expected[items]

    return draw
