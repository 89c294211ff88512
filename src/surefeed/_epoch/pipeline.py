"""From keys to delivered batches, for one epoch."""

import functools
import itertools
from typing import Any

from surefeed._base import torch_internals
from surefeed._base.errors import warn
from surefeed._batches.spec import BatchResult
from surefeed._checkpoint.position import PositionTracker
from surefeed._config import LoaderConfig
from surefeed._epoch.advice import Advisor
from surefeed._epoch.device.delivery import Delivery, delivery_for
from surefeed._epoch.feeder import Feeder
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.opening import KeptWorkers, Opening
from surefeed._epoch.prefetch import JUDGED_EVERY, may_deepen
from surefeed._epoch.schedule import PendingBatch
from surefeed._epoch.skips import SkipBudget, stand_ins
from surefeed._epoch.supervisor import Supervisor
from surefeed._executors.protocol import Executor
from surefeed._executors.stall_timer import StallTimer
from surefeed._pickling import failures

_DELIVERED_AHEAD = 2


class Pipeline:
    def __init__(
        self, config: LoaderConfig, state: LoaderState, executor: Executor, timer: StallTimer, opening: Opening
    ) -> None:
        self._config, self._state, self._order = config, state, opening.progress.order
        self.tracker = PositionTracker(opening.progress.position, self._order)
        self._skips = SkipBudget(config.options.max_skipped_samples, self.tracker, state.counters)
        self.supervisor = Supervisor(config, state, executor, timer, opening, self.tracker, self._skips)
        self._feeder = Feeder(self._order, self.tracker, self.supervisor)
        self._advisor = Advisor(config, state.notices)
        self._delivery = delivery_for(config, state.gpu)
        self._adapts = may_deepen(config, executor.shares_memory)
        self._last_good: PendingBatch | None = None
        self._is_between_steps = False
        self.supervisor.begin()
        if self._adapts:
            self.supervisor.schedule.set_depth(state.prefetch.depth(config, 0))
        if self.supervisor.schedule.prefetches or config.options.seed is not None:
            self._feeder.fill()

    @property
    def is_whole(self) -> bool:
        """After an exception: whether it has left no step half done."""
        supervisor = self.supervisor
        return self._is_between_steps or supervisor.executor.is_waiting or supervisor.timer.is_speaking

    def take(self, asked: float) -> tuple[int, BatchResult, Any] | None:
        """The next batch, after its worker and its result. None at the end."""
        supervisor, schedule = self.supervisor, self.supervisor.schedule
        self._is_between_steps = supervisor.timer.is_speaking = False
        if self._delivery and schedule.prefetches and schedule.pending:
            supervisor.listen(0)  # so that what has arrived is delivered ahead
        while True:
            if not schedule.pending:
                self._feeder.fill()
                if not schedule.pending:
                    return None
            batch = schedule.ready() or supervisor.await_batch(asked)
            result, error = batch.result, None
            assert result
            if not result.is_plain or batch.skips or not result.count:
                error = self._look_into(batch, result)
                if error is None and not result.count and not result.end and self._stand_in(batch):
                    continue
            if result.end:
                schedule.retire(batch.worker)
            else:
                schedule.remove(batch)
                self.tracker.close(batch)
            if schedule.prefetches and len(schedule.pending) <= schedule.refill_at:
                self._feeder.fill()
            if error is not None:
                result.error, self._is_between_steps = None, True
                try:
                    raise error
                finally:
                    del error  # else its traceback would keep this frame, and so itself
            if result.count:
                try:
                    return batch.worker, result, self._hand_out(batch, result)
                except Exception:  # passed on in the batch's place. Ctrl-C instead ends the epoch, with none lost.
                    self._is_between_steps = True
                    raise

    def _hand_out(self, batch: PendingBatch, result: BatchResult) -> Any:
        supervisor, counters = self.supervisor, self._state.counters
        self._last_good = batch
        supervisor.delivered += 1
        if self._config.reported_length is not None:
            self._check_length(self._config.reported_length)
        if self._adapts and counters.batches % JUDGED_EVERY == JUDGED_EVERY - 1:
            prefetch = self._state.prefetch
            prefetch.judge(counters.seconds, counters.waited, bool(supervisor.executor.transport_bytes()))
            supervisor.schedule.set_depth(prefetch.depth(self._config, supervisor.delivered))
        return self._deliver(self._delivery, batch) if self._delivery else supervisor.executor.open(result)

    def _look_into(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Take note of all that came with a batch. Returns the error to raise in its place."""
        if result.cursor:
            self.tracker.note_cursor(batch.worker, result.cursor)
        if result.slow:
            self._state.counters.note_slow(result.slow)
        if result.digest or result.drew_from or result.end:
            self._advisor.look_at(batch.worker, result)
        if result.undrawn:
            self._state.prefetch.draws_nothing = True
        if result.error is not None:
            return failures.revive(result.error, batch.worker)
        return self._skips.spend(batch, result) if result.skips or batch.skips else None

    def _deliver(self, delivery: Delivery, batch: PendingBatch) -> Any:
        supervisor, hand_out, batch.moving = self.supervisor, batch.moving, None
        assert batch.result
        if not supervisor.schedule.prefetches:
            return delivery.now(supervisor.executor.open(batch.result))
        hand_out = hand_out or delivery.ahead(functools.partial(supervisor.executor.open, batch.result))
        for later in itertools.islice(supervisor.schedule.ready_ahead(), _DELIVERED_AHEAD):
            if later.moving is None and later.result and later.result.count and later.result.error is None:
                later.moving = delivery.ahead(functools.partial(supervisor.executor.open, later.result))
        return hand_out()

    def _stand_in(self, batch: PendingBatch) -> bool:
        """Fill a batch that has lost every sample with another's, so that all ranks have as many batches."""
        if not self._order.is_shared or not torch_internals.is_distributed():
            return False
        schedule = self.supervisor.schedule
        batch.stand_ins = batch.stand_ins or stand_ins(
            batch, self._last_good, schedule, self._feeder.fill, self._config
        )
        batch.sent_key, batch.omit = next(batch.stand_ins)
        schedule.reopen(batch)
        self.supervisor.submit([batch])
        return True

    def _check_length(self, reported: int) -> None:
        if (given := self.tracker.batches) > reported:
            warn(  # it begins as torch's does, as programs filter it by its text
                f"Length of IterableDataset {self._config.spec.dataset} was reported to be {reported}(when accessing "
                f"len(dataloader)), but {given} samples have been fetched. For multiprocessing data-loading, this "
                "usually means that every worker gives the whole stream: shard it by get_worker_info().",
                UserWarning,
            )

    def rest(self) -> bool:
        """The epoch is over. False if its executor can't be kept for the next."""
        supervisor = self.supervisor
        if supervisor.is_lent or not supervisor.executor.is_reusable:
            return False
        supervisor.executor.rest()
        if self._delivery:
            self._delivery.close()
        return True

    def lend(self) -> KeptWorkers | None:
        supervisor = self.supervisor
        if supervisor.is_lent or not supervisor.executor.is_reusable:
            return None
        supervisor.is_lent, told = True, supervisor.epoch_config
        return KeptWorkers(supervisor.executor, told.base_seed, told.dataset_epoch)

    def shared_bytes(self) -> int:
        executor = self.supervisor.executor
        return 0 if self.supervisor.is_lent else executor.transport_bytes() + executor.dataset_bytes()

    def interrupt(self) -> None:
        self.supervisor.is_closing = True
        self.supervisor.executor.interrupt()

    def close(self, *, at_once: bool) -> None:
        if not self.supervisor.is_lent:
            self.supervisor.executor.close(at_once=at_once)
        if self._delivery:
            self._delivery.close()
        self.supervisor.schedule.clear()
