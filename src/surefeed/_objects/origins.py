"""Whose code is it? The user's own travels by value; a library's is imported by name."""

import contextlib
import functools
import importlib.metadata
import json
import os
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any, NamedTuple

from surefeed._base import integrations
from surefeed._objects.parts import attributes_of, is_python_class

_ALWAYS_LIBRARIES = frozenset(("surefeed", "cloudpickle", "numpy", "torch"))  # even in an editable install
# Modules with no file, which compiled libraries register for their own use.
_MADE_BY_EXTENSIONS = ("_cython_", "cython_runtime", "swig_runtime_", "pybind11_", "_cffi_", "_openssl", "_cyutility")
# An editor's debugger lies outside site-packages, and patches the standard library.
_DEBUGGERS = ("debugpy", "pydevd", "pydev_", "_pydev")
_MAX_PARTS = 64
_module_dict = vars(types.ModuleType)["__dict__"].__get__  # asks nothing of a lazy module


def namespace_of(module: Any) -> dict[str, Any]:
    return _module_dict(module) if issubclass(type(module), types.ModuleType) else {}  # type: ignore[no-any-return]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(os.path.join(os.path.realpath(f), "") for f in (*folders, *site.getsitepackages()))


@functools.lru_cache(maxsize=1 << 14)
def _is_library_path(path: str) -> bool:
    if path.endswith((".so", ".pyd", ".dylib")):
        return True
    parts = path.split(os.sep)
    for at, part in reversed(list(enumerate(parts[:-1]))):
        if part in ("site-packages", "dist-packages"):
            return os.sep.join(parts[at + 1 :]) not in _installed_from_source(os.sep.join(parts[: at + 1]))
    return os.path.realpath(path).startswith(_library_folders())


@functools.cache
def _installed_from_source(folder: str) -> frozenset[str]:
    """Return the files, and their folders, of packages that came from a folder or a repository (PEP 610)."""
    found: set[str] = set()
    for file in Path(folder).glob("*.dist-info/direct_url.json"):
        package = importlib.metadata.Distribution.at(file.parent)
        with contextlib.suppress(OSError, ValueError):  # a damaged record leaves the package a library
            origin = json.loads(file.read_bytes())
            # conda's packages carry the folder that they were built in.
            if {"dir_info", "vcs_info"} & origin.keys() and (package.read_text("INSTALLER") or "").strip() != "conda":
                found.update(str(part) for path in package.files or () for part in (path, path.parent))
    return frozenset(found)


def _is_library_namespace(namespace: dict[str, Any]) -> bool:
    path = namespace.get("__file__")
    if isinstance(path, str):
        return _is_library_path(path)
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return True
    return any(_is_library_path(folder) for folder in namespace.get("__path__") or ())


def is_own_name(name: Any) -> bool:
    """Say whether the loaded module of this name is the user's."""
    if name == "__main__":
        return True
    if not isinstance(name, str) or not issubclass(type(sys.modules.get(name)), types.ModuleType):
        return False
    top = name.partition(".")[0]
    if (
        top in _ALWAYS_LIBRARIES
        or integrations.library_of(top).never_own
        or top.startswith(_MADE_BY_EXTENSIONS + _DEBUGGERS)
    ):
        return False
    return not any(_is_library_namespace(namespace_of(sys.modules.get(each))) for each in (top, name))


def library_name(namespace: dict[str, Any]) -> str | None:
    """Return the name to import these globals by, if they are a library's."""
    for name in (namespace.get("__name__"), getattr(namespace.get("__spec__"), "name", None)):
        if isinstance(name, str) and namespace_of(sys.modules.get(name)) is namespace:
            return None if is_own_name(name) else name
    return None


def lookup(module: Any, qualname: str) -> Any:
    try:
        return functools.reduce(getattr, qualname.split("."), sys.modules[module])
    except Exception:  # a lazy module may raise anything; the thing is then not to be had by this name
        return None


def is_importable(thing: Any) -> bool:
    """Say whether a class or function is found in a library under its own name."""
    module, qualname = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    return isinstance(qualname, str) and not is_own_name(module) and lookup(module, qualname) is thing


def is_own_function(function: types.FunctionType) -> bool:
    namespace = function.__globals__
    name = namespace.get("__name__")
    if is_own_name(name) or name is None:
        return True
    if name in sys.modules or _is_library_namespace(namespace):
        return False
    return not function.__code__.co_filename.startswith("<")  # not generated, as a namedtuple's are


def is_own_class(kind: type) -> bool:
    module = getattr(kind, "__module__", None)
    if not is_python_class(kind):
        return False
    if module in sys.modules:
        return is_own_name(module)
    return any(type(member) is types.FunctionType and is_own_function(member) for member in [*vars(kind).values()])


def holds_own_code(thing: Any, depth: int = 2) -> bool:
    """Say whether this is, or thinly wraps, a function, class or instance of the user's."""
    kind = type(thing)
    if kind is types.FunctionType:
        if is_own_function(thing):
            return True
        parts = [cell_contents(cell) for cell in thing.__closure__ or ()]
    elif issubclass(kind, type):
        return is_own_class(thing)
    elif kind in (staticmethod, classmethod, types.MethodType):
        parts = [thing.__func__]
    elif kind is property:
        parts = [thing.fget, thing.fset]
    elif kind in (functools.partial, functools.partialmethod):
        parts = [thing.func]
    elif kind is LRU_WRAPPER:
        parts = [thing.__wrapped__]
    elif kind is tuple:
        parts = list(thing[:8])
    else:
        return is_own_class(kind)
    return depth > 0 and any(holds_own_code(part, depth - 1) for part in parts)


def leads_to_own_code(thing: Any, depth: int = 2) -> bool:
    """Say whether the user's code is in this container, or among the attributes of this object of a library's."""
    kind = type(thing)
    if holds_own_code(thing):
        return True
    if not depth or issubclass(kind, (type, types.ModuleType, types.FunctionType)):
        return False
    if kind is dict:
        parts = [*thing][-_MAX_PARTS:] + [*thing.values()][-_MAX_PARTS:]
    elif kind in (list, set) or issubclass(kind, tuple):
        parts = [*thing][-_MAX_PARTS:]
    else:
        parts = [*attributes_of(thing).values()][-_MAX_PARTS:]
    return any(leads_to_own_code(part, depth - 1) for part in parts)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


LRU_WRAPPER: Any = type(_library_folders)


class Loaded(NamedTuple):
    """The names in `sys.modules`."""

    own: list[str]  # the user's modules, and objects that the script has put there to stand for one
    libraries: list[str]
    aliases: dict[str, str | None]  # a library under another name, or None for an import that is blocked


_loaded: tuple[dict[str, Any], Loaded] = {}, Loaded([], [], {})


def loaded_modules() -> Loaded:
    global _loaded
    modules = sys.modules.copy()
    if modules.keys() != _loaded[0].keys() or any(modules[name] is not module for name, module in _loaded[0].items()):
        found = Loaded([], [], {})
        for name, module in modules.items():
            real = getattr(namespace_of(module).get("__spec__"), "name", name)
            if is_own_name(name) or _stands_in(module):
                found.own.append(name)
            elif module is None or (real != name and modules.get(real) is module and not name.startswith("_")):
                found.aliases[name] = None if module is None else real
            else:
                found.libraries.append(name)
        _loaded = modules, found
    return _loaded[1]


def _stands_in(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, types.ModuleType) or thing is None:
        return False
    return kind is types.SimpleNamespace or kind.__module__ == "unittest.mock" or holds_own_code(thing, 0)
