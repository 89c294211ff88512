"""Arrays of one length, some rows of them, and how they share one budget of memory."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._base import worker_context
from surefeed._base.errors import warn
from surefeed._batches import collate
from surefeed._data.arrays.cache import ChunkCache
from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.readers import Reader, as_tensor
from surefeed._data.arrays.sources import map_tree


class Table:
    """`rows` are the source's rows that it shows. A position is a place in `rows`.

    Its `units` are the chunks of the array with the largest samples, which the sampler shuffles.
    """

    def __init__(self, tree: Any, rows: range | None, cache_bytes: int) -> None:
        self.tree, self.cache_bytes = tree, cache_bytes
        self.readers: list[Reader] = []
        self._numbers = map_tree(self._number, tree)
        if len({reader.length for reader in self.readers}) > 1:
            lengths = ", ".join(f"{reader.name} has {reader.length}" for reader in self.readers)
            raise ValueError(f"The arrays must have equal lengths, but {lengths}.")
        self.rows = range(self.readers[0].length) if rows is None else rows
        self.row_bytes = sum(reader.row_bytes for reader in self.readers)
        self._rising = self.rows if self.rows.step > 0 else self.rows[::-1]
        chunked = {n: reader for n, reader in enumerate(self.readers) if reader.grid and reader.row_bytes}
        lead = max(chunked.values(), key=lambda reader: reader.row_bytes, default=None)
        self._grid = lead.grid if lead and lead.grid else Grid(self.readers[0].length, self.readers[0].length)
        self._first_unit, self.units = self._chunks_within(self._grid)
        needs = {n: self._need(reader) for n, reader in chunked.items()}

        def size(units: int) -> int:
            return sum(slots(units) * chunk_bytes for slots, chunk_bytes in needs.values())

        self.units_cached = bisect.bisect_right(range(1, self.units + 1), cache_bytes, key=size)
        self.caches = {n: ChunkCache(chunked[n], slots(self.units_cached)) for n, (slots, _) in needs.items()}
        if lead and self.units and not self.units_cached:
            warn(
                f"One chunk of {lead.name} takes {size(1):,} bytes when decoded, {size(1) / max(cache_bytes, 1):.1f} "
                f"times cache_bytes, so each batch decodes up to {self._grid.most_rows} rows for each that it uses. "
                f"Raise cache_bytes to {32 * size(1):,}, or store the array in smaller chunks."
            )

    def _number(self, reader: Reader) -> int:
        self.readers.append(reader)
        return len(self.readers) - 1

    def _chunks_within(self, grid: Grid) -> tuple[int, int]:
        """The first chunk that holds any of the rows, and how many there are from there."""
        if not self.rows:
            return 0, 0
        first, last = grid.chunks_of(np.array([self._rising[0], self._rising[-1]])).tolist()
        return first, last - first + 1

    def _need(self, reader: Reader) -> tuple[Callable[[int], int], int]:
        """The slots that a number of units needs of this array, and the size of each."""
        assert reader.grid
        each, total = reader.grid.touched_by_one_of(self._grid), self._chunks_within(reader.grid)[1]
        each = 1 if reader.grid is self._grid else each
        return lambda units: min(total, units * each), reader.grid.most_rows * reader.row_bytes

    def spans(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first position of each unit, and how many it has."""
        rising, count = self._rising, len(self.rows)
        low, high = (
            np.clip(-((rising.start - self._grid.starts(units + self._first_unit + end)) // rising.step), 0, count)
            for end in (0, 1)
        )
        return low if self.rows.step > 0 else count - high, high - low

    def announce(self, starts: np.ndarray, counts: np.ndarray, *, afresh: bool) -> None:
        ends = self.rows.start + self.rows.step * np.stack([starts, starts + counts - 1])
        for cache in self.caches.values():
            cache.announce(ends.min(axis=0), ends.max(axis=0) + 1, afresh=afresh)

    def take(self, positions: np.ndarray, *, final: bool) -> Any:
        """A `final` batch goes to the training process as it is, so it is gathered in shared memory."""
        rows = self.rows.start + self.rows.step * positions
        return map_tree(lambda number: self._column(number, rows, final), self._numbers)

    def _column(self, number: int, rows: np.ndarray, final: bool) -> torch.Tensor:
        reader = self.readers[number]
        if reader.grid is None:
            return reader.take(rows)
        size = len(rows) * reader.row_bytes
        allocate = worker_context.allocator()
        shared = allocate(size) if final and allocate and size >= collate.LARGE_BYTES else None
        out = np.ndarray((len(rows), *reader.sample_shape), reader.dtype, shared)
        if size:
            self.caches[number].gather(rows, out)
        return as_tensor(out)
