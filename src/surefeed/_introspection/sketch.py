"""A quick summary of a dataset's state, to see what a piece of the user's code has done to it.

It takes milliseconds for a dataset of any size, because it looks only at the ends of long containers and arrays.
"""

import io
import itertools
import os
import types
from typing import Any

import numpy as np
import torch

from surefeed._introspection import origins, reach
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import CONTAINERS, attributes_of, is_atom
from surefeed._introspection.records import GENERATORS

OPAQUE = "<opaque"  # begins the summary of an object whose contents can't be compared
_ENDS = 8
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, io.BytesIO, io.StringIO)


def _offset(file: Any) -> int:
    try:
        return int(file.tell())
    except OSError:  # a text file tells nothing while it is iterated
        return int(file.buffer.tell())


def _summary(value: Any, depth: int = 3) -> str:
    kind = type(value)
    if is_atom(value) or kind in (range, slice) or issubclass(kind, (np.generic, os.PathLike)):
        return repr(value[:200] if kind in (str, bytes) else value)
    if issubclass(kind, GENERATORS):
        return "generator"
    if kind in CONTAINERS:
        items = value.items() if kind is dict else value
        ends = [*itertools.islice(items, _ENDS), *(value[-_ENDS:] if kind in (list, tuple) else ())]
        return f"{len(value)} {[_summary(item, depth - 1) for item in ends] if depth else ''}" if value else "empty"
    if kind is np.ndarray or (kind is torch.Tensor and value.is_cpu and value.layout == torch.strided):
        corners = [value[(end,) * value.ndim] for end in (0, -1) if 0 not in value.shape]
        return f"{tuple(value.shape)} {[_summary(c.item() if kind is torch.Tensor else c, 0) for c in corners]}"
    if issubclass(kind, _FILES) and not value.closed and value.seekable():
        return f"{getattr(value, 'name', '')} {_offset(value)}"
    if kind is types.BuiltinMethodType and issubclass(type(value.__self__), _FILES):
        return _summary(value.__self__)
    if attributes_of(value) or issubclass(kind, (type, types.FunctionType, types.ModuleType)):
        return kind.__name__  # the walk goes on into it
    return f"{OPAQUE} {kind.__name__} {id(value)}>"


def variables(roots: dict[str, Any]) -> dict[str, tuple[dict[str, Any], str]]:
    """Return the attributes and the user's globals that the roots reach. Each path gives a namespace and a name."""
    found: dict[str, tuple[Any, str]] = {}
    for path, thing in reach.near(roots):
        kind = type(thing)
        if kind is types.FunctionType and origins.is_own_function(thing):
            facts, home = facts_of(thing.__code__), thing.__globals__
            found |= {f"{home.get('__name__')}.{name}": (home, name) for name in facts.globals & home.keys()}
        elif issubclass(kind, type) and origins.is_own_class(thing):
            found |= {f"{path}.{name}": (vars(thing), name) for name in vars(thing) if not name.startswith("__")}
        elif not reach.is_closed(kind) and not issubclass(kind, (type, *GENERATORS)):
            attributes = attributes_of(thing)
            found |= {f"{path}.{name}": (attributes, name) for name in list(attributes)}
    return found


def take(roots: dict[str, Any]) -> dict[str, str]:
    """Return a summary for each variable and each small container, by its path."""
    found = {path: _summary(values.get(name)) for path, (values, name) in variables(roots).items()}
    for path, thing in reach.near(roots):
        if type(thing) is types.FunctionType and thing.__closure__:
            found[f"{path}.<closure>"] = _summary([*map(origins.cell_contents, thing.__closure__)])
    return found | {f"os.environ[{name}]": value for name, value in os.environ.items()}


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
    """Return the new summaries. A generator that takes another's place, or an empty one, is no change."""
    return {path: now for path, now in after.items() if now not in (before.get(path), "generator")}


def is_unset(summary: str | None) -> bool:
    return summary in (None, "None", "empty")
