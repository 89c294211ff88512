"""Make good what a library's own pickle leaves out of an object, as far as the user's code reads it.

A DataFrame's pickle has no attribute that the script gave it, and a picture's has no file name.
"""

import re
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from surefeed._base import integrations
from surefeed._introspection import origins
from surefeed._introspection.objects import attributes_of, is_plain
from surefeed._pickling.direct import HOOKS, put_attributes
from surefeed._shipping.code import rebuild
from surefeed._shipping.steps import Call

_OF_ONE_PROCESS = re.compile(r"(^|_)(pid|fd|fileno|closed)$")


def may_lose_attributes(kind: type) -> bool:
    if not kind.__dictoffset__ or str(kind.__module__).startswith("surefeed."):
        return False
    if kind in cloudpickle.Pickler.dispatch_table:  # it has copyreg's entries too
        return False
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in HOOKS)


class Losses:
    """Serves one dump."""

    def __init__(self, can_ship: Callable[[Any], bool]) -> None:
        self.can_ship = can_ship
        self._things: list[Any] = []
        self._seen = 0
        self._seen_names: frozenset[str] = frozenset()
        self._verdicts: dict[tuple[int, str], bool] = {}

    def note(self, thing: Any) -> Any:
        """A reducer that leaves the work to the object, unless it only gives its name in the user's module."""
        values = attributes_of(thing)
        if not values:
            return NotImplemented
        wraps_own = "__wrapped__" in values and origins.is_own_name(values.get("__module__"))
        if wraps_own and isinstance(thing.__reduce_ex__(5), str):
            return object.__new__, (type(thing),), dict(values), None, None, rebuild.fill_missing
        self._things.append(thing)
        return NotImplemented

    def steps(self, names: set[str]) -> list[Call]:
        """For the objects and the names that are new since the last call."""
        steps, new_names, libraries = [], names - self._seen_names, integrations.loaded()
        for at in range(0 if new_names else self._seen, len(self._things)):
            thing, wanted = self._things[at], new_names if at < self._seen else names
            for library in libraries:
                library.check_copy(thing, wanted)
            values = attributes_of(thing)
            for name in values.keys() & wanted:
                if self._is_lost(thing, name, values[name]):
                    put = put_attributes if _is_data(values[name]) else rebuild.fill_missing
                    steps.append(Call(put, thing, {name: values[name]}))
        self._seen, self._seen_names = len(self._things), frozenset(names)
        return steps

    def _is_lost(self, thing: Any, name: str, value: Any) -> bool:
        """The first instance with the attribute answers for its class."""
        key = id(type(thing)), name
        if key not in self._verdicts:
            is_users = not name.startswith("_") or origins.is_own_class(type(thing))
            lost = is_users and not _OF_ONE_PROCESS.search(name) and not _is_in_state(thing, name)
            self._verdicts[key] = lost and (_is_data(value) or self.can_ship(value))
        return self._verdicts[key]

    def close(self) -> None:
        self._things, self.can_ship = [], bool


def _is_in_state(thing: Any, name: str) -> bool:
    reduced = thing.__reduce_ex__(5)
    if isinstance(reduced, str):
        return True  # the library's one instance
    state = reduced[2] if len(reduced) > 2 else None
    parts = [state, *(state.values() if isinstance(state, dict) else state if type(state) is tuple else ())]
    return any(isinstance(part, dict) and name in part for part in parts)


def _is_data(value: Any) -> bool:
    return is_plain(value) or type(value) in (np.ndarray, torch.Tensor)
