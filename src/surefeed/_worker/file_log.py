"""Which files a batch may have been made from, and how each stood then.

Python says which it opens. Compiled code does not, so those that the worker holds open count too, and those that
the dataset names.
"""

import functools
import os
import sys
import time
from typing import Any

from surefeed._base import system
from surefeed._batches import naming
from surefeed._batches.spec import DatasetSpec, Key
from surefeed._introspection import reach
from surefeed._introspection.objects import attributes_of
from surefeed._worker import open_files

Stamp = tuple[int, int, int] | None  # inode, size and time of change; None if there is no such file
_CHANGED = 0, 0, 0  # which no file matches
_CLOCK_TICK_NANOSECONDS = 10_000_000  # by which a file's time may lag


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # no file has this name, or could have
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class FileLog:
    def __init__(self, spec: DatasetSpec, record: int) -> None:
        self._spec, self._record = spec, record
        self._files: dict[str, Stamp] = {}
        self._batches, self._since, self._is_hooked = 0, 0, False

    def watch(self, batches: int) -> None:
        """During the next so many."""
        self._batches, self._since = batches, time.time_ns() - _CLOCK_TICK_NANOSECONDS
        if batches and not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (
            self._batches
            and event in ("open", "os.listdir", "os.scandir")
            and isinstance(arguments[0], (str, bytes, os.PathLike))
        ):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            only_writes = event == "open" and arguments[2] & os.O_ACCMODE == os.O_WRONLY
            if not only_writes and not path.startswith(("/proc/", "/dev/")):
                self._files.setdefault(path, stamp(path))

    @functools.cached_property
    def _named(self) -> set[str]:
        values = [value for _, thing in reach.near(self._spec.roots()) for value in attributes_of(thing).values()]
        paths = {os.fsdecode(value) for value in values if isinstance(value, naming.PATHS)}
        return set(filter(os.path.isfile, paths))

    def _unseen(self, key: Key) -> set[str]:
        """Those that compiled code may have read."""
        indices = key if type(key) is list else [key]
        own = {naming.locate(self._spec.dataset, index).path or "" for index in indices} - {""}
        files = open_files.list_files(system.open_descriptors()) if system.abilities().procfs else []
        held = {file.fd for file in files if file.reads and not file.is_log} - {self._record}
        return own | self._named | {f"/proc/{os.getpid()}/fd/{fd}" for fd in held}

    def after_batch(self, key: Key) -> tuple[tuple[str, Stamp], ...]:
        if not self._batches:
            return ()
        files, self._files, self._batches = self._files, {}, self._batches - 1
        for path in map(os.path.abspath, self._unseen(key)):
            found = stamp(path)
            files.setdefault(path, _CHANGED if found and found[2] > self._since else found)
        return tuple(files.items())
