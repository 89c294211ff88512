"""The user's globals as they were at the epoch's start, for workers that fetch one later."""

import copy
import sys
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from surefeed._batches import collate
from surefeed._introspection import origins
from surefeed._introspection.objects import is_plain

_COPIED_BYTES = 1 << 20


class FrozenGlobals:
    """Every name keeps the object that it had. Small data is copied too, as it may be changed in place."""

    def __init__(self, reached: Container[int]) -> None:
        """`reached`: the ids of the namespaces that shipped code uses."""
        spaces = [origins.namespace_of(sys.modules.get(name)) for name in origins.loaded_modules().own]
        self._values = {id(space): space.copy() for space in spaces}
        self._copies: set[int] = set()
        for token, values in self._values.items():
            for name, value in values.items() if token in reached else ():
                if not name.startswith("__") and _is_small_data(value):
                    values[name] = value.clone() if type(value) is torch.Tensor else copy.deepcopy(value)
                    self._copies.add(id(values[name]))

    def of(self, space: dict[str, Any]) -> dict[str, Any]:
        return self._values.get(id(space), space)

    def may_have_changed(self, value: Any) -> bool:
        """Whether it is data that is held only by reference."""
        is_data = type(value) in (list, dict, set, np.ndarray, torch.Tensor)
        return is_data and id(value) not in self._copies


def _is_small_data(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.owndata and not value.dtype.hasobject and value.nbytes <= _COPIED_BYTES
    if type(value) is torch.Tensor:
        return collate.is_ordinary(value) and not value.is_shared() and value.nbytes <= _COPIED_BYTES
    return type(value) in (list, dict, set) and is_plain(value)
