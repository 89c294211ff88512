"""Where a loader is: which epoch comes next, how far the latest has come, and the state that is to be resumed.

Only the methods here change any of that. The latest epoch's `Progress` is written by that epoch alone.
"""

import copy
import dataclasses
from typing import Any

from surefeed._base import integrations
from surefeed._base.errors import Notices, warn
from surefeed._batches.spec import Reading
from surefeed._checkpoint import other_ranks, validation
from surefeed._checkpoint.format import Resume, save
from surefeed._checkpoint.position import Progress
from surefeed._config import LoaderConfig
from surefeed._order import sampler_draws
from surefeed._order.by_kind import order_type
from surefeed._order.draw_history import DrawHistory
from surefeed._order.held_draws import HeldDraws
from surefeed._order.sampler_draws import RankSeeds
from surefeed._order.samplers import nested
from surefeed._order.shuffle import Clock


class LoaderPosition:
    def __init__(self, clock: Clock | None = None) -> None:
        """`clock` is that of the loader's sampler, if the two count epochs together."""
        self._clock = clock or Clock()
        self.told_epoch: int | None = None  # by `set_epoch`, for the next epoch
        self.resume: Resume | None = None  # takes effect at the next iter()
        self.has_resumed = False
        self.keeps_workers = True  # False after a state is loaded: persistent ones are further on than it
        self.progress: Progress | None = None
        self.draws = DrawHistory()
        self._is_left = False  # `set_epoch` has named another epoch than that of `progress`
        self._unnamed_seeds: tuple[int, int] | None = None
        self._rank_seeds: RankSeeds | None = None
        self.held_draws = HeldDraws()
        self.is_unasked = False  # a framework has loaded the state by itself
        self._gathering = other_ranks.Gathering()
        self._is_same_on_all_ranks = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_clock", "told_epoch", "resume", "_rank_seeds")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(LoaderPosition()), **state)

    # Which epoch comes.

    @property
    def next_epoch(self) -> int:
        return self._clock.next

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        """The program has said which epoch comes next. Its sampler and its dataset are told too."""
        if self.resume and self.resume.started and self.resume.epoch != epoch:
            warn(
                f"set_epoch({epoch}) follows a state from within epoch {self.resume.epoch}, whose rest "
                "the next iter() gives. Load {} first to start another epoch instead."
            )
        for thing in (*nested(config.index_sampler), config.spec.dataset):
            if hasattr(type(thing), "set_epoch"):
                thing.set_epoch(epoch)
        self._clock.set(epoch)
        self.told_epoch = epoch
        if self.progress and self.progress.epoch != epoch:
            self._is_left = True

    def follow_count(self, epoch: int) -> None:
        """A framework counts the epochs, and tells the sampler itself. A loaded state goes before its count."""
        if self.resume is None:
            self._clock.set(epoch)

    def begin_epoch(self, progress: Progress) -> None:
        self._set_progress(progress)  # before the clock moves, so that a signal handler's state never skips this epoch
        self.told_epoch = None
        self._clock.set(progress.epoch + 1)

    def note_running(self) -> None:
        """The epoch has started without an error, so a loaded state has been used up."""
        self.resume, self.keeps_workers = None, True

    def resume_from_start(self) -> None:
        """The loaded epoch is given from the sampler's start."""
        assert self.resume
        order = self.resume.state["order"] | {"check": None}
        self.resume = Resume(self.resume.state | {"batches": 0, "ahead": [], "order": order})

    def drop_resume(self) -> None:
        """Another loader gives the rest of the loaded epoch, so this one goes on with the next."""
        if self.resume and self.resume.started:
            self._clock.set(self.resume.epoch + 1)
            self.resume = None

    def _set_progress(self, progress: Progress | None) -> None:
        self.progress, self._is_left = progress, False

    def next_reading(self) -> Reading:
        """Return how the workers of the coming epoch read a stream, after what earlier epochs have proved."""
        return self.progress.position.reading.for_next_epoch() if self.progress else Reading()

    # Ranks.

    def leave_sharding_to_framework(self) -> None:
        """Every rank reads the whole stream, and a framework shares it out."""
        self._is_same_on_all_ranks = True

    def note_seeds(self, config: LoaderConfig) -> None:
        """Call this as early as can be, before the program restores or advances its generators."""
        if config.options.seed is not None and self._unnamed_seeds is None:
            self._unnamed_seeds = sampler_draws.unnamed_seeds(config.world_size)

    def rank_seeds(self, config: LoaderConfig) -> RankSeeds | None:
        """Once asked for, they hold for every epoch."""
        self.note_seeds(config)
        if config.options.seed is None or self._unnamed_seeds is None:
            return None
        if self._is_same_on_all_ranks:
            return 0, 0, 0
        self._rank_seeds = self._rank_seeds or (sampler_draws.torch_seed(config.world_size), *self._unnamed_seeds)
        return self._rank_seeds

    def with_other_ranks(self, state: dict[str, Any], *, on_every_rank: bool) -> dict[str, Any]:
        """Return a state that also holds the other ranks', if each of them has a stream of its own."""
        if state["kind"] != "stream" or state["world_size"] == 1 or self._is_same_on_all_ranks:
            return state
        return self._gathering.gather(state, on_every_rank=on_every_rank)

    # Checkpoints.

    def save(self, config: LoaderConfig) -> dict[str, Any]:
        state = self._own_state(config)
        has_ranks = config.world_size > 1 and not order_type(config).is_shared
        if has_ranks and any(framework.saves_one_rank() for framework in integrations.loaded()):
            return self.with_other_ranks(state, on_every_rank=False)
        return state

    def _own_state(self, config: LoaderConfig) -> dict[str, Any]:
        if resume := self.resume:
            return copy.deepcopy(resume.state) | ({} if resume.started else {"epoch": self.next_epoch})
        progress = self.progress
        if progress and self._is_left:
            progress = dataclasses.replace(progress, finished=True)
        return save(config, progress, self.next_epoch, self.rank_seeds(config), self.draws.checks, self.held_draws.keys)

    def load(self, config: LoaderConfig, state: Any, notices: Notices) -> None:
        """A state that a framework has saved unasked must not stop the program, so it is followed as far as it fits."""
        is_unasked = any(framework.is_restoring() for framework in integrations.loaded())
        try:
            self._load(config, state)
        except validation.DoesNotFit as refusal:
            if not is_unasked:
                raise
            self._load_nearest(config, state, str(refusal).partition(". ")[0], notices)
        self.is_unasked = is_unasked

    def _load_nearest(self, config: LoaderConfig, state: Any, reason: str, notices: Notices) -> None:
        state = state["ranks"][0] if "ranks" in state else state
        nearest, again = validation.nearest(config, state)
        self._load(config, nearest or {})
        if not nearest:
            self._clock.set(state["epoch"])
        if again:
            how = "goes on at the nearest batch" if nearest else "starts again"
            notices.warn_once("nearest", f"{reason}. So its epoch {how}, and {again} samples are seen again.")

    def _load(self, config: LoaderConfig, state: Any) -> None:
        is_empty = isinstance(state, dict) and not state
        resume = None if is_empty else Resume(validation.fitted(config, state, self._is_same_on_all_ranks))
        for path, plans in config.spec.shard_streams().items():
            plans.set_epoch(resume.state["shards"].get(path, {}).get("epoch", 0) if resume else 0)
        if resume is None or not resume.started:
            order_type(config)(config, 0).rewind(resume.order(config) if resume else None)
        self.resume, self.keeps_workers = resume, False
        self.held_draws.load(resume.state["generator_keys"] if resume else {})
        self._set_progress(None)
        self.draws.load(resume.state["draws"] if resume else {})
        self._clock.set(resume.epoch if resume else 0)
        if resume is None:
            self.told_epoch = None
            return
        self.has_resumed = True
        if config.auto and config.auto.is_fixed:
            config.auto.fix(resume.state["num_workers"])
        if resume.state["rank"] == config.rank and resume.state["rank_seeds"]:
            self._rank_seeds = tuple(resume.state["rank_seeds"])
        self.rank_seeds(config)
