"""With `seed`, a sampler that draws from the global generators gets generators of its own for each epoch.

They follow from the seed, the epoch, and how the program has seeded this rank, so that ranks which were
seeded apart draw apart, and those seeded alike, alike. The derivation is frozen.
"""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from surefeed._batches import seeds

RankSeeds = tuple[int, int, int]  # for torch's generator, NumPy's and `random`'s
_LARGEST_CHOSEN_SEED = (1 << 32) - 1  # torch seeds itself with 53 random bits or more


def unnamed_seeds(world_size: int) -> tuple[int, int]:
    """NumPy and `random` don't remember their seeds, so their states tell ranks apart."""
    if world_size == 1:
        return 0, 0
    _, for_numpy, for_random = seeds.fingerprint()
    return zlib.crc32(repr(for_numpy).encode()), zlib.crc32(repr(for_random).encode())


def torch_seed(world_size: int) -> int:
    """In a world of one, a seed that no one chose does not count, so that `seed` alone fixes the order."""
    seed = torch.default_generator.initial_seed()
    if seed <= _LARGEST_CHOSEN_SEED:
        return seed
    return seed >> 1 if world_size > 1 else 0


class SamplerDraws:
    def __init__(self, seed: int, epoch: int, rank_seeds: RankSeeds) -> None:
        self._seeds = [seeds.derive(b"sampler %d" % at, seed, epoch, own) for at, own in enumerate(rank_seeds)]
        self._state: tuple[Any, Any, Any] | None = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The global generators are the sampler's in here, and the program's again afterwards."""
        with seeds.preserved():
            if self._state is None:
                for_torch, for_numpy, for_random = self._seeds
                torch.default_generator.manual_seed(for_torch)
                np.random.seed(for_numpy & 0xFFFFFFFF)
                random.seed(for_random)
            else:
                seeds.set_global_state(self._state)
            yield
            self._state = seeds.global_state()
