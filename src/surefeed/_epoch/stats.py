"""What a loader has done so far."""

import heapq
from dataclasses import dataclass
from typing import Any

from .._batches.fetch import SLOWEST_KEPT
from .._system import megabytes


@dataclass(frozen=True)
class Stats:
    """Totals over all of a loader's epochs. Time counts from `iter()` to the last batch handed out."""

    samples: int
    batches: int
    seconds: float
    samples_per_second: float
    wait_fraction: float  # of that time, spent inside iter() and next()
    fetch_seconds: float  # summed over workers, as are the next two
    collate_seconds: float
    send_seconds: float
    slowest_samples: tuple[tuple[str, float], ...]  # (index, seconds), slowest first
    shared_memory_bytes: int
    restarts: int
    skipped_samples: int
    start_method: str  # "fresh", "fork", "ray", "torch" or "none"
    start_reason: str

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


class Tally:
    def __init__(self) -> None:
        self.samples = self.batches = self.restarts = self.skipped = 0
        self.seconds = self.waited = self.fetching = self.collating = self.sending = 0.0
        self.slowest: dict[str, float] = {}
        self.trace: list[Any] | None = None  # if set, gets (worker, Made, asked at, given at) for each batch

    def note_slow(self, slow: tuple[tuple[float, str], ...]) -> None:
        merged = self.slowest | {name: max(seconds, self.slowest.get(name, 0)) for seconds, name in slow}
        self.slowest = dict(heapq.nlargest(SLOWEST_KEPT, merged.items(), key=lambda item: item[1]))

    def freeze(self, shared_bytes: int, method: tuple[str, str]) -> Stats:
        seconds = self.seconds or float("inf")
        return Stats(
            self.samples,
            self.batches,
            self.seconds,
            self.samples / seconds,
            min(self.waited / seconds, 1.0),
            self.fetching,
            self.collating,
            self.sending,
            tuple(self.slowest.items()),
            shared_bytes,
            self.restarts,
            self.skipped,
            *method,
        )
