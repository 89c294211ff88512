"""Run every torch DataLoader in the process on this engine."""

import functools
import weakref
from typing import Any

import torch

from .. import _system, _torch
from .._batches import collate
from .._epoch.history import History
from .._epoch.iterator import start_iterator
from .._epoch.setup import Options, Setup
from .._errors import FallbackWarning, warn
from .._pool.launchers import warm_up
from . import inherit

options: Options | None = None
_histories: dict[int, History] = {}  # by the loader's id: a subclass need not be hashable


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
    global options
    given: dict[str, Any] = {
        "concurrency": concurrency,
        "max_skipped_samples": max_skipped_samples,
        "max_restarts": max_restarts,
        "stall_warning_seconds": stall_warning_seconds,
    }
    first, options = options is None, Options(**given | inherit.flags())
    if first:
        _patch(torch.utils.data.DataLoader)
        collate.teach_torch_sparse()


def read(loader: Any) -> Setup:
    """Our options never come from the loader: another class's `device` or `seed` means something else."""
    return Setup(loader, options or Options())


def _history_of(loader: Any) -> History:
    if id(loader) not in _histories:
        _histories[id(loader)] = History()
        weakref.finalize(loader, _histories.pop, id(loader), None).atexit = False
    return _histories[id(loader)]


def _get_iterator(loader: Any) -> Any:
    return start_iterator(loader, read, _history_of(loader))


def _patch(base: Any) -> None:
    stock_iter, stock_check = base.__iter__, base.check_worker_number_rationality

    @functools.wraps(stock_iter)
    def iterate(loader: Any) -> Any:
        if _system.platform() != "windows":
            _torch.drop_stock_iterator(loader)
        return stock_iter(loader)

    @functools.wraps(stock_check)
    def check(loader: Any) -> None:
        """The last step of torch's constructor, and so the time to start the server."""
        stock_check(loader)
        if loader.num_workers:
            warm_up(loader.dataset)

    base.__iter__, base.check_worker_number_rationality = iterate, check
    _torch.replace_iterators(_get_iterator, _on_foreign_iterator)


def _on_foreign_iterator(loader: Any) -> None:
    if loader.num_workers and _system.platform() != "windows":
        warn(
            f"{type(loader).__name__} starts workers in a way of its own, which surefeed.install() can't "
            "reach. Use surefeed.DataLoader in its place.",
            FallbackWarning,
        )
