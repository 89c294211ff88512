"""Warnings about datasets whose workers would give the same data as each other."""

from surefeed._base.errors import Notices
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._introspection import reach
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
                "a copy, so all replay the same numbers, and again in each epoch. Use the global generators of "
                "torch, NumPy or random, or seed it in worker_init_fn from get_worker_info().seed.",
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
