"""The doctor's comparison: one loader, read from the same seeds by torch's workers, by surefeed's, and by none."""

import itertools
import re
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from surefeed import _loader
from surefeed._base import system
from surefeed._base.errors import PACKAGE, LoaderWarning
from surefeed._base.generator_states import GENERATORS, generator_state, global_generators, set_generator_state
from surefeed._config import LoaderConfig
from surefeed._epoch.loader_state import LoaderState
from surefeed._introspection import reach
from surefeed._tools import install
from surefeed._tools.doctor import own_time, readings
from surefeed._tools.doctor.readings import Reading
from surefeed._tools.doctor.report import Findings, show_step

_WORTH_A_CHANGE = 1.2  # times the speed
_FEWEST_ROWS, _DISTINCT, _REPEATED = 16, 0.9, 0.75
_HANG_SECONDS = 10.0  # beyond three times what surefeed took
_SAMPLE_ADVICE = (
    "Mend or remove the bad data, or pass max_skipped_samples= with refill_skipped=True. "
    "`surefeed doctor --scan` lists every bad sample."
)


def config_of(loader: Any) -> LoaderConfig:
    """As for a run by itself: no other rank takes part."""
    config = _loader.read(loader) if isinstance(loader, _loader.DataLoader) else install.installation.read(loader)
    return config.with_options(uneven_ranks=None).with_settings(rank=0, world_size=1, auto=None)


def first_difference(one: Reading, other: Reading) -> tuple[str, str] | None:
    """Return the field, and the batch in which it first differs."""
    for epoch, pair in enumerate(zip(one.epochs, other.epochs)):
        for number, (own, theirs) in enumerate(zip(*pair)):
            for field in own | theirs:
                if own.get(field) != theirs.get(field):
                    return field, f"batch {number} of epoch {epoch}"
    return None


def repeats(reading: Reading, alone: Reading) -> str:
    """Say what comes again and again with workers, of the values that differ from each other with none."""
    for count in (1, 2):
        pairs = list(zip(reading.epochs, alone.epochs))[:count]
        batches = [pair for own, theirs in pairs for pair in zip(own, theirs)]
        for field in batches[0][1] if batches else ():
            own, theirs = ([row for pair in batches for row in pair[side].get(field, (0, ()))[1]] for side in (0, 1))
            is_telling = len(theirs) >= _FEWEST_ROWS and len(set(theirs)) >= _DISTINCT * len(theirs)
            if is_telling and len(set(own)) <= _REPEATED * len(own):
                where = "from worker to worker" if count == 1 else "from epoch to epoch"
                found = f"{field} has only {len(set(own))} different values in {len(own)}"
                return f"it repeats samples or draws {where}: {found}"
    return ""


class Checkup:
    def __init__(self, config: LoaderConfig, report: Findings) -> None:
        self._given, self._report = config, report
        plain = readings.for_trial(config, num_workers=config.num_workers or 2, wants_persistent=config.persistent)
        self._config = plain.with_options(seed=None, stall_warning_seconds=None)
        held = [each for _, each in reach.near({"sampler": config.index_sampler}) if isinstance(each, GENERATORS)]
        self._seeds = [(each, generator_state(each)) for each in (*global_generators().values(), *held)]

    def _restore_seeds(self) -> None:
        for generator, state in self._seeds:
            set_generator_state(generator, state)

    def _read(
        self, config: LoaderConfig, *, compares: bool = True, after_epoch: Callable[[], Any] = bool
    ) -> tuple[Reading, LoaderState]:
        self._restore_seeds()
        with readings.by_surefeed(config) as (start, state):
            reading = readings.compare_into(Reading(), start, after_epoch) if compares else Reading()
            return readings.time_into(reading, start, config.batch_size or 1, config.num_workers), state

    def run(self, trace: str | None) -> None:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", LoaderWarning)
            try:
                self._examine(trace, said)
            except Exception as error:  # finding it is the doctor's job
                is_of_sample = re.search(r"\bsamples? [\[\d]", "".join(traceback.format_exception_only(error)))
                self._report.fault(f"{_describe(error)}\n{_SAMPLE_ADVICE}" if is_of_sample else _describe(error))

    def _examine(self, trace: str | None, said: list[warnings.WarningMessage]) -> None:
        """surefeed's workers go first, so that a crash or a hang takes one of them, and the dataset is still unused."""
        config, report, began = self._config, self._report, time.perf_counter()
        show_step("reading with surefeed's workers")
        heard: list[int] = []  # later epochs' warnings may be due to the doctor, which calls no `set_epoch`
        ours, state = self._read(config, after_epoch=lambda: heard.append(len(said)))
        for text in (str(each.message) for each in said[: heard[0]] if issubclass(each.category, LoaderWarning)):
            if not text.startswith("Skipped sample"):
                report.fault(text) if self._given.num_workers else report.add("note", f"With workers: {text}")
        for sample, cause in itertools.islice(state.counters.errors.items(), 1):
            report.fault(f"Sample {sample} is skipped: {cause.splitlines()[0]:.200}\n{_SAMPLE_ADVICE}")
        if trace:
            readings.write_trace(state.counters, trace)
        show_step("reading with torch's workers")
        theirs = readings.by_torch_in_child(
            config, self._restore_seeds, _HANG_SECONDS + 3 * (time.perf_counter() - began)
        )
        difference = first_difference(ours, theirs)
        unsteady = difference and first_difference(ours, self._read(config)[0])
        show_step("reading with no workers")
        alone = self._read_alone()
        wrong = theirs.failure or repeats(theirs, alone)
        self._judge(ours, theirs, alone, wrong, difference, bool(unsteady))
        rows = {
            "no workers": alone,
            f"torch, {config.num_workers} workers": theirs,
            f"surefeed, {config.num_workers} workers": ours,
        }
        report.add_speeds({name: each for name, each in rows.items() if not each.failure})
        report.add("workers", ": ".join(state.start.method))
        report.add("fast path", state.counters.plan)
        if not alone.failure:
            self._profile()
        self._advise(ours, theirs, alone, state, bool(wrong))
        report.add("trace", trace and f"{trace} (open it in Perfetto)")

    def _read_alone(self) -> Reading:
        config = self._config.with_settings(num_workers=0)
        try:
            if self._given.is_own or self._given.num_workers:
                return self._read(config.with_options(optimize=self._given.is_own and config.options.optimize))[0]
            self._restore_seeds()
            start = readings.by_torch(config)
            return readings.time_into(readings.compare_into(Reading(), start), start, config.batch_size or 1, 0)
        except Exception as error:  # passed on, unless the dataset needs what only a worker has
            if config.spec.worker_init_fn is None:
                raise
            return Reading(failure=_describe(error))

    def _judge(
        self, ours: Reading, theirs: Reading, alone: Reading, wrong: str, difference: Any, is_unsteady: bool
    ) -> None:
        report, compared = self._report, sum(min(map(len, pair)) for pair in zip(ours.epochs, theirs.epochs))
        report.facts["same_as_torch"] = None if theirs.failure else not difference
        if theirs.failure:
            report.add("data", "not compared, as torch's loader gives none")
        elif not difference:
            report.add("data", f"surefeed's batches are torch's, bit for bit, in all {compared} that were compared")
        else:
            why = "no seed fixes it, so it differs from run to run under either loader" if is_unsteady else ""
            why = "torch's is wrong" if wrong else why or "the cause is not known. `--no-optimize` turns plans off"
            report.add("data", f"{difference[0]} differs from torch's, first in {difference[1]}: {why}")
        if own := repeats(ours, alone):
            report.fault(f"With workers, under either loader, {own}. Look for a fixed seed in worker_init_fn.")
        elif wrong and self._given.num_workers and not self._given.is_own:
            report.fault(f"This script is wrong under torch's loader: {wrong}. surefeed's is right.")
        report.add("torch", f"with workers, {wrong}" if wrong else "its workers show no crash, hang or repeat")

    def _profile(self) -> None:
        show_step("timing a sample's parts")
        with readings.by_surefeed(self._config.with_settings(num_workers=0).with_options(optimize=False)) as (start, _):
            batches = start()
            next(batches)  # it imports and opens what later ones find ready
            shares = own_time.shares(lambda: list(itertools.islice(itertools.chain(batches, start()), 4)))
        self._report.facts["time_shares"] = dict(shares)
        self._report.add("time", "\n".join(f"{share:.0%} {label}" for label, share in shares))

    def _advise(self, ours: Reading, theirs: Reading, alone: Reading, state: LoaderState, is_torch_wrong: bool) -> None:
        """Each setting that is advised has been measured on surefeed's loader, and comes with the switch to that."""
        given, config, counters = self._given, self._config, state.counters.totals()
        now = alone if not given.num_workers else ours if given.is_own else theirs
        settings = {(given.num_workers, config.options.concurrency)}
        if config.spec.kind == "map" and not config.spec.worker_init_fn:  # else the data may depend on the workers
            settings |= {(count, config.options.concurrency) for count in (0, min(system.usable_cores(), 32))}
            settings |= {(config.num_workers, 8)} if 2 * counters.blocked_seconds > counters.fetch_seconds else set()
        rates = {(config.num_workers, config.options.concurrency): ours.samples_per_second}
        for workers, width in sorted(settings - rates.keys()):
            show_step(f"trying num_workers={workers}, concurrency={width}")
            tried = config.with_settings(num_workers=workers).with_options(concurrency=width)
            try:
                rates[workers, width] = self._read(tried, compares=False)[0].samples_per_second
            except Exception as error:  # passed on, unless it only shows that the dataset is not thread-safe
                if width == config.options.concurrency:
                    raise
                self._report.add("note", f"concurrency={width} fails with {type(error).__name__}")
        best = usual = given.num_workers, config.options.concurrency
        for setting in sorted(settings & rates.keys()):
            best = setting if rates[setting] > _WORTH_A_CHANGE * rates[best] else best
        changes = [] if given.is_own else ["surefeed's loader (`surefeed run` needs no edit)"]
        changes += [f"num_workers={best[0]}"] * (best[0] != usual[0])
        changes += [f"concurrency={best[1]}, if the dataset is thread-safe"] * (best[1] != usual[1])
        gain = rates[best] / now.samples_per_second if now.samples_per_second else None
        if changes and (
            gain is None or gain > _WORTH_A_CHANGE or (is_torch_wrong and given.num_workers and not given.is_own)
        ):
            measured = f"{rates[best]:,.0f} samples/s" + (f", {gain:.1f} times today's" if gain else "")
            self._report.advice = (
                f"Use {' with '.join(changes)}: {measured}. That helps as far as your loop waits for data."
            )
        elif 2 * counters.sampler_seconds > counters.seconds:
            self._report.advice = "None of the loader's settings helps, as the sampler takes most of the time."
        else:
            self._report.advice = "None of the settings that were tried is faster."


def _describe(error: BaseException) -> str:
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())[:1]]
    frames = "".join(traceback.format_exception(error.__cause__ or error)).splitlines()
    places = [line.strip() for line in frames if line.startswith("  File") and PACKAGE not in line]
    return "\n".join(lines + places[-1:])
