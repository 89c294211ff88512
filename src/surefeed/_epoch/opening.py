"""Open an epoch: its number, its order and its seeds, in the sequence in which torch draws them."""

from typing import NamedTuple

import torch

from surefeed._base import integrations, torch_internals
from surefeed._batches import seeds
from surefeed._batches.seeds import workers_seed
from surefeed._batches.spec import EpochConfig
from surefeed._checkpoint.format import Resume
from surefeed._checkpoint.position import Position, Progress
from surefeed._config import LoaderConfig
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.run_ahead import RunAhead
from surefeed._executors.protocol import Executor
from surefeed._order.by_kind import order_type
from surefeed._order.order import Order
from surefeed._order.samplers import epoch_of

_USUAL_BATCH_SIZE = 8


class KeptWorkers(NamedTuple):
    """Persistent workers, and what they were told in earlier epochs."""

    executor: Executor
    base_seed: int
    dataset_epoch: int | None  # the last that set_epoch gave
    early: "RunAhead | None"


class Opening(NamedTuple):
    progress: Progress  # at position 0, until the number of workers is known
    config: EpochConfig


def open_epoch(config: LoaderConfig, state: LoaderState, kept: KeptWorkers | None) -> Opening:
    resume, dataset, options = state.resume, config.spec.dataset, config.options
    within = resume if resume and resume.started else None
    number = within.epoch if within else state.clock.next
    told = own = None
    if hasattr(type(dataset), "set_epoch"):
        told = state.told_epoch
        if within and within.dataset_epoch is not None:
            dataset.set_epoch(told := within.dataset_epoch)
        own = told if epoch_of(dataset) is None else epoch_of(dataset)
    order = order_type(config)(config, number, state.rank_seeds(config), state.has_resumed)
    if resume and not within:
        order.follow(resume.order(config))
    pipe_seed, base_seed = _draw_seeds(config, order, number, within, kept)
    epoch_config = EpochConfig(
        epoch=number,
        seed=options.seed,
        base_seed=base_seed,
        rank=config.rank,
        world_size=config.world_size,
        num_workers=config.num_workers,
        concurrency=options.concurrency,
        in_order=config.in_order,
        max_skipped=options.max_skipped_samples,
        refill=options.refill_skipped and config.spec.batched,
        max_retries=options.max_retries,
        sample_timeout=options.sample_timeout_seconds,
        batch_size=config.batch_size or (_USUAL_BATCH_SIZE if config.spec.batched else 1),
        first_position=sum(each.batches_left_out(config.index_sampler) for each in integrations.loaded()),
        # New workers have the dataset as it is now; a replacement of an old one has not.
        dataset_epoch=own if told is not None else kept.dataset_epoch if kept else None,
        pipe_seed=pipe_seed,
        may_be_spent=state.has_resumed,
        max_worker_bytes=options.max_worker_bytes,
    )
    progress = Progress(number, order, Position(), base_seed=base_seed, pipe_seed=pipe_seed, dataset_epoch=own)
    return Opening(progress, epoch_config)


def _draw_seeds(
    config: LoaderConfig, order: Order, epoch: int, within: Resume | None, kept: KeptWorkers | None
) -> tuple[int | None, int]:
    """A DataPipe's seed and the workers'. `within` is a state to go on from."""
    dataset, seed = config.spec.dataset, config.options.seed
    if seed is not None:
        if not within:
            order.open_early()
        pipe_seed = seeds.derive(b"pipe", seed, epoch) if torch_internals.is_pipe(dataset) else None
        return pipe_seed, workers_seed(seed, epoch, config.rank)
    if within:
        return within.pipe_seed, order.seed_on_resume(within.base_seed, within.batches)
    if kept:
        pipe_seed, base_seed = None, kept.base_seed
    else:
        pipe_seed = torch_internals.draw_pipe_seed(dataset, config.generator)
        order.open_early()
        base_seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=config.generator))
    if config.num_workers:  # torch starts the sampler a second time
        order.open_early()
        second = torch_internals.draw_pipe_seed(dataset, config.generator)
        pipe_seed = second if kept else pipe_seed  # new workers never hear of the second
    return pipe_seed, base_seed
