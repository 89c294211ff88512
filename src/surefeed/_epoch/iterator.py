"""What `iter(loader)` returns."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _system, _torch
from .._errors import FallbackWarning
from .._pool.launchers import Method
from . import lightning
from .epoch import Epoch
from .history import History
from .setup import Options, Setup


def start_iterator(loader: Any, read: Callable[[Any], Setup], history: History) -> Any:
    """`read(loader)` gives its arguments as they are at the time."""
    setup = read(loader)
    setup.check()
    if setup.num_workers and not setup.options.cluster:
        loader.check_worker_number_rationality()
        if _system.platform() == "windows":
            needs_engine = setup.options != Options(max_restarts=setup.options.max_restarts) or history.resume
            instead = "loads in the training process" if needs_engine else "uses torch's own workers"
            text = f"On Windows, descriptors can't be passed between processes, so surefeed {instead}."
            history.warn_once("windows", text, FallbackWarning)
            history.method = history.fallback = Method("none" if needs_engine else "torch", "this is Windows")
            if not needs_engine:
                return _torch.stock_get_iterator(loader)
    return LoaderIterator(Epoch(setup, history), read, history)


class LoaderIterator:
    """A thin handle: when the last reference to it goes, so do the epoch's workers."""

    def __init__(self, epoch: Epoch, read: Callable[[Any], Setup], history: History) -> None:
        self._epoch, self._read, self._history = epoch, read, history
        self._is_new = True

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        try:
            if self._is_new:
                self._follow_lightning()
            if _torch.profiler_enabled():
                with torch.autograd.profiler.record_function("enumerate(DataLoader)#surefeed.__next__"):
                    return self._epoch.next()
            return self._epoch.next()
        except BaseException:
            del self  # a traceback that someone keeps must not keep the workers
            raise

    def _follow_lightning(self) -> None:
        self._is_new, old = False, self._epoch
        number = lightning.epoch_being_started()
        if number is not None and old.is_other_than_start_of(number):
            self._history.set_epoch(old.setup, number)
            self._epoch = Epoch(old.setup, self._history, old.lend_workers(old.setup) if old.setup.persistent else None)
            old.close()
        self._epoch.progress.prefetcher = lightning.prefetcher()

    def __len__(self) -> int:
        return len(self._epoch.setup.index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save loader.state_dict() instead.")

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch calls this for each later epoch of persistent workers, and returns `loader._iterator`."""
        setup = self._read(loader)
        setup.check()
        epoch = Epoch(setup, self._history, self._epoch.lend_workers(setup))
        if loader._iterator is self:  # whoever still holds this iterator can go on with it
            loader._iterator = LoaderIterator(epoch, self._read, self._history)
        else:
            self._epoch.close()
            self._epoch, self._is_new = epoch, True

    def _shutdown_workers(self) -> None:
        """Programs call this on torch's iterator to stop persistent workers."""
        self._epoch.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the workers have been stopped
            self._epoch.close()
