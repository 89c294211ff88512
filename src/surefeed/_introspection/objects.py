"""What an object is made of, asking nothing of its own methods."""

import enum
import functools
import pathlib
import re
import types
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_python_class(kind: type) -> bool:
    """False for a class that is written in C, and so can't be changed."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def attributes_of(thing: Any) -> Any:
    """Asks nothing of the object's own `__getattr__`."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def slots_of(kind: type) -> dict[str, Any]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).copy().items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))


_PLAIN_TYPES = (pathlib.PosixPath, pathlib.PurePosixPath, re.Pattern)


CONTAINERS = (tuple, list, set, frozenset, dict)


_MAX_PLAIN_ITEMS = 2000  # in one container


_MAX_PLAIN_PARTS, MAX_PLAIN_DEPTH = 50_000, 6  # in all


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


@functools.lru_cache(maxsize=1024)
def _has_plain_values(kind: Any) -> bool:
    """pickle finds the member of an enum by its value."""
    return all(is_atom(member._value_) for member in kind.__members__.values())


def _is_plain_type(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return _has_plain_values(kind) and kind.__module__ != "__main__" and "<" not in kind.__qualname__
    return kind in _PLAIN_TYPES or (kind.__module__, kind.__name__) == ("torch", "dtype")


def length_of(thing: Any) -> int | None:
    """Return the length of a dataset or a sampler, or None if it has none."""
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
