"""`shuffle=True` with a seed."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import RandomSampler

from surefeed._base.arguments import whole_number
from surefeed._order.permutation import Permutation


class Clock:
    """The number of the next epoch. A loader and its `Shuffle` share one, as a framework may use the sampler alone."""

    def __init__(self) -> None:
        self.next = 0

    def set(self, epoch: int) -> None:
        self.next = epoch

    def tick(self) -> int:
        self.next += 1
        return self.next - 1


def permuted(size: int, seed: int, epoch: int, start: int = 0) -> Iterator[int]:
    return itertools.chain.from_iterable(block.tolist() for block in Permutation(size, seed, epoch).blocks(start))


class Shuffle(RandomSampler):
    """`shuffle=True` with a seed. Frameworks that swap a RandomSampler for their own may swap it too."""

    def __init__(self, data_source: Any, seed: int) -> None:
        super().__init__(data_source)
        self.seed, self.clock = seed, Clock()

    @property
    def epoch(self) -> int:
        """Of the next pass."""
        return self.clock.next

    def set_epoch(self, epoch: int) -> None:
        self.clock.set(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[int]:
        yield from permuted(len(self), self.seed, self.clock.tick())
