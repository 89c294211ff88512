"""What a loader remembers from one epoch to the next."""

import copy
import weakref
from typing import Any, Protocol

from surefeed._base import cuda
from surefeed._base.errors import Notices, warn
from surefeed._checkpoint import validation
from surefeed._checkpoint.format import Resume, save
from surefeed._checkpoint.position import Progress
from surefeed._config import LoaderConfig
from surefeed._epoch.prefetch import AdaptivePrefetch
from surefeed._epoch.stats import Counters, Stats
from surefeed._executors.start_state import StartState
from surefeed._order.samplers import nested
from surefeed._order.shuffle import Clock


class OpenEpoch(Protocol):
    def shared_bytes(self) -> int: ...

    def close(self) -> None: ...


class LoaderState:
    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.told_epoch: int | None = None
        self.resume: Resume | None = None  # takes effect at the next iter()
        self.has_resumed = False
        self.progress: Progress | None = None
        self.notices = Notices()
        self.start = StartState(self.notices)
        self.gpu = cuda.runtime.chosen_device()
        self.counters, self.prefetch = Counters(), AdaptivePrefetch()
        self.epochs: weakref.WeakSet[OpenEpoch] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("clock", "told_epoch", "resume")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(LoaderState()), **state)

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        if self.resume and self.resume.started and self.resume.epoch != epoch:
            warn(
                f"set_epoch({epoch}) follows a state from within epoch {self.resume.epoch}, whose rest "
                "the next iter() gives. Load {} first to start another epoch instead."
            )
        for thing in (*nested(config.index_sampler), config.spec.dataset):
            if hasattr(type(thing), "set_epoch"):
                thing.set_epoch(epoch)
        self.clock.next = self.told_epoch = epoch
        if self.progress and self.progress.epoch != epoch:
            self.progress.finished = True

    def save(self, config: LoaderConfig) -> dict[str, Any]:
        if resume := self.resume:
            return copy.deepcopy(resume.state) | ({} if resume.started else {"epoch": self.clock.next})
        if self.start.method.name == "torch":
            self.notices.warn_once("position", "With torch's workers, a state holds no position within the epoch.")
        return save(config, self.progress, self.clock.next)

    def load(self, config: LoaderConfig, state: dict[str, Any]) -> None:
        if isinstance(state, dict) and not state:
            self.resume = self.progress = self.told_epoch = None
            self.clock.next = 0
            return
        validation.check(config, state)
        self.resume = Resume(copy.deepcopy(state))
        self.clock.next, self.progress, self.has_resumed = self.resume.epoch, None, True

    def stats(self) -> Stats:
        return self.counters.freeze(sum(epoch.shared_bytes() for epoch in list(self.epochs)), self.start.method)

    def close(self) -> None:
        for epoch in list(self.epochs):
            epoch.close()
        self.start.idle_actors.actors.clear()
