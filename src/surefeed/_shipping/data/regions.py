"""Which file, if any, an address is mapped from."""

import bisect
import contextlib
import gc
import mmap
import os
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from surefeed._base import system
from surefeed._base.memory import SLAB_NAME, address_of


class Region(NamedTuple):
    start: int
    end: int
    shared: bool
    writable: bool
    offset: int
    inode: int
    path: str
    fd: int | None = None


class Regions:
    """Reads the process's maps once, when first asked."""

    def __init__(self) -> None:
        self._lines: list[str] | None = None
        self._starts: list[int] = []
        self._shared_maps: list[Region] | None = None
        self._descriptors: dict[tuple[int, str], int] | None = None

    def find(self, address: int, size: int, owner: Any) -> Region | None:
        if not system.abilities().procfs:
            return _from_memmap(owner) or self._among_maps(address, size)
        if self._lines is None:
            with open("/proc/self/maps", errors="surrogateescape") as maps:
                self._lines = [line for line in maps if "/" in line]
            self._starts = [int(line[: line.index("-")], 16) for line in self._lines]
        at = bisect.bisect_right(self._starts, address) - 1
        if at < 0:
            return None
        region = _parse(self._lines[at])
        for line in self._lines[at + 1 :] if region.end < address + size else ():  # advice splits a mapping
            more = _parse(line)
            is_same_file = more.inode == region.inode and more.offset - more.start == region.offset - region.start
            if more.start != region.end or not is_same_file:
                break
            region = region._replace(end=more.end)
        return region if address + size <= region.end and SLAB_NAME not in region.path else None

    def _among_maps(self, address: int, size: int) -> Region | None:
        """Where the system lists no maps, Python's own are searched. A shared one must never be copied."""
        if self._shared_maps is None:
            self._shared_maps, things = [], gc.get_objects()
            block = getattr(sys.modules.get("multiprocessing.shared_memory"), "SharedMemory", ())
            blocks = {id(each._mmap): each._fd for each in things if issubclass(type(each), block)}
            for each in things:
                if type(each) is mmap.mmap and not each.closed and not re.search("ACCESS_(READ|COPY)", repr(each)):
                    view = np.frombuffer(each, np.uint8)
                    if view.flags.writeable:
                        start = address_of(view)
                        self._shared_maps.append(
                            Region(start, start + view.size, True, True, 0, 0, "", blocks.get(id(each)))
                        )
        return next((each for each in self._shared_maps if each.start <= address and address + size <= each.end), None)

    def descriptor_of(self, region: Region) -> int | None:
        if not system.abilities().procfs:
            return region.fd
        if self._descriptors is None:
            self._descriptors = {}
            for fd in system.open_descriptors():
                with contextlib.suppress(OSError):
                    self._descriptors[os.fstat(fd).st_ino, os.readlink(f"/proc/self/fd/{fd}")] = fd
        return self._descriptors.get((region.inode, region.path))


def _parse(line: str) -> Region:
    span, mode, offset, _, inode, path = line.rstrip("\n").split(None, 5)
    start, end = (int(part, 16) for part in span.split("-"))
    return Region(start, end, mode[3] == "s", mode[1] == "w", int(offset, 16), int(inode), path)


def _from_memmap(owner: Any) -> Region | None:
    if not isinstance(owner, np.memmap) or not owner.filename or owner.mode == "c":
        return None
    start, path = address_of(owner), os.fspath(owner.filename)
    return Region(start, start + owner.nbytes, True, owner.mode != "r", owner.offset, os.stat(path).st_ino, path)


def is_unchanged(region: Region) -> bool:
    """Whether a private mapping still shows its file, with no page written over."""
    inside = False
    with open("/proc/self/smaps", errors="replace") as smaps:
        for line in smaps:
            first = line.partition(" ")[0]
            if not first.endswith(":"):
                inside = region.start <= int(first.partition("-")[0], 16) < region.end
            elif inside and first in ("Anonymous:", "Swap:") and int(line.split()[1]):
                return False
    return True
