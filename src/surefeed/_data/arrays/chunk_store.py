"""The shared memory of a chunk cache: slots for decoded chunks, and the tables that describe them.

Invariants:
- The tables change only under `lock`, which the system frees when its holder dies.
- A slot is written only while it is LOADING, by the process that holds that slot's own file lock.
  If that lock can be had by another, the writer has died, and the slot is emptied.
- A slot's version rises before it is written. A reader that saw one version before and after its
  copy has read a whole chunk.
"""

import contextlib
import multiprocessing.context
import multiprocessing.reduction
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefeed._base import forking, memory, system

EMPTY, LOADING, READY = range(3)
_PAGE = 4096
_SLOTS_SEARCHED = 512
_UNTOUCHABLE = (1 << 31) - 1
_HEAD = np.dtype(
    [
        (name, "i8")
        for name in ("first", "window", "hand", "queued", "taken", "decodes", "evicted", "wasted", "used", "warned")
    ]
)
_SLOT = np.dtype([(name, "i8") for name in ("state", "chunk", "version", "rows", "served", "planned", "reserved")])
_CHUNK = np.dtype([("slot", "i4"), ("window", "i4"), ("pending", "i4")])


class SharedChunkStore:
    def __init__(self, slots: int, chunks: int, slot_bytes: int, fd: int | None = None) -> None:
        self.sizes = slots, chunks, slot_bytes
        self.made_in = os.getpid() if fd is None else None
        parts = [_HEAD.itemsize, slots * _SLOT.itemsize, chunks * 8, chunks * _CHUNK.itemsize]
        ends = np.cumsum(parts).tolist()
        self._start = -(-ends[-1] // _PAGE) * _PAGE
        size = self._start + slots * slot_bytes
        self._file: memory.Descriptor | None = None
        if not system.abilities().passes_descriptors:
            whole = np.zeros(size, np.uint8)
        else:
            self._file = (
                memory.shared_file("surefeed-cache", size, inherited=True)
                if fd is None
                else memory.Descriptor(fd, inherited=True)
            )
            whole = memory.Mapping(self._file.fd, size).array()
        head, slot, queue, chunk = np.split(whole[: ends[-1]], ends[:-1])
        self.head, self.queue = head.view(_HEAD)[0], queue.view("i8")
        self.slot = {name: slot.view(_SLOT)[name] for name in _SLOT.names or ()}
        self.chunk = {name: chunk.view(_CHUNK)[name] for name in _CHUNK.names or ()}
        self.data = whole[self._start :].reshape(slots, slot_bytes)
        self.abandon()
        forking.abandon_in_child(self)

    def abandon(self) -> None:
        self._threads = threading.Lock()
        self._writing: set[int] = set()

    def __reduce__(self) -> Any:
        if self._file and multiprocessing.context.get_spawning_popen():  # for torch's spawned workers
            return _attach, (self.sizes, multiprocessing.reduction.DupFd(self._file.fd))
        return SharedChunkStore, self.sizes

    def __surefeed_reduce__(self, sent: Any) -> Any:
        if sent.remote or not self._file:
            return SharedChunkStore, self.sizes
        return SharedChunkStore, (*self.sizes, sent.borrow(self._file.fd, self, "a chunk cache"))

    def _lock_byte(self, byte: int, command: str) -> None:
        if self._file:
            import fcntl

            commands = {"wait": fcntl.LOCK_EX, "try": fcntl.LOCK_EX | fcntl.LOCK_NB, "free": fcntl.LOCK_UN}
            fcntl.lockf(self._file.fd, commands[command], 1, 2 * byte)  # neighbours would be merged

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._threads:
            try:
                self._lock_byte(0, "wait")
                yield
            finally:
                self._lock_byte(0, "free")

    # Everything below needs `lock`.

    def find(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot of each chunk, and its state: EMPTY where the chunk is not here."""
        slots = self.chunk["slot"][chunks]
        return slots, np.where(self.slot["chunk"][slots] == chunks, self.slot["state"][slots], EMPTY)

    def free_if_orphaned(self, slot: int) -> bool:
        if slot in self._writing:
            return False
        try:
            self._lock_byte(slot + 1, "try")
        except OSError:
            return False
        self.slot["state"][slot] = EMPTY
        self._lock_byte(slot + 1, "free")
        return True

    def claim(self, chunk: int, rows: int, *, ahead: bool) -> int | None:
        """A slot to decode a chunk into, now LOADING. Reading `ahead` takes none that is still of use."""
        slot = self._choose(chunk, ahead)
        if slot is None or not self._reserve(slot):
            return None
        table, head = self.slot, self.head
        if table["state"][slot] == READY and not table["planned"][slot]:
            head["evicted"] += 1
            head["wasted"] += table["rows"][slot]
            head["used"] += table["served"][slot]
        self._lock_byte(slot + 1, "try")
        self._writing.add(slot)
        table["version"][slot] += 1
        table["state"][slot] = LOADING
        table["chunk"][slot], table["rows"][slot], table["served"][slot] = chunk, rows, 0
        table["planned"][slot] = self.chunk["pending"][chunk]
        self.chunk["slot"][chunk], self.chunk["pending"][chunk] = slot, 0
        head["hand"], head["decodes"] = slot + 1, head["decodes"] + 1
        return slot

    def _choose(self, chunk: int, ahead: bool) -> int | None:
        count, head = self.sizes[0], self.head
        if head["hand"] < count and self.slot["state"][head["hand"]] == EMPTY:
            return int(head["hand"])
        slots = (np.arange(count if count >= self.sizes[1] else min(count, _SLOTS_SEARCHED)) + head["hand"]) % count
        state, windows = self.slot["state"][slots], self.chunk["window"][self.slot["chunk"][slots]]
        spent = self.slot["served"][slots] >= self.slot["rows"][slots]
        unplanned = windows < max(head["first"], 1)
        passed = windows < self.chunk["window"][chunk] - 1  # left half used, as at the seam between two ranks
        cases = [state == EMPTY, state == LOADING, spent, unplanned, passed]
        worth = np.select(cases, [0, _UNTOUCHABLE, 1, 2, 3], _UNTOUCHABLE - 1 - windows)  # else the latest needed goes
        best = int(worth.argmin())
        if worth[best] > 2:
            orphan = next((slot for slot in slots[state == LOADING].tolist() if self.free_if_orphaned(slot)), None)
            if orphan is not None or ahead or worth[best] == _UNTOUCHABLE:
                return orphan
        return int(slots[best])

    def _reserve(self, slot: int) -> bool:
        if self._file and not self.slot["reserved"][slot]:
            try:
                memory.reserve(self._file.fd, self._start + slot * self.sizes[2], self.sizes[2])
            except OSError:
                return False
            self.slot["reserved"][slot] = 1
        return True

    def release(self, slot: int, state: int) -> None:
        self.slot["state"][slot] = state
        self._writing.discard(slot)
        self._lock_byte(slot + 1, "free")

    def announce(self, chunks: np.ndarray, *, afresh: bool) -> None:
        """The sampler's next window, which may be the first of a pass."""
        head, pending = self.head, self.chunk["pending"]
        waiting = self.queue[head["taken"] : head["queued"]]
        head["window"] += 1
        if afresh:
            head["first"], pending[waiting] = head["window"], 0
        waiting = waiting[pending[waiting] > 0]
        self.chunk["window"][chunks] = head["window"]
        slots, state = self.find(chunks)
        self.slot["served"][slots[state == READY]] = 0
        new = chunks[(state == EMPTY) & (pending[chunks] == 0)]
        pending[new] = 1
        self.queue[: len(waiting) + len(new)] = np.concatenate([waiting, new])
        head["taken"], head["queued"] = 0, len(waiting) + len(new)

    def next_wanted(self) -> int | None:
        head = self.head
        while head["taken"] < head["queued"]:
            chunk = int(self.queue[head["taken"]])
            if self.chunk["pending"][chunk]:
                return chunk
            head["taken"] += 1
        return None


def _attach(sizes: tuple[int, int, int], duplicate: Any) -> SharedChunkStore:
    return SharedChunkStore(*sizes, duplicate.detach())
