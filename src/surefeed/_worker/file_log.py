"""Which files a batch was made from, as far as Python has opened them, and how each stood then."""

import os
import sys
from typing import Any

Stamp = tuple[int, int, int] | None  # inode, size and time of change; None if there is no such file


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class FileLog:
    def __init__(self) -> None:
        self._files: dict[str, Stamp] = {}
        self._batches, self._is_hooked = 0, False

    def watch(self, batches: int) -> None:
        """During the next so many."""
        self._batches = batches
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

    def after_batch(self) -> tuple[tuple[str, Stamp], ...]:
        if not self._batches:
            return ()
        files, self._files, self._batches = self._files, {}, self._batches - 1
        return tuple(files.items())
