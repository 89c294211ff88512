"""What a loader has done so far."""

import dataclasses
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefeed._base.system import megabytes
from surefeed._batches.fetcher import SLOWEST_KEPT
from surefeed._batches.spec import BatchResult, Located
from surefeed._epoch.verdict import Figures, Setup, judge
from surefeed._executors.protocol import StartMethod

_ONE_READER = (
    ". The stream has only one reader, because it never asks which worker it is in. To get more, have __iter__ "
    "take its share by torch.utils.data.get_worker_info()"
)
_SHOWN = 20  # skipped samples in the table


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
    """Samples that were left out. Each counts once in an epoch, however often it is drawn."""
    start_method: str
    """One of "fork", "fresh", "ray", "torch" and "none"."""
    start_reason: str
    """Why workers start that way."""
    skipped: tuple[tuple[str, str], ...] = ()
    """(sample, error) for each sample that has been left out, with its file where that is known."""
    retries: int = 0
    """Further tries that `max_retries` gave samples."""
    sample_timeouts: int = 0
    """Times that a sample has passed `sample_timeout_seconds`."""
    batches_left: int = 0
    """This rank's, when `uneven_ranks="stop"` ended an epoch early."""
    num_workers: int = 0
    """The number in use."""
    num_workers_reason: str = ""
    """Why `num_workers="auto"` chose it."""
    cache_hits: int = 0
    """Calls that the dataset's `cached` functions have answered from memory."""
    cache_misses: int = 0
    """Calls for which they had to compute."""
    cache_bytes: int = 0
    """What they hold."""
    plan: str = ""
    """Which plan of the fast path makes the batches, or what in the dataset's code has stopped one."""
    verdict: str = ""
    """What limits the loop in the latest epoch, by how much, and the one change that would help most."""
    wait_seconds: float = 0.0
    """Inside `iter()` and `next()`."""
    sampler_seconds: float = 0.0
    """In the sampler, which runs in the training process."""
    start_seconds: float = 0.0
    """From each `iter()` until work on its first batch began, without the sampler's time."""
    blocked_seconds: float = 0.0
    """The part of `fetch_seconds` in which samples waited, as for a disk or a network, and used no core."""
    copy_seconds: float = 0.0
    """For which the loop waited for pinning, or for the copy to the device."""
    last_epoch: Figures = dataclasses.field(default_factory=Figures)
    """The counts and the seconds of the latest epoch alone, under the same names."""

    def as_dict(self) -> dict[str, float]:
        """Return every number by its name, for TensorBoard or W&B. The latest epoch's begin with "last_epoch/"."""
        last = self.last_epoch
        latest = vars(last) | {"samples_per_second": last.samples_per_second, "wait_fraction": last.wait_fraction}
        totals = {name: value for name, value in vars(self).items() if isinstance(value, (int, float))}
        return totals | {f"last_epoch/{name}": value for name, value in latest.items()}

    def __str__(self) -> str:
        stages = (
            f"fetch {self.fetch_seconds:.3f} s, collate {self.collate_seconds:.3f} s, send {self.send_seconds:.3f} s"
        )
        parts = ("sampler", self.sampler_seconds), ("start", self.start_seconds), ("copy", self.copy_seconds)
        waits = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in parts)
        last = self.last_epoch
        rows = {
            "verdict": self.verdict,
            "loaded": f"{self.samples:,} samples in {self.batches:,} batches, {self.samples_per_second:,.0f} samples/s",
            "waiting for data": f"{self.wait_fraction:.0%} of {self.seconds:.2f} s",
            "last epoch": f"{last.samples_per_second:,.0f} samples/s, waiting {last.wait_fraction:.0%} of the time",
            "loop's waits": waits,
            "worker time": stages,
            "slowest samples": ", ".join(f"{name} ({s * 1000:.3g} ms)" for name, s in self.slowest_samples) or "-",
            "shared memory": megabytes(self.shared_memory_bytes),
            "restarts": str(self.restarts),
            "skipped samples": str(self.skipped_samples),
            "workers": f"{self.start_method}: {self.start_reason}",
        }
        if self.plan:
            rows["fast path"] = self.plan
        if self.num_workers_reason:
            rows["num_workers"] = f"{self.num_workers}: {self.num_workers_reason}"
        if self.retries or self.sample_timeouts:
            rows["retries"] = f"{self.retries}, and {self.sample_timeouts} samples timed out"
        if self.batches_left:
            rows["batches left"] = f"{self.batches_left}, as another rank had none"
        if self.cache_hits or self.cache_misses:
            rows["cache"] = f"{self.cache_hits:,} hits, {self.cache_misses:,} misses, {megabytes(self.cache_bytes)}"
        lines = [f"{name:<17}{text}" for name, text in rows.items()]
        lines += [f"{'skipped':<17}sample {sample}: {error.splitlines()[0]}" for sample, error in self.skipped[:_SHOWN]]
        return "\n".join(
            lines + [f"{'':<17}and {len(self.skipped) - _SHOWN} more, in .skipped"] * (len(self.skipped) > _SHOWN)
        )


class Traced(NamedTuple):
    worker: int
    result: BatchResult
    asked: float
    given: float


class Counters:
    def __init__(self) -> None:
        self.samples = self.batches = self.restarts = self.skipped = 0
        self.seconds = self.waited = self.fetching = self.collating = self.sending = 0.0
        self.sampling = self.starting = self.blocked = self.copying = 0.0
        self._at_start = self._previous = Figures()  # the totals when the latest epoch began, and the epoch before
        self.retries = self.timeouts = self.batches_left = self.num_workers = 0
        self.num_workers_reason = self.plan = ""
        self.has_one_reader = False
        self.errors: dict[Located, str] = {}  # of skipped samples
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

    def totals(self) -> Figures:
        waits = self.waited, self.sampling, self.starting
        work = self.fetching, self.blocked, self.collating, self.sending, self.copying
        return Figures(self.samples, self.batches, self.seconds, *waits, *work)

    def latest(self) -> Figures:
        """Return the figures of the latest epoch that has handed out a batch."""
        figures = self.totals().since(self._at_start)
        return figures if figures.batches else self._previous

    def begin_epoch(self) -> None:
        self._previous, self._at_start = self.latest(), self.totals()

    def note_start(self, seconds: float) -> None:
        """An epoch has waited this long before work on its first batch began."""
        self.starting += max(0.0, seconds - (self.sampling - self._at_start.sampler_seconds))

    def note_skipped(self, sample: Located, error: str) -> None:
        self.skipped += 1
        self.errors[sample] = error

    def note_slow(self, slow: tuple[tuple[float, str], ...]) -> None:
        merged = self.slowest | {name: max(seconds, self.slowest.get(name, 0)) for seconds, name in slow}
        self.slowest = dict(heapq.nlargest(SLOWEST_KEPT, merged.items(), key=lambda item: item[1]))

    def freeze(self, shared_bytes: int, method: StartMethod, caches: Sequence[Any], setup: Setup) -> Stats:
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
            start_reason=method.reason + (_ONE_READER if self.has_one_reader else ""),
            skipped=tuple((str(sample), error) for sample, error in self.errors.items()),
            retries=self.retries,
            sample_timeouts=self.timeouts,
            batches_left=self.batches_left,
            num_workers=1 if self.has_one_reader else self.num_workers,
            num_workers_reason=self.num_workers_reason,
            cache_hits=sum(cache.hits for cache in caches),
            cache_misses=sum(cache.misses for cache in caches),
            cache_bytes=sum(cache.bytes for cache in caches),
            plan=self.plan,
            verdict=judge(self.latest(), setup).text,
            wait_seconds=self.waited,
            sampler_seconds=self.sampling,
            start_seconds=self.starting,
            blocked_seconds=self.blocked,
            copy_seconds=self.copying,
            last_epoch=self.latest(),
        )
