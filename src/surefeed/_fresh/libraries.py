"""What the script has changed in libraries: flags, replaced functions, entries in registries.

A process that has freshly imported a module describes it, and the training process compares its own
copy with that.
"""

import collections
import contextlib
import enum
import functools
import importlib
import itertools
import operator
import pickle
import re
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, memory
from surefeed._base.errors import CannotShip
from surefeed._base.integrations import Setting
from surefeed._fresh.rebuild import Call
from surefeed._objects import origins, pickler
from surefeed._objects.origins import namespace_of
from surefeed._objects.parts import (
    CONTAINERS,
    MAX_PLAIN_DEPTH,
    attributes_of,
    is_atom,
    is_plain,
    is_python_class,
    is_resource,
)
from surefeed._objects.pickler import summarize
from surefeed._objects.reach import steps_of

# What a library's module holds, in a form that two processes can compare.
#
# Finalizers and other threads change a library's containers at any moment, so each is copied before it is looped
# over. `copy()` and `list(d)` can't be interrupted; `list(d.items())` allocates, and can.

# Modules whose globals are the state of one process, or that `settings` carries in its own way.
_UNWATCHED = re.compile(
    r"(sys|__main__|__mp_main__|surefeed|cloudpickle|threading|multiprocessing|logging|warnings|importlib|site"
    r"|signal|linecache|typing|typing_extensions|enum|abc|encodings|_?pytest|_frozen\w+|sympy|mpmath|setuptools"
    r"|_cython_\w*|_distutils_hack|sitecustomize|unittest|psutil|ctypes|asyncio|concurrent|sysconfig|_sysconfig[\w-]*"
    r"|posix|nt|tokenize|inspect|weakref|gc)(\.|$)"
    r"|torch\.(_|(ao|fx|cuda|xpu|mtia|mps|distributed|export|jit|onnx|optim|package|testing|profiler|library"
    r"|compiler|quantization|backends|autograd|nn\.(quantized|intrinsic|qat|parallel|quantizable))(\.|$))|torchgen"
    r"|numpy\.(_|.*\._|f2py|ma\.core)"
)
# Of these, only the functions and classes are watched, which scripts often replace.
PATCHED_ONLY = frozenset(("logging", "warnings", "inspect", "torch._utils", "torch.cuda"))
_TABLE_TYPES = (dict, list, set, collections.OrderedDict, types.MappingProxyType)
_SINGLE_DISPATCH = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]
_MAX_ENTRIES = 5000
_MAX_PRINTED_ARRAY_BYTES = 1024
CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)


@functools.cache
def is_watched(name: str) -> bool:
    return name in PATCHED_ONLY or not _UNWATCHED.match(name)


def fingerprint(value: Any) -> Any:
    """Return something that is equal in two processes if the value is, as far as can be told cheaply."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__.co_filename, value.__code__.co_firstlineno
    if is_atom(value):
        return value if kind is str or value is None else (kind.__name__, repr(value))
    if issubclass(kind, CODE_TYPES):
        return "code", str(value.__module__), value.__qualname__
    if kind in (staticmethod, classmethod, property):
        return fingerprint(value.fget if kind is property else value.__func__)
    if is_plain(value):
        return "plain", _canonical(value)
    if kind is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _MAX_PRINTED_ARRAY_BYTES:
        return "array", value.tobytes()
    return (kind.__name__, str(len(value))) if kind in _TABLE_TYPES else (kind.__name__,)


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return repr(sorted((_canonical(key), _canonical(item)) for key, item in value.copy().items()))
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(_canonical, value.copy())))
    return repr([*map(_canonical, value)] if type(value) in (list, tuple) else value)


def _fingerprint_of_table(table: Any) -> dict[Any, Any]:
    pairs = table.items() if isinstance(table, dict) else [(item, None) for item in table]
    return {fingerprint(key): fingerprint(item) for key, item in pairs}


def _copy(value: Any, depth: int) -> Any:
    kind = type(value)
    if not depth or kind not in (*_TABLE_TYPES, tuple) or len(value) > _MAX_ENTRIES:
        return value
    if kind is tuple or kind is list:
        return kind([_copy(item, depth - 1) for item in value[:]])
    copy = value.copy()
    return {key: _copy(item, depth - 1) for key, item in copy.items()} if type(copy) is dict else copy


class Snapshot:
    """What one owner holds at one moment. `copies` equals `live` for as long as nothing changes.

    The fingerprint of a table is a dict, with a fingerprint for each entry.
    """

    def __init__(self, live: Any) -> None:
        values = live.copy() if type(live) is types.MappingProxyType else dict(live)
        named = {k: v for k, v in values.items() if type(k) is str and (k[:2] != "__" or callable(v))}
        tables = {
            name: _copy(value, MAX_PLAIN_DEPTH if is_plain(value) else 2)
            for name, value in named.items()
            if type(value) in _TABLE_TYPES and len(value) <= _MAX_ENTRIES
        }
        self.values = named | tables
        self.fingerprints = {
            k: _fingerprint_of_table(v) if k in tables else fingerprint(v) for k, v in self.values.items()
        }
        self.live, self.copies = [live, *(named[name] for name in tables)], [values, *tables.values()]


def take_snapshot(module: Any) -> dict[str, Snapshot]:
    """Return a module's snapshot under "", and those of its classes, objects and generic functions by name."""
    live = namespace_of(module)
    home, found = live.get("__name__"), {}
    for name, value in live.copy().items():
        kind = type(value)
        if type(name) is not str:
            continue
        if kind is types.FunctionType:
            if value.__code__ is _SINGLE_DISPATCH and value.__module__ == home:
                found[name] = Snapshot(vars(value))
        elif issubclass(kind, type):
            if is_python_class(value) and vars(value).get("__module__") == home and value.__name__ == name:
                found[name] = Snapshot(vars(value))
        elif _may_hold_settings(value) and (not name.startswith("_") or _public_code(str(home), naming=name)):
            found[name] = Snapshot(attributes_of(value))
    return {"": Snapshot(live), **found}


def _may_hold_settings(thing: Any) -> bool:
    """Say whether this is a plain holder of attributes, and no module, callable or handle."""
    kind = type(thing)
    if callable(thing) or issubclass(kind, (types.ModuleType, enum.Enum)) or not attributes_of(thing):
        return False
    return not is_resource(kind)


# Which differences from a freshly imported library are the script's doing, and how a worker takes them on.
#
# A public value travels, as a fork would have it. A private one may be true only of the process that set it, as a flag
# such as `_initialized` is. So it travels only if it holds the user's code, or if the library has a public way to set
# it. Addresses stay behind.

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
    """Say whether a table must travel whole, because libraries fill it with each other's code."""
    name = f"{place.module}:{place.name}"
    return name == _COLLATE_TABLE or any(name in library.whole_tables for library in integrations.loaded_with_storage())


def holds_address(value: Any) -> bool:
    """Say whether a plain value holds an address, which would point at something else in another process."""
    if type(value) in CONTAINERS:
        return any(map(holds_address, [*value, *value.values()] if type(value) is dict else [*value]))
    return type(value) is int and 1 << 32 <= value < 1 << 57 and memory.is_mapped(value)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_portable(item: Any, place: Place) -> bool:
    """Say whether an item is plain data or this library's code. Other libraries add theirs on import."""
    if issubclass(type(item), CODE_TYPES):
        return _package(item.__module__) == _package(place.module) and origins.is_importable(item)
    return is_plain(item) and not holds_address(item)


def _entries_added(place: Place, table: Any, fresh: Any) -> Iterator[Setting]:
    if not isinstance(table, dict):
        if items := [item for item in table if fingerprint(item) not in fresh and origins.holds_own_code(item)]:
            yield place.set_to(items, merge=True, holds_code=True)
        return
    whole, is_open, added = _works_only_whole(place), _is_open_table(place), {}
    for key, item in table.items():
        if fresh.get(fingerprint(key), ABSENT) == fingerprint(item):
            continue
        if whole or (origins.holds_own_code(item) and (is_open or callable(item))):
            added[key] = item
        elif not is_open:
            continue
        elif issubclass(type(key), type) and origins.is_own_class(key):
            yield place.set_to({key: item}, merge=True, holds_code=True, needs=key)
        elif origins.leads_to_own_code(item):
            added[key] = item
        elif _is_portable(key, place) and _is_portable(item, place) and (fingerprint(key) in fresh or is_plain(item)):
            added[key] = item  # new entries of the library's own code come from its lazy imports
    if added:
        yield place.set_to(added, merge=True, holds_code=not is_plain(added))


def _table_changes(place: Place, table: Any, fresh: Any) -> list[Setting]:
    if is_plain(table):
        return [place.set_to(table)] if _is_open_table(place) and not holds_address(table) else []
    if isinstance(fresh, dict):
        return list(_entries_added(place, table, fresh))
    if not _is_open_table(place):
        return []
    # A new table goes whole or not at all: it may hide a base class's, of which it began as a copy.
    parts = [*table, *table.values()] if isinstance(table, dict) else table
    if any(map(origins.leads_to_own_code, parts)) or all(_is_portable(part, place) for part in parts):
        return [place.set_to(table, holds_code=True)]
    is_public_global = not place.owner and not place.name.startswith("_")
    return [place.set_to(table, holds_code=True, needs=place.name)] if is_public_global else []


def _public_code(module: str, *, naming: str) -> list[types.CodeType]:
    """Return the code of a module's public functions that use this name."""
    values = namespace_of(sys.modules.get(module))
    functions = [value for name, value in values.copy().items() if type(value) is types.FunctionType and name[0] != "_"]
    return [each.__code__ for each in functions if each.__globals__ is values and naming in each.__code__.co_names]


def _is_open_table(place: Place) -> bool:
    """Say whether the script can get at a table: by its name, or through a public function that takes arguments."""
    if not place.name.startswith("_") or _works_only_whole(place):
        return True
    return any(code.co_argcount for code in _public_code(place.module, naming=place.name))


def _is_open_value(place: Place) -> bool:
    """Say whether the script can set a value: by its name, through a property, or through a public function."""
    module, owner, name = place
    if not name.startswith("_"):
        return True
    if owner:
        front = getattr(type(namespace_of(sys.modules.get(module)).get(owner)), name[1:], None)
        return isinstance(front, property) and front.fset is not None
    return any(_is_setter(code, name) for code in _public_code(module, naming=name))


def _is_private_state(place: Place, value: Any) -> bool:
    """Say whether this is an attribute of a private object that no public function sets or hands out."""
    module, owner, name = place
    if not owner.startswith("_") or callable(namespace_of(sys.modules.get(module)).get(owner)):
        return False
    for code in _public_code(module, naming=owner):
        pairs = itertools.pairwise(steps_of(code))
        hands_out = any(first.argval == owner and second.opname == "RETURN_VALUE" for first, second in pairs)
        fills_table = code.co_argcount and name in code.co_names and type(value) in _TABLE_TYPES
        if hands_out or fills_table or "setattr" in code.co_names or _is_setter(code, name):
            return False
    return not origins.leads_to_own_code(value)


def _is_setter(code: types.CodeType, name: str) -> bool:
    """Say whether a function computes this global or attribute from a local variable, or sets it and calls nothing."""
    steps, reads_local = steps_of(code), False
    calls_nothing = not any("CALL" in step.opname or "IMPORT" in step.opname for step in steps)
    for step in steps:
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") and step.argval == name and (reads_local or calls_nothing):
            return True
        ends_statement = step.opname.startswith(("STORE", "POP"))
        reads_local = "LOAD_FAST" in step.opname or (reads_local and not ends_statement)
    return False


def _may_be_the_scripts(place: Place, value: Any, fresh: Any) -> bool:
    """Say whether the script may have put a library's object here. Libraries fill places of their own too."""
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
    """Say whether a value is a notebook kernel's stand-in, such as for `input`. It would bring the kernel along."""
    owner = value.__self__ if type(value) is types.MethodType else value
    makers = (
        [owner.__module__] if type(owner) is types.FunctionType else [each.__module__ for each in type(owner).__mro__]
    )
    return any(_package(str(maker)) in ("ipykernel", "IPython") for maker in makers)


def judge(place: Place, value: Any, current: Any, fresh: Any, described: Container[str]) -> list[Setting]:
    """Return the changed settings to send to workers, for a value that differs from a fresh import's."""
    if _is_of_a_kernel(value) or _is_private_state(place, value):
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
        travels = module != "builtins" and _is_open_value(place) and not holds_address(value)
        return [place.set_to(value)] if travels else []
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
    """Say whether the value can be written into the object that is there, which other code may hold."""
    kind = type(value)
    if type(current) is not kind:
        return False
    if kind is np.ndarray:
        return bool((current.shape, current.dtype) == (value.shape, value.dtype) and current.flags.writeable)
    is_instance = kind is types.SimpleNamespace or (kind.__dictoffset__ and pickler.can_copy_directly(kind))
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
    """Return what the library had under this name before the script replaced it."""
    return _originals.get((module, name)) or getattr(importlib.import_module(module), name)


# Settings of Python and torch that a comparison of globals can't see, or would leave alone as private.

Found = Iterator[Setting]


def _safe_globals(serialization: Any) -> Found:
    allowed: list[Any] = getattr(serialization, "get_safe_globals", list)()
    common = ("numpy", "argparse", "pathlib", "collections", "types")  # other libraries add their own at import
    if added := [e for e in allowed if origins.holds_own_code(e) or getattr(e, "__module__", "").startswith(common)]:
        yield Setting("torch.serialization", "", "add_safe_globals()", added, holds_code=True)


def _url_opener(request: Any) -> Found:
    """`urlopen` installs a plain opener by itself; only one with a say of the user's travels."""
    opener = request._opener
    if opener is not None:
        usual = ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError", "HTTPRedirect", "FTP", "File", "Data")
        names = {type(handler).__name__ for handler in opener.handlers} - {"HTTPErrorProcessor"}
        proxies = [handler.proxies for handler in opener.handlers if hasattr(handler, "proxies")]
        is_plain = names <= {f"{name}Handler" for name in usual} and proxies in ([], [request.getproxies()])
        if not is_plain:
            yield Setting("urllib.request", "", "install_opener()", opener, holds_code=True)
        elif opener.addheaders != request.OpenerDirector().addheaders:
            yield Setting("urllib.request", "", "install_opener()", Call(_opener_with, opener.addheaders))


def _opener_with(headers: list[tuple[str, str]]) -> Any:
    import urllib.request

    opener = urllib.request.build_opener()
    opener.addheaders = headers
    return opener


def _import_hooks(system: Any) -> Found:
    for name in ("meta_path", "path_hooks"):
        if own := [hook for hook in getattr(system, name) if origins.holds_own_code(hook)]:
            yield Setting("sys", "", name, own, merge=True, holds_code=True)


def _alarm_handler(signal: Any) -> Found:
    """Yield the handler of SIGALRM, for a dataset that puts a time limit on its samples."""
    handler = signal.getsignal(signal.SIGALRM)
    for name in ("alarm", "setitimer") if origins.holds_own_code(handler) else ():
        keywords = {"signalnum": int(signal.SIGALRM), "handler": handler}
        yield Setting("signal", "", "signal()", keywords, merge=True, holds_code=True, needs=name)


_READERS: dict[str, Callable[[Any], Found]] = {
    "signal": _alarm_handler,
    "sys": _import_hooks,
    "torch.serialization": _safe_globals,
    "urllib.request": _url_opener,
}


def hidden_settings(modules: Container[str]) -> list[Setting]:
    """Return those of these modules."""
    found = [
        setting for name, reader in _READERS.items() if sys.modules.get(name) for setting in reader(sys.modules[name])
    ]
    found += [setting for library in integrations.loaded_with_storage() for setting in library.settings()]
    return [setting for setting in found if setting.module in modules]


# All changes that travel with one dataset.


class _Watch:
    """A snapshot of one module. Its changes are worked out again only when it differs from that."""

    def __init__(self, name: str, module: Any) -> None:
        self._name, self._module = name, module
        self._changes: list[Setting] | None = None
        self._owners = take_snapshot(module)
        self._live = [part for snapshot in self._owners.values() for part in snapshot.live]
        self._copies = [part for snapshot in self._owners.values() for part in snapshot.copies]

    def changes(self, described: dict[str, bytes]) -> list[Setting]:
        owners = self._owners  # first, as another thread that gets here drops them when it is done
        if self._changes is None:
            fresh, found = pickle.loads(described[self._name]), []
            for owner, snapshot in owners.items():
                now = snapshot.fingerprints
                then = fresh.get(owner, now)
                for key in [key for key in now if now[key] != then.get(key, ABSENT)] if now != then else ():
                    place = Place(self._name, owner, key)
                    found += judge(place, snapshot.values[key], now[key], then.get(key, ABSENT), described)
            self._changes, self._owners = found, {}
        return self._changes

    def is_current(self) -> bool:
        try:
            return sys.modules.get(self._name) is self._module and all(map(operator.eq, self._live, self._copies))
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
            if name not in self._watches and name.partition(".")[0] in wanted:
                with contextlib.suppress(Exception):  # `changes` will meet it again, if the module matters
                    self._watch(name)
                yield

    def changes(self) -> list[Setting]:
        """Raises CannotShip."""
        found: list[Setting] = []
        for name in list(self.descriptions):
            try:
                watch = self._watch(name)
                found += watch.changes(self.descriptions) if watch else ()
            except Exception as error:  # passed on, with the library's name
                raise CannotShip(f"the settings of {name} can't be read ({summarize(error):.300})") from None
        return found + hidden_settings(self.descriptions)
