"""The batching rules for indexing, and for calls that only move a sample's elements."""

import operator
from typing import Any

import numpy as np
import torch

from surefeed._objects import tensors
from surefeed._plans import graph
from surefeed._plans.graph import PLAIN_ARRAYS, Batched, Node, Ragged, Unbatched, is_computed
from surefeed._plans.run import Run

# The rule for indexing: rows and windows of the dataset's arrays, and parts of a sample's own.

_LONG_ROW = 64  # elements, at which NumPy's inner loop runs at full speed
_WORTH_SKIPPING_BYTES = 1024  # of a row, of which only a small part is used


def _largest(indices: np.ndarray) -> int:
    """Return the largest index, where a negative one counts as huge.

    `argmax` takes a third of the time of `max` on a short array.
    """
    unsigned = indices.view(np.uint64).ravel()
    return int(unsigned[unsigned.argmax()])


def within(indices: Any, size: int) -> np.ndarray:
    """Return the indices with none negative. They are checked here, as a GPU would only assert."""
    found = np.ascontiguousarray(indices, np.int64)
    if _largest(found) < size:
        return found
    if found.min() < -size or found.max() >= size:
        raise Unbatched
    return found % size


def rows(run: Run, source: Any, indices: Any) -> Any:
    """Return `source[index]` for each index. The result is always a copy."""
    indices = within(indices, len(source))
    shape = (*indices.shape[1:], *source.shape[1:])
    if isinstance(source, torch.Tensor):
        if not source.is_cpu or indices.ndim > 1:
            return source[torch.from_numpy(indices).to(source.device, non_blocking=True)]
        return torch.index_select(source, 0, torch.from_numpy(indices), out=run.memory(shape, source.dtype))
    source = np.asarray(source)
    if not (source.flags.c_contiguous and source.flags.aligned):  # `take` would first copy all of it
        return source[indices]
    dtype = tensors.TORCH_TYPES.get(source.dtype)
    out = None if dtype is None else run.memory(shape, dtype)
    return source.take(indices, 0, None if out is None else tensors.array_in(out), "wrap")


def _windows(run: Run, source: Any, starts: Any, size: int) -> Any:
    """Return `source[start : start + size]` for each start. All must lie within the source."""
    starts = np.ascontiguousarray(starts, np.int64)
    if _largest(starts) > len(source) - size:
        raise Unbatched
    shape = (len(source) - size + 1, size, *source.shape[1:])
    if isinstance(source, torch.Tensor):
        return rows(run, source.as_strided(shape, (source.stride(0), *source.stride())), starts)
    if run.node.is_reduced and source.flags.c_contiguous and source.ndim == 2 and 1 < source.shape[1] < _LONG_ROW:
        return np.asarray(source).take(starts + np.arange(size)[:, None], 0, mode="wrap").swapaxes(0, 1)
    strides = (source.strides[0], *source.strides)
    if source.flags.c_contiguous:
        return np.ndarray(shape, source.dtype, source, 0, strides)[starts]
    return np.lib.stride_tricks.as_strided(source, shape, strides, writeable=False)[starts]


def is_position(key: Any, *, may_have_axes: bool = False) -> bool:
    """Say whether this is a node whose integers differ from sample to sample, and can serve as an index."""
    if type(key) is not Node or key.is_constant or not key.form or (key.form[1] and not may_have_axes):
        return False
    if isinstance(key.example, torch.Tensor):
        return key.form[0] in (torch.int64, torch.int32) and key.example.is_cpu
    return bool(key.form[0].kind in "iu" and key.form[0] != np.uint64)


def _is_basic(key: Any) -> bool:
    if type(key) is slice:
        return all(part is None or type(part) is int for part in (key.start, key.stop, key.step))
    return key is None or key is Ellipsis or type(key) is int


def _keys_of(node: Node) -> tuple[Any, ...]:
    key = node.arguments[1]
    return key if type(key) is tuple else graph.items_of(key) or (key,)


def indexing(node: Node) -> Batched | None:
    source, keys = node.arguments[0], _keys_of(node)
    if type(source) is not Node or not source.form or not node.form:
        return None
    if (
        str(node.form[0]) != str(source.form[0])
        or (source.form[0] == np.dtype(object) and not node.form[1])
        or type(source.example) not in PLAIN_ARRAYS
    ):
        return None
    if source.is_constant:
        return _gathered(node, source, keys)
    if not all(map(_is_basic, keys)):
        is_list_of_places = len(keys) == 1 and type(keys[0]) is list and {type(key) for key in keys[0]} == {int}
        if not is_list_of_places:
            return None
    elif source.function is operator.getitem and source.example.nbytes > max(
        _WORTH_SKIPPING_BYTES, 2 * node.example.nbytes
    ):
        whole, first = source.arguments[0], _keys_of(source)
        if type(whole) is Node and whole.is_constant and whole.form and len(first) == 1 and is_position(first[0]):
            return _gathered(node, whole, (*first, *keys))
    key = (slice(None), *keys)
    return Batched(lambda _, column: column[key], (source,))


def _gathered(node: Node, source: Node, keys: tuple[Any, ...]) -> Batched | None:
    """Index one of the dataset's arrays at one place by a value, or by a slice between two values."""
    places = [place for place, key in enumerate(keys) if not _is_basic(key)]
    if len(places) != 1 or not is_computed(keys[places[0]]) or 0 in node.form[1]:
        return None
    (place,) = places
    if any(key is None or key is Ellipsis for key in keys[:place]):
        return None
    wanted, axis = keys[place], sum(type(key) is slice for key in keys[:place])
    rest = (*keys[:place], slice(None), *keys[place + 1 :])
    move: Any = torch.movedim if isinstance(source.example, torch.Tensor) else np.moveaxis

    def part(array: Any) -> Any:
        return array if len(keys) == 1 else move(array[rest], axis, 0) if axis else array[rest]

    # NumPy takes a tensor of one element for an integer.
    may_have_axes = len(keys) == 1 and isinstance(wanted.example, type(source.example))
    if is_position(wanted, may_have_axes=may_have_axes):
        return Batched(lambda run, array, indices: rows(run, part(array), indices), (source, wanted))
    if wanted.function is not slice or wanted.arguments[2] is not None:
        return None
    start, stop = wanted.arguments[:2]
    if not is_position(start) or not is_position(stop) or int(stop.example) <= int(start.example):
        return None
    size = int(stop.example) - int(start.example)
    base = stop
    while base is not start and base.function is operator.add and base.rule and type(base.arguments[1]) is int:
        base = base.arguments[0]
    is_same_size = base is start and type(stop.example) is int

    def compute(run: Run, array: Any, starts: Any, stops: Any = None) -> Any:
        if stops is not None and (np.asarray(stops, np.int64) - np.asarray(starts, np.int64) != size).any():
            raise Unbatched
        found = _windows(run, part(array), starts, size)
        return move(found, 1, axis + 1) if axis else found

    return Batched(compute, (source, start) if is_same_size else (source, start, stop))


# The rules for calls that only move a sample's elements.


def _keeps_elements(node: Node) -> bool:
    """Say whether a call keeps a sample's elements. A text among its options would name another order."""
    if not node.unary() or (
        any(type(each) is str for each in (*node.arguments, *node.keywords.values())) and node.name != "T"
    ):
        return False
    source = node.arguments[0]
    return bool(type(source.example) in PLAIN_ARRAYS and source.form and node.form and source.form[0] == node.form[0])


def reshape(node: Node) -> Batched | None:
    if not _keeps_elements(node) or type(node.example) not in PLAIN_ARRAYS:
        return None
    shape = node.form[1]
    return Batched(lambda run, column: column.reshape(run.count, *shape), node.arguments[:1], is_alias=True)


def permute(node: Node) -> Batched | None:
    """Return the rule for moving axes. The real function is tried on an empty array with distinct sizes."""
    call = node.unary()
    if not call or not _keeps_elements(node):
        return None
    is_torch = isinstance(node.example, torch.Tensor)
    probe = (torch if is_torch else np).empty(tuple(range(node.example.ndim)))
    order = (0, *(axis + 1 for axis in call(probe).shape))
    move: Any = torch.Tensor.permute if is_torch else np.ndarray.transpose
    return Batched(lambda _, column: move(column, order), node.arguments[:1])


def join(node: Node) -> Batched | None:
    """`concatenate`, `cat` and `stack` of arrays of one dtype."""
    parts, options = graph.items_of(node.arguments[0]), [*node.arguments[1:], *node.keywords.values()]
    axis = options[0] if options else 0
    if (
        not parts
        or not node.form
        or len(options) > 1
        or type(axis) is not int
        or not node.keywords.keys() <= {"axis", "dim"}
    ):
        return None
    rank, function = len(node.form[1]) - (node.name == "stack"), node.function
    for part in parts:
        if not is_computed(part) or part.is_constant or type(part.example) is not type(node.example):
            return None
        if not part.form or part.form[0] != node.form[0] or len(part.form[1]) != rank:
            return None
    axis = axis % len(node.form[1]) + 1
    return Batched(lambda _, *given: function(given, axis), parts)  # type: ignore[misc]


def length(node: Node) -> Batched | None:
    """`len`, or `size(0)`."""

    def compute(run: Run, column: Any) -> Any:
        if type(column) is list:
            raise Unbatched
        return list(column.lengths) if type(column) is Ragged else [column.shape[1]] * run.count

    source = node.arguments[0]
    is_first_axis = node.name == "len" or (node.arguments[1:], node.keywords) == ((0,), {})
    return Batched(compute, (source,), takes_any=True) if source.rule and is_first_axis else None
