"""The functions of NumPy, torch and Python, and the methods of values, that a plan covers."""

import operator
import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefeed._fastpath.casts import LARGEST_CONSTANT_BYTES, cast
from surefeed._fastpath.symbols import GaveUp, Method, symbol_of
from surefeed._fastpath.values import MEMBERS, Value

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
        if (
            value.is_constant and plan is _reshape and value.example.nbytes > LARGEST_CONSTANT_BYTES
        ):  # that might copy it
            value.give_up("changes the shape of the whole of")
        return value.constant(change) if value.is_constant else plan(value, change)

    return checked


reshape, permute = _of_arrays(_reshape), _of_arrays(_permute)


def _method(plan: Callable[[Any, Callable[[Any], Any]], Value]) -> Callable[[Value, str], Any]:
    def member(value: Value, name: str) -> Method:
        def call(*arguments: Any, **keywords: Any) -> Value:
            if name in _NO_ARGUMENTS and (arguments or keywords):
                value.give_up(f"passes options to .{name} of")
            options = arguments[1:] if name == "astype" else arguments  # a dtype may be a text
            if any(isinstance(each, str) for each in options) or (name == "type" and not arguments):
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
