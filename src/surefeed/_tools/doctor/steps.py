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
_NONE = object()  # a batch may be None


class Steps:
    """The iterator that the script gets. After enough steps it calls `on_enough`, which does not return."""

    def __init__(self, config: LoaderConfig, all_go_on: Callable[[bool], bool], on_enough: Callable[[], None]) -> None:
        """`all_go_on` is told whether this rank has another batch, and says whether all ranks have."""
        self._config, self._state = config, LoaderState()
        self._all_go_on, self._on_enough = all_go_on, on_enough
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
        batch = _NONE
        if taken < _MOST_STEPS and (taken < max(_FEWEST_STEPS, 3 * self._config.num_workers) or not is_late):
            with contextlib.suppress(StopIteration):
                batch = self._epoch.next()
        if self._all_go_on(batch is not _NONE):
            return batch
        self._on_enough()
        raise StopIteration

    def close(self) -> None:
        self._epoch.close()

    def verdict(self) -> Verdict:
        """The start counts only for the part of the epoch that has been run."""
        figures, part = self._state.counters.latest(), 0.0
        with contextlib.suppress(TypeError, NotImplementedError, ZeroDivisionError):  # it has no length
            part = min(1.0, figures.batches / len(self)) if self._config.spec.kind == "map" else 0.0
        spared = figures.start_seconds * (1 - part)
        names = ("seconds", "wait_seconds", "start_seconds")
        figures = dataclasses.replace(figures, **{name: getattr(figures, name) - spared for name in names})
        return judge(figures, self._state.setup(self._config))
