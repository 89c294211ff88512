"""The shared memory of a chunk cache: slots for decoded chunks, and the tables that describe them.

Invariants:
- The tables change only under `lock`, which the system frees when its holder dies.
- A slot is written only while it is LOADING, by the process that holds that slot's own file lock.
  If that lock can be had by another, the writer has died, and the slot is emptied.
- A slot's version rises before it is written. A reader that saw one version before and after its
  copy has read a whole chunk.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefeed._base import forking
from surefeed._data.locks import ByteLocks
from surefeed._data.shared_file import SharedFile

EMPTY, LOADING, READY = range(3)
_PAGE = 4096
_SLOTS_SEARCHED = 512
_UNTOUCHABLE = (1 << 31) - 1
_HEAD_FIELDS = (
    "first",  # the number of this pass's first window
    "window",  # the number of the latest window that was announced
    "full",  # reading ahead has found no slot
    "hand",  # where the search for a slot begins
    "queued",  # chunks in the queue for reading ahead
    "taken",  # those of them that have been begun
    "decodes",
    "evicted",  # chunks that no window had announced, and that were evicted
    "wasted",  # the rows of those chunks
    "used",  # the rows that were served from them
    "warned",
)
_HEAD = np.dtype([(name, "i8") for name in _HEAD_FIELDS])
_SLOT = np.dtype([(name, "i8") for name in ("state", "chunk", "version", "rows", "served", "planned", "reserved")])
# "pending" is 1 while the chunk is in the queue. "owed" counts its pieces that were announced and not yet served.
_CHUNK = np.dtype([("slot", "i4"), ("window", "i4"), ("pending", "i8"), ("owed", "i8")])


class SharedChunkStore:
    def __init__(self, slots: int, chunks: int, slot_bytes: int, file: SharedFile | None = None) -> None:
        self.sizes = slots, chunks, slot_bytes
        parts = [_HEAD.itemsize, slots * _SLOT.itemsize, chunks * 8, chunks * _CHUNK.itemsize]
        ends = np.cumsum(parts).tolist()
        self._start = -(-ends[-1] // _PAGE) * _PAGE
        size = self._start + slots * slot_bytes
        self._file = file or SharedFile("surefeed-cache", size, is_cache=True)
        self._locks, self.made_in, whole = ByteLocks(self._file), self._file.made_in, self._file.bytes
        head, slot, queue, chunk = np.split(whole[: ends[-1]], ends[:-1])
        self.head, self.queue = head.view(_HEAD)[0], queue.view("i8")
        self.slot = {name: slot.view(_SLOT)[name] for name in _SLOT.names or ()}
        self.chunk = {name: chunk.view(_CHUNK)[name] for name in _CHUNK.names or ()}
        self.data = whole[self._start :].reshape(slots, slot_bytes)
        self.abandon()
        forking.abandon_in_child(self)

    def abandon(self) -> None:
        self._writing: dict[int, int] = {}  # the thread that has claimed each slot

    def __reduce__(self) -> Any:
        return SharedChunkStore, (*self.sizes, self._file)

    def lock(self) -> ByteLocks:
        return self._locks

    @contextlib.contextmanager
    def writing(self, slot: int, served: np.ndarray) -> Iterator[Callable[[], None]]:
        """Ends a claim. The slot is READY unless the block raises, or calls what it is given."""
        failed: list[None] = []
        is_locked = False
        try:
            yield lambda: failed.append(None)
        except BaseException:  # passed on
            failed.append(None)
            raise
        finally:
            try:
                with self._locks.threads, self._locks:
                    is_locked = True
                    self.slot["state"][slot] = EMPTY if failed else READY
                    self._let_go(slot)
                    self.count_served(np.full(len(served), slot), served)
            finally:
                if not is_locked:  # others will find it orphaned, and not wait for ever
                    self._let_go(slot)

    def _let_go(self, slot: int) -> None:
        self._locks.unlock(slot + 1)
        self._writing.pop(slot, None)

    # Everything below needs `lock`.

    def find(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot of each chunk, and its state: EMPTY where the chunk is not here."""
        slots = self.chunk["slot"][chunks]
        return slots, np.where(self.slot["chunk"][slots] == chunks, self.slot["state"][slots], EMPTY)

    def free_if_orphaned(self, slot: int) -> bool:
        if slot in self._writing or not self._locks.try_lock(slot + 1):
            return False
        self.slot["state"][slot] = EMPTY
        self._locks.unlock(slot + 1)
        return True

    def give_up_claims(self) -> None:
        """Empty the slots that this thread has claimed and will not fill."""
        for slot in [slot for slot, thread in self._writing.copy().items() if thread == threading.get_ident()]:
            self.slot["state"][slot] = EMPTY
            self._let_go(slot)

    def claim(self, chunk: int, rows: int, *, ahead: bool) -> int | None:
        """A slot to decode a chunk into, now LOADING. Reading `ahead` takes none that is still of use."""
        slot = self._choose(chunk, ahead)
        self.head["full"] = ahead and slot is None  # until a chunk is used up, or others are announced
        if slot is None or not self._reserve(slot):
            return None
        self._writing[slot] = threading.get_ident()
        if not self._locks.try_lock(slot + 1):
            del self._writing[slot]
            return None
        table, head = self.slot, self.head
        if table["state"][slot] == READY and not table["planned"][slot]:
            head["evicted"] += 1
            head["wasted"] += table["rows"][slot]
            head["used"] += table["served"][slot]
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
        spent = (windows > 0) & (self.chunk["owed"][self.slot["chunk"][slots]] <= 0)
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
        if not self.slot["reserved"][slot]:
            self.slot["reserved"][slot] = self._file.reserve(self._start + slot * self.sizes[2], self.sizes[2])
        return bool(self.slot["reserved"][slot])

    def count_served(self, slots: np.ndarray, rows: np.ndarray) -> None:
        """One piece from each slot, of so many rows."""
        np.add.at(self.slot["served"], slots, rows)
        np.subtract.at(self.chunk["owed"], chunks := self.slot["chunk"][slots], 1)
        if not len(chunks) or self.chunk["owed"][chunks].min() <= 0:
            self.head["full"] = 0

    def announce(self, chunks: np.ndarray, pieces: np.ndarray, *, afresh: bool) -> None:
        """The sampler's next window, which may be the first of a pass."""
        head, pending = self.head, self.chunk["pending"]
        waiting = self.queue[head["taken"] : head["queued"]]
        head["window"], head["full"] = head["window"] + 1, 0
        if afresh:
            head["first"], pending[waiting] = head["window"], 0
        waiting = waiting[pending[waiting] > 0]
        is_this_pass = self.chunk["window"][chunks] >= head["first"]
        self.chunk["owed"][chunks] = pieces + np.maximum(self.chunk["owed"][chunks], 0) * is_this_pass
        self.chunk["window"][chunks] = head["window"]
        state = self.find(chunks)[1]
        new = chunks[(state == EMPTY) & (pending[chunks] == 0)]
        pending[new] = 1
        self.queue[: len(waiting) + len(new)] = np.concatenate([waiting, new])
        head["taken"], head["queued"] = 0, len(waiting) + len(new)

    def is_first_to_warn(self) -> bool:
        """Of all processes that share the store, one gets True, once."""
        is_first = not self.head["warned"]
        self.head["warned"] = 1
        return is_first

    def next_wanted(self) -> int | None:
        head = self.head
        while head["taken"] < head["queued"]:
            chunk = int(self.queue[head["taken"]])
            if self.chunk["pending"][chunk]:
                return chunk
            head["taken"] += 1
        return None
