"""The parts of a loader that outlive an epoch, and how each epoch is opened from them."""

import weakref
from typing import Any, Protocol

from surefeed._base import cuda, integrations, seeds, system, torch_internals
from surefeed._base.errors import Notices
from surefeed._base.seeds import workers_seed
from surefeed._batches import collate
from surefeed._batches.spec import EpochConfig, ShardPlans
from surefeed._config import DrawnSeed, LoaderConfig
from surefeed._epoch.agreement import Agreement, agreement_for
from surefeed._epoch.changes import DatasetChanges, EpochStarts
from surefeed._epoch.schedule import Prefetch
from surefeed._epoch.stats import Counters, Setup, Stats, stats_of
from surefeed._epoch.tuner import WorkerCount
from surefeed._executors.ladder import StartState
from surefeed._objects import reach
from surefeed._position import samplers, validation
from surefeed._position.loader_position import LoaderPosition
from surefeed._position.order import Order, order_type
from surefeed._position.position import Position, Resume, stream_ranks
from surefeed._position.samplers import epoch_of

# Open an epoch: its number, its order and its seeds, in the sequence in which torch draws them.

_USUAL_BATCH_SIZE = 8
_CYCLE = 1 << 20


def open_epoch(config: LoaderConfig, position: LoaderPosition, kept_seed: int | None) -> tuple[Position, EpochConfig]:
    """`kept_seed` is the seed of persistent workers that go on from the epoch before."""
    resume, dataset, options = position.resume, config.spec.dataset, config.options
    within = resume if resume and resume.started else None
    number = within.epoch if within else position.next_epoch
    is_untold = not within and position.told_epoch is None
    if is_untold and position.progress and any(framework.is_cycling() for framework in integrations.loaded()):
        number = position.progress.epoch + _CYCLE  # the following numbers belong to the framework's later epochs
    if not within and options.seed is not None:
        samplers.begin_pass(config.index_sampler, number)
    if options.seed is not None and config.spec.kind == "stream":
        for library in integrations.loaded():
            library.follow_epoch(dataset, number)
    streams = config.spec.shard_streams()
    plans = {path: _shard_plan(config, position, path, each) for path, each in streams.items()}
    told, own = (None, None) if "dataset" in streams else _dataset_epoch(dataset, position.told_epoch, within)
    order = order_type(config)(config, number, position.rank_seeds(config), position.has_resumed)
    if resume and not within:
        order.follow(resume.order(config))
    cursors = [cursor for cursor in within.saved_cursors() if cursor] if within else []
    is_replay = not order.is_shared and any(cursor.state is None and not cursor.ended for cursor in cursors)
    if options.seed is None:
        position.draws.begin_epoch(config.generator, may_move=not is_replay)
    pipe_seed, base_seed = _draw_seeds(config, order, number, within, kept_seed)
    draws_by_rank = bool(within and within.state["draws_by_rank"])
    follows_seeds = config.spec.kind == "stream" and config.world_size > 1 and not draws_by_rank
    rank_seeds = position.rank_seeds(config) if follows_seeds else None
    if rank_seeds and options.seed is not None:
        base_seed = workers_seed(options.seed, number, rank_seeds[0])
    epoch_config = EpochConfig(
        rank_seeds=rank_seeds,
        generator_keys=position.held_draws.begin_epoch(config, number, base_seed, has_resumed=position.has_resumed),
        shard_plans=tuple(plans.items()),
        epoch=number,
        options=options.for_workers(),
        base_seed=base_seed,
        rank=config.rank,
        world_size=config.world_size,
        num_workers=config.num_workers,
        is_persistent=config.persistent,
        in_order=config.in_order,
        batch_size=config.batch_size or (_USUAL_BATCH_SIZE if config.spec.batched else 1),
        first_position=sum(each.batches_left_out(config.index_sampler) for each in integrations.loaded()),
        dataset_epoch=own if told is not None else None,
        pipe_seed=pipe_seed,
        may_be_spent=position.has_resumed,
        fresh_seed=_seed_for_rest_of_stream(config, within) if within and not is_replay else None,
    )
    progress = Position(
        epoch=number,
        order=order,
        base_seed=base_seed,
        pipe_seed=pipe_seed,
        dataset_epoch=own,
        shard_streams=streams,
        shard_plans=plans,
        stream_ranks=stream_ranks(config),
        draws_by_rank=draws_by_rank,
        carried=validation.put_carried(config, resume.state) if resume else {},
    )
    return progress, epoch_config


def _shard_plan(config: LoaderConfig, position: LoaderPosition, path: str, plans: ShardPlans) -> dict[str, Any]:
    resume, progress, batch_size = position.resume, position.progress, config.batch_size or 1
    saved = resume.state["shards"].get(path) if resume else None
    if resume and resume.started:
        return plans.begin(saved, None, batch_size)
    earlier = (saved, [None]) if saved else progress.shards_read(path) if progress else None
    return plans.begin(None, earlier, batch_size)


def _dataset_epoch(dataset: Any, told: int | None, within: Resume | None) -> tuple[int | None, int | None]:
    """Return the epoch that the loader has told a dataset with `set_epoch`, and the one that the dataset is in."""
    if not hasattr(type(dataset), "set_epoch"):
        return None, None
    if within and within.dataset_epoch is not None and within.dataset_epoch != epoch_of(dataset):
        told = within.dataset_epoch
        dataset.set_epoch(told)
    own = epoch_of(dataset)
    return told, told if own is None else own


def _seed_for_rest_of_stream(config: LoaderConfig, within: Resume) -> int | None:
    """Return a new seed for a stream that goes on from its own state, so that it repeats none of its draws."""
    is_as_saved = within.state["draws_by_rank"]
    if config.spec.kind != "stream" or config.options.seed is not None or not within.batches or is_as_saved:
        return None
    return seeds.derive(b"resume", within.base_seed, within.batches)


def _draw_seeds(
    config: LoaderConfig, order: Order, epoch: int, within: Resume | None, kept_seed: int | None
) -> tuple[int | None, int]:
    """Return a DataPipe's seed and the workers'. `within` is a state to go on from."""
    dataset, seed = config.spec.dataset, config.options.seed
    if seed is not None:
        if not within:
            order.open_early()
        pipe_seed = seeds.derive(b"pipe", seed, epoch) if torch_internals.is_pipe(dataset) else None
        return pipe_seed, workers_seed(seed, epoch, config.rank)
    if within:
        return within.pipe_seed, order.seed_on_resume(within.base_seed, within.batches)
    if kept_seed is not None:
        pipe_seed, base_seed = None, kept_seed
    else:
        pipe_seed = torch_internals.draw_pipe_seed(dataset, config.generator)
        order.open_early()
        base_seed = seeds.draw(config.generator)
    if config.num_workers:  # torch starts the sampler a second time
        order.open_early()
        second = torch_internals.draw_pipe_seed(dataset, config.generator)
        pipe_seed = pipe_seed if kept_seed is None else second  # new workers never hear of the second
    return pipe_seed, base_seed


# The parts of a loader that outlive an epoch. Each is the only writer of its own state.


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
        """Give a copy the position, and nothing that belongs to this process."""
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
        """Load a state. If no one chose the loader's seed, return the saved one, which takes its place."""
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
