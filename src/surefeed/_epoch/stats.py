"""What `DataLoader.stats` returns, and how that prints."""

import dataclasses
import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surefeed._base.system import megabytes
from surefeed._epoch.counters import Counters
from surefeed._epoch.verdict import Figures, Setup, judge
from surefeed._executors.protocol import StartMethod

_ONE_READER = (
    ". The stream has only one reader, because every worker gave the same samples. To get more, have __iter__ "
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

    pool_seconds: float = 0.0
    """The CPU time of other threads, such as those of BLAS, while samples were loaded."""

    def as_dict(self) -> dict[str, float]:
        """Return every number by its name, for TensorBoard or W&B. The latest epoch's begin with "last_epoch/"."""
        last = self.last_epoch
        latest = vars(last) | {"samples_per_second": last.samples_per_second, "wait_fraction": last.wait_fraction}
        totals = {name: value for name, value in vars(self).items() if isinstance(value, (int, float))}
        return totals | {f"last_epoch/{name}": value for name, value in latest.items()}

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        cell = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
        return f"<table>{''.join(cell.format(*map(html.escape, row)) for row in self._rows())}</table>"

    def __str__(self) -> str:
        return "\n".join(f"{name:<17}{text}" for name, text in self._rows())

    def _rows(self) -> list[tuple[str, str]]:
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
        lines = list(rows.items())
        lines += [("skipped", f"sample {sample}: {error.splitlines()[0]}") for sample, error in self.skipped[:_SHOWN]]
        if len(self.skipped) > _SHOWN:
            lines.append(("", f"and {len(self.skipped) - _SHOWN} more, in .skipped"))
        return lines


def stats_of(
    counters: Counters, setup: Setup, method: StartMethod, count_reason: str, shared_bytes: int, caches: Sequence[Any]
) -> Stats:
    """`count_reason` says why `num_workers="auto"` chose its number, and `caches` has each cache's usage."""
    totals, latest = counters.totals(), counters.latest()
    return Stats(
        **vars(totals),
        samples_per_second=totals.samples_per_second,
        wait_fraction=totals.wait_fraction,
        slowest_samples=tuple(counters.slowest.items()),
        shared_memory_bytes=shared_bytes,
        restarts=counters.restarts,
        skipped_samples=counters.skipped_samples,
        start_method=method.name,
        start_reason=method.reason + (_ONE_READER if counters.has_one_reader else ""),
        skipped=tuple((str(sample), error) for sample, error in counters.errors.items()),
        retries=counters.retries,
        sample_timeouts=counters.sample_timeouts,
        batches_left=counters.batches_left,
        num_workers=1 if counters.has_one_reader else counters.num_workers,
        num_workers_reason=count_reason,
        cache_hits=sum(cache.hits for cache in caches),
        cache_misses=sum(cache.misses for cache in caches),
        cache_bytes=sum(cache.bytes for cache in caches),
        plan=counters.plan,
        verdict=judge(latest, setup).text,
        last_epoch=latest,
    )
