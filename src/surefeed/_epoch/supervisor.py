"""Keep an executor supplied and listen to it: results, deaths, stalls."""

import os
from collections.abc import Callable
from time import perf_counter

from surefeed._base.errors import WorkerDiedError
from surefeed._batches import seeds, states
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig
from surefeed._checkpoint.position import PositionTracker
from surefeed._config import LoaderConfig
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.memory_account import MemoryAccount
from surefeed._epoch.opening import Opening
from surefeed._epoch.run_ahead import RunAhead, may_run_ahead
from surefeed._epoch.schedule import PendingBatch, Schedule
from surefeed._epoch.skips import SkipBudget
from surefeed._epoch.worker_faults import WorkerFaults
from surefeed._executors import reports
from surefeed._executors.in_process import InProcessExecutor
from surefeed._executors.protocol import (
    Backlog,
    Event,
    Executor,
    NeedsTrainingProcess,
    StartMethod,
    Trouble,
    WorkerDied,
    WorkerOverdue,
    WorkerReady,
)
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.start_method import start_executor
from surefeed._transport.messages import Advice, Suspect

_MAX_REPORTED = 4


class Supervisor:
    """Every pending batch in its schedule has a result, or is with a worker."""

    def __init__(
        self,
        config: LoaderConfig,
        state: LoaderState,
        executor: Executor,
        timer: StallTimer,
        opening: Opening,
        tracker: PositionTracker,
        skips: SkipBudget,
    ) -> None:
        self._config, self._state, self._tracker = config, state, tracker
        self.executor, self.timer, self.epoch_config = executor, timer, opening.config
        self._order, start = opening.progress.order, opening.progress.position
        in_flight = -(-config.options.concurrency // opening.config.batch_size)
        depth = executor.depth(in_flight if config.options.concurrency > 1 else 0, config.prefetch_factor)
        is_free = config.options.seed is not None and self._order.is_shared and executor.is_reusable
        is_free = is_free and not states.is_stateful(config.spec.dataset)
        self.schedule = Schedule(executor.width, depth, config.in_order, start.next_worker, is_free=is_free)
        self.run_ahead = RunAhead(config, opening.config) if may_run_ahead(config, executor) else None
        self._cursors = list(start.cursors)
        self._has_produced = [False] * executor.width
        self._faults = WorkerFaults(config, self.schedule, skips, state.counters, has_indices=self._order.is_shared)
        self._seconds_replacing = 0.0  # in which other deaths could not be noticed
        self.memory = MemoryAccount(config, state.notices)
        self._last_arrival = self._asked = 0.0
        self.delivered = 0
        self.is_closing = False
        self.is_lent = False  # a later iterator has taken the workers

    def begin(self) -> None:
        for worker in range(self.executor.width):
            self.executor.begin(self._config_for(worker))

    def stop_running_ahead(self) -> None:
        """Workers are to make a batch of this epoch again."""
        ahead, self.run_ahead = self.run_ahead, None
        if ahead and ahead.has_begun and not self.is_lent:
            ahead.drop(self.schedule)
            self.begin()

    def resize(self, count: int) -> None:
        if not count:
            self._state.start.method = StartMethod("none", 'num_workers="auto" chose none')
            self._load_here(InProcessExecutor(self._config.spec))
            return
        new = range(self.executor.width, count)
        self.epoch_config = self.epoch_config._replace(num_workers=max(count, self.executor.width))
        if new:
            self.executor.grow(count, self.timer.for_server())
        for worker in new:
            self._cursors.append(None)
            self._has_produced.append(False)
            self.executor.begin(self._config_for(worker))
        self.schedule.use_workers(count)

    def _config_for(self, worker: int) -> EpochConfig:
        return self.epoch_config._replace(worker_id=worker, cursor=self._cursors[worker])

    def submit(self, batches: list[PendingBatch]) -> None:
        if self.is_lent:
            return
        requests: dict[int, list[BatchRequest]] = {}
        for batch in batches:
            requests.setdefault(batch.worker, []).append(batch.request())
        for worker, own in requests.items():
            self.executor.submit(worker, own)

    def await_batch(self, since: float, refill: Callable[[], None]) -> PendingBatch:
        """Wait until a batch can be handed out."""
        seconds, self._asked = self.timer.first_wait, since
        while True:
            self.listen(seconds)
            if self.schedule.follows_arrivals:
                refill()
            if batch := self.schedule.ready():
                return batch
            seconds = self.timer.check(since, self._last_arrival, self.executor.is_starting, self._whereabouts)

    def listen(self, seconds: float) -> None:
        if self.is_lent:
            self._start_anew()
        events = self.executor.wait(seconds)
        if self.is_closing:
            raise RuntimeError("The loader was closed while this iterator waited for a batch.")
        others: list[Event | PendingBatch] = []
        for event in events:
            if type(event) is not BatchResult:
                others.append(event)
            elif batch := self.schedule.arrive(event):
                self._has_produced[batch.worker] = True
                if event.cursor:
                    self._cursors[batch.worker] = event.cursor
                if batch.alone or event.private_bytes:
                    others.append(batch)
                if self._config.timeout:
                    self._last_arrival = perf_counter()
            elif self.run_ahead:
                self.run_ahead.arrive(event, self.schedule)
        try:
            for other in others:  # these may raise, which must lose no result
                self._handle(other)
        except NeedsTrainingProcess as need:
            self._fall_back(str(need))

    def _handle(self, event: Event | PendingBatch) -> None:
        if isinstance(event, WorkerReady):
            self._last_arrival = perf_counter()
        elif isinstance(event, Advice):
            self._state.notices.warn_once(event.text, event.text)
        elif isinstance(event, Trouble):
            began = perf_counter()
            self._deal_with(event, began - self._seconds_replacing)
            self._seconds_replacing += perf_counter() - began
        elif isinstance(event, PendingBatch) and event.result:
            if event.result.private_bytes:
                self.memory.note(event.worker, event.result)
            if event.result.is_last:
                self._hand_over(event.worker, self.executor.replace(event.worker, self.timer.for_server()), exact=True)
            if event.alone:
                self._faults.made_after_all(event.number)

    def _deal_with(self, event: Trouble, now: float) -> None:
        worker, early = event.worker, self.run_ahead.batches if self.run_ahead else {}
        self.stop_running_ahead()
        if isinstance(event, WorkerDied) and any(number in early for number, _ in event.report.activity.held()):
            self._replace(worker)  # no one has asked for that batch yet
        elif self.executor.cure(event, self._backlog(worker)):
            self._last_arrival = perf_counter()
        elif isinstance(event, WorkerDied):
            self._faults.died(event, self.name, now=now, delivered=self.delivered, can_go_on=self._can_go_on(worker))
            self._replace(worker)
        elif isinstance(event, WorkerOverdue):
            self._faults.timed_out(event, self.name, can_go_on=self._can_go_on(worker))
            self._replace(worker)
        elif isinstance(event.what, Suspect):
            self._last_arrival = perf_counter()

    def _replace(self, worker: int) -> None:
        self.executor.replace(worker, self.timer.for_server())
        self._hand_over(worker)

    def _backlog(self, worker: int) -> Backlog:
        since = self._asked or perf_counter()

        def remind() -> None:
            if self.is_closing:
                raise RuntimeError("The loader was closed while this iterator waited for a batch.")
            self.timer.remind(since, self._whereabouts)

        return Backlog(
            config=self._config_for(worker),
            requests=[batch.request() for batch in self.schedule.unfinished(worker)],
            later=[],
            needs_replay=not self._order.can_take_over(self._cursors[worker] or Cursor()),
            name=self.name,
            remind=remind,
        )

    def _fall_back(self, reason: str) -> None:
        """Have this process make all that has not been handed out."""
        start, cursors = self._state.start, self._tracker.cursors
        self.executor.close(at_once=True)
        if not self._order.is_shared and len(cursors) > 1 and any(cursors):
            start.learn(StartMethod("none", reason))
            raise WorkerDiedError(
                f"This epoch can't go on, as {reason}. The training process can't take over the streams of "
                "several workers that have begun. It loads from the next iter() on."
            )
        start.fall_back(reason)
        self._load_here(InProcessExecutor(self._config.spec))

    def _load_here(self, executor: Executor) -> None:
        self.executor.close(at_once=True)
        self.executor, cursors = executor, self._tracker.cursors
        self._tracker.cursors = cursors[:1]
        self._cursors = [cursors[0] if not self._order.is_shared else None]
        self.schedule.narrow()
        self.begin()
        self.submit(self.schedule.unfinished(0))

    def name(self, number: int, place: int) -> str:
        batch = self.schedule.pending.get(number)
        if batch is None:
            return "a batch of an earlier epoch"

        def taken() -> int:
            before = 0 if batch.result else self.schedule.unfinished(batch.worker).index(batch)
            return int((self._cursors[batch.worker] or Cursor()).samples + batch.key * before)

        return self._order.name(batch.sent_key, place, batch.worker, taken)

    def _whereabouts(self) -> str:
        owing = dict.fromkeys(batch.worker for batch in self.schedule.pending.values() if not batch.result)
        found = [self.executor.report(worker) for worker in list(owing)[:_MAX_REPORTED]]
        return "\n".join(reports.whereabouts(title, report, self.name) for title, report in found)

    def _can_go_on(self, worker: int) -> bool:
        return not self._has_produced[worker] or self._order.can_take_over(self._cursors[worker])

    def _hand_over(self, worker: int, generators: bytes | None = None, *, exact: bool = False) -> None:
        """Give a new worker what its predecessor had left to do."""
        config = self._config_for(worker)._replace(generators=generators)
        if config.seed is None and not exact:
            config = config._replace(fresh_seed=seeds.derive(b"restart", int.from_bytes(os.urandom(8), "little")))
        self.executor.begin(config)
        self._last_arrival = perf_counter()
        self.submit(self.schedule.unfinished(worker))

    def _start_anew(self) -> None:
        """This iterator is used again after a later one took its persistent workers."""
        width = self.executor.width
        if not all(map(self._can_go_on, range(width))):
            raise RuntimeError(
                "A later iter() has taken this iterator's persistent workers, and with them its place in the "
                "stream. Use persistent_workers=False to run two iterators of a stream side by side."
            )
        self.executor = start_executor(self._config.spec, self._config.workers, self._state.start, self.timer)
        self.is_lent = False
        if self.executor.width != width:
            raise RuntimeError("A later iter() has taken this iterator's workers, and no others can be started.")
        for worker in range(width):
            self._hand_over(worker)
