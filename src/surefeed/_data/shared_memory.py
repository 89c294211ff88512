"""Memory that every worker of a dataset maps, however it was started."""

import array
import collections
import errno
import mmap
import os
import pickle
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from surefeed._base import memory, processes, system
from surefeed._base.errors import add_note
from surefeed._base.system import megabytes
from surefeed._objects.pickler import ValueCodec

# A file's memory is freed only with its last part. So parts share a file only where descriptors would run out.
_MOST_OWN_FILES, _PARTS_OF_A_FILE = 128, 64


class _File:
    """A nameless file. A process has one descriptor for it, as closing a second would give up its locks."""

    def __init__(self, descriptor: memory.Descriptor, made_in: int | None) -> None:
        self.descriptor, self.made_in = descriptor, made_in
        self.size = self.parts = 0
        self.inode = os.fstat(descriptor.fd).st_ino
        _files[self.inode] = self

    def __reduce__(self) -> Any:
        import multiprocessing.reduction

        return _attach, (multiprocessing.reduction.DupFd(self.descriptor.fd),)  # for torch's spawned workers


_files: "weakref.WeakValueDictionary[int, _File]" = weakref.WeakValueDictionary()  # by inode


def _attach(sent: Any) -> _File:
    fd = sent if isinstance(sent, int) else sent.detach()
    known = _files.get(os.fstat(fd).st_ino)
    return known or _File(memory.Descriptor(os.dup(fd) if isinstance(sent, int) else fd, inherited=True), None)


def _allocate(name: str, size: int) -> tuple[_File, int]:
    """Return a file, and the offset of `size` new bytes in it."""
    with processes.lock:
        crowded = list(_files.values()) if len(_files) >= _MOST_OWN_FILES else []
        file = crowded[-1] if crowded else None
        if file is None or file.made_in != os.getpid() or file.parts == _PARTS_OF_A_FILE:
            file = _File(memory.shared_file(name, inherited=True), os.getpid())
        offset = -(-file.size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(file.descriptor.fd, offset + size)
        file.size, file.parts = offset + size, file.parts + 1
        return file, offset


class SharedFile:
    """`bytes` is its contents. A plain pickle, or another machine, gets a copy, or an empty one if it `is_cache`."""

    __surefeed_opaque__ = True

    def __init__(self, name: str, size: int, is_cache: bool, place: tuple[_File, int] | None = None) -> None:
        self._name, self._size, self._is_cache = name, size, is_cache
        self.made_in = None if place else os.getpid()
        self.file: memory.Descriptor | None = None
        if not system.abilities().passes_descriptors:
            self.bytes: np.ndarray = np.zeros(size, np.uint8)
            return
        self._whole, self.offset = place or _allocate(name, max(size, 1))
        self.file = self._whole.descriptor
        self.bytes = memory.Mapping(self.file.fd, max(size, 1), offset=self.offset).array(0, size)

    def reserve(self, offset: int, size: int) -> bool:
        """Reserve memory for these bytes, and say whether there was enough. Writing could else end in SIGBUS."""
        try:
            if self.file and size:
                memory.reserve(self.file.fd, self.offset + offset, size)
        except OSError:
            return False
        return True

    def write(self, offset: int, parts: Sequence[bytes | bytearray]) -> bool:
        """Write the parts, and say whether there was memory for them. The descriptor takes no page faults."""
        for part in parts:
            try:
                if self.file:
                    memory.write_at(self.file.fd, part, self.offset + offset)
                else:
                    self.bytes.data[offset : offset + len(part)] = part
            except OSError:
                return False
            offset += len(part)
        return True

    def _copy(self) -> Any:
        return _filled, (self._name, self._size, self._is_cache, None if self._is_cache else self.bytes.tobytes())

    def __reduce__(self) -> Any:
        import multiprocessing.context

        if self.file and multiprocessing.context.get_spawning_popen():
            return SharedFile, (self._name, self._size, self._is_cache, (self._whole, self.offset))
        return self._copy()

    def __surefeed_reduce__(self, sent: Any) -> Any:
        if sent.remote or not self.file:
            return self._copy()
        return _attach_part, (self._name, self._size, self._is_cache, sent.send(self.file.fd, self), self.offset)


def _filled(name: str, size: int, is_cache: bool, contents: bytes | None) -> SharedFile:
    file = SharedFile(name, size, is_cache=is_cache)
    if contents and not file.write(0, [contents]):
        raise MemoryError(f"There is no shared memory for {system.megabytes(size)} of {name}.")
    return file


def _attach_part(name: str, size: int, is_cache: bool, fd: int, offset: int) -> SharedFile:
    return SharedFile(name, size, is_cache, (_attach(fd), offset))


# Locks on single bytes of a shared file. The system frees them when their holder dies.


class ByteLocks:
    """Byte 0 guards the file's tables. Take it as `with locks.threads, locks:`.

    Ctrl-C can fall within an `__exit__` that is written in Python. So the threads' lock stands in the `with` itself,
    and a byte that was left locked is freed at this process's next use, or before it forks.
    """

    __surefeed_opaque__ = True

    def __init__(self, shared: SharedFile) -> None:
        self._shared = shared
        self.abandon()
        processes.abandon_in_child(self)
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
        """Lock a byte without waiting. Return False if another process has it."""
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


# SharedList: a list that workers read without each getting a copy.

T = TypeVar("T")
_BLOCK_BYTES = 1 << 24


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, kept once for all workers, forked or fresh.

    Reading a Python object changes its reference count, so a forked worker copies every page of
    records that it reads. Here the items are pickled into shared memory, and each read makes a new
    object, which the caller may change freely.

    Args:
        items: Any iterable. It is read once.
    """

    __surefeed_opaque__ = __surefeed_table__ = True

    def __init__(self, items: Iterable[T]) -> None:
        self._codec = ValueCodec()
        blocks, ends = collections.deque([bytearray()]), array.array("q", [0])
        for index, item in enumerate(items):
            try:
                data = self._codec.dumps(item)
            except Exception as error:  # passed on, with the item's place
                add_note(error, f"Raised while pickling item {index} for a SharedList.")
                raise
            if len(blocks[-1]) > _BLOCK_BYTES:
                blocks.append(bytearray())
            blocks[-1] += data
            ends.append(ends[-1] + len(data))
        blocks.appendleft(bytearray(ends))
        self._length = len(ends) - 1
        self._file, start = SharedFile("surefeed-list", sum(map(len, blocks)), is_cache=False), 0
        while blocks:  # one at a time, so that it is never all there twice
            block = blocks.popleft()
            if not self._file.write(start, [block]):
                raise MemoryError(f"There is no shared memory for a SharedList of {megabytes(ends[-1])}.")

            start += len(block)
        self._open()

    def _open(self) -> None:
        whole, split = self._file.bytes.data, 8 * (self._length + 1)
        self._ends, self._data = whole[:split].cast("q"), whole[split:]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_ends", "_data")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """Return an item, or a list of items for a slice."""
        try:
            at = range(self._length)[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for a SharedList of length {self._length}") from None
        except TypeError:
            raise TypeError(f"SharedList indices must be integers or slices, not {type(index).__name__}") from None
        if isinstance(at, range):
            return [self[each] for each in at]
        return pickle.loads(self._data[self._ends[at] : self._ends[at + 1]])

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items, {megabytes(len(self._data))}>"
