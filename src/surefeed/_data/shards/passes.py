"""Count the passes over a stream in shared memory, as torch's workers change only their own copies of it."""

import numpy as np
from torch.utils.data import get_worker_info

from surefeed._data.shared_file import SharedFile

EPOCH_BITS = 24
NEXT_PASS = 1 << EPOCH_BITS  # what is added to an epoch's number for each further pass within that epoch
_EPOCH_MASK = (1 << EPOCH_BITS) - 1
_SLOTS = 256


class Passes:
    """Cell 0 is the training process's, and each other is a worker's.

    A cell's high bits are a token that the workers of one pass have in common. Its low bits are the next epoch.
    """

    def __init__(self) -> None:
        self._file = SharedFile("surefeed-passes", 8 * (1 + _SLOTS), is_cache=False)

    @property
    def _cells(self) -> np.ndarray:
        return self._file.bytes.view(np.int64)

    def upcoming(self) -> int:
        return int((self._cells & _EPOCH_MASK).max())

    def set(self, epoch: int) -> None:
        self._cells[:] = 0
        self._cells[0] = epoch

    def take(self) -> int:
        """Return the epoch of a pass that begins. Each of its workers gets the same, whichever of them asks first."""
        info, cells = get_worker_info(), self._cells.tolist()
        slot, token = (1 + info.id % _SLOTS, 1 + (info.seed - info.id) % (1 << 38)) if info else (0, 0)
        alike = [cell & _EPOCH_MASK for cell in cells if info and cell >> EPOCH_BITS == token]
        if not alike:
            epoch = max(cell & _EPOCH_MASK for cell in cells)
        elif cells[slot] >> EPOCH_BITS == token:  # a persistent worker, or a program that seeds each epoch alike
            epoch = cells[slot] & _EPOCH_MASK
        else:
            epoch = min(alike) - 1
        self._cells[slot] = token << EPOCH_BITS | epoch + 1
        return int(epoch)
