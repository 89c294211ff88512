"""The casts and changes of shape that a plan covers: functions of NumPy, torch and Python, and methods of values."""

import operator
import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import gather
from surefeed._fastpath.plan import Run, Unfit
from surefeed._fastpath.symbols import GaveUp, Method, symbol_of
from surefeed._fastpath.values import MEMBERS, Value, form_of
from surefeed._pickling import tensors

_NUMPY_TYPES = {ours: theirs for theirs, ours in tensors.TORCH_TYPES.items()}
PATHS = (str, np.str_, pathlib.PosixPath)


def plain(argument: Any) -> Any:
    """Return an argument that does not depend on the sample, as the real function would get it."""
    symbol = symbol_of(argument)
    if type(symbol) in (tuple, list):
        return type(symbol)(map(plain, symbol))
    if symbol is not argument and not hasattr(symbol, "plain"):
        raise GaveUp(f"it passes {symbol.title} as a setting")
    return argument if symbol is argument else symbol.plain()


def _bound(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[Any], Any]:
    if not keywords.keys() <= {"dtype", "dim", "axis", "axes", "dims", "shape", "start_dim", "end_dim"}:
        raise GaveUp(f"it passes the options {sorted(keywords)}")
    arguments, keywords = plain(arguments), {name: plain(value) for name, value in keywords.items()}
    return lambda value: function(value, *arguments, **keywords)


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


def cast(given: Any, convert: Callable[[Any], Any]) -> Value:
    """Plan a function that keeps the values and their order, and may change their type."""
    value = symbol_of(given)
    if type(value) in (list, tuple):
        real, value = [getattr(symbol_of(item), "example", None) for item in value], _from_display(value)
    elif not isinstance(value, Value):
        raise GaveUp("it makes an array that does not depend on the sample")
    elif value.is_constant:
        if value.example.nbytes > 4096:
            value.give_up("converts the whole of")
        return value.constant(convert)
    else:
        real, value = value.example, value if value.is_stacked else _from_lists(value)
    from_scalars = not isinstance(real, (np.ndarray, torch.Tensor))
    # The dataset's own code warns of a read-only array, and the example need not do so as well.
    example = convert(real.copy("K") if isinstance(real, np.ndarray) and not real.flags.writeable else real)
    (old, shape), (new, new_shape) = form_of(value.example), form_of(example)
    target: Any = _NUMPY_TYPES.get(new, new) if isinstance(new, torch.dtype) else new
    is_narrow_float = not isinstance(target, np.dtype) or target.char == "e"
    is_same_place = getattr(example, "is_cuda", False) == getattr(real, "is_cuda", False)
    is_object = old == np.dtype(object) if not value.is_tensor else False
    if (
        (is_narrow_float and from_scalars)
        or not is_same_place
        or new_shape not in (shape, ())
        or not gather.stacks(example)
    ):
        value.give_up("makes a rare conversion of")
    if is_object and (is_narrow_float or target.kind != "f"):
        value.give_up("converts the objects in")
    is_tensor, is_by_torch = isinstance(example, torch.Tensor), value.is_tensor or isinstance(example, torch.Tensor)
    is_same_type = _NUMPY_TYPES.get(old, old) is target or (
        not value.is_tensor and not is_narrow_float and old == target
    )
    if getattr(real, "is_cuda", False) and not is_same_type and not is_narrow_float and target.kind in "iu":
        is_checked = False  # a GPU converts one value as it does many, and a look at them would wait for it
    else:
        is_checked = not (is_same_type or is_narrow_float or is_object)

    if is_same_type and new_shape == shape and is_tensor == value.is_tensor:
        return Value(value.trace, value.number, example)  # no value is ever changed in place, so a copy is the same
    if is_same_type and new_shape == shape and is_tensor:
        return value.as_tensor(example)
    is_safe = not is_by_torch and np.can_cast(old, new)
    if is_checked and target.kind in "fb" and not (from_scalars and not value.is_tensor and old.kind in "iu"):
        is_checked = False

    def compute(run: Run, column: Any) -> Any:
        if is_checked and not is_safe:
            _check_range(column, target, from_scalars=from_scalars)
        if new_shape != shape:
            column = column.reshape(run.count)
        if is_by_torch:
            column = column if value.is_tensor else gather.as_tensor(column)
            column = column if is_same_type else column.to(new if is_tensor else tensors.TORCH_TYPES[new])
            return column if is_tensor else column.numpy()
        if is_safe:
            return column.astype(new, copy=False)
        with np.errstate(all="raise"):
            return column.astype(new, copy=False)

    return value.then(compute, example, is_alias=bool(is_same_type) and new_shape == shape)


def _reshape(value: Value, change: Callable[[Any], Any]) -> Value:
    example = change(value.example)
    if example.dtype != value.example.dtype or isinstance(example, np.generic):
        value.give_up("reinterprets")
    shape = tuple(example.shape)
    return value.then(lambda run, column: column.reshape(run.count, *shape), example, is_alias=True)


def _permute(value: Value, change: Callable[[Any], Any]) -> Value:
    """Which axis goes where is read from what the real function does to an empty array with distinct sizes."""
    sizes = tuple(range(value.example.ndim))
    order = (0, *(axis + 1 for axis in change((torch if value.is_tensor else np).empty(sizes)).shape))
    move = torch.Tensor.permute if value.is_tensor else np.ndarray.transpose
    return value.then(lambda _, column: move(column, order), change(value.example))  # type: ignore[operator]


def _of_arrays(plan: Callable[[Value, Callable[[Any], Any]], Value]) -> Callable[[Any, Callable[[Any], Any]], Value]:
    def checked(given: Any, change: Callable[[Any], Any]) -> Value:
        value = symbol_of(given)
        if not isinstance(value, Value) or not isinstance(value.example, (np.ndarray, torch.Tensor)):
            raise GaveUp("it changes the shape of something that is no array")
        if value.is_constant and plan is _reshape and value.example.nbytes > 4096:  # that might copy it
            value.give_up("changes the shape of the whole of")
        return value.constant(change) if value.is_constant else plan(value, change)

    return checked


reshape, permute = _of_arrays(_reshape), _of_arrays(_permute)


def _method(plan: Callable[[Any, Callable[[Any], Any]], Value]) -> Callable[[Value, str], Any]:
    def member(value: Value, name: str) -> Method:
        def call(*arguments: Any, **keywords: Any) -> Value:
            if name in _NO_ARGUMENTS and (arguments or keywords):
                value.give_up(f"passes options to .{name} of")
            if any(isinstance(each, str) for each in arguments[name == "astype" :]) or (
                name == "type" and not arguments
            ):
                value.give_up(f"names an order, a device or a class in .{name} of")
            return plan(value, _bound(getattr(type(value.example), name), arguments, keywords))

        return Method(value.trace, call)

    return member


def _arithmetic(value: Value, name: str) -> Method:
    return Method(value.trace, lambda other: value.operate(_OPERATIONS[name], value, symbol_of(other)))


_NO_ARGUMENTS = (
    "float double half bfloat16 long int short bool byte clone detach contiguous numpy copy item cpu".split()
)
MEMBERS.update(dict.fromkeys([*_NO_ARGUMENTS, "to", "type", "astype"], _method(cast)))
MEMBERS.update(dict.fromkeys("reshape view flatten ravel squeeze unsqueeze".split(), _method(reshape)))
MEMBERS.update(dict.fromkeys("permute transpose swapaxes movedim t".split(), _method(permute)))
_OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
MEMBERS.update(dict.fromkeys(_OPERATIONS, _arithmetic))
MEMBERS["T"] = lambda value, _: permute(value, lambda array: array.T)
MEMBERS.update(dict.fromkeys(("shape", "ndim", "dtype"), lambda value, name: value.fact(lambda v: getattr(v, name))))


def _function(function: Any, plan: Callable[[Any, Callable[[Any], Any]], Value]) -> tuple[Any, Callable[..., Any]]:
    def call(first: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if function in (int, float) and type(symbol_of(first)) in (int, float, bool, str):
            return function(first, *plain(arguments))
        if plan is reshape and any(isinstance(each, str) for each in arguments):
            raise GaveUp("it names an order of elements")
        if function in (np.array, np.asarray) and hasattr(symbol_of(first), "pixels"):
            first = symbol_of(first).pixels()
        is_tensor = isinstance(getattr(symbol_of(first), "example", None), torch.Tensor)
        real = torch.as_tensor if function is torch.tensor and is_tensor else function  # the same, with no warning
        return plan(first, _bound(real, arguments, keywords))

    return function, call


def _typed_tensor(kind: Any) -> tuple[Any, Callable[..., Any]]:
    def call(first: Any) -> Value:
        example = getattr(symbol_of(first), "example", first)
        if type(example) is not list and not (isinstance(example, (np.ndarray, torch.Tensor)) and example.ndim):
            raise GaveUp("it makes a tensor of a given size")
        return cast(first, kind)

    return kind, call


def _join(*parts: Any) -> Any:
    """`os.path.join`, of constants and one value."""
    symbols = [symbol_of(part) for part in parts]
    varying = [place for place, symbol in enumerate(symbols) if isinstance(symbol, Value)]
    if len(varying) != 1 or type(symbols[varying[0]].example) not in PATHS:
        raise GaveUp("it joins a path of several values")
    before, value, after = plain(parts[: varying[0]]), symbols[varying[0]], plain(parts[varying[0] + 1 :])
    example = os.path.join(*before, value.example, *after)
    return value.each(lambda _, column: [os.path.join(*before, each, *after) for each in column], example)


_SCALAR_TYPES = (int, float, np.float32, np.float64, np.int64, np.int32, np.uint8)
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.from_numpy, np.array, np.asarray, np.ascontiguousarray)
_ROWS = [
    *(_function(each, cast) for each in (*_CONVERSIONS, *_SCALAR_TYPES)),
    *(_function(each, reshape) for each in (np.reshape, np.expand_dims, np.squeeze, torch.unsqueeze, torch.flatten)),
    *(_function(each, permute) for each in (np.transpose, np.moveaxis, torch.permute, torch.transpose)),
    *map(_typed_tensor, (torch.Tensor, torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.IntTensor)),
]
# By the id of the real function. One that was patched before this module was imported is written in Python.
FUNCTIONS: dict[int, Callable[..., Any]] = {
    id(function): call
    for function, call in _ROWS
    if isinstance(function, type) or not hasattr(function, "__code__")
    if type(function).__module__.partition(".")[0] in ("builtins", "numpy", "torch")
}
if getattr(os.path.join, "__globals__", None) is vars(os.path):
    FUNCTIONS[id(os.path.join)] = _join
_KEPT = [function for function, _ in _ROWS], os.path.join  # so that no other object gets one of these ids
