"""A loader's running totals, the verdict on them, and what `DataLoader.stats` returns."""

import dataclasses
import heapq
import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefeed._base.system import megabytes
from surefeed._batches.fetcher import SLOWEST_KEPT
from surefeed._batches.spec import BatchResult, Located
from surefeed._executors.protocol import StartMethod
from surefeed._pictures import library

# What limits a loop, by how much, and the one change that would help most. No I/O happens here.
#
# `benchmarks/verdicts.py` follows each piece of advice, and shows the loop faster. No other advice is given.

_NEGLIGIBLE = 0.1  # of the loop's time
_WORTH_A_WORKER_SECONDS = 0.0004  # for a batch; a cheaper one takes longer to send than to make
_POOL_SHARE = 0.2  # of the samples' time, which other threads must have used
_WORTH_A_CACHE_SECONDS = 0.0002  # for a sample


@dataclasses.dataclass(frozen=True)
class Figures:
    """Counts and seconds over some time. Each has the meaning of the `Stats` field of the same name."""

    samples: int = 0
    batches: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    sampler_seconds: float = 0.0
    start_seconds: float = 0.0
    fetch_seconds: float = 0.0
    blocked_seconds: float = 0.0
    collate_seconds: float = 0.0
    send_seconds: float = 0.0
    copy_seconds: float = 0.0
    pool_seconds: float = 0.0

    def since(self, earlier: "Figures") -> "Figures":
        return Figures(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values())))

    @property
    def samples_per_second(self) -> float:
        return self.samples / (self.seconds or math.inf)

    @property
    def wait_fraction(self) -> float:
        return min(self.wait_seconds / (self.seconds or math.inf), 1.0)


class Setup(NamedTuple):
    workers: int = 0
    cores: int = 1
    concurrency: int = 1
    is_persistent: bool = False
    has_one_reader: bool = False
    has_own_collation: bool = False
    has_cache: bool = False


class Verdict(NamedTuple):
    limit: str  # such as "model", "sampler", "collation" or "cpu"; "" before any batch
    text: str


def _of_the_samples(figures: Figures, setup: Setup) -> tuple[str, str, str]:
    """Return the limit, its cause in words, and any advice, where the loop waits for batches to be made."""
    each, computing = 1000 / max(figures.samples, 1), figures.fetch_seconds - figures.blocked_seconds
    joining = figures.collate_seconds + figures.send_seconds
    more_workers = f"Set num_workers={setup.cores}" if max(setup.workers, 1) < setup.cores else ""
    if setup.has_one_reader:
        advice = "Have __iter__ take its share by get_worker_info(), or use surefeed.ShardStream"
        return "reader", "the stream's single reader", advice
    if figures.fetch_seconds + figures.collate_seconds < _WORTH_A_WORKER_SECONDS * figures.batches:
        cause = f"the number of batches, at {1000 * figures.wait_seconds / figures.batches:.3g} ms each"
        return "batches", cause, "Set num_workers=0, as these are cheaper to make than to send" if setup.workers else ""
    if joining > figures.fetch_seconds:
        cheaper = "Make collate_fn cheaper" if setup.has_own_collation else "Have each sample hold fewer arrays"
        return "collation", f"collation, at {joining * each:.3g} ms a sample", more_workers or cheaper
    has_pools = figures.pool_seconds > _POOL_SHARE * figures.fetch_seconds and setup.concurrency == 1
    if has_pools and 2 * setup.workers > setup.cores > 1 and figures.pool_seconds > figures.blocked_seconds / 2:
        cause = "a pool of threads in each worker, such as BLAS has, as the pools take each other's cores"
        return "threads", cause, "Start Python with OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1"
    if figures.blocked_seconds > computing or setup.concurrency > 1:
        cause = f"the samples' waiting, at {(figures.blocked_seconds or figures.fetch_seconds) * each:.3g} ms each"
        advice = f"Set concurrency={8 * setup.concurrency} if the dataset is thread-safe"
        return "waiting", cause, advice if setup.concurrency == 1 else more_workers
    is_worth_a_cache = computing > _WORTH_A_CACHE_SECONDS * figures.samples and not setup.has_cache
    advice = "Every core is in use, so keep what each epoch repeats with surefeed.cached" if is_worth_a_cache else ""
    return "cpu", f"the samples' CPU time, at {computing * each:.3g} ms each", more_workers or advice


def judge(figures: Figures, setup: Setup) -> Verdict:
    if not figures.batches:
        return Verdict("", "No batch has been handed out yet.")
    if figures.wait_fraction < _NEGLIGIBLE:
        share = f"{figures.wait_fraction:.0%}"
        return Verdict(
            "model", f"The loader is not the limit: the loop waits {share} of its time, and the model takes the rest."
        )
    own = {"sampler": figures.sampler_seconds, "start": figures.start_seconds, "copy": figures.copy_seconds}
    own["samples"] = figures.wait_seconds - sum(own.values())
    limit = max(own, key=own.__getitem__)
    seconds = own[limit]
    if limit == "sampler":
        cause = f"the sampler, at {1000 * seconds / max(figures.samples, 1):.3g} ms an index"
        advice = "It runs in the training process, so no worker helps: compute its indices in bulk, or in advance"
    elif limit == "start":
        cause = f"starting {'workers' if setup.workers else 'the epoch'}, at {seconds:.3g} s"
        can_keep = setup.workers and not setup.is_persistent
        advice = "Set persistent_workers=True" if can_keep else ""
    elif limit == "copy":
        cause = f"the copy to the device, at {1000 * seconds / figures.batches:.3g} ms a batch"
        advice = ""
    else:
        limit, cause, advice = _of_the_samples(figures, setup)
    text = f"The limit is {cause}, which costs {min(seconds / figures.seconds, 1):.0%} of the loop's time."
    return Verdict(limit, f"{text} {advice}." if advice else text)


# The running totals of a loader. The parts of an epoch report to them, and only their own methods change them.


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
        """Count the seconds that the loop has waited in `iter()`."""
        self.seconds += seconds
        self.wait_seconds += seconds

    def add_start(self, seconds: float) -> None:
        """Count the seconds before work on an epoch's first batch began, less its sampler's time."""
        sampling = self.sampler_seconds - self._at_start.sampler_seconds
        self.start_seconds += max(0.0, seconds - sampling)

    def add_batch(self, worker: int, result: BatchResult, since: float, asked: float, now: float) -> None:
        """Count a batch that is handed out. Time has been counted up to `since`."""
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


# What `DataLoader.stats` returns, and how that prints.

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
    """What batches and the fresh workers' copy of the dataset take now."""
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
