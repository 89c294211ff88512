"""Shuffles: the loader's own with a seed, and those of torch's random samplers."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from surefeed._base import seeds
from surefeed._base.options import whole_number
from surefeed._base.seeds import derive

# A keyed permutation that takes no memory, and can start anywhere. Its results are frozen.

_ROUNDS = 8
BLOCK = 4096


class Permutation:
    """A Feistel network on a grid just large enough for `range(size)`."""

    def __init__(self, size: int, seed: int, epoch: int, stream: int = 0) -> None:
        self.size = size
        rows = max(math.isqrt(size), 4)
        self._sides = np.uint64(rows), np.uint64(max(-(-size // rows), 4))
        self._keys = [np.uint64(derive(b"shuffle", seed, epoch, stream * _ROUNDS + i)) for i in range(_ROUNDS)]

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        side, other = self._sides
        left, right = np.divmod(values, other)
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
            mixed *= np.uint64(0xBF58476D1CE4E5B9)
            left, right, side, other = right, (left + (mixed >> np.uint64(24))) % side, other, side
        return left * other + right  # type: ignore[no-any-return]

    def take(self, start: int, stop: int) -> np.ndarray:
        values = self._scramble(np.arange(start, stop, dtype=np.uint64))
        while (outside := np.flatnonzero(values >= self.size)).size:  # the grid's few spare cells
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.size if stop is None else stop
        for first in range(start, stop, BLOCK):
            yield self.take(first, min(first + BLOCK, stop))


# `shuffle=True` with a seed.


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
        """The epoch of the next pass."""
        return self.clock.next

    def set_epoch(self, epoch: int) -> None:
        self.clock.set(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[int]:
        yield from permuted(len(self), self.seed, self.clock.tick())


# The orders of torch's random samplers, where those are slow or refuse.
#
# `RandomSampler` makes a Python int of every index before it gives the first. At the end it shuffles once more, for
# nothing. `WeightedRandomSampler` raises above 2**24 weights.


def _blocks(size: int) -> Iterator[list[int]]:
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    order = torch.randperm(size, generator=generator)
    for start in range(0, size, BLOCK):
        yield order[start : start + BLOCK].tolist()


@functools.cache
def _is_known(method: object) -> bool:
    """Say whether torch's sampler shuffles as ours does. Another release, or the program, may have changed it."""
    rewind = seeds.rewinder()
    try:
        theirs = list(RandomSampler(range(32))), torch.rand(()).item()
        rewind()
        return (next(_blocks(32)), torch.rand(()).item()) == theirs
    finally:
        rewind()


def _weighted(sampler: Any) -> Iterator[int]:
    weights, count = torch.as_tensor(sampler.weights).double(), sampler.num_samples
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
        raise ValueError("The weights of a WeightedRandomSampler must be finite and not negative, and not all 0.")
    if sampler.replacement:
        ends = weights.cumsum(0)
        draws = torch.rand(count, dtype=torch.float64, device=weights.device, generator=sampler.generator)
        order = torch.searchsorted(ends, (1 - draws) * ends[-1])
    else:  # each row draws a time of arrival, at a rate that is its weight
        order = (weights / torch.empty_like(weights).exponential_(generator=sampler.generator)).topk(count).indices
    for start in range(0, count, BLOCK):
        yield from order[start : start + BLOCK].tolist()


def iterate(sampler: Any) -> Iterator[Any]:
    """Return what `iter(sampler)` would, sooner for a large shuffle, and also for very many weights."""
    if type(sampler) is RandomSampler and sampler.generator is None and not sampler.replacement:
        size, method = len(sampler.data_source), RandomSampler.__iter__
        is_torchs = getattr(method, "__module__", None) == RandomSampler.__module__
        is_stock = is_torchs and not hasattr(method, "__wrapped__")
        if size > BLOCK and sampler.num_samples == size and is_stock and _is_known(method):
            return itertools.chain.from_iterable(_blocks(size))
    if getattr(type(sampler), "__iter__", None) is WeightedRandomSampler.__iter__ and len(sampler.weights) > 1 << 24:
        return _weighted(sampler)
    return iter(sampler)
