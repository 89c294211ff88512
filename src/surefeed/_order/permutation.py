"""A keyed permutation that takes no memory, and can start anywhere. Its results are frozen."""

import math
from collections.abc import Iterator

import numpy as np

from surefeed._batches.seeds import derive

_ROUNDS = 8
BLOCK = 4096


class Permutation:
    """A Feistel network on a grid just large enough for `range(size)`."""

    def __init__(self, size: int, seed: int, epoch: int, stream: int = 0) -> None:
        self.size = size
        rows = max(math.isqrt(size), 4)
        self._sides = np.uint64(rows), np.uint64(max(-(-size // rows), 4))
        self._keys = [np.uint64(derive(b"shuffle", seed, epoch, stream * _ROUNDS + i)) for i in range(_ROUNDS)]

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        side, other = self._sides
        left, right = np.divmod(values, other)
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
            mixed *= np.uint64(0xBF58476D1CE4E5B9)
            left, right, side, other = right, (left + (mixed >> np.uint64(24))) % side, other, side
        return left * other + right  # type: ignore[no-any-return]

    def take(self, start: int, stop: int) -> np.ndarray:
        values = self._scramble(np.arange(start, stop, dtype=np.uint64))
        while (outside := np.flatnonzero(values >= self.size)).size:  # the grid's few spare cells
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.size if stop is None else stop
        for first in range(start, stop, BLOCK):
            yield self.take(first, min(first + BLOCK, stop))
