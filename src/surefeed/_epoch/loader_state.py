"""The parts of a loader that outlive an epoch. Each is the only writer of its own state."""

import weakref
from typing import Any, Protocol

from surefeed._base import cuda, system
from surefeed._base.errors import Notices
from surefeed._batches import collate
from surefeed._checkpoint.loader_position import LoaderPosition
from surefeed._config import LoaderConfig
from surefeed._epoch.advice import EpochStarts
from surefeed._epoch.agreement import Agreement, agreement_for
from surefeed._epoch.changes import DatasetChanges
from surefeed._epoch.counters import Counters
from surefeed._epoch.prefetch import Prefetch
from surefeed._epoch.stats import Stats, stats_of
from surefeed._epoch.verdict import Setup
from surefeed._executors.start_method import StartState
from surefeed._executors.worker_count import DrawnSeed, WorkerCount
from surefeed._introspection import reach


class OpenEpoch(Protocol):
    def shared_bytes(self) -> int: ...

    def note_if_all_handed_out(self) -> None: ...
    def close(self) -> None: ...


class LoaderState:
    def __init__(self, position: LoaderPosition | None = None, counters: Counters | None = None) -> None:
        self.position = position or LoaderPosition()
        self.counters = counters or Counters()
        self.notices = Notices()
        self.start = StartState(self.notices)
        self.changes = DatasetChanges()
        self.prefetch = Prefetch()
        self.epoch_starts = EpochStarts(self.notices)
        self.gpu = cuda.runtime.chosen_device()
        self.epochs: weakref.WeakSet[OpenEpoch] = weakref.WeakSet()
        self._worker_count: WorkerCount | None = None
        self._agreement: Agreement | None = None

    def __reduce__(self) -> Any:
        """A copy has the position, and nothing that belongs to this process."""
        return LoaderState, (self.position,)

    def worker_count(self) -> WorkerCount:
        self._worker_count = self._worker_count or WorkerCount(system.core_share())
        return self._worker_count

    def agreement(self, config: LoaderConfig) -> Agreement | None:
        """Return what `uneven_ranks` needs. Every rank must ask at the same point of its program."""
        self._agreement = agreement_for(config, self._agreement)
        return self._agreement

    def save(self, config: LoaderConfig) -> dict[str, Any]:
        if self.start.method.name == "torch" and not self.position.resume:
            self.notices.warn_once("position", "With torch's workers, a state holds no position within the epoch.")
        return self.position.save(config)

    def load(self, config: LoaderConfig, state: Any) -> DrawnSeed | None:
        """A seed that no one chose gives way to the saved one. That is returned, for whoever keeps the seed."""
        first = state[0] if isinstance(state, list) and state else state
        saved = first.get("seed") if isinstance(first, dict) else None
        seed = DrawnSeed(saved) if config.has_drawn_seed and isinstance(saved, int) else None
        self.position.load(config if seed is None else config.with_options(seed=seed), state, self.notices)
        return seed

    def setup(self, config: LoaderConfig) -> Setup:
        return Setup(
            workers=self.counters.num_workers,
            cores=max(1, int(system.core_share())),
            concurrency=config.options.concurrency,
            is_persistent=config.persistent,
            has_one_reader=self.counters.has_one_reader,
            has_own_collation=not collate.is_default(config.spec.collate_fn),
        )

    def stats(self, config: LoaderConfig) -> Stats:
        things = (thing for _, thing in reach.near(config.spec.roots()))
        caches = [thing.usage() for thing in things if hasattr(type(thing), "__surefeed_cache__")]
        shared = sum(epoch.shared_bytes() for epoch in list(self.epochs))
        reason = config.auto.reason if config.auto else ""
        return stats_of(
            self.counters,
            self.setup(config)._replace(has_cache=bool(caches)),
            self.start.method,
            reason,
            shared,
            caches,
        )

    def close(self) -> None:
        for epoch in list(self.epochs):
            epoch.close()
        self.start.idle_actors.actors.clear()
