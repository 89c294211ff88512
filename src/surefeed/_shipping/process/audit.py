"""Account for every difference between a fresh import and a package that surefeed knows nothing about.

Data is carried. What belongs to one process (threads, connections, locks, addresses), and what a package
builds for itself on first use, is left for the worker to make anew. Anything else is named in a warning.
"""

import array
import collections
import enum
import pickle
import re
import sys
import types
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._base.integrations import Setting
from surefeed._batches import collate
from surefeed._introspection import origins
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import CONTAINERS, attributes_of, is_atom, is_plain, slots_of
from surefeed._pickling import direct
from surefeed._shipping.process import changes, snapshots
from surefeed._shipping.process.changes import Place

DEEP = "#deep"  # the owner under which a description holds these digests
_DEPTH, _MAX_PARTS = 8, 500_000
_OF_ONE_PROCESS = re.compile(
    r"(_?thread(ing)?|_?queue|_?socket|ssl|asyncio|concurrent|multiprocessing|subprocess|logging|_?io|_?ctypes"
    r"|_?weakref\w*|_contextvars|select(ors)?|tempfile)(\.|$)"
)
_FLAG = re.compile(r"init|start|running|loaded|ready|setup|registered|connected", re.I)
_DATA, _CODE, _PROCESS = range(3)


class Digest(NamedTuple):
    value: int
    holds: int  # the worst of _DATA, _CODE and _PROCESS


def is_unfamiliar(module: str) -> bool:
    package = module.partition(".")[0]
    is_known = package in sys.stdlib_module_names or package in ("numpy", "torch") or package in integrations.table()
    return not is_known and not package.startswith("_") and snapshots.is_watched(module)


class _Digester:
    def __init__(self) -> None:
        self._room, self.holds = _MAX_PARTS, _DATA

    def of(self, value: Any, depth: int = _DEPTH) -> int:
        kind = type(value)
        self._room -= 1
        if is_atom(value) or (kind not in CONTAINERS and is_plain(value)):
            self.holds = _PROCESS if changes.holds_address(value) else self.holds
            return zlib.crc32(ascii(value).encode())
        if kind is torch.Tensor and collate.is_ordinary(value):
            return zlib.crc32(value.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return zlib.crc32(value.tobytes(), zlib.crc32(repr((value.shape, value.dtype)).encode()))
        if any(_OF_ONE_PROCESS.match(str(base.__module__)) for base in kind.__mro__):
            self.holds = _PROCESS
        elif depth and self._room > 0 and (parts := _parts(value)) is not None:
            digests = [self.of(part, depth - 1) for part in parts]
            return zlib.crc32(array.array("L", digests if issubclass(kind, (list, tuple)) else sorted(digests)))
        self.holds = max(self.holds, _CODE)
        return zlib.crc32(ascii(snapshots.fingerprint(value) if callable(value) else kind.__name__).encode())


def _parts(value: Any) -> list[Any] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.items(dict.copy(value)))
    if kind in (*CONTAINERS, collections.deque) or issubclass(kind, tuple):
        return list(value)
    if kind is types.SimpleNamespace or (not callable(value) and kind is not object and direct.can_copy(kind)):
        return [*attributes_of(value).copy().items(), *((n, getattr(value, n, None)) for n in slots_of(kind))]
    return None


def _values(module: str) -> Iterator[tuple[Place, Any]]:
    for name, value in origins.namespace_of(sys.modules.get(module)).copy().items():
        kind = type(value)
        if type(name) is not str or name.startswith("__") or issubclass(kind, types.ModuleType):
            continue
        if not issubclass(kind, snapshots.CODE_TYPES):
            yield Place(module, "", name), value
        elif isinstance(value, type) and vars(value).get("__module__") == module and value.__name__ == name:
            members = [(key, each) for key, each in vars(value).copy().items() if not key.startswith(("__", "_abc_"))]
            for key, each in members if not issubclass(value, enum.Enum) else ():
                if not hasattr(type(each), "__get__"):
                    yield Place(module, name, key), each


def _digest(value: Any) -> Digest:
    digester = _Digester()
    return Digest(digester.of(value), digester.holds)


def digests(module: str) -> dict[tuple[str, str], int]:
    return {(place.owner, place.name): _digest(value).value for place, value in _values(module)}


def _packages_in(namespace: dict[str, Any]) -> set[str]:
    def home(value: Any) -> object:
        if issubclass(type(value), (type, types.FunctionType)):
            return value.__module__
        return origins.namespace_of(value).get("__name__") or type(value).__module__

    return {str(home(value)).partition(".")[0] for value in namespace.copy().values()}


def _within_reach(described: Collection[str], named: set[str]) -> dict[str, list[str]]:
    """By package, the modules that the script can have set up: those that it names, and those that they do."""
    modules: dict[str, list[str]] = {}
    for name in filter(is_unfamiliar, described):
        modules.setdefault(name.partition(".")[0], []).append(name)
    packages = {name.partition(".")[0] for name in named}
    for name in origins.loaded_modules().own if modules else ():
        packages |= _packages_in(origins.namespace_of(sys.modules.get(name)))
    for name in [name for package in packages & modules.keys() for name in modules[package]]:
        packages |= _packages_in(origins.namespace_of(sys.modules.get(name)))
    return {package: modules[package] for package in sorted(packages & modules.keys())}


def _is_compiled(modules: list[str]) -> bool:
    spaces = [origins.namespace_of(sys.modules.get(name)) for name in modules]
    return any(
        str(space.get("__file__")).endswith((".so", ".dylib")) or {"ctypes", "cffi"} & _packages_in(space)
        for space in spaces
    )


def _has_public_setter(place: Place, *, with_arguments: bool) -> bool:
    return any(
        type(function) is types.FunctionType
        and not name.startswith("_")
        and (function.__code__.co_argcount or function.__code__.co_kwonlyargcount or not with_arguments)
        and place.name in facts_of(function.__code__).stored_globals
        for name, function in origins.namespace_of(sys.modules.get(place.module)).copy().items()
    )


def account(described: dict[str, bytes], named: set[str], carried: list[Setting]) -> tuple[list[Setting], list[str]]:
    """What else is to travel, and warnings of what can't. `named` are the modules that shipped code names."""
    done = {Place(each.module, each.owner, each.name) for each in carried if not each.merge}
    settings, lost = [], []
    for modules in _within_reach(described, named).values():
        found = []
        for module in modules:
            fresh = pickle.loads(described[module]).get(DEEP)
            for place, value in _values(module) if fresh is not None else ():
                digest = _digest(value)
                if digest.value != fresh.get((place.owner, place.name)) and place not in done:
                    found.append((place, value, _PROCESS if place.name.lower().endswith("pid") else digest.holds))
        has_resources, is_compiled = any(holds == _PROCESS for *_, holds in found), found and _is_compiled(modules)
        for place, value, holds in found:
            is_flag = type(value) in (bool, int) and value == 1 and _FLAG.search(place.name)
            is_flag = is_flag or (value is True and is_compiled and place.name.startswith("_"))
            if is_flag and (has_resources or is_compiled):  # it stands for something that a worker does not have
                if is_compiled and _has_public_setter(place, with_arguments=True):
                    lost.append(place)
            elif holds == _DATA or (holds == _CODE and not is_compiled):
                settings.append(place.set_to(value, holds_code=True))
            elif holds == _CODE and _has_public_setter(place, with_arguments=True):
                lost.append(place)
    return settings, [caution(place) for place in lost]


def caution(place: Place | Setting) -> str:
    name = ".".join(filter(None, (place.module, place.owner, place.name)))
    return (
        f"{name} has been set in the training process, and can't be carried to fresh workers, so they may give other "
        'data. Set it up again in worker_init_fn, or pass multiprocessing_context="fork".'
    )
