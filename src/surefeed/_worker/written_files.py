"""Note which file a worker is writing. If the worker dies, that file is cut short, and must not be read as whole.

Nothing outside a process can tell a file that was closed from one that its death has closed, so `open` is wrapped.
Files that compiled code opens are not seen.
"""

import builtins
import functools
import io
import os
import stat
import weakref
from typing import Any

from surefeed._batches.status import WorkerStatus


class WrittenFiles:
    """Takes the place of `open` in a worker. It is no function, so that a class which holds it does not bind it."""

    def __init__(self, status: WorkerStatus) -> None:
        self._open, self._status = builtins.open, status
        self._paths: dict[int, bytes] = {}  # by the id of each raw file
        self._unclosed: set[int] = set()
        functools.update_wrapper(self, builtins.open)  # type: ignore[arg-type]
        if io.open is builtins.open:
            io.open = self  # type: ignore[assignment]
        builtins.open = self  # type: ignore[assignment]

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        opened = self._open(file, mode, *arguments, **keywords)
        if "w" in mode or "x" in mode:
            buffer = getattr(opened, "buffer", opened)
            raw: Any = getattr(buffer, "raw", buffer)
            is_named = type(raw) is io.FileIO and not isinstance(raw.name, int) and "opener" not in keywords
            if is_named and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
                self._paths[id(raw)] = path = os.fsencode(os.path.abspath(raw.name))
                self._unclosed.add(id(raw))
                self._status.note_writing(path)
                vars(raw)["close"] = functools.partial(self._close, id(raw), weakref.ref(raw), raw.fileno())
        return opened

    def _close(self, key: int, reference: "weakref.ref[io.FileIO]", fd: int) -> None:
        try:
            if raw := reference():
                io.FileIO.close(raw)
            elif key in self._unclosed:  # the collector has cleared the reference, and now finalizes the file
                os.close(fd)
        finally:
            self._forget(key)

    def _forget(self, key: int) -> None:
        self._unclosed.discard(key)
        if self._paths.pop(key, None):
            self._status.note_writing(next(reversed(self._paths.values()), b""))

    def forget_all(self) -> None:
        """A file that stays open beyond its batch is a log, of which no sample is made."""
        if self._paths:
            self._paths.clear()
            self._status.note_writing(b"")

    def __reduce__(self) -> str:
        return "open"
