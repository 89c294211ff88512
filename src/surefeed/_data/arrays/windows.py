"""Which rows make each sample."""

import numpy as np


class Windows:
    """Sample after sample takes `width` rows, `stride` rows on from the last, and begins anew in each file."""

    def __init__(self, lengths: list[int], width: int, stride: int) -> None:
        self.width, self._stride = width, stride
        self._is_plain = width == stride == 1
        self._counts = np.maximum((np.array(lengths, np.int64) - width) // stride + 1, 0)
        self._rows, self._samples = np.cumsum([0, *lengths]), np.cumsum([0, *self._counts])
        self.count = int(self._samples[-1])
        covered = np.where(self._counts, (self._counts - 1) * min(stride, width) + width, 0)
        self.unused_rows = int(self._rows[-1] - covered.sum())

    def first_rows(self, samples: np.ndarray) -> np.ndarray:
        if self._is_plain:
            return samples
        files = self._samples.searchsorted(samples, "right") - 1
        return np.asarray(self._rows[files] + (samples - self._samples[files]) * self._stride)

    def before(self, rows: np.ndarray) -> np.ndarray:
        """How many samples begin before each row."""
        if self._is_plain:
            return rows
        files = np.clip(self._rows.searchsorted(rows, "right") - 1, 0, len(self._counts) - 1)
        within = -((self._rows[files] - rows) // self._stride)
        return np.asarray(self._samples[files] + np.clip(within, 0, self._counts[files]))
