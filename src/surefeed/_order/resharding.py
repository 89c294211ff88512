"""Finish an epoch on another number of ranks, or with another batch size.

All ranks are taken to have handed out as many batches as the one that saved the state. Each earlier
stretch of the epoch is replayed on paper, and what no rank has seen is shared out anew.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from surefeed._config import LoaderConfig


class Stretch(NamedTuple):
    """A part of an epoch that ran on one number of ranks."""

    replicas: int
    samples: int  # that each rank handed out


def _shards_by_chunk(sampler: Any) -> bool:
    return hasattr(type(sampler), "__surefeed_indices__")


def describe(config: LoaderConfig) -> dict[str, Any] | None:
    """What the order follows from, if it is one that can be shared out anew."""
    outer = config.index_sampler
    sampler: Any = outer.sampler if type(outer) is BatchSampler else outer
    if _shards_by_chunk(sampler):
        return {"replicas": sampler.num_replicas, "sampler": sampler.__surefeed_order__()}
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        settings = {"seed": int(sampler.seed), "shuffle": bool(sampler.shuffle), "drop_last": bool(sampler.drop_last)}
        return {"replicas": int(sampler.num_replicas), "sampler": settings}
    return None


def _share_out(sampler: Any, indices: np.ndarray, replicas: int) -> np.ndarray:
    """A row for each rank, padded or cut as the sampler would."""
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
    """This rank's indices for the rest of the epoch."""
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
