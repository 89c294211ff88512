"""What a dataset reaches through its attributes and its code, and by which path."""

import collections
import contextlib
import contextvars
import dis
import functools
import gc
import io
import itertools
import logging
import operator
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefeed._base import integrations
from surefeed._objects import origins, parts
from surefeed._objects.parts import attributes_of, is_atom, is_plain, is_python_class, slots_of

# What a function's code refers to, nested functions included.

_DESCRIPTOR_CALLS = frozenset("read readv pread preadv write writev pwrite lseek fstat fdopen dup".split())
_CALLS = ("CALL", "PRECALL", "CALL_FUNCTION")


class Facts(NamedTuple):
    globals: frozenset[str]
    names: frozenset[str]  # globals, attributes and imported names alike
    strings: frozenset[str]
    stored_attributes: frozenset[str]
    stored_globals: frozenset[str]
    imports: frozenset[tuple[int, str]]  # (level, module)
    iterated: frozenset[str]  # globals and attributes whose order a loop or `list` reads
    identified: frozenset[str]  # globals and attributes that stand to the right of an `is`
    descriptor_names: frozenset[str]  # of what is given to os.pread and its kin as a descriptor


@functools.lru_cache(maxsize=1 << 10)
def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without those that only serve the next one."""
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


def loaded_names(step: dis.Instruction) -> tuple[Any, ...]:
    """Return the variables or the attribute that an instruction reads. Python 3.13 has some that read two."""
    if "LOAD_" not in step.opname or step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return this code, and that of the functions and comprehensions within it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code, *(each for constant in inner for each in nested_code(constant))]


@functools.lru_cache(maxsize=1 << 14)
def facts_of(code: types.CodeType) -> Facts:
    found: dict[str, set[Any]] = {field: set() for field in Facts._fields}
    found["names"].update(code.co_names)
    steps = steps_of(code)
    for at, step in enumerate(steps):
        operation, name = step.opname, step.argval
        if operation == "GET_ITER" or (operation in _CALLS and step.arg == 1 and _lists(steps, at)):
            found["iterated"].add(str(steps[at - 1].argval))
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            found["globals"].add(name)
        elif operation == "IS_OP" and steps[at - 1].opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            found["identified"].add(steps[at - 1].argval)
        elif operation == "STORE_GLOBAL":
            found["stored_globals"].add(name)
        elif operation == "STORE_ATTR":
            found["stored_attributes"].add(name)
        elif operation == "IMPORT_NAME":
            found["imports"].add((steps[at - 2].argval, name))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and name in _DESCRIPTOR_CALLS and steps[at - 1].argval == "os":
            found["descriptor_names"].update(_first_argument(steps[at + 1 :]))
    for constant in code.co_consts:
        if isinstance(constant, str):
            found["strings"].add(constant)
        elif isinstance(constant, types.CodeType):
            for field, values in facts_of(constant)._asdict().items():
                found[field].update(values)
    return Facts(*map(frozenset, found.values()))  # type: ignore[arg-type]


def _lists(steps: list[dis.Instruction], call: int) -> bool:
    """Say whether this is a call such as `list(self.names)`."""
    at = call - 1
    while at > 1 and steps[at].opname == "LOAD_ATTR":
        at -= 1
    return steps[at - 1].opname == "LOAD_GLOBAL" and steps[at - 1].argval in ("list", "tuple", "enumerate", "iter")


def _first_argument(steps: list[dis.Instruction]) -> list[str]:
    """Return the last name in `a.b.c`. A bare local variable may hold any attribute, and gives "*"."""
    last = 0
    while last + 1 < len(steps) and steps[last + 1].opname == "LOAD_ATTR":
        last += 1
    if steps[last].opname.startswith("LOAD_FAST"):
        return ["*"]
    return [steps[last].argval] if isinstance(steps[last].argval, str) else []


def functions_in(member: Any) -> list[types.FunctionType]:
    """Return the plain functions behind a class attribute."""
    kind = type(member)
    if kind is types.FunctionType:
        return [member]
    if kind in (staticmethod, classmethod):
        return functions_in(member.__func__)
    if kind is functools.cached_property:
        return functions_in(member.func)
    if kind is property:
        return [f for part in (member.fget, member.fset, member.fdel) for f in functions_in(part)]
    return []


# The walk from the dataset to all that it reaches.

_MAX_ITEMS = 20_000
_MAX_OBJECTS = 500_000
# A quick look goes through short containers whole, and through the first few items of long ones.
_SHORT, _FEW, _NEAR_OBJECTS = 64, 4, 2000
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_WRAPPERS = (
    origins.LRU_WRAPPER,
    threading.local,
    contextvars.ContextVar,
    types.MappingProxyType,
    operator.methodcaller,
)
_LONGEST_PATH = 400  # a chain of linked objects would else have paths that take quadratic memory


def is_closed(kind: type) -> bool:
    """Say whether the walk stops at objects of this class, whose insides are not the dataset's."""
    if issubclass(kind, (types.ModuleType, logging.Logger)) or hasattr(kind, "__surefeed_opaque__"):
        return True
    if kind in _FILES or str(kind.__module__).startswith("multiprocessing."):
        return True
    return is_python_class(kind) and any(library.stays_behind(kind) for library in integrations.loaded())


def _key_text(key: Any) -> str:
    return f"{key!r:.40}" if is_plain(key) else f"<{type(key).__name__}>"


class Variable(NamedTuple):
    """An attribute, a global or a closure variable."""

    path: str
    value: Any
    holder: Any  # a namespace, a cell, a class, or an object with slots
    name: str

    def assign(self, value: Any) -> None:
        if isinstance(self.holder, type):
            setattr(self.holder, self.name, value)
        elif type(self.holder) is dict:
            self.holder[self.name] = value
        else:
            object.__setattr__(self.holder, self.name, value)


class _ClassFacts(NamedTuple):
    is_closed: bool
    slots: Any
    is_own: bool  # it is the user's, or derives from a class that is
    has_unnamed_parts: bool


def _has_unnamed_parts(kind: type) -> bool:
    """Say whether this is one of Python's iterators, caches or wrappers, whose contents are in no attribute."""
    if issubclass(kind, _WRAPPERS):
        return True
    return kind.__module__ in ("builtins", "itertools") and not is_python_class(kind) and hasattr(kind, "__next__")


def _unnamed_parts(thing: Any) -> list[Any]:
    if type(thing) is contextvars.ContextVar:
        with contextlib.suppress(LookupError):  # it has no value
            return [thing.get()]
    return gc.get_referents(thing)


class Walk:
    """The one walker of a dataset's objects. It visits each once, nearest first.

    It goes through the first `items` of a long container. With `items=None` it leaves out nothing but plain data.
    """

    def __init__(self, items: int | None = _FEW, *, with_constructors: bool = False) -> None:
        self._seen: dict[int, Any] = {}
        self._items, self._with_constructors = items, with_constructors
        self._search = parts.Search(is_closed, self._seen)
        self._facts: dict[int, _ClassFacts] = {}

    def objects(self, roots: dict[str, Any], *, with_ints: bool = False) -> Iterator[tuple[str, Any]]:
        """Yield (path, object) for what the roots reach."""
        waiting = collections.deque(roots.items())
        while waiting and (self._items is None or len(self._seen) < _MAX_OBJECTS):
            path, thing = waiting.popleft()
            if with_ints and type(thing) is int:
                yield path, thing
            if is_atom(thing) or id(thing) in self._seen:
                continue
            is_in_crowd = self._items is None and len(self._seen) > _NEAR_OBJECTS
            is_open = not self._facts_of(type(thing)).is_closed
            has_news = is_open and (not is_in_crowd or self._search.leads_somewhere(thing))
            self._seen[id(thing)] = thing
            if len(path) > _LONGEST_PATH:
                path = f"{path[:100]}...{len(self._seen)}...{path[-100:]}"
            yield path, thing
            if has_news:
                waiting.extend(self._parts(thing, path))

    def _facts_of(self, kind: type) -> _ClassFacts:
        if id(kind) not in self._facts:
            names = _INNER.get(kind) if type(kind) is type else None
            is_own = any(map(origins.is_own_class, kind.__mro__))
            self._facts[id(kind)] = _ClassFacts(
                is_closed(kind), names or slots_of(kind), is_own, _has_unnamed_parts(kind)
            )
        return self._facts[id(kind)]

    def _parts(self, thing: Any, path: str) -> Iterator[tuple[str, Any]]:
        kind = type(thing)
        if kind is types.GeneratorType:
            values = dict(getattr(thing.gi_frame, "f_locals", {}))
            yield from ((f"{path}.<local>.{name}", value) for name, value in values.items())
            return
        yield from self._items_of(thing, path)
        yield from (variable[:2] for variable in self.variables_of(thing, path))
        if self._facts_of(kind).is_own and not issubclass(kind, type):
            yield kind.__name__, kind

    def variables_of(self, thing: Any, path: str) -> Iterator[Variable]:
        kind = type(thing)
        facts = self._facts_of(kind)
        if facts.is_closed:
            return
        if kind is types.FunctionType:
            yield from _variables_of_function(thing, path)
        elif issubclass(kind, type):
            for base in filter(origins.is_own_class, thing.__mro__):
                for name, value in vars(base).copy().items():
                    if self._with_constructors or name != "__init__":
                        yield Variable(f"{base.__name__}.{name}", value, base, name)
        else:
            for name in facts.slots:
                with contextlib.suppress(AttributeError):  # the slot is empty
                    yield Variable(f"{path}.{name}", object.__getattribute__(thing, name), thing, name)
            if isinstance(attributes := attributes_of(thing), dict):
                for name, value in dict.copy(attributes).items():
                    yield Variable(f"{path}.{name}", value, attributes, name)

    def _items_of(self, thing: Any, path: str) -> Iterator[tuple[str, Any]]:
        kind, keys = type(thing), None
        items: Any
        if issubclass(kind, dict):
            items = list(itertools.islice(dict.values(thing), self._limit(dict.__len__(thing))))
        elif kind is list or kind is tuple:
            items = thing if self._items is None else thing[: self._limit(len(thing))]
        elif kind in (set, frozenset, collections.deque) or issubclass(kind, (list, tuple)):
            base = list if issubclass(kind, list) else tuple if issubclass(kind, tuple) else kind
            items = list(itertools.islice(base.__iter__(thing), self._limit(base.__len__(thing))))
        elif kind is np.ndarray and thing.dtype == object:
            items = thing.flat[: self._limit(thing.size)].tolist()
        elif self._items is None and self._facts_of(kind).has_unnamed_parts:
            items = _unnamed_parts(thing)
        else:
            return
        is_searched = self._items is None and len(items) > _SHORT
        used: set[str] = set()
        for place in self._search.notable_places(items) if is_searched else range(len(items)):
            for item in items[place : place + 1]:  # another thread may have shortened the list
                if type(item) is not int and is_atom(item):
                    continue
                text = str(place)
                if issubclass(kind, dict):
                    keys = keys or list(itertools.islice(dict.keys(thing), len(items)))
                    text = _key_text(keys[min(place, len(keys) - 1)])
                    text = f"{text} #{place}" if text in used else text  # no two objects may have one path
                    used.add(text)
                yield f"{path}[{text}]", item

    def _limit(self, length: int) -> int | None:
        return self._items if length > _SHORT else _SHORT


def _variables_of_function(function: types.FunctionType, path: str) -> Iterator[Variable]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield Variable(f"{path}.<closure>.{name}", origins.cell_contents(cell), cell, "cell_contents")
    for name in ("__defaults__", "__kwdefaults__"):
        if defaults := getattr(function, name):
            yield Variable(f"{path}.{name}", defaults, function, name)
    if not origins.is_own_function(function):
        return
    for name, value in vars(function).copy().items():
        yield Variable(f"{path}.{name}", value, vars(function), name)
    facts, home = facts_of(function.__code__), function.__globals__
    for name in sorted(facts.globals & home.keys()):
        yield Variable(f"{home.get('__name__')}.{name}", home[name], home, name)
        module = origins.namespace_of(home[name])
        if module and origins.is_own_name(module.get("__name__")):
            for member in sorted(facts.names & module.keys()):
                yield Variable(f"{module['__name__']}.{member}", module[member], module, member)


_INNER: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    collections.defaultdict: ("default_factory",),
}


def walk(roots: dict[str, Any], with_ints: bool = False, items: int = _MAX_ITEMS) -> Iterator[tuple[str, Any]]:
    """Yield (path, object) for what the roots reach, constructors included."""
    return Walk(items, with_constructors=True).objects(roots, with_ints=with_ints)


def near(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what loading a sample plainly reaches. It takes milliseconds, however many records there are."""
    return itertools.islice(Walk().objects(roots), _NEAR_OBJECTS)


def variables(roots: dict[str, Any]) -> dict[str, Variable]:
    """Return the variables of the objects that are `near`, by path."""
    walker = Walk()
    objects = itertools.islice(walker.objects(roots), _NEAR_OBJECTS)
    return {each.path: each for path, thing in objects for each in walker.variables_of(thing, path)}


_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__aiter__", "__next__", "__anext__", "__call__", "forward")


class Reached:
    """All that loading a sample can reach, but for plain data, and the user's code among it."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.objects = list(Walk(items=None).objects(roots))
        firsts: dict[int, tuple[str, Any]] = {}
        for found in self.objects:
            firsts.setdefault(id(type(found[1])), found)
        self.first_of_each_class = list(firsts.values())

    def where(self, is_wanted: Callable[[type], Any]) -> list[tuple[str, Any]]:
        """Return the objects whose class is wanted. The function is asked once for each class."""
        wanted = {id(type(thing)) for _, thing in self.first_of_each_class if is_wanted(type(thing))}
        return [(path, thing) for path, thing in self.objects if id(type(thing)) in wanted] if wanted else []

    def of_kind(self, kinds: Any) -> list[tuple[str, Any]]:
        return self.where(lambda kind: issubclass(kind, kinds))

    @functools.cached_property
    def functions(self) -> list[types.FunctionType]:
        """The user's own functions, without constructors."""
        return [thing for _, thing in self.of_kind(types.FunctionType) if origins.is_own_function(thing)]

    @functools.cached_property
    def loading_functions(self) -> list[types.FunctionType]:
        """Those of `functions` that run for a sample: the entry points, held functions, and what they name."""
        paths = {id(thing): path for path, thing in self.objects}
        classes = tuple(f"{base.__name__}." for _, kind in self.of_kind(type) for base in kind.__mro__)
        by_name = collections.defaultdict(list)
        found = []
        for function in self.functions:
            path = paths[id(function)]
            by_name[function.__name__].append(function)
            is_held = path.startswith(("dataset", "collate_fn")) and not path.endswith(".__func__")
            if function.__name__ in _ENTRY_POINTS or path == "collate_fn.__func__" or is_held:
                found.append(function)
            elif not path.startswith(classes):
                by_name[path.rpartition(".")[2]].append(function)
        known = set(found)
        for function in found:
            for name in facts_of(function.__code__).names | set(function.__code__.co_freevars):
                named = [each for each in by_name.pop(name, ()) if each not in known]
                known.update(named)
                found += named
        return found

    @functools.cached_property
    def loading_names(self) -> frozenset[str]:
        """The globals, attributes and closure variables that `loading_functions` name."""
        codes = [function.__code__ for function in self.loading_functions]
        return frozenset(name for code in codes for name in (*facts_of(code).names, *code.co_freevars))

    def is_used(self, path: str) -> bool:
        """Say whether loading names the last attribute on this path."""
        return last_name(path) in self.loading_names


def last_name(path: str) -> str:
    """Return "queues" for "dataset.queues[2]"."""
    return re.sub(r"\[.*?\]", "", path).rpartition(".")[2]


def describe(thing: Any) -> str:
    kind = type(thing)
    return (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )


def path_of(roots: dict[str, Any], trail: list[Any]) -> str | None:
    """Return the path of the last object in `trail` that has one."""
    paths = {id(thing): path for path, thing in walk(roots)}
    path = next((paths[id(thing)] for thing in reversed(trail) if id(thing) in paths), "")
    return f"{path[:100]}...{path[-60:]}" if len(path) > 200 else path or None


def first(roots: dict[str, Any], matches: Callable[[Any], Any]) -> tuple[str, Any] | None:
    return next(((path, thing) for path, thing in walk(roots) if matches(thing)), None)


def names_in_code(root: Any) -> set[str]:
    """Return the globals and attributes that the user's own functions name, of those that this object reaches."""
    functions = [thing for _, thing in near({"": root}) if type(thing) is types.FunctionType]
    return {name for each in filter(origins.is_own_function, functions) for name in facts_of(each.__code__).names}
