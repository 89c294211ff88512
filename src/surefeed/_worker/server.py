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
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from surefeed._base import system
from surefeed._base.memory import Descriptor
from surefeed._batches import status
from surefeed._transport.messages import Channel, Import, Imported, Launch, Started
from surefeed._worker import process
from surefeed._worker.process import Children, Ends

_UNPACK_ALONE = 75  # a template's exit code


class _Launch:
    """One Launch, and its descriptors. A forked child keeps only those that it takes."""

    def __init__(self, launch: Launch, control: Channel) -> None:
        def take(count: int) -> list[Descriptor]:
            return [Descriptor(control.descriptors.popleft(), inherited=True) for _ in range(count)]

        self.launch = launch
        self.output = take(2)
        self.ends = [take(len(Ends._fields)) for _ in range(launch.workers)]
        self.payload = take(launch.payload_descriptors)

    def close(self) -> None:
        for owner in (*self.output, *self.payload, *(end for ends in self.ends for end in ends)):
            owner.close()


class _Server:
    def __init__(self, control: int) -> None:
        self._control = Channel(control)
        self._children = Children()
        self._described: set[str] = set()
        self._launches: list[_Launch] = []
        self._environment = dict(os.environ)

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._control.fileno(), select.POLLIN)
        poller.register(self._children.woken.fd, select.POLLIN)
        while self._children.running or not self._control.closed:
            for fd, _ in poller.poll():
                if fd == self._children.woken.fd:
                    self._children.reap()
                    continue
                for message in self._control.receive():
                    if isinstance(message, Import):
                        with self._children.reaping_meanwhile():
                            reply = self._import(message)
                        self._control.send(reply)
                    else:
                        self._launch(_Launch(message, self._control))
                if self._control.closed:
                    poller.unregister(fd)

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

    def _launch(self, order: _Launch) -> None:
        self._launches.append(order)
        if order.launch.template and order.launch.workers > 1 and system.abilities().safe_fork:
            pid = self._children.fork(lambda: self._be_template(order))
            self._children.running[pid] = functools.partial(self._after_template, order)
        else:
            self._after_template(order, _UNPACK_ALONE)

    def _after_template(self, order: _Launch, code: int) -> None:
        for ends in order.ends if code == _UNPACK_ALONE else ():
            notices = Channel(ends[-1].detach())
            try:
                if system.abilities().safe_fork:
                    pid = self._children.fork(functools.partial(self._be_worker, order, ends))
                else:
                    pid = _execute_worker(order, ends)
            except OSError as error:
                os.write(ends[3].fd, f"Could not start a process: {error}\n".encode())
                continue
            self._children.watch_worker(pid, notices)
            for end in ends:
                end.close()
        order.close()
        self._launches.remove(order)

    def _be_worker(self, order: _Launch, own: list[Descriptor]) -> None:
        ends, output, payload = ([owner.detach() for owner in part] for part in (own, order.output, order.payload))
        for each in self._launches:
            each.close()
        work(ends, output, payload, order.launch.defaults)

    def _be_template(self, order: _Launch) -> None:
        """Unpack once, fork the workers, and stay as their parent."""
        from surefeed._fresh import payload
        from surefeed._worker import loop
        from surefeed._worker.sender import Link, NeedsChannel

        for other in self._launches:
            if other is not order:
                other.close()
        first = Ends(*(end.fd for end in order.ends[0]))
        process.hold_lifeline(first.lifeline)
        status.write_stacks_to(first.record)
        Channel(os.dup(first.notices)).send(Started(os.getpid()))
        process.write_to(*(end.detach() for end in order.output))
        link = Link()
        try:
            contents = payload.Contents([end.detach() for end in order.payload])
            before = len(system.open_descriptors())
            spec = contents.settle(order.launch.defaults, link.received, link.log)
            if _has_threads() or len(system.open_descriptors()) > before:
                raise NeedsChannel
        except BaseException:  # each worker then unpacks for itself, and reports what is wrong
            os._exit(_UNPACK_ALONE)
        gc.freeze()

        def be_worker(own: list[Descriptor]) -> None:
            ends = Ends(*(end.detach() for end in own))
            order.close()
            process.hold_lifeline(ends.lifeline)
            loop.work(ends, link, lambda: spec)

        parent = Children()
        for ends in order.ends:
            notices = Channel(ends[-1].detach())
            parent.watch_worker(parent.fork(functools.partial(be_worker, ends)), notices)
        order.close()
        while parent.running:
            parent.reap()
        os._exit(0)


def _execute_worker(order: _Launch, own: list[Descriptor]) -> int:
    groups = [[owner.fd for owner in part] for part in (own, order.output, order.payload)]
    passed = [fd for group in groups for fd in group if fd >= 0]
    with process.signals_held():
        child = subprocess.Popen(process.command("work", *groups, order.launch.defaults), pass_fds=passed)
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


def work(descriptors: list[int], output: list[int], payload: list[int], defaults: dict[str, str]) -> NoReturn:
    ends = Ends(*descriptors)
    process.leave_signals()
    process.hold_lifeline(ends.lifeline)
    status.write_stacks_to(ends.record)
    from surefeed._fresh.payload import Contents
    from surefeed._worker import loop
    from surefeed._worker.sender import Link

    process.write_to(*output)
    link = Link()
    loop.work(ends, link, lambda: Contents(payload).settle(defaults, link.received, link.log))
