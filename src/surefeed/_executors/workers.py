"""Worker processes, here or on a cluster, as an executor."""

import time

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import WHOLE_BATCH
from surefeed._executors import reports
from surefeed._executors.handle import Died, Heard, Launcher, Report
from surefeed._executors.local.worker import LocalWorker
from surefeed._executors.pool import GRACE_SECONDS, Pool
from surefeed._executors.protocol import Event, Fault, Leftovers, News, Usage
from surefeed._executors.stall_timer import START_GRACE_SECONDS, StallTimer, Wait
from surefeed._executors.watch import Guarding, Watch
from surefeed._pickling import failures
from surefeed._pickling.pickler import dumps
from surefeed._transport.messages import Answer, BatchReady, Begin, DigestEvery, RequestFields, Suspect, Unpacked

_ONLY_INTS = {int}
_ENDING_LOOK_SECONDS = 0.05
_ENDING_PATIENCE_SECONDS = 0.5  # for a worker that sits still while another is known to have stalled


class WorkerExecutor:
    """Lives for one epoch, or for many if the workers are persistent."""

    def __init__(self, launcher: Launcher, width: int, timer: StallTimer, guarding: Guarding | None = None) -> None:
        self.width, self._timer, self._guarding = width, timer, guarding
        self._pool = Pool(launcher, width, timer.for_server())
        self._watches = {number: Watch(number, worker, guarding) for number, worker in enumerate(self._pool.workers)}
        self._early: list[tuple[int, Heard]] = []
        self._interval = timer.interval
        self._next_look = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._pool.asleep

    def await_first(self) -> None:
        """Wait until one worker has unpacked the dataset, so that CannotShip comes before any batch."""
        wait = Wait(self._timer)
        while True:
            self._early += self._pool.wait(self._interval)
            for _, message in self._early:
                if type(message) is Unpacked and message.failure:
                    raise self._pool.launcher.explain(message)
            if any(type(message) in (Unpacked, Died) for _, message in self._early):
                return
            wait.check(lambda: reports.whereabouts(*self.report(0), lambda *_: ""), START_GRACE_SECONDS)

    def tell(self, worker: int, message: EpochConfig | DigestEvery | Answer) -> None:
        handle, is_left_over = self._pool.workers[worker], False
        if isinstance(message, EpochConfig):
            self._config, limit = message, message.options.sample_timeout_seconds
            self._interval = min(self._timer.interval, limit / 20) if limit else self._timer.interval
            is_left_over = handle.post(Begin(message, self._pool.launcher.synced_values()))
        elif isinstance(message, Answer):
            handle.answer(None, None)
        else:
            is_left_over = handle.post(message)
        if is_left_over:
            self._pool.flush_later(worker)

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        if self._pool.workers[worker].post_requests(_encode(requests)):
            self._pool.flush_later(worker)

    def wait(self, seconds: float) -> list[Event]:
        messages, self._early = self._early or self._pool.wait(min(seconds, self._interval)), []
        events = [
            _result_of(message) if type(message) is BatchReady else self._event(worker, message)
            for worker, message in messages
        ]
        if (now := time.perf_counter()) > self._next_look:
            self._next_look = now + self._interval * 0.9
            events += self._look()
        return events

    def _look(self) -> list[Event]:
        for watch in self._watches.values():
            fault = watch.look(self._config)
            if fault and fault.kind == "overdue":
                self._early = self._pool.wait(0)  # what the worker had finished comes first
                return [] if self._early else [fault._replace(report=self._pool.workers[fault.worker].report())]
            if fault:
                return [fault]
        return []

    def _event(self, worker: int, message: Heard) -> Event:
        if isinstance(message, Died):
            del self._watches[worker]
            report = message.report
            kind = "touched" if report.activity.touched else "died"
            return Fault(kind, worker, tuple(report.activity.held()), report, str(report.code))  # type: ignore[arg-type]
        if isinstance(message, Suspect):
            report = Report(None, self._pool.workers[worker].activity(), "")
            return Fault("raised", worker, ((message.number, WHOLE_BATCH),), report, message.kind, message.summary)
        if isinstance(message, Unpacked) and message.failure:
            raise failures.revive(message.failure, worker)
        return News(worker, message)  # type: ignore[arg-type]  # the pool has dealt with all other messages

    def report(self, worker: int) -> tuple[str, Report]:
        return f"worker {worker}", self._pool.workers[worker].report()

    def start(self, worker: int) -> bytes | None:
        generators = self._generators(worker) if worker < self.width else None
        self._early = [(number, message) for number, message in self._early if number != worker]
        self._pool.start(worker, self._timer.for_server())
        self._watches[worker] = Watch(worker, self._pool.workers[worker], self._guarding)
        self.width = len(self._pool.workers)
        return generators

    def _generators(self, worker: int) -> bytes | None:
        handle = self._pool.workers[worker]
        return handle.generators() if worker in self._watches or isinstance(handle, LocalWorker) else None

    def usage(self) -> Usage:
        if self._pool.closed:
            return Usage()
        workers = self._pool.workers
        pids = tuple(worker.pid for worker in workers if isinstance(worker, LocalWorker) and worker.pid)
        return Usage(sum(worker.shared_bytes() for worker in workers), self._pool.launcher.dataset_bytes, pids)

    def rest(self) -> None:
        for number, worker in enumerate(self._pool.workers):
            if worker.rest():
                self._pool.flush_later(number)

    def interrupt(self) -> None:
        self._pool.kill()

    def stop(self, cause: Fault | None) -> Leftovers:
        workers = self._pool.workers
        is_local = all(isinstance(worker, LocalWorker) for worker in workers)
        results = self._drain(cause) if is_local else []
        activities = [worker.activity() for worker in workers] if is_local else []
        generators = {number: self._generators(number) for number in range(len(workers))}
        self.close(at_once=is_local)
        return Leftovers(results, generators, any(activity.has_taken for activity in activities))

    def _drain(self, cause: Fault | None) -> list[BatchResult]:
        """Return what the workers still make before they end. One that can't get to its end is killed."""
        workers, deadline = self._pool.workers, time.monotonic() + GRACE_SECONDS
        patience = _ENDING_PATIENCE_SECONDS if cause and cause.kind == "stalled" else None
        for worker in workers:
            worker.ask_to_stop()
        if cause and cause.kind in ("deadlocked", "stalled"):
            workers[cause.worker].kill(with_children=True)
        messages, results = self._early, []
        while True:
            for number, message in messages:
                if type(message) is BatchReady:
                    results.append(_result_of(message))
                elif type(message) is Died:
                    del self._watches[number]
            if not self._watches or time.monotonic() > deadline:
                return results
            for number, watch in self._watches.items():
                fault = watch.stuck(workers[number].activity(), patience)
                if fault and fault.kind != "touched":  # that one is letting go of its locks
                    workers[number].kill(with_children=True)
            messages = self._pool.wait(_ENDING_LOOK_SECONDS)

    def close(self, *, at_once: bool = False) -> None:
        self._pool.close(0 if at_once else GRACE_SECONDS)


def _encode(requests: list[BatchRequest]) -> list[RequestFields]:
    """A key that may hold the user's objects is pickled here."""
    encoded = []
    for number, position, key, omit, alone in requests:
        if not (set(map(type, key)) == _ONLY_INTS if type(key) is list else type(key) is int):
            key = dumps(key, lend=True)
        encoded.append((number, position, key, omit, alone))
    return encoded


def _result_of(message: BatchReady) -> BatchResult:
    result = BatchResult()
    result.number, result.batch, result.buffers = message.number, message.payload, message.buffers
    result.count, result.started, result.fetch_seconds = message.samples, message.started, message.fetch_seconds
    result.collate_seconds, result.send_seconds = message.collate_seconds, message.send_seconds
    result.is_encoded = True
    if message.extras:
        vars(result).update(message.extras)
    else:
        result.is_plain = True
    return result
