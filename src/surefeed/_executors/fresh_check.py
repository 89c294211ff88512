"""Check fresh workers against the training process, whose hidden state they may lack in silence.

One sample is loaded in a fresh process and here, under the same seeds. A part of it that differs counts only if
each side agrees with itself, so that a time or a process's number is no difference.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefeed._batches.spec import DatasetSpec, Key
from surefeed._executors.handle import Died, Launcher
from surefeed._executors.pool import Pool
from surefeed._executors.stall_timer import StallTimer, Stopwatch
from surefeed._introspection import reach
from surefeed._pickling.pickler import dumps
from surefeed._transport.messages import Check, Checked, Unpacked
from surefeed._worker import checking, shared_objects
from surefeed._worker.checking import Parts

_TOLERANCE = 1e-3  # between the two sides, as sums of floats depend on the number of threads
_LONGEST_SAMPLE_SECONDS = 5.0  # a slower one is left to the workers, unchecked


def _is_same(one: Any, other: Any, tolerance: float) -> bool:
    if type(one) is not type(other) or getattr(one, "shape", None) != getattr(other, "shape", None):
        return False
    if isinstance(one, float) or (isinstance(one, np.ndarray) and one.dtype.kind in "fc"):
        return bool(np.allclose(one, other, rtol=tolerance, atol=tolerance / 100, equal_nan=True))
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _differing(one: Parts, other: Parts, tolerance: float = 0) -> set[str]:
    paths = one.keys() | other.keys()
    return {path for path in paths if not _is_same(one.get(path, ...), other.get(path, ...), tolerance)}


def _in_fresh_process(launcher: Launcher, check: Check, timer: StallTimer) -> Parts | None:
    """Return None if the sample can't be checked. Raises CannotShip."""
    waiting, pool = timer.for_server(), Pool(launcher, 1, timer.for_server())
    try:
        if pool.workers[0].post(check):
            pool.flush_later(0)
        loading: Stopwatch | None = None
        while loading is None or loading.tick() < min(_LONGEST_SAMPLE_SECONDS, timer.timeout or np.inf):
            for _, message in pool.wait(timer.interval):
                if isinstance(message, Unpacked) and message.failure:
                    raise launcher.explain(message)
                if isinstance(message, Unpacked):
                    loading = Stopwatch()
                elif isinstance(message, (Died, Checked)):
                    return pickle.loads(message.parts) if isinstance(message, Checked) and message.parts else None
            if loading is None:
                waiting(lambda: pool.workers[0].report().stack)
        return None
    finally:
        pool.close(0)


@contextlib.contextmanager
def _unopened_afterwards(spec: DatasetSpec) -> Iterator[None]:
    """Take back what the dataset opens on first use, which could keep it from being shipped in the next epoch."""
    before = reach.variables(spec.roots())
    owners = {"dataset", *(path.rpartition(".")[0] for path in before)}
    unset = {path for path, each in before.items() if checking.is_unset(each.value)}
    yield
    for path, variable in reach.variables(spec.roots()).items():
        if type(variable.holder) is not dict or not path.startswith("dataset"):
            continue
        if path not in before and path.rpartition(".")[0] in owners:
            del variable.holder[variable.name]
        elif path in unset:
            variable.assign(before[path].value)
            if before[path].value is not None:
                before[path].value.clear()


def difference(spec: DatasetSpec, launcher: Launcher, key: Key, timer: StallTimer) -> str | None:
    """Return the part of a sample that fresh workers get wrong, if there is one. Raises CannotShip."""
    if any(shared_objects.queues(spec.reached)):  # what the check took from a queue would be lost to the epoch
        return None
    pickled = dumps(key, lend=True)
    there = _in_fresh_process(launcher, Check(pickled, runs_init=False), timer)
    if there is None:
        return None
    with _unopened_afterwards(spec):
        here = checking.load_parts(spec, key)
    if not (differing := _differing(there, here, _TOLERANCE)):
        return None
    there_again = _in_fresh_process(launcher, Check(pickled, runs_init=True), timer)
    if there_again is None:
        return None
    with _unopened_afterwards(spec):
        differing -= _differing(here, checking.load_parts(spec, key))
    differing -= _differing(there, there_again)
    if "error" in differing:
        return f"raises {there['error']}" if there["error"] else None
    return f"has another value in {min(differing)}" if differing and not here["error"] else None
