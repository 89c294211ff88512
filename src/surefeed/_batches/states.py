"""The states of datasets and their iterators, under the contract of torchdata's StatefulDataLoader."""

import pickle
from typing import Any, TypeGuard

import torch

from surefeed._base.errors import add_note
from surefeed._batches.spec import State
from surefeed._pickling import failures
from surefeed._pickling.pickler import dumps


def is_stateful(thing: Any) -> bool:
    """A model's `state_dict` is its weights, not a position."""
    return (
        callable(getattr(type(thing), "state_dict", None))
        and callable(getattr(type(thing), "load_state_dict", None))
        and not isinstance(thing, torch.nn.Module)
    )


def _state_of(thing: Any) -> Any:
    return thing.state_dict() if is_stateful(thing) else None


def snapshot(outer: Any, iterator: Any) -> State:
    """The pickled states of a dataset or sampler and of its iterator. None if they give none."""
    try:
        states = [_state_of(outer), None if iterator is outer else _state_of(iterator)]
        return None if all(state is None for state in states) else dumps(states)
    except Exception as error:  # it costs no epoch, and is raised to whoever asks for the loader's state
        add_note(error, f"Raised by the state_dict() of {type(outer).__name__}, or while its result was pickled.")
        return failures.capture(error, dumps)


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
