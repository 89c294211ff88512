"""Copy samples as they are made: large ones while they are still in the cache, and any that the dataset reuses."""

import ctypes
from typing import Any

import numpy as np
import torch

from surefeed._base import memory, worker_context
from surefeed._base.errors import warn
from surefeed._batches import collate, digests, samples
from surefeed._batches.collate import LARGE_BYTES, Placed
from surefeed._introspection.objects import is_atom
from surefeed._pickling import tensors

_FIRST_SAMPLES, _MOST_EQUAL_SAMPLES, _WATCH_EVERY = 64, 1024, 128
_LATE_REUSE = (
    "The dataset writes a sample over the one before it, which it did not do at first. Samples are copied from now "
    "on, but earlier batches may hold one sample several times, as under torch's loader. Return a copy of the buffer."
)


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
        self._rows, self._address = tensors.array_in(self.batch), self.batch.data_ptr()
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
        return _copied(leaf)


def _copied(part: Any) -> Any:
    kind = type(part)
    if kind is np.ndarray:
        return part.copy("K")
    if kind is tuple or kind is list:
        return kind(map(_copied, part))
    if kind is dict:
        return dict(zip(part, map(_copied, part.values())))
    if collate.is_ordinary(part):
        return part.clone()
    return part if samples.children(part) is None else samples.map_leaves(part, lambda _, leaf: _copied(leaf))


class ReuseWatch:
    """Notices a dataset that writes each small sample over the one before, and from then on copies every sample.

    To copy always would slow cheap datasets down. So the first batches are copied, and later ones now and then,
    and the first sample of such a batch is compared with its copy once the others have been made.
    """

    def __init__(self) -> None:
        self._is_reused = False
        self._batches = self._samples = 0
        self._wanted_samples = _FIRST_SAMPLES
        self._first: tuple[Any, int] | None = None  # the batch's first sample, and its digest when it was made
        self._last: Any = None
        self._has_gaps = False

    def begin_batch(self) -> bool:
        """Say whether this batch's samples are to be copied."""
        if self._first:
            self._judge(*self._first)
        self._batches += 1
        is_watched = self._samples < self._wanted_samples or not self._batches % _WATCH_EVERY
        self._has_gaps = self._has_gaps or not (is_watched or self._is_reused)
        return is_watched or self._is_reused

    def copy(self, sample: Any) -> Any:
        if not self._is_reused:
            self._samples, self._last = self._samples + 1, sample
            self._first = self._first or (sample, digests.digest_of(sample, reads_objects=False))
        return _copied(sample)

    def _judge(self, first: Any, digest: int) -> None:
        last, self._first, self._last = self._last, None, None
        self._is_reused = digests.digest_of(first, reads_objects=False) != digest
        if self._is_reused and self._has_gaps:
            warn(_LATE_REUSE)
        elif digests.digest_of(last, reads_objects=False) == digest:
            self._wanted_samples = min(
                max(self._samples + 1, _FIRST_SAMPLES), _MOST_EQUAL_SAMPLES
            )  # equal samples show nothing
