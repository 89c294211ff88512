"""Apply a change to the tensors in a batch, whatever holds them."""

import array
import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any


def map_leaves(batch: Any, method: str, change: Callable[[Any], Any]) -> Any:
    """The batch with `change` applied to each tensor, and to each object that has this method of its own."""
    kind = type(batch)

    def visit(part: Any) -> Any:
        return map_leaves(part, method, change)

    if kind is list or kind is tuple:
        return kind([*map(visit, batch)])
    if kind is dict:
        return {name: visit(part) for name, part in batch.items()}
    if callable(getattr(kind, method, None)):
        changed = change(batch)
        return batch if changed is None else changed  # a method that works in place may return nothing
    if isinstance(batch, Mapping):
        parts = {name: visit(part) for name, part in batch.items()}
        if not isinstance(batch, MutableMapping):
            return _rebuilt(kind, parts)
        clone: Any = copy.copy(batch)
        for name, part in parts.items():
            clone[name] = part
        return clone
    if isinstance(batch, collections.abc.MutableSequence) and not isinstance(batch, (bytearray, array.array)):
        clone = copy.copy(batch)
        for place, part in enumerate(batch):
            clone[place] = visit(part)
        return clone
    if isinstance(batch, Sequence) and not isinstance(batch, (str, bytes, bytearray, array.array, range, memoryview)):
        return _rebuilt(getattr(kind, "_make", kind), [*map(visit, batch)])
    if dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace:
        clone = copy.copy(batch)
        for name in vars(batch) if hasattr(batch, "__dict__") else [f.name for f in dataclasses.fields(batch)]:
            object.__setattr__(clone, name, visit(getattr(batch, name)))
        return clone
    return batch


def _rebuilt(make: Callable[[Any], Any], parts: Any) -> Any:
    try:
        return make(parts)
    except TypeError:  # its constructor takes something else; torch gives a plain container too
        return parts
