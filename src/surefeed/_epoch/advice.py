"""Warnings about loaders whose workers or ranks would give the same data as each other."""

import re
from typing import Any

from torch.utils.data import Subset

from surefeed._base.errors import Notices
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._introspection import reach
from surefeed._introspection.objects import attributes_of
from surefeed._order.by_kind import order_type

_RESEEDING = {"seed", "manual_seed", "set_random_state"}


class Advisor:
    def __init__(self, config: LoaderConfig, notices: Notices) -> None:
        self._config, self._notices = config, notices
        self._digests: dict[int, list[bytes | None]] = {0: [], 1: []}

    def look_at(self, worker: int, result: BatchResult) -> None:
        config = self._config
        replays = (config.num_workers > 1 or not config.persistent) and order_type(config).is_shared
        if result.drew_from and replays and not _RESEEDING & reach.names_in_code(config.spec.roots()):
            self._notices.warn_once(
                "generator",
                f"The dataset draws from a random generator of its own ({result.drew_from[0]}). Every worker has "
                "a copy, so all replay the same numbers, and again in each epoch. Pass seed= to the loader, "
                "which seeds it anew for each batch, or use the global generators of torch, NumPy or random.",
            )
        if worker in self._digests and len(self._digests[worker]) < 2 and (result.digest or result.end):
            self._digests[worker].append(result.digest)
            one, other = self._digests.values()
            # Batches that are all alike, as of a constant, say nothing about sharding.
            if len(one) == 2 and one == other and one[0] != one[1]:
                self._notices.warn_once(
                    "shards",
                    f"Every worker gives the same samples of this IterableDataset, so each comes {config.num_workers} "
                    "times. Shard it in __iter__ by torch.utils.data.get_worker_info(), or use num_workers=1.",
                )


def _may_be_sharded(dataset: Any, world_size: int) -> bool:
    """Whether the program seems to have given each rank its own part."""
    indices = dataset.indices if isinstance(dataset, Subset) else ()
    is_share = len(indices) and abs(len(indices) * world_size - len(dataset.dataset)) < world_size
    return bool(is_share) or any(re.search("rank|shard", str(name), re.I) for name in attributes_of(dataset))


def at_start(config: LoaderConfig, notices: Notices) -> None:
    if config.keyed and config.world_size > 1 and not _may_be_sharded(config.spec.dataset, config.world_size):
        notices.warn_once(
            "ranks",
            f"All {config.world_size} ranks get the same batches: shuffle=True with seed gives each of them one order "
            "of the whole dataset. Pass sampler=torch.utils.data.DistributedSampler(dataset) in place of shuffle=True.",
        )
    if config.options.sample_timeout_seconds and not config.num_workers:
        notices.warn_once(
            "timeout", "sample_timeout_seconds has no effect with num_workers=0: there is no worker to replace."
        )
