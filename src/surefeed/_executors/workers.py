"""Worker processes, here or on a cluster, as an executor."""

import time
from typing import Any

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._executors import reports
from surefeed._executors.handle import Died, Launcher, Report, Waiting
from surefeed._executors.local import liveness
from surefeed._executors.local.worker import LocalWorker
from surefeed._executors.pool import GRACE_SECONDS, Pool
from surefeed._executors.protocol import Backlog, Event, Trouble, WorkerDied, WorkerOverdue, WorkerReady, WorkerSuspect
from surefeed._executors.stall_timer import StallTimer
from surefeed._pickling import failures
from surefeed._pickling.pickler import dumps
from surefeed._transport import codec
from surefeed._transport.messages import Advice, BatchReady, Begin, Suspect, Unpacked

_ONLY_INTS = {int}


class WorkerExecutor:
    """Lives for one epoch, or for many if the workers are persistent."""

    def __init__(self, launcher: Launcher, width: int, waiting: Waiting) -> None:
        self.width = width
        self.pool = Pool(launcher, width, waiting)
        self._starting = set(range(width))
        self._dead: set[int] = set()
        self._next_timeout_look = 0.0
        self._early: list[tuple[int, Any]] = []

    @property
    def is_starting(self) -> bool:
        return bool(self._starting)

    @property
    def is_waiting(self) -> bool:
        return self.pool.asleep

    @property
    def is_reusable(self) -> bool:
        return not self.pool.closed

    @property
    def shares_memory(self) -> bool:
        return self.pool.launcher.shares_memory

    def await_first(self, timer: StallTimer) -> None:
        """Wait until one worker has unpacked the dataset, so that CannotShip comes before any batch."""
        since, seconds = time.perf_counter(), timer.first_wait
        while True:
            self._early += self.pool.wait(seconds)
            for _, message in self._early:
                if type(message) is Unpacked and message.failure:
                    raise self.pool.launcher.explain(message)
            if any(type(message) in (Unpacked, Died) for _, message in self._early):
                return
            seconds = timer.check(since, since, True, lambda: reports.whereabouts(*self.report(0), lambda *_: ""))

    def depth(self, in_flight: int, prefetch_factor: int) -> int:
        return in_flight + prefetch_factor

    def begin(self, config: EpochConfig) -> None:
        self._config = config
        if self.pool.workers[config.worker_id].post(Begin(config, self.pool.launcher.synced_values())):
            self.pool.flush_later(config.worker_id)

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        if self.pool.workers[worker].post_requests(encode_requests(requests)):
            self.pool.flush_later(worker)

    def wait(self, seconds: float) -> list[Event]:
        if limit := self._config.sample_timeout:
            if not self._early and (overdue := self._overdue(limit)):
                return [overdue]
            seconds = min(seconds, limit / 4)
        messages, self._early = self._early or self.pool.wait(seconds), []
        return [
            result_of(message) if type(message) is BatchReady else self._event(worker, message)
            for worker, message in messages
        ]

    def _overdue(self, limit: float) -> WorkerOverdue | None:
        if (now := time.perf_counter()) < self._next_timeout_look:
            return None
        self._next_timeout_look = now + limit / 5
        for number, worker in enumerate(self.pool.workers):
            samples = [] if number in self._dead else worker.activity().overdue(limit, self._config.batch_size)
            if samples:
                self._early = self.pool.wait(0)  # what it had finished comes first
                self._next_timeout_look = 0
                return None if self._early else WorkerOverdue(number, samples, worker.report())
        return None

    def _event(self, worker: int, message: Died | Unpacked | Suspect | Advice) -> Event:
        if isinstance(message, Suspect):
            return WorkerSuspect(worker, message)
        if isinstance(message, Died):
            self._dead.add(worker)
            return WorkerDied(worker, message.report)
        if isinstance(message, Unpacked):
            if message.failure:
                raise failures.revive(message.failure, worker)
            self._starting.discard(worker)
            return WorkerReady(worker)
        return message

    def open(self, result: BatchResult) -> Any:
        encoded, buffers, result.batch, result.buffers = result.batch, result.buffers, None, ()
        return codec.decode(encoded, buffers)

    def report(self, worker: int) -> tuple[str, Report]:
        return f"worker {worker}", self.pool.workers[worker].report()

    def cure(self, fault: Trouble, backlog: Backlog) -> bool:
        return False

    def replace(self, worker: int, waiting: Waiting) -> bytes | None:
        generators = None if worker in self._dead else self.pool.workers[worker].generators()
        self._dead.discard(worker)
        self._starting.add(worker)
        self.pool.replace(worker, waiting)
        return generators

    def grow(self, width: int, waiting: Waiting) -> None:
        self._starting.update(range(self.width, width))
        self.pool.grow(width - self.width, waiting)
        self.width = width

    def cpu_seconds(self) -> float:
        local = [worker.pid for worker in self.pool.workers if isinstance(worker, LocalWorker)]
        return sum(liveness.cpu_seconds(pid, with_children=False) or 0 for pid in local if pid)

    def transport_bytes(self) -> int:
        return sum(worker.shared_bytes() for worker in self.pool.workers)

    def dataset_bytes(self) -> int:
        return 0 if self.pool.closed else self.pool.launcher.dataset_bytes

    def rest(self) -> None:
        for number, worker in enumerate(self.pool.workers):
            if worker.rest():
                self.pool.flush_later(number)

    def interrupt(self) -> None:
        self.pool.kill()

    def close(self, *, at_once: bool = False) -> None:
        self.pool.close(0 if at_once else GRACE_SECONDS)


def encode_requests(requests: list[BatchRequest]) -> list[tuple[Any, ...]]:
    """Plain tuples, which pickle fastest. A key that may hold the user's objects is pickled here."""
    encoded = []
    for number, position, key, omit, alone in requests:
        if not (set(map(type, key)) == _ONLY_INTS if type(key) is list else type(key) is int):
            key = dumps(key, lend=True)
        encoded.append((number, position, key, omit, alone))
    return encoded


def result_of(message: BatchReady) -> BatchResult:
    result = BatchResult()
    result.number, result.batch, result.buffers = message.number, message.payload, message.buffers
    result.count, result.started, result.fetch_seconds = message.samples, message.started, message.fetch_seconds
    result.collate_seconds, result.send_seconds = message.collate_seconds, message.send_seconds
    if message.rare:
        vars(result).update(message.rare)
    else:
        result.is_plain = True
    return result
