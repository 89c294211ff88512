"""Run every torch DataLoader in the process on this engine."""

import atexit
import collections
import dataclasses
import functools
import os
import sys
import weakref
import zlib
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset

from surefeed import _loader
from surefeed._base import integrations, options, processes, seeds, system, torch_internals
from surefeed._base.errors import FallbackWarning, warn
from surefeed._base.options import Options, is_word, whole_number
from surefeed._batches import collate
from surefeed._config import DrawnSeed, LoaderConfig
from surefeed._epoch.iterator import start_iterator
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.stats import Counters, Setup, judge
from surefeed._executors.ladder import StartState, warm_up
from surefeed._loader import DataLoader
from surefeed._objects.parts import length_of
from surefeed._position.samplers import watch_epoch

# Under `install(seed=n)`, give each loader a seed of its own, which follows from n and is the same in every run.
#
# Loaders are numbered within their kind, so that one which only rank 0 builds leaves the others' numbers alone. A
# framework's run numbers its loaders by itself. Elsewhere, a loader draws from torch's generator as it would under
# torch, and so gets an earlier loader's number only if the program has seeded torch alike for both.

_NUMBER_BITS = 20  # the low bits of a loader's seed are its number


class _Numbers:
    def __init__(self) -> None:
        self.next: dict[int, int] = collections.defaultdict(int)  # by kind
        self.by_draw: dict[tuple[int, int], int] = {}


class LoaderSeeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._of_process = _Numbers()
        self._of_runs: weakref.WeakKeyDictionary[Any, _Numbers] = weakref.WeakKeyDictionary()

    def _numbers(self) -> _Numbers:
        runs = [run for framework in integrations.loaded() if (run := framework.current_run()) is not None]
        return self._of_runs.setdefault(runs[0], _Numbers()) if runs else self._of_process

    def _kind_of(self, dataset: Any, batch_size: Any) -> int:
        length = None if isinstance(dataset, IterableDataset) else length_of(dataset)
        kind = zlib.crc32(f"{type(dataset).__name__} {length} {batch_size}".encode())
        return seeds.derive(b"loader", self._seed, kind) >> _NUMBER_BITS

    def new(self, dataset: Any, batch_size: Any) -> int:
        numbers, kind = self._numbers(), self._kind_of(dataset, batch_size)
        number = numbers.next[kind]
        if numbers is self._of_process:
            number = numbers.by_draw.setdefault((kind, seeds.draw()), number)
        numbers.next[kind] = max(numbers.next[kind], number + 1)
        return kind << _NUMBER_BITS | number % (1 << _NUMBER_BITS)

    def go_on_after(self, saved: int) -> None:
        """Number later loaders of this kind as the saved run did, now that a loader has taken a saved seed."""
        self._numbers().next[saved >> _NUMBER_BITS] = saved % (1 << _NUMBER_BITS) + 1


# The line that `surefeed run` prints for each loader when the script ends.

_FEWEST_BATCHES, _MOST_LOADERS = 4, 16  # fewer batches are only a look at the data
_STARTS = {"none": "no workers", "fork": "forked workers", "fresh": "fresh workers", "ray": "workers on Ray"}


class Summary:
    """It holds nothing of a dataset. Of loaders that are built alike again and again, the busiest stands for all."""

    def __init__(self) -> None:
        self._loaders: dict[str, dict[int, tuple[Counters, StartState, Setup]]] = {}
        self._is_first_rank = True

    def note(self, name: str, counters: Counters, start: StartState, setup: Setup) -> None:
        self._is_first_rank = self._is_first_rank and not torch_internals.rank_and_world()[0]
        alike = self._loaders.setdefault(name, {})
        if id(counters) not in alike and len(alike) >= _MOST_LOADERS:
            del alike[min(alike, key=lambda key: alike[key][0].samples)]
        alike[id(counters)] = counters, start, setup

    def print(self) -> None:
        if not self._is_first_rank:
            return
        for name, alike in list(self._loaders.items())[:_MOST_LOADERS]:
            counters, start, setup = max(alike.values(), key=lambda each: each[0].samples)
            if counters.batches >= _FEWEST_BATCHES:
                print(f"surefeed: {name}: {_summary_line(counters, start, setup)}", file=sys.stderr)


def _summary_line(counters: Counters, start: StartState, setup: Setup) -> str:
    totals, (method, reason) = counters.totals(), start.method
    parts = [f"{totals.samples:,} samples", _STARTS.get(method, "torch's workers")]
    remarks = {
        f"because {reason}": method == "fresh" or (method == "none" and setup.workers > 0),
        "one reader, so that no sample comes twice": counters.has_one_reader,
        "planned": counters.plan.startswith("a plan"),
        f"{counters.restarts} dead workers replaced": counters.restarts > 0,
        f"{counters.skipped_samples} samples skipped": counters.skipped_samples > 0,
    }
    parts += [remark for remark, applies in remarks.items() if applies]
    verdict = judge(counters.latest(), setup._replace(workers=counters.num_workers)).text
    return f"{', '.join(parts)}; waited {totals.wait_fraction:.0%}. {verdict}"


# The patches of torch's loader.


class Installation:
    """What `install` has changed is process-wide, and so there is one of these."""

    def __init__(self) -> None:
        self.is_active = False
        self.options = Options()
        self.num_workers: int | str | None = None
        self._states: dict[int, LoaderState] = {}  # by the loader's id: a subclass need not be hashable
        self._loader_seeds: LoaderSeeds | None = None
        self._seeds: dict[int, int] = {}  # by the loader's id
        self._never_served: set[str] = set()
        self._summary = Summary() if os.environ.get(options.SUMMARY) else None

    def configure(self, options: Options, num_workers: int | str | None) -> None:
        self.options, self.num_workers = options, num_workers
        self._loader_seeds = None if options.seed is None else LoaderSeeds(options.seed)
        self._seeds.clear()

    def read(self, loader: Any, *, is_used: bool = True) -> LoaderConfig:
        """Return a loader's arguments. Our options never come from it, as its `device` or `seed` is not ours."""
        options = self.options
        if self._loader_seeds and is_used:
            self._state_of(loader)
            if id(loader) not in self._seeds:
                self._seeds[id(loader)] = self._loader_seeds.new(loader.dataset, getattr(loader, "batch_size", None))
            options = dataclasses.replace(options, seed=self._seeds[id(loader)])
        config = LoaderConfig(loader, options)
        # A stream that the script gives one reader may not know how to shard itself.
        is_lone_stream = isinstance(loader.dataset, IterableDataset) and loader.num_workers <= 1
        if self.num_workers is not None and processes.current_worker() is None and not is_lone_stream:
            config.set_workers(self.num_workers, self._state_of(loader).worker_count)
        return config

    def arguments(self, dataset: Any, batch_size: Any) -> dict[str, Any]:
        """Return the arguments for a `surefeed.DataLoader` that stands in for one of torch's."""
        overrides = self.num_workers and not isinstance(dataset, IterableDataset)
        assert self._loader_seeds
        seed = DrawnSeed(self._loader_seeds.new(dataset, batch_size))
        return vars(self.options) | {"seed": seed} | ({"num_workers": self.num_workers} if overrides else {})

    def _state_of(self, loader: Any) -> LoaderState:
        if id(loader) not in self._states:
            self._states[id(loader)] = LoaderState()
            weakref.finalize(loader, self._forget, id(loader)).atexit = False
        return self._states[id(loader)]

    def _forget(self, key: int) -> None:
        self._states.pop(key, None)
        self._seeds.pop(key, None)

    def get_iterator(self, loader: Any) -> Any:
        return start_iterator(loader, self.read, self._state_of(loader))

    def state_dict(self, loader: Any) -> dict[str, Any]:
        return self._state_of(loader).save(self.read(loader))

    def load_state_dict(self, loader: Any, state_dict: dict[str, Any]) -> None:
        has_seeds = self._loader_seeds is not None
        config = self.read(loader, is_used=not has_seeds or not state_dict)
        config = config.with_settings(has_drawn_seed=config.has_drawn_seed or has_seeds)
        seed = self._state_of(loader).load(config, state_dict)
        if self._loader_seeds and seed is not None:
            self._seeds[id(loader)] = int(seed)
            self._loader_seeds.go_on_after(seed)
        elif config.auto and seed is not None:
            config.auto.take_seed(seed)

    def activate(self) -> None:
        base: Any = torch.utils.data.DataLoader
        if self.options.seed is not None:  # frameworks save the state of a loader that has these
            base.state_dict = lambda loader: self.state_dict(loader)
            base.load_state_dict = lambda loader, state_dict: self.load_state_dict(loader, state_dict)
        if not self.is_active:
            self.is_active = True
            self._patch(base)
            base.stats = lambda loader: self._state_of(loader).stats(self.read(loader, is_used=False))
            collate.replace_torchs_stacking()
            atexit.register(self._report, os.getpid())
        self._reach_libraries()

    def _reach_libraries(self) -> None:
        for library in integrations.loaded():
            library.on_install(self)

    def _patch(self, base: Any) -> None:
        stock_iter, stock_check = base.__iter__, base.check_worker_number_rationality

        @functools.wraps(stock_iter)
        def iterate(loader: Any) -> Any:
            if system.abilities().passes_descriptors:
                torch_internals.drop_stock_iterator(loader)
            iterator = stock_iter(loader)
            if self._summary:
                self._note(self._summary, loader)
            return iterator

        @functools.wraps(stock_check)
        def check(loader: Any) -> None:
            """Prepare a new loader. torch's constructor calls this as its last step."""
            stock_check(loader)
            self._reach_libraries()
            if not isinstance(loader, DataLoader) and id(loader) not in self._states:
                config = self.read(loader, is_used=False)
                watch_epoch(config.index_sampler)
                self._state_of(loader).position.note_seeds(config)
                warm_up(config.spec, config.workers)

        base.__iter__, base.check_worker_number_rationality = iterate, check
        torch_internals.replace_iterators(lambda loader: self.get_iterator(loader), self._on_foreign_iterator)

    def _note(self, summary: Summary, loader: Any) -> None:
        is_own = isinstance(loader, DataLoader)
        state = loader._loader_state if is_own else self._state_of(loader)
        config = _loader.read(loader) if is_own else self.read(loader, is_used=False)
        length = length_of(loader.dataset) if config.spec.kind == "map" else None
        name = type(loader.dataset).__name__ + (f" of {length:,}" if length else "")
        summary.note(name, state.counters, state.start, state.setup(config)._replace(workers=config.num_workers))

    def _on_foreign_iterator(self, loader: Any) -> None:
        if loader.num_workers and system.abilities().passes_descriptors:
            self._never_served.add(type(loader).__name__)
            warn(
                f"{type(loader).__name__} starts workers in a way of its own, which surefeed.install() can't "
                "reach. Use surefeed.DataLoader in its place.",
                FallbackWarning,
            )

    def _report(self, pid: int) -> None:
        """Print the summary and the loaders that were never served, as scripts often silence warnings."""
        if self._summary and pid == os.getpid() and os.environ.get("RANK", "0") == "0":
            self._summary.print()
        if self._never_served and pid == os.getpid():
            print(f"surefeed never served the workers of: {', '.join(sorted(self._never_served))}.", file=sys.stderr)


installation = Installation()


def install(
    *,
    concurrency: int = Options.concurrency,
    max_skipped_samples: int = Options.max_skipped_samples,
    max_restarts: int = Options.max_restarts,
    stall_warning_seconds: float | None = Options.stall_warning_seconds,
    seed: int | None = Options.seed,
    num_workers: int | Literal["auto"] | None = None,
    max_worker_bytes: int | None = Options.max_worker_bytes,
    refill_skipped: bool = Options.refill_skipped,
    max_retries: int = Options.max_retries,
    sample_timeout_seconds: float | None = Options.sample_timeout_seconds,
    optimize: bool = Options.optimize,
) -> None:
    """Make every torch `DataLoader` run on surefeed, subclasses and existing loaders included.

    The options mean what they do on `surefeed.DataLoader`, which keeps its own. A later call
    replaces them, and a flag of `surefeed run` overrides them.

    Args:
        seed: Each loader gets a seed of its own, which follows from this one. Torch's loaders also get
            `state_dict` and `load_state_dict`, which frameworks call.
        num_workers: In place of each loader's own.
    """
    given: dict[str, Any] = locals() | options.flags()
    workers = given.pop("num_workers")
    if workers is not None:
        workers = "auto" if is_word(workers, "auto") else whole_number("num_workers", workers)
    installation.configure(Options(**given), workers)
    installation.activate()
