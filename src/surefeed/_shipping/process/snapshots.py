"""What a library's module holds, in a form that two processes can compare.

Finalizers and other threads change a library's containers at any moment, so each is copied before
it is looped over. `copy()` and `list(d)` can't be interrupted; `list(d.items())` allocates, and can.
"""

import collections
import contextlib
import functools
import re
import types
from typing import Any

import numpy as np

from surefeed._introspection.objects import MAX_PLAIN_DEPTH, is_atom, is_plain, is_python_class
from surefeed._introspection.origins import namespace_of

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
_SETTINGS_OBJECT = re.compile(r"config|cfg|settings|options|flags|registry", re.I)
_PRIVATE_TABLES = re.compile(r"regist|resolvers|_global_config|^_FORMAT_TYPES", re.I)
_FILLS_A_TABLE = ("set_", "register", "add_", "bind_", "configure")
_TABLE_TYPES = (dict, list, set, collections.OrderedDict, types.MappingProxyType)
_SINGLE_DISPATCH = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]
_MAX_ENTRIES = 5000
_MAX_PRINTED_ARRAY_BYTES = 1024
CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)


@functools.cache
def is_watched(name: str) -> bool:
    return name in PATCHED_ONLY or not _UNWATCHED.match(name)


def fingerprint(value: Any) -> Any:
    """Equal in two processes if the value is, as far as can be told cheaply."""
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

    def __init__(self, live: Any, filled: Any = ()) -> None:
        """`filled` names the private tables that the library's public functions fill."""
        values = live.copy() if type(live) is types.MappingProxyType else dict(live)
        named = {k: v for k, v in values.items() if type(k) is str and (k[:2] != "__" or callable(v))}
        tables = {
            name: _copy(value, MAX_PLAIN_DEPTH if is_plain(value) else 2)
            for name, value in named.items()
            if type(value) in _TABLE_TYPES and _is_table(name, value, values, filled)
        }
        self.values = named | tables
        self.fingerprints = {
            k: _fingerprint_of_table(v) if k in tables else fingerprint(v) for k, v in self.values.items()
        }
        self.live, self.copies = [live, *(named[name] for name in tables)], [values, *tables.values()]


def _is_table(name: str, value: Any, beside: dict[str, Any], filled: Any) -> bool:
    if type(value) is types.MappingProxyType:
        return name == "registry" and "dispatch" in beside
    if len(value) > _MAX_ENTRIES or name.startswith("__") or "cache" in name.lower():
        return False
    return not name.startswith("_") or name in filled or bool(_PRIVATE_TABLES.search(name))


def take(module: Any) -> dict[str, Snapshot]:
    """By owner: "" for the module itself, or the name of a class, settings object or generic function in it."""
    live = namespace_of(module)
    home, found, filled = live.get("__name__"), {}, set()
    for name, value in live.copy().items():
        kind = type(value)
        if type(name) is not str:
            continue
        if kind is types.FunctionType:
            if name.startswith(_FILLS_A_TABLE) and value.__globals__ is live:
                filled.update(value.__code__.co_names)
            elif value.__code__ is _SINGLE_DISPATCH and value.__module__ == home:
                found[name] = Snapshot(vars(value))
        elif issubclass(kind, type):
            if is_python_class(value) and vars(value).get("__module__") == home and value.__name__ == name:
                found[name] = Snapshot(vars(value))
        elif kind.__module__ != "builtins" and not issubclass(kind, types.ModuleType) and _SETTINGS_OBJECT.search(name):
            with contextlib.suppress(AttributeError):
                found[name] = Snapshot(object.__getattribute__(value, "__dict__"))
    return {"": Snapshot(live, filled), **found}
