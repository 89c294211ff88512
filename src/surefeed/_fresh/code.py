"""Reduce the user's modules, classes and functions to values, as they are today.

A function travels with the globals that its code names. A module travels with its plain values
and with the attributes that any shipped code names. A worker fetches the rest on demand.
"""

import abc
import builtins
import collections.abc
import contextlib
import copy
import functools
import gc
import importlib
import importlib.util
import itertools
import marshal
import numbers
import os
import re
import stat
import sys
import traceback
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch

from surefeed._base import integrations, system
from surefeed._base.errors import warn
from surefeed._base.integrations import Setting
from surefeed._batches import collate
from surefeed._fresh import rebuild
from surefeed._fresh.rebuild import Call, ignore
from surefeed._objects import origins, pickler, reach
from surefeed._objects.origins import namespace_of
from surefeed._objects.parts import is_atom, is_plain, is_python_class
from surefeed._objects.reach import facts_of, functions_in

# The user's globals as they were at the epoch's start, for workers that fetch one later.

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
        """Say whether it is data that is held only by reference."""
        is_data = type(value) in (list, dict, set, np.ndarray, torch.Tensor)
        return is_data and id(value) not in self._copies


def _is_small_data(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.owndata and not value.dtype.hasobject and value.nbytes <= _COPIED_BYTES
    if type(value) is torch.Tensor:
        return collate.is_ordinary(value) and not value.is_shared() and value.nbytes <= _COPIED_BYTES
    return type(value) in (list, dict, set) and is_plain(value)


# In a worker: a warning when the user's code takes a hash that the training process would not get.

ADVICE = "Use zlib.crc32 for a hash and sorted() for a set, or start Python with PYTHONHASHSEED=0."
_CALLERS_SEARCHED = 4


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, numbers.Number)


def _builtin() -> Any:
    return hash


class _Watched:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __call__(self, value: Any) -> int:
        if not _is_numeric(value):
            frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), _CALLERS_SEARCHED)
            callers = [frame.f_code.co_name for frame, _ in frames]
            if "__hash__" not in callers:
                self._values["hash"] = hash
                warn(
                    f"{callers[0]} calls hash() on a {type(value).__name__}, which gives another value in workers "
                    f"than in the training process, and again in the next run. {ADVICE}"
                )
        return hash(value)

    def __reduce__(self) -> Any:
        return _builtin, ()


def watch_hashes(module: Any, reference: int) -> None:
    """Stand in for `hash` in this module. `reference` is the training process's `string_hash()`."""
    if system.string_hash() != reference:
        namespace_of(module).setdefault("hash", _Watched(namespace_of(module)))


# What an `lru_cache` holds.


def entries_of(cached: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """Return (arguments, keywords, result) for each entry of a cache. Only the collector can see them."""
    parts, size = gc.get_referents(cached), cached.cache_info().currsize
    tables = [part for part in parts if type(part) is dict and len(part) == size and part is not vars(cached)]
    if not size or not tables or cached.cache_parameters()["typed"]:
        return []
    table = tables[-1]
    if cached.cache_parameters()["maxsize"] is not None:  # the table holds links; each key precedes its result
        pairs = parts[parts[0] is type(cached) :]
        stride = next(i for i, part in enumerate(pairs) if part is table) // size
        table = {pairs[i * stride]: pairs[i * stride + 1] for i in range(size)}
    entries = []
    for key, result in table.items():
        items = key if type(key) is tuple else (key,)
        mark = next((i for i, item in enumerate(items) if type(item) is object), len(items))
        entries.append((items[:mark], dict(zip(items[mark + 1 :: 2], items[mark + 2 :: 2])), result))
    return entries


# The reducers of modules, classes and functions.

_BASICS = ("__name__", "__file__", "__package__", "__doc__")
_NEVER_SHIPPED = frozenset(("__builtins__", "__loader__", "__spec__", "__path__", "__cached__", *_BASICS))
_SEARCHES_GLOBALS = frozenset(("globals", "eval", "exec", "__globals__", "f_globals"))
_QUERIES = frozenset(("sql", "query", "execute"))
_SEARCHES_MODULE = frozenset(("vars", "__dict__", "getmembers"))
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_STANDARD_ABCS = [
    os.PathLike,
    *(getattr(module, name) for module in (collections.abc, numbers) for name in module.__all__),
]


class Namespace:
    """The globals of one of the user's modules. Unpickles as that module."""

    def __init__(self, values: dict[str, Any], frozen: FrozenGlobals | None) -> None:
        self.token, self.values = id(values), frozen.of(values) if frozen else values
        name = values.get("__name__")
        aliases = (name, getattr(values.get("__spec__"), "name", None), "__main__")
        found = [n for n in aliases if isinstance(n, str) and namespace_of(sys.modules.get(n)) is values]
        self.name = found[0] if found else None
        self.bound: set[str] = set()
        self.is_reached = False  # as a module object, whose attributes code may read
        self.is_searched = False  # by computed names

    def __reduce__(self) -> Any:
        basics = {name: self.values[name] for name in _BASICS if name in self.values}
        if "__path__" in self.values:
            basics["__path__"] = list(self.values["__path__"])
        return rebuild.shell, (self.token, self.name, basics, frozenset(self.values.keys() - _NEVER_SHIPPED))


def _is_code(value: Any) -> bool:
    return is_atom(value) or issubclass(type(value), (types.ModuleType, types.FunctionType, type))


def _seldom_called(kind: type, name: str) -> bool:
    """Say whether workers seldom call a method, so that its globals, such as a model, should not travel unasked."""
    if any(library.is_training_method(kind, name) for library in integrations.loaded_with_storage()):
        return True
    return name == "__init__" and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


class CodePacker:
    """Serves one dump. `can_ship` tries a value out; `known` is what the worker already has."""

    def __init__(self, can_ship: Callable[[Any], bool], known: "CodePacker | None" = None) -> None:
        self.can_ship, self._known = can_ship, known
        self.frozen: FrozenGlobals | None = known.frozen if known else None
        self.namespaces: dict[int, Namespace] = {}
        self.shipped: dict[int, Any] = {}
        self.libraries: set[str] = set()
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.descriptor_names: set[str] = set()
        self.iterated: set[str] = set()
        self.nan_tester: str | None = None
        self.calls_id = False
        self._without_globals: set[int] = set()
        self._library_modules: dict[str, Any] = {}
        self._library_functions: list[Any] = []
        self._imported: list[Any] = []
        self._visited: set[int] = set()

    def namespace(self, values: dict[str, Any]) -> Namespace:
        if id(values) not in self.namespaces:
            space = self.namespaces[id(values)] = Namespace(values, self.frozen)
            if space.name and "." in space.name:
                self._imported.append(sys.modules.get(space.name.rpartition(".")[0]))
        return self.namespaces[id(values)]

    def _already_there(self, thing: Any) -> Any:
        if self._known and id(thing) in self._known.shipped:
            return pickler.resolve_token, (pickler.register_token(thing),)
        self.shipped[id(thing)] = thing
        return None

    def reduce_module(self, module: types.ModuleType) -> Any:
        name = origins.library_name(namespace_of(module))
        if name is None:
            space = self.namespace(namespace_of(module))
            space.is_reached = True
            steps = [self._bind(space, [each for each in space.values if each in self.names])]
            return rebuild.same, (space,), steps, None, None, ignore
        self.libraries.add(name)
        self._library_modules[name] = module
        return importlib.import_module, (name,)

    def reduce_function(self, function: Any) -> Any:
        own = origins.is_own_function(function)
        if not own and origins.is_importable(function):
            self.libraries.add(function.__module__)
            self._library_functions += [] if function.__module__.startswith("surefeed") else [function]
            return NotImplemented
        if reference := self._already_there(function):
            return reference
        library = origins.library_name(function.__globals__)
        home = sys.modules[library] if library else self.namespace(function.__globals__)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES} | vars(function)
        attributes["__annotations__"] = _annotations_of(function)
        steps = [Call(rebuild.fill_function, function, attributes), self._bind_itself(function, function.__globals__)]
        if id(function) not in self._without_globals:
            steps += self._globals_of([function])
        arguments = (pickler.register_token(function), marshal.dumps(function.__code__), home, function.__closure__)
        return rebuild.function, arguments, steps, None, None, ignore

    def _bind_itself(self, thing: Any, values: dict[str, Any]) -> Any:
        """Bind a function or class in its module, so that pickle finds it in a process that the dataset starts."""
        name = thing.__name__
        if values.get(name) is not thing or origins.library_name(values):
            return None
        return self._bind(self.namespace(values), [name])

    def _bind(self, space: Namespace, names: list[str]) -> list[Call]:
        """Return the steps that set these globals. Code comes first, as data's `__setstate__` may need it."""
        names = [name for name in names if name in space.values and name not in _NEVER_SHIPPED]
        space.bound.update(names)
        if self._known and (sent := self._known.namespaces.get(space.token)):
            names = [name for name in names if name not in sent.bound]
        values = [(name, space.values[name]) for name in names]
        values.sort(key=lambda item: (not _is_code(item[1]), isinstance(item[1], (type, types.FunctionType))))
        return [Call(rebuild.bind, space, {name: value}) for name, value in values]

    def _globals_of(self, functions: list[Any]) -> list[Any]:
        wanted: dict[Namespace, set[str]] = {}
        steps: list[Any] = []
        for function in functions:
            if origins.library_name(function.__globals__):
                continue
            facts, space = facts_of(function.__code__), self.namespace(function.__globals__)
            wanted.setdefault(space, set()).update(facts.globals)
            if _QUERIES & facts.names:  # query engines find a variable that only the query's text names
                words = {word for text in facts.strings for word in re.findall(r"\w+", text)} & space.values.keys()
                marked = {word for text in facts.strings for word in re.findall(r"@(\w+)", text)}
                wanted[space].update(w for w in words if w in marked or hasattr(type(space.values[w]), "columns"))
            self.names |= facts.names
            self.iterated |= facts.iterated
            self.strings |= facts.strings
            self.descriptor_names |= facts.descriptor_names
            unbound = facts.globals - space.values.keys()
            if "hash" in unbound and function.__name__ != "__hash__":
                steps.append(Call(watch_hashes, space, system.string_hash()))
            if {"nan", "NaN"} & facts.identified:
                self.nan_tester = function.__qualname__
            self.calls_id |= "id" in unbound
            if added := {n: vars(builtins)[n] for n in unbound & vars(builtins).keys() if _was_added(n)}:
                steps.append(Call(rebuild.bind, builtins, added))
            space.is_searched |= bool(_SEARCHES_GLOBALS & (unbound | (facts.names - facts.globals - {"eval", "exec"})))
            modules = [space.values.get(name) for name in facts.globals]
            for level, name in facts.imports:
                with contextlib.suppress(ImportError, TypeError, AttributeError):
                    name = importlib.util.resolve_name("." * level + name, space.values.get("__package__"))
                    modules.append(sys.modules.get(name))
                    # A hook runs while the dump is read, and can't wait for its end.
                    (steps if function.__name__ == "__setstate__" else self._imported).append(modules[-1])
            if "modules" in facts.names and "__name__" in facts.globals:
                space.is_reached = True
                space.is_searched |= bool(_SEARCHES_MODULE & facts.names)
            if _SEARCHES_MODULE & facts.names:
                for values in filter(None, map(namespace_of, modules)):
                    if not origins.library_name(values):
                        self.namespace(values).is_searched = True
        return [*steps, *(self._bind(space, sorted(names)) for space, names in wanted.items())]

    def reduce_class(self, kind: Any) -> Any:
        """Reduce a class. It gives NotImplemented if that is imported by name, and None if it can't be rebuilt."""
        if origins.is_importable(kind):
            self.libraries.add(kind.__module__)
            return NotImplemented
        if not is_python_class(kind):
            return None
        if reference := self._already_there(kind):
            return reference
        members = {
            name: value
            for name, value in vars(kind).items()
            if name != "_abc_impl" and not (isinstance(value, _SLOT_TYPES) and value.__objclass__ is kind)
        }
        names = set(vars(kind))
        if members.pop("__annotate_func__", None) or "__annotations_cache__" in members:
            members.pop("__annotations_cache__", None)
            members["__annotations__"] = _annotations_of(kind)
            names |= {"__annotations_cache__", "__annotations__"}
        at_birth = {
            name: members.pop(name) for name in ("__slots__", "__orig_bases__", "__module__") if name in members
        }
        at_birth["__qualname__"] = kind.__qualname__
        # Methods are in place before their globals and the class's data, either of which may hold instances.
        methods, called = {}, []
        for name in [name for name, value in members.items() if is_atom(value) or functions_in(value)]:
            member = methods[name] = members.pop(name)
            functions = functions_in(member)
            self._without_globals.update(map(id, functions))
            if functions == [member] and _seldom_called(kind, name) and origins.is_own_function(member):
                methods[name] = self._on_demand(member)
            else:
                called += functions
        virtual = [ref() for ref in abc._get_dump(kind)[0]] if isinstance(kind, abc.ABCMeta) else []  # type: ignore[attr-defined]
        steps = [
            Call(rebuild.set_class_attributes, kind, methods),
            self._bind_itself(kind, namespace_of(sys.modules.get(kind.__module__))),
            self._globals_of(called),
            self._types_of_fields(kind),
            Call(rebuild.set_class_attributes, kind, members),
            Call(rebuild.finish_class, kind, frozenset(names), virtual),
            [Call(abc.ABCMeta.register, base, kind) for base in self._virtual_bases.get(id(kind), ())],
        ]
        arguments = pickler.register_token(kind), type(kind), kind.__name__, kind.__bases__, at_birth
        return rebuild.bare_class, arguments, steps, None, None, ignore

    def _types_of_fields(self, kind: type) -> list[Call]:
        """Return the globals that a dataclass names in quoted annotations, for libraries that look them up."""
        values = namespace_of(sys.modules.get(kind.__module__))
        texts = [
            getattr(field.type, "__forward_arg__", field.type)
            for field in vars(kind).get("__dataclass_fields__", {}).values()
        ]
        words = {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)} & values.keys()
        names = sorted(w for w in words if _is_code(values[w]) or type(values[w]).__module__ in ("typing", "types"))
        return self._bind(self.namespace(values), names) if names and not origins.library_name(values) else []

    @functools.cached_property
    def _virtual_bases(self) -> dict[int, list[type]]:
        """The standard abstract classes, such as `Mapping`, that each class is registered with, by its id."""
        found: dict[int, list[type]] = {}
        for base in _STANDARD_ABCS:
            for reference in abc._get_dump(base)[0]:  # type: ignore[attr-defined]
                found.setdefault(id(reference()), []).append(base)
        return found

    def _on_demand(self, method: Any) -> Any:
        space = self.namespace(method.__globals__)
        names = sorted(facts_of(method.__code__).globals & space.values.keys())
        return Call(rebuild.on_demand, method, space, names) if names else method

    def reduce_enum_member(self, member: Any) -> Any:
        kind = type(member)
        if origins.is_importable(kind):  # by name, as its value may be an `object()`
            return (getattr, (kind, member._name_)) if member._name_ in kind.__members__ else NotImplemented
        base = kind._member_type_
        content = member._value_ if base is object or isinstance(member._value_, base) else base(member)
        arguments = kind, member._name_, member._value_, base, content
        return rebuild.enum_member, arguments, dict(vars(member)), None, None, rebuild.fill_missing

    def reduce_cached_function(self, cached: Any) -> Any:
        if origins.is_importable(cached) and not origins.holds_own_code(cached):
            self.libraries.add(cached.__module__)
            return NotImplemented
        entries = entries_of(cached)
        state = entries if entries and self.can_ship(entries) else []
        arguments = cached.__wrapped__, cached.cache_parameters()
        return rebuild.cached_function, arguments, state, None, None, rebuild.prime_cache

    def remainder(self) -> list[Any]:
        """Return what the code shipped so far may reach through modules, and has not been given before."""
        modules, self._imported = self._imported, []
        functions, self._library_functions = self._library_functions, []
        for values in map(namespace_of, self._library_modules.values()):
            for name in self.names & values.keys():
                modules.append(sys.modules.get(f"{values['__name__']}.{name}"))  # `scipy.ndimage`, once imported
                functions += [values[name]] if type(values[name]) is types.FunctionType else []
        steps = self._unvisited([module for module in modules if namespace_of(module)])
        for function in self._unvisited(functions):  # as in `numpy.load.__defaults__ = ...`
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if defaults and all(map(is_atom, defaults)) and origins.is_importable(function):
                steps.append(Call(rebuild.set_defaults, function, function.__defaults__, function.__kwdefaults__))
        for space in list(self.namespaces.values()):
            names = [name for name in space.values if name not in space.bound]
            if space.is_searched:
                for name in names:
                    if name not in _NEVER_SHIPPED and not self.can_ship(space.values[name]):
                        steps.append(Call(rebuild.bind, space, {name: Call(rebuild.LeftBehind, name)}))
                        space.bound.add(name)
                steps += self._bind(space, [name for name in names if name not in space.bound])
            elif space.is_reached:
                steps += self._bind(space, [n for n in names if n in self.names or is_plain(space.values[n])])
        if "__subclasses__" in self.names:
            classes: list[Any] = [thing for thing in self.shipped.values() if isinstance(thing, type)]
            steps += self._unvisited([sub for kind in classes for sub in type.__subclasses__(kind)])
        return steps

    def uses(self, change: Setting) -> bool:
        """Say whether a library's change matters to the code that the worker has."""
        needs = change.needs
        if needs is None or (self._known and self._known.uses(change)):
            return True
        if isinstance(needs, str):
            is_named = needs in self.names or needs in self.strings
            return is_named and bool(change.owner or change.module in self._library_modules)
        return id(needs) in self.shipped

    def _unvisited(self, things: list[Any]) -> list[Any]:
        new = {id(thing): thing for thing in things if id(thing) not in self._visited}
        self._visited.update(new)
        return list(new.values())


def _annotations_of(thing: Any) -> dict[str, Any]:
    """Return the annotations as values. Since Python 3.14, a function that holds all globals computes them."""
    if sys.version_info < (3, 14):
        return dict(thing.__annotations__)
    import annotationlib

    return annotationlib.get_annotations(thing, format=annotationlib.Format.FORWARDREF)


def _was_added(name: str) -> bool:
    """Say whether the script put this name in `builtins`."""
    value = vars(builtins)[name]
    if name in ("exit", "quit", "help", "get_ipython", "display", "open", "input") or name.startswith("__"):
        return False
    if name in ("Ellipsis", "NotImplemented", "IOError", "EnvironmentError"):
        return False
    return getattr(value, "__module__", None) != "builtins" or getattr(value, "__name__", None) != name


# Sets and tables that depend on the hashes and addresses of one process, and so differ in a copy.

# Only the start of each container is looked at, as this runs while the first batch is waited for.
_ITEMS, _OBJECTS = 16, 3000


def _near(roots: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(itertools.islice(reach.walk(roots, items=_ITEMS), _OBJECTS))


def _only(found: list[tuple[str, Any]], *kinds: type) -> Iterator[tuple[str, Any]]:
    return ((path, thing) for path, thing in found if issubclass(type(thing), kinds))


def keyed_by_id(roots: dict[str, Any]) -> str | None:
    """Return the path of a table whose keys are the `id` of objects, which their copies don't have."""
    near = _near(roots)
    addresses = {id(thing) for _, thing in near}
    for path, table in _only(near, dict, set, frozenset):
        if any(type(key) is int and key in addresses for key in list(itertools.islice(table, _ITEMS))):
            return path
    return None


def _hashes_strings(item: Any) -> bool:
    return any(map(_hashes_strings, item)) if type(item) is tuple else isinstance(item, (str, bytes))


def order_warning(roots: dict[str, Any], code: CodePacker, shares_secret: bool) -> str | None:
    """Return a warning if the code plainly reads the order of a set that differs in workers."""
    for path, found in _only(_near(roots), set, frozenset) if code.iterated else ():
        if len(found) < 2 or re.split(r"[.\[]", path)[-1] not in code.iterated:
            continue
        items = list(found)
        if _hashes_strings(items[0]) and not shares_secret:
            return (
                f"The dataset goes through the set {path}, whose strings come in another order in workers than in "
                f"this process, and again in the next run. {ADVICE}"
            )
        by_address = type(items[0]).__hash__ is object.__hash__
        if by_address or list(set(items)) != items:
            return f"The dataset goes through the set {path}, whose copy in a worker has another order. Use a list."
    return None


def raw_descriptor(roots: dict[str, Any], names: set[str]) -> str | None:
    """Return the path of an open descriptor that code may hand to `os.pread` or its kin. A worker would not have it.

    `names` are those of the variables that the code hands over. "*" stands for a local one, which may hold any.
    """
    statuses = system.open_descriptors()
    for path, thing in reach.walk(roots, with_ints=True):
        if type(thing) is int and thing > 2 and thing in statuses:
            is_users_file = stat.S_ISREG(statuses[thing].st_mode) and statuses[thing].st_nlink > 0
            if reach.last_name(path) in names or ("*" in names and is_users_file):
                return path
    return None
