"""The states of datasets and their iterators, under the contract of torchdata's StatefulDataLoader."""

import io
import pickle
from time import perf_counter
from typing import Any, TypeGuard

import torch

from surefeed._base.errors import add_note
from surefeed._batches.spec import State
from surefeed._pickling import failures
from surefeed._pickling.pickler import WirePickler, dumps

_CHEAP_BYTES, _CHEAP_SECONDS, _MOST_SLOW = 32 << 10, 0.0003, 8
_LARGE_SECONDS = 0.05
TIME_SHARE = 0.015  # which costly states may take


def is_stateful(thing: Any) -> bool:
    """A model's `state_dict` is its weights, not a position."""
    return (
        callable(getattr(type(thing), "state_dict", None))
        and callable(getattr(type(thing), "load_state_dict", None))
        and not isinstance(thing, torch.nn.Module)
    )


def _state_of(thing: Any) -> Any:
    return thing.state_dict() if is_stateful(thing) else None


class TooLarge(BaseException):
    """A state has passed the limit that it was pickled under."""


def snapshot(outer: Any, iterator: Any, limit: int | None = None) -> State:
    """The pickled states of a dataset or sampler and of its iterator. None if they give none. Raises TooLarge."""
    try:
        states = [_state_of(outer), None if iterator is outer else _state_of(iterator)]
        if all(state is None for state in states):
            return None
        return dumps(states) if limit is None else WirePickler(file=_Limited(limit)).dumps(states)
    except Exception as error:  # it costs no epoch, and is raised to whoever asks for the loader's state
        add_note(error, f"Raised by the state_dict() of {type(outer).__name__}, or while its result was pickled.")
        return failures.capture(error, dumps)


class _Limited(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise TooLarge
        return super().write(data)


class CheapStates:
    """Takes a state after every batch for as long as that costs next to nothing."""

    def __init__(self) -> None:
        self.is_cheap = True
        self.seconds = 0.0  # that the quickest state took, or a guess if it was too large to finish
        self._slow_in_a_row, self._next_due = 0, 0.0

    def take(self, outer: Any, iterator: Any) -> State:
        """Returns None once states have proved to be costly."""
        if not self.is_cheap:
            return None
        began = perf_counter()
        try:
            state = snapshot(outer, iterator, _CHEAP_BYTES)
        except TooLarge:
            self.is_cheap, self.seconds = False, _LARGE_SECONDS
            return None
        seconds = perf_counter() - began
        self.seconds = min(self.seconds or seconds, seconds)
        self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > _CHEAP_SECONDS else 0
        self.is_cheap = self._slow_in_a_row < _MOST_SLOW
        return state

    def take_now_and_then(self, outer: Any) -> State:
        """As `take`, but a costly state is still taken at intervals, and the first time."""
        state = self.take(outer, None)
        if state is None and not self.is_cheap and (began := perf_counter()) >= self._next_due:
            state = snapshot(outer, None)
            self._next_due = began + (perf_counter() - began) / TIME_SHARE
        return state


def is_exact(state: State) -> TypeGuard[bytes]:
    return type(state) is bytes


def resume(outer: Any, state: bytes, start: Any) -> Any:
    """Load a snapshot, and return the iterator that `start(outer)` makes."""
    outer_state, iterator_state = pickle.loads(state)
    if outer_state is not None:
        outer.load_state_dict(outer_state)
    iterator = start(outer)
    if iterator_state is not None:
        iterator.load_state_dict(iterator_state)
    return iterator
