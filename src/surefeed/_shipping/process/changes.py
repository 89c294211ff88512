"""Which differences from a freshly imported library are the script's doing, and how a worker takes them on.

A library's private state is left alone, since a flag such as `_initialized` is true only of the
process that set it. So are addresses, and thread counts that follow from the number of cores.
"""

import collections
import enum
import functools
import importlib
import os
import re
import sys
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, memory, system
from surefeed._base.integrations import Setting
from surefeed._introspection import origins
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import CONTAINERS, is_plain
from surefeed._introspection.origins import namespace_of
from surefeed._pickling import direct
from surefeed._shipping.process.snapshots import CODE_TYPES, PATCHED_ONLY, fingerprint
from surefeed._shipping.steps import Call

_STATE_WORDS = re.compile(r"init(ed|ialized)|pid$|started|running|loaded|counter|_count$|^last_|^next_|_?cache$", re.I)
_THREAD_COUNT = re.compile(r"threads$", re.I)
_SETTER = re.compile(r"(set|enable|disable|use|configure)(_|[A-Z]|$)")
_COLLATE_TABLE = "torch.utils.data._utils.collate:default_collate_fn_map"
_FILLED_IN_PLACE = (dict, list, set, collections.OrderedDict, collections.defaultdict)
ABSENT = ("absent",)

_originals: dict[tuple[str, str], Any] = {}


class Place(NamedTuple):
    module: str
    owner: str
    name: str

    def set_to(self, value: Any, **how: Any) -> Setting:
        return Setting(self.module, self.owner, self.name, value, **how)


def step_of(change: Setting) -> Call:
    return Call(_apply, change.module, change.owner, change.name, change.value, change.merge)


def _works_only_whole(place: Place) -> bool:
    """Libraries fill such tables with each other's code."""
    name = f"{place.module}:{place.name}"
    return name == _COLLATE_TABLE or any(name in library.whole_tables for library in integrations.loaded())


def holds_address(value: Any) -> bool:
    """For a plain value. In another process, an address would point at nothing, or at something else."""
    if type(value) in CONTAINERS:
        return any(map(holds_address, [*value, *value.values()] if type(value) is dict else [*value]))
    return type(value) is int and 1 << 32 <= value < 1 << 57 and memory.is_mapped(value)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_portable(item: Any, place: Place) -> bool:
    """Plain data, or code of this same library. Other libraries add theirs when they are imported."""
    if issubclass(type(item), CODE_TYPES):
        return _package(item.__module__) == _package(place.module) and origins.is_importable(item)
    return is_plain(item) and not holds_address(item)


def _entries_added(place: Place, table: Any, fresh: Any) -> Iterator[Setting]:
    if not isinstance(table, dict):
        if items := [item for item in table if fingerprint(item) not in fresh and origins.holds_own_code(item)]:
            yield place.set_to(items, merge=True, holds_code=True)
        return
    whole, added = _works_only_whole(place), {}
    for key, item in table.items():
        if fresh.get(fingerprint(key), ABSENT) == fingerprint(item):
            continue
        if whole or origins.holds_own_code(item):
            added[key] = item
        elif issubclass(type(key), type) and origins.is_own_class(key):
            yield place.set_to({key: item}, merge=True, holds_code=True, needs=key)
        elif origins.leads_to_own_code(item):
            added[key] = item
        elif _is_portable(key, place) and _is_portable(item, place) and (fingerprint(key) in fresh or is_plain(item)):
            added[key] = item  # new entries of the library's own code come from its lazy imports
    if added:
        yield place.set_to(added, merge=True, holds_code=not is_plain(added))


def _table_changes(place: Place, table: Any, fresh: Any) -> list[Setting]:
    _, owner, name = place
    if is_plain(table):
        return [] if _STATE_WORDS.search(name) or holds_address(table) else [place.set_to(table)]
    if isinstance(fresh, dict):
        return list(_entries_added(place, table, fresh))
    # A new table goes whole or not at all: it may hide a base class's, of which it began as a copy.
    parts = [*table, *table.values()] if isinstance(table, dict) else table
    if any(map(origins.leads_to_own_code, parts)) or all(_is_portable(part, place) for part in parts):
        return [place.set_to(table, holds_code=True)]
    return [] if owner or name.startswith("_") else [place.set_to(table, holds_code=True, needs=name)]


def _is_setting(place: Place) -> bool:
    """Whether a private name stands behind a public way to set it."""
    module, owner, name = place
    values = namespace_of(sys.modules.get(module))
    if owner:
        front = getattr(type(values.get(owner)), name[1:], None)
        return isinstance(front, property) and front.fset is not None
    return any(
        type(value) is types.FunctionType and _SETTER.match(key) and name in facts_of(value.__code__).stored_globals
        for key, value in values.copy().items()
    )


def _is_flag(place: Place, value: Any) -> bool:
    module, _, name = place
    if module == "builtins" or (_STATE_WORDS.search(name) and not isinstance(value, str)) or holds_address(value):
        return False
    if type(value) is int and _THREAD_COUNT.search(name) and value in (os.cpu_count(), system.allowed_cores()):
        return False
    return not name.startswith("_") or _is_setting(place)


def _may_be_the_scripts(place: Place, value: Any, fresh: Any) -> bool:
    """For an object of a library's that stands in a new place. Libraries fill places of their own on first use."""
    module, owner, name = place
    kind = type(value)
    if name.startswith("_") or module == "builtins" or issubclass(kind, types.ModuleType):
        return False
    if origins.leads_to_own_code(value) or kind in (np.ndarray, torch.Tensor):
        return True
    maker = value.__globals__.get("__name__") if kind is types.FunctionType else kind.__module__
    is_foreign = _package(maker) != _package(module)
    if kind is types.FunctionType:
        return is_foreign
    return not owner and (is_foreign or fresh != ABSENT or issubclass(kind, type))


def _is_of_a_kernel(value: Any) -> bool:
    """A notebook's kernel replaces `input`, `getpass` and more by its own, which would bring the whole kernel along."""
    owner = value.__self__ if type(value) is types.MethodType else value
    makers = (
        [owner.__module__] if type(owner) is types.FunctionType else [each.__module__ for each in type(owner).__mro__]
    )
    return any(_package(str(maker)) in ("ipykernel", "IPython") for maker in makers)


def judge(place: Place, value: Any, current: Any, fresh: Any, described: Container[str]) -> list[Setting]:
    """What is to travel of a value whose fingerprint differs from a fresh import's."""
    if _is_of_a_kernel(value):
        return []
    module, owner, name = place
    public, kind = not name.startswith("_"), type(value)
    if module in PATCHED_ONLY and not issubclass(kind, CODE_TYPES):
        return []
    if kind is types.FunctionType and "__name__" not in value.__globals__:
        return []  # compiled code has made it from a string, as Cython does to patch `inspect`
    if type(current) is dict:
        return _table_changes(place, value, fresh)
    if is_plain(value):
        return [place.set_to(value)] if _is_flag(place, value) else []
    was_code = isinstance(fresh, tuple) and (fresh[0] == "code" or isinstance(fresh[-1], int))
    if origins.holds_own_code(value):
        wanted = (public or was_code or callable(value)) and (module != "builtins" or was_code)
        return [place.set_to(value, holds_code=True)] if wanted else []
    if was_code and (kind in (functools.partial, functools.partialmethod) or kind.__module__ == "unittest.mock"):
        return [place.set_to(value, holds_code=True)]
    if issubclass(kind, CODE_TYPES) and (public or was_code) and origins.is_importable(value):
        home = value.__module__
        if home.startswith("surefeed"):
            return []
        is_alias = value.__name__ != name and fresh == ABSENT  # as in `inspect.getargspec = inspect.getfullargspec`
        if home in described and (was_code or (not owner and (is_alias or home != module))):
            return [place.set_to(value)]
    return [place.set_to(value, holds_code=True, needs=name)] if _may_be_the_scripts(place, value, fresh) else []


def _is_same_kind_of_state(current: Any, value: Any) -> bool:
    """Whether the value can be written into the object that is there, which other code may hold."""
    kind = type(value)
    if type(current) is not kind:
        return False
    if kind is np.ndarray:
        return bool((current.shape, current.dtype) == (value.shape, value.dtype) and current.flags.writeable)
    is_instance = kind is types.SimpleNamespace or (kind.__dictoffset__ and direct.can_copy(kind))
    return bool(is_instance) and not callable(value) and not issubclass(kind, (enum.Enum, *CONTAINERS, str, int, float))


def _apply(module: str, owner: str, name: str, value: Any, merge: bool) -> None:
    target = importlib.import_module(module)
    target = getattr(target, owner) if owner else target
    if name.endswith("()"):
        function = getattr(target, name[:-2])
        if merge:
            function(**value)
        else:
            function(value)
        return
    if name.endswith("="):
        setattr(target, name[:-1], value)
        return
    values = vars(target)
    current: Any = values.get(name)
    if merge and type(current) is types.MappingProxyType:
        for kind, function in value.items():
            target.register(kind, function)
    elif merge and current is not None:
        (current.extend if isinstance(current, list) else current.update)(value)
    elif type(value) in _FILLED_IN_PLACE and type(current) is type(value):
        current.clear()  # in place: other modules may have imported it by name
        (current.extend if isinstance(current, list) else current.update)(value)
    elif _is_same_kind_of_state(current, value):
        if type(value) is np.ndarray:
            current[...] = value
        else:
            vars(current).update(vars(value))
    elif isinstance(target, type):
        type.__setattr__(target, name, value)
    else:
        if not owner:
            _originals.setdefault((module, name), current)
        values[name] = value


def original(module: str, name: str) -> Any:
    """What the library had under this name before the script replaced it."""
    return _originals.get((module, name)) or getattr(importlib.import_module(module), name)
