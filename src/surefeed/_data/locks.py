"""Locks on single bytes of a shared file. The system frees them when their holder dies."""

import errno
import os
import threading
import time
import weakref
from typing import Any, Literal

from surefeed._base import forking
from surefeed._data.shared_file import SharedFile


class ByteLocks:
    """Byte 0 guards the file's tables. Take it as `with locks.threads, locks:`.

    Ctrl-C can fall within an `__exit__` that is written in Python. So the threads' lock stands in the `with` itself,
    and a byte that was left locked is freed at this process's next use, or before it forks.
    """

    __surefeed_opaque__ = True

    def __init__(self, shared: SharedFile) -> None:
        self._shared = shared
        self.abandon()
        forking.abandon_in_child(self)
        _all.add(self)

    def abandon(self) -> None:
        self.threads = threading.Lock()

    def __reduce__(self) -> Any:
        return ByteLocks, (self._shared,)

    def _call(self, byte: int, command: Literal["wait", "try", "free"]) -> None:
        if self._shared.file:
            import fcntl

            commands = {"wait": fcntl.LOCK_EX, "try": fcntl.LOCK_EX | fcntl.LOCK_NB, "free": fcntl.LOCK_UN}
            place = self._shared.offset + 2 * byte  # locks on neighbouring bytes would be merged
            fcntl.lockf(self._shared.file.fd, commands[command], 1, place)

    def try_lock(self, byte: int) -> bool:
        """False if another process has it."""
        try:
            self._call(byte, "try")
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, byte: int) -> None:
        self._call(byte, "free")

    def __enter__(self) -> None:
        while True:
            try:
                return self._call(0, "wait")
            except OSError as error:
                # The system takes a process for one holder. So two threads, each at another file, look like a
                # cycle. There is none: whoever holds this lock waits for no other.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.0001)

    def __exit__(self, *_: object) -> None:
        self._call(0, "free")


_all: "weakref.WeakSet[ByteLocks]" = weakref.WeakSet()


def free_leftovers() -> None:
    for locks in list(_all):
        if locks.threads.acquire(blocking=False):
            try:
                locks.unlock(0)
            finally:
                locks.threads.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=free_leftovers)
