"""Let the script take a few of its real steps, with its real sampler, and judge what limits them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from surefeed._config import LoaderConfig
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.verdict import Verdict, judge

_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 3.0, 4, 200


class Steps:
    """The iterator that the script gets. After enough steps it calls `on_enough`, which does not return."""

    def __init__(self, config: LoaderConfig, on_enough: Callable[[], None]) -> None:
        self._config, self._on_enough, self._state = config, on_enough, LoaderState()
        self._epoch = Epoch(config, self._state)
        self._began: float | None = None

    def __iter__(self) -> "Steps":
        return self

    def __len__(self) -> int:
        return len(self._config.index_sampler)

    def __next__(self) -> Any:
        taken = self._state.counters.batches
        if taken == 1:
            self._began = time.perf_counter()
        is_late = self._began is not None and time.perf_counter() - self._began > _SECONDS
        if taken < _MOST_STEPS and (taken < max(_FEWEST_STEPS, 3 * self._config.num_workers) or not is_late):
            with contextlib.suppress(StopIteration):
                return self._epoch.next()
        self._on_enough()
        raise StopIteration

    def verdict(self) -> Verdict:
        """The start counts only for the part of the epoch that has been run."""
        self._epoch.close()
        figures, part = self._state.counters.latest(), 0.0
        with contextlib.suppress(TypeError, NotImplementedError, ZeroDivisionError):  # it has no length
            part = min(1.0, figures.batches / len(self)) if self._config.spec.kind == "map" else 0.0
        spared = figures.start_seconds * (1 - part)
        names = ("seconds", "wait_seconds", "start_seconds")
        figures = dataclasses.replace(figures, **{name: getattr(figures, name) - spared for name in names})
        return judge(figures, self._state.setup(self._config))
