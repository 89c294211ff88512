"""The doctor's comparison: one loader, read from the same seeds by torch's workers, by surefeed's, and by none."""

import collections
import contextlib
import copy
import csv
import dataclasses
import inspect
import itertools
import math
import os
import re
import site
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, SequentialSampler, Subset

from surefeed import _loader
from surefeed._base import errors, integrations, system
from surefeed._base.errors import PACKAGE, LoaderWarning
from surefeed._base.seeds import GENERATORS, generator_state, global_generators, set_generator_state
from surefeed._batches import collate, failures
from surefeed._batches.spec import Located
from surefeed._cli import install, readings
from surefeed._cli.readings import Reading, for_trial
from surefeed._cli.report import Findings, show_step
from surefeed._config import LoaderConfig
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._objects import reach, samples
from surefeed._objects.pickler import summarize
from surefeed._objects.samples import form_of, name_of, parts_of
from surefeed._position.order import order_type

# The loaders that a script has built, and the one to examine.

_LIBRARIES = (PACKAGE, "<", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@dataclass
class Built:
    number: int
    loader: Any
    line: str

    def __str__(self) -> str:
        return f"{self.number}: {type(self.loader.dataset).__name__}, built at {self.line}"

    @property
    def shuffles(self) -> bool:
        sampler = self.loader.sampler
        if isinstance(self.loader.dataset, IterableDataset):
            return False
        if type(sampler) is SequentialSampler:
            sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.batch_sampler) or sampler
        return bool(getattr(sampler, "shuffle", not isinstance(sampler, (SequentialSampler, range, list))))


def _callers() -> list[FrameType]:
    """Return the frames from the one that called a loader's constructor outwards."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    constructors = [n for n, each in enumerate(frames) if each.f_code.co_name == "__init__"]
    return frames[constructors[0] + 1 if constructors else 0 :]


class Loaders:
    """They are numbered from 1, as the script builds them."""

    def __init__(self, wanted: int | None) -> None:
        self.built: list[Built] = []
        self._wanted = wanted

    def note(self, loader: Any) -> Built:
        for built in self.built:
            if built.loader is loader:
                return built
        callers = _callers()
        own = next((each for each in callers if not each.f_code.co_filename.startswith(_LIBRARIES)), callers[0])
        before = callers[: callers.index(own)]
        if any("lightning" in (name := each.f_globals.get("__name__", "")) or "accelerate" in name for each in before):
            for built in reversed(self.built):  # a framework's copy stands for the script's own
                if built.loader.dataset is loader.dataset:
                    built.loader = loader
                    return built
        self.built.append(
            Built(len(self.built) + 1, loader, f"{os.path.basename(own.f_code.co_filename)}:{own.f_lineno}")
        )
        return self.built[-1]

    def choose(self, iterated: Any | None) -> Built | None:
        """Return the loader to examine, or None to let the script go on. With no `iterated`, the script has ended."""
        current = None if iterated is None else self.note(iterated)
        if self._wanted:
            return self.built[self._wanted - 1] if self._wanted <= len(self.built) else None
        is_training_stream = current and isinstance(current.loader.dataset, IterableDataset) and torch.is_grad_enabled()
        if current and (current.shuffles or is_training_stream):
            return current
        if current and any(library.is_before_training() for library in integrations.loaded()):
            return None
        return next((built for built in self.built if built.shuffles), current or next(iter(self.built), None))


# The comparison.

_WORTH_A_CHANGE = 1.2  # times the speed
_FEWEST_ROWS, _DISTINCT, _REPEATED = 16, 0.9, 0.75
_HANG_SECONDS = 10.0  # beyond three times what surefeed took
_WRONG_UNDER_TORCH = "This script is wrong under torch's loader: {}. surefeed's is right."
_SAMPLE_ADVICE = (
    "Mend or remove the bad data, or pass max_skipped_samples= with refill_skipped=True. "
    "`surefeed doctor --scan` lists every bad sample."
)


def config_of(loader: Any) -> LoaderConfig:
    """Return the loader's arguments as for a run by itself, in which no other rank takes part."""
    config = _loader.read(loader) if isinstance(loader, _loader.DataLoader) else install.installation.read(loader)
    return config.with_options(uneven_ranks=None).with_settings(rank=0, world_size=1, auto=None)


def first_difference(one: Reading, other: Reading) -> tuple[str, str] | None:
    """Return the field, and the batch in which it first differs."""
    for epoch, pair in enumerate(zip(one.epochs, other.epochs)):
        for number, (own, theirs) in enumerate(zip(*pair)):
            if paths := samples.differences(own, theirs):
                return name_of(paths[0], "batch"), f"batch {number} of epoch {epoch}"
    return None


def _rows_at(batches: list[samples.Fields], path: samples.Path) -> list[int]:
    return [row for batch in batches if path in batch for row in batch[path].values or ()]


def repeats(reading: Reading, alone: Reading) -> str:
    """Say what comes again and again with workers, of the values that differ from each other with none."""
    with_workers: list[samples.Fields] = []
    without: list[samples.Fields] = []
    for where, own, theirs in zip(("from worker to worker", "from epoch to epoch"), reading.epochs, alone.epochs):
        with_workers += own[: len(theirs)]
        without += theirs[: len(own)]
        for path in without[0] if without else ():
            rows, right = _rows_at(with_workers, path), _rows_at(without, path)
            is_telling = len(right) >= _FEWEST_ROWS and len(set(right)) >= _DISTINCT * len(right)
            if is_telling and len(set(rows)) <= _REPEATED * len(rows):
                found = f"{name_of(path, 'batch')} has only {len(set(rows))} different values in {len(rows)}"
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
        """Read the loader in each way. surefeed's workers go first, so that a crash or a hang takes only them."""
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
        workers = "1 worker" if config.num_workers == 1 else f"{config.num_workers} workers"
        rows = {"no workers": alone, f"torch, {workers}": theirs, f"surefeed, {workers}": ours}
        report.add_speeds({name: each for name, each in rows.items() if not each.failure})
        report.add("workers", ": ".join(state.start.method))
        report.add("fast path", state.counters.plan)
        if not alone.failure:
            self._profile()
        self._advise(ours, theirs, alone, state, bool(wrong))
        report.add("trace", trace and f"{trace} (open it in Perfetto)")

    def _read_alone(self) -> Reading:
        config = self._config.with_settings(num_workers=0)
        if not self._given.is_own and not self._given.num_workers:
            self._restore_seeds()
            reading = readings.by_torch(config)
            if reading.failure:
                self._report.fault(_WRONG_UNDER_TORCH.format(reading.failure.rstrip(".")))
            return reading
        try:
            return self._read(config.with_options(optimize=self._given.is_own and config.options.optimize))[0]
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
            report.fault(_WRONG_UNDER_TORCH.format(wrong.rstrip(".")))
        report.add("torch", f"with workers, {wrong}" if wrong else "its workers show no crash, hang or repeat")

    def _profile(self) -> None:
        show_step("timing a sample's parts")
        with readings.by_surefeed(self._config.with_settings(num_workers=0).with_options(optimize=False)) as (start, _):
            batches = start()
            next(batches)  # it imports and opens what later ones find ready
            shares = readings.time_shares(itertools.chain(batches, start()), self._config.spec.dataset)
        self._report.facts["time_shares"] = dict(shares)
        self._report.add("time", "\n".join(f"{share:.0%} {label}" for label, share in shares))

    def _advise(self, ours: Reading, theirs: Reading, alone: Reading, state: LoaderState, is_torch_wrong: bool) -> None:
        """Try other settings on surefeed's loader, and advise the one that has measured to be faster."""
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
        if best[0] != usual[0]:
            changes.append(f"num_workers={best[0]}")
        if best[1] != usual[1]:
            changes.append(f"concurrency={best[1]}, if the dataset is thread-safe")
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


# `surefeed doctor --scan`: load every sample once, and list the bad ones.

_STUCK_SECONDS = 120.0
_VOTERS, _SHOWN = 2000, 3
_FORMULA_STARTS = ("=", "+", "-", "@")
FormKey = tuple[tuple[str, Any], ...]


def _has_nan(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.is_floating_point() and bool((part if part.is_nested else part.to_dense()).isnan().any())
    if isinstance(part, (np.ndarray, np.generic)):
        return part.dtype.kind in "fc" and bool(np.isnan(part).any())
    return isinstance(part, float) and math.isnan(part)


def _inspect(samples: Any) -> tuple[FormKey, str | None]:
    """Stand in for `collate_fn`: return the form of a batch's one sample, and its first part with a NaN."""
    parts = [(name_of(path), part) for path, part in parts_of(samples[0])]
    dtypes = [(f"{path} ", f"dtype {part.dtype}") for path, part in parts if hasattr(part, "dtype")]
    return (*form_of(samples[0]).items(), *dtypes), next((path for path, part in parts if _has_nan(part)), None)


def _inspect_unbatched(sample: Any) -> tuple[FormKey, str | None]:
    return _inspect([sample])


def _keys(config: LoaderConfig) -> tuple[Any, Any]:
    """Return the dataset and all its keys. A Subset stands for the whole, as a bad file is bad in any split."""
    dataset, sampler = config.spec.dataset, config.index_sampler

    def drawn() -> Iterator[Any]:
        return itertools.chain.from_iterable(sampler) if config.spec.batched else iter(sampler)

    if hasattr(dataset, "__len__") and hasattr(type(next(drawn(), 0)), "__index__"):
        while type(dataset) is Subset and hasattr(dataset.dataset, "__len__"):
            dataset = dataset.dataset
        return dataset, range(len(dataset))
    return dataset, list(drawn())


def _one_by_one(given: LoaderConfig) -> tuple[LoaderConfig, Any]:
    """Return settings under which any bad sample is skipped, and the keys, unless the dataset is a stream."""
    dataset, keys, batched = given.spec.dataset, None, given.spec.batched
    workers = max(given.num_workers, 1)  # a stream may count on its number of workers
    if order_type(given).is_shared:
        dataset, keys = _keys(given)
        workers = system.usable_cores()
    indices: Any = itertools.repeat(None) if keys is None else keys
    sampler = torch.utils.data.BatchSampler(indices, 1, False) if batched else indices
    collate_fn = _inspect if batched else _inspect_unbatched
    spec = dataclasses.replace(
        given.spec, dataset=dataset, collate_fn=collate_fn, batch_size=1 if batched else None, drop_last=False
    )
    config = for_trial(given, spec=spec, index_sampler=sampler, num_workers=workers, timeout=0).with_options(
        seed=None,
        max_skipped_samples=sys.maxsize,
        max_restarts=sys.maxsize,
        refill_skipped=False,
        sample_timeout_seconds=given.options.sample_timeout_seconds or _STUCK_SECONDS,
    )
    return config, keys


class _Scan:
    def __init__(self, given: LoaderConfig) -> None:
        self._config, self._keys = _one_by_one(given)
        is_stacked = collate.is_default(given.spec.collate_fn)
        self._share = 0.5 if is_stacked and (given.batch_size or 1) > 1 else 0.9  # else sizes may rightly vary
        self._state = LoaderState()
        self._by_form: dict[FormKey, list[int]] = collections.defaultdict(list)
        self._found: dict[int, list[str]] = collections.defaultdict(list)

    def load(self) -> None:
        epoch, total = Epoch(self._config, self._state), None if self._keys is None else len(self._keys)
        with contextlib.closing(epoch), errors.progress_bar(None, "scanning", "sample", total=total) as bar:
            for number in itertools.count():
                try:
                    form, nan = epoch.next()
                except StopIteration:
                    return
                place = number if self._keys is None else epoch.progress.published.batches - 1
                self._by_form[form].append(place)
                if nan:
                    self._found[place].append(f"{nan} holds NaN")
                bar.update(place + 1 - bar.n)

    @property
    def count(self) -> int:
        return sum(map(len, self._by_form.values())) + len(self._state.counters.errors)

    def _locate(self, place: int) -> Located:
        if self._keys is None:
            return Located(str(place), str(place))
        return failures.locate(self._config.spec.dataset, self._keys[place])

    def bad(self) -> list[tuple[Located, str]]:
        kinds = [dict(form) for form in self._by_form]
        each = [form for form, places in zip(kinds, self._by_form.values()) for _ in places]
        groups, found = list(self._by_form.values()), copy.deepcopy(self._found)
        for kind, text in samples.unlike_most(kinds, each[:: len(each) // _VOTERS + 1], self._share).items():
            for place in groups[kind]:
                found[place].insert(0, " ".join(text.split()))
        rows = [*self._state.counters.errors.items(), *((self._locate(at), "; ".join(found[at])) for at in found)]
        return sorted(rows, key=lambda row: (row[0].part, len(row[0].inner), row[0].inner))


def _as_text(cell: str) -> str:
    """Put a quote before a cell that begins as a formula does, because a spreadsheet would run it."""
    is_formula = cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def run(config: LoaderConfig, path: str, report: Findings) -> None:
    scan = _Scan(config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LoaderWarning)  # of each sample that the file will list
        try:
            scan.load()
        except (Exception, KeyboardInterrupt) as error:  # reported, with what was found until then
            report.fault(f"The scan stopped early: {summarize(error)}")
    rows = scan.bad()
    with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        cells = [[_as_text(cell) for cell in (sample.identity, sample.path or "", text)] for sample, text in rows]
        csv.writer(file).writerows([["index", "path", "error"], *cells])
    report.add("scan", f"{scan.count:,} samples loaded; {len(rows):,} bad, listed in {path}")
    if rows:
        shown = [f"sample {sample}: {text.splitlines()[0]:.200}" for sample, text in rows[:_SHOWN]]
        advice = f"Mend or remove them. max_skipped_samples={len(rows)} with refill_skipped=True gets past all but NaN."
        report.fault("\n".join([*shown, advice]))
