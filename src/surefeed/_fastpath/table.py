"""The table of the calls that have no side effect, with the batching rule of each that has one.

It names functions and methods, never whole libraries. `rules` and the libraries' own files add the rows.
"""

import enum
import itertools
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from surefeed._fastpath.graph import Batched, Node
from surefeed._fastpath.guards import is_stock_function

ATOMS = frozenset((int, float, bool, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.Size))
Rule = Callable[[Node], Batched | None]


class Entry(NamedTuple):
    """What is known about a call."""

    rule: Rule | None = None  # it returns None where it would not be exact
    # Whether the result has memory of its own: "always", only if the dtype has changed, or perhaps not.
    is_new: Literal["always", "if converted", ""] = ""
    reads_file: bool = False
    writes: bool = False  # to its first argument
    is_attribute: bool = False  # it is read, and not called
    takes_any: bool = False  # it calls no code of the objects in its arguments
    draws: bool = False  # from the global generators
    rule_takes_whole: bool = False  # its rule also takes a list with an item for each sample


# Rows wait until their module has been imported: the names of the classes, if they are methods, and their own names.
_waiting: dict[str, list[tuple[str, str, Entry]]] = {}
_functions: dict[int, tuple[Any, str, Entry]] = {}
_methods: dict[type, dict[str, Entry]] = {}


def functions(module: str, names: str, rule: Rule | None = None, **facts: Any) -> None:
    _waiting.setdefault(module, []).append(("", names, Entry(rule, **facts)))


def methods(module: str, classes: str, names: str, rule: Rule | None = None, **facts: Any) -> None:
    """The row `__getattr__` covers the attributes that the class does not have."""
    _waiting.setdefault(module, []).append((classes, names, Entry(rule, **facts)))


def add_methods_as_functions(kind: type, names: str) -> None:
    for name in names.split():
        _functions[id(vars(kind)[name])] = vars(kind)[name], kind.__module__, Entry()


def take_in_new_modules() -> None:
    for name in [name for name in _waiting if name in sys.modules]:
        namespace = vars(sys.modules[name])
        for classes, names, entry in _waiting.pop(name, ()):
            for kind in filter(None, map(namespace.get, classes.split())):
                _methods.setdefault(kind, {}).update(dict.fromkeys(names.split(), entry))
            for function in () if classes else filter(None, map(namespace.get, names.split())):
                _functions[id(function)] = function, name, entry


def entry_of(function: Any) -> Entry | None:
    """A function that had been patched before its row was taken in is not the library's."""
    _, module, entry = _functions.get(id(function), (None, "", None))
    return entry if entry and is_stock_function(function, module) else None


def listed_class(kind: type) -> type | None:
    """Return the class whose rows apply. A subclass has its parent's only within one library."""
    home = kind.__module__.partition(".")[0]
    for parent in kind.__mro__:
        if parent in _methods and (parent is kind or home in ("numpy", "PIL", "pathlib", "torchvision")):
            return parent
    return None


def method_entry(kind: type, name: str) -> Entry | None:
    listed = listed_class(kind)
    return _methods[listed].get(name) if listed else None


def is_immutable(thing: Any) -> bool:
    return type(thing) in ATOMS or isinstance(thing, (np.number, np.bool_, np.dtype, np.character, enum.Enum))


def is_known(thing: Any) -> bool:
    """Say whether the operators of this value are a library's, as far as its first items show."""
    if type(thing) in (list, tuple, dict):
        return all(map(is_known, itertools.islice(thing.values() if type(thing) is dict else thing, 8)))
    if type(thing) is np.ndarray and thing.dtype == object:
        return all(map(is_known, thing.flat[:8]))
    return is_immutable(thing) or type(thing) in (slice, range) or listed_class(type(thing)) is not None
