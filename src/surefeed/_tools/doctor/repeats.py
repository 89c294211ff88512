"""What a loader can't see from one rank or one epoch: samples on two ranks, repeated orders and draws, lost caches."""

import itertools
from typing import Any

from torch.utils.data import DistributedSampler

from surefeed._batches import seeds
from surefeed._batches.digests import digest_of
from surefeed._config import LoaderConfig
from surefeed._introspection import reach
from surefeed._order.samplers import innermost
from surefeed._tools.doctor.comparison import compare
from surefeed._tools.doctor.ranks import Ranks
from surefeed._tools.doctor.trials import Trials

_BATCHES, _FEWEST_TO_TELL = 4, 12


def _indices(keys: list[Any], config: LoaderConfig) -> list[Any]:
    return [index for key in keys for index in key] if config.spec.batched else keys


def marks_of(config: LoaderConfig, trials: Trials) -> set[Any]:
    """Return what stands for this rank's samples: its indices, or for a stream its first batches."""
    if trials.has_keys:
        return set(map(seeds.key_bytes, _indices(trials.keys, config)))
    return set(map(digest_of, trials.first_batches(max(config.num_workers, 1), _BATCHES, seeded=False)))


def shared_with_other_rank(config: LoaderConfig, trials: Trials, ranks: Ranks) -> str | None:
    world, sampler = ranks.world, innermost(config.index_sampler)
    if getattr(sampler, "replacement", False):
        return None
    own = marks_of(config, trials)
    if ranks.have_doctors:
        both = len(own & ranks.marks_of_last())
        if both < (world if trials.has_keys else _BATCHES):  # so many may be padding
            return None
        what = "samples" if trials.has_keys else "batches"
        found = f"Ranks 0 and {world - 1} both train on {both:,} of the {len(own):,} {what} compared"
    elif trials.has_keys and len(own) == len(config.spec.dataset) > world:
        found = f"Each of the {world} ranks trains on all {len(own):,} samples"
    else:
        return None
    cure = "a DistributedSampler with one seed on all ranks" if trials.has_keys else "surefeed.ShardStream"
    return f"{found}. Unless they share one model, give each its own share, with {cure}."


def repeated_order(config: LoaderConfig, trials: Trials) -> str | None:
    """A sampler that can be told its epoch is left alone, as the script may do that."""
    sampler, first = innermost(config.index_sampler), _indices(trials.keys, config)
    is_fixed = isinstance(sampler, (list, tuple, range, DistributedSampler)) or hasattr(sampler, "shape")
    if is_fixed or config.keyed or len(first) < _FEWEST_TO_TELL or hasattr(sampler, "set_epoch"):
        return None
    numbers = [index for index in first if isinstance(index, int)]
    falls = sum(later < earlier for earlier, later in itertools.pairwise(numbers))
    if falls < len(first) / 4:  # it does not shuffle
        return None
    if [*map(seeds.key_bytes, trials.draw_keys(len(trials.keys)))] != [*map(seeds.key_bytes, trials.keys)]:
        return None
    name = type(sampler).__name__
    return f"{name} shuffles, but gives the same order in every epoch. Seed its generator once, not in __iter__."


def repeated_draws(trials: Trials) -> str | None:
    """Return the fault if what is random with no workers is the same in two epochs with them."""

    def varying(workers: int) -> set[str]:
        one, other = (trials.first_batches(workers, _BATCHES, seeded=False) for _ in range(2))
        return {field for pair in zip(one, other) for field, is_same in compare(*pair) if not is_same}

    frozen = varying(0) - varying(2) if trials.has_keys else set()
    if not frozen:
        return None
    return (
        f"{min(frozen)} changes from epoch to epoch with num_workers=0, and with workers it does not. If "
        "worker_init_fn sets a fixed seed, take it from get_worker_info().seed instead."
    )


def sizes_of_caches(config: LoaderConfig) -> dict[str, int]:
    """Return how many entries each of the dataset's containers and `lru_cache`s has."""
    sizes = {}
    for path, value, *_ in reach.variables(config.spec.roots()).values():
        if type(value).__name__ == "_lru_cache_wrapper":
            sizes[path] = value.cache_info().currsize  # type: ignore[union-attr]
        elif isinstance(value, (dict, list)):
            sizes[path] = sum(item is not None for item in (value.values() if isinstance(value, dict) else value))
    return sizes


def lost_cache(config: LoaderConfig, before: dict[str, int]) -> str | None:
    grown = [path for path, size in sizes_of_caches(config).items() if size >= before.get(path, 0) + _BATCHES]
    if not grown or not config.num_workers or config.persistent:
        return None
    return (
        f"{grown[0]} fills as samples are loaded. Each worker fills its own copy, and loses it at the epoch's end. "
        "Use surefeed.cached, which all workers share, or set persistent_workers=True."
    )
