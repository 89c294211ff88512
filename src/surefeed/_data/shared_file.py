"""Memory that every worker of a dataset maps, however it was started."""

import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefeed._base import forking, memory, system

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
    with forking.lock:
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
        """False if there is no memory for these bytes. Without this, writing them could end in SIGBUS."""
        try:
            if self.file and size:
                memory.reserve(self.file.fd, self.offset + offset, size)
        except OSError:
            return False
        return True

    def write(self, offset: int, parts: Sequence[bytes | bytearray]) -> bool:
        """False if there is no memory for them. Through the descriptor, as that takes no page faults."""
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
