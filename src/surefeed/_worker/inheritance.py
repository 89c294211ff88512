"""What a fork inherits that it must not share or repeat. docs/workers.md goes through the whole list."""

import contextlib
import gc
import importlib
import io
import os
import sys
import threading
from typing import Any, NamedTuple

from surefeed._base import system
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

    descriptors: dict[int, str]  # from which the dataset reads answers, with a name for each
    pools: list[Any]  # pools and event loops whose threads serve the dataset
    lost_threads: LostThreads


class Inheritance:
    """Made in the training process, just before it forks the template."""

    def __init__(self, guard: Guard | None) -> None:
        leases.make_kept_batches_private()
        statuses = system.open_descriptors()
        self._files = open_files.list_files(statuses)
        self._writers = open_files.python_writers(self._files)
        process.flush_output(*self._writers)
        self._files = [_as_it_stands(file) if file.writes else file for file in self._files]
        self.connections = tripwire.connections(statuses) | guard.descriptors if guard else {}
        self._inodes = {fd: statuses[fd].st_ino for fd in self.connections if fd in statuses}
        self._guard = guard
        self._has_threads = threading.active_count() > 1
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
        if os.isatty(0):  # only the terminal's foreground group may read it
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
        with open_files.highest_limit():
            self._writing = open_files.SharedWriting(self._files)
            open_files.keep_locks(self._files)
            written = [file for file in self._files if file.writes]
            open_files.take_own_offsets(written)
            open_files.discard_inherited_output(written, self._writers if self._has_threads else [])
        self._files = [_as_it_stands(file) if file.writes else file for file in self._files]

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
            complaints = open_files.take_own_offsets(self._files)
        if complaints:
            link.warn(
                f"Forked workers share the offset of a file that can't be opened again: {', '.join(complaints)}. If "
                'the dataset reads it, open it in worker_init_fn, or pass multiprocessing_context="spawn".'
            )
        self._writing.begin(self._writers)
        link.received.open_for_writing += reversed(self._writers)
        logs.forward(self._loggers, link.log)
        logs.keep_here(self._own_handlers)
        _become_child_of_multiprocessing(lifeline)
        if type(sys.stdout) is io.TextIOWrapper and not sys.stdout.closed:  # so that a kill loses nothing
            sys.stdout.reconfigure(line_buffering=True)


def _as_it_stands(file: open_files.OpenFile) -> open_files.OpenFile:
    with contextlib.suppress(OSError):
        return file._replace(offset=os.lseek(file.fd, 0, os.SEEK_CUR))
    return file


def _become_child_of_multiprocessing(lifeline: int) -> None:
    """Its queues, locks and managers expect what `Process` does in a child."""
    processes: Any = importlib.import_module("multiprocessing.process")
    util: Any = importlib.import_module("multiprocessing.util")
    processes._children = set()
    processes._parent_process = processes._ParentProcess("MainProcess", os.getppid(), lifeline)
    processes.current_process()._config["daemon"] = False
    util._finalizer_registry.clear()
    util._run_after_forkers()
