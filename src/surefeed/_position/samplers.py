"""Samplers: what can be told about one from outside, its generators, and each rank's share."""

import contextlib
import copy
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)

from surefeed._base import integrations, seeds, torch_internals
from surefeed._base.options import whole_number
from surefeed._config import LoaderConfig
from surefeed._objects.parts import attributes_of
from surefeed._position.shuffle import Shuffle

# What can be told about a sampler from outside.


def nested(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, outermost first."""
    found = [sampler]
    for outer in found:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(outer, name, None)
            if inner is not None and len(found) < 8 and not any(inner is each for each in found):
                found.append(inner)
    return found


def counts_its_passes(sampler: Any) -> bool:
    return getattr(type(sampler), "__surefeed_counts_passes__", False)


def check_of(key: Any) -> int:
    try:
        return zlib.crc32(seeds.key_bytes(key))
    except Exception:  # a key of the user's that won't print can't be checked
        return 0


class _Untold(int):
    """The epoch of a `DistributedSampler` whose `set_epoch` the program has not called. That call puts a plain int."""

    is_over = False  # a pass with gradients on has run to its end


def watch_epoch(index_sampler: Any) -> None:
    """Begin to notice whether the program tells a shuffling `DistributedSampler` its epoch."""
    for sampler in nested(index_sampler):
        is_stock = getattr(type(sampler), "set_epoch", None) is DistributedSampler.set_epoch
        if is_stock and vars(sampler).get("shuffle") and type(vars(sampler).get("epoch")) is int and not sampler.epoch:
            sampler.epoch = _Untold(0)


def _untold(index_sampler: Any) -> list[Any]:
    return [each for each in nested(index_sampler) if type(attributes_of(each).get("epoch")) is _Untold]


def begin_pass(index_sampler: Any, epoch: int) -> None:
    """Give this epoch to each sampler that the program leaves alone."""
    for sampler in _untold(index_sampler):
        sampler.epoch = _Untold(epoch)


def repeats_its_order(index_sampler: Any) -> bool:
    return any(sampler.epoch.is_over for sampler in _untold(index_sampler))


def end_pass(index_sampler: Any) -> None:
    for sampler in _untold(index_sampler):
        sampler.epoch.is_over = True


def put_epoch(sampler: Any, epoch: int) -> None:
    """Restore a sampler's epoch, which is not the program calling `set_epoch`."""
    if any(sampler is each for each in _untold(sampler)):
        sampler.epoch = _Untold(epoch)
    else:
        sampler.set_epoch(epoch)


def epoch_of(thing: Any) -> int | None:
    """Return the epoch of a sampler's or a dataset's next pass, if it keeps one."""
    epoch = getattr(thing, "epoch", None) if hasattr(type(thing), "set_epoch") else None
    return int(epoch) if hasattr(type(epoch), "__index__") else None  # type: ignore[arg-type]


def is_stock(index_sampler: Any) -> bool:
    """Say whether drawing from it runs none of the user's code."""
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler, Shuffle, range, list)


def is_safe_to_read_ahead(index_sampler: Any) -> bool:
    """Say whether it is a shuffle, whose next sample the loop can't know, and drawing from it early can't show."""
    sampler = innermost(index_sampler)
    if not is_stock(index_sampler):
        return False
    if isinstance(sampler, RandomSampler):
        return sampler.generator is None
    return isinstance(sampler, DistributedSampler) and bool(sampler.shuffle)


def innermost(index_sampler: Any) -> Any:
    """Return the sampler of single indices behind a batch sampler."""
    return getattr(index_sampler, "sampler", index_sampler)


# With `seed`, a sampler that draws from the global generators gets generators of its own for each epoch.
#
# They follow from the seed, the epoch, and how the program has seeded this rank, so that ranks which were seeded
# apart draw apart, and those seeded alike, alike. The derivation is frozen.

RankSeeds = tuple[int, int, int]  # for torch's generator, NumPy's and `random`'s
_LARGEST_CHOSEN_SEED = (1 << 32) - 1  # torch seeds itself with 53 random bits or more


def unnamed_seeds(world_size: int) -> tuple[int, int]:
    """Return checksums of NumPy's and `random`'s states. They tell ranks apart, as no seed is remembered."""
    if world_size == 1:
        return 0, 0
    _, for_numpy, for_random = seeds.fingerprint()
    return zlib.crc32(repr(for_numpy).encode()), zlib.crc32(repr(for_random).encode())


def torch_seed(world_size: int) -> int:
    """Return torch's seed. With one rank, a seed that no one chose is 0, so that `seed` alone fixes the order."""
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
        """Make the global generators the sampler's in this block, and the program's again afterwards."""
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


# Finish an epoch on another number of ranks, or with another batch size.
#
# All ranks are taken to have handed out as many batches as the one that saved the state. Each earlier stretch of the
# epoch is replayed on paper, and what no rank has seen is shared out anew.


class Stretch(NamedTuple):
    """A part of an epoch that ran on one number of ranks."""

    replicas: int
    samples: int  # that each rank handed out


def _shards_by_chunk(sampler: Any) -> bool:
    return hasattr(type(sampler), "__surefeed_indices__")


def describe_sharding(config: LoaderConfig) -> dict[str, Any] | None:
    """Return what the order follows from, if it is one that can be shared out anew."""
    outer = config.index_sampler
    sampler: Any = outer.sampler if type(outer) is BatchSampler else outer
    if _shards_by_chunk(sampler):
        return {"replicas": sampler.num_replicas, "sampler": sampler.__surefeed_order__()}
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        settings = {"seed": int(sampler.seed), "shuffle": bool(sampler.shuffle), "drop_last": bool(sampler.drop_last)}
        return {"replicas": int(sampler.num_replicas), "sampler": settings}
    return None


def _share_out(sampler: Any, indices: np.ndarray, replicas: int) -> np.ndarray:
    """Return a row for each rank, padded or cut as the sampler would."""
    each = len(indices) // replicas if sampler.drop_last else -(-len(indices) // replicas)
    whole = np.resize(indices, each * replicas)
    return whole.reshape(replicas, each) if _shards_by_chunk(sampler) else whole.reshape(each, replicas).T


def _whole_order(sampler: Any, epoch: int) -> np.ndarray:
    if _shards_by_chunk(sampler):
        return np.asarray(sampler.__surefeed_indices__(epoch, 0, 1))
    alone = copy.copy(sampler)
    alone.num_replicas, alone.rank, alone.epoch = 1, 0, epoch
    alone.num_samples = alone.total_size = len(sampler.dataset)
    return np.fromiter(alone, np.int64)


def own_share(sampler: Any, epoch: int, earlier: Sequence[Stretch]) -> np.ndarray:
    """Return this rank's indices for the rest of the epoch."""
    rest = _whole_order(sampler, epoch)
    seen = np.zeros(len(rest), bool)
    for number, (replicas, samples) in enumerate(earlier):
        if not number and _shards_by_chunk(sampler):
            shares = np.stack([sampler.__surefeed_indices__(epoch, rank, replicas) for rank in range(replicas)])
        else:
            shares = _share_out(sampler, rest, replicas)
        seen[shares[:, :samples]] = True
        rest = rest[~seen[rest]]
    return _share_out(sampler, rest, sampler.num_replicas)[sampler.rank]


# Samplers that give each rank its own samples.


class Place:
    """A rank and the number of ranks. Each defaults to that of data parallelism at the time of use."""

    __surefeed_opaque__ = True

    def __init__(self, owner: str, rank: int | None, num_replicas: int | None) -> None:
        self._owner = owner
        self._rank = None if rank is None else whole_number("rank", rank)
        self._replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self._world: tuple[int, int] | None = None  # as it was in the process that this copy was sent from
        if rank is not None and num_replicas is not None:
            self.now()

    def _usual(self) -> tuple[int, int]:
        if not torch_internals.is_distributed():
            return self._world if self._world and get_worker_info() else (0, 1)
        told = (framework.data_parallel_place() for framework in integrations.loaded())
        return next(filter(None, told), None) or torch_internals.rank_and_world()

    def now(self) -> tuple[int, int]:
        rank, replicas = self._usual()
        if self._replicas == 1:
            rank = 0
        elif self._replicas and self._rank is None and replicas == 1 and not torch_internals.is_distributed():
            raise ValueError(f"{self._owner} needs rank with num_replicas, as torch.distributed is not initialized")
        rank, replicas = rank if self._rank is None else self._rank, self._replicas or replicas
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas, but they are {rank} and {replicas}")
        return rank, replicas

    def leave_to_framework(self) -> None:
        """Give every rank the whole, because a framework shares that out."""
        if (self._replicas or 1) > 1:
            raise RuntimeError(
                f"Accelerate would shard a {self._owner} that already gives each rank its own samples, so most would "
                "never be seen. Leave this loader out of prepare(), or leave out rank and num_replicas."
            )
        self._replicas = 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_world": self._usual()}


class ShardedSampler(DistributedSampler[int]):  # as one of these, Lightning leaves it alone
    """`rank` and `num_replicas` default to those of `torch.distributed` at the time of use."""

    def __init__(self, rank: int | None, num_replicas: int | None) -> None:
        self._ranks = Place(type(self).__name__, rank, num_replicas)
        self.epoch = 0

    def _refuse_second_sharding(self) -> None:
        for framework in integrations.loaded() if self.num_replicas > 1 else ():
            framework.refuse_second_sharding()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks.now()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks.now()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)


class EvaluationSampler(ShardedSampler):
    """Gives each sample to exactly one rank, in order. Unlike `DistributedSampler`, it does not pad.

    Each rank gets a run of consecutive indices, so the ranks' results laid end to end are in the
    dataset's order. Lengths differ by one at most, so the loop must hold no collective.

    Args:
        dataset: Anything with a length.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    def __init__(self, dataset: Any, *, rank: int | None = None, num_replicas: int | None = None) -> None:
        if not hasattr(type(dataset), "__len__") or isinstance(dataset, IterableDataset):
            raise TypeError(f"EvaluationSampler needs a map-style dataset with a length, not {type(dataset).__name__}")
        super().__init__(rank, num_replicas)
        self.dataset, self.seed, self.shuffle, self.drop_last = dataset, 0, False, False

    def _own(self) -> range:
        (rank, replicas), total = self._ranks.now(), self.total_size
        return range(-(-total * rank // replicas), -(-total * (rank + 1) // replicas))

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[int]:
        self._refuse_second_sharding()
        yield from self._own()
