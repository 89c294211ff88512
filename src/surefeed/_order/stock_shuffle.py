"""The order of torch's `RandomSampler`, sooner and in a fifth of the memory.

That class makes a Python int of every index before it gives the first. At the end it shuffles once more, for
nothing.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler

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


def iterate(sampler: Any) -> Iterator[Any]:
    """As `iter(sampler)`."""
    if type(sampler) is RandomSampler and sampler.generator is None and not sampler.replacement:
        size, method = len(sampler.data_source), RandomSampler.__iter__
        is_torchs = getattr(method, "__module__", None) == RandomSampler.__module__
        is_stock = is_torchs and not hasattr(method, "__wrapped__")
        if size > BLOCK and sampler.num_samples == size and is_stock and _is_known(method):
            return itertools.chain.from_iterable(_blocks(size))
    return iter(sampler)
