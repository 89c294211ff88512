"""In a dataset with no plan, give known transforms the kernels, and turn a picture into floats by one table.

While a batch is loaded, the method by which a library's sequence of transforms calls its steps is replaced by an
equal one. The user's objects are not touched.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from surefeed._base import integrations, torch_internals
from surefeed._fastpath import photos, pictures
from surefeed._fastpath.guards import Guards
from surefeed._fastpath.pictures import Step
from surefeed._fastpath.symbols import GaveUp

_MOST_RUNS = 64  # a dataset may build new transforms for each sample
_CALLS_BEFORE_FUSING = 8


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
        self._runs = _Runs()
        self._methods: list[tuple[type, str, Any, Any]] = []
        for kind, name in (each for library in integrations.loaded() for each in library.sequences()):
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
        return bool(self._methods)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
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
        self.has_photos = False

    def _apply(self, transform: Any, picture: Any) -> Any:
        """Only a known step is given a `Photo`, or may make one."""
        if not photos.is_photo(picture) and not photos.is_worthwhile(picture):
            return transform(picture)
        if id(transform) not in self._steps and len(self._steps) < _MOST_RUNS:
            guards = Guards()
            self._steps[id(transform)] = transform, guards, pictures.step_of(guards, transform)
        _, known, step = self._steps.get(id(transform), (None, Guards(), None))
        if step is None or step.kind != "by picture" or not known.hold():
            return transform(photos.real(picture))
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
            transforms = sequence.transforms
            is_usual = len(inputs) == 1 and not keywords and type(transforms) is list and transforms
            if not is_usual or torch.compiler.is_compiling():
                return original(sequence, *inputs, **keywords)
            picture, place = inputs[0], 0
            while place < len(transforms):
                run = self._run_at(transforms[place], picture)
                fused = run.apply(transforms[place:], picture) if run else None
                picture = self._apply(transforms[place], picture) if fused is None else fused
                place += len(run.steps) if run and fused is not None else 1
            return photos.real(picture)

        return call

    def _run_at(self, transform: Any, picture: Any) -> _Run | None:
        if not self._may_start_run(transform) or not pictures.is_picture(picture) or min(picture.size) < 2:
            return None
        key = id(transform), picture.mode
        if key not in self.found and len(self.found) < _MOST_RUNS:
            self.found[key] = _Run(transform)
        return self.found.get(key) if type(picture).__module__.startswith("PIL.") or photos.is_photo(picture) else None
