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
from surefeed._shipping.code import rebuild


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
