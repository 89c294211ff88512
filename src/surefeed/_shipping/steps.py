"""Pieces that the reducers build a parcel from."""

import enum
import pathlib
import re
from collections.abc import Callable
from typing import Any

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_PLAIN_TYPES = (pathlib.PosixPath, pathlib.PurePosixPath, re.Pattern)
CONTAINERS = (tuple, list, set, frozenset, dict)
_MAX_PLAIN_ITEMS = 2000  # in one container
_MAX_PLAIN_PARTS, MAX_PLAIN_DEPTH = 50_000, 6  # in all


class Call:
    """Unpickles as `function(*arguments)`, at its place in the stream."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Later:
    """Unpickles as a list that is worked out only when the pickler gets here."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return list, (self._make(),)


def ignore(*_: Any) -> None:
    """A state setter for state that does its work by being unpickled."""


class Unshippable(Exception):
    """`culprit` would not be the same thing in a fresh worker. The message ends "it is ..."."""

    def __init__(self, culprit: Any, reason: str, *, needs_this_process: bool = False) -> None:
        super().__init__(reason)
        self.culprit, self.needs_this_process = culprit, needs_this_process


class CannotShip(Exception):
    """The message says which attribute, and why."""

    def __init__(self, text: str, needs_this_process: bool = False) -> None:
        super().__init__(text)
        self.needs_this_process = needs_this_process


def is_atom(value: Any) -> bool:
    return type(value) in _ATOMS


def is_plain(value: Any) -> bool:
    """Whether it is a number, string, path or the like, or a smallish container of those."""
    if type(value) in _ATOMS:
        return True
    level, room = [value], _MAX_PLAIN_PARTS
    for _ in range(MAX_PLAIN_DEPTH + 1):
        parts: list[Any] = []
        for part in level:
            kind = type(part)
            if kind in CONTAINERS and len(part) <= _MAX_PLAIN_ITEMS and len(parts) < room:
                parts += [*part, *part.values()] if kind is dict else [*part]  # a copy, as threads may change it
            elif kind not in _ATOMS and not _is_plain_type(kind):
                return False
        if not parts:
            return True
        level, room = parts, room - len(parts)
    return False


def _is_plain_type(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return kind.__module__ != "__main__" and "<" not in kind.__qualname__
    return kind in _PLAIN_TYPES or (kind.__module__, kind.__name__) == ("torch", "dtype")
