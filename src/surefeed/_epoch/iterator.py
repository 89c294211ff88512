"""What `iter(loader)` returns."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from surefeed._base import integrations, system, torch_internals
from surefeed._base.errors import FallbackWarning
from surefeed._base.options import Options
from surefeed._batches.stream_fetcher import OtherOrder
from surefeed._config import LoaderConfig
from surefeed._epoch.epoch import OTHER_ORDER, Epoch, Handover
from surefeed._epoch.loader_state import LoaderState
from surefeed._executors.protocol import StartMethod
from surefeed._position import samplers
from surefeed._position.position import Resume


def start_iterator(loader: Any, read: Callable[[Any], LoaderConfig], state: LoaderState) -> Any:
    """`read(loader)` gives its arguments as they are at the time."""
    config = read(loader)
    config.check()
    if config.num_workers and not config.options.cluster:
        if hasattr(loader, "check_worker_number_rationality"):  # fastai passes a stand-in that has none
            loader.check_worker_number_rationality()
        if not system.abilities().passes_descriptors:
            plain = Options(max_restarts=config.options.max_restarts, optimize=config.options.optimize)
            needs_engine = config.options != plain or state.position.resume
            instead = "loads in the training process" if needs_engine else "uses torch's own workers"
            text = f"On Windows, descriptors can't be passed between processes, so surefeed {instead}."
            state.notices.warn_once("windows", text, FallbackWarning)
            state.start.learn(StartMethod("none" if needs_engine else "torch", "this is Windows"))
            if not needs_engine:
                return torch_internals.stock_iterator(loader)
    return LoaderIterator(_new_epoch(config, state), read, state)


def _new_epoch(config: LoaderConfig, state: LoaderState, earlier: Handover | None = None) -> Epoch:
    position = state.position
    if position.is_spent_and_left(config):
        earlier = _pass_over_spent_epoch(config, state, earlier)
    resume = position.resume if position.is_unasked else None
    try:
        return Epoch(config, state, earlier)
    except OtherOrder:  # passed on, unless the program never asked for the state
        if resume is None:
            raise
        return _started_over(config, state, resume)


def _pass_over_spent_epoch(config: LoaderConfig, state: LoaderState, earlier: Handover | None) -> Handover:
    """Go through the loaded epoch's empty rest, so that samplers and generators stand as they did after it."""
    things, told = [config.spec.dataset, *samplers.nested(config.index_sampler)], state.position.told_epoch
    named = [(thing, samplers.epoch_of(thing)) for thing in things]
    spent = Epoch(config, state, earlier)
    with contextlib.suppress(StopIteration):
        spent.next()
    for thing, epoch in named:
        if epoch is not None and samplers.epoch_of(thing) != epoch:
            thing.set_epoch(epoch)
    if told is not None:
        state.position.set_epoch(config, told)
    return spent.hand_over(config)


def _started_over(config: LoaderConfig, state: LoaderState, resume: Resume) -> Epoch:
    """Start the epoch from its beginning. A stream whose replay differs may skip what was seen by itself."""
    state.notices.warn_once("other order", OTHER_ORDER)
    state.position.resume_from_start(resume)
    return Epoch(config, state)


class LoaderIterator:
    """A thin handle: when the last reference to it goes, so do the epoch's workers."""

    def __init__(self, epoch: Epoch, read: Callable[[Any], LoaderConfig], state: LoaderState) -> None:
        self._epoch, self._read, self._state = epoch, read, state
        self._is_new, self._is_profiled = True, torch_internals.profiler_check()

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        try:
            if self._is_new:
                self._follow_framework()
                if self._epoch.unasked:
                    return self._first()
            if self._is_profiled():
                with torch.autograd.profiler.record_function("enumerate(DataLoader)#surefeed.__next__"):
                    return self._epoch.next()
            return self._epoch.next()
        except BaseException:  # passed on
            del self  # a traceback that someone keeps must not keep the workers
            raise

    def _first(self) -> Any:
        try:
            return self._epoch.next()
        except OtherOrder:  # the state was loaded by a framework, and not by the program
            spent = self._epoch
        spent.close()
        assert spent.unasked
        self._epoch = _started_over(spent.config, self._state, spent.unasked)
        self._epoch.note_read_ahead(spent.progress.holds_one_back)
        return self._epoch.next()

    def _follow_framework(self) -> None:
        """Move to the framework's epoch, as a framework may call `iter()` before it knows which epoch comes."""
        self._is_new = False
        for framework in integrations.loaded():
            old, number = self._epoch, framework.epoch_being_started()
            if number is not None and old.is_other_than_start_of(number):
                self._state.position.set_epoch(old.config, number)
                self._epoch = Epoch(old.config, self._state, old.hand_over(old.config))
                old.close()
            if holds_one_back := framework.read_ahead():
                self._epoch.note_read_ahead(holds_one_back)

    def __len__(self) -> int:
        return len(self._epoch.config.index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save loader.state_dict() instead.")

    @property
    def _reset(self) -> Callable[..., None]:
        """Torch calls this to start a later epoch of persistent workers, and then returns `loader._iterator`.

        It is no method, because that would keep this iterator, and so its pass over the sampler, alive meanwhile.
        """
        return functools.partial(_start_later_epoch, weakref.ref(self))

    def for_one_loop(self) -> "LoaderIterator":
        """Return a handle whose end shows that the loop has ended. The loader keeps the iterator itself."""
        return _OneLoop(self._epoch, self._read, self._state, self)

    def _shutdown_workers(self) -> None:
        """Stop the workers. Programs call this method on torch's iterator to stop persistent workers."""
        self._epoch.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the workers have been stopped
            self._epoch.close()


def _start_later_epoch(reference: "weakref.ref[LoaderIterator]", loader: Any, first_iter: bool = False) -> None:
    iterator = reference()
    assert iterator is not None
    read, state = iterator._read, iterator._state
    config = read(loader)
    config.check()
    if not state.position.keeps_workers:
        iterator._epoch.close()
    earlier = iterator._epoch.hand_over(config)
    if loader._iterator is iterator:
        loader._iterator = iterator = None  # the earlier epoch ends here, unless the program holds it to go on with it
        loader._iterator = LoaderIterator(_new_epoch(config, state, earlier), read, state)
    else:  # a library's own iterator wraps this one
        iterator._epoch.close()
        iterator._epoch, iterator._is_new = _new_epoch(config, state, earlier), True


class _OneLoop(LoaderIterator):
    def __init__(self, epoch: Epoch, read: Callable[[Any], LoaderConfig], state: LoaderState, kept: LoaderIterator):
        super().__init__(epoch, read, state)
        self._kept = kept

    def __next__(self) -> Any:
        return next(self._kept)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._kept._epoch.leave()
