"""Keep an executor supplied and listen to it: results, deaths, stalls."""

import os
from collections.abc import Callable
from time import perf_counter

from surefeed._base.errors import WorkerDiedError, warn
from surefeed._batches import naming, seeds, states
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig, Located, Skip
from surefeed._batches.status import WHOLE_BATCH
from surefeed._checkpoint.position import PositionTracker
from surefeed._config import LoaderConfig
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.memory_account import MemoryAccount
from surefeed._epoch.opening import Opening
from surefeed._epoch.recovery import Recovery, Sample
from surefeed._epoch.run_ahead import RunAhead, may_run_ahead
from surefeed._epoch.schedule import PendingBatch, Schedule
from surefeed._epoch.skips import SkipBudget
from surefeed._executors import reports
from surefeed._executors.handle import Report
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
        self._config, self._state, self._tracker, self._skips = config, state, tracker, skips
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
        self._recovery = Recovery(config.options.max_restarts)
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
            began, early = perf_counter(), self.run_ahead.batches if self.run_ahead else {}
            self.stop_running_ahead()
            if isinstance(event, WorkerDied) and any(number in early for number, _ in event.report.activity.held()):
                self.executor.replace(event.worker, self.timer.for_server())  # no one has asked for that batch yet
                self._hand_over(event.worker)
            elif self.executor.cure(event, self._backlog(event.worker)):
                self._last_arrival = perf_counter()
            elif isinstance(event, WorkerDied):
                self._recover(event.worker, event.report, began)
            elif isinstance(event, WorkerOverdue):
                self._time_out(event)
            elif isinstance(event.what, Suspect):
                self._last_arrival = perf_counter()
            self._recovery.seconds_replacing += perf_counter() - began
        elif isinstance(event, PendingBatch) and event.result:
            if event.result.private_bytes:
                self.memory.note(event.worker, event.result)
            if event.result.is_last:
                self._hand_over(event.worker, self.executor.replace(event.worker, self.timer.for_server()), exact=True)
            if event.alone:
                self._recovery.cleared(event.number)
                if self._recovery.is_over_budget():
                    raise self._out_of_restarts()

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

    def _suspects(self, report: Report) -> list[Sample]:
        pending = self.schedule.pending
        return [each for each in report.activity.held() if each[0] in pending and not pending[each[0]].result]

    def _recover(self, worker: int, report: Report, noticed: float) -> None:
        suspects = self._suspects(report)
        may_skip = self._order.is_shared and (
            self._skips.has_room or any(self._skips.allows(self._locate(s)) for s in suspects)
        )
        self._recovery.last_death = text = reports.death(worker, report, self.name)
        verdict = self._recovery.died(
            worker,
            suspects,
            now=noticed - self._recovery.seconds_replacing,
            batches=self.delivered,
            window=self.schedule.window,
            may_skip=may_skip,
            lost_machine=report.machine,
        )
        if verdict.culprit:
            self._convict(verdict.culprit, reports.death(worker, report, self.name, ", twice"), may_skip)
        elif verdict.over_budget:
            raise self._out_of_restarts()
        elif not self._can_go_on(worker):
            raise WorkerDiedError(
                f"{text}\nIts place in the stream is lost, and a replacement would repeat or miss samples. Give "
                "the dataset state_dict() and load_state_dict() to make it recoverable."
            )
        else:
            warn(f"{text}\nIt has been replaced, and its batches are being made again.")
        self._state.counters.restarts += 1
        for number, _ in suspects:
            self.schedule.pending[number].alone = True
        self.executor.replace(worker, self.timer.for_server())
        self._hand_over(worker)

    def _locate(self, sample: Sample) -> Located:
        key, place = self.schedule.pending[sample[0]].sent_key, sample[1]
        is_one = not self._config.spec.batched or place == WHOLE_BATCH
        return naming.locate(self._config.spec.dataset, key if is_one else list(key)[place])

    def _leave_out(self, sample: Sample, error: BaseException) -> None:
        batch = self.schedule.pending[sample[0]]
        batch.omit += (sample[1],)
        batch.skips += (Skip(sample[1], self._locate(sample), error),)

    def _convict(self, culprit: Sample, text: str, may_skip: bool) -> None:
        if culprit[1] == WHOLE_BATCH or not self._order.is_shared:
            raise WorkerDiedError(f"{text}\nLoad it with num_workers=0 to reproduce the crash.")
        key = self._locate(culprit).key
        advice = f"Run dataset[{key}] on its own to reproduce it, or raise max_skipped_samples to leave it out."
        error = WorkerDiedError(f"{text}\n{advice}")
        if not may_skip:
            raise error
        self._recovery.skipped(culprit)
        self._leave_out(culprit, error)

    def _time_out(self, event: WorkerOverdue) -> None:
        """Replace the worker. Each sample is tried again, or else fails as if it had raised."""
        options, counters = self._config.options, self._state.counters
        for sample in [each for each in event.samples if each in self._suspects(event.report)]:
            batch, (_, place) = self.schedule.pending[sample[0]], sample
            if place == WHOLE_BATCH and self._order.is_shared and not batch.alone:
                batch.alone = True  # single calls find the sample
                continue
            counters.timeouts += 1
            batch.timeouts = (*batch.timeouts, place)
            if batch.timeouts.count(place) <= options.max_retries and self._can_go_on(event.worker):
                counters.retries += 1
                continue
            limit = options.sample_timeout_seconds
            text = f"Loading {self.name(*sample)} timed out after sample_timeout_seconds={limit:g}."
            error = TimeoutError(f"{text}\n{event.report.stack}".strip())
            if place == WHOLE_BATCH or not self._order.is_shared:
                raise error
            self._leave_out(sample, error)
        self.executor.replace(event.worker, self.timer.for_server())
        self._hand_over(event.worker)

    def _out_of_restarts(self) -> WorkerDiedError:
        limit, text = self._config.options.max_restarts, self._recovery.last_death
        return WorkerDiedError(
            f"{text}\nThat is more deaths than max_restarts={limit} allows. Raise it, or find the cause."
        )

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
