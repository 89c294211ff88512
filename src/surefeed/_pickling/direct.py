"""Copy an instance as a fork would: its items and attributes, with no method of its own called on either side."""

import collections
import contextlib
import copyreg
import typing
from collections.abc import Callable
from typing import Any

from surefeed._introspection.objects import attributes_of, is_python_class, slots_of

HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_IMMUTABLE: dict[type, Any] = {
    tuple: lambda thing: tuple(tuple.__iter__(thing)),
    frozenset: lambda thing: list(frozenset.__iter__(thing)),
    str: str.__str__,
    bytes: lambda thing: bytes.__getitem__(thing, slice(None)),
    int: int.__index__,
    float: float.__float__,
}
_NATIVE = (collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set, *_IMMUTABLE, object)
_NEW_ARGUMENTS = ("__getnewargs__", "__getnewargs_ex__")


def _native_base(kind: type) -> Any:
    return next(base for base in _NATIVE if base in kind.__mro__)


def put_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    attributes_of(thing).update(attributes)


def can_copy(kind: type) -> bool:
    """Whether an instance is no more than its items and attributes: it has no fields in C of its own."""
    bases = [base for base in kind.__mro__ if base not in _NATIVE]
    room = _native_base(kind).__basicsize__ + 8 * (2 + len(slots_of(kind)))
    return all(is_python_class(base) or base is typing.Generic for base in bases) and room >= kind.__basicsize__


def confuses_pickle(kind: type, is_own: Callable[[Any], Any]) -> bool:
    """Whether pickle would call methods that were not written for it.

    A wrapper's `__getattr__` answers its questions, or recurses for ever. A container's `__init__`,
    `append` or `__setitem__`, and anything's `__new__`, would be run a second time on their own results.
    """
    native = _native_base(kind)
    bases = [base for base in kind.__mro__ if base not in _NATIVE and base is not collections.Counter]
    names = {name for base in bases for name in vars(base).copy()}
    own = {name for base in bases if is_own(base) for name in vars(base).copy()}
    if "_fields" in names and native is tuple:  # a named tuple's generated methods do suit pickle
        names -= set(_NEW_ARGUMENTS)
        own = {"__new__"} if any("__new__" in vars(b) and "_fields" not in vars(b) for b in bases) else set()
    if native is object:
        confuses = "__getattr__" in names or "__new__" in own or {"__setattr__", "__slots__"} <= own
    else:
        confuses = bool(own) or "__getattr__" in names or (native is dict and bool(bases))
    return (
        confuses
        and can_copy(kind)
        and not names & {*HOOKS, "__setstate__", *_NEW_ARGUMENTS}
        and kind not in copyreg.dispatch_table  # type: ignore[attr-defined]
    )


def reduce(thing: Any) -> Any:
    kind, slots, attributes = type(thing), {}, None
    native = _native_base(kind)
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(thing, "__dict__")
    for name, member in slots_of(kind).items():
        with contextlib.suppress(AttributeError):
            slots[name] = member.__get__(thing)
    content = [_IMMUTABLE[native](thing)] if native in _IMMUTABLE else []
    items: Any = None
    if issubclass(native, dict):
        items = dict(native.items(thing))
    elif native in (list, set, collections.deque):
        items = list(native.__iter__(thing))
    option = thing.maxlen if native is collections.deque else None
    option = thing.default_factory if native is collections.defaultdict else option
    return _bare, (kind, *content), (attributes, slots, items, option), None, None, _fill


def _bare(kind: type, *content: Any) -> Any:
    return _native_base(kind).__new__(kind, *content)


def _fill(thing: Any, state: tuple[Any, dict[str, Any], Any, Any]) -> None:
    attributes, slots, items, option = state
    native = _native_base(type(thing))
    if native is collections.deque:
        native.__init__(thing, items, option)
    elif native is collections.OrderedDict:  # its `update` would call the subclass's `__setitem__`
        for key, item in items.items():
            native.__setitem__(thing, key, item)
    elif items is not None:
        (native.extend if native is list else native.update)(thing, items)
    if native is collections.defaultdict:
        vars(native)["default_factory"].__set__(thing, option)
    if attributes is not None:
        object.__setattr__(thing, "__dict__", attributes)  # it may be the object itself
    members = slots_of(type(thing)) if slots else {}
    for name, value in slots.items():
        members[name].__set__(thing, value)
