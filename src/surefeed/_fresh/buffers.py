"""Reduce arrays and tensors: one copy for each block of memory, and none for shared or mapped ones."""

import bisect
import contextlib
import gc
import mmap
import os
import re
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import system, torch_internals
from surefeed._base.errors import Unshippable
from surefeed._base.memory import SLAB_NAME, Mapping, address_of
from surefeed._fresh import rebuild
from surefeed._fresh.handles import FileIdentity, open_same_file
from surefeed._fresh.rebuild import Call
from surefeed._objects import tensors

# Which file, if any, an address is mapped from.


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
        """Search Python's own maps, where the system lists none. A shared map must never be copied."""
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
    """Return whether a private mapping still shows its file, with no page written over."""
    inside = False
    with open("/proc/self/smaps", errors="replace") as smaps:
        for line in smaps:
            first = line.partition(" ")[0]
            if not first.endswith(":"):
                inside = region.start <= int(first.partition("-")[0], 16) < region.end
            elif inside and first in ("Anonymous:", "Swap:") and int(line.split()[1]):
                return False
    return True


# The reducers of arrays and tensors.


def _bounds(array: np.ndarray) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    low = sum(reach for reach in reaches if reach < 0)
    return address_of(array) + low, sum(map(abs, reaches)) + array.itemsize


class BufferPacker:
    def __init__(self, sent: rebuild.SentDescriptors) -> None:
        self._sent = sent
        self._regions = Regions()
        self._blocks: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._files: dict[int, Any] = {}
        self.synced: list[torch.UntypedStorage] = []

    def forget_blocks(self) -> None:
        self._blocks.clear()
        self._storages.clear()

    def _block(self, owner: Any, address: int, size: int, on_heap: bool, culprit: Any) -> Any:
        """Return what unpickles as a buffer of these bytes. The same bytes give the same object."""
        if (address, size) not in self._blocks:
            region = None if on_heap else self._regions.find(address, size, owner)
            block = region and self._remap(region, address, size, culprit)
            block = block or Call(memoryview, tensors.PickleBuffer(tensors.array_at(owner, address, (size,))))
            self._blocks[address, size] = block, owner
        return self._blocks[address, size][0]

    def _remap(self, region: Region, address: int, size: int, culprit: Any) -> Any:
        live = region.shared and region.writable
        if region.start not in self._files:
            source = self._source(region, culprit)
            self._files[region.start] = source and Call(_map, source, region.offset, region.end - region.start, live)
        whole = self._files[region.start]
        return whole and Call(_part, whole, address - region.start, size)

    def _source(self, region: Region, culprit: Any) -> Any:
        """Return the file or descriptor to map again. None if the bytes must be copied instead."""
        live = region.shared and region.writable
        if live:
            self._sent.share(culprit, "shared memory")
        if not region.shared and not is_unchanged(region):
            return None
        if os.path.isfile(region.path):
            return FileIdentity.of(region.path, os.stat(region.path), self._sent.remote)
        if not self._sent.remote and (fd := self._regions.descriptor_of(region)) is not None:
            return self._sent.duplicate(fd, culprit, "shared memory")
        if live:
            raise Unshippable(culprit, "in anonymous shared memory, which only a fork inherits")
        return None

    def reduce_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
            return NotImplemented
        root = base = array
        while (base := getattr(base, "base", None)) is not None:  # type: ignore[assignment]
            root = base if isinstance(base, np.ndarray) else root
        if isinstance(root.base, torch.Tensor):
            storage = root.base.untyped_storage()
            address, size = storage.data_ptr(), storage.nbytes()
        else:
            address, size = _bounds(root)
        block = self._block(root, address, size, root.flags.owndata, array)
        layout = array.shape, array.dtype, address_of(array) - address, array.strides, array.flags.writeable
        if isinstance(array, np.memmap):
            return _memmap, (Call(_array, block, *layout), array.filename, array.offset, array.mode)
        return _array, (block, *layout)

    def _storage(self, storage: torch.UntypedStorage, culprit: Any) -> Any:
        identity = torch_internals.storage_identity(storage)
        if identity not in self._storages:
            self._storages[identity] = self._describe_storage(storage, culprit), storage
        return self._storages[identity][0]

    def _describe_storage(self, storage: torch.UntypedStorage, culprit: Any) -> Any:
        if storage.device.type != "cpu":
            raise Unshippable(
                culprit, f"on {storage.device}; keep the dataset's tensors on the CPU", needs_this_process=True
            )
        if not storage.nbytes():
            return Call(torch.UntypedStorage)
        if storage.is_shared() and (name := torch_internals.shared_name(storage)):
            self._sent.share(culprit, "a shared tensor")
            return Call(torch_internals.named_storage, *name)
        if storage.is_shared() and (fd := torch_internals.shared_descriptor(storage)) is not None:
            self._sent.share(culprit, "a shared tensor")
            return Call(
                torch_internals.shared_storage, self._sent.borrow(fd, storage, "a shared tensor"), storage.nbytes()
            )
        on_heap = storage.resizable() and not storage.is_shared()
        return Call(tensors.storage_over, self._block(storage, storage.data_ptr(), storage.nbytes(), on_heap, culprit))

    def sync_each_epoch(self, tensor: torch.Tensor) -> None:
        """Send a copy of a shared tensor that only changes between epochs, and refresh it then."""
        storage = tensor.untyped_storage()
        if torch_internals.storage_identity(storage) not in self._storages:
            copy = Call(
                _synced_storage, rebuild.RECEIVED, bytearray(tensors.storage_bytes(storage).data), len(self.synced)
            )
            self._storages[torch_internals.storage_identity(storage)] = copy, storage
            self.synced.append(storage)

    def reduce_storage(self, storage: Any) -> Any:
        if isinstance(storage, torch.TypedStorage):
            return torch_internals.typed, (self._storage(torch_internals.untyped(storage), storage), storage.dtype)
        return rebuild.same, (self._storage(storage, storage),)

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta:
            return NotImplemented
        if not tensor.is_cpu:
            raise Unshippable(
                tensor, f"on {tensor.device}; keep the dataset's tensors on the CPU", needs_this_process=True
            )
        if tensor.layout in tensors.SPARSE_LAYOUTS:
            return tensors.reduce_sparse(tensor)
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return NotImplemented
        if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor):
            return NotImplemented
        layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.requires_grad)
        return tensors.tensor_in, (self._storage(tensor.untyped_storage(), tensor), *layout)

    def reduce_mmap(self, mapped: mmap.mmap) -> Any:
        view = np.frombuffer(mapped, np.uint8)
        region = self._regions.find(address_of(view), view.size, mapped)
        del view
        source = region and self._source(region, mapped)
        if not region or not source:
            raise Unshippable(mapped, "a memory map with no file that holds its contents")
        access = mmap.ACCESS_READ if not region.writable else mmap.ACCESS_WRITE if region.shared else mmap.ACCESS_COPY
        return _mmap, (source, len(mapped), access, region.offset, mapped.tell())


def _open(source: Any, writable: bool) -> int:
    return os.dup(source) if isinstance(source, int) else open_same_file(source, os.O_RDWR if writable else os.O_RDONLY)


def _map(source: Any, offset: int, size: int, live: bool) -> np.ndarray:
    fd, lead = _open(source, live), offset % mmap.ALLOCATIONGRANULARITY
    try:
        return Mapping(fd, size + lead, shared=live, offset=offset - lead).array(lead)
    finally:
        os.close(fd)


def _mmap(source: Any, size: int, access: int, offset: int, position: int) -> mmap.mmap:
    fd = _open(source, access == mmap.ACCESS_WRITE)
    try:
        mapped = mmap.mmap(fd, size, access=access, offset=offset)
    finally:
        os.close(fd)
    mapped.seek(position)
    return mapped


def _part(whole: np.ndarray, offset: int, size: int) -> np.ndarray:
    return whole[offset : offset + size]


def _array(block: Any, shape: Any, dtype: np.dtype, offset: int, strides: Any, writable: bool) -> np.ndarray:
    array = np.ndarray(shape, dtype, block, offset, strides)
    array.flags.writeable = writable
    return array


def _memmap(array: np.ndarray, filename: Any, offset: Any, mode: Any) -> np.memmap:
    mapped = array.view(np.memmap)
    mapped.filename, mapped.offset, mapped.mode = filename, offset, mode
    return mapped


def _synced_storage(received: rebuild.Received, content: bytearray, number: int) -> torch.UntypedStorage:
    storage = torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()
    received.synced_storages.append((number, storage))
    return storage
