"""Instances that need more care than pickle gives them."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .._batches.seeds import global_generators
from .._wire.direct import HOOKS, attributes_of
from . import origins, rebuild
from .bytecode import facts_of, functions_in
from .steps import Unshippable, is_atom


def singletons() -> dict[int, Any]:
    """Reductions, by id, of objects that every process has one of. A copy would be another thing:
    `from random import random` is a method of the global generator."""
    found: dict[int, Any] = {id(g): (_global_generator, (name,)) for name, g in global_generators().items()}
    found[id(os.environ)] = getattr, (os, "environ")
    for name in ("stdin", "stdout", "stderr"):
        found[id(getattr(sys, name))] = getattr, (sys, name)
    for name in ("MISSING", "KW_ONLY"):
        found[id(getattr(dataclasses, name))] = getattr, (dataclasses, name)
    if flags := getattr(sys.modules.get("absl.flags"), "FLAGS", None):
        found[id(flags)] = _absl_flags, (flags.flag_values_dict(), flags.is_parsed())
    return found


def library_sentinels() -> dict[int, tuple[Any, str]]:
    modules = [sys.modules.get(name) for name in origins.loaded_modules().libraries]
    everything = ((module, item) for module in modules for item in origins.namespace_of(module).copy().items())
    return {id(value): (module, name) for module, (name, value) in everything if type(value) is object}


def _absl_flags(values: dict[str, Any], parsed: bool) -> Any:
    flags = importlib.import_module("absl.flags")
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.DEFINE(flags.ArgumentParser(), name, None, "", module_name="__main__")
        flags.FLAGS[name].value = value
    if parsed:
        flags.FLAGS.mark_as_parsed()
    return flags.FLAGS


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


_TRAINER_FACTS = frozenset(
    "current_epoch global_step max_epochs max_steps global_rank local_rank world_size num_devices num_nodes "
    "is_global_zero training validating testing predicting sanity_checking evaluating precision".split()
)


def is_trainer(kind: type) -> bool:
    names = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
    return any(base.__name__ == "Trainer" and base.__module__ in names for base in kind.__mro__)


def reduce_trainer(trainer: Any, lent: dict[int, Any]) -> Any:
    """A DataModule points at its Trainer, which holds the model, the optimizers and the loggers."""
    facts = {}
    for name in _TRAINER_FACTS:
        with contextlib.suppress(Exception):
            facts[name] = getattr(trainer, name)
    lent[id(trainer)] = trainer
    return _Remote, (id(trainer), facts)


class _Remote:
    """Stands for an object of the training process, and fetches each attribute on first use."""

    def __init__(self, token: int, facts: dict[str, Any]) -> None:
        vars(self).update(facts, _token=token)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = rebuild.ask("attribute", (self._token, name))
        if not found:
            raise AttributeError(f"'Trainer' object has no attribute {name!r}")
        return vars(self).setdefault(name, found[0])


def is_replaced_builtin(thing: Any) -> bool:
    """Whether a library's class or C function has given way to the user's or to a `partial`, which may wrap it."""
    if isinstance(thing, types.BuiltinFunctionType) and not isinstance(thing.__self__, (types.ModuleType, type(None))):
        return False
    if origins.is_own_name(thing.__module__) or origins.holds_own_code(thing):
        return False
    successor = origins.lookup(thing.__module__, thing.__name__)
    return successor is not thing and (type(successor) is functools.partial or origins.holds_own_code(successor))
