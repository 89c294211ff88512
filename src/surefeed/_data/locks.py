"""Locks on single bytes of a shared file. The system frees them when their holder dies."""

import errno
import threading
import time
from typing import Any, Literal

from surefeed._base import forking
from surefeed._data.shared_file import SharedFile


class ByteLocks:
    """Byte 0 guards the file's tables, against threads as well as processes."""

    __surefeed_opaque__ = True

    def __init__(self, shared: SharedFile) -> None:
        self._shared = shared
        self.abandon()
        forking.abandon_in_child(self)

    def abandon(self) -> None:
        self._threads = threading.Lock()

    def __reduce__(self) -> Any:
        return ByteLocks, (self._shared,)

    def _call(self, byte: int, command: Literal["wait", "try", "free"]) -> None:
        if self._shared.file:
            import fcntl

            commands = {"wait": fcntl.LOCK_EX, "try": fcntl.LOCK_EX | fcntl.LOCK_NB, "free": fcntl.LOCK_UN}
            fcntl.lockf(self._shared.file.fd, commands[command], 1, 2 * byte)  # neighbours would be merged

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
        self._threads.acquire()
        try:
            while True:
                try:
                    return self._call(0, "wait")
                except OSError as error:
                    # The system takes a process for one holder. So two threads, each at another file, look like a
                    # cycle. There is none: whoever holds this lock waits for no other.
                    if error.errno != errno.EDEADLK:
                        raise
                    time.sleep(0.0001)
        except BaseException:  # passed on
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._call(0, "free")
        finally:
            self._threads.release()
