"""Warnings about loaders whose workers or ranks would give the same data as each other."""

import re
from typing import Any

from torch.utils.data import Subset

from surefeed._base.errors import Notices
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._introspection.objects import attributes_of


class SameSamples:
    """Notices workers that all give the same samples of a stream which does ask for its worker."""

    def __init__(self, num_workers: int, notices: Notices) -> None:
        self._num_workers, self._notices = num_workers, notices
        self._digests: dict[int, list[bytes | None]] = {0: [], 1: []}

    def look_at(self, worker: int, result: BatchResult) -> None:
        if worker not in self._digests or len(self._digests[worker]) == 2:
            return
        self._digests[worker].append(result.digest)
        one, other = self._digests.values()
        # Batches that are all alike, as of a constant, say nothing about sharding.
        if len(one) == 2 and one == other and one[0] != one[1]:
            self._notices.warn_once(
                "shards",
                "This IterableDataset, or its worker_init_fn, uses the worker's number, and yet every worker gives "
                f"the same samples, so each comes {self._num_workers} times. If that is not meant, shard it in "
                "__iter__ by torch.utils.data.get_worker_info(), or use num_workers=1.",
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
