"""Give a map-style dataset's batches to the fast path, where the loader's arguments allow that."""

import functools
import math
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from surefeed._base import cuda, system, worker_context
from surefeed._batches import collate
from surefeed._batches.spec import DatasetSpec, EpochConfig
from surefeed._batches.status import WorkerStatus
from surefeed._fastpath.entry import FastPath
from surefeed._fastpath.recorder import FEWEST_SAMPLES
from surefeed._fastpath.run import Tools
from surefeed._introspection.objects import length_of
from surefeed._pickling import tensors

# Making a plan takes about a millisecond. The training process makes one in each epoch, so that nothing of a
# dataset is kept after it. It waits with that if the last pass over a dataset of the same class ended early.
_FEWEST_SAMPLES_SO_FAR, _FEWEST_SAMPLES_IN_ALL = 128, 512
_left_early: "weakref.WeakSet[type]" = weakref.WeakSet()
_LARGEST_WORKERLESS_BYTES = 1 << 20  # the loop would notice the time that a larger batch takes to gather


def _is_stock_collation(spec: DatasetSpec) -> bool:
    return spec.batched and collate.is_default(spec.collate_fn)


def _note_sample(stamps: Any, place: int) -> None:
    stamps[place % len(stamps)] = perf_counter()


def _memory(gpu: int | None, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    """A worker writes straight into a slab, and the training process into pinned memory or torch's own."""
    size, allocate = math.prod(shape) * dtype.itemsize, worker_context.allocator()
    if allocate is None and gpu is not None:
        with cuda.runtime.using(gpu):
            return cuda.runtime.empty_pinned(shape, dtype)
    if size < collate.LARGE_BYTES:
        return None
    memory = allocate(size) if allocate else None
    return torch.empty(shape, dtype=dtype) if memory is None else tensors.from_bytes(memory, dtype, tuple(shape))


class Planned:
    """Lives as long as its fetcher."""

    def __init__(self, spec: DatasetSpec, status: WorkerStatus) -> None:
        self._spec, self._stamps = spec, status.stamps
        collate_fn = None if collate.is_default(spec.collate_fn) else spec.collate_fn
        self._path = FastPath(spec.dataset, collate.collate_samples, collate_fn)
        self.fusion, self.note_batch_done = self._path.fusion, self._path.note_batch_done
        self._summary, self._batches = "", 0

    def begin(self, config: EpochConfig) -> None:
        self._path.begin_epoch()
        is_in_worker, length = worker_context.current() is not None, length_of(self._spec.dataset)
        is_eager = is_in_worker or config.gpu is not None
        self._is_possible = self._spec.batched and (is_eager or length is None or length >= _FEWEST_SAMPLES_IN_ALL)
        self._waits = not is_eager and type(self._spec.dataset) in _left_early
        memory, note_sample = functools.partial(_memory, config.gpu), functools.partial(_note_sample, self._stamps)
        self._tools = Tools(memory, note_sample, config.gpu is not None, is_in_worker)
        self._counts_threads = not is_in_worker
        self._batches = self._samples = 0

    @property
    def reads_files(self) -> bool:
        return bool(self._path.plan and self._path.plan.facts.reads_files)

    def make(self, indices: Any) -> Any:
        """Return the batch or its `Samples`, or None if the dataset's own code must make it."""
        is_plannable = self._is_possible and type(indices) is list and len(indices) >= FEWEST_SAMPLES
        if not is_plannable or not collate.table_is_stock():
            return None
        if self._samples < _FEWEST_SAMPLES_SO_FAR:
            self._samples += len(indices)
            is_early = self._samples < _FEWEST_SAMPLES_SO_FAR
            (_left_early.add if is_early else _left_early.discard)(type(self._spec.dataset))
            if is_early and self._waits:
                return None
        if self._counts_threads and self._path.plan and self._path.plan.facts.has_photos:
            self._counts_threads, self._tools.threads = False, min(torch.get_num_threads(), system.usable_cores())
        return self._path.make(indices, self._tools)

    def news(self) -> str | None:
        """Return what the fast path does, now and then, and only if that has changed."""
        self._batches += 1
        if self._batches > 64 and self._batches % 64:
            return None
        summary = self._path.summary("there is too little to plan" if self._spec.batched else "batch_size is None")
        is_new, self._summary = summary != self._summary, summary
        return summary if is_new else None


def needs_no_workers(spec: DatasetSpec, indices: Any, *, is_for_gpu: bool) -> bool:
    """Say whether the batches are rows that lie on a GPU, or small ones that are on their way there."""
    if not _is_stock_collation(spec) or type(indices) is not list or not indices or not collate.table_is_stock():
        return False
    plan = FastPath(spec.dataset, collate.collate_samples).prepare(indices, rows_only=True)
    if plan is None or plan.facts.maps_files or not set(plan.looped) <= {"rows"}:
        return False
    is_small = plan.row_bytes * len(indices) <= _LARGEST_WORKERLESS_BYTES and len(indices) >= plan.facts.fewest_samples
    return plan.facts.is_on_gpu or (is_for_gpu and is_small and plan.is_contiguous)
