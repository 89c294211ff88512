"""Pick out the items of a long container that are more than plain data, without a Python step for each.

A dataset may hold millions of records, and any of them may hold a generator, a lock or an open file. The items
are therefore searched in bulk, level by level, and only the few that hold something new are given to the walk.
"""

import gc
import itertools
import random
import types
from typing import Any

import numpy as np
import torch

from surefeed._introspection.objects import CONTAINERS

_RESOURCE_PACKAGES = frozenset(
    "threading queue _queue multiprocessing concurrent socket _io asyncio logging subprocess tempfile".split()
)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CODE = (type, types.FunctionType, types.ModuleType)
_DATA = (type(None), int, float, complex, str, bytes, np.ndarray, np.generic, torch.Tensor)
_FIRST_CHUNK, _LARGEST_CHUNK, _MAX_DEPTH = 64, 1 << 14, 12
# After so many parts, further lists, tuples and dicts among the items are taken to hold data too, as the first did.
MAX_RECORD_PARTS = 300_000
_LONG, _MAX_REMEMBERED = 4096, 256
_remembered: dict[tuple[int, ...], list[int]] = {}


class Search:
    """Serves one walk. It notes each resource, function and class once, so shared ones cost nothing again."""

    def __init__(self, walked: dict[int, Any]) -> None:
        self._walked = walked
        self._known: set[int] = set()
        self._parts_left = MAX_RECORD_PARTS

    def notable_places(self, container: Any, items: list[Any] | tuple[Any, ...]) -> list[int]:
        """Return the places among a container's items that the walk must go into."""
        if len(items) < _LONG:
            return self._search(items)
        key = id(container), len(items), id(items[0]), id(items[len(items) // 2]), id(items[-1])
        if key not in _remembered:
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            _remembered[key] = self._search(items)
        return _remembered[key]

    def _search(self, items: list[Any] | tuple[Any, ...]) -> list[int]:
        places, start, size = [], 0, _FIRST_CHUNK
        while start < len(items):
            skips_records = self._parts_left <= 0 and 0 < start < len(items) - _FIRST_CHUNK
            stop = min(start + size, len(items) - _FIRST_CHUNK * skips_records)
            chunk = items[start:stop]
            if not skips_records or not set(map(type, chunk)).issubset(CONTAINERS):
                places += self._narrow(chunk, start)
            start, size = stop, min(2 * size, _LARGEST_CHUNK)
        return places

    def _narrow(self, chunk: Any, start: int) -> list[int]:
        news = self._news_in(chunk)
        if not news:
            return []
        if len(chunk) == 1:
            self._known |= news
            return [start]
        half = len(chunk) // 2
        return self._narrow(chunk[:half], start) + self._narrow(chunk[half:], start + half)

    def _news_in(self, level: Any) -> set[int]:
        """Return the ids of the resources, the code and the classes of objects that are met here for the first time."""
        news: set[int] = set()
        seen: set[int] = set()
        for _ in range(_MAX_DEPTH):
            kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _DATA)}
            notable = {kind for kind in kinds if issubclass(kind, _CODE) or is_resource(kind)}
            news.update(id(kind) for kind in kinds - notable if kind not in CONTAINERS)
            news.update(map(id, _of_kinds(level, notable)))
            holders = list(filter(gc.is_tracked, _of_kinds(level, kinds - notable)))
            if not kinds.issubset(CONTAINERS) or seen:  # objects may point at each other, and back at the dataset
                by_id = dict(zip(map(id, holders), holders))
                holders = [by_id[key] for key in by_id.keys() - seen if key not in self._walked]
                seen.update(by_id)
            if not holders:
                break
            level = gc.get_referents(*holders)
            self._parts_left -= len(level)
        return news - self._known


def _of_kinds(level: Any, kinds: set[type]) -> Any:
    return itertools.compress(level, map(kinds.__contains__, map(type, level))) if kinds else ()


def is_resource(kind: type) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return issubclass(kind, GENERATORS) or not packages.isdisjoint(_RESOURCE_PACKAGES)
