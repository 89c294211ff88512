"""Symbols for data: the index, the dataset's arrays, and all that is computed from them.

Each has an example, which is the real value for one sample. The real operation is applied to the example, and so
gives the dtype and the shape that the batch's version of it must have.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import gather
from surefeed._fastpath.plan import Builder, Node, Run, Unfit
from surefeed._fastpath.symbols import Symbol, symbol_of

ARRAYS = (np.ndarray, np.memmap, torch.Tensor)
MOST_ITEMS = 64  # in a container that traced code loops over
_LARGEST_COPIED_BYTES = 32 * 1024  # an array from a list that is larger is better copied only once
_EXACT = 1 << 53
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, *_COMPARISONS)
_OF_INTEGERS = (operator.floordiv, operator.mod)

# By name, the methods and attributes that values have. `functions` fills it.
MEMBERS: dict[str, Callable[["Value", str], Any]] = {}


def form_of(example: Any) -> tuple[Any, tuple[int, ...]]:
    if type(example) in gather.NUMBERS:
        return gather.NUMBERS[type(example)], ()
    return example.dtype, tuple(example.shape)


def is_dense(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return True
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    return tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda") and not is_special


def _is_basic(key: Any) -> bool:
    if type(key) is slice:
        return all(part is None or type(part) is int for part in (key.start, key.stop, key.step))
    return key is None or key is Ellipsis or type(key) is int


class Value(Symbol):
    """Something that differs from sample to sample, or, if `is_constant`, an array that all samples share."""

    def __init__(self, trace: Builder, number: int, example: Any, *, is_constant: bool = False) -> None:
        super().__init__(trace)
        self.number, self.example, self.is_constant = number, example, is_constant
        self.is_stacked = not is_constant and gather.stacks(example)
        # By how much it is above the index, if it is the index plus a constant.
        self.offset = 0 if number == 0 else None
        self._array: Value | None = None  # the same values in NumPy, which slices a small batch several times as fast
        if not is_dense(example):
            self.give_up("uses a sparse, complex or tracked tensor as")

    @property
    def title(self) -> str:
        return f"a value of type {type(self.example).__name__}"

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.example, torch.Tensor)

    @property
    def is_number(self) -> bool:
        """Whether it is one of Python's own."""
        return type(self.example) in gather.NUMBERS

    def kind(self) -> type:
        return type(self.example)

    def then(self, compute: Callable[..., Any], example: Any, *others: "Value", is_alias: bool = False) -> "Value":
        """Return the value whose column `compute` makes of the run, this value's column, and those of the others."""
        form = form_of(example) if gather.stacks(example) else None
        inputs = (self.number, *(other.number for other in others))
        return Value(self.trace, self.trace.add(Node(compute, inputs, form, is_alias)), example)

    def each(self, compute: Callable[..., Any], example: Any, *others: "Value") -> "Value":
        """As `then`, where `compute` gives one real object for each sample."""
        if example is None:  # no stand-in could answer `is None` for it
            self.give_up("takes None from")
        is_array = isinstance(example, (torch.Tensor, np.ndarray))
        is_special = is_array and (type(example) not in ARRAYS or example.ndim > 3)
        if is_special or getattr(example, "nbytes", 0) > _LARGEST_COPIED_BYTES:
            self.give_up("takes a large or special array from")
        return self.then(lambda *given: gather.column_of(compute(*given), example), example, *others)

    def as_tensor(self, example: torch.Tensor) -> "Value":
        tensor = self.then(lambda _, column: gather.as_tensor(column), example, is_alias=True)
        tensor._array, self.trace.nodes[tensor.number].is_needed = self, False
        return tensor

    def constant(self, function: Callable[..., Any], *others: "Value") -> "Value":
        """Apply a real operation to constants, once for each batch."""
        operands = (self, *others)
        example = function(*(operand.example for operand in operands))
        kind = type(example)

        def compute(_: Run, *columns: Any) -> Any:
            if type(result := function(*columns)) is not kind:
                raise Unfit(f"a value is no {kind.__name__} any more")
            return result

        number = self.trace.add(Node(compute, tuple(operand.number for operand in operands)))
        return Value(self.trace, number, example, is_constant=True)

    def fact(self, read: Callable[[Any], Any]) -> Any:
        """Return something that must be the same for all samples and batches, such as a length."""
        expected = read(self.example)

        def check(_: Run, column: Any) -> None:
            if any(read(each) != expected for each in ([column] if self.is_constant else column)):
                raise Unfit("a length or a shape has changed")

        if not self.is_stacked:
            self.trace.add(Node(check, (self.number,)))
        return expected

    def attribute(self, name: str) -> Any:
        member = MEMBERS.get(name)
        is_data = gather.stacks(self.example) or type(self.example) in ARRAYS
        if member is None or not is_data or not hasattr(type(self.example), name):
            return super().attribute(name)
        method = self.trace.guards.same(getattr, type(self.example), name)
        if type(method).__module__ != "builtins" or hasattr(method, "__code__"):
            self.give_up(f"uses a patched .{name} of")
        return member(self, name)

    def length(self) -> int:
        if type(self.example) not in (*ARRAYS, list, tuple, dict):
            return super().length()
        return int(self.fact(len))

    def iterate(self) -> Iterator[Any]:
        if type(self.example) is dict or self.length() > MOST_ITEMS:
            return super().iterate()
        return iter([self.item(place) for place in range(len(self.example))])

    def positions(self) -> "Value":
        """Return this value as a column of NumPy's integers, if it can serve as an index."""
        dtype, shape = form_of(self.example) if self.is_stacked else (None, ())
        if self.is_tensor and dtype in (torch.int64, torch.int32) and not shape and self.example.is_cpu:
            return self.then(lambda _, column: column.numpy(), self.example.numpy()[()])
        if self.is_tensor or dtype is None or shape or dtype.kind not in "iu" or dtype == np.uint64:
            self.give_up("indexes with")
        if isinstance(self.example, np.ndarray):
            self.give_up("indexes with")
        return self

    def item(self, key: Any) -> Any:
        keys = [*map(symbol_of, key)] if type(key) is tuple else [symbol_of(key)]
        if type(self.example) in (list, tuple, dict) and not self.is_constant:
            if type(key) not in (int, str):
                return super().item(key)
            return self.each(lambda _, column: [each[key] for each in column], self.example[key])
        if not isinstance(self.example, ARRAYS):
            return super().item(key)
        varying = [place for place, each in enumerate(keys) if not _is_basic(each)]
        if not varying and self.is_constant:
            return self.constant(operator.itemgetter(tuple(keys)))
        if not varying and gather.stacks(example := self.example[tuple(keys)]):
            whole = (slice(None), *keys)
            if self._array and isinstance(self._array.example, np.ndarray):
                return self._array.item(key).as_tensor(example)  # type: ignore[no-any-return]
            return self.then(lambda _, column: column[whole], example)
        if len(varying) != 1 or not self.is_constant or any(each is None or each is Ellipsis for each in keys[:-1]):
            return super().item(key)
        return self._gathered(keys, varying[0])

    def _gathered(self, keys: list[Any], place: int) -> "Value":
        """Index a constant array at one place by a value, or by a slice between two values."""
        wanted, source = keys[place], self
        axis = sum(type(each) is slice for each in keys[:place])
        move: Any = torch.movedim if self.is_tensor else np.moveaxis
        if len(keys) > 1:
            rest = (*keys[:place], slice(None), *keys[place + 1 :])
            source = self.constant(lambda array: move(array[rest], axis, 0) if axis else array[rest])
        self.trace.parts["rows"] = None
        if isinstance(wanted, Value):
            index = wanted.positions()
            example = self.example[(*keys[:place], int(index.example), *keys[place + 1 :])]
            if not self.is_tensor and source.example.ndim == 1 and self.example.dtype.kind in "OUS":
                return source.each(lambda _, array, indices: list(array[indices]), example, index)
            if not gather.stacks(example):
                self.give_up("takes records or times from")
            return source.then(gather.rows, example, index)
        ends = [symbol_of(wanted.start), symbol_of(wanted.stop)] if type(wanted) is slice else []
        if not ends or not all(isinstance(end, Value) for end in ends) or wanted.step is not None:
            self.give_up("takes a computed part of")
        start, stop = (end.positions() for end in ends)
        size = int(stop.example) - int(start.example)
        example = source.example[:size]
        if size <= 0 or len(example) != size or not gather.stacks(example):
            self.give_up("takes an empty or short window of")
        if 0 <= int(start.example) <= len(source.example) - size:
            example = source.example[int(start.example) : int(stop.example)]
        if start.offset is None or stop.offset is None:
            start = start.then(lambda _, starts, stops: gather.of_size(starts, stops, size), start.example, stop)
        found = source.then(lambda run, array, starts: gather.windows(run, array, starts, size), example, start)
        return found.then(lambda _, column: move(column, 1, axis + 1), move(example, 0, axis)) if axis else found

    def operate(self, operation: Callable[..., Any], *operands: Any, in_place: bool = False) -> Any:
        values = [each for each in operands if isinstance(each, Value)]
        others = [each for each in operands if not isinstance(each, Value)]
        examples = [each.example if isinstance(each, Value) else each for each in operands]
        is_mutable = isinstance(examples[0], ARRAYS)
        is_known = all(type(each) in (int, float) or isinstance(each, np.number) for each in others)
        is_known = is_known and all(_has_exact_arithmetic(each) for each in examples)
        are_integers = all(type(each) is int or isinstance(each, np.integer) for each in examples)
        is_known = is_known and (operation in _ARITHMETIC or (operation in _OF_INTEGERS and are_integers))
        if not is_known or (in_place and is_mutable) or len({value.is_tensor for value in values}) > 1:
            return super().operate(operation)

        def apply(*columns: Any) -> Any:
            given = iter(columns)
            return operation(*[next(given) if isinstance(each, Value) else each for each in operands])

        if self.offset is not None and operation is operator.add and [type(each) for each in others] == [int]:
            return self._shifted(self.offset + others[0], operation(*examples))
        if all(value.is_constant for value in values):
            return values[0].constant(apply, *values[1:])
        if not self.is_tensor and any(map(_is_weak, values)) and not all(map(_is_python_number, examples)):
            self.give_up("mixes NumPy's numbers with")
        return values[0].then(_elementwise(apply, values, operation, examples), operation(*examples), *values[1:])

    def _shifted(self, offset: int, example: Any) -> "Value":
        """Return the index plus a constant. No dataset is so long that this could wrap round."""
        if abs(offset) >= _EXACT:
            self.give_up("computes large integers with")
        value = Value(self.trace, self.trace.add(Node(lambda _, index: index + offset, (0,), is_needed=False)), example)
        value.offset = offset
        return value


def _is_python_number(example: Any) -> bool:
    return type(example) in gather.NUMBERS


def _is_weak(value: Value) -> bool:
    """A Python number takes on the dtype of the array that it meets, and a column of them would not."""
    return value.is_number and value.is_stacked


def _has_exact_arithmetic(example: Any) -> bool:
    """Say whether one element gives the same result alone as among many. Half precision may not."""
    if isinstance(example, torch.Tensor):
        return example.is_cpu and (not example.is_floating_point() or example.element_size() >= 4)
    if isinstance(example, (np.ndarray, np.generic)):
        return example.dtype.kind in "biu" or example.dtype.char in "fd"
    return type(example) in (int, float)


def _elementwise(
    apply: Callable[..., Any], values: list[Value], operation: Callable[..., Any], examples: list[Any]
) -> Callable[..., Any]:
    """Return the batch's version of an operation. Each sample's axes are lined up as broadcasting would."""
    rank = max(getattr(example, "ndim", 0) for example in examples)
    added = [
        (slice(None), *[None] * (rank - getattr(value.example, "ndim", 0))) if value.is_stacked else None
        for value in values
    ]
    added = [key if key and len(key) > 1 else None for key in added]
    limit = 1 << 26 if operation is operator.mul else _EXACT  # Python's integers never wrap round, and never round
    bounded = [place for place, value in enumerate(values) if type(value.example) is int]
    if bounded and any(type(each) is int and abs(each) >= limit for each in examples):
        values[0].give_up("computes large integers with")
    ranks = [getattr(value.example, "ndim", 0) for value in values]
    is_safe = values[0].is_tensor or (bounded and operation in (operator.add, operator.sub))

    def compute(_: Run, *columns: Any) -> Any:
        if any(not -limit < columns[place].min() <= columns[place].max() < limit for place in bounded):
            raise Unfit("an integer is too large")
        if any(v.is_constant and getattr(c, "ndim", 0) != r for v, c, r in zip(values, columns, ranks)):
            raise Unfit("an array has another number of axes")
        lined_up = [column if key is None else column[key] for column, key in zip(columns, added)]
        if is_safe:
            return apply(*lined_up)
        with np.errstate(all="raise"):  # the dataset's own code then raises or warns in its own way
            return apply(*lined_up)

    return compute


def constant_array(trace: Builder, array: Any) -> Value:
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    trace.maps_files |= type(base).__name__ == "mmap"
    trace.is_on_gpu |= isinstance(array, torch.Tensor) and array.is_cuda
    return Value(trace, trace.add(Node(lambda _: array, ())), array, is_constant=True)
