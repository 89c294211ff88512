"""What an epoch measures of its workers: their best number, and their memory."""

import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from surefeed._base import seeds, system
from surefeed._base.errors import Notices
from surefeed._base.system import megabytes
from surefeed._batches.spec import BatchResult, DatasetSpec
from surefeed._config import DrawnSeed, LoaderConfig
from surefeed._epoch.stats import Counters
from surefeed._executors import watch
from surefeed._executors.protocol import Usage
from surefeed._objects import reach
from surefeed._objects.parts import CONTAINERS

# `num_workers="auto"`: find the number of workers from what is measured on the way. No I/O happens here.

MOST = 64  # unless there are more cores
_FIRST, _FIXED = 4, 8  # at most: to begin with, and where the number can't change
_GROWTH = 4
_STARVED = 0.05  # of the loop's time
_BUSY = 0.85  # of the cores, above which more workers only take turns
_GAIN = 1.15  # what more workers must bring
_SECOND_LOOKS = 1  # before they are judged not to: the first interval holds their start


class Measured(NamedTuple):
    """A part of an epoch with one number of workers."""

    batches_per_second: float
    wait_fraction: float
    cores_used: float  # by the workers together
    room: float  # for how many more workers there is memory


class WorkerCount:
    """Lives as long as its loader."""

    def __init__(self, cores: float) -> None:
        self._cores = max(cores, 1.0)
        self.count, self.reason = min(int(self._cores), _FIRST), "a first guess, from this rank's share of the cores"
        self._seed: DrawnSeed | None = None
        self.is_fixed = self.is_settled = False
        self._doubts = 0
        self._before: tuple[int, float] | None = None  # the number and the rate before the last rise

    def seed(self) -> DrawnSeed:
        """Return the seed for a loader that can hold none of its own. It is drawn once."""
        if self._seed is None:
            self._seed = DrawnSeed(seeds.draw())
        return self._seed

    def take_seed(self, saved: DrawnSeed) -> None:
        self._seed = saved

    def fix(self, count: int | None = None) -> None:
        """Stop changing the number, for a dataset whose data or state depends on it."""
        if count is not None:
            self.count, self.reason = count, "the checkpoint has a place for each of them"
        elif not self.is_fixed:
            self.count, self.reason = min(int(self._cores), _FIXED), "fixed, as each worker has a place of its own"
        self.is_fixed = self.is_settled = True

    def judge(self, found: Measured) -> None:
        before, self._before = self._before, None
        if before and found.batches_per_second < _GAIN * before[1] and found.wait_fraction >= _STARVED:
            self._doubts += 1
            if self._doubts <= _SECOND_LOOKS:
                self._before = before
            else:
                self.count, self.reason, self.is_settled = before[0], f"{self.count} were no faster", True
        elif found.wait_fraction < _STARVED:
            self.reason = "the loop does not wait for data"
        else:
            self._rise(found)

    def _rise(self, found: Measured) -> None:
        each = max(found.cores_used / self.count, 1e-3)
        limits = {
            "the loop still waits for data": self.count * _GROWTH,
            "they keep this rank's share of the cores busy": max(int(self._cores), int(_BUSY * self._cores / each)),
            "this rank's share of the memory allows no more": self.count + int(found.room),
            "samples mostly wait, and that is the most that is tried": max(MOST, int(self._cores)),
        }
        self.reason = min(limits, key=limits.__getitem__)
        wanted = limits[self.reason]
        if (wanted >= 1.5 * self.count and (wanted <= self._cores or each < 0.5)) or self.count < wanted <= self._cores:
            self._doubts = 0
            self._before, self.count = (self.count, found.batches_per_second), wanted


# Measure an epoch for `num_workers="auto"`, and say when its number of workers should change.

_INTERVAL_SECONDS = 0.3
_WORKER_BYTES = 32 << 20  # the least that one is taken to need


class _Totals(NamedTuple):
    at: float
    batches: int
    waited: float
    cpu: float


class Tuner:
    def __init__(self, choice: WorkerCount, counters: Counters) -> None:
        self._choice, self._counters = choice, counters
        self._begin_interval()

    def _begin_interval(self) -> None:
        self._start: _Totals | None = None
        self._from_batch = self._counters.batches + self._choice.count  # each worker has delivered by then

    def _totals(self, now: float, usage: Usage) -> _Totals:
        cpu = sum(map(watch.cpu_seconds, usage.pids))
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
        if seconds < _INTERVAL_SECONDS or batches % count:  # workers deliver in waves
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
            self._begin_interval()
            return choice.count
        self._start = end
        self._from_batch = counters.batches + int(found.batches_per_second * 2)  # it is looked at less often now
        return None


# The private memory of an epoch's workers, and what to say when it grows.

_WARN_BYTES = 10**9
_MANY_OBJECTS = 10_000


def _objects_in(container: Any) -> int:
    """Estimate the number of Python objects in a container, from its first item."""
    if type(container) is dict:
        first = next(iter(container.values()))
    else:
        first = next(iter(container.flat if type(container) is np.ndarray else container))
    return len(container) * (1 + sum(1 for _ in itertools.islice(reach.walk({"": first}), 200)))


def likeliest_cause(spec: DatasetSpec) -> str | None:
    """Return the path of the container with the most Python objects."""
    sizes = [
        (_objects_in(thing), path)
        for path, thing in reach.near(spec.roots())
        if (type(thing) in CONTAINERS or (type(thing) is np.ndarray and thing.dtype.hasobject and thing.ndim))
        and len(thing)
    ]
    return max(sizes)[1] if sizes and max(sizes)[0] >= _MANY_OBJECTS else None


class MemoryAccount:
    def __init__(self, config: LoaderConfig, notices: Notices) -> None:
        self._config, self._notices = config, notices
        self._sizes: dict[int, int] = {}
        self._has_looked = False

    @property
    def largest(self) -> int:
        return max(self._sizes.values(), default=0)

    def note(self, worker: int, result: BatchResult) -> None:
        limit = self._config.options.max_worker_bytes
        self._sizes[worker] = 0 if result.is_last else result.private_bytes
        if limit is not None and result.private_bytes > limit and not result.is_last and not result.end:
            self._notices.warn_once(
                "irreplaceable",
                f"A worker has passed max_worker_bytes={limit}, and can't be replaced: it is within a stream that has "
                "no exact state. Give the dataset state_dict() and load_state_dict().",
            )
        if limit is None and not self._has_looked and (total := sum(self._sizes.values())) > _WARN_BYTES:
            self._has_looked = True
            if path := likeliest_cause(self._config.spec):
                self._notices.warn_once(
                    "memory",
                    f"The workers' private memory has grown to {megabytes(total)}, most likely because of {path}: each "
                    "worker gets a copy of the pages of the Python objects that it reads. Keep them in a "
                    "surefeed.SharedList, which all workers share, or set max_worker_bytes.",
                )
