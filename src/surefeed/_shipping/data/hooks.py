"""The user's own pickling hooks: skipped wholly where that can be done, as under a fork, and else obeyed wholly."""

import operator
from collections.abc import Callable
from typing import Any

from surefeed._introspection import origins
from surefeed._introspection.objects import CONTAINERS, attributes_of, slots_of
from surefeed._pickling import direct
from surefeed._shipping.code import rebuild

_ENDS_A_HANDLE = frozenset(("close", "release", "shutdown", "stop", "terminate", "disconnect", "__exit__", "clear"))


def has_own_hooks(kind: type) -> bool:
    hooks = (vars(base).get(name) for base in kind.__mro__ for name in (*direct.HOOKS, "__setstate__"))
    return any(map(origins.holds_own_code, hooks))


class Protected:
    """Stands for an attribute while a hook runs. It is the attribute in all but that it can't be closed."""

    __slots__ = ("_surefeed_real",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_surefeed_real", real)

    def __getattribute__(self, name: str) -> Any:
        real = object.__getattribute__(self, "_surefeed_real")
        if name == "_surefeed_real":
            return real
        return (lambda *_, **__: None) if name in _ENDS_A_HANDLE and hasattr(real, name) else getattr(real, name)

    def __bool__(self) -> bool:
        return bool(self._surefeed_real)

    def __len__(self) -> int:
        return len(self._surefeed_real)

    def __getitem__(self, key: Any) -> Any:
        return self._surefeed_real[key]


def reduce_protected(stand_in: Protected) -> Any:
    return operator.getitem, ([stand_in._surefeed_real], 0)


def _protected(value: Any, depth: int = 2) -> Any:
    kind = type(value)
    if kind is list and depth:
        return [_protected(item, depth - 1) for item in value]
    if kind is dict and depth:
        return {key: _protected(item, depth - 1) for key, item in value.items()}
    is_handle = any(hasattr(kind, name) for name in _ENDS_A_HANDLE - {"clear"})
    return Protected(value) if is_handle else value


def obey(thing: Any) -> Any:
    """The object's own reduction. Some hooks close a handle or edit attributes; the original is left as it was."""
    values = attributes_of(thing)
    before = dict(values)
    values.update({name: _protected(value) for name, value in before.items()})
    try:
        reduced = thing.__reduce_ex__(5)
        if isinstance(reduced, str):  # a singleton, by its name in a module that is itself being shipped
            return object.__new__, (type(thing),), before, None, None, rebuild.fill_missing
        return tuple(dict(part) if part is values else part for part in reduced)
    finally:
        values.clear()
        values.update(before)


def reduce_with_hooks(thing: Any, can_ship: Callable[[Any], bool]) -> Any:
    kind = type(thing)
    if any(origins.holds_own_code(getattr(kind, name)) for name in ("__reduce__", "__reduce_ex__")):
        reduced = obey(thing)  # it may refuse to be copied
        if not reduced[1] and not isinstance(reduced[0], type):  # it is one of a kind, which a function hands out
            return reduced
    if direct.can_copy(kind):
        slots = [getattr(thing, name, None) for name in slots_of(kind)]
        items = [*thing.values()] if isinstance(thing, dict) else [*thing] if isinstance(thing, CONTAINERS) else []
        if can_ship([*attributes_of(thing).values(), *slots, *items]):
            return direct.reduce(thing)
    return obey(thing)
