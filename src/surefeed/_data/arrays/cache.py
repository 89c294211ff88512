"""Rows of a chunked array, through a cache that all workers share, with the next chunks read ahead."""

import os
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from surefeed._base.errors import warn
from surefeed._data.arrays.chunk_store import EMPTY, LOADING, READY, SharedChunkStore
from surefeed._data.arrays.pieces import Pieces
from surefeed._data.arrays.readers import Reader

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
        """So many pieces of these chunks come after those that were last announced."""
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
        """A chunk that can't be read stays absent, so that the batch which needs it gets the error."""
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
