"""The one way into the fast path: make a plan, check it against the dataset's own code, and run it."""

import contextlib
import functools
import itertools
import linecache
import logging
import os
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, processes, torch_internals
from surefeed._objects.samples import differences, fields_of
from surefeed._pictures import library
from surefeed._plans import collation, floats, pictures, tracer
from surefeed._plans.collation import Collate
from surefeed._plans.graph import Node, Unfit, Whole, is_immutable
from surefeed._plans.guards import Guards
from surefeed._plans.pictures import Step
from surefeed._plans.recorder import nodes_in
from surefeed._plans.run import Run, Schedule, Tools, draw_words, generator_states, undrawn
from surefeed._plans.symbols import GaveUp

# In a dataset with no plan, give known transforms the kernels, and turn a picture into floats by one table.
#
# While a batch is loaded, the method by which a library's sequence of transforms calls its steps is replaced by an
# equal one. The user's objects are not touched.

_MOST_RUNS = 64  # a dataset may build new transforms for each sample
_CALLS_BEFORE_FUSING = 8
_BATCHES_WITHOUT_A_CALL = 8


class _Run:
    """The steps by value that begin at one place of a sequence, for pictures of one mode."""

    def __init__(self, first: Any) -> None:
        self.first, self._calls = first, 0  # it is kept, so that no other step gets its id
        self.steps: list[Any] = []

    def _fuse(self, transforms: Any, picture: Any) -> None:
        self._guards = guards = Guards()
        guards.same(torch.get_default_dtype)
        found = (pictures.step_of(guards, transform) for transform in transforms)
        steps: Any = list(itertools.takewhile(lambda step: step and step.kind == "by value", found))
        if guards.same(torch_internals.has_modes):
            return
        with contextlib.suppress(GaveUp, Exception):  # the steps themselves will then raise for the real picture
            self._table, probe = pictures.table_of(steps, picture)
            if probe.element_size() > 1 and self._table.has_layout:
                self.steps = [step.transform for step in steps]

    def apply(self, transforms: Any, picture: Any) -> torch.Tensor | None:
        self._calls += 1
        if self._calls == _CALLS_BEFORE_FUSING:
            self._fuse(transforms, picture)
        if not self.steps or transforms[: len(self.steps)] != self.steps or not self._guards.hold():
            return None
        return self._table.apply(picture)


class Fusion:
    def __init__(self) -> None:
        self._runs, self._batches = _Runs(), 0
        self._methods: list[tuple[type, str, Any, Any]] = []
        for kind, name in (each for support in integrations.loaded() for each in support.sequences()):
            if Guards().is_unpatched(kind):
                self._methods.append((kind, name, vars(kind)[name], self._runs.replacement(vars(kind)[name])))

    def names(self) -> list[str]:
        """Return the classes of the steps that have been fused."""
        return list(dict.fromkeys(type(step).__name__ for run in self._runs.found.values() for step in run.steps))

    @property
    def has_photos(self) -> bool:
        return self._runs.has_photos

    @property
    def is_possible(self) -> bool:
        """Say whether this way can help. It can't if the first batches have called no sequence of transforms."""
        return bool(self._methods) and (self._runs.was_called or self._batches < _BATCHES_WITHOUT_A_CALL)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._batches += 1
        is_main = threading.current_thread() is threading.main_thread()
        methods = [each for each in self._methods if is_main and vars(each[0])[each[1]] is each[2]]
        try:
            for kind, name, _, ours in methods:
                setattr(kind, name, ours)
            yield
        finally:
            for kind, name, theirs, ours in methods:
                if vars(kind)[name] is ours:
                    setattr(kind, name, theirs)


class _Runs:
    def __init__(self) -> None:
        self.found: dict[tuple[int, str], _Run] = {}
        self._starts: dict[type, bool] = {}
        self._steps: dict[int, tuple[Any, Guards, Step | None]] = {}
        self.has_photos = self.was_called = False

    def _apply(self, transform: Any, picture: Any) -> Any:
        """Apply one transform. Only a known step is given a `Photo`, or may make one."""
        if not floats.is_photo(picture) and not floats.is_worthwhile(picture):
            return transform(picture)
        if id(transform) not in self._steps and len(self._steps) < _MOST_RUNS:
            guards = Guards()
            self._steps[id(transform)] = transform, guards, pictures.step_of(guards, transform)
        _, known, step = self._steps.get(id(transform), (None, Guards(), None))
        if step is None or step.kind != "by picture" or not known.hold():
            return transform(floats.real(picture))
        self.has_photos |= step.gains
        return step.apply(picture)

    def _may_start_run(self, transform: Any) -> bool:
        if type(transform) not in self._starts:
            steps = (library.step_for(transform) for library in integrations.loaded())
            self._starts[type(transform)] = any(step and step.kind == "by value" for step in steps)
        return self._starts[type(transform)]

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(sequence: Any, *inputs: Any, **keywords: Any) -> Any:
            transforms, self.was_called = sequence.transforms, True
            is_usual = len(inputs) == 1 and not keywords and type(transforms) is list and transforms
            if not is_usual or torch.compiler.is_compiling():
                return original(sequence, *inputs, **keywords)
            picture, place = inputs[0], 0
            while place < len(transforms):
                run = self._run_at(transforms[place], picture)
                fused = run.apply(transforms[place:], picture) if run else None
                picture = self._apply(transforms[place], picture) if fused is None else fused
                place += len(run.steps) if run and fused is not None else 1
            return floats.real(picture)

        return call

    def _run_at(self, transform: Any, picture: Any) -> _Run | None:
        if not self._may_start_run(transform) or not pictures.is_picture(picture) or min(picture.size) < 2:
            return None
        key = id(transform), picture.mode
        if key not in self.found and len(self.found) < _MOST_RUNS:
            self.found[key] = _Run(transform)
        return self.found.get(key) if type(picture).__module__.startswith("PIL.") or floats.is_photo(picture) else None


# Time a plan against the ordinary batches, so that one which loses is dropped.

_SURE_WIN = 0.7  # of the time that the dataset's own code took in the check, which has no collation in it
_TURNS = 3
_LOSS = 1.15


class Race:
    """It is told the seconds for a sample of each batch, and says who makes the next."""

    def __init__(self, ordinary_seconds: float | None) -> None:
        """Begin the comparison. With no estimate of the ordinary time, the plan has won already."""
        self._estimate = ordinary_seconds or 0.0
        self._planned: list[float] = []
        self._ordinary: list[float] = []
        self.is_open, self.is_lost = ordinary_seconds is not None, False

    @property
    def wants_ordinary(self) -> bool:
        """Say whether to time the ordinary path next. The plan's first batch only warms the caches."""
        return self.is_open and len(self._planned) - 2 > len(self._ordinary)

    def note(self, seconds: float, *, was_planned: bool) -> None:
        (self._planned if was_planned else self._ordinary).append(seconds)
        if was_planned and not self._ordinary and seconds < _SURE_WIN * self._estimate:
            self.is_open = False
        elif len(self._ordinary) >= _TURNS and len(self._planned) > _TURNS:
            self.is_open = False
            self.is_lost = statistics.median(self._planned[1:]) > _LOSS * statistics.median(self._ordinary)


# Making, checking and running a plan.

_CHECKED_SAMPLES = 4
_MOST_PLANS = 8  # in an epoch, for a dataset that keeps changing
_SPARE_MISSES = 3
_MISS_WEIGHT = 4  # so many batches that a plan makes win back one that it could not
_log = logging.getLogger("surefeed")


class Samples(NamedTuple):
    """What a plan gives in place of a batch, for the `collate_fn` to work on."""

    values: list[Any]


class _Program(NamedTuple):
    schedule: Schedule
    output: Node


def _has_batched_work(trace: tracer.Trace) -> bool:
    """Say whether a plan would do more than the dataset's own calls, and arithmetic on single numbers."""
    has_rule = any(node.rule and not is_immutable(node.example) for node in trace.nodes)
    return has_rule or trace.facts.has_pictures or trace.facts.has_photos


class Plan:
    """Raises GaveUp. It is made only for a dataset whose code has proved to have no effect."""

    def __init__(
        self, dataset: Any, indices: list[Any], guards: Guards, default: Collate, collate_fn: Any, *, rows_only: bool
    ) -> None:
        """`collate_fn` is None for the `default` collation."""
        guards.same(torch.get_default_dtype)
        if guards.same(torch_internals.has_modes) or type(indices[0]) not in (int, np.int64):
            raise GaveUp("a torch mode such as a default device is active, or the indices are no integers")
        self._collated: _Program | None = None
        self._samples: _Program | None = None
        self._count = len(indices)  # the only size for which a traced `collate_fn` holds
        trace = tracer.Trace(guards, indices[0], takes_pictures=not rows_only)
        try:
            self._trace(trace, dataset, default, collate_fn)
        finally:
            trace.close()
        self.facts, self.draws = trace.facts, any(node.draws for node in trace.nodes)
        self._check(dataset, indices, collate_fn or default)
        for node in trace.nodes:
            if node.is_large:
                node.example = None

    def _trace(self, trace: tracer.Trace, dataset: Any, default: Collate, collate_fn: Any) -> None:
        sample = trace.output_of(trace.sample_of(dataset, trace.value(trace.nodes[0])))
        if type(sample) is not Node or sample.is_constant:
            raise GaveUp("its samples do not depend on the index")
        if any(node.is_large for node in nodes_in(sample)) and not _has_batched_work(trace):
            raise GaveUp("its samples are large, and none of their steps can be batched")
        pictures.put_decoding_off(trace.nodes, trace.guards)
        if collate_fn is None:
            batch = collation.by_default(trace, sample, default)
            self._collated = _Program(Schedule(trace.nodes, [batch]), batch)
            leaves = [node for node in trace.nodes if node.function is default]
            for leaf in leaves:
                if leaf.rule:
                    self._collated.schedule.mark_final(leaf.rule.inputs[0])
            examples = [leaf.arguments[0].node.example for leaf in leaves]
            self.row_bytes = sum(getattr(example, "nbytes", 8) for example in examples)
            self.is_contiguous = all(getattr(example, "ndim", 0) < 3 for example in examples)  # in a worker or not
            return
        samples = trace.for_batch(list, Whole(sample))
        self._samples = _Program(Schedule(trace.nodes, [samples]), samples)
        trace.nodes.pop()
        if any(node.is_large or node.draws or (node.is_in_order and trace.facts.reads_files) for node in trace.nodes):
            return  # the collation is a small part of such a batch's time
        trace.default_collate = default
        try:
            batch = collation.traced(trace, sample, collate_fn, self._count)
            self._collated = None if trace.refusal else _Program(Schedule(trace.nodes, [batch]), batch)
        except (GaveUp, Exception) as error:  # the real function then gets the samples
            _log.debug("The collate_fn is not planned: %s", _reason(error))

    def _check(self, dataset: Any, indices: list[Any], collate: Collate) -> None:
        """Compare a few samples with the dataset's own, which catches a library's new version."""
        indices = indices[:1] if self.facts.reads_files or self.facts.has_photos else (indices * 2)[:_CHECKED_SAMPLES]
        with undrawn() if self.draws else contextlib.nullcontext():
            began, read = time.thread_time(), getattr(dataset, "__getitems__", None)
            samples = read(indices) if read else [dataset[index] for index in indices]
            self.ordinary_seconds = (time.thread_time() - began) / len(indices)
            after = self.draws and generator_states()
        for program in filter(None, (self._samples, self._collated)):
            keys, theirs = indices, samples
            if program is self._collated:
                times = self._count if self._samples else len(indices)
                keys, theirs = (keys * times)[:times], collate((samples * times)[:times])
            with undrawn() if self.draws else contextlib.nullcontext():
                run = self._run(program, keys, Tools())
                ours = fields_of(run.constant(program.output))
                has_drawn_alike = not self.draws or generator_states() == after
            if differences(ours, fields_of(theirs), with_strides=True) or not has_drawn_alike:
                raise GaveUp("its plan gives other values than its own code, as after a change in a library")
        self.batched, self.looped = (
            [*dict.fromkeys(filter(None, (n.name for n in each)))] for each in (run.batched, run.looped)
        )
        self.looped += [] if self._collated else ["collate_fn"]

    def _run(self, program: _Program, indices: list[Any], tools: Tools) -> Run:
        return Run(program.schedule, indices, tools, draw_words(len(indices), self.facts.words))

    def make(self, indices: list[Any], tools: Tools) -> Any:
        if self._samples and not (self._collated and len(indices) == self._count):
            return Samples(self._run(self._samples, indices, tools).constant(self._samples.output))
        assert self._collated
        return self._run(self._collated, indices, tools).constant(self._collated.output)


def _reason(error: BaseException) -> str:
    """Say at which of the dataset's lines the trace has ended, and why."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if tracer.MARK in frame.f_globals]
    if not frames:
        return str(error) if isinstance(error, (GaveUp, Unfit)) else f"its first samples raise {type(error).__name__}"
    name, line = frames[-1][0].f_code.co_filename, frames[-1][1]
    text = linecache.getline(name, line).strip()[:80]
    reason = str(error) if isinstance(error, GaveUp) else f"it does what no plan covers{text and ': '}{text}"
    return f"at {os.path.basename(name)}:{line}, {reason}"


class FastPath:
    """Serves one copy of a dataset, in one process."""

    def __init__(self, dataset: Any, default: Collate, collate_fn: Any = None) -> None:
        self._dataset, self._default, self._collate_fn = dataset, default, collate_fn
        self.plan: Plan | None = None
        self._guards: Guards | None = None
        self._plans = self._misses = 0
        self._refusal = ""
        self._race = Race(None)
        self._timed: tuple[float, int, bool] | None = None  # the batch in hand: its start, its size, who makes it
        self.fusion = Fusion()

    def begin_epoch(self) -> None:
        """Allow a new trace, since a dataset that had no plan may have been changed into one that has."""
        self._plans = self._misses = 0
        if self.plan is None:
            self._guards = None

    @property
    def has_given_up(self) -> bool:
        """Say whether the rest of this epoch has no plan."""
        return self.plan is None and self._guards is not None

    def summary(self, untried: str) -> str:
        """Say what makes the batches. `untried` is the reason to give if no plan has been attempted."""
        if self.plan:
            parts = {"Batched": self.plan.batched, "For each sample": self.plan.looped}
            listed = "".join(f". {title}: {', '.join(names)}" for title, names in parts.items() if names)
            return f"a plan makes whole batches{listed}{library.summary() if self.plan.facts.has_photos else ''}"
        fused = f". One table stands for {', '.join(names)}" if (names := self.fusion.names()) else ""
        kernels = library.summary() if self.fusion.has_photos else ""
        return f"the dataset's own code runs, because {self._refusal or untried}{fused}{kernels}"

    def _drop(self, reason: str) -> None:
        self.plan, self._refusal, self._guards = None, reason, Guards()  # nothing of the dataset is kept alive
        _log.debug("No plan: %s", reason)

    def prepare(self, indices: list[Any], *, rows_only: bool = False) -> Plan | None:
        """Return the plan for the dataset as it is now, if there is one."""
        if self._guards is not None and (self.plan is None or self._guards.hold()):
            return self.plan
        self._guards, self._plans = Guards(), self._plans + 1
        if self._plans > _MOST_PLANS:
            self._drop("it changes again and again within an epoch")
            return None
        token = processes.is_checking.set(True)
        try:
            with processes.collector_paused():  # a trace's many objects would often set off a full collection
                plan = Plan(self._dataset, indices, self._guards, self._default, self._collate_fn, rows_only=rows_only)
            # One picture's time says nothing about the next one's, and its plan only leaves work out.
            self.plan, self._race = plan, Race(None if plan.facts.has_pictures else plan.ordinary_seconds)
            _log.debug("%s", self.summary(""))
        except (GaveUp, Exception) as error:  # the dataset's own code is about to meet any fault of its own
            self._drop(_reason(error))
            _log.debug("The trace ended here:", exc_info=True)
        finally:
            processes.is_checking.reset(token)
        return self.plan

    def make(self, indices: list[Any], tools: Tools) -> Any:
        """Return the batch or its `Samples`; or None, with nothing drawn, if the dataset's own code must make it."""
        plan = self.prepare(indices)
        if plan is None or len(indices) < plan.facts.fewest_samples:
            return None
        if self._race.is_open:
            self._timed = time.thread_time(), len(indices), not self._race.wants_ordinary
            if self._race.wants_ordinary:
                return None
        before = generator_states() if plan.draws else None
        try:
            batch = plan.make(indices, tools)
        except Exception as error:  # the dataset's own code now meets the same sample, and raises or skips it
            if before:
                before.restore()
            self._misses, self._timed = self._misses + _MISS_WEIGHT, None
            if self._misses > _MISS_WEIGHT * _SPARE_MISSES:
                cause = error if isinstance(error, Unfit) else f"a sample raises {type(error).__name__}"
                self._drop(f"in many batches {cause}")
            return None
        if self._misses:
            self._misses -= 1
        return batch

    def note_batch_done(self) -> None:
        """Note the time of a batch that has just been collated, by the plan or by the ordinary path."""
        if self._timed:
            (began, count, was_planned), self._timed = self._timed, None
            self._race.note((time.thread_time() - began) / count, was_planned=was_planned)
            if self._race.is_lost:
                self._drop("its plan was slower")
