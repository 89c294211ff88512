"""Give a map-style dataset's batches to the fast path, where the loader's arguments allow that."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from surefeed._base import cuda, worker_context
from surefeed._batches import collate
from surefeed._batches.spec import DatasetSpec, EpochConfig
from surefeed._batches.status import WorkerStatus
from surefeed._fastpath.entry import FastPath
from surefeed._fastpath.plan import FEWEST_SAMPLES, Tools
from surefeed._introspection.objects import length_of
from surefeed._pickling import tensors

# Making a plan takes about a millisecond. The training process makes one in each epoch, so that nothing of a
# dataset is kept after it, and only for an epoch in which that pays.
_FEWEST_SAMPLES_SO_FAR, _FEWEST_SAMPLES_IN_ALL = 128, 512
_LARGEST_WORKERLESS_BYTES = 1 << 20  # the loop would notice the time that a larger batch takes to gather


def _is_stock_collation(spec: DatasetSpec) -> bool:
    return spec.batched and collate.is_default(spec.collate_fn)


class Planned:
    """Lives as long as its fetcher."""

    def __init__(self, spec: DatasetSpec, status: WorkerStatus) -> None:
        self._spec, self._stamps = spec, status.stamps
        self._path = FastPath(spec.dataset, collate.collate_samples)
        self.fusion = self._path.fusion
        self._summary, self._batches = "", 0

    def begin(self, config: EpochConfig) -> None:
        self._path.begin_epoch()
        self._gpu, self._is_possible = config.gpu, _is_stock_collation(self._spec)
        self._samples_before_plan = 0 if worker_context.current() or config.gpu is not None else _FEWEST_SAMPLES_SO_FAR
        self._tools = Tools(self._memory, self._note_sample, defers_table=config.gpu is not None)
        self._batches = 0

    def _note_sample(self, place: int) -> None:
        self._stamps[place % len(self._stamps)] = perf_counter()

    def _memory(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """A worker writes straight into a slab, and the training process into pinned memory."""
        size, allocate = math.prod(shape) * dtype.itemsize, worker_context.allocator()
        if allocate is None and self._gpu is not None:
            with cuda.runtime.using(self._gpu):
                return cuda.runtime.empty_pinned(shape, dtype)
        memory = allocate(size) if allocate and size >= collate.LARGE_BYTES else None
        return None if memory is None else tensors.from_bytes(memory, dtype, tuple(shape))

    @property
    def reads_files(self) -> bool:
        return bool(self._path.plan and self._path.plan.trace.reads_files)

    def make(self, indices: Any) -> Any:
        """Return the batch, or None if the dataset's own code must make it."""
        is_plannable = self._is_possible and type(indices) is list and len(indices) >= FEWEST_SAMPLES
        if not is_plannable or not collate.table_is_stock():
            return None
        if self._samples_before_plan > 0:
            self._samples_before_plan -= len(indices)
            if self._samples_before_plan > 0:
                return None
            length = length_of(self._spec.dataset)
            if length is not None and length < _FEWEST_SAMPLES_IN_ALL:
                self._is_possible = False
                return None
        return self._path.make(indices, self._tools)

    def news(self) -> str | None:
        """Return what the fast path does, now and then, and only if that has changed."""
        self._batches += 1
        if self._batches > 64 and self._batches % 64:
            return None
        if _is_stock_collation(self._spec):
            summary = self._path.summary("there is too little to plan")
        else:
            summary = self._path.summary("collate_fn or batch_size=None needs single samples")
        is_new, self._summary = summary != self._summary, summary
        return summary if is_new else None


def needs_no_workers(spec: DatasetSpec, indices: Any, *, is_for_gpu: bool) -> bool:
    """Say whether the batches are rows that lie on a GPU, or small ones that are on their way there."""
    if not _is_stock_collation(spec) or type(indices) is not list or not indices or not collate.table_is_stock():
        return False
    plan = FastPath(spec.dataset, collate.collate_samples).prepare(indices, rows_only=True)
    if plan is None or plan.trace.maps_files:
        return False
    is_small = plan.row_bytes * len(indices) <= _LARGEST_WORKERLESS_BYTES and len(indices) >= plan.trace.fewest_samples
    return plan.trace.is_on_gpu or (is_for_gpu and is_small and plan.is_contiguous)
