"""A worker's slabs: the shared memory that large buffers travel in.

Invariants:
- A slab is used again only when the worker has no view of it, and the training process, if it was
  sent there, has released it. So a batch that anyone keeps is never overwritten.
- Its pages are reserved when it is made: running short is an OSError here, never a SIGBUS.
- Its descriptor is sent once and closed, so slabs cost no descriptors.
- It holds one large buffer, or those of one field of a batch, and is at most half as large again.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from surefeed._base import forking, memory
from surefeed._base.memory import Mapping, View
from surefeed._transport.messages import NewSlab, SlabsDropped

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
        forking.abandon_in_child(self)

    def abandon(self) -> None:
        self._thread = None

    def allocate(self, size: int) -> np.ndarray | None:
        """Shared bytes, or None where the caller should use ordinary memory."""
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
        """(slab, offset, size) for each buffer of contiguous bytes, copying those that are not in a slab yet.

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
