"""Rows of a chunked array, through a cache that all workers share, with the next chunks read ahead."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from surefeed._base.errors import warn
from surefeed._data.arrays.chunk_store import EMPTY, LOADING, READY, SharedChunkStore
from surefeed._data.arrays.readers import Reader

_DECODING_THREADS = 8  # they mostly wait, for a server or in a library's own pool
_READ_AHEAD_THREADS = 4
_WAIT_SECONDS = 0.0005
_WASTE_FACTOR = 3
_EVICTIONS_JUDGED = 16


class _Threads:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.pool = ThreadPoolExecutor(_DECODING_THREADS + _READ_AHEAD_THREADS, "surefeed-chunks")
        self.ahead: list[Any] = []


class ChunkCache:
    """Without a slot, it decodes what each batch needs and keeps nothing."""

    def __init__(self, reader: Reader, slots: int) -> None:
        assert reader.grid
        self._reader, self._grid = reader, reader.grid
        self.store = (
            SharedChunkStore(slots, self._grid.count, self._grid.most_rows * reader.row_bytes) if slots else None
        )
        self._threads: _Threads | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_threads": None}

    def _pool(self) -> _Threads:
        if self._threads is None or self._threads.pid != os.getpid():
            self._threads = _Threads()
        return self._threads

    def announce(self, starts: np.ndarray, stops: np.ndarray, *, afresh: bool) -> None:
        """These runs of rows come after those that were last announced."""
        if self.store is None:
            return
        if self.store.made_in != os.getpid():  # another rank's: its order is not ours
            self.store = SharedChunkStore(*self.store.sizes)
        first = self._grid.chunks_of(starts)
        counts = self._grid.chunks_of(stops - 1) - first + 1
        chunks = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        with self.store.lock():
            self.store.announce(np.unique(chunks), afresh=afresh)

    def gather(self, rows: np.ndarray, out: np.ndarray) -> None:
        chunks = self._grid.chunks_of(rows)
        offsets = rows - self._grid.starts(chunks)
        places = np.arange(len(rows))
        store = self.store
        while store and len(places := self._copy_cached(store, places, chunks, offsets, out)):
            with store.lock():
                missing = np.unique(chunks[places])
                slots, states = store.find(missing)
                waits = [s == LOADING and not store.free_if_orphaned(slot) for slot, s in zip(slots.tolist(), states)]
            absent = missing[(states != READY) & ~np.array(waits)]
            if len(absent):
                places = self._fetch_all(absent.tolist(), places, chunks, offsets, out)
            elif any(waits):
                time.sleep(_WAIT_SECONDS)
        if store:
            self._read_ahead(store)
            self._judge_waste(store)
        else:
            self._fetch_all(np.unique(chunks).tolist(), places, chunks, offsets, out)

    def _rows_of(self, store: SharedChunkStore) -> np.ndarray:
        return store.data.view(self._reader.dtype).reshape(-1, *self._reader.sample_shape)

    def _copy_cached(
        self, store: SharedChunkStore, places: np.ndarray, chunks: np.ndarray, offsets: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Returns the places that are still to be filled."""
        with store.lock():
            slots, states = store.find(chunks[places])
            found = states == READY
            slots, filled = slots[found], places[found]
            versions = store.slot["version"][slots]
        if not len(slots):
            return places
        sources = slots.astype(np.int64) * self._grid.most_rows + offsets[filled]
        if len(filled) == len(out):
            np.take(self._rows_of(store), sources, axis=0, out=out, mode="clip")  # "raise" would copy twice
        else:
            out[filled] = self._rows_of(store)[sources]
        with store.lock():
            whole = store.slot["version"][slots] == versions
            np.add.at(store.slot["served"], slots[whole], 1)
        return np.concatenate([places[~found], filled[~whole]])

    def _fetch_all(
        self, wanted: list[int], places: np.ndarray, chunks: np.ndarray, offsets: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        def fetch(chunk: int) -> list[int]:
            own = places[chunks[places] == chunk]
            return own.tolist() if self._fetch(chunk, own, offsets[own], out) else []

        done = [fetch(wanted[0])] if len(wanted) == 1 else self._pool().pool.map(fetch, wanted)
        return np.setdiff1d(places, [place for part in done for place in part]).astype(np.int64)

    def _fetch(self, chunk: int, places: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> bool:
        """Decode a chunk, and copy from it before anyone can evict it. False if another has begun on it."""
        store, slot = self.store, None
        start, stop = self._grid.span(chunk)
        if store:
            with store.lock():
                if store.find(np.array([chunk]))[1][0] != EMPTY:
                    return False
                slot = store.claim(chunk, stop - start, ahead=False)
        if store and slot is not None:
            self._fill(store, slot, chunk, (out, places, offsets))
        else:
            low, high = int(offsets.min()), int(offsets.max()) + 1
            part = np.empty((high - low, *out.shape[1:]), out.dtype)
            self._decode(chunk, start + low, start + high, part)
            out[places] = part[offsets - low]
        return True

    def _fill(self, store: SharedChunkStore, slot: int, chunk: int, copy: Any = None) -> None:
        state, served = EMPTY, 0
        try:
            start, stop = self._grid.span(chunk)
            rows = self._rows_of(store)[slot * self._grid.most_rows :][: stop - start]
            self._decode(chunk, start, stop, rows)
            if copy:
                out, places, offsets = copy
                out[places], served = rows[offsets], len(places)
            state = READY
        finally:
            with store.lock():
                store.slot["served"][slot] = served
                store.release(slot, state)

    def _decode(self, chunk: int, start: int, stop: int, out: np.ndarray) -> None:
        try:
            self._reader.read(start, stop, out)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(' [source locations')[0]}"
            raise OSError(
                f"Can't read chunk {chunk} (rows {start} to {stop - 1}) of {self._reader.name}: {cause}. "
                "Check that the chunk is whole, and that its storage answers."
            ) from error

    def _read_ahead(self, store: SharedChunkStore) -> None:
        if store.head["taken"] >= store.head["queued"]:
            return
        threads = self._pool()
        threads.ahead = [future for future in threads.ahead if not future.done()]
        while len(threads.ahead) < _READ_AHEAD_THREADS and (claimed := self._claim_next(store)):
            # A failure is dropped here, and met again by the batch that needs the chunk.
            threads.ahead.append(threads.pool.submit(self._fill, store, *claimed))

    def _claim_next(self, store: SharedChunkStore) -> tuple[int, int] | None:
        with store.lock():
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
        with store.lock():
            warned, head["warned"] = head["warned"], 1
        if not warned:
            needed = self._grid.length * self._reader.row_bytes
            fix = "Pass sampler=surefeed.ChunkSampler(dataset) in place of shuffle=True"
            if head["window"]:
                fix = "The batches in flight span more chunks than the cache holds: use fewer workers"
            warn(
                f"This order decodes about {head['wasted'] / max(head['used'], 1):.0f} times as much of "
                f"{self._reader.name} as it uses. {fix}, or raise cache_bytes ({needed:,} would hold it all)."
            )
