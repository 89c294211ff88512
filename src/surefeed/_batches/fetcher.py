"""Make batches one sample at a time: what map-style datasets and streams have in common."""

import abc
import contextlib
import heapq
import threading
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from surefeed._base import torch_internals
from surefeed._base.errors import add_note
from surefeed._batches import collate, seeds
from surefeed._batches.placing import Placer, has_large_part
from surefeed._batches.sample_runner import EventLoop, Raised
from surefeed._batches.spec import BatchRequest, BatchResult, DatasetSpec, EpochConfig, Key, Skip, name_index
from surefeed._batches.status import MAX_STAMPS, SINCE, STAGE, TASK, Stage, WorkerStatus
from surefeed._batches.stream import is_awaitable

SLOWEST_KEPT = 5
# Looking for slow samples in a batch that took less would cost more than loading it.
_WORTH_TIMING_SECONDS = 0.001
_FETCHING, _COLLATING = float(Stage.FETCHING), float(Stage.COLLATING)


class Fetcher(abc.ABC):
    """Lives as long as its copy of the dataset; `begin` starts each epoch."""

    config: EpochConfig
    must_shard_itself = False  # workers give the same samples unless the dataset sees to it

    def __init__(self, spec: DatasetSpec, status: WorkerStatus) -> None:
        self.spec, self.status = spec, status
        self._event_loop: EventLoop | None = None
        self._event_loop_lock = threading.Lock()
        self._default_collate = spec.collate_fn in (collate.default_collate, torch_internals.stock_collate())
        self._placing: bool | None = None if self._default_collate and spec.batched else False
        self._awaits: bool | None = None

    def begin(self, config: EpochConfig) -> None:
        self.config = config
        self._slowest = [0.0] * SLOWEST_KEPT
        if config.dataset_epoch is not None:
            self.spec.dataset.set_epoch(config.dataset_epoch)
        if config.pipe_seed is not None:
            torch_internals.seed_pipe(self.spec.dataset, config.pipe_seed)

    @abc.abstractmethod
    def worker_seed(self, config: EpochConfig) -> int:
        """The base of the seed that `get_worker_info` shows."""

    @abc.abstractmethod
    def name(self, index: Key) -> str:
        """A sample, as it follows the word "sample" in a message."""

    @abc.abstractmethod
    def name_batch(self, key: Key) -> str: ...

    @abc.abstractmethod
    def _identity(self, key: Key) -> bytes:
        """What, beside its position, a batch's seeds follow from."""

    @abc.abstractmethod
    def _fill(self, request: BatchRequest, result: BatchResult) -> None: ...

    def can_hand_over(self, result: BatchResult) -> bool:
        """Whether another worker could go on after this batch without loading the earlier ones again."""
        return True

    def failed(self, error: Exception) -> BatchResult:
        """The outcome of a request that could not even be begun."""
        result = BatchResult()
        result.error = error
        return result

    def seed(self, position: int, key: Key) -> None:
        config = self.config
        if config.seed is not None:
            seeds.seed_batch(config.seed, config.epoch, position, self._identity(key))

    def keeping_generators(self) -> contextlib.AbstractContextManager[None]:
        """For the training process: afterwards, the generators that `seed` touches are as they were."""
        return contextlib.nullcontext() if self.config.seed is None else seeds.preserved()

    def event_loop(self) -> EventLoop:
        with self._event_loop_lock:
            self._event_loop = self._event_loop or EventLoop()
            return self._event_loop

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return self.event_loop().wait_for(awaitable)

    def awaited(self, sample: Any) -> Any:
        return self.wait_for(sample) if is_awaitable(sample) else sample

    def make(self, request: BatchRequest) -> BatchResult:
        """Never raises an Exception: a failure is the result's `error`."""
        result, cells = BatchResult(), self.status.cells
        result.started = cells[SINCE] = perf_counter()
        cells[TASK] = result.number = request.number
        cells[STAGE] = _FETCHING
        try:
            self._fill(request, result)
        except Exception as error:  # it is raised in the training process, in the batch's turn
            result.error = error
        return result

    def _finisher(self, count: int) -> Callable[[Any], Any] | None:
        """What to do to each sample as it is made, if anything. The first sample decides."""
        if self._awaits is False and self._placing is False:
            return None
        placer = Placer(count)

        def finish(sample: Any) -> Any:
            awaits = is_awaitable(sample)
            self._awaits = self._awaits or awaits
            if awaits:
                sample = self.wait_for(sample)
            if self._placing is None:
                self._placing = has_large_part(sample) and collate.table_is_stock()
            return placer.place(sample) if self._placing else sample

        return finish

    def _blame(self, error: BaseException, index: Key) -> BaseException:
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            cause, error = error, RuntimeError(f"the dataset raised {type(error).__name__}")
            error.__cause__ = cause  # left as it is, it would pass for the end of the epoch or of the program
        add_note(error, f"Raised while loading sample {self.name(index)}.")
        return error

    def sift(
        self, result: BatchResult, samples: list[Any], indices: Sequence[Key], omit: tuple[int, ...] = ()
    ) -> tuple[list[Any], list[Key]]:
        """The good samples and their indices. A bad one is noted as skipped, or raised."""
        good, kept = [], []
        for place, (sample, index) in enumerate(zip(samples, indices)):
            if isinstance(sample, Raised):
                error = self._blame(sample.error, index)
                if not self.config.may_skip:
                    raise error
                result.skips += (Skip(place, self.name(index), error),)
            elif place in omit:
                result.omitted = True
            else:
                good.append(sample)
                kept.append(index)
        return good, kept

    def _durations(self, result: BatchResult, count: int) -> Sequence[float]:
        now = perf_counter()
        if count >= MAX_STAMPS or (now - result.started < _WORTH_TIMING_SECONDS and self._slowest[0]):
            return ()
        starts = np.asarray(self.status.stamps[:count])
        return list(np.diff(starts[starts >= result.started], append=now).tolist())

    def note_slow(self, result: BatchResult, seconds: Sequence[float], indices: Sequence[Key]) -> None:
        if seconds and max(seconds) > self._slowest[0]:
            for place in heapq.nlargest(SLOWEST_KEPT, range(len(seconds)), key=seconds.__getitem__):
                if seconds[place] > self._slowest[0]:
                    heapq.heapreplace(self._slowest, seconds[place])
                    result.slow += ((seconds[place], self.name(indices[place])),)

    def collate(self, result: BatchResult, samples: Any, indices: Any) -> None:
        cells = self.status.cells
        fetched = cells[SINCE] = perf_counter()
        cells[STAGE] = _COLLATING
        result.fetch_seconds = fetched - result.started
        count = len(indices) if hasattr(indices, "__len__") else 1
        if not count and (result.skips or result.omitted):
            return
        try:
            result.batch = self._collated(samples, indices)
        except Exception as error:  # passed on, with the samples' names
            add_note(error, f"Raised while collating samples {name_index(indices)}.")
            if isinstance(error, StopIteration):
                raise RuntimeError("collate_fn raised StopIteration") from error
            raise
        result.count = count or 1
        result.collate_seconds = perf_counter() - fetched

    def _collated(self, samples: Any, indices: Any) -> Any:
        if not self.spec.batched:
            return self.spec.collate_fn(samples[0])
        if self._default_collate:
            return collate.collate_samples(samples, indices)
        return self.spec.collate_fn(list(samples) if type(samples) is collate.Collated else samples)

    def close(self) -> None:
        if self._event_loop:
            self._event_loop.close()
            self._event_loop = None
