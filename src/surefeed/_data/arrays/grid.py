"""Where the chunks of an array's first axis begin and end."""

import numpy as np


def runs(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges that begin at `firsts`, end to end."""
    return np.asarray(np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()))


class Grid:
    """Chunks of `rows` rows each, the first one `shift` rows short; or of the given `sizes`."""

    def __init__(self, length: int, rows: int = 1, shift: int = 0, sizes: tuple[int, ...] | None = None) -> None:
        self.length = length
        self._bounds = None if sizes is None else np.unique(np.cumsum([0, *sizes], dtype=np.int64))
        self._rows, self._shift = max(rows, 1), shift
        if self._bounds is None:
            self.count = -(-(length + shift) // self._rows) if length else 0
            self.most_rows = min(self._rows, length)
        else:
            self.count, self.most_rows = len(self._bounds) - 1, int(np.diff(self._bounds).max(initial=0))

    def chunks_of(self, rows: np.ndarray) -> np.ndarray:
        if self._bounds is None:
            return (rows + self._shift) // self._rows
        return np.searchsorted(self._bounds, rows, "right") - 1

    def starts(self, chunks: np.ndarray) -> np.ndarray:
        if self._bounds is None:
            return np.minimum(np.maximum(chunks * self._rows - self._shift, 0), self.length)
        return self._bounds[chunks]

    def bounds(self) -> np.ndarray:
        return self.starts(np.arange(self.count + 1))

    def span(self, chunk: int) -> tuple[int, int]:
        start, stop = self.starts(np.array([chunk, chunk + 1])).tolist()
        return start, stop

    def touched_by_one_of(self, other: "Grid") -> int:
        """The most chunks of this grid that one chunk of `other` can overlap."""
        if self._bounds is None and other._bounds is None:
            aligned = self._shift == other._shift == 0 and not (self._rows % other._rows and other._rows % self._rows)
            return -(-other._rows // self._rows) + (not aligned)
        bounds = other.bounds()
        return int((self.chunks_of(bounds[1:] - 1) - self.chunks_of(bounds[:-1])).max(initial=0)) + 1
