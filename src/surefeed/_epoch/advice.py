"""Warnings about datasets whose workers would give the same data as each other."""

from .._batches.recipe import Made
from .history import History
from .setup import Setup


class Advisor:
    def __init__(self, setup: Setup, history: History, reseeds: bool) -> None:
        """`reseeds`: the dataset's code calls a generator's `seed` as it goes."""
        self._setup, self._history, self._reseeds = setup, history, reseeds
        self._digests: dict[int, list[bytes | None]] = {0: [], 1: []}

    def look_at(self, worker: int, made: Made) -> None:
        setup = self._setup
        replays = setup.num_workers > 1 or not setup.persistent
        if made.drew_from and replays and not self._reseeds and not setup.recipe.is_stream:
            self._history.warn_once(
                "generator",
                f"The dataset draws from a random generator of its own ({made.drew_from[0]}). Every worker has "
                "a copy, so all replay the same numbers, and again in each epoch. Use the global generators of "
                "torch, NumPy or random, or seed it in worker_init_fn from get_worker_info().seed.",
            )
        if worker in self._digests and len(self._digests[worker]) < 2 and (made.digest or made.end):
            self._digests[worker].append(made.digest)
            one, other = self._digests.values()
            # Batches that are all alike, as of a constant, say nothing about sharding.
            if len(one) == 2 and one == other and one[0] != one[1]:
                self._history.warn_once(
                    "shards",
                    f"Every worker gives the same samples of this IterableDataset, so each comes {setup.num_workers} "
                    "times. Shard it in __iter__ by torch.utils.data.get_worker_info(), or use num_workers=1.",
                )
