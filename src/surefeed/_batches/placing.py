"""Copy each large tensor to its row of the batch as it is made, while it is still in the cache."""

import ctypes
from typing import Any

import numpy as np
import torch

from surefeed._base import worker_context
from surefeed._batches import collate
from surefeed._batches.collate import LARGE_BYTES, Placed
from surefeed._pickling import tensors

_TORCH_TYPES = {np.dtype(code): dtype for dtype, code in tensors.NUMPY_CODES.items()}


def has_large_part(sample: Any) -> bool:
    kind = type(sample)
    if kind is tuple or kind is list or kind is dict:
        return any(map(has_large_part, sample.values() if kind is dict else sample))
    return (kind is np.ndarray or collate.is_ordinary(sample)) and sample.nbytes >= LARGE_BYTES


class Placer:
    """Serves one batch. It returns each sample with a `Placed` for every tensor that it copied."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._batches: dict[tuple[Any, ...], tuple[torch.Tensor, np.ndarray]] = {}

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
        if not has_large_part(part) or part.dtype not in (
            _TORCH_TYPES if kind is np.ndarray else _TORCH_TYPES.values()
        ):
            return part
        contiguous = part.flags.c_contiguous if kind is np.ndarray else part.is_contiguous()
        if not contiguous and worker_context.current() is None:
            return part  # without workers, torch keeps a channels-last order
        if self._count == 0:
            like = part if kind is torch.Tensor else torch.from_numpy(np.empty(part.shape, part.dtype))
            batch = collate.empty_batch(self._capacity, like)
            self._batches[path] = batch, batch.numpy()
        if path not in self._batches:
            return part
        batch, rows = self._batches[path]
        if part.shape != rows.shape[1:] or part.dtype != (rows if kind is np.ndarray else batch).dtype:
            return part
        if kind is np.ndarray:
            rows[self._count] = part
        elif contiguous and not (part.is_conj() or part.is_neg()):  # the C library's copy is faster than torch's
            ctypes.memmove(batch.data_ptr() + self._count * part.nbytes, part.data_ptr(), part.nbytes)
        else:
            batch[self._count].copy_(part)
        return Placed(batch, self._count)
