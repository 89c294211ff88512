"""The batching rules for calls that work element by element, for reductions and for casts."""

import itertools
import operator
from typing import Any

import numpy as np
import torch

from surefeed._objects import tensors
from surefeed._plans import graph
from surefeed._plans.graph import ARRAYS, NUMBERS, Batched, Node, Ragged, Unbatched, example_of, is_computed
from surefeed._plans.run import Run

# The rules for calls that work element by element, and for reductions. Each applies only where no bit can differ.

_PROMOTES_BY_VALUE = np.lib.NumpyVersion(np.__version__) < "2.0.0"
_EXACT = 1 << 53
_MOST_REDUCED = 4096  # elements; NumPy may add up more in several parts


def _is_full_precision(example: Any) -> bool:
    """Say whether a value's type is safe to batch. Half precision may round otherwise alone than among many."""
    if isinstance(example, torch.Tensor):
        is_plain = type(example) is torch.Tensor and example.is_cpu and graph.is_dense(example)
        return is_plain and (not example.is_floating_point() or example.element_size() >= 4)
    if type(example) in (np.ndarray, np.memmap) or isinstance(example, np.generic):
        return (example.dtype.kind in "biu" and example.dtype != np.uint64) or example.dtype.char in "fd"
    return type(example) in (int, float, bool)


def _common_dtype(operands: tuple[Any, ...]) -> Any:
    """Return the dtype in which one sample's call computes, if a column converted to it computes alike.

    A scalar is promoted otherwise than an array, so a column of scalars can't be left to the library.
    """
    examples = [example_of(each) for each in operands]
    varying = [each.example for each in operands if type(each) is Node and not each.is_constant]
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if tensors:
        if len(examples) > 2 or not all(type(each) in (torch.Tensor, *NUMBERS) for each in examples):
            return None
        common = torch.result_type(*examples) if len(examples) == 2 else tensors[0].dtype
        takes_numbers = common in (torch.float32, torch.float64, torch.int64)
        return common if takes_numbers or not any(type(each) in NUMBERS for each in varying) else None
    dtype = np.result_type(*examples)
    has_axes = any(np.ndim(each) for each in examples)
    for each in varying:
        is_exact = graph.form_of(each)[0] == dtype  # type: ignore[index]
        if not is_exact and _PROMOTES_BY_VALUE and has_axes and not np.ndim(each):
            return None
        if not is_exact and type(each) in NUMBERS and dtype.char != "d" and (type(each), dtype.char) != (float, "f"):
            return None
    return dtype


def _shifted(node: Node) -> Batched | None:
    """Return the rule for an index plus a constant. Other arithmetic on Python's numbers is as fast in a loop."""
    first, last = node.arguments[0], node.arguments[-1]
    is_shift = node.function in (operator.add, operator.sub) and type(last) is int and abs(last) < _EXACT
    if not is_shift or type(first.example) is not int or not (first.number == 0 or first.rule):
        return None
    if first.number and first.function not in (operator.add, operator.sub):
        return None
    step = last if node.function is operator.add else -last
    return Batched(lambda _, column: column + step, (first,))


def elementwise(node: Node) -> Batched | None:
    operands, function = node.arguments, node.function
    examples = [example_of(each) for each in operands]
    if node.keywords or not function or not node.form or not all(map(_is_full_precision, (*examples, node.example))):
        return None
    if all(type(each) in NUMBERS for each in (*examples, node.example)):
        return _shifted(node)
    is_torch, common = isinstance(node.example, torch.Tensor), _common_dtype(operands)
    if common is None or (is_torch and type(examples[0]) in NUMBERS and function is operator.truediv):
        return None  # torch multiplies by the reciprocal there
    rank, inputs = len(node.form[1]), tuple(filter(is_computed, operands))
    # Each sample's axes are lined up as broadcasting would.
    keys = [None if each.is_constant else (slice(None), *[None] * (rank - len(each.form[1]))) for each in inputs]
    keys = [key if key and len(key) > 1 else None for key in keys]
    places = [place for place, each in enumerate(operands) if is_computed(each)]

    def compute(_: Run, *given: Any) -> Any:
        arguments = list(operands)
        for place, column, key in zip(places, given, keys):
            if type(column) not in NUMBERS:
                if is_torch:
                    column = (column if type(column) is torch.Tensor else torch.from_numpy(column)).to(common)
                else:
                    column = column.astype(common, copy=False)
            arguments[place] = column if key is None else column[key]
        return function(*arguments)

    def compute_or_raise(run: Run, *given: Any) -> Any:
        with np.errstate(all="raise"):
            return compute(run, *given)

    if not is_torch and any(type(each.example) in NUMBERS and each.is_constant for each in inputs):
        return None  # its value, which may change, can decide the dtype
    return Batched(compute if is_torch else compute_or_raise, inputs)


def by_vector_code(node: Node) -> Batched | None:
    """Return the rule for NumPy's logarithms and the like, on packed arrays only.

    NumPy has vector code for packed arrays, which may round otherwise than its code for the rest.
    """
    rule = elementwise(node) if len(node.arguments) == 1 and graph.is_packed(node.arguments[0].example) else None
    return rule and rule._replace(compute=lambda run, column: rule.compute(run, np.ascontiguousarray(column)))


def power(node: Node) -> Batched | None:
    """Return the rule for the square of an array, which is the only power that is a plain multiplication."""
    base, exponent = map(example_of, node.arguments[:2])
    is_square = type(node.arguments[1]) is int and exponent == 2 and isinstance(base, graph.ARRAYS) and base.ndim
    return elementwise(node) if is_square else None


def bounded(node: Node) -> Batched | None:
    """`clip` and `clamp` between literals, which leave the dtype as it is."""
    call, first = node.unary(), node.arguments[0]
    if not call or not isinstance(first.example, graph.ARRAYS) or not _is_full_precision(first.example):
        return None
    limits = [each for each in (*node.arguments[1:], *node.keywords.values()) if each is not None]
    is_float = node.form and "float" in str(node.form[0])
    if node.form != first.form or not all(type(each) in (int, float) and (each or not is_float) for each in limits):
        return None  # vector code and scalar code may give zeros of other signs
    return Batched(lambda _, column: call(column), (first,))


def _fastest_axis(array: Any) -> int | None:
    """Return the axis that is fastest in memory. NumPy adds in pairs along it, and one by one along others."""
    steps = {stride: axis for axis, stride in enumerate(graph.strides_of(array)) if array.shape[axis] > 1}
    is_plain = steps and min(steps) > 0 and len(steps) == len(array.shape) - array.shape.count(1)
    return steps[min(steps)] if is_plain else None


def reduction(node: Node) -> Batched | None:
    """Return the rule for a sum, a mean or the like.

    torch adds floats up in an order that depends on the whole shape, so only its other reductions are batched.
    """
    source, options = node.arguments[0], dict(node.keywords)
    if not node.unary() or len(node.arguments) > 2 or not node.form or not _is_full_precision(source.example):
        return None
    example, name = source.example, node.name
    axis = options.pop("axis", options.pop("dim", node.arguments[1] if node.arguments[1:] else None))
    if not isinstance(example, graph.ARRAYS) or not 0 < np.prod(example.shape) <= _MOST_REDUCED or not example.ndim:
        return None
    if not options.keys() <= {"keepdims", "keepdim", "ddof"} or not (axis is None or type(axis) is int):
        return None
    is_torch, shape = isinstance(example, torch.Tensor), node.form[1]
    is_float = "float" in str(example.dtype)
    if is_torch and (is_float or name not in ("sum", "any", "all", "amin", "amax")):
        return None
    if not is_float and name in ("mean", "std", "var") and (name != "mean" or example.itemsize > 4):
        return None
    fastest, reduce = _fastest_axis(example), getattr(torch.Tensor if is_torch else np.ndarray, name)
    if fastest is None or (axis is None and not graph.is_packed(example)):
        return None
    source.is_reduced |= axis == 0
    options = {"ddof": options["ddof"]} if "ddof" in options else {}

    def compute(run: Run, column: Any) -> Any:
        if axis is None:
            column = (column if is_torch else np.ascontiguousarray(column)).reshape(run.count, -1)
        elif not is_torch and _fastest_axis(column) != fastest + 1:
            raise Unbatched
        with np.errstate(all="raise"):
            found = reduce(column, 1 if axis is None else axis % example.ndim + 1, **options)
        return found.reshape(run.count, *shape)

    return Batched(compute, (source,))


# The rule for a call that keeps a sample's values and their order, and may change their type.

_NUMPY_TYPES = {ours: theirs for theirs, ours in tensors.TORCH_TYPES.items()}


def _check_range(column: Any, target: Any, *, from_scalars: bool) -> None:
    """Raise `Unbatched` outside the range in which one value and an array of them are converted alike."""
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
        is_beyond_int64 = self._from_scalars and np.asarray(real).dtype != old  # smaller values would get another dtype
        self.is_exact = not is_rare and not is_beyond_int64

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
            column = column if self._from_tensor else graph.as_tensor(column)
            if not self.keeps_type:
                column = column.to(self._new if self._to_tensor else tensors.TORCH_TYPES[self._new])
            return column if self._to_tensor else column.numpy()
        if self._is_safe:
            return column.astype(self._new, copy=False)
        with np.errstate(all="raise"):
            return column.astype(self._new, copy=False)


def _from_lists(node: Node, source: Node) -> Batched | None:
    """Return the rule for converting lists of Python's numbers. Lists with one axis may differ in length."""
    leaves, shape, example = [source.example], node.form[1], node.example
    while leaves and set(map(type, leaves)) <= {list, tuple}:
        leaves = list(itertools.chain.from_iterable(leaves))
    kinds = set(map(type, leaves))
    if len(kinds) != 1 or not kinds <= NUMBERS.keys() or not shape:  # a mixed example's dtype is not that of others
        return None
    (kind,) = kinds
    conversion = _Conversion(NUMBERS[kind], source.example, node)

    def compute(run: Run, lists: Any) -> Any:
        for size in shape[:-1]:
            if not set(map(type, lists)) <= {list, tuple} or set(map(len, lists)) != {size}:
                raise Unbatched
            lists = list(itertools.chain.from_iterable(lists))
        ragged = graph.ragged_of(lists, kind)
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
    conversion = _Conversion(items[0].form[0], [item.example for item in items], node)
    return Batched(lambda _, *given: conversion.apply(np.stack(given, 1)), items) if conversion.is_exact else None


def cast(node: Node) -> Batched | None:
    if not node.unary() or not node.form or not node.keywords.keys() <= {"dtype", "copy", "device"}:
        return None
    source = node.arguments[0]
    if type(source) is not Node or (
        type(node.example) not in (*graph.PLAIN_ARRAYS, *NUMBERS) and not isinstance(node.example, np.generic)
    ):
        return None
    items = graph.items_of(source)
    if items is not None and len(node.form[1]) == 1:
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
