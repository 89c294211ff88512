"""The states of datasets and their iterators, under the contract of torchdata's StatefulDataLoader."""

import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .._wire.pickler import dumps


def is_stateful(thing: Any) -> bool:
    """A model's `state_dict` is its weights, not a position."""
    return (
        callable(getattr(type(thing), "state_dict", None))
        and callable(getattr(type(thing), "load_state_dict", None))
        and not isinstance(thing, torch.nn.Module)
    )


def _state_of(thing: Any) -> Any:
    return thing.state_dict() if is_stateful(thing) else None


def snapshot(outer: Any, iterator: Any) -> bytes | None:
    """The pickled states of a dataset or sampler and of its iterator. None if they give none."""
    try:
        states = [_state_of(outer), None if iterator is outer else _state_of(iterator)]
        return None if all(state is None for state in states) else dumps(states)
    except Exception:
        return None  # a state that can't be had costs a replay, never the epoch


def resume(outer: Any, state: bytes, start: Any) -> Any:
    """Load a snapshot, and return the iterator that `start(outer)` makes."""
    outer_state, iterator_state = pickle.loads(state)
    if outer_state is not None:
        outer.load_state_dict(outer_state)
    iterator = start(outer)
    if iterator_state is not None:
        iterator.load_state_dict(iterator_state)
    return iterator


def hugging_face_streams(dataset: Any, depth: int = 3) -> Iterator[Any]:
    """The Hugging Face streams that a dataset is or wraps."""
    library = sys.modules.get("datasets.iterable_dataset")
    if library is None:
        return
    if isinstance(dataset, library.IterableDataset):
        yield dataset
    elif depth:
        parts = dataset if isinstance(dataset, (list, tuple)) else getattr(dataset, "__dict__", {}).values()
        for part in list(parts)[:100]:
            yield from hugging_face_streams(part, depth - 1)


def _has_buffer(step: Any) -> bool:
    if isinstance(step, (list, tuple)):
        return any(map(_has_buffer, step))
    inner = (getattr(step, name, None) for name in ("ex_iterable", "ex_iterables"))
    return "BufferShuffled" in type(step).__name__ or any(_has_buffer(s) for s in inner if s is not None)


def state_loses_rows(dataset: Any) -> bool:
    """Hugging Face's state leaves out the rows that wait in a shuffle buffer."""
    return any(_has_buffer(getattr(stream, "_ex_iterable", None)) for stream in hugging_face_streams(dataset))


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would start every later pass from the state that it was once given."""
    for stream in hugging_face_streams(dataset):
        stream._starting_state_dict = None
