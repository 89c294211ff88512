"""The running totals of a loader. The parts of an epoch report to them, and only their own methods change them."""

import dataclasses
import heapq
from typing import NamedTuple

from surefeed._batches.fetcher import SLOWEST_KEPT
from surefeed._batches.spec import BatchResult, Located
from surefeed._epoch.verdict import Figures
from surefeed._photos import library


class Traced(NamedTuple):
    worker: int
    result: BatchResult
    asked: float
    given: float


class Counters:
    """Each total has the meaning of the `Stats` field of the same name."""

    def __init__(self, *, keeps_trace: bool = False) -> None:
        self.samples = self.batches = self.batches_left = 0
        self.restarts = self.retries = self.sample_timeouts = self.skipped_samples = 0
        self.seconds = self.wait_seconds = self.sampler_seconds = self.start_seconds = self.copy_seconds = 0.0
        self.fetch_seconds = self.blocked_seconds = self.collate_seconds = self.send_seconds = 0.0
        self.pool_seconds = 0.0
        self.num_workers = 0
        self.has_one_reader = False
        self.plan = ""
        self.errors: dict[Located, str] = {}  # of skipped samples
        self.slowest: dict[str, float] = {}
        self.trace: list[Traced] | None = [] if keeps_trace else None  # it has an entry for each batch
        self._at_start = Figures()  # the totals when the latest epoch began
        self._previous = Figures()  # those of the epoch before it alone

    def totals(self) -> Figures:
        return Figures(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Figures)})

    def latest(self) -> Figures:
        """Return the figures of the latest epoch that has handed out a batch."""
        figures = self.totals().since(self._at_start)
        return figures if figures.batches else self._previous

    # What the epoch reports.

    def begin_epoch(self) -> None:
        self._previous, self._at_start = self.latest(), self.totals()

    def add_opening(self, seconds: float) -> None:
        """The loop has waited this long in `iter()`."""
        self.seconds += seconds
        self.wait_seconds += seconds

    def add_start(self, seconds: float) -> None:
        """An epoch has waited this long before work on its first batch began, its sampler's time included."""
        sampling = self.sampler_seconds - self._at_start.sampler_seconds
        self.start_seconds += max(0.0, seconds - sampling)

    def add_batch(self, worker: int, result: BatchResult, since: float, asked: float, now: float) -> None:
        """A batch is handed out. Time has been counted up to `since`."""
        self.samples += result.count
        self.batches += 1
        self.wait_seconds += now - asked
        self.seconds += now - since
        self.fetch_seconds += result.fetch_seconds
        self.collate_seconds += result.collate_seconds
        self.send_seconds += result.send_seconds
        if self.trace is not None:
            self.trace.append(Traced(worker, result, asked, now))

    def add_extras(self, result: BatchResult) -> None:
        """Count what only some results have, whether or not their batches are handed out."""
        self.retries += result.retries
        self.blocked_seconds += result.blocked_seconds
        self.pool_seconds += result.pool_seconds
        if result.plan:
            self.plan = result.plan
            library.note_summary(result.plan)
        if result.slow:
            merged = self.slowest | {name: max(seconds, self.slowest.get(name, 0)) for seconds, name in result.slow}
            self.slowest = dict(heapq.nlargest(SLOWEST_KEPT, merged.items(), key=lambda item: item[1]))

    def add_copy(self, seconds: float) -> None:
        self.copy_seconds += seconds

    def add_skipped(self, sample: Located, error: str) -> None:
        self.skipped_samples += 1
        self.errors[sample] = error

    def add_left(self, batches: int) -> None:
        self.batches_left += batches

    # What the dispatcher reports.

    def add_sampling(self, seconds: float) -> None:
        self.sampler_seconds += seconds

    def add_faults(self, restarts: int, timeouts: int, retries: int) -> None:
        self.restarts += restarts
        self.sample_timeouts += timeouts
        self.retries += retries

    def note_workers(self, count: int, *, has_one_reader: bool = False) -> None:
        self.num_workers, self.has_one_reader = count, has_one_reader
