"""From keys to delivered batches, for one epoch."""

import contextlib
import functools
import itertools
from time import perf_counter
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
from surefeed._epoch.run_ahead import RunAhead, is_spoilt
from surefeed._epoch.schedule import PendingBatch
from surefeed._epoch.skips import SkipBudget, stand_ins
from surefeed._epoch.supervisor import Supervisor
from surefeed._epoch.tuner import Tuner
from surefeed._executors.protocol import Executor
from surefeed._executors.stall_timer import StallTimer
from surefeed._pickling import failures

_DELIVERED_AHEAD = 2
_COUNTING_SECONDS = 1.0


class Pipeline:
    def __init__(
        self,
        config: LoaderConfig,
        state: LoaderState,
        executor: Executor,
        timer: StallTimer,
        opening: Opening,
        early: RunAhead | None,
    ) -> None:
        self._config, self._state, self._order = config, state, opening.progress.order
        self.tracker = PositionTracker(opening.progress.position, self._order)
        self._skips = SkipBudget(config.options.max_skipped_samples, self.tracker, state.counters)
        self.supervisor = Supervisor(config, state, executor, timer, opening, self.tracker, self._skips)
        early = early if early and early.has_begun and early.config == opening.config else None
        self._feeder = Feeder(self._order, self.tracker, self.supervisor, [*early.batches.values()] if early else [])
        self._advisor = Advisor(config, state.notices)
        self._delivery = delivery_for(config, state.gpu)
        self._adapts = may_deepen(config, executor.shares_memory)
        self._last_good: PendingBatch | None = None
        self._is_between_steps = False
        if not early:
            self.supervisor.begin()
        state.counters.num_workers, self._tuner = config.num_workers * executor.is_reusable, None
        if config.auto:
            state.counters.num_workers_reason = config.auto.reason
        if config.auto and executor.is_reusable and not config.auto.is_fixed:
            self.supervisor.resize(config.auto.count)
            self._tuner = Tuner(config, config.auto, state.counters, self.supervisor)
        if self._adapts:
            self._set_depth()
        if self.supervisor.schedule.prefetches or config.options.seed is not None:
            self._feeder.fill()

    def _set_depth(self) -> None:
        prefetch, supervisor = self._state.prefetch, self.supervisor
        supervisor.schedule.set_depth(prefetch.depth(self._config, supervisor.delivered), in_bulk=prefetch.is_deep)

    def _await(self, asked: float) -> PendingBatch:
        supervisor, prefetch = self.supervisor, self._state.prefetch
        batch = supervisor.await_batch(asked, self._feeder.fill)
        may_deepen = self._adapts and not prefetch.is_deep and supervisor.delivered > supervisor.executor.width
        if may_deepen and (later := supervisor.schedule.made_by_idle_worker(batch.worker)):
            prefetch.note_idle_worker(self._config, perf_counter() - asked, later)
            self._set_depth()
        return batch

    @property
    def is_whole(self) -> bool:
        """After an exception: whether it has left no step half done."""
        supervisor = self.supervisor
        return self._is_between_steps or supervisor.executor.is_waiting or supervisor.timer.is_speaking

    def take(self, asked: float) -> tuple[int, BatchResult, Any] | None:
        """The next batch, after its worker and its result. None at the end."""
        supervisor, schedule = self.supervisor, self.supervisor.schedule
        self._is_between_steps = supervisor.timer.is_speaking = False
        if self._tuner and supervisor.executor.is_reusable:
            self._tuner.after_batch()
        if (self._delivery or schedule.follows_arrivals) and schedule.prefetches and schedule.pending:
            supervisor.listen(0)  # so that what has arrived is delivered ahead, and its worker gets more
        while True:
            if not schedule.pending:
                self._feeder.fill()
                if not schedule.pending:
                    return None
            batch = schedule.ready() or self._await(asked)
            result, error = batch.result, None
            assert result
            if batch.is_early and is_spoilt(result):
                self._make_again(batch)
                continue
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
            self._set_depth()
        return self._deliver(self._delivery, batch) if self._delivery else supervisor.executor.open(result)

    def _look_into(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Take note of all that came with a batch. Returns the error to raise in its place."""
        if result.cursor:
            self.tracker.note_cursor(batch.worker, result.cursor)
        self._state.counters.retries += result.retries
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
        self._make_again(batch)
        return True

    def _make_again(self, batch: PendingBatch) -> None:
        batch.is_early = False
        self.supervisor.stop_running_ahead()
        self.supervisor.schedule.reopen(batch)
        self.supervisor.submit([batch])

    def _check_length(self, reported: int) -> None:
        if (given := self.tracker.batches) > reported:
            warn(  # it begins as torch's does, as programs filter it by its text
                f"Length of IterableDataset {self._config.spec.dataset} was reported to be {reported}(when accessing "
                f"len(dataloader)), but {given} samples have been fetched. For multiprocessing data-loading, this "
                "usually means that every worker gives the whole stream: shard it by get_worker_info().",
                UserWarning,
            )

    def count_rest(self) -> int:
        """The batches that this rank will not hand out. A stream is read on for a moment, if that does no harm."""
        config, supervisor = self._config, self.supervisor
        if self._order.is_shared and hasattr(type(config.index_sampler), "__len__") and not self._order.earlier:
            with contextlib.suppress(TypeError):  # the sampler within has no length
                return max(0, len(config.index_sampler) - self.tracker.batches)
        lives_on = config.persistent or not config.num_workers
        if lives_on and any(cursor and cursor.state for cursor in self.tracker.cursors):
            return 0
        count, deadline, schedule = 0, perf_counter() + _COUNTING_SECONDS, supervisor.schedule
        self.tracker.cursors = (None,) * len(self.tracker.cursors)
        while perf_counter() < deadline:
            self._feeder.fill()
            if not schedule.pending:
                break
            if (batch := schedule.ready()) is None or batch.result is None:
                supervisor.listen(_COUNTING_SECONDS / 10)
            elif batch.result.end:
                schedule.retire(batch.worker)
            else:
                schedule.remove(batch)
                count += bool(batch.result.count)
        return count

    def rest(self) -> bool:
        """The epoch is over. False if its executor can't be kept for the next."""
        supervisor = self.supervisor
        if supervisor.is_lent or not supervisor.executor.is_reusable:
            return False
        if not (supervisor.run_ahead and supervisor.run_ahead.has_begun):
            supervisor.executor.rest()
        if self._delivery:
            self._delivery.close()
        return True

    def lend(self) -> KeptWorkers | None:
        supervisor = self.supervisor
        if supervisor.is_lent or not supervisor.executor.is_reusable:
            return None
        supervisor.is_lent, told = True, supervisor.epoch_config
        early, supervisor.run_ahead = supervisor.run_ahead, None
        return KeptWorkers(supervisor.executor, told.base_seed, told.dataset_epoch, early)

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
