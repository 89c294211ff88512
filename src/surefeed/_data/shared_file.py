"""A nameless file that every worker of a dataset maps, however it was started."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefeed._base import memory, system


class SharedFile:
    """`bytes` is its contents. A plain pickle, or another machine, gets a copy, or an empty one if it `is_cache`."""

    __surefeed_opaque__ = True

    def __init__(self, name: str, size: int, *, is_cache: bool, fd: int | None = None) -> None:
        self._name, self._size, self._is_cache = name, size, is_cache
        self.made_in = os.getpid() if fd is None else None
        self.file: memory.Descriptor | None = None
        if not system.abilities().passes_descriptors:
            self.bytes: np.ndarray = np.zeros(size, np.uint8)
            return
        self.file = (
            memory.shared_file(name, max(size, 1), inherited=True)
            if fd is None
            else memory.Descriptor(fd, inherited=True)
        )
        self.bytes = memory.Mapping(self.file.fd, max(size, 1)).array(0, size)

    def reserve(self, offset: int, size: int) -> bool:
        """False if there is no memory for these bytes. Without this, writing them could end in SIGBUS."""
        try:
            if self.file and size:
                memory.reserve(self.file.fd, offset, size)
        except OSError:
            return False
        return True

    def write(self, offset: int, parts: Sequence[bytes | bytearray]) -> bool:
        """False if there is no memory for them. Through the descriptor, as that takes no page faults."""
        for part in parts:
            try:
                if self.file:
                    memory.write_at(self.file.fd, part, offset)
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
        import multiprocessing.reduction

        if self.file and multiprocessing.context.get_spawning_popen():  # for torch's spawned workers
            return _attach, (self._name, self._size, self._is_cache, multiprocessing.reduction.DupFd(self.file.fd))
        return self._copy()

    def __surefeed_reduce__(self, sent: Any) -> Any:
        if sent.remote or not self.file:
            return self._copy()
        return _attach, (self._name, self._size, self._is_cache, sent.send(self.file.fd, self))


def _filled(name: str, size: int, is_cache: bool, contents: bytes | None) -> SharedFile:
    file = SharedFile(name, size, is_cache=is_cache)
    if contents and not file.write(0, [contents]):
        raise MemoryError(f"There is no shared memory for {system.megabytes(size)} of {name}.")
    return file


def _attach(name: str, size: int, is_cache: bool, fd: Any) -> SharedFile:
    return SharedFile(name, size, is_cache=is_cache, fd=os.dup(fd) if isinstance(fd, int) else fd.detach())
