"""Instances that need more care than pickle gives them."""

import dataclasses
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from surefeed._base import integrations
from surefeed._batches.seeds import global_generators
from surefeed._introspection import origins
from surefeed._introspection.bytecode import facts_of, functions_in
from surefeed._introspection.objects import attributes_of, is_atom
from surefeed._pickling.direct import HOOKS
from surefeed._shipping.code import rebuild
from surefeed._shipping.steps import Unshippable


def singletons() -> dict[int, Any]:
    """Reductions, by id, of objects that every process has one of. A copy would be another thing:
    `from random import random` is a method of the global generator."""
    found: dict[int, Any] = {id(g): (_global_generator, (name,)) for name, g in global_generators().items()}
    found[id(os.environ)] = getattr, (os, "environ")
    for name in ("stdin", "stdout", "stderr"):
        found[id(getattr(sys, name))] = getattr, (sys, name)
    for name in ("MISSING", "KW_ONLY"):
        found[id(getattr(dataclasses, name))] = getattr, (dataclasses, name)
    for library in integrations.loaded():
        found |= library.singletons()
    return found


def library_sentinels() -> dict[int, tuple[Any, str]]:
    modules = [sys.modules.get(name) for name in origins.loaded_modules().libraries]
    everything = ((module, item) for module in modules for item in origins.namespace_of(module).copy().items())
    return {id(value): (module, name) for module, (name, value) in everything if type(value) is object}


def _global_generator(name: str) -> Any:
    return global_generators()[name]


def has_own_hooks(kind: type) -> bool:
    hooks = (vars(base).get(name) for base in kind.__mro__ for name in (*HOOKS, "__setstate__"))
    return any(map(origins.holds_own_code, hooks))


def run_hooks(thing: Any) -> Any:
    """All six parts of its own reduction. The object is left as it was, though some hooks edit it."""
    values = attributes_of(thing)
    before = dict(values)
    try:
        reduced = thing.__reduce_ex__(5)
        if isinstance(reduced, str):  # a singleton, by its name in a module that is itself being shipped
            return object.__new__, (type(thing),), before, None, None, rebuild.fill_missing
        maker, arguments, state, *rest = (*reduced, None, None, None, None)[:6]
        return maker, arguments, dict(state) if type(state) is dict else state, *rest
    finally:
        for name in values.keys() - before.keys():
            del values[name]
        values.update(before)


def reduce_with_hooks(thing: Any, can_ship: Callable[[Any], bool]) -> Any:
    """The user's hooks never ran under fork, so the program may rely on the attributes that they drop or change.

    Those are put back. But where a handle stays behind, the flags that the hooks set, such as
    `is_open = False`, stand.
    """
    if not hasattr(thing, "__dict__"):
        return NotImplemented
    before = dict(vars(thing))
    maker, arguments, state, items, pairs, setter = run_hooks(thing)
    kept = state if isinstance(state, dict) else {}
    unchanged = {name: value for name, value in before.items() if name in kept and kept[name] is value}
    extras = {}
    for name, value in before.items():
        if name in unchanged:
            continue
        if is_atom(value) or can_ship(value):
            extras[name] = value
        elif _needs(type(thing), name) and getattr(maker, "__name__", "") == "__newobj__" and kept.get(name) is None:
            raise Unshippable(value, f"dropped by {type(thing).__name__}.__getstate__, and never made again")
    if len(extras) + len(unchanged) < len(before):
        extras = {name: value for name, value in extras.items() if not (name in kept and is_atom(value))}
    elif hasattr(type(thing), "__setstate__"):
        extras |= unchanged
    return maker, arguments, (type(thing), state, setter, extras), items, pairs, _restore


def _needs(kind: type, attribute: str) -> bool:
    """Whether methods read the attribute, and none that a worker runs would set it."""
    read = False
    for base in kind.__mro__:
        for name, member in vars(base).items():
            for function in functions_in(member) if name not in ("__init__", *HOOKS) else ():
                facts = facts_of(function.__code__)
                remakes = name == "__setstate__" and (
                    {"__init__", "setattr"} & facts.names or attribute in facts.strings
                )
                if remakes or attribute in facts.stored_attributes:
                    return False
                read = read or attribute in facts.names or attribute in facts.strings
    return read


def _restore(thing: Any, whole: tuple[Any, ...]) -> None:
    kind, state, setter, extras = whole
    if state is None:
        pass
    elif setter:
        setter(thing, state)
    elif hasattr(type(thing), "__setstate__"):
        thing.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        vars(thing).update(attributes or {})
        for name, value in (slots or {}).items():
            setattr(thing, name, value)
    if type(thing) is kind:
        vars(thing).update(extras)


def reduce_thread_local(local: Any, can_ship: Callable[[Any], bool]) -> Any:
    """As under fork, the calling thread's values. One that can't travel is a handle to open anew."""
    values = {name: value for name, value in vars(local).items() if can_ship(value)}
    return type(local), (), values, None, None, rebuild.fill_missing


def is_replaced_builtin(thing: Any) -> bool:
    """Whether a library's class or C function has given way to the user's or to a `partial`, which may wrap it."""
    if isinstance(thing, types.BuiltinFunctionType) and not isinstance(thing.__self__, (types.ModuleType, type(None))):
        return False
    if origins.is_own_name(thing.__module__) or origins.holds_own_code(thing):
        return False
    successor = origins.lookup(thing.__module__, thing.__name__)
    return successor is not thing and (type(successor) is functools.partial or origins.holds_own_code(successor))
