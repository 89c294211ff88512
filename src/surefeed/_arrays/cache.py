"""Rows of a chunked array, through a cache that all workers share, with the next chunks read ahead."""

import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from surefeed._arrays.readers import Grid, Reader, runs
from surefeed._base import memory, processes
from surefeed._base.errors import warn
from surefeed._data.shared_memory import ByteLocks, SharedFile

# The shared memory of a chunk cache: slots for decoded chunks, and the tables that describe them.
#
# Invariants:
# - The tables change only under `lock`, which the system frees when its holder dies.
# - A slot is written only while it is LOADING, by the process that holds that slot's own file lock.
#   If that lock can be had by another, the writer has died, and the slot is emptied.
# - A slot's version rises before it is written. A reader that saw one version before and after its
#   copy has read a whole chunk.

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
        processes.abandon_in_child(self)

    def abandon(self) -> None:
        self._writing: dict[int, int] = {}  # the thread that has claimed each slot

    def __reduce__(self) -> Any:
        return SharedChunkStore, (*self.sizes, self._file)

    def lock(self) -> ByteLocks:
        return self._locks

    @contextlib.contextmanager
    def writing(self, slot: int, served: np.ndarray) -> Iterator[Callable[[], None]]:
        """End the claim on a slot. The slot is READY unless the block raises, or calls the function it is given."""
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
        """Return the slot of each chunk, and its state: EMPTY where the chunk is not here."""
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
        """Mark a slot as LOADING for a chunk, and return it. Reading `ahead` takes no slot that is still of use."""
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
        """Record that one piece of so many rows has been served from each slot."""
        np.add.at(self.slot["served"], slots, rows)
        np.subtract.at(self.chunk["owed"], chunks := self.slot["chunk"][slots], 1)
        if not len(chunks) or self.chunk["owed"][chunks].min() <= 0:
            self.head["full"] = 0

    def announce(self, chunks: np.ndarray, pieces: np.ndarray, *, afresh: bool) -> None:
        """Queue the chunks of the sampler's next window. With `afresh`, it is the first window of a pass."""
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
        """Return True once only, in one of all the processes that share the store."""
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


# What one batch needs of each chunk.


class Pieces:
    """A piece is the rows that one sample has in one chunk. `places` are numbers of pieces."""

    def __init__(self, grid: Grid, rows: np.ndarray, width: int, out: np.ndarray) -> None:
        self._out, self._is_rows = out, width == 1
        self.chunks = grid.chunks_of(rows)
        if self._is_rows:
            self.offsets, self.counts = rows - grid.starts(self.chunks), np.ones(len(rows), np.int64)
            return
        each = grid.chunks_of(rows + width - 1) - self.chunks + 1
        self.chunks, begins = runs(self.chunks, each), np.repeat(rows, each)
        starts = grid.starts(self.chunks)
        low, high = np.maximum(begins, starts), np.minimum(begins + width, grid.starts(self.chunks + 1))
        self.offsets, self.counts = low - starts, high - low
        self._targets = np.cumsum(self.counts) - self.counts

    def copy(self, places: np.ndarray, rows: np.ndarray, origins: np.ndarray | int) -> None:
        """`origins` are where in `rows` the chunk of each piece begins."""
        out, sources = self._out, self.offsets[places] + origins
        if not self._is_rows:
            self._copy_runs(rows, sources, self._targets[places], self.counts[places])
        elif len(places) == len(out) and (places[1:] > places[:-1]).all():
            np.take(rows, sources, axis=0, out=out, mode="clip")  # "raise" would copy twice
        else:
            out[places] = rows[sources]

    def _copy_runs(self, rows: np.ndarray, sources: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> None:
        """Copy runs of rows into the batch. Both arrays must be contiguous."""
        out, size = self._out, self._out.nbytes // len(self._out)
        if sources.min() < 0 or (sources + counts).max() > len(rows):
            raise IndexError("a window lies outside its chunk")
        target_base, source_base = memory.address_of(out), memory.address_of(rows)
        for target, source, count in zip(targets.tolist(), sources.tolist(), counts.tolist()):
            ctypes.memmove(target_base + target * size, source_base + source * size, count * size)


# The cache, which serves rows and reads ahead.

_MOST_THREADS = 16  # of all caches together. They mostly wait, for a server or in a library's own pool
_READ_AHEAD_THREADS = 4
_WAIT_SECONDS = 0.0005
_WASTE_FACTOR = 3
_EVICTIONS_JUDGED = 16


_pools: "weakref.WeakValueDictionary[int, ThreadPoolExecutor]" = weakref.WeakValueDictionary()  # by process


class _Threads:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.pool = _pools.setdefault(self.pid, ThreadPoolExecutor(_MOST_THREADS, "surefeed-chunks"))
        self.ahead: set[Future[None]] = set()


class ChunkCache:
    """Without a slot, it decodes what each batch needs and keeps nothing."""

    __surefeed_opaque__ = True  # what it holds is no change to the dataset, so persistent workers go on

    def __init__(self, reader: Reader, slots: int) -> None:
        assert reader.grid
        self._reader, self._grid = reader, reader.grid
        slot_bytes = self._grid.most_rows * reader.row_bytes
        self.store = SharedChunkStore(slots, self._grid.count, slot_bytes) if slots else None
        self._threads: _Threads | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_threads": None}

    def _pool(self) -> _Threads:
        if self._threads is None or self._threads.pid != os.getpid():
            self._threads = _Threads()
        return self._threads

    def announce(self, chunks: np.ndarray, pieces: np.ndarray, *, afresh: bool) -> None:
        """Record that so many pieces of these chunks come after those that were last announced."""
        if self.store is None:
            return
        if self.store.made_in != os.getpid():  # another rank's: its order is not ours
            self.store = SharedChunkStore(*self.store.sizes)
        with self.store.lock().threads, self.store.lock():
            self.store.announce(chunks, pieces, afresh=afresh)

    def gather(self, pieces: Pieces) -> None:
        """Copy each piece to its batch."""
        try:
            self._gather(pieces)
        except BaseException:  # passed on. Ctrl-C may have fallen between claiming a slot and filling it.
            if self.store:
                with self.store.lock().threads, self.store.lock():
                    self.store.give_up_claims()
            raise

    def _gather(self, pieces: Pieces) -> None:
        chunks, places = pieces.chunks, np.arange(len(pieces.chunks))
        store = self.store
        while store and len(places := self._copy_cached(store, pieces, places)):
            with store.lock().threads, store.lock():
                missing = np.unique(chunks[places])
                slots, states = store.find(missing)
                waits = [s == LOADING and not store.free_if_orphaned(slot) for slot, s in zip(slots.tolist(), states)]
            absent = missing[(states != READY) & ~np.array(waits)]
            if len(absent):
                places = self._fetch_all(absent.tolist(), pieces, places)
            elif any(waits):
                self._check_ahead()
                time.sleep(_WAIT_SECONDS)
        if store:
            self._read_ahead(store)
            self._judge_waste(store)
        else:
            self._fetch_all(np.unique(chunks).tolist(), pieces, places)

    def _rows_of(self, store: SharedChunkStore) -> np.ndarray:
        return store.data.view(self._reader.dtype).reshape(-1, *self._reader.sample_shape)

    def _copy_cached(self, store: SharedChunkStore, pieces: Pieces, places: np.ndarray) -> np.ndarray:
        """Returns the places that are still to be filled."""
        with store.lock().threads, store.lock():
            slots, states = store.find(pieces.chunks[places])
            found = states == READY
            slots, filled = slots[found], places[found]
            versions = store.slot["version"][slots]
        if not len(slots):
            return places
        pieces.copy(filled, self._rows_of(store), slots.astype(np.int64) * self._grid.most_rows)
        with store.lock().threads, store.lock():
            whole = store.slot["version"][slots] == versions
            store.count_served(slots[whole], pieces.counts[filled[whole]])
        return np.concatenate([places[~found], filled[~whole]])

    def _fetch_all(self, wanted: list[int], pieces: Pieces, places: np.ndarray) -> np.ndarray:
        def fetch(chunk: int) -> list[int]:
            own = places[pieces.chunks[places] == chunk]
            return own.tolist() if self._fetch(chunk, pieces, own) else []

        if len(wanted) == 1:
            done = [fetch(wanted[0])]
        else:
            futures = [self._pool().pool.submit(fetch, chunk) for chunk in wanted]
            try:
                done = [future.result() for future in futures]
            except Exception:  # passed on, once no thread writes to the batch, whose memory will be used again
                wait([future for future in futures if not future.cancel()])
                raise
        return np.setdiff1d(places, [place for part in done for place in part]).astype(np.int64)

    def _fetch(self, chunk: int, pieces: Pieces, places: np.ndarray) -> bool:
        """Decode a chunk, and copy from it before anyone can evict it. False if another has begun on it."""
        store, slot = self.store, None
        start, stop = self._grid.span(chunk)
        if store:
            with store.lock().threads, store.lock():
                if store.find(np.array([chunk]))[1][0] != EMPTY:
                    return False
                slot = store.claim(chunk, stop - start, ahead=False)
        if store and slot is not None:
            with store.writing(slot, pieces.counts[places]):
                pieces.copy(places, self._fill(store, slot, chunk), 0)
        else:
            low, high = int(pieces.offsets[places].min()), int((pieces.offsets + pieces.counts)[places].max())
            part = np.empty((high - low, *self._reader.sample_shape), self._reader.dtype)
            self._decode(chunk, start + low, start + high, part)
            pieces.copy(places, part, -low)
        return True

    def _fill(self, store: SharedChunkStore, slot: int, chunk: int) -> np.ndarray:
        start, stop = self._grid.span(chunk)
        rows = self._rows_of(store)[slot * self._grid.most_rows :][: stop - start]
        self._decode(chunk, start, stop, rows)
        return rows

    def _decode(self, chunk: int, start: int, stop: int, out: np.ndarray) -> None:
        try:
            self._reader.read(start, stop, out)
        except Exception as error:  # passed on, with the chunk
            cause = f"{type(error).__name__}: {str(error).partition(' [source locations')[0]}"
            raise OSError(
                f"Can't read {self._reader.describe(chunk)}: {cause}. "
                "Check that the chunk is whole, and that its storage answers."
            ) from error

    def _fill_ahead(self, store: SharedChunkStore) -> None:
        """Decode the next queued chunk. One that can't be read stays absent, so that its batch gets the error."""
        if claimed := self._claim_next(store):
            with store.writing(claimed[0], np.empty(0, np.int64)) as discard:
                try:
                    self._fill(store, *claimed)
                except OSError:
                    discard()

    def _check_ahead(self) -> None:
        """Raises what has gone wrong with the cache itself in a thread."""
        ahead = self._pool().ahead
        for future in [future for future in list(ahead) if future.done()]:
            ahead.discard(future)
            future.result()

    def _read_ahead(self, store: SharedChunkStore) -> None:
        self._check_ahead()
        if store.head["full"] or store.head["taken"] >= store.head["queued"]:
            return
        threads = self._pool()
        for _ in range(min(_READ_AHEAD_THREADS - len(threads.ahead), store.head["queued"] - store.head["taken"])):
            threads.ahead.add(threads.pool.submit(self._fill_ahead, store))

    def _claim_next(self, store: SharedChunkStore) -> tuple[int, int] | None:
        with store.lock().threads, store.lock():
            chunk = store.next_wanted()
            if chunk is None:
                return None
            start, stop = self._grid.span(chunk)
            slot = store.claim(chunk, stop - start, ahead=True)
        return None if slot is None else (slot, chunk)

    def _judge_waste(self, store: SharedChunkStore) -> None:
        head = store.head
        if head["warned"] or head["evicted"] < _EVICTIONS_JUDGED or head["wasted"] < _WASTE_FACTOR * head["used"]:
            return
        with store.lock().threads, store.lock():
            is_first = store.is_first_to_warn()
        if is_first:
            needed = self._grid.length * self._reader.row_bytes
            fix = "Pass sampler=surefeed.ChunkSampler(dataset) in place of shuffle=True"
            if head["window"]:
                fix = "The batches in flight span more chunks than the cache holds: use fewer workers"
            warn(
                f"This order decodes about {head['wasted'] / max(head['used'], 1):.0f} times as much of "
                f"{self._reader.name} as it uses. {fix}, or raise cache_bytes ({needed:,} would hold it all)."
            )
