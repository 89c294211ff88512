"""Short runs of a loader's dataset with other settings, and what can be read off them."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from surefeed._batches.spec import Located
from surefeed._config import LoaderConfig
from surefeed._epoch.counters import Counters
from surefeed._epoch.epoch import Epoch
from surefeed._epoch.loader_state import LoaderState
from surefeed._order.by_kind import order_type
from surefeed._order.order import END

_KEYS_DRAWN, _FEWEST_KEYS = 2000, 8
_TIMEOUT_SECONDS = 30.0
_TRIAL_SECONDS = 1.0


def for_trial(config: LoaderConfig, **settings: Any) -> LoaderConfig:
    """Return a copy that loads on this machine, in order, for one epoch, and draws from no generator of the user's."""
    plain = {"keyed": False, "wants_persistent": False, "pin_memory": False, "in_order": True}
    plain_config = config.with_options(device=None, cluster=None).with_settings(**plain)
    return plain_config.with_settings(generator=None, reported_length=None, **settings)


class _Endless:
    def __init__(self, keys: list[Any], batch_size: Any) -> None:
        self._keys, self.batch_size = keys, batch_size

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.cycle(self._keys)


class Trials:
    """Every run has the same seed and the same indices, whatever the loader's sampler."""

    def __init__(self, config: LoaderConfig, skipped: dict[Located, str]) -> None:
        """`skipped` gathers the bad samples of all runs."""
        self._config, self._skipped = config, skipped
        self.has_keys = order_type(config)(config, 0).is_shared
        self.keys = self.draw_keys() if self.has_keys else []
        self.state = LoaderState()

    def draw_keys(self, count: int | None = None) -> list[Any]:
        """Return the first keys of a pass. With no `count`, a slow sampler gives as many as it can in a moment."""
        order, deadline = order_type(self._config)(self._config, 0), time.perf_counter() + _TRIAL_SECONDS
        keys: list[Any] = []
        while len(keys) < (count or _KEYS_DRAWN) and (key := order.draw()) is not END:
            keys.append(key)
            if count is None and len(keys) >= _FEWEST_KEYS and time.perf_counter() > deadline:
                break
        return keys

    @contextlib.contextmanager
    def _running(
        self, workers: int, concurrency: int, *, timed: bool, seeded: bool = True, optimize: bool = True
    ) -> Iterator[Iterator[Any]]:
        given = self._config
        timeout = (given.timeout or _TIMEOUT_SECONDS) if workers else 0
        sampler = given.index_sampler
        if self.has_keys:
            sampler = _Endless(self.keys, getattr(sampler, "batch_size", None)) if timed else self.keys
        config = for_trial(given, num_workers=workers, timeout=timeout, index_sampler=sampler).with_options(
            seed=0 if seeded and not timed else None,
            optimize=optimize and given.options.optimize,
            concurrency=concurrency,
            stall_warning_seconds=None,
        )
        self.state = LoaderState(counters=Counters(keeps_trace=True))
        epoch = Epoch(config, self.state)

        def batches() -> Iterator[Any]:
            with contextlib.suppress(StopIteration):
                while True:
                    yield epoch.next()

        try:
            yield batches()
        finally:
            epoch.close()
            self._skipped |= self.state.counters.errors

    def first_batches(self, workers: int, count: int, *, seeded: bool = True, optimize: bool = True) -> list[Any]:
        with self._running(workers, 1, timed=False, seeded=seeded, optimize=optimize) as batches:
            return list(itertools.islice(batches, count))

    def start_unseeded(self) -> None:
        """Some warnings are due only without a seed."""
        with self._running(2, 1, timed=True) as batches:
            list(itertools.islice(batches, 4))

    def rate(self, workers: int, concurrency: int = 1) -> float:
        """Samples a second, once every worker has delivered."""
        with self._running(workers, concurrency, timed=True) as batches:
            counters, began = self.state.counters, time.perf_counter()
            since, before = began, 0
            for number, _ in enumerate(batches, 1):
                now = time.perf_counter()
                if number == max(workers, 1):
                    since, before = now, counters.samples
                elif number % max(workers, 1) == 0 and number > 2 * workers and now - since > _TRIAL_SECONDS:
                    return (counters.samples - before) / (now - since)
            return counters.samples / (time.perf_counter() - began)  # a short stream

    def write_trace(self, path: str) -> None:
        """The last run, in the Trace Event format."""
        events, tracks = [], {0: "training loop"}
        records = (self.state.counters.trace or [])[:5000]
        zero = min((min(result.started, asked) for _, result, asked, _ in records), default=0.0)
        for number, (worker, result, asked, given) in enumerate(records):
            tracks[worker + 1] = f"worker {worker}"
            spans, start = [("wait for batch", 0, asked, given - asked)], result.started
            for stage in ("fetch", "collate", "send"):
                spans.append((stage, worker + 1, start, getattr(result, f"{stage}_seconds")))
                start += spans[-1][-1]
            events += [
                {"ph": "X", "name": name, "pid": 1, "tid": track, "args": {"batch": number}}
                | {"ts": (start - zero) * 1e6, "dur": seconds * 1e6}
                for name, track, start, seconds in spans
            ]
        events += [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": t, "args": {"name": n}} for t, n in tracks.items()
        ]
        with open(path, "w") as file:
            json.dump({"traceEvents": events}, file)
