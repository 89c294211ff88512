"""What a loader remembers from one epoch to the next."""

import copy
import weakref
from typing import Any

from .._errors import warn
from .._pool.cluster import Bench
from .._pool.launchers import Method
from . import checkpoint
from .checkpoint import Progress, Resume
from .device import chosen_gpu
from .order import Clock, nested
from .pace import Pace
from .setup import Setup
from .stats import Stats, Tally


class History:
    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.told_epoch: int | None = None
        self.resume: Resume | None = None  # takes effect at the next iter()
        self.has_resumed = False
        self.progress: Progress | None = None
        self.fallback: Method | None = None  # once chosen, it holds for every epoch
        self.method = Method("none", "no epoch has started")
        self.gpu = chosen_gpu()
        self.tally, self.pace = Tally(), Pace()
        self.epochs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.bench = Bench()
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("clock", "told_epoch", "resume")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(History()), **state)

    def warn_once(self, topic: str, text: str, *category: Any) -> None:
        if topic not in self._said:
            warn(text, *category)
            self._said.add(topic)

    def set_epoch(self, setup: Setup, epoch: int) -> None:
        if self.resume and self.resume.state["started"] and self.resume.state["epoch"] != epoch:
            warn(
                f"set_epoch({epoch}) follows a state from within epoch {self.resume.state['epoch']}, whose rest "
                "the next iter() gives. Load {} first to start another epoch instead."
            )
        for thing in (*nested(setup.index_sampler), setup.recipe.dataset):
            if hasattr(type(thing), "set_epoch"):
                thing.set_epoch(epoch)
        self.clock.next = self.told_epoch = epoch
        if self.progress and self.progress.epoch != epoch:
            self.progress.finished = True

    def save(self, setup: Setup) -> dict[str, Any]:
        if resume := self.resume:
            return copy.deepcopy(resume.state) | ({} if resume.state["started"] else {"epoch": self.clock.next})
        if self.method.name == "torch":
            self.warn_once("position", "With torch's workers, a state holds no position within the epoch.")
        return checkpoint.save(setup, self.progress, self.clock.next)

    def load(self, setup: Setup, state: dict[str, Any]) -> None:
        if isinstance(state, dict) and not state:
            self.resume = self.progress = self.told_epoch = None
            self.clock.next = 0
            return
        checkpoint.check(setup, state)
        self.resume = Resume.of(copy.deepcopy(state))
        self.clock.next, self.progress, self.has_resumed = state["epoch"], None, True

    def stats(self) -> Stats:
        return self.tally.freeze(sum(epoch.shared_bytes() for epoch in list(self.epochs)), self.method)
