"""The one owner of a set of worker processes, on this machine or on a cluster.

Invariants:
- Each worker has its own channel, so one that dies or stops blocks no other.
- Nothing here blocks but `wait`, `stop` and `close`, and each of those has a time limit.
- A pool is closed exactly once: by its owner, or at exit. In a forked child it counts as closed.
"""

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
    Worker,
)
from surefeed._executors.watch import START_GRACE_SECONDS, Guarding, StallTimer, Wait, Watch
from surefeed._objects import pickler
from surefeed._transport import logs
from surefeed._transport.messages import (
    Answer,
    BatchReady,
    Begin,
    Check,
    DigestEvery,
    Log,
    Need,
    RequestFields,
    Suspect,
    Unpacked,
)

GRACE_SECONDS = 5.0  # for a worker to finish the batch in hand, as under torch
_ENDING_LOOK_SECONDS = 0.05
_ENDING_PATIENCE_SECONDS = 0.5  # for a worker that sits still while another is known to have stalled
_ONLY_INTS = {int}
_open_pools: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()


@contextlib.contextmanager
def naming_the_limit() -> Iterator[None]:
    """Turn "Too many open files" into an error that says which limit to raise."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise out_of_descriptors() from None
        raise


class WorkerPool:
    """An `Executor`. It lives for one epoch, or for many if the workers are persistent."""

    def __init__(self, launcher: Launcher, width: int, timer: StallTimer, guarding: Guarding | None = None) -> None:
        self.width, self._launcher, self._timer, self._guarding = width, launcher, timer, guarding
        self.is_waiting = False
        self._was_interrupted = False  # by Ctrl-C, and the program has not gone on since
        self._workers: list[Worker] = []  # empty once the pool is closed
        self._watches: dict[int, Watch] = {}  # of the workers that have not died
        self._poller = select.poll()
        self._worker_of_descriptor: dict[int, int] = {}
        self._unhandled: list[tuple[int, Heard]] = []  # messages that the next `wait` returns first
        self._config: EpochConfig | None = None
        self._look_seconds, self._next_look = timer.interval, 0.0
        self._has_slabs = False
        _open_pools.add(self)
        processes.abandon_in_child(self)
        with naming_the_limit():
            self._workers = launcher.start(width, timer.for_server())
        for number in range(width):
            self._watch(number)

    def _watch(self, number: int) -> None:
        self._watches[number] = Watch(number, self._workers[number], self._guarding)
        for fd in self._workers[number].descriptors():
            self._worker_of_descriptor[fd] = number
            self._poller.register(fd, select.POLLIN)

    def _unwatch(self, number: int, only: int | None = None) -> None:
        """Stop listening to a worker's descriptors, or to `only` one of them."""
        for fd, owner in list(self._worker_of_descriptor.items()):
            if owner == number and only in (None, fd):
                self._poller.unregister(fd)
                del self._worker_of_descriptor[fd]

    def start(self, worker: int) -> bytes | None:
        generators = None
        if worker < self.width:
            generators, old = self._generators(worker), self._workers[worker]
            self._unhandled = [(number, message) for number, message in self._unhandled if number != worker]
            self._unwatch(worker)
            old.ask_to_stop()
            if isinstance(old, LocalWorker):  # its successor runs the same programs again
                old.kill(with_children=True)
            _finish(old, 0)
        with naming_the_limit():
            self._workers[worker : worker + 1] = self._launcher.start(1, self._timer.for_server())
        self._watch(worker)
        self.width = len(self._workers)
        return generators

    # Sending.

    def tell(self, worker: int, message: EpochConfig | DigestEvery | Check | Answer) -> None:
        handle = self._workers[worker]
        if isinstance(message, Answer):
            handle.answer(None, None)
        elif isinstance(message, EpochConfig):
            self._config, limit = message, message.options.sample_timeout_seconds
            self._look_seconds = min(self._timer.interval, limit / 20) if limit else self._timer.interval
            if handle.post(Begin(message, self._launcher.synced_values())):
                self._flush_later(worker)
        elif handle.post(message):
            self._flush_later(worker)

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        if self._workers[worker].post_requests(_encode(requests)):
            self._flush_later(worker)

    def rest(self) -> None:
        for number, worker in enumerate(self._workers):
            if worker.rest():
                self._flush_later(number)

    def _flush_later(self, number: int) -> None:
        """Send the rest of a message when the worker's socket has room for it."""
        fd = self._workers[number].descriptors()[0]
        if self._worker_of_descriptor.get(fd) == number:
            self._poller.modify(fd, select.POLLIN | select.POLLOUT)

    # Listening.

    def await_first(self, grace_seconds: float = START_GRACE_SECONDS) -> None:
        """Wait until one worker has unpacked the dataset, so that CannotShip comes before any batch."""
        wait = Wait(self._timer)
        while True:
            self._unhandled += self._receive(self._look_seconds)
            for _, message in self._unhandled:
                if type(message) is Unpacked and message.failure:
                    raise self._launcher.explain(message)
            if any(type(message) in (Unpacked, Died) for _, message in self._unhandled):
                return
            wait.check(lambda: watch.whereabouts(*self.report(0), lambda *_: ""), grace_seconds)

    def wait(self, seconds: float) -> list[Event]:
        for number in self._watches if self._has_slabs else ():
            if self._workers[number].release_early():
                self._flush_later(number)
        messages, self._unhandled = self._unhandled or self._receive(min(seconds, self._look_seconds)), []
        events = [
            _result_of(message) if type(message) is BatchReady else self._event(worker, message)
            for worker, message in messages
        ]
        if events and type(events[0]) is BatchResult:
            self._has_slabs = bool(events[0].buffers)
        if (now := time.perf_counter()) > self._next_look and self._config:
            self._next_look = now + self._look_seconds * 0.9
            events += self._look_for_faults(self._config)
        return events

    def _receive(self, seconds: float) -> list[tuple[int, Heard]]:
        """Return (worker, message) for what has arrived. Log records and requests for data are dealt with here."""
        self.is_waiting = True
        try:
            ready = self._poller.poll(seconds * 1000)
        except KeyboardInterrupt:  # passed on
            self._was_interrupted = True
            raise
        self.is_waiting = self._was_interrupted = False
        messages: list[tuple[int, Heard]] = []
        for fd, flags in ready:
            number = self._worker_of_descriptor.get(fd)
            if number is None:
                continue
            worker = self._workers[number]
            if flags & select.POLLOUT and not worker.flush():
                self._poller.modify(fd, select.POLLIN)
            for message in worker.read(fd):
                if type(message) is Log:
                    logs.handle_log(message.logger, message.record)
                elif type(message) is Need:
                    self._answer(worker, message)
                elif type(message) is Unwatch:
                    self._unwatch(number, only=message.fd)
                else:
                    messages.append((number, message))
                if type(message) is Died:
                    self._unwatch(number)
        return messages

    def _answer(self, worker: Worker, need: Need) -> None:
        try:
            with naming_the_limit():
                payload = self._launcher.supplement(need)
        except Warning:  # the user's filters have made an error of it
            raise
        except Exception as refusal:  # the worker raises it, in the sample that asked
            worker.answer(None, str(refusal) if isinstance(refusal, CannotShip) else repr(refusal))
        else:
            worker.answer(payload, None)

    def _event(self, worker: int, message: Heard) -> Event:
        if isinstance(message, Died):
            del self._watches[worker]
            report = message.report
            kind = "touched" if report.activity.touched else "died"
            return Fault(kind, worker, tuple(report.activity.held()), report, str(report.code))  # type: ignore[arg-type]
        if isinstance(message, Suspect):
            report = Report(None, self._workers[worker].activity(), "")
            return Fault("raised", worker, ((message.number, WHOLE_BATCH),), report, message.kind, message.summary)
        if isinstance(message, Unpacked) and message.failure:
            raise pickler.revive(message.failure, worker)
        return News(worker, message)  # type: ignore[arg-type]  # `_receive` has dealt with all other messages

    def _look_for_faults(self, config: EpochConfig) -> list[Event]:
        for each in self._watches.values():
            fault = each.look(config)
            if fault and fault.kind == "overdue":
                self._unhandled = self._receive(0)  # the batches that the worker had finished come first
                return [] if self._unhandled else [fault._replace(report=self._workers[fault.worker].report())]
            if fault:
                return [fault]
        return []

    # What is known of the workers.

    def report(self, worker: int) -> tuple[str, Report]:
        return f"worker {worker}", self._workers[worker].report()

    def _generators(self, worker: int) -> bytes | None:
        """Return a worker's generators. A dead worker leaves them in a file, which only its machine can read."""
        handle = self._workers[worker]
        return handle.generators() if worker in self._watches or isinstance(handle, LocalWorker) else None

    def usage(self) -> Usage:
        if not self._workers:
            return Usage()
        local = [worker for worker in self._workers if isinstance(worker, LocalWorker)]
        pids = tuple(worker.pid for worker in local if worker.pid)
        return Usage(sum(worker.shared_bytes() for worker in local), self._launcher.dataset_bytes, pids)

    # The end.

    def interrupt(self) -> None:
        for worker in self._workers:
            worker.kill()

    def stop(self, cause: Fault | None) -> Leftovers:
        is_local = all(isinstance(worker, LocalWorker) for worker in self._workers)
        results = self._drain(cause) if is_local else []
        has_taken = is_local and any(worker.activity().has_taken for worker in self._workers)
        generators = {number: self._generators(number) for number in range(len(self._workers))}
        self.close(at_once=is_local)
        return Leftovers(results, generators, has_taken)

    def _drain(self, cause: Fault | None) -> list[BatchResult]:
        """Return the batches that the workers still make before they end. One that can't get to its end is killed."""
        workers, deadline = self._workers, time.monotonic() + GRACE_SECONDS
        patience = _ENDING_PATIENCE_SECONDS if cause and cause.kind == "stalled" else None
        for worker in workers:
            worker.ask_to_stop()
        if cause and cause.kind in ("deadlocked", "stalled"):
            workers[cause.worker].kill(with_children=True)
        messages, results = self._unhandled, []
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
            messages = self._receive(_ENDING_LOOK_SECONDS)

    def close(self, *, at_once: bool = False) -> None:
        _open_pools.discard(self)
        workers, self._workers, self._watches = self._workers, [], {}
        with contextlib.ExitStack() as stack:  # an interruption skips no worker
            deadline = 0 if at_once else time.monotonic() + GRACE_SECONDS
            for worker in workers:
                stack.callback(_finish, worker, deadline)
            for worker in workers:
                worker.ask_to_stop()
            errors = sys.exc_info()[1], getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
            if self._was_interrupted or any(isinstance(error, KeyboardInterrupt) for error in errors):
                for worker in workers:
                    worker.interrupt()
        if workers:
            del self._launcher  # it holds the dataset, or a copy of it

    def abandon(self) -> None:
        self._workers, self._watches = [], {}


@atexit.register
def _close_all() -> None:
    for pool in list(_open_pools):
        pool.close()


def _finish(worker: Worker, deadline: float) -> None:
    for message in worker.finish(deadline):
        if type(message) is Log:
            logs.handle_log(message.logger, message.record)


def _encode(requests: list[BatchRequest]) -> list[RequestFields]:
    """Return the requests as plain tuples. A key that may hold the user's objects is pickled here."""
    encoded = []
    for number, position, key, omit, alone in requests:
        if not (set(map(type, key)) == _ONLY_INTS if type(key) is list else type(key) is int):
            key = pickler.dumps(key, lend=True)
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
