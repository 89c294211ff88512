"""Open files: those that read are reopened at their position, those that write keep their descriptor."""

import codecs
import contextlib
import gc
import io
import os
import stat
import sys
from typing import Any, NamedTuple

from surefeed._base import system
from surefeed._shipping import descriptors
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable


class FileIdentity(NamedTuple):
    """On another machine, only the size can tell that a path is the same file."""

    path: str
    inode: tuple[int, int] | None
    size: int

    @classmethod
    def of(cls, path: Any, status: os.stat_result, remote: bool) -> "FileIdentity":
        return cls(
            os.path.abspath(os.fsdecode(path)), None if remote else (status.st_dev, status.st_ino), status.st_size
        )

    def check(self, status: os.stat_result | None = None) -> str:
        status = status or os.stat(self.path)
        if (status.st_dev, status.st_ino) != self.inode if self.inode else status.st_size != self.size:
            raise OSError(f"{self.path} is not the file that the training process has open")
        return self.path


def open_same_file(identity: FileIdentity, flags: int) -> int:
    fd = os.open(identity.path, flags)
    identity.check(os.fstat(fd))
    return fd


def identify(fd: int, name: Any, remote: bool) -> FileIdentity | None:
    """The path that leads to an open file today, if any does."""
    status = os.fstat(fd)
    for path in (f"/proc/self/fd/{fd}", name):
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.realpath(path)
            if not path.startswith(("/proc/", "/dev/fd/")) and os.path.samestat(os.stat(path), status):
                return FileIdentity.of(path, status, remote)
    return None


def reduce_file(file: Any, packer: Packing) -> Any:
    """For FileIO, the buffered classes and TextIOWrapper. Each layer is reduced to the one below."""
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if file.closed:
        return _closed, (getattr(file, "name", None),)
    packer.sent.note_reopening()
    if isinstance(file, io.FileIO):
        return _reduce_raw(file, packer)
    if file.writable():
        file.flush()
    if isinstance(file, io.TextIOWrapper):
        return _reduce_text(file)
    position = file.tell() if file.readable() and file.seekable() else None
    if file.readable() and position is None:
        raise Unshippable(file, "a pipe or device that only one reader can use", needs_this_process=True)
    return _buffered, (descriptors.RECEIVED, type(file), file.raw, position)


def _reduce_raw(file: io.FileIO, packer: Packing) -> Any:
    fd, name = file.fileno(), getattr(file, "name", None)
    if not file.readable():
        return _raw, (packer.sent.duplicate(fd, file, "a file open for writing"), file.mode, name, None)
    if stat.S_ISFIFO(os.fstat(fd).st_mode) or not file.seekable():
        raise Unshippable(file, "a pipe or device that only one reader can use", needs_this_process=True)
    if system.is_locked(fd):
        raise Unshippable(file, "a file that this process has locked, and a reopened one would not own the lock")
    if file.writable():
        packer.sent.share(file, "a file open for writing")
    identity = identify(fd, name, packer.sent.remote)
    if identity is None and not system.abilities().procfs:
        raise Unshippable(file, "an open file that has no path", needs_this_process=True)
    return _raw, (
        identity or packer.sent.duplicate(fd, file, "an open file that has no path"),
        file.mode,
        name,
        file.tell(),
    )


def _raw(source: Any, mode: str, name: Any, position: int | None) -> io.FileIO:
    flags = (os.O_RDWR if "+" in mode else os.O_RDONLY) | (os.O_APPEND if "a" in mode else 0)
    if position is None:
        fd = os.dup(source)
    elif isinstance(source, int):
        fd = os.open(f"/proc/self/fd/{source}", flags)  # a dup would share the offset
    else:
        fd = open_same_file(source, flags)
    file = io.FileIO(fd, mode)
    file.name = name
    if position is not None:
        file.seek(position)
    return file


def _buffered(received: descriptors.Received, kind: type, raw: Any, position: int | None) -> Any:
    file = kind(raw)
    if position is not None:
        file.seek(position)
    if file.writable():
        received.open_for_writing.append(file)
    return file


def _reduce_text(file: io.TextIOWrapper) -> Any:
    try:
        position = file.tell() if file.readable() else None
    except OSError:
        reason = "a text file in the middle of a `for` loop or `next()`, whose position Python won't tell"
        raise Unshippable(file, f"{reason}; use readline()") from None
    options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    options |= {"line_buffering": file.line_buffering, "write_through": file.write_through}  # type: ignore[dict-item]
    return _text, (descriptors.RECEIVED, file.buffer, options, getattr(file, "mode", None), position)


def _newline(file: io.TextIOWrapper) -> str | None:
    """The `newline` argument, which has no attribute. It follows the encoding among the file's parts."""
    strings = [part for part in gc.get_referents(file) if type(part) is str]
    return strings[1] if len(strings) > 2 and strings[1] in ("", "\n", "\r", "\r\n") else None


def _text(
    received: descriptors.Received, buffer: Any, options: dict[str, Any], mode: str | None, position: int | None
) -> io.TextIOWrapper:
    file = io.TextIOWrapper(buffer, **options)
    if mode is not None:
        file.mode = mode  # type: ignore[misc]
    if position is not None:
        if codecs.lookup(file.encoding).name in ("utf-16", "utf-32"):
            file.seek(0)
            file.read(1)  # learn the byte order
        file.seek(position)
    if file.writable():
        received.open_for_writing.append(file)
    return file


def _closed(name: Any) -> io.FileIO:
    with io.FileIO(os.devnull) as file:
        file.name = name
    return file


def existing_file(path: str, culprit: Any, packer: Packing) -> FileIdentity:
    if not os.path.exists(path):
        raise Unshippable(culprit, f"a handle of {path!r}, which is no longer found")
    packer.sent.note_reopening()
    return FileIdentity.of(path, os.stat(path), packer.sent.remote)
