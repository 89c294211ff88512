"""Descriptors, nameless shared files and their mappings, each with one owner."""

import ctypes
import errno
import functools
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from surefeed._base import processes, system

SLAB_NAME = "surefeed-slab"


class Descriptor:
    """Owns a file descriptor. A forked child closes its copy, unless it is `inherited`."""

    def __init__(self, fd: int, *, inherited: bool = False) -> None:
        self.fd = fd
        if inherited:
            _inherited.add(self)
        else:
            processes.abandon_in_child(self)

    def fileno(self) -> int:
        return self.fd

    def close(self, _close: Any = os.close) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    abandon = __del__ = close


_inherited: "weakref.WeakSet[Descriptor]" = weakref.WeakSet()


def inherited_descriptors() -> set[int]:
    """In a fork, return the inherited descriptors that are surefeed's, and not the program's."""
    return {each.fd for each in _inherited}


def above_standard(fd: int) -> int:
    """Move a descriptor above 2. A program that has closed a standard stream must not print into it."""
    if fd > 2 or os.name == "nt":
        return fd
    import fcntl

    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return int(moved)


def pipe() -> tuple[Descriptor, Descriptor]:
    with processes.lock:
        read, write = map(above_standard, os.pipe())
        return Descriptor(read), Descriptor(write)


def shared_file(name: str, size: int = 0, *, inherited: bool = False) -> Descriptor:
    """Return a file with no path, so that it goes with its last user and needs no room in /dev/shm."""
    with processes.lock:
        fd = _memfd(name)
        if fd is None:
            with tempfile.TemporaryFile(prefix=name) as file:
                fd = os.dup(file.fileno())
        owner = Descriptor(above_standard(fd), inherited=inherited)
    os.ftruncate(owner.fd, size)
    return owner


def _memfd(name: str) -> int | None:
    """Return a new memory file, or None where the C library lacks the call or a sandbox refuses it."""
    if not system.abilities().linux_calls:
        return None
    try:
        if hasattr(os, "memfd_create"):
            return os.memfd_create(name)
        # Some builds of Python, such as conda's, were compiled against a C library that had none.
        if (fd := libc().memfd_create(name.encode(), 1)) < 0:  # MFD_CLOEXEC
            raise _last_error()
        return int(fd)
    except AttributeError:
        return None
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL):
            return None
        raise


def reserve(fd: int, offset: int, size: int) -> None:
    """Claim pages now, where failure is an OSError, and not at first touch, where it is SIGBUS."""
    if system.abilities().linux_calls:
        os.posix_fallocate(fd, offset, size)
    else:
        write_at(fd, bytes(size), offset)


def write_at(fd: int, data: Any, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest[: 1 << 30], offset)
        rest, offset = rest[written:], offset + written


@functools.cache
def libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = pointer
    library.mmap.argtypes = (pointer, size, integer, integer, integer, ctypes.c_int64)
    library.munmap.argtypes = (pointer, size)
    if system.abilities().linux_calls:
        library.mremap.restype = pointer
        library.mremap.argtypes = (pointer, size, size, integer, pointer)
    library.madvise.argtypes = library.msync.argtypes = (pointer, size, integer)
    return library


def is_mapped(address: int) -> bool:
    return bool(libc().msync(address - address % mmap.PAGESIZE, 1, 1) == 0)  # MS_ASYNC, which only checks


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class View:
    """Bytes of a mapping. The array from `numpy.asarray(view)` keeps the view, and so the mapping."""

    __slots__ = ("__array_interface__", "mapping")

    def __init__(self, mapping: "Mapping", offset: int, size: int) -> None:
        self.mapping = mapping
        self.__array_interface__ = {
            "data": (mapping.address + offset, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


class Mapping:
    """A mapped file. Unlike `mmap.mmap`, it keeps no descriptor."""

    address = 0

    def __init__(self, fd: int, size: int, *, shared: bool = True, offset: int = 0, populate: bool = False):
        flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _NO_RESERVE
        if fd < 0:
            flags |= mmap.MAP_ANON
        if populate and system.abilities().linux_calls:
            flags |= getattr(mmap, "MAP_POPULATE", 0)
        self._unmap = libc().munmap
        address = libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == ctypes.c_void_p(-1).value:
            raise _last_error()
        self.address, self.size = address, size

    def array(self, offset: int = 0, size: int | None = None) -> np.ndarray:
        return np.asarray(View(self, offset, self.size - offset if size is None else size))

    def replace_by(self, other: "Mapping") -> None:
        """Move another mapping of the same size to this one's address. It needs Linux."""
        if libc().mremap(other.address, self.size, self.size, 3, self.address) != self.address:  # MAYMOVE | FIXED
            raise _last_error()
        other.address = 0

    def discard_pages(self) -> None:
        """Give the memory back, whoever else still maps it."""
        if system.abilities().linux_calls:
            libc().madvise(self.address, self.size, mmap.MADV_REMOVE)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


# Without it, Linux refuses a private map of a file that is larger than memory.
_NO_RESERVE = 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
