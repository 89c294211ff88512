"""Worker processes, here or on a cluster, as an executor."""

import atexit
import contextlib
import errno
import select
import sys
import time
import weakref
from collections.abc import Iterator

from surefeed._base import processes
from surefeed._base.errors import CannotShip, out_of_descriptors
from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import WHOLE_BATCH
from surefeed._executors import watch
from surefeed._executors.local import LocalWorker
from surefeed._executors.protocol import (
    Died,
    Event,
    Fault,
    Heard,
    Launcher,
    Leftovers,
    News,
    Report,
    Unwatch,
    Usage,
    Waiting,
    Worker,
)
from surefeed._executors.watch import START_GRACE_SECONDS, Guarding, StallTimer, Wait, Watch
from surefeed._objects import pickler
from surefeed._objects.pickler import dumps
from surefeed._transport import logs
from surefeed._transport.messages import (
    Answer,
    BatchReady,
    Begin,
    DigestEvery,
    Log,
    Need,
    RequestFields,
    Suspect,
    Unpacked,
)

# A set of workers, and the one wait on all of them.
#
# Invariants:
# - Each worker has its own channel, so one that dies or stops blocks no other.
# - Nothing here blocks but `wait` and `close`, and both have a time limit.
# - A pool is closed exactly once: by its owner, or at exit. In a forked child it counts as closed.

GRACE_SECONDS = 5.0  # for a worker to finish the batch in hand, as under torch
_open: "weakref.WeakSet[Pool]" = weakref.WeakSet()


@contextlib.contextmanager
def naming_the_limit() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise out_of_descriptors() from None
        raise


class Pool:
    def __init__(self, launcher: Launcher, count: int, waiting: Waiting | None) -> None:
        self.launcher = launcher
        self.closed = False
        self.asleep = False  # an interruption in this state has disturbed nothing
        self._is_interrupted = False  # by Ctrl-C, and the program has not gone on since
        self.workers: list[Worker] = []
        self._poller = select.poll()
        self._owners: dict[int, int] = {}
        _open.add(self)
        processes.abandon_in_child(self)
        with contextlib.ExitStack() as on_failure, naming_the_limit():
            on_failure.callback(self.close, 0)
            self.workers = launcher.start(count, waiting)
            on_failure.pop_all()
        for number in range(count):
            self._watch(number)

    def _watch(self, number: int) -> None:
        for fd in self.workers[number].descriptors():
            self._owners[fd] = number
            self._poller.register(fd, select.POLLIN)

    def _unwatch(self, fd: int) -> None:
        self._poller.unregister(fd)
        del self._owners[fd]

    def start(self, number: int, waiting: Waiting | None) -> None:
        """Start a worker after the last one, or in the place of one that has died or is ended now."""
        if number < len(self.workers):
            self._unwatch_all(number)
            self.workers[number].ask_to_stop()
            if isinstance(self.workers[number], LocalWorker):  # its successor runs the same programs again
                self.workers[number].kill(with_children=True)
            _finish(self.workers[number], 0)
        with naming_the_limit():
            self.workers[number : number + 1] = self.launcher.start(1, waiting)
        self._watch(number)

    def _unwatch_all(self, number: int) -> None:
        for fd in [fd for fd, owner in self._owners.items() if owner == number]:
            self._unwatch(fd)

    def flush_later(self, number: int) -> None:
        """Call this when a post to the worker has left something over."""
        fd = self.workers[number].descriptors()[0]
        if self._owners.get(fd) == number:
            self._poller.modify(fd, select.POLLIN | select.POLLOUT)

    def wait(self, seconds: float | None) -> list[tuple[int, Heard]]:
        """(worker, message) for what has arrived. Needs and log records are dealt with here."""
        self.asleep = True
        try:
            ready = self._poller.poll(None if seconds is None else seconds * 1000)
        except KeyboardInterrupt:  # passed on
            self._is_interrupted = True
            raise
        self.asleep = self._is_interrupted = False
        events = []
        for fd, flags in ready:
            number = self._owners.get(fd)
            if number is None:
                continue
            worker = self.workers[number]
            if flags & select.POLLOUT and not worker.flush():
                self._poller.modify(fd, select.POLLIN)
            for message in worker.read(fd):
                if type(message) is BatchReady or self._is_for_caller(number, message):
                    events.append((number, message))
        return events

    def _is_for_caller(self, number: int, message: Heard) -> bool:
        if type(message) is Log:
            logs.handle_log(message.logger, message.record)
        elif type(message) is Need:
            self._answer(self.workers[number], message)
        elif type(message) is Unwatch:
            self._unwatch(message.fd)
        else:
            if type(message) is Died:
                self._unwatch_all(number)
            return True
        return False

    def _answer(self, worker: Worker, need: Need) -> None:
        try:
            with naming_the_limit():
                extra = self.launcher.supplement(need)
        except Warning:  # the user's filters have made an error of it
            raise
        except Exception as refusal:  # the worker raises it, in the sample that asked
            worker.answer(None, str(refusal) if isinstance(refusal, CannotShip) else repr(refusal))
        else:
            worker.answer(extra, None)

    def kill(self) -> None:
        """It may be called from any thread."""
        for worker in self.workers:
            worker.kill()

    def close(self, grace: float) -> None:
        if self.closed:
            return
        self.closed = True
        _open.discard(self)
        workers, self.workers = self.workers, []
        with contextlib.ExitStack() as stack:  # an interruption skips no worker
            deadline = grace and time.monotonic() + grace
            for worker in workers:
                stack.callback(_finish, worker, deadline)
            for worker in workers:
                worker.ask_to_stop()
            errors = sys.exc_info()[1], getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
            if self._is_interrupted or any(isinstance(error, KeyboardInterrupt) for error in errors):
                for worker in workers:
                    worker.interrupt()
        del self.launcher

    def abandon(self) -> None:
        self.closed, self.workers = True, []


def _finish(worker: Worker, deadline: float) -> None:
    for message in worker.finish(deadline):
        if type(message) is Log:
            logs.handle_log(message.logger, message.record)


@atexit.register
def _close_all() -> None:
    for pool in list(_open):
        pool.close(GRACE_SECONDS)


# The executor.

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
        self._has_slabs = False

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
            wait.check(lambda: watch.whereabouts(*self.report(0), lambda *_: ""), START_GRACE_SECONDS)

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
        for number in self._watches if self._has_slabs else ():
            if self._pool.workers[number].release_early():
                self._pool.flush_later(number)
        messages, self._early = self._early or self._pool.wait(min(seconds, self._interval)), []
        events = [
            _result_of(message) if type(message) is BatchReady else self._event(worker, message)
            for worker, message in messages
        ]
        if events and type(events[0]) is BatchResult:
            self._has_slabs = bool(events[0].buffers)
        if (now := time.perf_counter()) > self._next_look:
            self._next_look = now + self._interval * 0.9
            events += self._look()
        return events

    def _look(self) -> list[Event]:
        for each in self._watches.values():
            fault = each.look(self._config)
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
            raise pickler.revive(message.failure, worker)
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
            for number, each in self._watches.items():
                fault = each.stuck(workers[number].activity(), patience)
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
