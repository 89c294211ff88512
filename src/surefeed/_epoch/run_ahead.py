"""Have persistent workers make the next epoch's first batches while this one's last are used.

It is a guess. The next epoch takes a batch only if its settings, position and key turn out as guessed,
and if no file that the batch was made from has changed since.
"""

import copy

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from surefeed._batches import states
from surefeed._batches.seeds import workers_seed
from surefeed._batches.spec import BatchResult, EpochConfig
from surefeed._config import LoaderConfig
from surefeed._epoch.schedule import PendingBatch, Schedule
from surefeed._executors.protocol import Executor
from surefeed._order.map_order import MapOrder
from surefeed._order.order import END, Order
from surefeed._order.samplers import innermost
from surefeed._order.shuffle import Shuffle
from surefeed._worker import file_log

_PURE_SAMPLERS = (SequentialSampler, DistributedSampler, Shuffle, range)


def may_run_ahead(config: LoaderConfig, executor: Executor) -> bool:
    dataset, outer, options = config.spec.dataset, config.index_sampler, config.options
    if (
        options.seed is None
        or not config.persistent
        or config.auto
        or options.concurrency > 1
        or options.max_worker_bytes
    ):
        return False
    is_pure = type(outer.sampler if type(outer) is BatchSampler else outer) in _PURE_SAMPLERS
    is_steered = executor.shares_memory or hasattr(type(dataset), "set_epoch") or states.is_stateful(dataset)
    return is_pure and not is_steered and executor.is_reusable


def is_spoilt(result: BatchResult) -> bool:
    """A fault is met again in its own epoch, where it can be judged."""
    changed = any(file_log.stamp(path) != stamp for path, stamp in result.files)
    return changed or result.error is not None or bool(result.skips)


class RunAhead:
    def __init__(self, config: LoaderConfig, current: EpochConfig) -> None:
        self._loader_config, epoch = copy.copy(config), current.epoch + 1
        assert current.seed is not None
        self.config = current._replace(epoch=epoch, base_seed=workers_seed(current.seed, epoch, current.rank))
        self.batches: dict[int, PendingBatch] = {}
        self._order: Order | None = None

    @property
    def has_begun(self) -> bool:
        return self._order is not None

    def _begin(self, executor: Executor, batches: int) -> Order:
        config = self._loader_config
        outer = config.index_sampler = copy.copy(config.index_sampler)
        if type(sampler := innermost(outer)) is DistributedSampler:
            guess = copy.copy(sampler)
            guess.set_epoch(sampler.epoch + 1)
            if sampler is outer:
                config.index_sampler = guess
            else:
                outer.sampler = guess
        for worker in range(executor.width):
            executor.begin(self.config._replace(worker_id=worker, logged_batches=batches))
        return MapOrder(config, self.config.epoch)

    def fill(self, schedule: Schedule, executor: Executor) -> None:
        most = executor.width * self._loader_config.prefetch_factor
        while len(self.batches) < most and len(schedule.pending) + len(self.batches) < schedule.window:
            self._order = self._order or self._begin(executor, most)
            if (key := self._order.draw()) is END:
                return
            batch = PendingBatch(len(self.batches), key, schedule.next_worker())
            batch.is_early, self.batches[batch.number] = True, batch
            schedule.busy[batch.worker] += 1
            executor.submit(batch.worker, [batch.request()])

    def arrive(self, result: BatchResult, schedule: Schedule) -> None:
        if batch := self.batches.get(result.number):
            batch.result = result
            schedule.busy[batch.worker] -= 1

    def drop(self, schedule: Schedule) -> None:
        for batch in self.batches.values():
            schedule.busy[batch.worker] -= not batch.result
