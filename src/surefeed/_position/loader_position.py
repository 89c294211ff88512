"""Where a loader is: which epoch comes next, how far the latest has come, and the state that is to be resumed.

Only the methods here change any of that. The latest epoch's `Position` is written by that epoch alone.
"""

import copy
from typing import Any

from surefeed._base import integrations
from surefeed._base.errors import Notices, warn
from surefeed._base.integrations import frames_in
from surefeed._batches.spec import Reading
from surefeed._config import LoaderConfig
from surefeed._objects.parts import length_of
from surefeed._position import samplers, validation
from surefeed._position.draws import DrawHistory, HeldDraws
from surefeed._position.order import order_type
from surefeed._position.position import Position, Resume, packed, save, unpacked
from surefeed._position.samplers import RankSeeds, counts_its_passes, epoch_of, nested
from surefeed._position.shuffle import Clock


class LoaderPosition:
    def __init__(self, clock: Clock | None = None) -> None:
        """`clock` is that of the loader's sampler, if the two count epochs together."""
        self._clock = clock or Clock()
        self.told_epoch: int | None = None  # by `set_epoch`, for the next epoch
        self.resume: Resume | None = None  # takes effect at the next iter()
        self.has_resumed = False
        self.keeps_workers = True  # False after a state is loaded: persistent ones are further on than it
        self.progress: Position | None = None
        self.draws = DrawHistory()
        self._is_left = False  # `set_epoch` has named another epoch than that of `progress`
        self._unnamed_seeds: tuple[int, int] | None = None
        self._rank_seeds: RankSeeds | None = None
        self.held_draws = HeldDraws()
        self.is_unasked = False  # a framework has loaded the state by itself
        self._gathering = validation.Gathering()
        self.is_same_on_all_ranks = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_clock", "told_epoch", "resume", "_rank_seeds")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(LoaderPosition()), **state)

    # Which epoch comes.

    @property
    def next_epoch(self) -> int:
        return self._clock.next

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        """Record which epoch the program says comes next, and tell its sampler and its dataset."""
        self.told_epoch = epoch
        if self.resume and self.resume.started and self.resume.epoch != epoch and not self.is_spent_and_left(config):
            warn(
                f"set_epoch({epoch}) follows a state from within epoch {self.resume.epoch}, whose rest "
                "the next iter() gives. Load {} first to start another epoch instead."
            )
        for thing in (*nested(config.index_sampler), config.spec.dataset):
            if hasattr(type(thing), "set_epoch"):
                thing.set_epoch(epoch)
        self._clock.set(epoch)
        if self.progress and self.progress.epoch != epoch:
            self._is_left = True

    def follow_count(self, epoch: int) -> None:
        """Follow a framework that counts the epochs and tells the sampler itself. A loaded state goes first."""
        if self.resume is None:
            self._clock.set(epoch)

    def begin_epoch(self, progress: Position) -> None:
        self._set_progress(progress)  # before the clock moves, so that a signal handler's state never skips this epoch
        self.told_epoch = None
        self._clock.set(progress.epoch + 1)

    def note_running(self) -> None:
        """Drop the loaded state, now that its epoch has started without an error."""
        self.resume, self.keeps_workers = None, True

    def resume_from_start(self, resume: Resume | None = None) -> None:
        """Give the loaded epoch whole and in its order, because the program skips what was seen by itself."""
        resume = resume or self.resume
        if resume and resume.started:
            self.resume = resume.at_start()

    def take_order_from(self, other: "LoaderPosition", places: list[int | None]) -> None:
        """Give the epoch that `other` has loaded. `places` has each nested sampler's place in that loader."""
        assert other.resume
        state = copy.deepcopy(other.resume.state)
        if origin := state["order"]["origin"]:
            depths = {str(theirs): str(own) for own, theirs in enumerate(places)}
            named = [(*name.partition("."), saved) for name, saved in origin["generators"].items()]
            origin["generators"] = {depths.get(depth, depth) + dot + name: saved for depth, dot, name, saved in named}
            for key in ("epochs", "states"):
                origin[key] = [None if place is None else origin[key][place] for place in places]
        self.resume, self.has_resumed, self.is_unasked = Resume(state), True, other.is_unasked
        self.draws.load(state["draws"])

    def is_spent_and_left(self, config: LoaderConfig) -> bool:
        """Say whether the loaded epoch has no batch left, and the program has named a later one."""
        resume = self.resume
        if not resume or not resume.started:
            return False
        origin = resume.state["order"]["origin"]
        saved = [resume.epoch, resume.dataset_epoch, *(origin["epochs"] if origin else ())]
        things = (config.spec.dataset, *nested(config.index_sampler))
        named = [self.told_epoch, *(None if counts_its_passes(thing) else epoch_of(thing) for thing in things)]
        if not any(now is not None and then is not None and now > then for now, then in zip(named, saved)):
            return False
        if config.spec.kind == "map":
            return resume.batches == length_of(config.index_sampler)
        length, fewest = config.reported_length, (config.batch_size or 1) if config.spec.drop_last else 1
        samples = sum(cursor.samples for cursor in resume.saved_cursors() if cursor)
        has_ended = all(cursor and cursor.ended for cursor in resume.saved_cursors())
        return has_ended or (length is not None and length - samples < fewest)

    def drop_resume(self) -> None:
        """Go on with the next epoch, because another loader gives the rest of the loaded one."""
        if self.resume and self.resume.started:
            self._clock.set(self.resume.epoch + 1)
            self.resume = None

    def _set_progress(self, progress: Position | None) -> None:
        self.progress, self._is_left = progress, False

    def next_reading(self) -> Reading:
        """Return how the workers of the coming epoch read a stream, after what earlier epochs have proved."""
        return self.progress.published.reading.for_next_epoch() if self.progress else Reading()

    # Ranks.

    def leave_sharding_to_framework(self) -> None:
        """Record that every rank reads the whole stream, and that a framework shares it out."""
        self.is_same_on_all_ranks = True

    def note_seeds(self, config: LoaderConfig) -> None:
        """Call this as early as can be, before the program restores or advances its generators."""
        if config.options.seed is not None and self._unnamed_seeds is None:
            self._unnamed_seeds = samplers.unnamed_seeds(config.world_size)

    def rank_seeds(self, config: LoaderConfig) -> RankSeeds | None:
        """Return the seeds that tell this rank from the others. Once asked for, they hold for every epoch."""
        self.note_seeds(config)
        if config.options.seed is None or self._unnamed_seeds is None:
            return None
        if self.is_same_on_all_ranks:
            return 0, 0, 0
        self._rank_seeds = self._rank_seeds or (samplers.torch_seed(config.world_size), *self._unnamed_seeds)
        return self._rank_seeds

    def with_other_ranks(self, state: dict[str, Any], *, on_every_rank: bool) -> dict[str, Any]:
        """Return a state that also holds the other ranks', if each of them has a stream of its own."""
        if state["kind"] != "stream" or state["world_size"] == 1 or self.is_same_on_all_ranks:
            return state
        return packed(self._gathering.gather(unpacked(state), on_every_rank=on_every_rank))

    # Checkpoints.

    def save(self, config: LoaderConfig) -> dict[str, Any]:
        state = self._own_state(config)
        if config.world_size > 1 and any(frames_in("torch.distributed.checkpoint.state_dict_saver")):
            return packed(self._gathering.gather(state, on_every_rank=True, is_collective=True))
        has_ranks = config.world_size > 1 and not order_type(config).is_shared
        if has_ranks and any(framework.saves_one_rank() for framework in integrations.loaded()):
            return self.with_other_ranks(packed(state), on_every_rank=False)
        return packed(state)

    def _own_state(self, config: LoaderConfig) -> dict[str, Any]:
        resume, progress = self.resume, self.progress
        if resume:  # once its epoch is being opened, the clock is already at the one after
            epoch = resume.epoch if resume.started else progress.epoch if progress else self.next_epoch
            return copy.deepcopy(resume.state) | {"epoch": epoch}
        seeds, keys = self.rank_seeds(config), self.held_draws.keys
        return save(config, progress, self.next_epoch, seeds, self.draws.checks, keys, is_left=self._is_left)

    def load(self, config: LoaderConfig, state: Any, notices: Notices) -> None:
        """Load a state. One that a framework saved unasked must not stop the program, and is fitted if need be."""
        state = unpacked(state)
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
        resume = None if is_empty else Resume(validation.fitted(config, state, self.is_same_on_all_ranks))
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
