"""The files that a cached result was made from, so that it is made anew when one of them is rewritten.

They are the arguments that name a file, and the files that Python opens for reading during the call.
"""

import contextlib
import functools
import marshal
import os
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

Stamp = tuple[int, int, int] | None  # inode, size and time of change; None if there is no such file
_SIZE = struct.Struct("<q")
_CLOCK_TICK_SECONDS = 0.01  # a file that is written twice within one tick has one time of change
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_calls = threading.local()


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # no file has this name, or could have
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def _note(files: dict[str, Stamp], path: Any) -> None:
    name = os.fsdecode(path)
    if name in files or name.startswith(_NOT_DATA) or name.endswith((".py", ".pyc")) or "\0" in name:
        return
    files[name] = stamp = _stamp(name)
    if stamp and abs(time.time() - stamp[2] / 1e9) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)  # any write that follows the read then shows


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], (str, bytes, os.PathLike)):
        for files, written in getattr(_calls, "open", ()):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                written.add(os.fsdecode(arguments[0]))
            else:
                _note(files, arguments[0])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


@contextlib.contextmanager
def noted(arguments: list[Any]) -> Iterator[dict[str, Stamp]]:
    """Give the stamps, taken before they are read, of the files of a call that runs in this block."""
    _listen()
    files: dict[str, Stamp] = {}
    written: set[str] = set()
    for argument in arguments:
        if isinstance(argument, os.PathLike) or (isinstance(argument, str) and len(argument) < 4096):
            _note(files, argument)
    _calls.open = (*getattr(_calls, "open", ()), (files, written))
    try:
        yield files
    finally:
        _calls.open = _calls.open[:-1]
    for name in written:  # the call's own products, such as a download or a temporary file
        files.pop(name, None)


def encode(files: dict[str, Stamp]) -> bytes:
    data = marshal.dumps(files, 2)
    return _SIZE.pack(len(data)) + data


def changed_since(entry: memoryview) -> tuple[bytes, memoryview]:
    """Return today's stamps of an entry's files, or nothing if they are as they were, and the rest of the entry."""
    end = _SIZE.size + _SIZE.unpack_from(entry)[0]
    then = marshal.loads(entry[_SIZE.size : end])
    now = {name: _stamp(name) for name in then}
    return b"" if now == then else marshal.dumps(now, 2), entry[end:]
