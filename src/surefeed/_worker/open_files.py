"""Files that a fork shares with the training process: their offsets, their locks and their buffers."""

import contextlib
import errno
import functools
import gc
import io
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from surefeed._base import memory, system
from surefeed._base.system import is_locked
from surefeed._introspection import origins
from surefeed._worker import process

# The kernel takes about 15 ms to list all locks, in which it could be asked about this many single files.
_WORTH_LISTING_LOCKS = 200
_BINARY = {io.BufferedWriter, io.BufferedRandom}
_BUFFERED = {*_BINARY, io.TextIOWrapper}
# The Python objects over each file that is open for writing, by its descriptor and inode.
_writers: dict[tuple[int, int], list["weakref.ref[Any]"]] = {}


class OpenFile(NamedTuple):
    fd: int
    flags: int
    offset: int
    inode: int

    @property
    def reads(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_WRONLY

    @property
    def writes(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY


def list_files(statuses: dict[int, os.stat_result]) -> list[OpenFile]:
    """Regular files and folders, but for standard output and error."""
    import fcntl

    output = {(statuses[fd].st_dev, statuses[fd].st_ino) for fd in (1, 2) if fd in statuses}
    found, ours = [], memory.own_descriptors()
    for fd, status in statuses.items():
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if is_file and (status.st_dev, status.st_ino) not in output and fd not in ours:
            with contextlib.suppress(OSError):  # it has been closed meanwhile, or has no offset
                flags, offset = fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR)
                found.append(OpenFile(fd, flags, offset, status.st_ino))
    return found


def python_writers(files: list[OpenFile]) -> list[Any]:
    """Python's buffered objects over these files, outermost first. The heap is searched only for a new file."""
    wanted = {(file.fd, file.inode) for file in files if file.writes}
    if not wanted <= _writers.keys() or any(ref() is None for key in wanted for ref in _writers[key]):
        inodes = dict(wanted)
        _writers.clear()
        _writers.update({key: [] for key in wanted})
        for thing in [thing for thing in gc.get_objects() if type(thing) in _BUFFERED]:
            with contextlib.suppress(OSError, ValueError, AttributeError, KeyError):  # closed, or not over such a file
                _writers[thing.fileno(), inodes[thing.fileno()]].append(weakref.ref(thing))
    found = [thing for key in wanted for ref in _writers.get(key, ()) if (thing := ref())]
    return sorted(found, key=lambda thing: type(thing) is not io.TextIOWrapper)


def _path_of(fd: int) -> str:
    if system.abilities().procfs:
        return f"/proc/self/fd/{fd}"
    import psutil

    for file in psutil.Process().open_files():
        if file.fd == fd and os.path.samestat(os.stat(file.path), os.fstat(fd)):
            return str(file.path)
    raise FileNotFoundError(errno.ENOENT, "it has no path")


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
    """Open each readable file anew, under the same number. Returns complaints about those that can't be."""
    complaints = []
    for file in files:
        if file.reads:
            flags = file.flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_DIRECT", 0))
            try:
                if os.fstat(file.fd).st_ino != file.inode:
                    continue
                own = os.open(_path_of(file.fd), flags)
            except OSError as error:
                if error.errno != errno.EBADF:
                    complaints.append(f"descriptor {file.fd} ({error.strerror})")
                continue
            os.lseek(own, file.offset, os.SEEK_SET)
            os.dup2(own, file.fd, inheritable=os.get_inheritable(file.fd))
            os.close(own)
    return complaints


class SharedWriting:
    """Gives a file that is open for reading and writing the best of both offsets.

    A worker reads and seeks through an offset of its own. Until it has moved that offset, its writes go through
    the training process's, as under torch, so that the lines of a log follow each other.
    """

    def __init__(self, files: list[OpenFile]) -> None:
        """In the template, before the files are opened anew."""
        both = [file for file in files if file.reads and file.writes and not file.flags & os.O_APPEND]
        self._originals = {file.fd: (os.dup(file.fd), file) for file in both}

    def _target(self, fd: int) -> int:
        original, file = self._originals.get(fd, (fd, None))
        if file and os.lseek(fd, 0, os.SEEK_CUR) == file.offset and os.fstat(fd).st_ino == file.inode:
            return original
        self._originals.pop(fd, None)
        return fd

    def begin(self, writers: list[Any]) -> None:
        """In each worker."""
        if not self._originals:
            return
        stock_write, stock_seek = os.write, os.lseek

        def seek(fd: int, position: int, whence: int = os.SEEK_SET) -> int:
            if whence != os.SEEK_CUR:
                self._originals.pop(fd, None)
            return stock_seek(fd, position, whence)

        def write(fd: int, data: Any) -> int:
            return stock_write(self._target(fd), data)

        os.write, os.lseek = write, seek  # type: ignore[assignment]
        for raw in (each.raw for each in writers if type(each) is io.BufferedRandom and not each.closed):
            if type(raw) is io.FileIO and raw.fileno() in self._originals:
                vars(raw).update(
                    write=functools.partial(write, raw.fileno()), seek=functools.partial(seek, raw.fileno())
                )


def keep_locks(files: list[OpenFile]) -> None:
    """A lock belongs to the open file, not to its path. Send `flock` on a locked one to the original."""
    import fcntl

    candidates = [file for file in files if file.reads]
    if len(candidates) > _WORTH_LISTING_LOCKS:
        locked = system.locked_inodes()
        candidates = [file for file in candidates if file.inode in locked]
    originals = {file.fd: (os.dup(file.fd), file.inode) for file in candidates if is_locked(file.fd)}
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


def discard_inherited_output(files: list[OpenFile], writers: list[Any]) -> None:
    """Empty C's buffers, and what other threads put in Python's during the fork: the training process writes those.

    A file that now has an offset of its own is written for real. The same bytes land in the same place.
    """
    streams = [*writers, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    texts = [stream for stream in streams if type(stream) is io.TextIOWrapper]
    buffers = [each for each in (*writers, *(text.buffer for text in texts)) if type(each) in _BINARY]
    shared = [file.fd for file in files if file.writes and (not file.reads or file.flags & os.O_APPEND)]
    pipes = [fd for fd, status in system.open_descriptors().items() if stat.S_ISFIFO(status.st_mode)]
    with contextlib.ExitStack() as restore, open(os.devnull, "wb") as nowhere:
        for fd in {1, 2, *shared, *pipes}:
            with contextlib.suppress(OSError):  # it is closed, or its number is above the limit on descriptors
                kept, is_inheritable = os.dup(fd), os.get_inheritable(fd)
                restore.callback(os.close, kept)
                os.dup2(nowhere.fileno(), fd)
                restore.callback(os.dup2, kept, fd, is_inheritable)
        _reset(buffers)
        process.flush_files(texts)
        memory.libc().fflush(None)
    _reset(buffers)


def _reset(buffers: list[Any]) -> None:
    """Drops what a buffer holds, and its lock, which a thread that was not copied may have had."""
    for buffer in buffers:
        with contextlib.suppress(OSError, ValueError):  # it is closed
            buffer.__init__(buffer.raw)
