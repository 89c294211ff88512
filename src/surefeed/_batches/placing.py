"""Copy each large tensor to its row of the batch as it is made, while it is still in the cache."""

import ctypes
from typing import Any

import numpy as np
import torch

from surefeed._base import memory, worker_context
from surefeed._batches import collate, samples
from surefeed._batches.collate import LARGE_BYTES, Placed
from surefeed._introspection.objects import is_atom
from surefeed._pickling import tensors


def _is_array(part: Any) -> bool:
    return type(part) is np.ndarray or collate.is_ordinary(part)


def _is_worth_a_column(part: Any) -> bool:
    if not _is_array(part) or part.nbytes < LARGE_BYTES:
        return False
    if type(part) is np.ndarray:
        is_known, contiguous = part.dtype in tensors.TORCH_TYPES, part.flags.c_contiguous
    else:
        is_known, contiguous = part.dtype in tensors.NUMPY_CODES, part.is_contiguous()
    return is_known and (contiguous or worker_context.current() is not None)


def is_worth_placing(sample: Any) -> bool:
    """Say whether the sample has a large part, and all its other parts can be copied along with that."""
    parts = [part for _, part in samples.parts_of(sample, whole=True)]
    is_known = all(
        type(part) in (tuple, list, dict) or is_atom(part) or _is_array(part) or isinstance(part, (np.number, np.bool_))
        for part in parts
    )
    return is_known and any(map(_is_worth_a_column, parts))


class _Column:
    """One field of the batch."""

    def __init__(self, capacity: int, first: Any) -> None:
        self.batch = collate.empty_batch(capacity, first)
        self._rows, self._address = self.batch.numpy(), self.batch.data_ptr()
        self._shape, self._dtype, self._size = tuple(first.shape), self.batch.dtype, first.nbytes
        # Without workers, torch keeps a channels-last order, so such a part is left to its collation.
        self._takes_any_order = worker_context.current() is not None

    def place_array(self, array: np.ndarray, row: int) -> bool:
        if array.shape != self._shape or array.dtype != self._rows.dtype:
            return False
        if array.flags.c_contiguous:
            ctypes.memmove(self._address + row * self._size, memory.address_of(array), self._size)
            return True
        if self._takes_any_order:
            self._rows[row] = array
        return self._takes_any_order

    def place_tensor(self, tensor: torch.Tensor, row: int) -> bool:
        if not collate.is_ordinary(tensor) or tensor.shape != self._shape or tensor.dtype != self._dtype:
            return False
        if collate.is_plain_memory(tensor):
            ctypes.memmove(self._address + row * self._size, tensor.data_ptr(), self._size)
            return True
        if self._takes_any_order:
            self.batch[row].copy_(tensor)
        return self._takes_any_order


class Placer:
    """Serves one batch. It returns each sample with a `Placed` for every large tensor that it has copied.

    The sample's other arrays are copied too. Else a dataset that reuses its buffers would have one sample's
    picture paired with a later one's label.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._columns: dict[samples.Path, _Column] = {}

    def place(self, sample: Any) -> Any:
        sample = samples.map_leaves(sample, self._place_leaf)
        self._count += 1
        return sample

    def _place_leaf(self, path: samples.Path, leaf: Any) -> Any:
        if self._count == 0 and _is_worth_a_column(leaf):
            self._columns[path] = _Column(self._capacity, leaf)
        column, is_array = self._columns.get(path), type(leaf) is np.ndarray
        if column and (column.place_array if is_array else column.place_tensor)(leaf, self._count):
            return Placed(column.batch, self._count)
        if is_array:
            return leaf.copy("K")
        return leaf.clone() if collate.is_ordinary(leaf) else leaf
