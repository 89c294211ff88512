"""Batches of a map-style dataset, made by its own code or by a plan."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import Subset

from surefeed._base import cuda, processes, seeds, system
from surefeed._base.errors import add_note
from surefeed._batches import collate, failures, stream
from surefeed._batches.failures import Retrier, may_pass
from surefeed._batches.fetcher import Fetcher, Samples
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, DatasetSpec, EpochConfig, Key, Located, name_index
from surefeed._batches.status import SINCE, WorkerStatus
from surefeed._objects import samples, tensors
from surefeed._objects.parts import length_of
from surefeed._plans import entry
from surefeed._plans.entry import FastPath
from surefeed._plans.recorder import FEWEST_SAMPLES
from surefeed._plans.run import Tools

# Give a map-style dataset's batches to the fast path, where the loader's arguments allow that.

# Making a plan takes about a millisecond. The training process makes one in each epoch, so that nothing of a
# dataset is kept after it. It waits with that if the last pass over a dataset of the same class ended early.
_FEWEST_SAMPLES_SO_FAR, _FEWEST_SAMPLES_IN_ALL = 128, 512
_WORTH_A_PLAN_SECONDS = 0.02  # after a batch that takes this long, even a small dataset gets a plan
_left_early: "weakref.WeakSet[type]" = weakref.WeakSet()
_LARGEST_WORKERLESS_BYTES = 1 << 20  # the loop would notice the time that a larger batch takes to gather


def _is_stock_collation(spec: DatasetSpec) -> bool:
    return spec.batched and collate.is_default(spec.collate_fn)


def _note_sample(stamps: Any, place: int) -> None:
    stamps[place % len(stamps)] = perf_counter()


def _memory(gpu: int | None, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    """Return memory for a planned batch: a slab in a worker, and else pinned memory or torch's own."""
    size, allocate = math.prod(shape) * dtype.itemsize, processes.batch_allocator()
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
        is_in_worker = processes.current_worker() is not None
        is_eager = is_in_worker or config.gpu is not None
        length = None if is_eager else length_of(self._spec.dataset)  # torch's workers never ask for it
        self.is_possible = self._spec.batched and (length is None or length >= _FEWEST_SAMPLES_IN_ALL)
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
        is_plannable = type(indices) is list and len(indices) >= FEWEST_SAMPLES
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
        made = self._path.make(indices, self._tools)
        if made is None and self._samples >= _FEWEST_SAMPLES_SO_FAR and self._path.has_given_up:
            self.is_possible = False
        return made

    def note_slow_batch(self) -> None:
        self.is_possible, self._waits = self._spec.batched and not self._path.has_given_up, False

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


# Batches of a map-style dataset.


def _batch_reader(dataset: Any) -> Callable[[Key], Any] | None:
    """Return the dataset's `__getitems__`, unless it is only a Subset's loop over single samples."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__ and not _batch_reader(dataset.dataset):
        return None
    if hasattr(type(dataset), "__surefeed_batch_reader__"):
        return dataset.__surefeed_batch_reader__()
    return getattr(dataset, "__getitems__", None) or None


class _Retried:
    def __init__(self, load: Callable[[Key], Any]) -> None:
        self._load = load

    def __getitem__(self, index: Key) -> Any:
        return self._load(index)


class MapFetcher(Fetcher):
    _planned: Planned | None = None

    def begin(self, config: EpochConfig) -> None:
        super().begin(config)
        dataset = self.spec.dataset
        self.read_batch = _batch_reader(dataset) if self.spec.batched else None
        if config.options.optimize and not processes.is_checking.get():
            self._planned = self._planned or Planned(self.spec, self.status)
            self._planned.begin(config)
        else:
            self._planned = None
        self._stateful, self._cheap = stream.is_stateful(dataset), stream.CheapStates()
        options = config.options
        # With `seed`, a failed try must leave no trace in the draws.
        is_exact = options.seed is not None and options.concurrency == 1
        rewinder = functools.partial(seeds.rewinder, self.held) if is_exact else None
        self.retrier = Retrier(options.max_retries, self.status, rewinder) if options.max_retries else None
        if config.cursor and stream.is_exact(config.cursor.state):
            stream.resume_from_state(dataset, config.cursor.state, lambda _: None)
            self._replay(config.cursor)
        if options.concurrency > 1 and options.seed is not None:  # so that workers do not begin with the same draws
            seeds.seed_held(self._held, options.seed, config.epoch, -1 - config.worker_id, b"")

    def _replay(self, cursor: Cursor) -> None:
        """Make again, and drop, the batches that followed the state."""
        config = self.config
        for epoch, position, key, omit in cursor.replay:
            self.config = config._replace(epoch=epoch)
            self.make(BatchRequest(0, position, key, tuple(omit)))
        self.config, self._cheap = config, stream.CheapStates()

    def load(self, index: Key) -> Any:
        """Load one sample, with its retries, and await it if it is awaitable."""
        return self._call(self.spec.dataset.__getitem__, index)

    def _call(self, read: Callable[[Key], Any], key: Key) -> Any:
        if self.retrier is None:
            return self.awaited(read(key))
        return self.retrier.call(lambda key: self.awaited(read(key)), key)

    def _refill(self, result: BatchResult, found: Samples, gaps: list[int]) -> Samples:
        """Fill each gap with another of the batch's indices. That is loaded anew, to get its own random draws."""
        good = list(zip(found.values, found.indices))
        for place, (sample, index) in zip(gaps, itertools.cycle(good)):
            again = self._try(index)
            same_form = not isinstance(again, Raised) and samples.form_of(again) == samples.form_of(sample)
            found.values.insert(place, again if same_form else sample)
            found.indices.insert(place, index)
        return found

    def _try(self, index: Key) -> Any:
        try:
            return self._call(self.read_batch, [index])[0] if self.read_batch else self.load(index)
        except Exception as error:  # it is no sample of this batch's, or has been loaded once already
            return Raised(error)

    def _more_voters(self, count: int) -> list[Any]:
        length = length_of(self.spec.dataset)
        if length is None:
            return []
        with seeds.preserved(self.held):
            found = [self._try(index) for index in sorted({at * length // count for at in range(count)})]
        return [sample for sample in found if not isinstance(sample, Raised)]

    def seed(self, position: int, key: Key) -> None:
        if self.config.options.seed is not None:
            super().seed(position + self.config.first_position, key)

    def locate(self, index: Key, error: BaseException | None = None) -> Located:
        return failures.locate(self.spec.dataset, index, error)

    def name_batch(self, key: Key) -> str:
        return f"samples {name_index(key)}"

    def _identity(self, key: Key) -> bytes:
        return seeds.key_bytes(key)

    def note_state(self, result: BatchResult) -> None:
        if self.retrier:
            result.retries = self.retrier.take_count()
        if self._stateful:
            dataset, is_here = self.spec.dataset, not self.config.num_workers and self.config.options.concurrency == 1
            state = self._cheap.take(dataset, None) if is_here else self._cheap.take_now_and_then(dataset)
            result.cursor = Cursor(state=state, ask=(lambda _: stream.take_state(dataset, None)) if is_here else None)

    def _fill(self, request: BatchRequest, result: BatchResult) -> None:
        try:
            self.seed(request.position, request.key)
            indices = request.key if self.spec.batched else [request.key]
            may_plan = self._planned and self._planned.is_possible and not (request.omit or request.alone)
            if may_plan and self._fill_by_plan(indices, result):
                return
            if self.read_batch:
                samples, indices = self.read_whole(request, result)
            else:
                if type(indices) is not list:
                    indices = list(indices)
                if self._planned and self._planned.fusion.is_possible:
                    with self._planned.fusion.in_place():
                        samples, failed = self._read_each(indices, request.omit)
                else:
                    samples, failed = self._read_each(indices, request.omit)
                self.note_slow(result, self._durations(result, len(indices)), indices)
                if request.omit or failed:
                    samples, indices = self.mend(result, samples, indices, request.omit)
            self.collate(result, samples, indices)
        finally:
            self.note_state(result)
            if self._planned:
                self._planned.note_batch_done()
                if result.fetch_seconds > _WORTH_A_PLAN_SECONDS:
                    self._planned.note_slow_batch()
                if news := self._planned.news():
                    result.plan = news

    def _fill_by_plan(self, indices: Key, result: BatchResult) -> bool:
        assert self._planned
        made = self._planned.make(indices)
        if made is None:
            return False
        if self._planned.reads_files:
            self.note_slow(result, self._durations(result, len(indices)), indices)
        if type(made) is entry.Samples:
            self.collate(result, made.values, indices)
        else:
            result.batch, result.count, result.fetch_seconds = made, len(indices), perf_counter() - result.started
        return True

    def _read_each(self, indices: list[Key], omit: tuple[int, ...]) -> tuple[list[Any], bool]:
        """Return the samples, and whether a `Raised` is among them."""
        dataset = _Retried(self.load) if self.retrier else self.spec.dataset
        stamps = self.status.stamps if len(indices) < len(self.status.stamps) else [0.0] * len(indices)
        finish = self._finisher(len(indices))
        samples: list[Any] = []
        failed, now = False, perf_counter
        for place, index in enumerate(indices):
            stamps[place] = now()
            if omit and place in omit:
                samples.append(None)
                continue
            try:
                samples.append(dataset[index] if finish is None else finish(dataset[index]))
            except Exception as error:  # `sift` raises it or counts it as skipped
                samples.append(Raised(error))
                failed = True
                if not self.config.may_skip:
                    break
        return samples, failed

    def read_whole(self, request: BatchRequest, result: BatchResult) -> tuple[Any, Key]:
        """Return the samples of `__getitems__`. If that fails, single calls find the samples at fault."""
        assert self.read_batch
        read, indices, failure = self.read_batch, request.key, None
        if not request.alone and not request.omit:
            try:
                return self._call(read, indices), indices
            except Exception as error:  # raised below, unless a single sample is found to be its cause
                failure = error
        probes: list[Any] = []
        for place, index in enumerate(indices):
            self.status.stamps[place % len(self.status.stamps)] = perf_counter()
            try:
                probes.append(None if place in request.omit else self._call(read, [index]))
            except Exception as error:  # `sift` raises it or counts it as skipped
                probes.append(Raised(error))
        kept = self.sift(result, probes, list(indices), request.omit).indices
        gaps = [place for place, probe in enumerate(probes) if isinstance(probe, Raised) or place in request.omit]
        for place, index in zip(gaps, itertools.cycle(kept[:])) if self.refills else ():
            kept.insert(place, index)
        if failure and not result.skips and not (self.retrier and may_pass(failure)):
            add_note(failure, f"Raised while loading samples {name_index(indices)} together.")
            raise failure
        self.status.cells[SINCE] = perf_counter()  # no single sample is in hand from here on
        if self.config.options.concurrency == 1 or request.alone:
            self.seed(request.position, request.key)
        return (self._call(read, kept) if kept else []), kept
