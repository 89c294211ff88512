"""Plan a function that keeps a sample's values and their order, and may change their type."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import gather
from surefeed._fastpath.plan import Run, Unfit
from surefeed._fastpath.symbols import GaveUp, symbol_of
from surefeed._fastpath.values import Value, form_of
from surefeed._pickling import tensors

_NUMPY_TYPES = {ours: theirs for theirs, ours in tensors.TORCH_TYPES.items()}
LARGEST_CONSTANT_BYTES = 4096  # of an array that a plan may copy for each batch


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
        raise Unfit("a value does not fit its new dtype")


def _from_lists(value: Value) -> Value:
    """Return nested lists of Python's numbers as the array that NumPy makes of them."""
    leaf = value.example
    while type(leaf) in (list, tuple) and leaf:
        leaf = leaf[0]
    kind, shape = type(leaf), np.shape(value.example) if type(leaf) in gather.NUMBERS else ()
    if not shape:
        value.give_up("makes an array of")
    example = gather.numbers_in([value.example], kind, shape)[0]
    return value.then(lambda _, lists: gather.numbers_in(lists, kind, shape), example)


def _from_display(items: Any) -> Value:
    """Return `[a, b]`, a list of values of one scalar type, as an array."""
    values = [symbol_of(item) for item in items]
    are_scalars = all(isinstance(v, Value) and v.is_stacked and not hasattr(v.example, "__len__") for v in values)
    if not values or not are_scalars or len({type(value.example) for value in values}) > 1:
        raise GaveUp("it makes an array of a list of mixed or constant values")
    example = np.array([value.example for value in values])
    stacked: Value = values[0].then(lambda _, *columns: np.stack(columns, 1), example, *values[1:])
    return stacked


class _Conversion:
    """What a function has done to one real sample, and the same for a whole column."""

    def __init__(self, value: Value, real: Any, example: Any) -> None:
        """`real` is what the function was given, and `example` what it returned. `value` has `real` as an array."""
        (self._old, shape), (self._new, new_shape) = form_of(value.example), form_of(example)
        self._from_tensor, self.to_tensor = value.is_tensor, isinstance(example, torch.Tensor)
        self._from_scalars = not isinstance(real, (np.ndarray, torch.Tensor))
        self._is_on_gpu = getattr(real, "is_cuda", False)
        self._target: Any = _NUMPY_TYPES.get(self._new, self._new) if self.to_tensor else self._new
        self._is_narrow_float = not isinstance(self._target, np.dtype) or self._target.char == "e"
        self._is_object = not value.is_tensor and self._old == np.dtype(object)
        self.keeps_shape = new_shape == shape

        changes_device = getattr(example, "is_cuda", False) != self._is_on_gpu
        has_odd_result = new_shape not in (shape, ()) or not gather.stacks(example)
        if changes_device or has_odd_result or (self._is_narrow_float and self._from_scalars):
            value.give_up("makes a rare conversion of")
        if self._is_object and (self._is_narrow_float or self._target.kind != "f"):
            value.give_up("converts the objects in")

        is_equal_type = not value.is_tensor and not self._is_narrow_float and self._old == self._target
        self.keeps_type = bool(_NUMPY_TYPES.get(self._old, self._old) is self._target or is_equal_type)
        self._is_by_torch = self._from_tensor or self.to_tensor
        self._is_safe = not self._is_by_torch and np.can_cast(self._old, self._new)
        self._checks_range = self._may_differ_out_of_range()

    def _may_differ_out_of_range(self) -> bool:
        if self.keeps_type or self._is_safe or self._is_narrow_float or self._is_object:
            return False
        if self._target.kind in "iu":
            return not self._is_on_gpu  # a GPU converts one value as it does many, and a look at them would wait for it
        if self._target.kind in "fb":
            return self._from_scalars and not self._from_tensor and self._old.kind in "iu"
        return True

    def apply(self, run: Run, column: Any) -> Any:
        if self._checks_range:
            _check_range(column, self._target, from_scalars=self._from_scalars)
        if not self.keeps_shape:
            column = column.reshape(run.count)
        if self._is_by_torch:
            return self._by_torch(column if self._from_tensor else gather.as_tensor(column))
        if self._is_safe:
            return column.astype(self._new, copy=False)
        with np.errstate(all="raise"):
            return column.astype(self._new, copy=False)

    def _by_torch(self, column: torch.Tensor) -> Any:
        if not self.keeps_type:
            column = column.to(self._new if self.to_tensor else tensors.TORCH_TYPES[self._new])
        return column if self.to_tensor else column.numpy()


def cast(given: Any, convert: Callable[[Any], Any]) -> Value:
    value = symbol_of(given)
    if type(value) in (list, tuple):
        real = [getattr(symbol_of(item), "example", None) for item in value]
        value = _from_display(value)
    elif not isinstance(value, Value):
        raise GaveUp("it makes an array that does not depend on the sample")
    elif value.is_constant:
        if value.example.nbytes > LARGEST_CONSTANT_BYTES:
            value.give_up("converts the whole of")
        return value.constant(convert)
    else:
        real = value.example
        value = value if value.is_stacked else _from_lists(value)

    # The dataset's own code warns of a read-only array, and the example need not do so as well.
    example = convert(real.copy("K") if isinstance(real, np.ndarray) and not real.flags.writeable else real)
    conversion = _Conversion(value, real, example)
    is_alias = conversion.keeps_type and conversion.keeps_shape
    if is_alias and conversion.to_tensor == value.is_tensor:
        return Value(value.trace, value.number, example)  # no value is ever changed in place, so a copy is the same
    if is_alias and conversion.to_tensor:
        return value.as_tensor(example)
    return value.then(conversion.apply, example, is_alias=is_alias)
