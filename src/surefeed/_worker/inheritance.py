"""What a fork inherits that it must not share or repeat. docs/workers.md goes through the whole list."""

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from surefeed._base import system
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import WorkerStatus
from surefeed._introspection import origins
from surefeed._pickling import references
from surefeed._shipping.process import logs
from surefeed._transport import leases
from surefeed._worker import open_files, process, tripwire
from surefeed._worker.link import Link
from surefeed._worker.lost_threads import LostThreads
from surefeed._worker.tripwire import Tripwire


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
        self._writers = open_files.writers_in(thing for _, thing in spec.reached.objects)
        process.flush_output(*self._writers)
        # A fork that went through the loggers would have to copy the page of each.
        self._loggers = logs.capture()
        self._own_handlers = logs.handlers_where(lambda handler: origins.is_own_class(type(handler)))

    @property
    def lost_threads(self) -> LostThreads | None:
        """None without the guard."""
        return self._guard.lost_threads if self._guard else None

    def settle_template(self) -> None:
        gc.freeze()  # the collector need not visit, and so copy, the dataset's pages
        references.mark_inherited()
        leases.make_kept_batches_private()
        process.open_standard_streams()
        self._writers = open_files.writers_in(self._writers)
        with open_files.highest_limit():
            statuses = system.open_descriptors()
            self._files = open_files.list_files(statuses)
            if self._guard:
                self.connections = tripwire.connections(statuses) | self._guard.find_descriptors()
            self._inodes = {fd: statuses[fd].st_ino for fd in self.connections if fd in statuses}
            open_files.discard_inherited_output(statuses, self._files, self._writers)
            open_files.keep_locks(self._files)

    def arm_tripwire(self, status: WorkerStatus) -> Tripwire | None:
        kept = []
        for fd, inode in self._inodes.items():
            with contextlib.suppress(OSError):  # a library's fork handler has closed it
                kept += [fd] if os.fstat(fd).st_ino == inode else []
        pools = self._guard.pools if self._guard else []
        with open_files.highest_limit():
            return Tripwire(kept, pools, status) if kept or pools else None

    def settle_worker(self, link: Link, lifeline: int) -> None:
        """In each fork of the template."""
        with open_files.highest_limit():
            complaints = open_files.take_own_offsets([file for file in self._files if not file.may_be_a_log])
        if complaints:
            link.warn(
                f"Forked workers share the offset of a file that can't be opened again: {', '.join(complaints)}. If "
                'the dataset reads it, open it in worker_init_fn, or pass multiprocessing_context="spawn".'
            )
        open_files.OwnOffsetOnFirstRead([file for file in self._files if file.may_be_a_log], self._writers)
        link.received.open_for_writing += reversed(self._writers)
        logs.forward(self._loggers, link.log)
        logs.keep_here(self._own_handlers)
        _become_child_of_multiprocessing(lifeline)
        if type(sys.stdout) is io.TextIOWrapper and not sys.stdout.closed:  # so that a kill loses nothing
            sys.stdout.reconfigure(line_buffering=True)


def _become_child_of_multiprocessing(lifeline: int) -> None:
    """Its queues, locks and managers expect what `Process` does in a child."""
    processes: Any = importlib.import_module("multiprocessing.process")
    util: Any = importlib.import_module("multiprocessing.util")
    processes._children = set()
    processes._parent_process = processes._ParentProcess("MainProcess", os.getppid(), lifeline)
    processes.current_process()._config["daemon"] = False
    util._finalizer_registry.clear()
    util._run_after_forkers()
