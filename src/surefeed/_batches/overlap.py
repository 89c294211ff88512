"""Make batches with many samples in flight, across batch boundaries, in order."""

import collections
import contextlib
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import warn
from .._wire.board import TASK, WHOLE_BATCH, Stage
from . import seeds, states
from .fetch import Fetcher
from .lanes import Gathering, Lanes, Raised
from .recipe import Cursor, Job, Made
from .stream import is_awaitable

_RACE = (
    "With concurrency above 1, samples draw from the global random generators in no fixed order, so "
    "seed= does not fix their values. Draw from a generator seeded by the sample's index and the "
    "epoch, do the drawing in collate_fn, or use concurrency=1."
)
_RACE_CHECKS = 3


class _Open(NamedTuple):
    job: Job
    made: Made
    gathering: Gathering
    indices: list[Any]


class Overlap:
    """Serves one epoch. `start` and `finish` are for one thread; `on_done` runs on others."""

    def __init__(self, fetcher: Fetcher, on_done: Callable[[], None], *, in_worker: bool) -> None:
        self._fetcher, self._on_done, self._in_worker = fetcher, on_done, in_worker
        self._lanes = Lanes(fetcher.plan.concurrency, fetcher.board, fetcher.event_loop)
        self._open: collections.deque[_Open] = collections.deque()
        self._seeded = fetcher.plan.seed is not None
        self._race_checks = _RACE_CHECKS if self._seeded and not fetcher.recipe.is_stream else 0
        self._undrawn: Any = None
        self._to_take: queue.SimpleQueue[_Open | None] = queue.SimpleQueue()
        self._taker: threading.Thread | None = None
        self._closed = False
        getitem = getattr(type(fetcher.recipe.dataset), "__getitem__", None)
        self._is_async = inspect.iscoroutinefunction(getitem)

    def __len__(self) -> int:
        return len(self._open)

    def start(self, job: Job) -> None:
        fetcher, made = self._fetcher, Made()
        gathering = Gathering(job.number, self._on_done)
        made.started = gathering.started
        entry = _Open(job, made, gathering, [])
        self._open.append(entry)
        if self._race_checks and self._undrawn is None:
            self._undrawn = seeds.fingerprint()
        if fetcher.stream is not None:
            self._start_stream(entry)
        elif fetcher.read_batch:
            self._lanes.call(gathering, WHOLE_BATCH, lambda job: fetcher.read_whole(job, made), job)
            gathering.expect(1)
        else:
            entry.indices.extend(job.key if fetcher.recipe.batched else [job.key])
            dataset = fetcher.recipe.dataset
            wanted = [(place, index) for place, index in enumerate(entry.indices) if place not in job.omit]
            if self._is_async:
                self._lanes.await_all(gathering, [(place, dataset[index]) for place, index in wanted])
            else:
                for place, index in wanted:
                    self._lanes.call(gathering, place, dataset.__getitem__, index)
            gathering.expect(len(wanted))

    def _start_stream(self, entry: _Open) -> None:
        if self._seeded:  # the generators are never seeded from a background thread
            assert self._fetcher.stream
            with self._seeding():
                self._fetcher.seed(self._fetcher.stream.batches, None)
                self._take(entry)
            return
        self._to_take.put(entry)
        if self._taker is None:
            self._taker = threading.Thread(target=self._take_all, name="surefeed-stream", daemon=True)
            self._taker.start()

    def _seeding(self) -> Any:
        return seeds.preserved() if self._seeded and not self._in_worker else contextlib.nullcontext()

    def _take_all(self) -> None:
        while (entry := self._to_take.get()) is not None and not self._closed:
            self._take(entry)

    def _take(self, entry: _Open) -> None:
        board, gathering = self._fetcher.board, entry.gathering
        board.cells[TASK] = entry.job.number
        board.enter(Stage.FETCHING)
        try:
            items, numbers = self._fetcher.take(entry.job, entry.made)
        except BaseException as error:
            entry.made.error, items, numbers = error, [], range(0)
        board.enter(Stage.IDLE)
        if entry.made.end:
            items = []
        entry.indices.extend(numbers)
        awaitables = [(place, item) for place, item in enumerate(items) if is_awaitable(item)]
        for place, item in enumerate(items):
            if not is_awaitable(item):
                gathering.put(place, item)
        if awaitables:
            self._lanes.await_all(gathering, awaitables)
        gathering.expect(len(items))

    def finish(self, in_order: bool = True) -> tuple[Job, Made] | None:
        """Collate the oldest job if its samples are in; without `in_order`, any such job."""
        for entry in self._open:
            if entry.gathering.done:
                self._open.remove(entry)
                try:
                    self._collate(entry)
                except Exception as error:
                    entry.made.error = error
                self._fetcher.board.enter(Stage.IDLE)
                return entry.job, entry.made
            if in_order or self._fetcher.stream is not None:
                break
        return None

    def _collate(self, entry: _Open) -> None:
        fetcher, (job, made, gathering, indices) = self._fetcher, entry
        if made.end or made.error:
            return
        if fetcher.read_batch:
            whole = gathering.samples[WHOLE_BATCH]
            if isinstance(whole, Raised):
                raise whole.error
            samples, indices = whole
        else:
            places = range(len(indices))
            fetcher.note_slow(made, [gathering.seconds.get(place, 0.0) for place in places], indices)
            samples, indices = fetcher.sift(made, [gathering.samples.get(p) for p in places], indices, job.omit)
        if self._race_checks:
            self._race_checks = self._race_checks - 1 if self._in_worker else 0  # here the model draws too
            if seeds.fingerprint() != self._undrawn:
                self._race_checks = 0
                warn(_RACE)
        fetcher.board.cells[TASK] = job.number
        with self._seeding():
            fetcher.seed(-1 - made.cursor.batches if made.cursor else job.position, job.key)
            fetcher.collate(made, samples, indices)
        made.fetch_seconds = sum(gathering.seconds.values()) / fetcher.plan.concurrency
        if self._race_checks:
            self._undrawn = seeds.fingerprint()
        if fetcher.stream is None and states.is_stateful(fetcher.recipe.dataset):
            made.cursor = Cursor(state=states.snapshot(fetcher.recipe.dataset, None))

    def close(self) -> None:
        self._closed = True
        self._to_take.put(None)
        if self._taker and self._taker is not threading.current_thread():
            self._taker.join(1.0)
        self._lanes.close()
