"""Many samples in flight at once: threads for ordinary code, tasks for awaitables."""

import asyncio
import collections
import contextlib
import contextvars
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch

from surefeed._batches.status import ROWS, WorkerStatus


class Raised:
    """Stands for the sample whose loading raised."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class PartialBatch:
    """The samples of one job, as they come in. `on_done` runs on the thread that brings the last."""

    def __init__(self, number: int, on_done: Callable[[], None]) -> None:
        self.number = number
        self.samples: dict[int, Any] = {}
        self.seconds: dict[int, float] = {}
        self.started = time.perf_counter()
        self.done = False
        self._expected = -1
        self._on_done = on_done

    def expect(self, count: int) -> None:
        self._expected = count
        self._check()

    def put(self, place: int, sample: Any, seconds: float = 0.0) -> None:
        self.seconds[place] = seconds
        self.samples[place] = sample
        self._check()

    def _check(self) -> None:
        if len(self.samples) == self._expected:
            self.done = True
            self._on_done()


class EventLoop:
    """An event loop on a thread of its own, so that it also works where another loop is running."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="surefeed-async", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_forever()
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        async def awaited() -> Any:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(awaited(), self.loop).result()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)


_JOIN_SECONDS = 1.0


class SampleRunner:
    """Runs at most `width` samples at a time, in the order given. Threads start as they are needed."""

    def __init__(self, width: int, status: WorkerStatus, event_loop: Callable[[], EventLoop]) -> None:
        self._width, self._notes, self._event_loop = width, status.in_flight, event_loop
        status.cells[ROWS] = max(status.cells[ROWS], width)
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._waiting: collections.deque[Any] = collections.deque()
        self._free_rows = list(range(width))
        self._tasks: set[Any] = set()
        self._closed = False
        self._grad_enabled = torch.is_grad_enabled()

    def call(self, partial: PartialBatch, place: int, load: Callable[[Any], Any], index: Any) -> None:
        self._calls.put((partial, place, load, index))
        if len(self._threads) < self._width:
            context = contextvars.copy_context()  # with NumPy's error modes and the decimal context
            thread = threading.Thread(target=context.run, args=(self._serve, len(self._threads)), daemon=True)
            thread.name = f"surefeed-sample-{len(self._threads)}"
            thread.start()
            self._threads.append(thread)

    def _begin(self, row: int, partial: PartialBatch, place: int) -> float:
        notes = self._notes
        notes[3 * row], notes[3 * row + 1] = partial.number, place
        start = notes[3 * row + 2] = time.perf_counter()
        return start

    def _serve(self, row: int) -> None:
        torch.set_grad_enabled(self._grad_enabled)  # the mode is per thread
        while (call := self._calls.get()) is not None and not self._closed:
            partial, place, load, index = call
            start = self._begin(row, partial, place)
            try:
                sample = load(index)
                if inspect.isawaitable(sample):
                    sample = self._event_loop().wait_for(sample)
            except BaseException as error:  # it is raised or skipped when its batch is collated
                sample = Raised(error)
            self._notes[3 * row + 2] = 0
            partial.put(place, sample, time.perf_counter() - start)
            del call, partial, sample

    def await_all(self, partial: PartialBatch, awaitables: list[tuple[int, Awaitable[Any]]]) -> None:
        self._waiting.extend((partial, place, awaitable) for place, awaitable in awaitables)
        self._event_loop().loop.call_soon_threadsafe(self._start_tasks)

    def _start_tasks(self) -> None:
        for _ in range(min(len(self._free_rows), len(self._waiting))):
            task = asyncio.ensure_future(self._drain(self._free_rows.pop()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _drain(self, row: int) -> None:
        while self._waiting and not self._closed:
            partial, place, awaitable = self._waiting.popleft()
            start = self._begin(row, partial, place)
            try:
                sample = await awaitable
            except BaseException as error:  # it is raised or skipped when its batch is collated
                sample = Raised(error)
            self._notes[3 * row + 2] = 0
            partial.put(place, sample, time.perf_counter() - start)
        self._free_rows.append(row)

    def close(self) -> None:
        """Drop what has not begun. A sample that is stuck is left to its daemon thread."""
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                awaitable = self._waiting.popleft()[2]
                if hasattr(awaitable, "close"):
                    awaitable.close()
        for _ in self._threads:
            self._calls.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
