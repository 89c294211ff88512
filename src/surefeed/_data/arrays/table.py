"""Arrays of one length, some rows of them, and how they share one budget of memory."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from surefeed._base import worker_context
from surefeed._base.errors import warn
from surefeed._batches import collate
from surefeed._data.arrays.cache import ChunkCache
from surefeed._data.arrays.grid import Grid, runs
from surefeed._data.arrays.joined import JoinedReader
from surefeed._data.arrays.pieces import Pieces
from surefeed._data.arrays.readers import Reader, as_tensor
from surefeed._data.arrays.sources import leaves, map_tree
from surefeed._data.arrays.windows import Windows

Need = tuple[Callable[[int], int], int]  # the slots that a number of units needs of an array, and the size of each
# Windows reach into chunks beyond their unit. With this many chunks in a unit for each of those, an epoch
# decodes a chunk 1.25 times.
_CHUNKS_PER_OVERHANG = 4


class Table:
    """`rows` are the source's samples that it shows. A position is a place in `rows`.

    The sampler shuffles its `units`: the chunks of the array with the largest rows, or runs of those chunks.
    A sample belongs to the unit in which it begins.
    """

    def __init__(self, tree: Any, rows: range | None, cache_bytes: int, window: int | None, stride: int) -> None:
        self.tree, self.cache_bytes, self.window, self.stride = tree, cache_bytes, window, stride
        self.readers: list[Reader] = leaves(tree)
        numbers = itertools.count()
        self._numbers = map_tree(lambda _: next(numbers), tree)
        if len({reader.length for reader in self.readers}) > 1:
            lengths = ", ".join(f"{reader.name} has {reader.length}" for reader in self.readers)
            raise ValueError(f"The arrays must have equal lengths, but {lengths}.")
        self._windows = self._lay_windows()
        self.unused_rows = self._windows.unused_rows
        self.rows = range(self._windows.count) if rows is None else rows
        self.sample_bytes = sum(reader.row_bytes for reader in self.readers) * self._windows.width
        self._rising = self.rows if self.rows.step > 0 else self.rows[::-1]
        chunked = {n: reader for n, reader in enumerate(self.readers) if reader.grid and reader.row_bytes}
        lead = max(chunked.values(), key=lambda reader: reader.row_bytes, default=None)
        chunks = lead.grid if lead and lead.grid else Grid(self.readers[0].length, self.readers[0].length)
        in_unit = max(1, _CHUNKS_PER_OVERHANG * (self._most_touched(chunks, chunks) - 1)) if lead else 1
        while True:
            bounds = np.append(chunks.bounds()[::in_unit], chunks.length) if in_unit > 1 else None
            self._grid = chunks if bounds is None else Grid(chunks.length, sizes=tuple(np.diff(bounds)))
            self._first_unit, self.units = self._chunks_within(self._grid, 1)
            needs = {n: self._need(reader) for n, reader in chunked.items()}
            size = functools.partial(_bytes_needed, needs.values())
            self.units_cached = bisect.bisect_right(range(1, self.units + 1), cache_bytes, key=size)
            if self.units_cached or in_unit == 1:
                break
            in_unit //= 2
        self.caches = {n: ChunkCache(chunked[n], slots(self.units_cached)) for n, (slots, _) in needs.items()}
        if lead and self.units and not self.units_cached:
            warn(
                f"One chunk of {lead.name} takes {size(1):,} bytes when decoded, {size(1) / max(cache_bytes, 1):.1f} "
                f"times cache_bytes, so each batch decodes up to {self._grid.most_rows} rows for each that it uses. "
                f"Raise cache_bytes to {32 * size(1):,}, or store the array in smaller chunks."
            )

    def _lay_windows(self) -> Windows:
        lengths = self.readers[0].file_lengths()
        if self.window is not None:
            if self.window > max(lengths):
                where = " in the longest file or stretch" if len(lengths) > 1 else ""
                raise ValueError(
                    f"window={self.window} is longer than {self.readers[0].name}, which has {max(lengths)} rows{where}"
                )
            for reader in self.readers:
                if reader.is_sparse:
                    raise TypeError(f"{reader.name} is sparse, and window= needs dense arrays.")
        return Windows(lengths, self.window or 1, self.stride)

    def _chunks_within(self, grid: Grid, width: int) -> tuple[int, int]:
        """The first chunk that holds any of the samples' first `width` rows, and how many there are from there."""
        if not self.rows:
            return 0, 0
        ends = self._windows.first_rows(np.array([self._rising[0], self._rising[-1]])) + np.array([0, width - 1])
        first, last = grid.chunks_of(ends).tolist()
        return first, last - first + 1

    def _most_touched(self, grid: Grid, units: Grid) -> int:
        """The most chunks of `grid` that the samples of one unit need."""
        if self._windows.width == 1:
            return 1 if grid is units else grid.touched_by_one_of(units)
        before = np.unique(self._windows.before(units.bounds()))
        first, last = self._windows.first_rows(before[:-1]), self._windows.first_rows(before[1:] - 1)
        return int((grid.chunks_of(last + self._windows.width - 1) - grid.chunks_of(first)).max(initial=0)) + 1

    def _need(self, reader: Reader) -> Need:
        assert reader.grid
        each = self._most_touched(reader.grid, self._grid)
        total = self._chunks_within(reader.grid, self._windows.width)[1]
        return lambda units: min(total, units * each), reader.grid.most_rows * reader.row_bytes

    def _shown_before(self, rows: np.ndarray) -> np.ndarray:
        """How many of the samples that it shows begin before each row."""
        rising = self._rising
        return np.asarray(np.clip(-((rising.start - self._windows.before(rows)) // rising.step), 0, len(rising)))

    def spans(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first position of each unit, and how many it has."""
        low, high = (self._shown_before(self._grid.starts(units + self._first_unit + end)) for end in (0, 1))
        return low if self.rows.step > 0 else len(self.rows) - high, high - low

    def announce(self, starts: np.ndarray, counts: np.ndarray, *, afresh: bool) -> None:
        """These runs of positions are the next to be taken."""
        low, width = starts if self.rows.step > 0 else len(self.rows) - starts - counts, self._windows.width
        ends = self._windows.first_rows(self._rising.start + self._rising.step * np.stack([low, low + counts - 1]))
        for number, cache in self.caches.items():
            grid = self.readers[number].grid
            assert grid
            first = grid.chunks_of(ends[0])
            each = grid.chunks_of(ends[1] + width - 1) - first + 1
            chunks = runs(first, each)
            begin = np.maximum(self._shown_before(grid.starts(chunks) - width + 1), np.repeat(low, each))
            end = np.minimum(self._shown_before(grid.starts(chunks + 1)), np.repeat(low + counts, each))
            needed, places = np.unique(chunks[begin < end], return_inverse=True)
            cache.announce(needed, np.bincount(places, (end - begin)[begin < end]).astype(np.int64), afresh=afresh)

    def take(self, positions: np.ndarray, *, final: bool) -> Any:
        """A `final` batch goes to the training process as it is, so it is gathered in shared memory."""
        rows = self._windows.first_rows(self.rows.start + self.rows.step * positions)
        return map_tree(lambda number: self._column(number, rows, final), self._numbers)

    def _column(self, number: int, rows: np.ndarray, final: bool) -> torch.Tensor:
        reader, width = self.readers[number], self._windows.width
        if reader.is_static:
            return reader.take(rows)
        shape = (len(rows), *([width] if self.window else []), *reader.sample_shape)
        if reader.grid is None and not isinstance(reader, JoinedReader):
            if self.window is None:
                return reader.take(rows)
            return reader.take((rows[:, None] + np.arange(width)).reshape(-1)).reshape(shape)
        size = len(rows) * width * reader.row_bytes
        allocate = worker_context.allocator()
        shared = allocate(size) if final and allocate and size >= collate.LARGE_BYTES else None
        out = np.ndarray((len(rows) * width, *reader.sample_shape), reader.dtype, shared)
        if size and reader.grid:
            self.caches[number].gather(Pieces(reader.grid, rows, width, out))
        elif size:
            for place, row in enumerate(rows.tolist()):
                reader.read(row, row + width, out[place * width : (place + 1) * width])
        return as_tensor(out.reshape(shape))


def _bytes_needed(needs: Iterable[Need], units: int) -> int:
    return sum(slots(units) * chunk_bytes for slots, chunk_bytes in needs)
