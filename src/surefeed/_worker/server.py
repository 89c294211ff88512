"""The clean server: it imports libraries once, and forks workers from itself.

Invariants:
- It never runs the user's code, and has no threads when it forks, but for pools that survive one.
- It tells each worker's start and end on that worker's own notice channel.
- It outlives its control channel until its last worker has ended, and no longer.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from surefeed._base import system
from surefeed._base.memory import Descriptor
from surefeed._batches import status
from surefeed._transport.messages import Channel, Import, Imported
from surefeed._worker import process
from surefeed._worker.process import Children, Ends


class _Server:
    def __init__(self, control: int) -> None:
        self._control = Channel(control)
        self._children = Children(self._control)
        self._described: set[str] = set()
        self._environment = dict(os.environ)

    def run(self) -> None:
        for message in self._children.requests():
            if isinstance(message, Import):
                with self._children.reaping_meanwhile():
                    reply = self._import(message)
                self._control.send(reply)
            else:
                self._children.start(functools.partial(_start_worker, message.defaults), message.descriptors)

    def _import(self, request: Import) -> Imported:
        sys.path[:] = request.path
        for name in self._environment.keys() - request.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(request.environment)
        self._environment = request.environment
        with _noting_environment_reads() as read:
            for name in request.modules:
                with contextlib.suppress(Exception, SystemExit):  # a worker will say what is wrong
                    importlib.import_module(name)
                if _has_threads():
                    return Imported({}, [], 0, name)
        from surefeed._fresh.payload import describe

        new = [name for name in list(sys.modules) if name not in self._described]
        self._described.update(new)
        gc.freeze()
        return Imported(describe(new), sorted(read), system.string_hash())


def _start_worker(defaults: dict[str, str], ends: Ends, others: list[int]) -> int:
    """Fork a worker, or start it as a program where a fork is not safe. Returns its process id."""
    if system.abilities().safe_fork:
        return process.fork(lambda: work(ends, others, defaults))
    with process.signals_held():
        child = subprocess.Popen(process.command("work", ends, others, defaults), pass_fds=[*ends, *others])
    child.returncode = 0  # `Children` reaps it
    return child.pid


def _has_threads() -> bool:
    """Say whether a fork would lose threads. A pool that survives one says so by name, or shuts itself down."""

    def others() -> bool:
        names = [name for number, name in system.threads().items() if number != os.getpid()]
        return any(name not in system.HOUSEKEEPING_THREADS for name in names)

    if not system.abilities().safe_fork or not others():
        return False
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.kill(pid, signal.SIGKILL)  # in case that it hangs in a library's own fork handler
    os.waitpid(pid, 0)
    return others()


@contextlib.contextmanager
def _noting_environment_reads() -> Iterator[set[str]]:
    kind: Any = type(os.environ)
    read, plain = set(), kind.__getitem__

    def noting(environment: Any, name: Any) -> Any:
        caller = sys._getframe(1).f_code  # a copy of the whole environment reads no variable in particular
        if caller.co_name in ("get", "__contains__") or name in caller.co_consts:
            read.add(os.fsdecode(name))
        return plain(environment, name)

    kind.__getitem__ = noting
    try:
        yield read
    finally:
        kind.__getitem__ = plain


def serve(control: int, lifeline: int, record_fd: int) -> None:
    process.leave_signals()
    process.hold_lifeline(lifeline)
    status.write_stacks_to(record_fd)
    with contextlib.closing(Descriptor(lifeline)), contextlib.closing(Descriptor(record_fd)):
        _Server(control).run()
        os._exit(0)


def work(descriptors: Sequence[int], others: list[int], defaults: dict[str, str]) -> NoReturn:
    """Be a fresh worker. `descriptors` are its `Ends`, and `others` are those that a `Launch` comes with."""
    ends, (stdout, stderr, *payload) = Ends(*descriptors), others
    process.leave_signals()
    process.hold_lifeline(ends.lifeline)
    status.write_stacks_to(ends.record)
    from surefeed._fresh.payload import Contents
    from surefeed._worker import loop

    process.write_to(stdout, stderr)
    loop.work(ends, lambda link: Contents(payload).settle(defaults, link.received, link.log))
