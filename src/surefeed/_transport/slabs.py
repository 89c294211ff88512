"""Slabs are the shared memory that a batch's large buffers travel in. Both ends of that journey are here."""

import collections
import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from surefeed._base import memory, processes, system
from surefeed._base.memory import Mapping, View
from surefeed._batches.collate import LARGE_BYTES, is_ordinary
from surefeed._objects import samples, tensors
from surefeed._objects.pickler import WirePickler
from surefeed._objects.tensors import PickleBuffer
from surefeed._transport.messages import NewSlab, SlabsDropped

# A worker's slabs: the shared memory that large buffers travel in.
#
# Invariants:
# - A slab is used again only when the worker has no view of it, and the training process, if it was
#   sent there, has released it. So a batch that anyone keeps is never overwritten.
# - Its pages are reserved when it is made: running short is an OSError here, never a SIGBUS.
# - Its descriptor is sent once and closed, so slabs cost no descriptors.
# - It holds one large buffer, or those of one field of a batch, and is at most half as large again.

_MAX_PER_BATCH = 16
_IDLE_BATCHES = 32
_ALIGNMENT = 64


class _Slab:
    __slots__ = ("lent", "mapping", "number", "used_at", "viewed")

    def __init__(self, number: int, mapping: Mapping) -> None:
        self.number, self.mapping = number, mapping
        self.viewed = self.lent = False
        self.used_at = 0


class _OwnView(View):
    __slots__ = ("dropped", "slab")
    dropped: "collections.deque[_Slab]"
    slab: _Slab

    def __del__(self) -> None:
        self.dropped.append(self.slab)


class Slabs:
    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._thread: int | None = threading.get_ident()
        self._all: dict[int, _Slab] = {}
        self._free: list[_Slab] = []
        self._current: list[_Slab] = []  # allocated for the batch in the making
        self._unviewed: collections.deque[_Slab] = collections.deque()
        self._numbers = self._batches = 0
        processes.abandon_in_child(self)

    def abandon(self) -> None:
        self._thread = None

    def allocate(self, size: int) -> np.ndarray | None:
        """Return shared bytes, or None where the caller should use ordinary memory."""
        if threading.get_ident() != self._thread or len(self._current) >= _MAX_PER_BATCH:
            return None
        return self._allocate(size)

    def _collect(self) -> None:
        while self._unviewed:
            slab = self._unviewed.popleft()
            slab.viewed = False
            self._free_if_unused(slab)

    def _allocate(self, size: int) -> np.ndarray | None:
        self._collect()
        for slab in reversed(self._free):  # the latest used is the likeliest to be in the cache
            if size <= slab.mapping.size <= size + size // 2:
                self._free.remove(slab)
                break
        else:
            try:
                slab = self._create(size)
            except OSError:
                return None
        slab.viewed, slab.used_at = True, self._batches
        self._current.append(slab)
        view = _OwnView(slab.mapping, 0, size)
        view.slab, view.dropped = slab, self._unviewed
        return np.asarray(view)

    def _create(self, size: int) -> _Slab:
        if any(slab.mapping.size < size for slab in self._free):  # sizes vary: leave room, and drop one
            self._drop([min(self._free, key=lambda slab: slab.mapping.size)])
            size += size // 4
        file = memory.shared_file(memory.SLAB_NAME, size)
        memory.reserve(file.fd, 0, size)
        self._numbers += 1
        slab = self._all[self._numbers] = _Slab(self._numbers, Mapping(file.fd, size, populate=True))
        self._send(NewSlab(slab.number, size), [file.fd])
        file.close()
        return slab

    def lend(
        self, buffers: list[np.ndarray], find_fields: Callable[[], dict[int, Any]]
    ) -> list[tuple[int, int, int]] | None:
        """Return (slab, offset, size) for each buffer of contiguous bytes. One that is in no slab is copied.

        None if there is no shared memory to be had. `find_fields` gives the field of the batch for each address.
        """
        places: list[Any] = [self._find(buffer) for buffer in buffers]
        views = []  # keeps these slabs from being allocated twice
        strays = [i for i, place in enumerate(places) if place is None]
        room = max(_MAX_PER_BATCH - len(self._current), 1) - 1
        groups = [[i] for i in strays]
        if len(groups) > room + 1:  # a loop that keeps one field must not keep the others' memory with it
            fields, by_field = find_fields(), collections.defaultdict(list)
            for i in strays:
                by_field[fields.get(memory.address_of(buffers[i]))].append(i)
            groups = list(by_field.values())
            room = max(room, min(len(groups), _MAX_PER_BATCH) - 1)
        for group in filter(None, [*groups[:room], [i for rest in groups[room:] for i in rest]]):
            sizes = [-(-buffers[i].size // _ALIGNMENT) * _ALIGNMENT for i in group]
            view = self._allocate(sum(sizes))
            if view is None:
                return None
            views.append(view)
            offset = 0
            for i, size in zip(group, sizes):
                view[offset : offset + buffers[i].size] = buffers[i]
                places[i] = self._current[-1].number, offset, buffers[i].size
                offset += size
        for number, _, _ in places:
            self._all[number].lent = True
        return places

    def _find(self, buffer: np.ndarray) -> tuple[int, int, int] | None:
        address = memory.address_of(buffer)
        for slab in self._current:
            offset = address - slab.mapping.address
            if 0 <= offset < slab.mapping.size <= 3 * buffer.size and slab.number in self._all:
                return slab.number, offset, buffer.size
        return None

    def end_batch(self) -> None:
        self._batches += 1
        self._current.clear()
        if self._unviewed:
            self._collect()
        if self._free and self._batches - self._free[0].used_at > _IDLE_BATCHES:
            self._drop(self._free[:1])

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            if number < 0:
                self._all.pop(-number, None)
            elif slab := self._all.get(number):
                slab.lent, slab.used_at = False, self._batches
                self._free_if_unused(slab)

    def _free_if_unused(self, slab: _Slab) -> None:
        if not slab.viewed and not slab.lent and slab.number in self._all:
            self._free.append(slab)

    def forget_lent(self) -> None:
        self._all = {number: slab for number, slab in self._all.items() if not slab.lent}

    def drop_free(self) -> None:
        self._drop(list(self._free))

    def _drop(self, slabs: list[_Slab]) -> None:
        for slab in slabs:
            self._free.remove(slab)
            del self._all[slab.number]
            slab.mapping.discard_pages()  # the training process may not read its channel for a while
        if slabs:
            self._send(SlabsDropped([slab.number for slab in slabs]))


# The training process's hold on one worker's slabs.
#
# Invariants:
# - A slab is released when the last view of it has been freed, and never before.
# - One that had views when the process forked is retired instead, as the child may still read it.
# - The training process never changes a mapping. Only a forked template swaps it, for its own copy-on-write twin.
# - A view keeps its mapping, so it outlives the worker, the loader and this object.

# Linux allows a process 65,530 maps. Past this many, batches are copied to ordinary memory.
_MAX_LEASES = 16_384
_WORTH_A_MESSAGE_BYTES = 2 << 20  # the release of a smaller slab goes with the next request


class _MappedSlab(Mapping):
    twin: Mapping | None = None  # the same memory, mapped copy-on-write. Unused, it costs only addresses.


_held: dict[int, _MappedSlab] = {}  # by the id of each lease


class _Lease(View):
    __slots__ = ("ended", "forks", "number")
    forks: int
    number: int
    ended: "collections.deque[int]"

    def __del__(self, held: Any = _held, fork: Any = processes) -> None:
        held.pop(id(self), None)
        self.ended.append(self.number if self.forks == fork.forks else -self.number)


class Leases:
    def __init__(self) -> None:
        self._mappings: dict[int, _MappedSlab] = {}
        self._lent: set[int] = set()
        self._ended: collections.deque[int] = collections.deque()  # any thread may free a batch

    def add(self, number: int, size: int, fd: int) -> None:
        try:
            self._mappings[number] = slab = _MappedSlab(fd, size)
            with contextlib.suppress(OSError):  # without it, a fork shares the batch, as under torch
                slab.twin = Mapping(fd, size, shared=False) if system.abilities().linux_calls else None
        except OSError as error:
            raise MemoryError(
                f"Can't map a batch of {size} bytes ({error.strerror}). Keep fewer batches, or raise "
                "the limit on address space (`ulimit -v`) or on maps (vm.max_map_count)."
            ) from None
        finally:
            os.close(fd)

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self._mappings.pop(number, None)

    def views(self, places: list[tuple[int, int, int]]) -> list[np.ndarray]:
        wholes: dict[int, np.ndarray] = {}
        for number, _, _ in places:
            if number not in wholes:
                mapping = self._mappings[number]
                lease = _Lease(mapping, 0, mapping.size)
                lease.number, lease.forks, lease.ended = number, processes.forks, self._ended
                _held[id(lease)] = mapping
                self._lent.add(number)
                wholes[number] = np.asarray(lease)
        views = [wholes[number][offset : offset + size] for number, offset, size in places]
        return views if len(_held) <= _MAX_LEASES else [view.copy() for view in views]

    def has_large_released(self) -> bool:
        """Say whether a slab has been freed that the worker should hear of before it makes a new one."""
        if not self._ended:
            return False
        mappings = (self._mappings.get(number) for number in list(self._ended))
        return any(mapping and mapping.size >= _WORTH_A_MESSAGE_BYTES for mapping in mappings)

    def take_released(self) -> list[int]:
        released = []
        while self._ended:
            number = self._ended.popleft()
            if abs(number) in self._lent:
                self._lent.remove(abs(number))
                released.append(number)
                if number < 0:
                    del self._mappings[-number]
        return released

    def forget_lent(self) -> None:
        """Leave the slabs that are still in use to their views, so that they go with them."""
        self.drop(list(self._lent))
        self._lent.clear()

    def clear(self) -> None:
        self._mappings.clear()
        self._lent.clear()

    def shared_bytes(self) -> int:
        return sum(mapping.size for mapping in list(self._mappings.values()))


def make_kept_batches_private() -> None:
    """Map the kept batches copy-on-write in a template, so that a worker can change only its own copy."""
    for slab in _held.values():
        twin, slab.twin = slab.twin, None
        if twin:
            slab.replace_by(twin)


# A batch as a small payload and a list of large buffers.
#
# The payload is a pickle, or, for a flat batch of small tensors, a tuple that needs no pickle of its own.

# A longer message could fill the socket, and hold the worker up while the model computes.
_MAX_PAYLOAD_BYTES = 64 * 1024
_FIELD_DEPTH, _MOST_FIELDS = 4, 4


def _flatten(batch: Any, may_have_views: bool) -> tuple[Any, list[Any]] | None:
    kind = type(batch)
    form: Any = kind is list
    if kind is dict:
        form, parts = tuple(batch), batch.values()
        if set(map(type, form)) != {str}:
            return None
    else:
        parts = batch if form else (batch,)
    if len(set(map(id, parts))) < len(parts):  # one tensor in two places must arrive as one
        return None
    if may_have_views and len(parts) > 1 and tensors.overlapping([p for p in parts if is_ordinary(p)]):
        return None
    flat, size = [], 0
    for part in parts:
        if type(part) is not torch.Tensor or part.__dict__:
            return None
        try:
            array = part.numpy()
        except (TypeError, RuntimeError):  # sparse, on a device, needs grad, or of a dtype that NumPy lacks
            return None
        size += array.nbytes
        if not 0 < array.nbytes < LARGE_BYTES or size > _MAX_PAYLOAD_BYTES or not array.flags.c_contiguous:
            return None
        if not tensors.has_usual_strides(part):
            return None
        flat.append((array.shape, array.dtype.char, PickleBuffer(array)))
    return form, flat


def _fields_of(part: Any, field: tuple[Any, ...] = ()) -> Iterator[tuple[int, Any]]:
    """Yield the address and the field of each array. The items of a long list are taken for one field's samples."""
    if type(part) is np.ndarray or is_ordinary(part):
        yield memory.address_of(part) if type(part) is np.ndarray else part.data_ptr(), field
    held = list(samples.children(part) or ()) if len(field) < _FIELD_DEPTH else []
    for step, child in held:
        yield from _fields_of(child, (*field, None if type(step) is int and len(held) > _MOST_FIELDS else step))


class Encoder:
    def __init__(self, slabs: Slabs, may_have_views: bool) -> None:
        """`may_have_views` is false where default collation has given each tensor memory of its own."""
        self._slabs, self._may_have_views = slabs, may_have_views
        self._large: list[np.ndarray] = []
        self._pickler = WirePickler(self._keep_inline)

    def _keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_BYTES:
            return True
        self._large.append(np.frombuffer(raw, np.uint8))
        return False

    def encode(self, batch: Any) -> tuple[Any, Any]:
        """Return the `payload` and `buffers` of a Result."""
        if flat := _flatten(batch, self._may_have_views):
            return flat, ()
        large = self._large
        try:
            payload = self._pickler.dumps(batch)
            if self._may_have_views and (shared := tensors.overlapping(self._pickler.tensors)):
                large.clear()
                payload = self._pickler.dumps(batch, shared)
            if len(payload) > _MAX_PAYLOAD_BYTES:
                large.append(np.frombuffer(payload, np.uint8))
                payload = b""
            places = self._slabs.lend(large, lambda: dict(_fields_of(batch))) if large else ()
            if places is None:  # no shared memory: the slow way, through the socket
                return WirePickler().dumps(batch), ()
            return payload, places
        finally:
            large.clear()
            self._pickler.tensors.clear()


def decode_batch(payload: Any, buffers: Any, wrap: Any = torch.from_numpy, array: Any = np.ndarray) -> Any:
    if type(payload) is tuple:
        form, flat = payload
        parts = [wrap(array(*part)) for part in flat]
        return parts if form is True else parts[0] if form is False else dict(zip(form, parts))
    if payload:
        return pickle.loads(payload, buffers=buffers)
    return pickle.loads(buffers[-1], buffers=buffers[:-1])
