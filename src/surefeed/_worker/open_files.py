"""Files that a fork shares with the training process: their offsets, their locks and their buffers.

All of this runs in the child, which has one thread, so nothing can change between a look and what follows from it.
No process here writes anything but what the user's code has written in that process.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from surefeed._base import memory, system
from surefeed._base.system import is_locked
from surefeed._batches.status import WorkerStatus
from surefeed._objects import origins
from surefeed._worker import process

# The kernel takes about 15 ms to list all locks, in which it could be asked about this many single files.
_WORTH_LISTING_LOCKS = 200
_BINARY = {io.BufferedWriter, io.BufferedRandom}
WRITERS = (*_BINARY, io.TextIOWrapper)


class OpenFile(NamedTuple):
    fd: int
    flags: int
    offset: int
    inode: int


class OpenFiles(NamedTuple):
    read: list[OpenFile]
    maybe_logs: list[OpenFile]  # they can be read too, but writes at the present offset would follow each other
    written: list[int]  # the descriptors of all that can be written


def list_files(statuses: dict[int, os.stat_result]) -> OpenFiles:
    """Return the regular files and folders, but for standard output and error."""
    import fcntl

    output = {(statuses[fd].st_dev, statuses[fd].st_ino) for fd in (1, 2) if fd in statuses}
    found, ours = OpenFiles([], [], []), memory.inherited_descriptors()
    for fd, status in statuses.items():
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if not is_file or (status.st_dev, status.st_ino) in output or fd in ours:
            continue
        try:
            file = OpenFile(fd, fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR), status.st_ino)
        except OSError:  # it has no offset
            continue
        access = file.flags & os.O_ACCMODE
        if access != os.O_RDONLY:
            found.written.append(fd)
        if access == os.O_RDWR and not file.flags & os.O_APPEND and file.offset >= status.st_size:
            found.maybe_logs.append(file)
        elif access != os.O_WRONLY:
            found.read.append(file)
    return found


def writers_in(objects: Iterable[Any]) -> list[Any]:
    """Return the buffered files among these objects that are open for writing, outermost first."""
    found = [thing for thing in objects if type(thing) in WRITERS]
    texts = [thing for thing in found if type(thing) is io.TextIOWrapper and _is_writable(thing)]
    buffers = {id(each): each for each in (*found, *(text.buffer for text in texts)) if type(each) in _BINARY}
    return [*texts, *filter(_is_writable, buffers.values())]


def _is_writable(file: Any) -> bool:
    try:
        return bool(file.writable()) and not file.closed
    except (ValueError, OSError):  # it is closed or detached
        return False


def _paths_by_descriptor() -> dict[int, str]:
    """Return the paths of the open files, on a system that has no /proc."""
    import psutil

    return {file.fd: file.path for file in psutil.Process().open_files()}


@contextlib.contextmanager
def highest_limit() -> Iterator[None]:
    """Lift the soft limit on descriptors for a moment. The program may have lowered it below one that it holds."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses a limit of infinity
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def take_own_offsets(files: list[OpenFile]) -> list[str]:
    """Open each file anew, under the same number. Returns complaints about those that can't be."""
    kept_flags = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_DIRECT", 0)
    paths = None if system.abilities().procfs or not files else _paths_by_descriptor()
    complaints = []
    for fd, flags, offset, inode in files:
        try:
            if os.fstat(fd).st_ino != inode:  # a library's fork handler has put another file there
                continue
            if paths is not None and not os.path.samestat(os.stat(paths.get(fd, "")), os.fstat(fd)):
                raise FileNotFoundError(errno.ENOENT, "it has no path")
            own = os.open(f"/proc/self/fd/{fd}" if paths is None else paths[fd], flags & kept_flags)
        except OSError as error:
            if error.errno != errno.EBADF:
                complaints.append(f"descriptor {fd} ({error.strerror})")
            continue
        if offset:
            os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, fd, inheritable=os.get_inheritable(fd))
        os.close(own)
    return complaints


class OwnOffsetOnFirstRead:
    """For files that may be logs. They keep the shared offset, as under torch, until this worker seeks or reads.

    So the lines of a log follow each other, and workers that read a file do not move each other's offset.
    """

    def __init__(self, files: list[OpenFile], writers: list[Any]) -> None:
        self._files = {file.fd: file for file in files}
        if not files:
            return
        self._seek, read = os.lseek, os.read
        os.lseek = self._lseek  # type: ignore[assignment]
        os.read = lambda fd, size: self._read(read, fd, size)  # type: ignore[assignment]
        for raw in (each.raw for each in writers if type(each) is io.BufferedRandom):
            if type(raw) is io.FileIO and (fd := raw.fileno()) in self._files:
                vars(raw)["seek"] = functools.partial(self._lseek, fd)
                for name in ("read", "readinto", "readall"):
                    method = getattr(raw, name)
                    vars(raw)[name] = functools.partial(self._read, lambda _, *more, call=method: call(*more), fd)

    def _take(self, fd: int) -> None:
        if file := self._files.pop(fd, None):
            with highest_limit():
                take_own_offsets([file])

    def _lseek(self, fd: int, position: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_SET or position:
            self._take(fd)
        return self._seek(fd, position, whence)

    def _read(self, read: Callable[..., Any], fd: int, *arguments: Any) -> Any:
        self._take(fd)
        return read(fd, *arguments)


def keep_locks(files: list[OpenFile]) -> None:
    """Send `flock` on a locked file to the original, as a lock belongs to the open file and not to its path."""
    import fcntl

    if len(files) > _WORTH_LISTING_LOCKS:
        locked = system.locked_inodes()
        files = [file for file in files if file.inode in locked]
    originals = {file.fd: (os.dup(file.fd), file.inode) for file in files if is_locked(file.fd)}
    if not originals:
        return
    stock = fcntl.flock

    def flock(file: Any, operation: int) -> None:
        fd = file if isinstance(file, int) else file.fileno()
        original, inode = originals.get(fd, (fd, None))
        stock(original if inode == os.fstat(fd).st_ino else fd, operation)

    for values in map(origins.namespace_of, list(sys.modules.values())):
        if values.get("flock") is stock:
            values["flock"] = flock


def discard_inherited_output(statuses: dict[int, os.stat_result], written: list[int], writers: list[Any]) -> None:
    """Empty C's buffers and those of these Python files. The training process writes what they held."""
    writers = writers_in([*writers, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    buffers = [each for each in writers if type(each) in _BINARY]
    targets = {1, 2, *written}
    targets |= {fd for fd, status in statuses.items() if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)}
    with contextlib.ExitStack() as restore, open(os.devnull, "r+b") as nowhere:
        for fd in targets:
            with contextlib.suppress(OSError):  # it is closed, or its number is above the limit on descriptors
                kept, is_inheritable = os.dup(fd), os.get_inheritable(fd)
                restore.callback(os.close, kept)
                os.dup2(nowhere.fileno(), fd)
                restore.callback(os.dup2, kept, fd, is_inheritable)
        _reset(buffers)
        process.flush_files(each for each in writers if type(each) is io.TextIOWrapper)
        memory.libc().fflush(None)
    _reset(buffers)


def _reset(buffers: list[Any]) -> None:
    """Drop what each buffer holds, and its lock, which a thread that was not copied may have had."""
    for buffer in buffers:
        with contextlib.suppress(OSError, ValueError):  # it is closed
            buffer.__init__(buffer.raw)


# Note which file a worker is writing. If the worker dies, that file is cut short, and must not be read as whole.
#
# Nothing outside a process can tell a file that was closed from one that its death has closed, so `open` is wrapped.
# Files that compiled code opens are not seen.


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
        """Forget the files that stay open beyond their batch. Those are logs, of which no sample is made."""
        if self._paths:
            self._paths.clear()
            self._status.note_writing(b"")

    def __reduce__(self) -> str:
        return "open"
