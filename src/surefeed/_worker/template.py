"""The template: a single-threaded copy of the training process, made at an epoch's start.

Invariants:
- It runs none of the user's code, so each of its forks sees the dataset as it was at that moment.
- It forks workers, and the process that packs the dataset should fresh workers become necessary.
- It ends with its lifeline.
"""

import contextlib
import functools
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from surefeed._base import processes, system
from surefeed._base.errors import CannotShip
from surefeed._batches import status
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import WorkerStatus
from surefeed._objects import origins, pickler
from surefeed._transport import logs, slabs
from surefeed._transport.messages import Channel, Describe, Fork, Need, Pack, Reply, Unpacked
from surefeed._worker import inheritance, loop, open_files, process
from surefeed._worker.inheritance import LostThreads, Tripwire
from surefeed._worker.process import Children, Ends
from surefeed._worker.sender import ForkChecks, Link

# What a fork inherits that it must not share or repeat. docs/workers.md has the whole list.


class Guard(NamedTuple):
    """What a forked worker is to watch for."""

    find_descriptors: Callable[[], dict[int, str]]  # from which the dataset reads answers, with a name for each
    pools: list[Any]  # pools and event loops whose threads serve the dataset
    lost_threads: LostThreads


class Inheritance:
    """Made in the training process just before it forks the template, which then does all of the looking.

    The program's other threads and its fork handlers may open, close and write files up to the moment of the fork.
    """

    def __init__(self, spec: DatasetSpec, guard: Guard | None) -> None:
        self._guard = guard
        self.connections: dict[int, str] = {}
        # Other files are never flushed in a worker, as under torch, and so need no care.
        self._writers = open_files.writers_in(thing for _, thing in spec.reached.of_kind(open_files.WRITERS))
        process.flush_output(*self._writers)
        # A fork that went through the loggers would have to copy the page of each.
        self._loggers = logs.capture_logging()
        self._own_handlers = logs.handlers_where(lambda handler: origins.is_own_class(type(handler)))

    @property
    def lost_threads(self) -> LostThreads | None:
        """The threads that the fork has lost, or None without the guard."""
        return self._guard.lost_threads if self._guard else None

    def settle_template(self) -> None:
        gc.freeze()  # the collector need not visit, and so copy, the dataset's pages
        pickler.mark_inherited()
        slabs.make_kept_batches_private()
        process.open_standard_streams()
        self._writers = open_files.writers_in(self._writers)
        with open_files.highest_limit():
            statuses = system.open_descriptors()
            self._files = open_files.list_files(statuses)
            if self._guard:
                self.connections = inheritance.connections(statuses) | self._guard.find_descriptors()
            self._inodes = {fd: statuses[fd].st_ino for fd in self.connections if fd in statuses}
            open_files.discard_inherited_output(statuses, self._files.written, self._writers)
            open_files.keep_locks([*self._files.read, *self._files.maybe_logs])

    def arm_tripwire(self, status: WorkerStatus) -> Tripwire | None:
        kept = []
        for fd, inode in self._inodes.items():
            with contextlib.suppress(OSError):  # a library's fork handler has closed it
                kept += [fd] if os.fstat(fd).st_ino == inode else []
        pools = self._guard.pools if self._guard else []
        with open_files.highest_limit():
            return Tripwire(kept, pools, status) if kept or pools else None

    def settle_worker(self, link: Link, lifeline: int) -> None:
        """Give a fork of the template its own file offsets, and send its logging to the training process."""
        with open_files.highest_limit():
            complaints = open_files.take_own_offsets(self._files.read)
        if complaints:
            link.warn(
                f"Forked workers share the offset of a file that can't be opened again: {', '.join(complaints)}. If "
                'the dataset reads it, open it in worker_init_fn, or pass multiprocessing_context="spawn".'
            )
        open_files.OwnOffsetOnFirstRead(self._files.maybe_logs, self._writers)
        link.received.open_for_writing += reversed(self._writers)
        logs.forward_logging(self._loggers, link.log)
        logs.keep_here(self._own_handlers)
        _become_child_of_multiprocessing(lifeline)
        if type(sys.stdout) is io.TextIOWrapper and not sys.stdout.closed:  # so that a kill loses nothing
            sys.stdout.reconfigure(line_buffering=True)


def _become_child_of_multiprocessing(lifeline: int) -> None:
    """Do what `Process` does in a child, because multiprocessing's queues, locks and managers expect it."""
    processes: Any = importlib.import_module("multiprocessing.process")
    util: Any = importlib.import_module("multiprocessing.util")
    processes._children = set()
    processes._parent_process = processes._ParentProcess("MainProcess", os.getppid(), lifeline)
    processes.current_process()._config["daemon"] = False
    util._finalizer_registry.clear()
    util._run_after_forkers()


# A fork of the template that packs the dataset of the epoch's start, and then serves what workers ask for.
#
# Packing runs libraries' code, which may fail in a fork as loading did. That costs only this process.


class _RemoteImporter:
    """Has the training process, which owns the clean server, import libraries there."""

    def __init__(self, channel: Channel) -> None:
        from surefeed._fresh.libraries import Baseline

        self._channel = channel
        self.baseline = Baseline()
        self.string_hash: int | None = None

    def load(self, modules: set[str]) -> None:
        self._channel.send(Describe(modules, set(self.baseline.descriptions)))
        self.baseline.descriptions.update(self._channel.receive_one().value)


def pack_and_serve(spec: DatasetSpec, ends: Ends) -> NoReturn:
    from surefeed._fresh.payload import pack

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    status.write_stacks_to(ends.record)
    processes.enter_worker(None)
    channel, payload = Channel(ends.channel), None
    importer = _RemoteImporter(channel)
    while request := channel.receive_one():
        try:
            if isinstance(request, Pack):
                importer.string_hash = request.string_hash
                importer.load(set())
                payload = pack(spec, importer, request.workers, may_change=False)
                facts = payload.size, payload.libraries, payload.cautions
                channel.send(Reply(facts), payload.descriptors)
            elif payload and isinstance(request, Need):
                extra = payload.supplement(request)
                channel.send(Reply(extra.cautions), extra.descriptors)
            elif payload and isinstance(request, Unpacked):
                channel.send(Reply(payload.explain(request)))
        except CannotShip as refusal:
            channel.send(Reply(refusal))
    os._exit(0)


# The template's loop.


def serve(spec: DatasetSpec, inheritance: Inheritance, control: Channel, lifeline: int) -> NoReturn:
    """Be the template: fork a child for each request of the training process."""
    process.leave_signals()
    inheritance.settle_template()  # first, as it swaps pipes for a moment, which the lifeline would take for a cut
    process.hold_lifeline(lifeline)
    control.send(Reply(sorted(set(inheritance.connections.values()))))

    def be_child(request: Fork, ends: Ends) -> NoReturn:
        process.hold_lifeline(ends.lifeline)
        wire = inheritance.arm_tripwire(status.status_of(ends.record))
        if request.to_pack:
            pack_and_serve(spec, ends)

        def settle(link: Link) -> DatasetSpec:
            inheritance.settle_worker(link, ends.lifeline)
            return spec

        loop.work(ends, settle, ForkChecks(wire, inheritance.lost_threads))

    def start_child(request: Fork, ends: Ends, _: list[int]) -> int:
        return process.fork(lambda: be_child(request, ends))

    children = Children(control)
    for request in children.requests():
        children.start(functools.partial(start_child, request))
    os._exit(0)
