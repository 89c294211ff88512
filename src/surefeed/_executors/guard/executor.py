"""Forked workers under the guard, as an executor."""

import math
import time
from typing import cast

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._executors.guard.faults import Fault, look_at, progress_of
from surefeed._executors.guard.guard import Case, Guard
from surefeed._executors.guard.trial import Trial
from surefeed._executors.handle import Died, Waiting
from surefeed._executors.local.liveness import Liveness, has_connections
from surefeed._executors.local.worker import LocalWorker
from surefeed._executors.protocol import Backlog, Event, Trouble, WorkerDied, WorkerOverdue, WorkerReady, WorkerSuspect
from surefeed._executors.workers import WorkerExecutor
from surefeed._transport.messages import Advice, Suspect, Unpacked

_LOOK_SECONDS = 0.2
_STALL_SECONDS = 5.0
_STALL_FACTOR = 10  # times the slowest batch so far


class _Watch:
    """One forked worker."""

    def __init__(self) -> None:
        self.liveness = Liveness()
        self.stall_factor = 1  # it grows with each stall that proves to be no fault of the fork's
        self.began = time.perf_counter()
        self.cleared: object = None  # the progress at which a deadlock was found to be the dataset's own


class GuardedExecutor(WorkerExecutor):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._watches = {worker: _Watch() for worker in range(guard.width)}
        self._next_look = self._slowest = 0.0
        self._has_delivered = False
        super().__init__(guard, guard.width, guard.timer.for_server())

    def _local(self, worker: int) -> LocalWorker:
        return cast(LocalWorker, self.pool.workers[worker])

    def _guarded(self, config: EpochConfig) -> EpochConfig:
        return config._replace(own_errors=frozenset(self._guard.state.own_errors))

    def begin(self, config: EpochConfig) -> None:
        if watch := self._watches.get(config.worker_id):
            watch.began, config = time.perf_counter(), self._guarded(config)
        super().begin(config)

    def _stall_seconds(self, watch: _Watch) -> float:
        seconds = max(_STALL_SECONDS, _STALL_FACTOR * self._slowest)
        return watch.stall_factor * min(seconds, 0.7 * (self._guard.timer.timeout or math.inf))

    def wait(self, seconds: float) -> list[Event]:
        timeout = self._guard.timer.timeout
        interval = min(_LOOK_SECONDS, timeout / 20) if timeout else _LOOK_SECONDS
        events = super().wait(seconds if seconds < interval else interval)
        if events and type(last := events[-1]) is BatchResult:
            self._has_delivered = self._has_delivered or bool(last.count)
            if last.fetch_seconds > self._slowest:
                self._slowest = last.fetch_seconds
        if (now := time.perf_counter()) > self._next_look:
            self._next_look = now + interval * 0.9
            events += [] if any(type(event) is WorkerOverdue for event in events) else self._look()
        return events

    def _look(self) -> list[Event]:
        for worker, watch in self._watches.items():
            local = self._local(worker)
            if worker in self._dead or local.has_unread():
                continue
            stuck = look_at(local, watch.liveness, self._stall_seconds(watch), self._guard.forks.template.pid)
            is_timed = stuck == "stalled" and self._config.sample_timeout and local.activity().samples
            if stuck and not is_timed and watch.cleared != progress_of(local.activity()):
                return [WorkerSuspect(worker, stuck)]
        return []

    def _event(self, worker: int, message: Died | Unpacked | Suspect | Advice) -> Event:
        if isinstance(message, Suspect) and worker not in self._watches:  # it was adopted from a trial
            self._local(worker).let_go_on(is_settled=True)
            return WorkerReady(worker)
        return super()._event(worker, message)

    def cure(self, event: Trouble, backlog: Backlog) -> bool:
        if (watch := self._watches.get(event.worker)) is None:
            return False
        began = time.perf_counter()
        is_cured = self._try_cure(event, backlog, watch)
        for each in self._watches.values():  # a stream has not moved on meanwhile, so its replay is no longer
            each.began += time.perf_counter() - began
        return is_cured

    def _try_cure(self, event: Trouble, backlog: Backlog, watch: _Watch) -> bool:
        worker, state = event.worker, self._guard.state
        local = self._local(worker)
        activity, suspect = local.activity(), None
        if isinstance(event, WorkerDied):
            fault = Fault.of_death(event.report)
        elif isinstance(event, WorkerOverdue):
            fault = Fault.of_overdue(event.samples)
        elif isinstance(event.what, Suspect):
            fault, suspect = Fault.of_error(event.what), event.what
        else:
            fault = Fault.of_stuck(event.what, activity)
        case = Case(
            stall_seconds=self._stall_seconds(watch),
            seconds_in_epoch=time.perf_counter() - watch.began,
            has_delivered=self._has_delivered,
            goes_on=fault.what == "stalled" or bool(suspect and suspect.is_skipped),
            is_moot=lambda: (
                fault.what in ("stalled", "deadlocked") and progress_of(local.activity()) != progress_of(activity)
            ),
            has_connections=lambda: bool(local.pid and has_connections(local.pid)),
        )
        tried = self._to_try(fault, backlog._replace(config=self._successor(backlog.config, local)))
        is_known = fault.detail in state.own_errors
        trial = self._guard.judge(fault, tried, case) if tried.requests and not is_known else None
        if trial:
            self._adopt(worker, trial, tried.later)
        elif suspect:
            local.let_go_on(is_settled=fault.detail in state.own_errors)
        elif not tried.requests:  # no one waits for what it has in hand
            return False
        elif fault.what == "deadlocked":
            watch.cleared = progress_of(activity)
        elif fault.what == "stalled":
            watch.stall_factor *= 3
        return trial is not None

    def _successor(self, config: EpochConfig, local: LocalWorker) -> EpochConfig:
        return self._guarded(config)._replace(generators=local.generators() if config.seed is None else None)

    def _to_try(self, fault: Fault, backlog: Backlog) -> Backlog:
        """Up to the last batch that the worker had in hand. None, if an earlier epoch's batch raised."""
        if fault.comes_late and backlog.config.concurrency > 1:
            return backlog
        numbers, held = [request.number for request in backlog.requests], {number for number, _ in fault.held}
        count = max((at + 1 for at, number in enumerate(numbers) if number in held), default=fault.what != "raised")
        return backlog._replace(requests=backlog.requests[:count], later=backlog.requests[count:])

    def _adopt(self, worker: int, trial: Trial, later: list[BatchRequest]) -> None:
        self.pool.put(worker, trial.adopt())
        del self._watches[worker]
        self._dead.discard(worker)
        self._early += [(worker, message) for message in trial.messages]
        if later:
            self.submit(worker, later)

    def grow(self, width: int, waiting: Waiting) -> None:
        self._watches |= {worker: _Watch() for worker in range(self.width, width) if not self._guard.has_moved}
        super().grow(width, waiting)

    def replace(self, worker: int, waiting: Waiting) -> bytes | None:
        self._watches.pop(worker, None)
        if not self._guard.has_moved:
            self._watches[worker] = _Watch()
        return super().replace(worker, waiting)
