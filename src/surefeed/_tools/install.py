"""Run every torch DataLoader in the process on this engine."""

import functools
import weakref
from typing import Any, ClassVar

import torch

from surefeed._base import system, torch_internals
from surefeed._base.errors import FallbackWarning, warn
from surefeed._batches import collate
from surefeed._config import LoaderConfig, Options
from surefeed._epoch.iterator import start_iterator
from surefeed._epoch.loader_state import LoaderState
from surefeed._executors.start_method import warm_up
from surefeed._loader import DataLoader
from surefeed._tools import environment


class _Installed:
    """What `install` has changed is process-wide, and so is this."""

    options: Options | None = None
    states: ClassVar[dict[int, LoaderState]] = {}  # by the loader's id: a subclass need not be hashable


def is_installed() -> bool:
    return _Installed.options is not None


def install(
    *,
    concurrency: int = 1,
    max_skipped_samples: int = 0,
    max_restarts: int = 3,
    stall_warning_seconds: float | None = 60.0,
) -> None:
    """Make every torch `DataLoader` run on surefeed, subclasses and existing loaders included.

    The options mean what they do on `surefeed.DataLoader`, which keeps its own. A later call
    replaces them, and a flag of `surefeed run` overrides them.
    """

    given: dict[str, Any] = {
        "concurrency": concurrency,
        "max_skipped_samples": max_skipped_samples,
        "max_restarts": max_restarts,
        "stall_warning_seconds": stall_warning_seconds,
    }
    first, _Installed.options = not is_installed(), Options(**given | environment.flags())
    if first:
        _patch(torch.utils.data.DataLoader)
        collate.teach_torch_sparse()


def read(loader: Any) -> LoaderConfig:
    """Our options never come from the loader: another class's `device` or `seed` means something else."""
    return LoaderConfig(loader, _Installed.options or Options())


def _state_of(loader: Any) -> LoaderState:
    if id(loader) not in _Installed.states:
        _Installed.states[id(loader)] = LoaderState()
        weakref.finalize(loader, _Installed.states.pop, id(loader), None).atexit = False
    return _Installed.states[id(loader)]


def _get_iterator(loader: Any) -> Any:
    return start_iterator(loader, read, _state_of(loader))


def _patch(base: Any) -> None:
    stock_iter, stock_check = base.__iter__, base.check_worker_number_rationality

    @functools.wraps(stock_iter)
    def iterate(loader: Any) -> Any:
        if system.abilities().passes_descriptors:
            torch_internals.drop_stock_iterator(loader)
        return stock_iter(loader)

    @functools.wraps(stock_check)
    def check(loader: Any) -> None:
        """The last step of torch's constructor, and so the time to start the server."""
        stock_check(loader)
        if loader.num_workers and not isinstance(loader, DataLoader):
            config = read(loader)
            warm_up(config.spec, config.workers)

    base.__iter__, base.check_worker_number_rationality = iterate, check
    torch_internals.replace_iterators(_get_iterator, _on_foreign_iterator)


def _on_foreign_iterator(loader: Any) -> None:
    if loader.num_workers and system.abilities().passes_descriptors:
        warn(
            f"{type(loader).__name__} starts workers in a way of its own, which surefeed.install() can't "
            "reach. Use surefeed.DataLoader in its place.",
            FallbackWarning,
        )
