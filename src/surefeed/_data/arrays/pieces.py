"""What one batch needs of each chunk."""

import ctypes

import numpy as np

from surefeed._base import memory
from surefeed._data.arrays.grid import Grid, runs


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
        """Both arrays are contiguous."""
        out, size = self._out, self._out.nbytes // len(self._out)
        if sources.min() < 0 or (sources + counts).max() > len(rows):
            raise IndexError("a window lies outside its chunk")
        target_base, source_base = memory.address_of(out), memory.address_of(rows)
        for target, source, count in zip(targets.tolist(), sources.tolist(), counts.tolist()):
            ctypes.memmove(target_base + target * size, source_base + source * size, count * size)
