"""Columns: a node's results for all samples of a batch.

A column is an array or a tensor whose first axis runs over the samples, a `Ragged`, a plain list, or an object of a
library's rule. In an array, every sample has the dtype and the shape of the node's example.
"""

import functools
import itertools
import operator
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._fastpath.graph import Unbatched
from surefeed._pickling import tensors

ARRAYS = (np.ndarray, torch.Tensor)
PLAIN_ARRAYS = (*ARRAYS, np.memmap)  # the classes whose rules are those of arrays
NUMBERS: dict[type, np.dtype[Any]] = {int: np.dtype("i8"), float: np.dtype("f8"), bool: np.dtype("?")}
LARGE_BYTES = 64 * 1024  # for a larger sample the copy is all that costs, and a column would copy it once more


class Ragged(NamedTuple):
    """Samples of one axis and of any lengths, end to end."""

    values: np.ndarray
    lengths: list[int]


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    return tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda") and not is_special


def form_of(example: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return the dtype and the shape, if values like this one can stand in an array."""
    if type(example) in NUMBERS:
        return NUMBERS[type(example)], ()
    if isinstance(example, torch.Tensor):
        return (example.dtype, tuple(example.shape)) if is_dense(example) else None
    is_numpy = type(example) in (np.ndarray, np.memmap) or isinstance(example, np.generic)
    if is_numpy and example.dtype.isnative and example.dtype.kind in "biufO":
        return example.dtype, example.shape
    return None


def strides_of(array: Any) -> tuple[int, ...]:
    return array.stride() if isinstance(array, torch.Tensor) else array.strides  # type: ignore[no-any-return]


def is_packed(example: Any) -> bool:
    """Say whether a row of a column is like this value in all that code can see."""
    if type(example) not in ARRAYS:
        return type(example) in (*NUMBERS, str, bytes, list) or isinstance(example, np.generic)
    size = 1 if type(example) is torch.Tensor else example.itemsize
    strides: list[int] = []
    for length in reversed(example.shape):
        strides.insert(0, size)
        size *= length
    return size > 0 and strides_of(example) == tuple(strides) and example.dtype != object


def stacked(items: list[Any], example: Any) -> Any:
    """Return the column of values of the example's type. It is their list, unless all are like the example."""
    kind = type(example)
    if kind in NUMBERS or (isinstance(example, np.generic) and example.dtype.kind in "biuf"):
        try:
            return np.fromiter(items, NUMBERS.get(kind) or example.dtype, len(items))
        except OverflowError:  # Python's integers have no limit
            return items
    if kind not in ARRAYS or not form_of(example) or not is_packed(example) or example.nbytes > LARGE_BYTES:
        return items
    if kind is np.ndarray:
        describe = operator.attrgetter("dtype", "shape", "strides")
        return np.array(items) if set(map(describe, items)) == {describe(example)} else items
    describe = operator.attrgetter("dtype", "shape", "requires_grad", "layout", "device")
    are_alike = set(map(describe, items)) == {describe(example)}
    return torch.stack(items) if are_alike and set(map(torch.Tensor.stride, items)) == {example.stride()} else items


def unstacked(column: Any, example: Any) -> list[Any]:
    """Return each sample's value. They share no memory with the column."""
    if type(column) is Ragged:
        if isinstance(example, torch.Tensor):
            return list(torch.from_numpy(column.values).clone().split_with_sizes(column.lengths))
        values = column.values.tolist() if type(example) is list else column.values.copy()
        return [values[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(column.lengths)])]
    if type(example) in NUMBERS:
        return column.tolist()  # type: ignore[no-any-return]
    if isinstance(example, torch.Tensor):
        if is_packed(example):
            return list(column.clone(memory_format=torch.contiguous_format).unbind())
        like = functools.partial(column.new_empty_strided, example.shape, example.stride())
        return [like().copy_(row).as_subclass(type(example)) for row in column]
    if isinstance(example, np.ndarray) and not (example.ndim and is_packed(example)):
        return [np.array(row, order="F" if example.flags.f_contiguous else "C") for row in column]
    return list(column.copy())


def ragged_of(column: Any, kind: type = int) -> Ragged:
    """Return a column of lists of Python's numbers, or of arrays with one axis, as a `Ragged`."""
    if type(column) is Ragged:
        return column
    if isinstance(column, ARRAYS):
        return Ragged(np.asarray(column).reshape(-1), [column.shape[1]] * len(column))
    lengths = list(map(len, column))
    if not set(map(type, column)) <= {list, tuple} or 0 in lengths:
        raise Unbatched
    values: list[Any] = functools.reduce(operator.iconcat, column, [])
    # Behind a first integer, `struct` takes just those values that leave an array one of integers.
    if set(map(type, map(operator.itemgetter(0), column) if kind is int else values)) != {kind}:
        raise Unbatched
    try:
        packed = struct.Struct(f"{len(values)}{'q' if kind is int else NUMBERS[kind].char}").pack(*values)
    except struct.error:
        raise Unbatched from None
    return Ragged(np.frombuffer(bytearray(packed), NUMBERS[kind]), lengths)


def regular(ragged: Ragged, example: Any) -> Any:
    """Return an array or a tensor if all samples are as long as the example, which is one."""
    if type(example) is list or ragged.lengths.count(example.shape[0]) != len(ragged.lengths):
        return ragged
    column = ragged.values.reshape(len(ragged.lengths), ragged.lengths[0])
    return torch.from_numpy(column) if isinstance(example, torch.Tensor) else column


def padded(ragged: Ragged, width: int, fill: Any, *, is_left: bool = False) -> np.ndarray:
    places, lengths = np.arange(width), np.array(ragged.lengths)[:, None]
    batch = np.full((len(lengths), width), fill, ragged.values.dtype)
    batch[(places[::-1] if is_left else places) < lengths] = ragged.values
    return batch


def as_tensor(column: np.ndarray) -> torch.Tensor:
    """A column in a tensor's memory gets that tensor's storage, by which torch's allocator knows pinned memory."""
    tensor = torch.from_numpy(column if column.flags.c_contiguous else np.ascontiguousarray(column))
    owner: Any = column
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner = owner.tensor if type(owner) is tensors.Memory else owner
    is_whole = isinstance(owner, torch.Tensor) and owner.data_ptr() == tensor.data_ptr() and owner.is_contiguous()
    if is_whole and (owner.dtype, owner.nbytes) == (tensor.dtype, tensor.nbytes):
        return owner.view(tensor.shape)  # type: ignore[no-any-return]
    return tensor
