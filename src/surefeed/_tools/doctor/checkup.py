"""The doctor's examination of one loader."""

import cProfile
import os
import pstats
import re
import traceback
import warnings
from typing import Any

from surefeed import _loader
from surefeed._base import system
from surefeed._base.errors import PACKAGE, LoaderWarning
from surefeed._batches.spec import Located
from surefeed._config import LoaderConfig
from surefeed._introspection.objects import attributes_of
from surefeed._shipping.packer import size_of
from surefeed._tools import install
from surefeed._tools.doctor import own_time, repeats
from surefeed._tools.doctor.comparison import compare
from surefeed._tools.doctor.ranks import Ranks
from surefeed._tools.doctor.report import Findings, ProgressBar
from surefeed._tools.doctor.trials import Trials

_COMPARED_BATCHES = 4
_MOSTLY_WAITING = 0.5  # of a sample's time, below which it is spent on a core
_WORTH_MORE = 1.1  # a costlier setting must be this much faster


_DECODING = re.compile(r"decod|imread|read_(image|video|audio)|sf_read|decompress", re.I)
_SAMPLE_ADVICE = (
    "Mend or remove the bad data, or pass max_skipped_samples= with refill_skipped=True. "
    "`surefeed doctor --scan` lists every bad sample."
)


def config_of(loader: Any) -> LoaderConfig:
    """As for a run by itself: no other rank takes part."""
    config = _loader.read(loader) if isinstance(loader, _loader.DataLoader) else install.installation.read(loader)
    return config.with_options(uneven_ranks=None).with_settings(rank=0, world_size=1, auto=None)


class Checkup:
    def __init__(self, config: LoaderConfig, report: Findings, progress: ProgressBar, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._report, self._progress = report, progress
        self._cores = system.usable_cores()
        self._busy_share, self._had_workers = 1.0, False
        self._baseline: list[Any] | None = None
        self._unsteady: set[str] = set()
        self._skipped: dict[Located, str] = {}

    def run(self, trace: str | None) -> None:
        config, report = self._config, self._report
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", LoaderWarning)
            try:
                self._trials = Trials(config, self._skipped)
                self._weigh()
                caches = repeats.sizes_of_caches(config)
                self._compare()
                self._look_for_repeats(caches)
                if config.options.seed is None:
                    self._trials.start_unseeded()
                self._profile()
                self._count_cores()
                heard = len(said)
                self._tune(trace)
                del said[heard:]  # they would be about settings that the user did not choose
            except Exception as error:  # finding it is the doctor's job
                is_of_sample = re.search(r"\bsamples? [\[\d]", "".join(traceback.format_exception_only(error)))
                report.fault(f"{_describe(error)}\n{_SAMPLE_ADVICE}" if is_of_sample else _describe(error))
        for warning in said:
            if issubclass(warning.category, LoaderWarning) and not str(warning.message).startswith("Skipped sample"):
                report.fault(str(warning.message))
        if self._skipped:
            sample, cause = next(iter(self._skipped.items()))
            report.fault(
                f"{len(self._skipped)} bad among the samples tried, and skipped. Sample {sample}: "
                f"{cause.splitlines()[0]:.200}\n{_SAMPLE_ADVICE}"
            )

    def _weigh(self) -> None:
        self._progress.show(0.1, "weighing what is shipped")
        spec = self._config.spec
        parts = {f"dataset.{name}": value for name, value in attributes_of(spec.dataset).items()}
        parts |= {"collate_fn": spec.collate_fn, "worker_init_fn": spec.worker_init_fn}
        sizes = {name: size_of(value) for name, value in parts.items() if value is not None}
        largest = sorted(sizes.items(), key=lambda item: -(1 << 62 if item[1] is None else item[1]))[:5]
        total = size_of(spec.dataset)
        texts = [f"{name} {_size(size)}" for name, size in [("dataset", total), *largest]]
        self._report.add("shipped", "; ".join(texts))

    def _compare(self) -> None:
        """Workers go first, so that a crash or a hang takes one of them and not the doctor."""
        self._progress.show(0.2, "comparing workers with num_workers=0")
        trials, report, is_stream = self._trials, self._report, not self._trials.has_keys
        theirs = trials.first_batches(2, _COMPARED_BATCHES + 2 if is_stream else _COMPARED_BATCHES)
        report.add("workers", ": ".join(trials.state.start.method))
        if trials.state.counters.plan:
            report.add("fast path", trials.state.counters.plan)
        if is_stream:  # one worker has the whole stream, as the training process does
            theirs = trials.first_batches(1, _COMPARED_BATCHES)
        self._had_workers = trials.state.start.method.name != "none"
        try:
            ours, again = (trials.first_batches(0, _COMPARED_BATCHES) for _ in range(2))
        except Exception as error:  # passed on, or reported
            if self._config.spec.worker_init_fn is None:
                raise
            report.add("data", f"not compared: without worker_init_fn, {_describe(error)}")
            return
        if not ours:
            raise RuntimeError("The loader gives no batch. Check the dataset's length, and drop_last.")
        self._baseline = ours
        fields = [field for pair in zip(ours, again) for field in compare(*pair)]
        self._unsteady = {field for field, is_same in fields if not is_same}
        if difference := self._first_difference(theirs):
            if is_stream and any(name == "get_worker_info" for _, _, name in self._calls()):
                why = "the stream calls get_worker_info(), so a worker may rightly give another order"
                report.add("data", f"not compared: {why}")
                return
            report.add("data", "DIFFERS between workers and num_workers=0")
            self._report.fault(
                f"Workers give other data than num_workers=0 under one seed: first {difference}. Look for state "
                "that the dataset keeps between samples, or for a use of the process's id or of worker_init_fn."
            )
            return
        workers = "one worker" if is_stream else "workers"
        text = f"the same with {workers} as with num_workers=0, in {len(ours)} batches under one seed"
        if not self._had_workers:
            text = "not compared, as the training process did the loading"
        if not {field for field, _ in fields} - self._unsteady:
            text = "no field could be compared"
        if self._unsteady:
            text += f"; not compared, as no seed fixes them: {', '.join(sorted(self._unsteady)[:4])}"
        report.add("data", text)

    def _look_for_repeats(self, caches: dict[str, int]) -> None:
        config, trials = self._config, self._trials
        if cache := repeats.lost_cache(config, caches):
            self._report.add("note", cache)
        faults = [repeats.repeated_order(config, trials) if trials.has_keys else None]
        if self._baseline is not None and config.options.seed is None and not self._report.faults:
            faults.append(repeats.repeated_draws(trials))
        if self._ranks.are_comparable:
            faults.append(repeats.shared_with_other_rank(config, trials, self._ranks))
        elif self._ranks.world > 1:
            self._report.add("note", "The ranks are not compared, as a framework shares out this loader's batches.")
        for fault in filter(None, faults):
            self._report.fault(fault)

    def _first_difference(self, batches: list[Any]) -> str | None:
        assert self._baseline is not None
        for number, pair in enumerate(zip(self._baseline, batches)):
            for field, is_same in compare(*pair):
                if not is_same and field not in self._unsteady:
                    return f"{field} of batch {number}"
        return "in the number of batches" if len(batches) != len(self._baseline) else None

    def _calls(self) -> Any:
        profile = cProfile.Profile()
        profile.runcall(self._trials.first_batches, 0, _COMPARED_BATCHES, optimize=False)
        return pstats.Stats(profile).stats  # type: ignore[attr-defined]

    def _profile(self) -> None:
        if self._baseline is None:
            return
        self._progress.show(0.35, "timing samples")
        calls = self._calls()
        stats = self._trials.state.stats(self._config)
        # Time in which other programs had the core is no waiting of the samples'.
        self._busy_share = 1 - stats.blocked_seconds / (stats.fetch_seconds + stats.collate_seconds)
        total = sum(entry[2] for entry in calls.values())
        theirs = [(entry[2], where) for where, entry in calls.items() if not where[0].startswith(PACKAGE)]
        fetch, collate = (1000 * seconds / stats.samples for seconds in (stats.fetch_seconds, stats.collate_seconds))
        lines = [f"{fetch:.3g} ms to fetch a sample, {collate:.3g} ms to collate it; {self._busy_share:.0%} on a core"]
        shares = own_time.shares(lambda: self._trials.first_batches(0, _COMPARED_BATCHES, optimize=False))
        lines += [f"{share:.0%} {label}" for label, share in shares[:4] if share >= 0.01]
        self._report.add("time", "\n".join(lines))
        decoding = sum(seconds for seconds, (_, _, name) in theirs if _DECODING.search(name))
        if decoding > total / 2:
            self._report.add(
                "note",
                f"{decoding / total:.0%} of the time is decoding. surefeed.cached(function) around the function that "
                "decodes keeps its results for later epochs; leave random augmentation outside it.",
            )

    def _count_cores(self) -> None:
        machine, allowed, quota = os.cpu_count() or 1, system.allowed_cores(), system.quota_cores()
        text = f"{machine} on the machine, {allowed} allowed by affinity, "
        self._report.add("cores", text + (f"a quota of {quota:g}" if quota else "no quota"))
        workers = self._config.num_workers
        if self._cores < min(workers, machine) and self._busy_share > _MOSTLY_WAITING:
            self._report.fault(
                f"Too few cores: {'CPU affinity' if allowed == self._cores else 'the CPU quota'} leaves "
                f"{self._cores} for {workers} workers. Ask the job scheduler or the container for more, "
                "or find what narrows the affinity (taskset, OMP_PROC_BIND, os.sched_setaffinity)."
            )

    def _tune(self, trace: str | None) -> None:
        top = min(self._cores, 32)
        counts = sorted({0, 1, 2, top // 4, top // 2, top} - ({0} if self._baseline is None else set()))
        widths = (8, 32) if self._busy_share < _MOSTLY_WAITING else (4,)
        settings = [(count, 1) for count in counts] + [(counts[-1], width) for width in widths]
        rates: dict[tuple[int, int], float] = {}
        lines = ["num_workers  concurrency  samples/s"]
        for done, (workers, width) in enumerate(settings):
            self._progress.show(0.45 + 0.55 * done / len(settings), f"num_workers={workers}, concurrency={width}")
            try:
                rates[workers, width] = self._trials.rate(workers, width)
                result = f"{rates[workers, width]:,.0f}"
            except Exception as error:  # passed on, or reported
                if width == 1:
                    raise
                result = f"fails ({type(error).__name__}): not thread-safe"
            lines.append(f"{workers:<13}{width:<13}{result}")
        self._report.add("speed", "\n".join(lines))
        best = settings[0]
        for setting, rate in rates.items():
            if rate > rates[best] * _WORTH_MORE:
                best = setting
        if best[1] == 1:
            self._report.recommend(f"num_workers={best[0]}")
        else:
            self._report.recommend(f"num_workers={best[0]}, concurrency={best[1]}")
            self._report.add("note", "concurrency needs a dataset that is thread-safe")
        if trace:
            self._trials.rate(self._config.num_workers or max(best[0], 1), self._config.options.concurrency)
            self._trials.write_trace(trace)
            self._report.add("trace", f"{trace} (open it in Perfetto)")


def _size(size: int | None) -> str:
    return "(for a forked worker only)" if size is None else f"{size} B" if size < 10_000 else system.megabytes(size)


def _describe(error: BaseException) -> str:
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())[:1]]
    frames = "".join(traceback.format_exception(error.__cause__ or error)).splitlines()
    places = [line.strip() for line in frames if line.startswith("  File") and PACKAGE not in line]
    return "\n".join(lines + places[-1:])
