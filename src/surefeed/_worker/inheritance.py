"""What a fork inherits that it must not share or repeat. docs/workers.md goes through the whole list."""

import contextlib
import gc
import importlib
import io
import os
import sys
import threading
from typing import Any

from surefeed._base import system
from surefeed._pickling import references
from surefeed._shipping.process import logs
from surefeed._transport import leases
from surefeed._worker import open_files, process, tripwire
from surefeed._worker.link import Link
from surefeed._worker.tripwire import Tripwire


class Inheritance:
    """Made in the training process, just before it forks the template."""

    def __init__(self, *, guarded: bool) -> None:
        leases.make_kept_batches_private()
        statuses = system.open_descriptors()
        self._writers = open_files.python_writers(open_files.list_files(statuses))
        process.flush_output(*self._writers)
        statuses = system.open_descriptors()  # flushing has moved offsets and sizes
        self._files = open_files.list_files(statuses)
        self.connections = tripwire.connections(statuses) if guarded else {}
        self._inodes = {fd: statuses[fd].st_ino for fd in self.connections}
        self._has_threads = threading.active_count() > 1

    def settle_template(self) -> None:
        gc.freeze()  # the collector need not visit, and so copy, the dataset's pages
        references.mark_inherited()
        if os.isatty(0):  # only the terminal's foreground group may read it
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
        self._logs = [(os.dup(file.fd), file) for file in self._files if file.is_log]
        open_files.keep_locks(self._files)
        open_files.take_own_offsets(self._files, logs_append=False)
        open_files.discard_inherited_output(self._files, self._writers if self._has_threads else [])
        self._files = [*map(_as_it_stands, self._files)]

    def arm_tripwire(self) -> Tripwire | None:
        statuses = system.open_descriptors() if self._inodes else {}
        kept = [fd for fd, inode in self._inodes.items() if fd in statuses and statuses[fd].st_ino == inode]
        return Tripwire(kept) if kept else None

    def settle_worker(self, link: Link, lifeline: int) -> None:
        """In each fork of the template."""
        if complaints := open_files.take_own_offsets(self._files, logs_append=True):
            link.warn(
                f"Forked workers share the offset of a file that can't be opened again: {', '.join(complaints)}. If "
                'the dataset reads it, open it in worker_init_fn, or pass multiprocessing_context="spawn".'
            )
        link.received.open_for_writing += [_Logs(self._logs), *reversed(self._writers)]
        logs.forward(logs.capture(), link.log)
        _become_child_of_multiprocessing(lifeline)
        if type(sys.stdout) is io.TextIOWrapper and not sys.stdout.closed:  # so that a kill loses nothing
            sys.stdout.reconfigure(line_buffering=True)


def _as_it_stands(file: open_files.OpenFile) -> open_files.OpenFile:
    with contextlib.suppress(OSError):
        return file._replace(offset=os.lseek(file.fd, 0, os.SEEK_CUR))
    return file


class _Logs:
    """Workers append to a log through offsets of their own. This moves the training process's past their lines."""

    def __init__(self, originals: list[tuple[int, open_files.OpenFile]]) -> None:
        self._originals = originals

    def flush(self) -> None:
        for original, file in self._originals:
            size = os.fstat(original).st_size
            if file.offset <= os.lseek(original, 0, os.SEEK_CUR) < size:
                os.lseek(original, size, os.SEEK_SET)


def _become_child_of_multiprocessing(lifeline: int) -> None:
    """Its queues, locks and managers expect what `Process` does in a child."""
    processes: Any = importlib.import_module("multiprocessing.process")
    util: Any = importlib.import_module("multiprocessing.util")
    processes._children = set()
    processes._parent_process = processes._ParentProcess("MainProcess", os.getppid(), lifeline)
    processes.current_process()._config["daemon"] = False
    util._finalizer_registry.clear()
    util._run_after_forkers()
