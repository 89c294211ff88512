"""What a dataset reaches through its attributes and its code, and by which path."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base import integrations
from surefeed._introspection import origins
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import attributes_of, is_atom, is_python_class, slots_of

_MAX_ITEMS = 20_000


_MAX_OBJECTS = 500_000
# A quick look goes through short containers whole, and through the first few items of long ones.
_SHORT, _FEW, _NEAR_OBJECTS = 64, 4, 2000


def _stays_behind(kind: type) -> bool:
    return is_python_class(kind) and any(library.stays_behind(kind) for library in integrations.loaded())


def _parts(thing: Any, path: str, items: int, with_constructors: bool) -> Iterator[tuple[str, Any]]:
    kind = type(thing)
    if issubclass(kind, types.ModuleType) or _stays_behind(kind) or hasattr(kind, "__surefeed_opaque__"):
        return
    if kind is types.GeneratorType:
        yield from ((f"{path}.<local>.{name}", v) for name, v in getattr(thing.gi_frame, "f_locals", {}).items())
        return
    if kind is types.FunctionType:
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
            yield f"{path}.<closure>.{name}", origins.cell_contents(cell)
        yield f"{path}.__defaults__", thing.__defaults__
        if origins.is_own_function(thing):
            facts, home = facts_of(thing.__code__), thing.__globals__
            for name in sorted(facts.globals & home.keys()):
                value = home[name]
                yield f"{home.get('__name__')}.{name}", value
                if origins.namespace_of(value) and origins.is_own_name(value.__name__):
                    yield from ((f"{value.__name__}.{n}", vars(value)[n]) for n in facts.names & vars(value).keys())
        return
    if issubclass(kind, type):
        for base in thing.__mro__:
            if origins.is_own_class(base):
                members = [(n, value) for n, value in vars(base).items() if with_constructors or n != "__init__"]
                yield from ((f"{base.__name__}.{name}", value) for name, value in members)
        return
    if issubclass(kind, dict):
        pairs = list(itertools.islice(dict.items(thing), items if dict.__len__(thing) > _SHORT else _SHORT))
        yield from ((f"{path}[{key!r:.40}]", v) for key, v in pairs if type(v) is int or not is_atom(v))
    elif kind in (set, frozenset, collections.deque) or issubclass(kind, (list, tuple)):
        base = list if issubclass(kind, list) else tuple if issubclass(kind, tuple) else kind
        head = list(itertools.islice(base.__iter__(thing), items if base.__len__(thing) > _SHORT else _SHORT))
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(head) if type(item) is int or not is_atom(item))
    names = _INNER.get(kind) or slots_of(kind)
    for name in names:
        with contextlib.suppress(AttributeError):
            yield f"{path}.{name}", object.__getattribute__(thing, name)
    with contextlib.suppress(AttributeError, TypeError):
        yield from ((f"{path}.{name}", v) for name, v in dict(attributes_of(thing)).items())
    if any(map(origins.is_own_class, kind.__mro__)):
        yield kind.__name__, kind


_INNER: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    collections.defaultdict: ("default_factory",),
}


def walk(
    roots: dict[str, Any], with_ints: bool = False, items: int = _MAX_ITEMS, with_constructors: bool = True
) -> Iterator[tuple[str, Any]]:
    """(path, object) for what the roots reach, nearest first, through the first `items` of each long container."""
    seen: dict[int, Any] = {}
    waiting = collections.deque(roots.items())
    while waiting and len(seen) < _MAX_OBJECTS:
        path, thing = waiting.popleft()
        if with_ints and type(thing) is int:
            yield path, thing
        if is_atom(thing) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        yield path, thing
        with contextlib.suppress(Exception):  # an object that won't be looked into only goes unnamed
            waiting.extend(_parts(thing, path, items, with_constructors))


def near(roots: dict[str, Any], items: int = _FEW) -> Iterator[tuple[str, Any]]:
    """What loading a sample plainly reaches. It takes milliseconds, however many records there are."""
    return itertools.islice(walk(roots, items=items, with_constructors=False), _NEAR_OBJECTS * items // _FEW)


def find_all(roots: dict[str, Any], matches: Callable[[Any], bool]) -> dict[str, Any]:
    """By path. It looks further for as long as that finds more, as where each of many parts holds a match."""
    found: dict[str, Any] = {}
    items = _FEW
    while len(more := {path: thing for path, thing in near(roots, items) if matches(thing)}) > len(found):
        found, items = more, items * 8
    return found


def describe(thing: Any) -> str:
    kind = type(thing)
    return (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )


def path_of(roots: dict[str, Any], trail: list[Any]) -> str | None:
    """The path of the last object in `trail` that has one."""
    paths = {id(thing): path for path, thing in walk(roots)}
    path = next((paths[id(thing)] for thing in reversed(trail) if id(thing) in paths), "")
    return f"{path[:100]}...{path[-60:]}" if len(path) > 200 else path or None


def first(roots: dict[str, Any], matches: Callable[[Any], Any]) -> tuple[str, Any] | None:
    return next(((path, thing) for path, thing in walk(roots) if matches(thing)), None)


def names_in_code(roots: dict[str, Any]) -> set[str]:
    """The globals and attributes that the user's own functions name, but for constructors."""
    functions = [thing for _, thing in near(roots) if type(thing) is types.FunctionType]
    own = [each for each in functions if origins.is_own_function(each)]
    return {name for function in own for name in facts_of(function.__code__).names}
