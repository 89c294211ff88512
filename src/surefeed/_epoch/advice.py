"""Warnings about loaders whose epochs or ranks would give the same data as each other."""

import re
from typing import Any

from torch.utils.data import Subset

from surefeed._base.errors import Notices
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._introspection.objects import attributes_of
from surefeed._order import samplers


class EpochStarts:
    """Lives as long as its loader. It notices epochs that begin alike because new workers forget a stream's state."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._first: bytes | None = None
        self._moved = ""

    def note(self, result: BatchResult) -> None:
        """The result is worker 0's."""
        if result.digests and result.cursor and result.cursor.batches == 1:
            if result.digests[0] == self._first and self._moved:
                self._notices.warn_once(
                    "afresh",
                    f"This stream begins each epoch with the same samples, because new workers take {self._moved} back "
                    "to where it is in the training process. If it should go on from epoch to epoch, set "
                    "persistent_workers=True, or give the stream the epoch's number from the training loop.",
                )
            self._first = result.digests[0]
        if result.conduct:
            self._moved = result.conduct.moved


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
    if config.options.seed is None and samplers.repeats_its_order(config.index_sampler):
        notices.warn_once(
            "set_epoch",
            "This DistributedSampler shuffles, but gives the same order in every epoch, because its set_epoch is never "
            "called. Call sampler.set_epoch(epoch) before each epoch, or give the loader seed=.",
        )
    if config.options.sample_timeout_seconds and not config.num_workers:
        notices.warn_once(
            "timeout", "sample_timeout_seconds has no effect with num_workers=0: there is no worker to replace."
        )
