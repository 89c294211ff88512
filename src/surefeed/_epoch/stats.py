"""What a loader has done so far."""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from surefeed._base.system import megabytes
from surefeed._batches.fetcher import SLOWEST_KEPT
from surefeed._batches.spec import BatchResult
from surefeed._executors.protocol import StartMethod


@dataclass(frozen=True)
class Stats:
    """What `DataLoader.stats` returns: totals over all epochs so far. It prints as a table."""

    __module__ = "surefeed"

    samples: int
    """Samples handed out."""
    batches: int
    """Batches handed out."""
    seconds: float
    """From each `iter()` to the last batch that it handed out."""
    samples_per_second: float
    """`samples` over `seconds`."""
    wait_fraction: float
    """The share of `seconds` that was spent inside `iter()` and `next()`."""
    fetch_seconds: float
    """In the dataset, summed over workers."""
    collate_seconds: float
    """In `collate_fn`, summed over workers."""
    send_seconds: float
    """Encoding batches, summed over workers."""
    slowest_samples: tuple[tuple[str, float], ...]
    """Up to five (index as text, seconds), slowest first. None for `__getitems__`."""
    shared_memory_bytes: int
    """What batches and a shipped dataset take now."""
    restarts: int
    """Dead workers that were replaced."""
    skipped_samples: int
    """Samples that were left out."""
    start_method: str
    """One of "fork", "fresh", "ray", "torch" and "none"."""
    start_reason: str
    """Why workers start that way."""

    def __str__(self) -> str:
        stages = (
            f"fetch {self.fetch_seconds:.3f} s, collate {self.collate_seconds:.3f} s, send {self.send_seconds:.3f} s"
        )
        rows = {
            "loaded": f"{self.samples:,} samples in {self.batches:,} batches, {self.samples_per_second:,.0f} samples/s",
            "waiting for data": f"{self.wait_fraction:.0%} of {self.seconds:.2f} s",
            "worker time": stages,
            "slowest samples": ", ".join(f"{name} ({s * 1000:.3g} ms)" for name, s in self.slowest_samples) or "-",
            "shared memory": megabytes(self.shared_memory_bytes),
            "restarts": str(self.restarts),
            "skipped samples": str(self.skipped_samples),
            "workers": f"{self.start_method}: {self.start_reason}",
        }
        return "\n".join(f"{name:<17}{text}" for name, text in rows.items())


class Traced(NamedTuple):
    worker: int
    result: BatchResult
    asked: float
    given: float


class Counters:
    def __init__(self) -> None:
        self.samples = self.batches = self.restarts = self.skipped = 0
        self.seconds = self.waited = self.fetching = self.collating = self.sending = 0.0
        self.slowest: dict[str, float] = {}
        self.trace: list[Traced] | None = None  # if set, gets an entry for each batch

    def count(self, worker: int, result: BatchResult, since: float, asked: float, now: float) -> None:
        """A batch is handed out. Time has been counted up to `since`."""
        self.samples += result.count
        self.batches += 1
        self.waited += now - asked
        self.seconds += now - since
        self.fetching += result.fetch_seconds
        self.collating += result.collate_seconds
        self.sending += result.send_seconds
        if self.trace is not None:
            self.trace.append(Traced(worker, result, asked, now))

    def note_slow(self, slow: tuple[tuple[float, str], ...]) -> None:
        merged = self.slowest | {name: max(seconds, self.slowest.get(name, 0)) for seconds, name in slow}
        self.slowest = dict(heapq.nlargest(SLOWEST_KEPT, merged.items(), key=lambda item: item[1]))

    def freeze(self, shared_bytes: int, method: StartMethod) -> Stats:
        seconds = self.seconds or float("inf")
        return Stats(
            samples=self.samples,
            batches=self.batches,
            seconds=self.seconds,
            samples_per_second=self.samples / seconds,
            wait_fraction=min(self.waited / seconds, 1.0),
            fetch_seconds=self.fetching,
            collate_seconds=self.collating,
            send_seconds=self.sending,
            slowest_samples=tuple(self.slowest.items()),
            shared_memory_bytes=shared_bytes,
            restarts=self.restarts,
            skipped_samples=self.skipped,
            start_method=method.name,
            start_reason=method.reason,
        )
