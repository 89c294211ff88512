"""Measure an epoch for `num_workers="auto"`, and change its number of workers."""

from time import perf_counter
from typing import NamedTuple

from surefeed._base import system
from surefeed._config import LoaderConfig
from surefeed._epoch.stats import Counters
from surefeed._epoch.supervisor import Supervisor
from surefeed._executors.worker_count import Measured, WorkerCount

_STRETCH_SECONDS = 0.3
_WORKER_BYTES = 32 << 20  # the least that one is taken to need


class _Totals(NamedTuple):
    at: float
    batches: int
    waited: float
    worked: float
    cpu: float


class Tuner:
    def __init__(self, config: LoaderConfig, choice: WorkerCount, counters: Counters, supervisor: Supervisor) -> None:
        self._choice, self._counters, self._supervisor = choice, counters, supervisor
        options = config.options
        needs_workers = options.max_skipped_samples or options.sample_timeout_seconds or options.max_worker_bytes
        self._may_be_zero = not (needs_workers or config.spec.worker_init_fn or config.timeout)
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._start: _Totals | None = None
        self._from_batch = self._counters.batches + self._choice.count  # each worker has delivered by then

    def _totals(self, now: float) -> _Totals:
        counters, worked = self._counters, self._counters.fetching + self._counters.collating
        return _Totals(now, counters.batches, counters.waited, worked, self._supervisor.executor.cpu_seconds())

    def after_batch(self) -> None:
        counters, choice, start = self._counters, self._choice, self._start
        if choice.is_settled or counters.batches < self._from_batch:
            return
        now = perf_counter()
        if start is None:
            self._start = self._totals(now)
            return
        batches = counters.batches - start.batches
        if now - start.at < _STRETCH_SECONDS or batches % choice.count:  # workers deliver in waves
            return
        end, seconds, count = self._totals(now), now - start.at, choice.count
        executor = self._supervisor.executor
        each = max(_WORKER_BYTES, self._supervisor.memory.largest) + executor.transport_bytes() / count
        found = Measured(
            batches_per_second=batches / seconds,
            wait_fraction=(end.waited - start.waited) / seconds,
            cores_used=(end.cpu - start.cpu) / seconds,
            batch_seconds=(end.worked - start.worked) / batches,
            room=system.memory_bytes()[0] / system.ranks_on_machine() / 2 / each,
        )
        choice.judge(found, may_be_zero=self._may_be_zero)
        counters.num_workers, counters.num_workers_reason = choice.count, choice.reason
        if choice.count != count:
            self._supervisor.resize(choice.count)
            self._begin_stretch()
        else:
            self._start = end
            self._from_batch = counters.batches + int(found.batches_per_second * 2)  # it is looked at less often now
