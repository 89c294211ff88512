"""Make batches one sample at a time."""

import heapq
import struct
import threading
from collections.abc import Awaitable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from torch.utils.data import Subset

from .. import _torch
from .._errors import add_note
from .._wire.board import MAX_STAMPS, SINCE, STAGE, TASK, Board, Stage
from . import collate, seeds, states
from .lanes import EventLoop, Raised
from .placing import Placer, has_large_part
from .recipe import Cursor, Job, Made, Plan, Recipe, Skip, name_index
from .stream import Stream, is_awaitable

SLOWEST_KEPT = 5
# Looking for slow samples in a batch that took less would cost more than loading it.
_WORTH_TIMING_SECONDS = 0.001
_FETCHING, _COLLATING = float(Stage.FETCHING), float(Stage.COLLATING)


def _batch_reader(dataset: Any) -> Any:
    """The dataset's `__getitems__`, unless it is only a Subset's loop over single samples."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__ and not _batch_reader(dataset.dataset):
        return None
    if hasattr(type(dataset), "__surefeed_batch_reader__"):
        return dataset.__surefeed_batch_reader__()
    return getattr(dataset, "__getitems__", None) or None


class Fetcher:
    """Lives as long as its copy of the dataset; `begin` starts each epoch."""

    def __init__(self, recipe: Recipe, board: Board) -> None:
        self.recipe, self.board = recipe, board
        self.stream: Stream | None = None
        self._event_loop: EventLoop | None = None
        self._event_loop_lock = threading.Lock()
        self._default_collate = recipe.collate_fn in (collate.default_collate, _torch.stock_collate)
        self._placing: bool | None = None if self._default_collate and recipe.batched else False
        self._awaits: bool | None = None

    def begin(self, plan: Plan) -> None:
        self.plan = plan
        dataset = self.recipe.dataset
        self._slowest = [0.0] * SLOWEST_KEPT
        self.read_batch = None if self.recipe.is_stream or not self.recipe.batched else _batch_reader(dataset)
        self._stateful = states.is_stateful(dataset)
        self._stream_identity = struct.pack("<qq", plan.rank, plan.worker_id)
        if plan.dataset_epoch is not None:
            dataset.set_epoch(plan.dataset_epoch)
        if plan.pipe_seed is not None:
            _torch.seed_pipe(dataset, plan.pipe_seed)
        if not self.recipe.is_stream:
            if plan.cursor and plan.cursor.state is not None:
                states.resume(dataset, plan.cursor.state, lambda _: None)
            return
        self.stream = None
        self.seed(-1, None)
        self.stream = Stream(dataset, plan, self.wait_for)
        if plan.cursor and plan.cursor.state is None:
            self._replay(plan.cursor)

    def _replay(self, cursor: Cursor) -> None:
        """Take again, with the same draws, what was handed out before."""
        assert self.stream
        size = -(-cursor.samples // max(cursor.batches, 1))
        while not cursor.ended and self.stream.samples < cursor.samples and not self.stream.ended:
            self.seed(self.stream.batches, None)
            self.stream.take(min(size, cursor.samples - self.stream.samples), self.board.stamps, _discard)
        if self.stream.ended and self.stream.samples < cursor.samples:
            raise ValueError(
                f"The checkpoint is {cursor.samples} samples into this stream, which now ends after "
                f"{self.stream.samples}. Resume with the data that it was saved with."
            )
        self.stream.batches, self.stream.samples, self.stream.ended, _ = cursor

    def seed(self, position: int, key: Any) -> None:
        plan = self.plan
        if plan.seed is not None:
            identity = self._stream_identity if self.recipe.is_stream else seeds.key_bytes(key)
            seeds.seed_batch(plan.seed, plan.epoch, position, identity)

    def event_loop(self) -> EventLoop:
        with self._event_loop_lock:
            self._event_loop = self._event_loop or EventLoop()
            return self._event_loop

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return self.event_loop().wait_for(awaitable)

    def make(self, job: Job) -> Made:
        """Never raises an Exception: a failure is the result's `error`."""
        made, cells = Made(), self.board.cells
        made.started = cells[SINCE] = perf_counter()
        cells[TASK] = job.number
        cells[STAGE] = _FETCHING
        try:
            if self.stream is not None:
                self._make_from_stream(job, made)
            else:
                self.seed(job.position, job.key)
                self._make_from_indices(job, made)
        except Exception as error:
            made.error = error
        if self._stateful and self.stream is None:
            made.cursor = Cursor(state=states.snapshot(self.recipe.dataset, None))
        return made

    def _make_from_indices(self, job: Job, made: Made) -> None:
        indices = job.key if self.recipe.batched else [job.key]
        if self.read_batch:
            samples, indices = self.read_whole(job, made)
        else:
            if type(indices) is not list:
                indices = list(indices)
            samples = self._read_each(indices, job.omit)
            self.note_slow(made, self._durations(made, len(indices)), indices)
            if job.omit or self._failed:
                samples, indices = self.sift(made, samples, indices, job.omit)
        self.collate(made, samples, indices)

    def _read_each(self, indices: list[Any], omit: tuple[int, ...]) -> list[Any]:
        dataset = self.recipe.dataset
        stamps = self.board.stamps if len(indices) < MAX_STAMPS else [0.0] * len(indices)
        finish = self._finisher(len(indices))
        samples: list[Any] = []
        self._failed = False
        for place, index in enumerate(indices):
            stamps[place] = perf_counter()
            if omit and place in omit:
                samples.append(None)
                continue
            try:
                samples.append(finish(dataset[index]) if finish else dataset[index])
            except Exception as error:
                samples.append(Raised(error))
                self._failed = True
                if not self.plan.may_skip:
                    break
        return samples

    def _finisher(self, count: int) -> Any:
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

    def read_whole(self, job: Job, made: Made) -> tuple[Any, Any]:
        """Samples from `__getitems__`. If that fails, single calls find the samples at fault."""
        assert self.read_batch
        read, indices, failure = self.read_batch, job.key, None

        def call(some: Any) -> Any:
            samples = read(some)
            return self.wait_for(samples) if is_awaitable(samples) else samples

        if not job.alone and not job.omit:
            try:
                return call(indices), indices
            except Exception as error:
                failure = error
        probes: list[Any] = []
        for place, index in enumerate(indices):
            self.board.stamps[place % MAX_STAMPS] = perf_counter()
            try:
                probes.append(None if place in job.omit else call([index]))
            except Exception as error:
                probes.append(Raised(error))
        _, kept = self.sift(made, probes, list(indices), job.omit)
        if failure and not made.skips:
            add_note(failure, f"Raised while loading samples {name_index(indices)} together.")
            raise failure
        self.board.cells[SINCE] = perf_counter()  # no single sample is in hand from here on
        if self.plan.concurrency == 1 or job.alone:
            self.seed(job.position, job.key)
        return (call(kept) if kept else []), kept

    def _make_from_stream(self, job: Job, made: Made) -> None:
        assert self.stream
        self.seed(self.stream.batches, None)
        finish = self._finisher(job.key) or self._await_if_needed

        def guarded(item: Any) -> Any:
            try:
                return finish(item)
            except Exception as error:
                return _RaisedLater(error)

        items, numbers = self.take(job, made, guarded)
        if not made.end:
            self.note_slow(made, self._durations(made, len(items)), numbers)
            self.collate(made, *self.sift(made, items, numbers))

    def _await_if_needed(self, item: Any) -> Any:
        return self.wait_for(item) if is_awaitable(item) else item

    def take(self, job: Job, made: Made, finish: Any = None) -> tuple[list[Any], range]:
        """A stream's next items, and their numbers in it."""
        stream = self.stream
        assert stream
        first = stream.samples
        items = stream.take(job.key, self.board.stamps, finish)
        made.cursor = stream.cursor()
        if self.plan.may_skip:
            for place, item in enumerate(items):
                if type(item) is Raised and stream.died_at(items, place):
                    add_note(item.error, "It can't be skipped, as the stream ended with it: catch it in __iter__.")
                    raise self._blame(item.error, first + place)
        short = self.recipe.drop_last and stream.ended and len(items) < job.key
        must_raise = short and not self.plan.may_skip and any(isinstance(item, Raised) for item in items)
        made.end = not items or (short and not must_raise)
        if made.end:
            for item in items:
                _discard(item)
        return items, range(first, first + len(items))

    def _blame(self, error: BaseException, index: Any) -> BaseException:
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            cause, error = error, RuntimeError(f"the dataset raised {type(error).__name__}")
            error.__cause__ = cause  # left as it is, it would pass for the end of the epoch or of the program
        add_note(error, f"Raised while loading sample {self._name(index)}.")
        return error

    def _name(self, index: Any) -> str:
        return f"{index} of stream {self.plan.worker_id}" if self.recipe.is_stream else name_index(index)

    def sift(
        self, made: Made, samples: list[Any], indices: Sequence[Any], omit: tuple[int, ...] = ()
    ) -> tuple[list[Any], list[Any]]:
        """The good samples and their indices. A bad one is noted as skipped, or raised."""
        good, kept = [], []
        for place, (sample, index) in enumerate(zip(samples, indices)):
            if isinstance(sample, Raised):
                error = self._blame(sample.error, index)
                if not self.plan.may_skip:
                    raise error
                made.skips += (Skip(place, self._name(index), error),)
            elif place in omit:
                made.omitted = True
            else:
                good.append(sample)
                kept.append(index)
        return good, kept

    def _durations(self, made: Made, count: int) -> Any:
        now = perf_counter()
        if count >= MAX_STAMPS or (now - made.started < _WORTH_TIMING_SECONDS and self._slowest[0]):
            return ()
        starts = np.asarray(self.board.stamps[:count])
        return np.diff(starts[starts >= made.started], append=now).tolist()

    def note_slow(self, made: Made, seconds: Sequence[float], indices: Sequence[Any]) -> None:
        if seconds and max(seconds) > self._slowest[0]:
            for place in heapq.nlargest(SLOWEST_KEPT, range(len(seconds)), key=seconds.__getitem__):
                if seconds[place] > self._slowest[0]:
                    heapq.heapreplace(self._slowest, seconds[place])
                    made.slow += ((seconds[place], self._name(indices[place])),)

    def collate(self, made: Made, samples: Any, indices: Any) -> None:
        cells = self.board.cells
        fetched = cells[SINCE] = perf_counter()
        cells[STAGE] = _COLLATING
        made.fetch_seconds = fetched - made.started
        count = len(indices) if hasattr(indices, "__len__") else 1
        if not count and (made.skips or made.omitted):
            return
        try:
            if not self.recipe.batched:
                made.batch = self.recipe.collate_fn(samples[0])
            elif self._default_collate:
                made.batch = collate.collate_samples(samples, indices)
            else:
                made.batch = self.recipe.collate_fn(list(samples) if type(samples) is collate.Collated else samples)
        except Exception as error:
            add_note(error, f"Raised while collating samples {name_index(indices)}.")
            if isinstance(error, StopIteration):
                raise RuntimeError("collate_fn raised StopIteration") from error
            raise
        made.count = count or 1
        made.collate_seconds = perf_counter() - fetched

    def close(self) -> None:
        self.stream = None
        if self._event_loop:
            self._event_loop.close()
            self._event_loop = None


class _RaisedLater(Raised):
    """An awaitable that a stream yielded has failed. The stream itself is unharmed."""


def _discard(item: Any) -> None:
    if is_awaitable(item):
        getattr(item, "close", int)()
