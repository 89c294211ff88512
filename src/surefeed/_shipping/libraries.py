"""What the script has changed in libraries: flags, replaced functions, entries in registries.

A process that has freshly imported a module describes it. The training process compares its own
copy with that, and ships the differences that are the user's doing. A library's private state is
left alone, since a flag such as `_initialized` is true only of the process that set it.

Finalizers and other threads change a library's containers at any moment, so each is copied before
it is looped over. `copy()` and `list(d)` can't be interrupted; `list(d.items())` allocates, and can.
"""

import collections
import contextlib
import functools
import importlib
import operator
import pickle
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import hidden, origins
from .bytecode import facts_of
from .origins import namespace_of
from .steps import Call, is_atom, is_plain

# Modules whose globals are the state of one process, or that `settings` carries in its own way.
_UNWATCHED = re.compile(
    r"(sys|__main__|__mp_main__|surefeed|cloudpickle|threading|multiprocessing|logging|warnings|importlib|site"
    r"|signal|linecache|typing|typing_extensions|enum|abc|encodings|_?pytest|_frozen\w+|sympy|mpmath|setuptools"
    r"|_cython_\w*|_distutils_hack|sitecustomize|unittest|psutil|ctypes|asyncio|concurrent|sysconfig|_sysconfig\w*"
    r"|posix|nt|tokenize|inspect|weakref)(\.|$)"
    r"|torch\.(_|(ao|fx|cuda|xpu|mtia|mps|distributed|export|jit|onnx|optim|package|testing|profiler|library"
    r"|compiler|quantization|backends|autograd|nn\.(quantized|intrinsic|qat|parallel|quantizable))(\.|$))|torchgen"
    r"|numpy\.(_|.*\._|f2py|ma\.core)"
)
_STATE_WORDS = re.compile(r"init(ed|ialized)|pid$|started|running|loaded|counter|_count$|^last_|^next_|_?cache$", re.I)
_SETTER = re.compile(r"(set|enable|disable|use|configure)(_|[A-Z]|$)")
_SETTINGS_OBJECT = re.compile(r"config|cfg|settings|options|flags|registry", re.I)
# Tables that libraries fill with each other's code, and that work only whole.
_REGISTRIES = re.compile(
    r"PIL\.Image:(OPEN|SAVE|SAVE_ALL|DECODERS|ENCODERS)|fsspec\.registry:_registry|numcodecs\.registry:codec_registry"
    r"|torch\.utils\.data\._utils\.collate:default_collate_fn_map|fsspec\.implementations\.memory:store"
)
_PRIVATE_TABLES = re.compile(r"regist|resolvers|_global_config|^_FORMAT_TYPES", re.I)
_CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)
_MAX_ENTRIES = 5000
_ABSENT = ("absent",)

_originals: dict[tuple[str, str], Any] = {}


class Change(NamedTuple):
    module: str
    owner: str  # a class or settings object in the module, or "" for the module itself
    name: str
    value: Any
    merge: bool = False  # the value is entries to add to a table
    holds_code: bool = False  # it must travel in the dataset's own dump

    def step(self) -> Call:
        return Call(_apply, *self[:5])


@functools.cache
def is_watched(name: str) -> bool:
    return not _UNWATCHED.match(name)


def _owners(module: Any) -> Iterator[tuple[str, Any]]:
    values = namespace_of(module)
    home = values.get("__name__")
    yield "", values
    for name, value in values.copy().items():
        kind = type(value)
        if issubclass(kind, type):
            if value.__flags__ & (3 << 8) == 2 << 8 and vars(value).get("__module__") == home:  # mutable
                yield name, vars(value)
        elif kind.__module__ != "builtins" and not issubclass(kind, types.ModuleType) and _SETTINGS_OBJECT.search(name):
            with contextlib.suppress(AttributeError):
                yield name, object.__getattribute__(value, "__dict__")


def _is_table(name: str, value: Any) -> bool:
    if type(value) not in (dict, list, set, collections.OrderedDict) or len(value) > _MAX_ENTRIES:
        return False
    if name.startswith("__") or "cache" in name.lower():
        return False
    return not name.startswith("_") or bool(_PRIVATE_TABLES.search(name))


def _copy_of_plain(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _copy_of_plain(item) for key, item in value.copy().items()}
    if kind in (list, tuple):
        return kind(map(_copy_of_plain, value[:]))
    return value.copy() if kind is set else value


class _Snapshot:
    """What one owner holds at one moment. `copies` equals `live` for as long as nothing changes."""

    def __init__(self, live: Any) -> None:
        values = live.copy() if type(live) is types.MappingProxyType else dict(live)
        named = {k: v for k, v in values.items() if type(k) is str and (k[:2] != "__" or callable(v))}
        tables = {k: _copy_of_plain(v) if is_plain(v) else v.copy() for k, v in named.items() if _is_table(k, v)}
        self.values = named | tables
        self.prints = {k: _print_table(v) if k in tables else _print(v) for k, v in self.values.items()}
        self.live, self.copies = [live, *(named[name] for name in tables)], [values, *tables.values()]


def _print(value: Any) -> Any:
    """Equal in two processes if the value is, as far as can be told cheaply."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__.co_filename, value.__code__.co_firstlineno
    if is_atom(value):
        return value if kind is str or value is None else (kind.__name__, repr(value))
    if issubclass(kind, _CODE_TYPES):
        return "code", str(value.__module__), value.__qualname__
    if kind in (staticmethod, classmethod, property):
        return _print(value.fget if kind is property else value.__func__)
    if is_plain(value):
        return "plain", _canonical(value)
    return (kind.__name__,)


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return repr(sorted((_canonical(key), _canonical(item)) for key, item in value.copy().items()))
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(_canonical, value.copy())))
    return repr([*map(_canonical, value)] if type(value) in (list, tuple) else value)


def _print_table(table: Any) -> dict[Any, Any]:
    pairs = table.items() if isinstance(table, dict) else [(item, None) for item in table]
    return {_print(key): _print(item) for key, item in pairs}


def describe(names: Any) -> dict[str, bytes]:
    """Descriptions of the loaded modules among `names`."""
    found = {}
    for name in names:
        owners = _owners(sys.modules.get(name)) if is_watched(name) else ()
        try:
            found[name] = pickle.dumps({owner: _Snapshot(values).prints for owner, values in owners})
        except Exception:
            found[name] = pickle.dumps({})
    return found


def _has_setter(module: Any, name: str) -> bool:
    return any(
        type(value) is types.FunctionType and _SETTER.match(key) and name in facts_of(value.__code__).stored_globals
        for key, value in namespace_of(module).copy().items()
    )


def _table_change(where: tuple[str, str, str], table: Any, fresh: Any) -> Change | None:
    if is_plain(table) and type(table) is not collections.OrderedDict:
        return None if _STATE_WORDS.search(where[2]) else Change(*where, table)
    fresh = fresh if isinstance(fresh, dict) else {}
    whole = _REGISTRIES.fullmatch(f"{where[0]}:{where[2]}")
    if not isinstance(table, dict):
        added: Any = [item for item in table if _print(item) not in fresh and origins.holds_own_code(item)]
    else:
        added = {
            key: item
            for key, item in table.items()
            if fresh.get(_print(key), _ABSENT) != _print(item)
            and (whole or origins.holds_own_code(item) or (is_plain(key) and is_plain(item)))
        }
    return Change(*where, added, merge=True, holds_code=not is_plain(added)) if added else None


def _change(where: tuple[str, str, str], value: Any, fresh: Any, described: Any) -> Change | None:
    module, owner, name = where
    if _is_table(name, value):
        return _table_change(where, value, fresh)
    public, kind = not name.startswith("_"), type(value)
    if is_plain(value):
        if module == "builtins" or (_STATE_WORDS.search(name) and not isinstance(value, str)):
            return None
        wanted = public or (not owner and _has_setter(sys.modules[module], name))
        return Change(*where, value) if wanted else None
    was_code = isinstance(fresh, tuple) and (fresh[0] == "code" or isinstance(fresh[-1], int))
    if origins.holds_own_code(value):
        wanted = (public or was_code or callable(value)) and (module != "builtins" or was_code)
        return Change(*where, value, holds_code=True) if wanted else None
    if was_code and (kind in (functools.partial, functools.partialmethod) or kind.__module__ == "unittest.mock"):
        return Change(*where, value, holds_code=True)
    if issubclass(kind, _CODE_TYPES) and (public or was_code) and origins.is_importable(value):
        home = value.__module__
        if not home.startswith("surefeed") and home in described and (was_code or not (owner or home == module)):
            return Change(*where, value)
    return None


class _Watch:
    """A snapshot of one module. Its changes are worked out again only when it differs from that."""

    def __init__(self, name: str, module: Any) -> None:
        self._name = name
        self._changes: list[Change] | None = None
        self._owners = {owner: _Snapshot(values) for owner, values in _owners(module)}
        self._live = [part for snapshot in self._owners.values() for part in snapshot.live]
        self._copies = [part for snapshot in self._owners.values() for part in snapshot.copies]

    def changes(self, described: dict[str, bytes]) -> list[Change]:
        if self._changes is None:
            fresh, found = pickle.loads(described[self._name]), []
            for owner, snapshot in self._owners.items():
                values, now = snapshot.values, snapshot.prints
                then = fresh.get(owner, now)
                for key in [key for key in now if now[key] != then.get(key, _ABSENT)] if now != then else ():
                    found.append(_change((self._name, owner, key), values[key], then.get(key, _ABSENT), described))
            self._changes, self._owners = [*filter(None, found)], {}
        return self._changes

    def is_current(self) -> bool:
        try:
            return all(map(operator.eq, self._live, self._copies))
        except Exception:  # a changed value, such as an array, that won't compare
            return False


class Baseline:
    """The descriptions of freshly imported modules, and today's differences from them."""

    def __init__(self) -> None:
        self.descriptions: dict[str, bytes] = {}
        self._watches: dict[str, _Watch] = {}

    def _watch(self, name: str) -> _Watch | None:
        watch = self._watches.get(name)
        if watch is None or not watch.is_current():
            module = sys.modules.get(name)
            if not namespace_of(module) or not is_watched(name):
                return None
            watch = self._watches[name] = _Watch(name, module)
        return watch

    def prepare(self, libraries: set[str]) -> Iterator[None]:
        """Take snapshots of these libraries, one at each step, while their descriptions are awaited."""
        wanted = {name.partition(".")[0] for name in libraries} | sys.stdlib_module_names
        for name in list(sys.modules):
            if name not in self._watches and name.partition(".")[0] in wanted and self._watch(name):
                yield

    def changes(self) -> list[Change]:
        found = []
        for name in list(self.descriptions):
            if watch := self._watch(name):
                found += watch.changes(self.descriptions)
        for name, read in hidden.READERS.items():
            if name in self.descriptions and (module := sys.modules.get(name)):
                found += [Change(name, "", *change) for change in read(module)]
        return found


def _apply(module: str, owner: str, name: str, value: Any, merge: bool) -> None:
    target = importlib.import_module(module)
    if name.endswith("()"):
        getattr(target, name[:-2])(value)
        return
    target = getattr(target, owner) if owner else target
    values = vars(target)
    current: Any = values.get(name)
    if merge and current is not None:
        (current.extend if isinstance(current, list) else current.update)(value)
    elif type(value) in (dict, list, set) and type(current) is type(value):
        current.clear()  # in place: other modules may have imported it by name
        (current.extend if isinstance(current, list) else current.update)(value)
    elif isinstance(target, type):
        type.__setattr__(target, name, value)
    else:
        if not owner:
            _originals.setdefault((module, name), current)
        values[name] = value


def original(module: str, name: str) -> Any:
    """What the library had under this name before the script replaced it."""
    return _originals.get((module, name)) or getattr(importlib.import_module(module), name)
