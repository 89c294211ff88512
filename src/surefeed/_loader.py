"""DataLoader: checks arguments, and puts the parts together."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

import surefeed  # so that the annotations can be resolved, without importing RayCluster now
from surefeed._base import integrations, seeds, torch_internals
from surefeed._base.options import NAMES, Options, is_word, whole_number
from surefeed._batches.collate import default_collate
from surefeed._config import Auto, DrawnSeed, LoaderConfig, clash, given_options, options_of
from surefeed._epoch.iterator import LoaderIterator, start_iterator
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.stats import Stats
from surefeed._executors.ladder import warm_up
from surefeed._position.loader_position import LoaderPosition
from surefeed._position.samplers import nested, watch_epoch
from surefeed._position.shuffle import Shuffle

T_co = TypeVar("T_co", covariant=True)
_Base = torch.utils.data.DataLoader
_TORCH_HAS_IN_ORDER = "in_order" in inspect.signature(_Base.__init__).parameters


def _plain(value: Any) -> Any:
    """Return one of NumPy's integers as Python's. Anything else is left for torch to judge."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, int) else value


def read(loader: "DataLoader[Any]") -> LoaderConfig:
    """Return the loader's arguments as they are now."""
    config = LoaderConfig(loader, options_of(loader), loader._shuffled, is_own=True)
    if _is_auto(loader.num_workers):
        config.set_workers("auto", loader._loader_state.worker_count)
        loader.num_workers = Auto(config.num_workers)
    return config


def arguments_for_copy(loader: "DataLoader[Any]") -> dict[str, Any]:
    """Return the arguments that torch's loader lacks, for a framework's copy of this one."""
    return dict(zip(NAMES, given_options(loader)))


def _is_auto(num_workers: Any) -> bool:
    return isinstance(num_workers, Auto) or is_word(num_workers, "auto")


def _keeping_own_names(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a subclass's constructor, so that a `seed` or `device` that it stores stays its own attribute."""

    @functools.wraps(constructor)
    def wrapper(loader: Any, *arguments: Any, **keywords: Any) -> None:
        vars(loader)["_constructors_running"] = vars(loader).get("_constructors_running", 0) + 1
        try:
            constructor(loader, *arguments, **keywords)
        finally:
            vars(loader)["_constructors_running"] -= 1

    return wrapper


class DataLoader(_Base[T_co]):
    """`torch.utils.data.DataLoader`, without the ways that it fails.

    Every argument of torch's has the same meaning here. Each argument is an attribute of the same
    name, and is read when an epoch starts.

    Args:
        num_workers: Also `"auto"`, which finds the number while it runs. The attribute is then the number in use.
        multiprocessing_context: `None` forks under a guard. `"fork"` forks with no guard. `"spawn"` and
            `"forkserver"` start fresh workers.
        seed: Makes batches and random draws repeatable, and for a map-style dataset the same for any number of
            workers. It can't be given with `generator`.
        concurrency: Samples in flight in each worker: threads, or tasks if the dataset is async.
        device: Batches arrive on this device.
        max_skipped_samples: Distinct failing samples that are left out, with a warning, in each epoch.
        max_restarts: Dead workers that are replaced in each epoch.
        stall_warning_seconds: After this long with no batch, a warning says where the workers are.
        cluster: Runs the workers on other machines.
        max_worker_bytes: A worker whose private memory passes this is replaced between batches.
        refill_skipped: A skipped sample's place is filled, so that batches stay whole.
        max_retries: Further tries for a sample whose storage fails for a moment.
        sample_timeout_seconds: A worker that is stuck this long on one sample is replaced.
        uneven_ranks: `"stop"` ends the epoch on all ranks at the same step.
        optimize: `False` turns the fast path off, so that the dataset's own code runs for every sample.
    """

    cluster: "surefeed.RayCluster | None"
    uneven_ranks: Literal["stop"] | None

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = Options.seed,
        concurrency: int = Options.concurrency,
        device: torch.device | str | int | None = Options.device,
        max_skipped_samples: int = Options.max_skipped_samples,
        max_restarts: int = Options.max_restarts,
        stall_warning_seconds: float | None = Options.stall_warning_seconds,
        cluster: "surefeed.RayCluster | None" = Options.cluster,
        max_worker_bytes: int | None = Options.max_worker_bytes,
        refill_skipped: bool = Options.refill_skipped,
        max_retries: int = Options.max_retries,
        sample_timeout_seconds: float | None = Options.sample_timeout_seconds,
        uneven_ranks: Literal["stop"] | None = Options.uneven_ranks,
        optimize: bool = Options.optimize,
    ) -> None:
        given = locals()
        self._hidden_options = {name: given[name] for name in NAMES if name in vars(self) or hasattr(type(self), name)}
        vars(self).update({name: given[name] for name in NAMES if name not in self._hidden_options})
        del given  # it holds this loader, and so would keep its workers until the collector runs
        is_auto = _is_auto(num_workers)
        if is_auto and cluster is not None:
            raise ValueError('num_workers="auto" measures this machine only. With cluster, give a number.')
        if isinstance(num_workers, str) and not is_auto:
            raise ValueError(f'num_workers must be an integer or "auto", not {num_workers!r}')
        workers = Auto(1) if is_auto else _plain(num_workers)
        seed = DrawnSeed(seeds.draw(generator)) if is_auto and seed is None else seed
        self._set_seed(seed)
        options = options_of(self)
        if problem := clash(options, None if isinstance(seed, DrawnSeed) else generator, workers):
            raise ValueError(problem)
        if hasattr(type(dataset), "__aiter__") and not hasattr(type(dataset), "__getitem__"):
            torch.utils.data.IterableDataset.register(type(dataset))  # type: ignore[attr-defined]
        own_shuffle = bool(shuffle) and sampler is None and batch_sampler is None
        own_shuffle = own_shuffle and not isinstance(dataset, torch.utils.data.IterableDataset)
        if own_shuffle and options.seed is not None:
            shuffle, sampler = None, Shuffle(dataset, options.seed)
        newer: dict[str, Any] = {"in_order": in_order} if _TORCH_HAS_IN_ORDER else {}
        super().__init__(
            dataset,
            batch_size=_plain(batch_size),
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=_plain(prefetch_factor),
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer,
        )
        self.in_order = in_order
        if collate_fn is None and self.collate_fn is torch_internals.stock_collate():
            self.collate_fn = default_collate
        self._chose_prefetch = prefetch_factor is not None
        self._shuffled = own_shuffle or isinstance(sampler, Shuffle)
        self._loader_state = LoaderState(LoaderPosition(sampler.clock if isinstance(sampler, Shuffle) else None))
        watch_epoch(torch_internals.index_sampler(self))
        if self.num_workers or options.seed is not None:
            config = read(self)
            self._loader_state.position.note_seeds(config)
            warm_up(config.spec, config.workers)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = _keeping_own_names(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("seed", "device") and vars(self).get("_constructors_running") and "_hidden_options" in vars(self):
            self._hidden_options.setdefault(name, vars(self).get(name))
        super().__setattr__(name, value)

    def _set_seed(self, seed: int | None) -> None:
        (self._hidden_options if "seed" in self._hidden_options else vars(self))["seed"] = seed

    def __iter__(self) -> Any:
        if _is_auto(self.num_workers):
            read(self)  # torch's method needs the number
        iterator: Any = super().__iter__()
        is_kept = self.uneven_ranks and iterator is self._iterator and isinstance(iterator, LoaderIterator)
        return iterator.for_one_loop() if is_kept else iterator

    def _get_iterator(self) -> Any:
        return start_iterator(self, read, self._loader_state)

    def check_worker_number_rationality(self) -> None:
        if self.cluster is None and not _is_auto(self.num_workers):
            super().check_worker_number_rationality()

    @property
    def multiprocessing_context(self) -> Any:
        for framework in integrations.loaded():
            framework.on_arguments_read(self)
        return _Base.multiprocessing_context.fget(self)  # type: ignore[attr-defined]

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _Base.multiprocessing_context.fset(self, context)  # type: ignore[attr-defined]

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next `iter()` is, also to a sampler or dataset that has `set_epoch`."""
        self._loader_state.position.set_epoch(read(self), whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out. It is safe to call from a signal handler."""
        return self._loader_state.save(read(self))

    def load_state_dict(self, state_dict: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Go on from a saved position at the next `iter()`. `{}` starts afresh, and a list holds each rank's state.

        Raises ValueError, and changes nothing, if the state does not fit this loader.
        """
        config = read(self)
        seed = self._loader_state.load(config, state_dict)
        if seed is not None:
            self._set_seed(seed)
            for sampler in nested(config.index_sampler):
                if isinstance(sampler, Shuffle):
                    sampler.seed = seed

    def stats(self) -> Stats:
        """Return what limits the loop, with speed, waiting, slow samples and faults. It prints as a table."""
        return self._loader_state.stats(read(self))

    def close(self) -> None:
        """Stop all workers. Batches stay readable, and a later `iter()` starts new workers."""
        self._loader_state.close()
        self._iterator = None

    def __enter__(self) -> "DataLoader[T_co]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_checked_options": ((), None)}
