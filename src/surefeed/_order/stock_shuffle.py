"""The orders of torch's random samplers, where those are slow or refuse.

`RandomSampler` makes a Python int of every index before it gives the first. At the end it shuffles once more, for
nothing. `WeightedRandomSampler` raises above 2**24 weights.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from surefeed._batches import seeds
from surefeed._order.permutation import BLOCK


def _blocks(size: int) -> Iterator[list[int]]:
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    order = torch.randperm(size, generator=generator)
    for start in range(0, size, BLOCK):
        yield order[start : start + BLOCK].tolist()


@functools.cache
def _is_known(method: object) -> bool:
    """Another release of torch, or the program, may have changed it."""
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
    """As `iter(sampler)`."""
    if type(sampler) is RandomSampler and sampler.generator is None and not sampler.replacement:
        size, method = len(sampler.data_source), RandomSampler.__iter__
        is_torchs = getattr(method, "__module__", None) == RandomSampler.__module__
        is_stock = is_torchs and not hasattr(method, "__wrapped__")
        if size > BLOCK and sampler.num_samples == size and is_stock and _is_known(method):
            return itertools.chain.from_iterable(_blocks(size))
    if getattr(type(sampler), "__iter__", None) is WeightedRandomSampler.__iter__ and len(sampler.weights) > 1 << 24:
        return _weighted(sampler)
    return iter(sampler)
