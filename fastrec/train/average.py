"""A running average of the weights. It cancels the noise of a high learning rate, as a decay would, without
having to know when training will end.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


class Average:
    """It moves only now and then, so that a step seldom touches the whole of a large table."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters, self.count = [p for p in parameters if p.is_floating_point()], 0
        self.means = [p.detach().clone() for p in self.parameters]

    def add(self) -> None:
        self.count += 1
        for mean, p in zip(self.means, self.parameters, strict=True):
            mean.lerp_(p.detach(), 3 / (self.count + 2))  # about the last third of training counts

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The average stands in for the weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for i, p in enumerate(self.parameters):
            p.data, self.means[i] = self.means[i], p.data
