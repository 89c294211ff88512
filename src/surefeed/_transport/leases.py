"""The training process's hold on one worker's slabs.

Invariants:
- A slab is released when the last view of it has been freed, and never before.
- One that had views when the process forked is retired instead, as the child may still read it.
- The training process never changes a mapping. Only a forked template swaps it, for its own copy-on-write twin.
- A view keeps its mapping, so it outlives the worker, the loader and this object.
"""

import collections
import contextlib
import os
from typing import Any

import numpy as np

from surefeed._base import forking, system
from surefeed._base.memory import Mapping, View

# Linux allows a process 65,530 maps. Past this many, batches are copied to ordinary memory.
_MAX_LEASES = 16_384


class _Slab(Mapping):
    twin: Mapping | None = None  # the same memory, mapped copy-on-write. Unused, it costs only addresses.


_held: dict[int, _Slab] = {}  # by the id of each lease


class _Lease(View):
    __slots__ = ("ended", "forks", "number")
    forks: int
    number: int
    ended: "collections.deque[int]"

    def __del__(self, held: Any = _held, fork: Any = forking) -> None:
        held.pop(id(self), None)
        self.ended.append(self.number if self.forks == fork.forks else -self.number)


class Leases:
    def __init__(self) -> None:
        self._mappings: dict[int, _Slab] = {}
        self._lent: set[int] = set()
        self._ended: collections.deque[int] = collections.deque()  # any thread may free a batch

    def add(self, number: int, size: int, fd: int) -> None:
        try:
            self._mappings[number] = slab = _Slab(fd, size)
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
                lease.number, lease.forks, lease.ended = number, forking.forks, self._ended
                _held[id(lease)] = mapping
                self._lent.add(number)
                wholes[number] = np.asarray(lease)
        views = [wholes[number][offset : offset + size] for number, offset, size in places]
        return views if len(_held) <= _MAX_LEASES else [view.copy() for view in views]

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
    """In a template: a worker that changes a kept batch in place must change only its own copy."""
    for slab in _held.values():
        twin, slab.twin = slab.twin, None
        if twin:
            slab.replace_by(twin)
