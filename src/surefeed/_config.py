"""A loader's arguments, checked, as they stand when an epoch starts."""

import copy
import dataclasses
import multiprocessing.context
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import BatchSampler, IterableDataset

from surefeed._base import torch_internals
from surefeed._base.options import NAMES, Options, is_word, whole_number
from surefeed._batches import stream
from surefeed._batches.spec import DatasetSpec
from surefeed._executors.ladder import WorkerOptions

if TYPE_CHECKING:
    from surefeed._epoch.tuner import WorkerCount


class Auto(int):
    """A number of workers that was chosen by measuring. Given to another loader, it means "auto" again."""


class DrawnSeed(int):
    """A seed that no one asked for, which a loaded state may replace."""


_options_on = operator.attrgetter(*NAMES)


def given_options(loader: Any) -> tuple[Any, ...]:
    """Return the value of each option, in the order of `NAMES`. A subclass may have its own use for a name."""
    if not (hidden := vars(loader).get("_hidden_options")):
        return _options_on(loader)
    return tuple(hidden[name] if name in hidden else getattr(loader, name) for name in NAMES)


def _number_of_workers(given: Any) -> int:
    """Return `num_workers` as an int. Torch takes whatever equals a whole number, as `use_gpu and 4` does."""
    if is_word(given, "auto"):
        return 0
    return whole_number(
        "num_workers", int(given) if isinstance(given, (bool, float, np.bool_)) and not given % 1 else given
    )


def options_of(loader: Any) -> Options:
    """Return a loader's options. They are checked again only when one is set anew, as `state_dict` asks often."""
    given = given_options(loader)
    before, options = vars(loader).get("_checked_options", ((), None))
    if options is None or not all(map(operator.is_, given, before)):
        options = Options(*given)
        loader._checked_options = given, options
    return options


class LoaderConfig:
    """It does not refer to the loader, so that a loader that is dropped takes its workers with it."""

    def __init__(self, loader: Any, options: Options, shuffled: bool = False, *, is_own: bool = False) -> None:
        """`is_own`: the options are the loader's arguments, and not those of `install`."""
        self.options, self.is_own = options, is_own
        self.spec = DatasetSpec(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            kind=torch_internals.kind_of(loader),
            batched=torch_internals.is_batched(loader),
            batch_size=getattr(loader, "batch_size", None),
            drop_last=loader.drop_last,
        )
        self.index_sampler = torch_internals.index_sampler(loader)

        self.num_workers = _number_of_workers(loader.num_workers)
        self.prefetch_factor: int = 2 if loader.prefetch_factor is None else loader.prefetch_factor
        self.chose_prefetch = self.prefetch_factor != 2 or getattr(loader, "_chose_prefetch", False)
        self.wants_persistent = bool(loader.persistent_workers)
        self.in_order = bool(getattr(loader, "in_order", True))
        self.timeout = loader.timeout
        self.generator = loader.generator
        self.pin_memory, self.pin_memory_device = loader.pin_memory, loader.pin_memory_device
        self.reported_length = torch_internals.reported_length(loader)
        context = torch_internals.context_of(loader)  # some libraries pass the module itself, which asks for nothing
        is_chosen = isinstance(context, multiprocessing.context.BaseContext)
        self.context: str | None = context.get_start_method() if is_chosen else None
        self.auto: WorkerCount | None = None
        self.rank, self.world_size = torch_internals.rank_and_world()
        is_keyed = shuffled and options.seed is not None
        outer = self.index_sampler
        # A subclass may have put a batch sampler of its own around the shuffle.
        is_wrapped = is_keyed and (outer.sampler if type(outer) is BatchSampler else outer) is not loader.sampler
        self.keyed = is_keyed and not is_wrapped
        self.wrapped_shuffle = loader.sampler if is_wrapped and hasattr(loader.sampler, "clock") else None
        self.has_drawn_seed = is_own and isinstance(given_options(loader)[0], DrawnSeed)

    def with_settings(self, **settings: Any) -> "LoaderConfig":
        """Return a copy in which these attributes have other values."""
        assert settings.keys() <= vars(self).keys()
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    def with_options(self, **options: Any) -> "LoaderConfig":
        return self.with_settings(options=dataclasses.replace(self.options, **options))

    def set_workers(self, wanted: int | str, choice: Callable[[], "WorkerCount"]) -> None:
        """Set a number of workers, or "auto". That always has a seed, as the data must not depend on the number."""
        if isinstance(wanted, int):
            self.num_workers = wanted
            return
        self.auto = auto = choice()
        if isinstance(self.spec.dataset, IterableDataset) or stream.is_stateful(self.spec.dataset):
            auto.fix()
        if self.options.seed is None:
            self.options, self.has_drawn_seed = dataclasses.replace(self.options, seed=auto.seed()), True
        self.num_workers = auto.count

    @property
    def persistent(self) -> bool:
        return self.wants_persistent and self.num_workers > 0

    @property
    def workers(self) -> WorkerOptions:
        return WorkerOptions(self.num_workers, self.context, self.options.cluster)

    @property
    def batch_size(self) -> int | None:
        """The batch size, also that of a `batch_sampler` which has one."""
        size: Any = getattr(self.index_sampler, "batch_size", None)
        return int(size) if self.spec.batched and hasattr(type(size), "__index__") else None

    def check(self) -> None:
        chosen_generator = self.generator if self.is_own and not self.auto else None
        if problem := clash(self.options, chosen_generator, self.num_workers):
            raise ValueError(problem)
        if self.num_workers and self.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")  # torch's kind of error for these two
        if self.is_own and not self.num_workers and self.timeout and self.options.concurrency == 1:
            raise AssertionError("timeout needs num_workers > 0 or concurrency > 1")

    def can_share_workers(self, other: "LoaderConfig") -> bool:
        return (
            (self.workers == other.workers or bool(self.auto and self.auto is other.auto and self.num_workers))
            and self.spec.collate_fn == other.spec.collate_fn
            and self.spec.worker_init_fn == other.spec.worker_init_fn
        )


def clash(options: Options, generator: Any, num_workers: int) -> str | None:
    if options.seed is not None and generator is not None:
        return "seed and generator are mutually exclusive: each would decide the order. Drop generator."
    if options.cluster is not None and not num_workers:
        return "cluster needs num_workers > 0: it is the number of workers on the cluster"
    return None
