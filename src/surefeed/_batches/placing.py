"""Copy each large tensor to its row of the batch as it is made, while it is still in the cache."""

import ctypes
from typing import Any

import numpy as np
import torch

from surefeed._base import memory, streaming, worker_context
from surefeed._batches import collate
from surefeed._batches.collate import LARGE_BYTES, Placed
from surefeed._pickling import tensors


def has_large_part(sample: Any) -> bool:
    kind = type(sample)
    if kind is tuple or kind is list or kind is dict:
        return any(map(has_large_part, sample.values() if kind is dict else sample))
    return (kind is np.ndarray or collate.is_ordinary(sample)) and sample.nbytes >= LARGE_BYTES


class _Column:
    """One field of the batch."""

    def __init__(self, capacity: int, first: Any) -> None:
        self._batch = collate.empty_batch(capacity, first)
        self._rows, self._address = self._batch.numpy(), self._batch.data_ptr()
        self._shape, self._dtype, self._size = tuple(first.shape), self._batch.dtype, first.nbytes
        self._in_worker = worker_context.current() is not None
        self._copy = streaming.copier(self._rows.nbytes, self._size) if self._in_worker else ctypes.memmove

    def place_array(self, array: np.ndarray, row: int) -> Any:
        if array.shape != self._shape or array.dtype != self._rows.dtype:
            return array
        if array.flags.c_contiguous:
            self._copy(self._address + row * self._size, memory.address_of(array), self._size)
        elif self._in_worker:
            self._rows[row] = array
        else:
            return array  # without workers, torch keeps a channels-last order
        return Placed(self._batch, row)

    def place_tensor(self, tensor: torch.Tensor, row: int) -> Any:
        if not collate.is_ordinary(tensor) or tensor.shape != self._shape or tensor.dtype != self._dtype:
            return tensor
        if collate.is_plain_memory(tensor):
            self._copy(self._address + row * self._size, tensor.data_ptr(), self._size)
        elif self._in_worker:
            self._batch[row].copy_(tensor)
        else:
            return tensor
        return Placed(self._batch, row)


def _is_worth_a_column(part: Any) -> bool:
    if not has_large_part(part):
        return False
    if type(part) is np.ndarray:
        is_known, contiguous = part.dtype in tensors.TORCH_TYPES, part.flags.c_contiguous
    else:
        is_known, contiguous = part.dtype in tensors.NUMPY_CODES, part.is_contiguous()
    return is_known and (contiguous or worker_context.current() is not None)


class Placer:
    """Serves one batch. It returns each sample with a `Placed` for every tensor that it copied."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._columns: dict[tuple[Any, ...], _Column] = {}

    def place(self, sample: Any) -> Any:
        sample = self._visit(sample, ())
        self._count += 1
        return sample

    def _visit(self, part: Any, path: tuple[Any, ...]) -> Any:
        kind = type(part)
        if kind is tuple or kind is list:
            return kind([self._visit(item, (*path, i)) for i, item in enumerate(part)])
        if kind is dict:
            return {name: self._visit(item, (*path, name)) for name, item in part.items()}
        if self._count == 0 and _is_worth_a_column(part):
            self._columns[path] = _Column(self._capacity, part)
        if (column := self._columns.get(path)) is None:
            return part
        return column.place_array(part, self._count) if kind is np.ndarray else column.place_tensor(part, self._count)
