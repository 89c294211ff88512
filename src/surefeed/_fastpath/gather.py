"""Take the rows or windows of a batch out of an array, a tensor or a list."""

import itertools
import operator
from typing import Any

import numpy as np
import torch

from surefeed._fastpath.plan import Run, Unfit
from surefeed._pickling import tensors

NUMBERS: dict[type, np.dtype[Any]] = {int: np.dtype("i8"), float: np.dtype("f8"), bool: np.dtype("?")}


def _largest(indices: np.ndarray) -> int:
    """A negative index counts as huge. `argmax` takes a third of the time of `max` on a short array."""
    unsigned = indices.view(np.uint64)
    return int(unsigned[unsigned.argmax()])


def _within(indices: np.ndarray, size: int) -> np.ndarray:
    """Return the indices with none negative. They are checked here, as a GPU would only assert."""
    indices = indices.astype(np.int64, copy=False)
    if _largest(indices) < size:
        return indices
    if indices.min() < -size or indices.max() >= size:
        raise Unfit("an index is out of range")
    return indices % size


def rows(run: Run, source: Any, indices: np.ndarray) -> Any:
    """Return `source[index]` for each index. The result is always a copy."""
    indices = _within(indices, len(source))
    if isinstance(source, torch.Tensor):
        if source.requires_grad:
            raise Unfit("a tensor requires a gradient")
        if not source.is_cpu:
            return source.index_select(0, torch.from_numpy(indices).to(source.device, non_blocking=True))
        out = run.memory(source.shape[1:], source.dtype)
        return torch.index_select(source, 0, torch.from_numpy(indices), out=out)
    source = np.asarray(source)
    if not (source.flags.c_contiguous and source.flags.aligned):  # `take` would first copy all of it
        return source[indices]
    dtype = tensors.TORCH_TYPES.get(source.dtype)
    out = None if dtype is None else run.memory(source.shape[1:], dtype)
    return source.take(indices, 0, None if out is None else out.numpy(), "wrap")


def of_size(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    if (stops - starts != size).any():
        raise Unfit("a window has another length")
    return starts


def windows(run: Run, source: Any, starts: np.ndarray, size: int) -> Any:
    """Return `source[start : start + size]` for each start. All must lie within the source."""
    starts = starts.astype(np.int64, copy=False)
    if _largest(starts) > len(source) - size:
        raise Unfit("a window is cut short")
    shape = (len(source) - size + 1, size, *source.shape[1:])
    if isinstance(source, torch.Tensor):
        return rows(run, source.as_strided(shape, (source.stride(0), *source.stride())), starts)
    strides = (source.strides[0], *source.strides)
    if source.flags.c_contiguous:
        return np.ndarray(shape, source.dtype, source, 0, strides)[starts]
    return np.lib.stride_tricks.as_strided(source, shape, strides, writeable=False)[starts]


def as_tensor(column: np.ndarray) -> torch.Tensor:
    """A column in a tensor's memory gets that tensor's storage, by which torch's allocator knows pinned memory."""
    tensor = torch.from_numpy(column if column.flags.c_contiguous else np.ascontiguousarray(column))
    owner: Any = column
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_whole = isinstance(owner, torch.Tensor) and owner.data_ptr() == tensor.data_ptr() and owner.is_contiguous()
    return (
        owner.view(tensor.shape)
        if is_whole and (owner.dtype, owner.nbytes) == (tensor.dtype, tensor.nbytes)
        else tensor
    )


def items(source: Any, keys: list[Any]) -> Any:
    return operator.itemgetter(*keys)(source) if len(keys) > 1 else [source[keys[0]]]


def stacks(example: Any) -> bool:
    """Say whether values like this one are kept as one array, and not as a list."""
    if isinstance(example, (np.ndarray, np.generic)):
        return example.dtype.kind in "biuf" or (isinstance(example, np.ndarray) and example.dtype.hasobject)
    return type(example) in NUMBERS or isinstance(example, torch.Tensor)


def column_of(objects: Any, example: Any) -> Any:
    """Return the column for one object of each sample. All must be of the example's kind."""
    kind = type(example)
    if operator.countOf(map(type, objects), kind) != len(objects):
        raise Unfit(f"a value is no {kind.__name__}")
    if not stacks(example):
        return objects
    if kind in NUMBERS or isinstance(example, np.generic):
        return np.fromiter(objects, NUMBERS.get(kind) or example.dtype, len(objects))
    if kind is not torch.Tensor:
        if len({(each.dtype, each.shape) for each in objects}) > 1:
            raise Unfit("the arrays differ in shape or dtype")
        return np.array(objects)
    if len({(each.dtype, each.stride(), each.requires_grad, each.layout) for each in objects}) > 1:
        raise Unfit("the tensors differ in layout or dtype")
    return torch.stack(objects)


def numbers_in(lists: Any, kind: type, shape: tuple[int, ...]) -> np.ndarray:
    """Return nested lists of Python's numbers, one for each sample, as an array."""
    count = len(lists)
    for size in shape:
        if not set(map(type, lists)) <= {list, tuple} or set(map(len, lists)) != {size}:
            raise Unfit("a list has another length")
        lists = list(itertools.chain.from_iterable(lists))
    column: np.ndarray = column_of(lists, kind())
    return column.reshape(count, *shape)
