"""What a loader remembers from one epoch to the next."""

import copy
import weakref
from typing import Any, Protocol

from surefeed._base import cuda, integrations, system
from surefeed._base.errors import Notices, warn
from surefeed._batches.carried import Carried
from surefeed._batches.spec import EpochConfig, Sharing
from surefeed._checkpoint import other_ranks, validation
from surefeed._checkpoint.format import Resume, save
from surefeed._checkpoint.position import Progress
from surefeed._config import LoaderConfig
from surefeed._epoch.agreement import Agreement
from surefeed._epoch.changes import DatasetChanges
from surefeed._epoch.prefetch import Prefetch
from surefeed._epoch.stats import Counters, Stats
from surefeed._epoch.verdict import Setup
from surefeed._executors.start_method import StartState
from surefeed._executors.worker_count import WorkerCount
from surefeed._introspection import reach
from surefeed._order import sampler_draws
from surefeed._order.by_kind import order_type
from surefeed._order.draw_history import DrawHistory
from surefeed._order.sampler_draws import RankSeeds
from surefeed._order.samplers import nested
from surefeed._order.shuffle import Clock


class OpenEpoch(Protocol):
    def shared_bytes(self) -> int: ...

    def note_if_all_handed_out(self) -> None: ...
    def close(self) -> None: ...


class LoaderState:
    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.told_epoch: int | None = None
        self.resume: Resume | None = None  # takes effect at the next iter()
        self.has_resumed = False
        self.keeps_workers = True  # False after a state is loaded: persistent ones are further on than it
        self._unnamed_seeds: tuple[int, int] | None = None
        self._rank_seeds: RankSeeds | None = None
        self._worker_count: WorkerCount | None = None
        self.agreement: Agreement | None = None
        self.progress: Progress | None = None
        self.draws = DrawHistory()
        self.changes = DatasetChanges()
        self.sharing: Sharing | None = None  # how the workers shared the stream in an earlier epoch
        self.carried: Carried | None = None  # of the latest epoch, until what it has moved on is put in the stream
        self.workerless: EpochConfig | None = None  # stands for persistent workers that planned rows made needless
        self.gathering = other_ranks.Gathering()
        self.is_same_on_all_ranks = False  # a framework shares out this loader's stream, which all ranks read whole
        self.notices = Notices()
        self.start = StartState(self.notices)
        self.gpu = cuda.runtime.chosen_device()
        self.counters, self.prefetch = Counters(), Prefetch()
        self.epochs: weakref.WeakSet[OpenEpoch] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("clock", "told_epoch", "resume", "_rank_seeds")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(LoaderState()), **state)

    def worker_count(self) -> WorkerCount:
        self._worker_count = self._worker_count or WorkerCount(system.core_share())
        return self._worker_count

    def note_seeds(self, config: LoaderConfig) -> None:
        """As early as can be, before the program restores or advances its generators."""
        if config.options.seed is not None and self._unnamed_seeds is None:
            self._unnamed_seeds = sampler_draws.unnamed_seeds(config.world_size)

    def rank_seeds(self, config: LoaderConfig) -> RankSeeds | None:
        """Once asked for, they hold for every epoch."""
        self.note_seeds(config)
        if config.options.seed is None or self._unnamed_seeds is None:
            return None
        if self.is_same_on_all_ranks:
            return 0, 0, 0
        self._rank_seeds = self._rank_seeds or (sampler_draws.torch_seed(config.world_size), *self._unnamed_seeds)
        return self._rank_seeds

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
        state = self._own_state(config)
        is_own_rank = config.world_size > 1 and not order_type(config).is_shared
        if is_own_rank and any(framework.saves_one_rank() for framework in integrations.loaded()):
            return other_ranks.gathered(state, self.gathering, on_every_rank=False)
        return state

    def _own_state(self, config: LoaderConfig) -> dict[str, Any]:
        if resume := self.resume:
            return copy.deepcopy(resume.state) | ({} if resume.started else {"epoch": self.clock.next})
        if self.start.method.name == "torch":
            self.notices.warn_once("position", "With torch's workers, a state holds no position within the epoch.")
        return save(config, self.progress, self.clock.next, self.rank_seeds(config), self.draws.checks)

    def load_nearest(self, config: LoaderConfig, state: Any) -> None:
        """Load a state that a framework has saved unasked. If it does not fit, go on as exactly as can be done."""
        try:
            self.load(config, state)
            return
        except validation.DoesNotFit as refusal:
            reason = str(refusal).partition(". ")[0]
        state = state["ranks"][0] if "ranks" in state else state
        nearest, again = validation.nearest(config, state)
        self.load(config, nearest or {})
        if not nearest:
            self.clock.next = state["epoch"]
        if again:
            how = "goes on at the nearest batch" if nearest else "starts again"
            self.notices.warn_once("nearest", f"{reason}. So its epoch {how}, and {again} samples are seen again.")

    def load(self, config: LoaderConfig, state: Any) -> None:
        is_empty = isinstance(state, dict) and not state
        resume = None if is_empty else Resume(validation.fitted(config, state, self.is_same_on_all_ranks))
        for path, stream in config.spec.shard_streams().items():
            stream.set_epoch(resume.state["shards"].get(path, {}).get("epoch", 0) if resume else 0)
        if resume is None or not resume.started:
            order_type(config)(config, 0).rewind(resume.order(config) if resume else None)
        self.resume, self.progress, self.carried, self.keeps_workers = resume, None, None, False
        self.draws.load(resume.state["draws"] if resume else {})
        if resume is None:
            self.told_epoch, self.clock.next = None, 0
            return
        self.clock.next, self.has_resumed = resume.epoch, True
        if config.auto and config.auto.is_fixed:
            config.auto.fix(resume.state["num_workers"])
        if resume.state["rank"] == config.rank and resume.state["rank_seeds"]:
            self._rank_seeds = tuple(resume.state["rank_seeds"])
        self.rank_seeds(config)

    def carry_over(self) -> bool:
        """Put what the latest epoch's workers have moved on into the stream. Returns whether there was anything."""
        carried, self.carried = self.carried, None
        values = self.progress.position.carried if carried and self.progress else {}
        if carried and values:
            carried.put(values)
        return bool(values)

    def drop_resume(self) -> None:
        """Another loader gives the rest of the loaded epoch, so this one goes on with the next."""
        if self.resume and self.resume.started:
            self.clock.next, self.resume = self.resume.epoch + 1, None

    def setup(self, config: LoaderConfig) -> Setup:
        cores, counters = max(1, int(system.core_share())), self.counters
        return Setup(
            counters.num_workers, cores, config.options.concurrency, config.persistent, counters.has_one_reader
        )

    def stats(self, config: LoaderConfig) -> Stats:
        things = (thing for _, thing in reach.near(config.spec.roots()))
        caches = [thing.usage() for thing in things if hasattr(type(thing), "__surefeed_cache__")]
        shared = sum(epoch.shared_bytes() for epoch in list(self.epochs))
        return self.counters.freeze(shared, self.start.method, caches, self.setup(config))

    def close(self) -> None:
        for epoch in list(self.epochs):
            epoch.close()
        self.start.idle_actors.actors.clear()
