"""The rule for a call that keeps a sample's values and their order, and may change their type."""

import itertools
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import columns, graph
from surefeed._fastpath.columns import ARRAYS, NUMBERS, Ragged
from surefeed._fastpath.graph import Batched, Node, Unbatched
from surefeed._fastpath.run import Run
from surefeed._pickling import tensors

_NUMPY_TYPES = {ours: theirs for theirs, ours in tensors.TORCH_TYPES.items()}


def _check_range(column: Any, target: Any, *, from_scalars: bool) -> None:
    """Outside these limits, one value and an array of them are not converted alike."""
    if target.kind in "iu":
        low, high = np.iinfo(target).min, np.iinfo(target).max
        is_float = column.is_floating_point() if isinstance(column, torch.Tensor) else column.dtype.kind == "f"
        low, high = (max(low, -(1 << 53)), min(high, 1 << 53)) if is_float else (low, high)
        needs_check = is_float or (from_scalars and not np.can_cast(column.dtype, target))
    else:
        low, high = -(1 << 24), 1 << 24
        needs_check = from_scalars and target.char == "f" and column.dtype.kind in "iu"
    if needs_check and 0 not in column.shape and not low <= column.min().item() <= column.max().item() <= high:
        raise Unbatched


class _Conversion:
    """What a function has done to one real sample, and the same for a whole column."""

    def __init__(self, old: Any, real: Any, node: Node) -> None:
        """`real` is what the function was given, and `old` is the dtype of a column of those."""
        self._old, self._new = old, node.form[0]
        self._from_tensor, self._to_tensor = isinstance(real, torch.Tensor), isinstance(node.example, torch.Tensor)
        self._from_scalars = not isinstance(real, ARRAYS)
        self._is_on_gpu = getattr(real, "is_cuda", False)
        self._target: Any = _NUMPY_TYPES.get(self._new, self._new) if self._to_tensor else self._new
        self._is_narrow_float = not isinstance(self._target, np.dtype) or self._target.char == "e"
        self._is_object = not self._from_tensor and old == np.dtype(object)
        is_equal_type = not self._from_tensor and not self._is_narrow_float and old == self._target
        self.keeps_type = bool(_NUMPY_TYPES.get(old, old) is self._target or is_equal_type)
        self._is_by_torch = self._from_tensor or self._to_tensor
        self._is_safe = not self._is_by_torch and np.can_cast(old, self._new)
        self._checks_range = self._may_differ_out_of_range()

        is_rare = getattr(node.example, "is_cuda", False) != self._is_on_gpu or self._new == np.dtype(object)
        if self._is_narrow_float:
            is_rare = is_rare or self._from_scalars or self._is_object
        elif self._is_object:
            is_rare = is_rare or self._target.kind != "f" or self._is_by_torch
        self.is_exact = not is_rare

    def _may_differ_out_of_range(self) -> bool:
        if self.keeps_type or self._is_safe or self._is_narrow_float or self._is_object:
            return False
        if self._target.kind in "iu":
            return not self._is_on_gpu  # a GPU converts one value as it does many, and a look at them would wait for it
        if self._target.kind in "fb":
            return self._from_scalars and not self._from_tensor and self._old.kind in "iu"
        return True

    def apply(self, column: Any) -> Any:
        if self._checks_range:
            _check_range(column, self._target, from_scalars=self._from_scalars)
        if self._is_by_torch:
            column = column if self._from_tensor else columns.as_tensor(column)
            if not self.keeps_type:
                column = column.to(self._new if self._to_tensor else tensors.TORCH_TYPES[self._new])
            return column if self._to_tensor else column.numpy()
        if self._is_safe:
            return column.astype(self._new, copy=False)
        with np.errstate(all="raise"):
            return column.astype(self._new, copy=False)


def _from_lists(node: Node, source: Node) -> Batched | None:
    """Lists of Python's numbers. Those with one axis may differ in length."""
    leaf, shape, example = source.example, node.form[1], node.example
    while type(leaf) in (list, tuple) and leaf:
        leaf = leaf[0]
    kind = type(leaf)
    if kind not in NUMBERS or not shape:
        return None
    conversion = _Conversion(NUMBERS[kind], source.example, node)

    def compute(run: Run, lists: Any) -> Any:
        for size in shape[:-1]:
            if not set(map(type, lists)) <= {list, tuple} or set(map(len, lists)) != {size}:
                raise Unbatched
            lists = list(itertools.chain.from_iterable(lists))
        ragged = columns.ragged_of(lists, kind)
        values = conversion.apply(ragged.values)
        if ragged.lengths.count(shape[-1]) == len(ragged.lengths):
            return values.reshape(run.count, *shape)
        if len(shape) > 1 or 0 in ragged.lengths:
            raise Unbatched
        return Ragged(np.asarray(values), ragged.lengths)

    is_exact = conversion.is_exact and type(example) in ARRAYS
    return Batched(compute, (source,), takes_any=True) if is_exact else None


def _from_scalars(node: Node, items: tuple[Any, ...]) -> Batched | None:
    """`[a, b]`, a list of values of one scalar type."""
    are_varying = all(type(item) is Node and not item.is_constant and item.form for item in items)
    if not are_varying or len({type(item.example) for item in items}) != 1 or isinstance(items[0].example, ARRAYS):
        return None
    conversion = _Conversion(items[0].form[0], [], node)
    return Batched(lambda _, *given: conversion.apply(np.stack(given, 1)), items) if conversion.is_exact else None


def cast(node: Node) -> Batched | None:
    if not node.unary() or not node.form or not node.keywords.keys() <= {"dtype", "copy", "device"}:
        return None
    source = node.arguments[0]
    if type(source) is not Node or (
        type(node.example) not in (*columns.PLAIN_ARRAYS, *NUMBERS) and not isinstance(node.example, np.generic)
    ):
        return None
    if (items := graph.items_of(source)) is not None:
        return _from_scalars(node, items)
    if type(source.example) in (list, tuple):
        return _from_lists(node, source)
    if not source.form or node.form[1] not in (source.form[1], ()):
        return None
    conversion, keeps_shape = _Conversion(source.form[0], source.example, node), node.form[1] == source.form[1]
    if not conversion.is_exact:
        return None

    def compute(run: Run, column: Any) -> Any:
        return conversion.apply(column if keeps_shape else column.reshape(run.count))

    return Batched(compute, (source,), is_alias=conversion.keeps_type and keeps_shape)


def typed_tensor(node: Node) -> Batched | None:
    """`torch.FloatTensor(values)`. Given numbers, it would make a tensor of that size with whatever is in memory."""
    first = graph.example_of(node.arguments[0])
    return cast(node) if type(first) is list or (isinstance(first, ARRAYS) and first.ndim) else None
