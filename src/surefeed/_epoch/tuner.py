"""Measure an epoch for `num_workers="auto"`, and say when its number of workers should change."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from surefeed._base import system
from surefeed._epoch.counters import Counters
from surefeed._executors.local import liveness
from surefeed._executors.protocol import Usage
from surefeed._executors.worker_count import Measured, WorkerCount

_STRETCH_SECONDS = 0.3
_WORKER_BYTES = 32 << 20  # the least that one is taken to need


class _Totals(NamedTuple):
    at: float
    batches: int
    waited: float
    cpu: float


class Tuner:
    def __init__(self, choice: WorkerCount, counters: Counters) -> None:
        self._choice, self._counters = choice, counters
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._start: _Totals | None = None
        self._from_batch = self._counters.batches + self._choice.count  # each worker has delivered by then

    def _totals(self, now: float, usage: Usage) -> _Totals:
        cpu = sum(map(liveness.cpu_seconds, usage.pids))
        return _Totals(now, self._counters.batches, self._counters.wait_seconds, cpu)

    def new_count(self, usage: Callable[[], Usage], largest_worker_bytes: int) -> int | None:
        """Call this before each batch. It returns the number of workers when that is to change."""
        counters, choice, start = self._counters, self._choice, self._start
        if choice.is_settled or counters.batches < self._from_batch:
            return None
        now = perf_counter()
        if start is None:
            self._start = self._totals(now, usage())
            return None
        batches, seconds, count = counters.batches - start.batches, now - start.at, choice.count
        if seconds < _STRETCH_SECONDS or batches % count:  # workers deliver in waves
            return None
        end = self._totals(now, used := usage())
        each = max(_WORKER_BYTES, largest_worker_bytes) + used.transport_bytes / count
        found = Measured(
            batches_per_second=batches / seconds,
            wait_fraction=(end.waited - start.waited) / seconds,
            cores_used=(end.cpu - start.cpu) / seconds,
            room=system.memory_bytes()[0] / system.ranks_on_machine() / 2 / each,
        )
        choice.judge(found)
        if choice.count != count:
            self._begin_stretch()
            return choice.count
        self._start = end
        self._from_batch = counters.batches + int(found.batches_per_second * 2)  # it is looked at less often now
        return None
