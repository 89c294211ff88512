"""A set of workers, and the one wait on all of them.

Invariants:
- Each worker has its own channel, so one that dies or stops blocks no other.
- Nothing here blocks but `wait` and `close`, and both have a time limit.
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

from surefeed._base import forking
from surefeed._base.errors import out_of_descriptors
from surefeed._executors.handle import Died, Heard, Launcher, Unwatch, Waiting, Worker
from surefeed._executors.local.worker import LocalWorker
from surefeed._shipping.process import logs
from surefeed._shipping.steps import CannotShip
from surefeed._transport.messages import BatchReady, Log, Need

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
        forking.abandon_in_child(self)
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
