"""What objects are made of. Nothing here calls a method of the objects themselves."""

import enum
import functools
import gc
import itertools
import pathlib
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base.seeds import GENERATORS

# What an object is made of, asking nothing of its own methods.

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_python_class(kind: type) -> bool:
    """Say whether a class is written in Python. One that is written in C can't be changed."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def attributes_of(thing: Any) -> Any:
    """Return an object's `__dict__`, without asking its own `__getattr__`."""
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


def is_class_or_function(thing: Any) -> bool:
    return issubclass(type(thing), (type, types.FunctionType))


def is_atom(value: Any) -> bool:
    return type(value) in _ATOMS


def is_plain(value: Any) -> bool:
    """Say whether a value is a number, string, path or the like, or a smallish container of those."""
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
    """Say whether an enum's values are plain. pickle finds the member of an enum by its value."""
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


# Go through many objects at once, level by level, with no Python step for each.
#
# A dataset may hold millions of records, and any of them may hold a generator, a lock or an open file. The walk in
# `reach` leaves such crowds to this module, and then visits only the few objects that lead to something notable.

_RESOURCE_PACKAGES = frozenset(
    "threading queue _queue multiprocessing concurrent socket _io asyncio logging subprocess tempfile".split()
)
_CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType, types.CodeType, types.FrameType)
_DATA = (type(None), int, float, complex, str, bytes, np.ndarray, np.generic, torch.Tensor)
_FIRST_CHUNK, _LARGEST_CHUNK = 64, 1 << 12
# After so many references, the search no longer looks inside further lists, tuples and dicts, and then inside objects.
_MAX_RECORD_PARTS, _MAX_OBJECT_PARTS = 50_000, 300_000


def is_resource(kind: type) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return issubclass(kind, GENERATORS) or not packages.isdisjoint(_RESOURCE_PACKAGES)


def of_kinds(things: Sequence[Any], kinds: Collection[type]) -> Iterable[Any]:
    return itertools.compress(things, map(kinds.__contains__, map(type, things))) if kinds else ()


class Levels:
    """Opens each object once, so the time is linear however the objects point at each other."""

    def __init__(self, is_closed: Callable[[type], bool], left_out: Collection[int]) -> None:
        """Objects of a closed class are not opened, and neither are those whose ids are `left_out`."""
        self._is_closed, self._left_out = is_closed, left_out
        self._can_open: dict[type, bool] = {}
        self.opened: set[int] = set()

    def can_open(self, kind: type) -> bool:
        if kind not in self._can_open:
            self._can_open[kind] = not (issubclass(kind, _CODE + _DATA) or is_resource(kind) or self._is_closed(kind))
        return self._can_open[kind]

    def holders_in(self, level: Sequence[Any], kinds: set[type]) -> list[Any]:
        """Return the objects of a level that are to be opened now. `kinds` are the classes that occur in it."""
        holders = list(of_kinds(level, set(filter(self.can_open, kinds))))
        by_id = dict(zip(map(id, holders), holders))
        for key in [*filter(self.opened.__contains__, by_id), *filter(self._left_out.__contains__, by_id)]:
            by_id.pop(key, None)
        self.opened.update(by_id)
        return list(by_id.values())


def _holders_of(wanted: set[int], holders: list[Any]) -> set[int]:
    """Return the id of the first holder of each wanted object."""
    found, wanted = set(), set(wanted)
    for holder in holders:
        if held := wanted.intersection(map(id, gc.get_referents(holder))):
            found.add(id(holder))
            wanted -= held
            if not wanted:
                break
    return found


class Search:
    """Serves one walk. Notable are each resource, function and class, and the first object of each class."""

    def __init__(self, is_closed: Callable[[type], bool], walked: Collection[int]) -> None:
        self._levels = Levels(is_closed, walked)
        self._known_kinds: set[type] = set(CONTAINERS)
        self._leading: set[int] = set()  # the ids of the notable objects, and of those that hold one
        self._parts = 0

    def leads_somewhere(self, thing: Any) -> bool:
        if id(thing) not in self._leading and id(thing) not in self._levels.opened:
            self._search([thing])
        return id(thing) in self._leading

    def notable_places(self, items: Sequence[Any]) -> Iterator[int]:
        """Yield the places among a container's items that the walk must go into."""
        start, size = 0, _FIRST_CHUNK
        while start < len(items):
            chunk = items[start : start + size]
            if self._search(chunk, is_first=not start):
                yield from itertools.compress(itertools.count(start), map(self._leading.__contains__, map(id, chunk)))
            start, size = start + size, min(2 * size, _LARGEST_CHUNK)

    def _search(self, level: Sequence[Any], *, is_first: bool = False) -> bool:
        """Note what is notable in or below these objects. Returns False if they are plainly data."""
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _DATA)}
        limit = _MAX_RECORD_PARTS if kinds.issubset(CONTAINERS) else _MAX_OBJECT_PARTS
        if is_first:  # each container's first items are looked into, however much came before
            limit = max(limit, self._parts + _LARGEST_CHUNK)
        if not kinds or (self._parts > limit and kinds <= self._known_kinds and all(map(self._levels.can_open, kinds))):
            return False
        found: list[tuple[set[int], list[Any]]] = []
        while level:
            notable = self._notable_in(level, kinds)
            holders = self._levels.holders_in(level, kinds) if self._parts <= limit else []
            found.append((notable, holders))
            level = gc.get_referents(*holders)
            self._parts += len(level)
            kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _DATA)}
        below: set[int] = set()
        for notable, holders in reversed(found):
            if below:  # one way to a notable object is enough
                notable |= _holders_of(below, holders)
            self._leading |= notable
            below = notable
        return True

    def _notable_in(self, level: Sequence[Any], kinds: set[type]) -> set[int]:
        unopened = {kind for kind in kinds if not self._levels.can_open(kind)}
        notable = set(map(id, of_kinds(level, unopened))) - self._leading
        for kind in kinds - unopened - self._known_kinds:
            notable.add(id(next(iter(of_kinds(level, {kind})))))
        self._known_kinds |= kinds
        return notable
