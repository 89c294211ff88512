"""Make batches with many samples in flight, across batch boundaries, in order."""

import abc
import collections
import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from surefeed._base import seeds
from surefeed._base.errors import warn
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.map_fetcher import MapFetcher
from surefeed._batches.sample_runner import PartialBatch, Raised, SampleRunner
from surefeed._batches.spec import BatchRequest, BatchResult, DatasetSpec, Key, Kind
from surefeed._batches.status import TASK, WHOLE_BATCH, Stage, WorkerStatus
from surefeed._batches.stream import is_awaitable
from surefeed._batches.stream_fetcher import StreamFetcher

_RACE = (
    "With concurrency above 1, samples draw from the global random generators in no fixed order, so "
    "seed= does not fix their values. Draw from a generator seeded by the sample's index and the "
    "epoch, do the drawing in collate_fn, or use concurrency=1."
)
_RACE_CHECKS = 3


class _Open(NamedTuple):
    request: BatchRequest
    result: BatchResult
    partial: PartialBatch
    indices: list[Any]


class ConcurrentFetcher(abc.ABC):
    """Serves one epoch. `start` and `finish` are for one thread; `on_done` runs on others."""

    def __init__(self, fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> None:
        self._fetcher, self._on_done, self._in_worker = fetcher, on_done, in_worker
        self._runner = SampleRunner(fetcher.config.options.concurrency, fetcher.status, fetcher.event_loop)
        self._open: collections.deque[_Open] = collections.deque()
        self._in_order = fetcher.config.in_order

    def __len__(self) -> int:
        return len(self._open)

    @abc.abstractmethod
    def _start(self, entry: _Open) -> None: ...

    @abc.abstractmethod
    def _collate(self, entry: _Open) -> None: ...

    def start(self, request: BatchRequest) -> None:
        result, partial = BatchResult(), PartialBatch(request.number, self._on_done)
        result.number, result.started = request.number, partial.started
        self._open.append(_Open(request, result, partial, []))
        self._start(self._open[-1])

    def finish(self) -> tuple[BatchRequest, BatchResult] | None:
        """Collate the oldest request if its samples are in; without `in_order`, any such request."""
        for entry in self._open:
            if entry.partial.done:
                self._open.remove(entry)
                try:
                    self._collate(entry)
                except Exception as error:  # it is raised in the training process, in the batch's turn
                    entry.result.error = error
                self._fetcher.status.enter(Stage.IDLE)
                return entry.request, entry.result
            if self._in_order:
                break
        return None

    def _seeding(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._in_worker else self._fetcher.keeping_generators()

    def _gathered(self, entry: _Open) -> list[Any]:
        partial, places = entry.partial, range(len(entry.indices))
        self._fetcher.note_slow(entry.result, [partial.seconds.get(place, 0.0) for place in places], entry.indices)
        return [partial.samples.get(place) for place in places]

    def _collate_at(self, position: int, entry: _Open, whole: tuple[Any, Key] | None = None) -> None:
        fetcher = self._fetcher
        fetcher.status.cells[TASK] = entry.request.number
        with self._seeding():
            fetcher.seed(position, entry.request.key)
            samples, indices = whole or fetcher.mend(
                entry.result, self._gathered(entry), entry.indices, entry.request.omit
            )
            fetcher.collate(entry.result, samples, indices)
        entry.result.fetch_seconds = sum(entry.partial.seconds.values()) / fetcher.config.options.concurrency

    def close(self) -> None:
        self._runner.close()


class ConcurrentMapFetcher(ConcurrentFetcher):
    _fetcher: MapFetcher

    def __init__(self, fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> None:
        super().__init__(fetcher, on_done, in_worker=in_worker)
        self._race_checks = 0 if fetcher.config.options.seed is None else _RACE_CHECKS
        self._undrawn: object = None
        self._is_async = inspect.iscoroutinefunction(getattr(type(fetcher.spec.dataset), "__getitem__", None))

    def _start(self, entry: _Open) -> None:
        fetcher, request, partial = self._fetcher, entry.request, entry.partial
        if self._race_checks and self._undrawn is None:
            self._undrawn = seeds.fingerprint()
        if fetcher.read_batch:
            self._runner.call(partial, WHOLE_BATCH, lambda request: fetcher.read_whole(request, entry.result), request)
            partial.expect(1)
            return
        entry.indices.extend(request.key if fetcher.spec.batched else [request.key])
        dataset = fetcher.spec.dataset
        wanted = [(place, index) for place, index in enumerate(entry.indices) if place not in request.omit]
        if self._is_async:
            load = (
                functools.partial(fetcher.retrier.await_call, dataset.__getitem__)
                if fetcher.retrier
                else dataset.__getitem__
            )
            self._runner.await_all(partial, [(place, load(index)) for place, index in wanted])
        else:
            for place, index in wanted:
                self._runner.call(partial, place, fetcher.load, index)
        partial.expect(len(wanted))

    def _collate(self, entry: _Open) -> None:
        whole = entry.partial.samples[WHOLE_BATCH] if self._fetcher.read_batch else None
        if isinstance(whole, Raised):
            raise whole.error
        if self._race_checks:
            self._race_checks = self._race_checks - 1 if self._in_worker else 0  # here the model draws too
            if seeds.fingerprint() != self._undrawn:
                self._race_checks = 0
                warn(_RACE)
        self._collate_at(entry.request.position, entry, whole)
        if self._race_checks:
            self._undrawn = seeds.fingerprint()
        self._fetcher.note_state(entry.result)


class ConcurrentStreamFetcher(ConcurrentFetcher):
    _fetcher: StreamFetcher

    def __init__(self, fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> None:
        super().__init__(fetcher, on_done, in_worker=in_worker)
        self._in_order = True
        self._to_take: queue.SimpleQueue[_Open | None] = queue.SimpleQueue()
        self._taker: threading.Thread | None = None
        self._closed = False

    def _start(self, entry: _Open) -> None:
        if self._fetcher.config.options.seed is not None:  # the generators are never seeded from a background thread
            with self._seeding():
                self._fetcher.seed(self._fetcher.stream.batches, None)
                self._take(entry)
            return
        self._to_take.put(entry)
        if self._taker is None:
            self._taker = threading.Thread(target=self._take_all, name="surefeed-stream", daemon=True)
            self._taker.start()

    def _take_all(self) -> None:
        while (entry := self._to_take.get()) is not None and not self._closed:
            self._take(entry)

    def _take(self, entry: _Open) -> None:
        partial = entry.partial
        with self._fetcher.status.taking(entry.request.number, on_thread=self._taker is not None):
            try:
                items, numbers = self._fetcher.take(entry.request, entry.result)
            except BaseException as error:  # on this thread no one would see it; it is raised in the batch's turn
                entry.result.error, items, numbers = error, [], range(0)
        if entry.result.end:
            items = []
        entry.indices.extend(numbers)
        awaitables = [(place, item) for place, item in enumerate(items) if is_awaitable(item)]
        for place, item in enumerate(items):
            if not is_awaitable(item):
                partial.put(place, item)
        if awaitables:
            self._runner.await_all(partial, awaitables)
        partial.expect(len(items))

    def _collate(self, entry: _Open) -> None:
        result = entry.result
        if result.cursor and not result.end and not result.error:
            self._collate_at(-1 - result.cursor.batches, entry)

    def close(self) -> None:
        self._closed = True
        self._to_take.put(None)
        if self._taker and self._taker is not threading.current_thread():
            self._taker.join(1.0)
        super().close()


# The fetchers for each kind of dataset.

_FETCHERS: dict[Kind, Callable[..., Fetcher]] = {"map": MapFetcher, "stream": StreamFetcher}
_CONCURRENT: dict[Kind, Callable[..., ConcurrentFetcher]] = {
    "map": ConcurrentMapFetcher,
    "stream": ConcurrentStreamFetcher,
}


def fetcher_for(spec: DatasetSpec, status: WorkerStatus) -> Fetcher:
    return _FETCHERS[spec.kind](spec, status)


def concurrent_for(fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> ConcurrentFetcher | None:
    """Return a concurrent fetcher for the epoch that `fetcher` has begun, or None if `concurrency` is 1."""
    if fetcher.config.options.concurrency == 1:
        return None
    return _CONCURRENT[fetcher.spec.kind](fetcher, on_done, in_worker=in_worker)
