"""The pickler that takes a dataset to a fresh worker."""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import gc
import mmap
import os
import pickle
import sys
import threading
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from surefeed._base import integrations
from surefeed._base.seeds import GENERATORS, generator_state, global_generators, set_generator_state
from surefeed._fresh import handles, libraries, rebuild
from surefeed._fresh.buffers import BufferPacker
from surefeed._fresh.code import CodePacker
from surefeed._fresh.libraries import step_of
from surefeed._fresh.rebuild import Call, Later, SentDescriptors, ignore
from surefeed._objects import origins, pickler
from surefeed._objects.parts import CONTAINERS, attributes_of, is_plain, slots_of
from surefeed._objects.pickler import HOOKS

# The user's own pickling hooks: skipped wholly where that can be done, as under a fork, and else obeyed wholly.

_ENDS_A_HANDLE = frozenset(("close", "release", "shutdown", "stop", "terminate", "disconnect", "__exit__", "clear"))


def has_own_hooks(kind: type) -> bool:
    hooks = (vars(base).get(name) for base in kind.__mro__ for name in (*pickler.HOOKS, "__setstate__"))
    return any(map(origins.holds_own_code, hooks))


class Protected:
    """Stands for an attribute while a hook runs. It is the attribute in all but that it can't be closed."""

    __slots__ = ("_surefeed_real",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_surefeed_real", real)

    def __getattribute__(self, name: str) -> Any:
        real = object.__getattribute__(self, "_surefeed_real")
        if name == "_surefeed_real":
            return real
        return (lambda *_, **__: None) if name in _ENDS_A_HANDLE and hasattr(real, name) else getattr(real, name)

    def __bool__(self) -> bool:
        return bool(self._surefeed_real)

    def __len__(self) -> int:
        return len(self._surefeed_real)

    def __getitem__(self, key: Any) -> Any:
        return self._surefeed_real[key]


def _protected(value: Any, depth: int = 2) -> Any:
    kind = type(value)
    if kind is list and depth:
        return [_protected(item, depth - 1) for item in value]
    if kind is dict and depth:
        return {key: _protected(item, depth - 1) for key, item in value.items()}
    is_handle = any(hasattr(kind, name) for name in _ENDS_A_HANDLE - {"clear"})
    return Protected(value) if is_handle else value


def obey(thing: Any) -> Any:
    """Return the object's own reduction. Some hooks close a handle or edit attributes, which is undone."""
    values = attributes_of(thing)
    before = dict(values)
    values.update({name: _protected(value) for name, value in before.items()})
    try:
        reduced = thing.__reduce_ex__(5)
        if isinstance(reduced, str):  # a singleton, by its name in a module that is itself being shipped
            return object.__new__, (type(thing),), before, None, None, rebuild.fill_missing
        return tuple(dict(part) if part is values else part for part in reduced)
    finally:
        values.clear()
        values.update(before)


def reduce_with_hooks(thing: Any, can_ship: Callable[[Any], bool]) -> Any:
    kind = type(thing)
    if any(origins.holds_own_code(getattr(kind, name)) for name in ("__reduce__", "__reduce_ex__")):
        reduced = obey(thing)  # it may refuse to be copied
        if not reduced[1] and not isinstance(reduced[0], type):  # it is one of a kind, which a function hands out
            return reduced
    if pickler.can_copy_directly(kind):
        slots = [getattr(thing, name, None) for name in slots_of(kind)]
        items = [*thing.values()] if isinstance(thing, dict) else [*thing] if isinstance(thing, CONTAINERS) else []
        if can_ship([*attributes_of(thing).values(), *slots, *items]):
            return pickler.reduce_directly(thing)
    return obey(thing)


# Instances that need more care than pickle gives them.


def singletons() -> dict[int, Any]:
    """Return reductions, by id, of objects that every process has one of. A copy would be another thing:
    `from random import random` is a method of the global generator."""
    found: dict[int, Any] = {id(g): (_global_generator, (name,)) for name, g in global_generators().items()}
    found[id(os.environ)] = getattr, (os, "environ")
    for name in ("stdin", "stdout", "stderr"):
        found[id(getattr(sys, name))] = getattr, (sys, name)
    for name in ("MISSING", "KW_ONLY"):
        found[id(getattr(dataclasses, name))] = getattr, (dataclasses, name)
    for library in integrations.loaded_with_storage():
        found |= library.singletons()
    return found


def library_sentinels() -> dict[int, tuple[Any, str]]:
    modules = [sys.modules.get(name) for name in origins.loaded_modules().libraries]
    everything = ((module, item) for module in modules for item in origins.namespace_of(module).copy().items())
    return {id(value): (module, name) for module, (name, value) in everything if type(value) is object}


def _global_generator(name: str) -> Any:
    return global_generators()[name]


def reduce_thread_local(local: Any, can_ship: Callable[[Any], bool]) -> Any:
    """Reduce the calling thread's values, as a fork keeps those. One that can't travel is left out."""
    values = {name: value for name, value in vars(local).items() if can_ship(value)}
    return type(local), (), values, None, None, rebuild.fill_missing


def is_replaced_builtin(thing: Any) -> bool:
    """Say whether a library's class or C function has given way to the user's, or to a `partial`."""
    if isinstance(thing, types.BuiltinFunctionType) and not isinstance(thing.__self__, (types.ModuleType, type(None))):
        return False
    if origins.is_own_name(thing.__module__) or origins.holds_own_code(thing):
        return False
    successor = origins.lookup(thing.__module__, thing.__name__)
    return successor is not thing and (type(successor) is functools.partial or origins.holds_own_code(successor))


# Make good what a library's own pickle leaves out of an object, as far as the user's code reads it.
#
# A DataFrame's pickle has no attribute that the script gave it, and a picture's has no file name.


def may_lose_attributes(kind: type) -> bool:
    if not kind.__dictoffset__ or str(kind.__module__).startswith("surefeed."):
        return False
    if kind in cloudpickle.Pickler.dispatch_table:  # it has copyreg's entries too
        return False
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in HOOKS)


class Losses:
    """Serves one dump."""

    def __init__(self, can_ship: Callable[[Any], bool]) -> None:
        self.can_ship = can_ship
        self._things: list[Any] = []
        self._seen = 0
        self._seen_names: frozenset[str] = frozenset()
        self._verdicts: dict[tuple[int, str], bool] = {}

    def note(self, thing: Any) -> Any:
        """Note an object, and leave its reduction to it, unless that only gives its name in the user's module."""
        values = attributes_of(thing)
        if not values:
            return NotImplemented
        wraps_own = "__wrapped__" in values and origins.is_own_name(values.get("__module__"))
        if wraps_own and isinstance(thing.__reduce_ex__(5), str):
            return object.__new__, (type(thing),), dict(values), None, None, rebuild.fill_missing
        self._things.append(thing)
        return NotImplemented

    def steps(self, names: set[str]) -> list[Call]:
        """Return the steps that restore lost attributes, for the objects and names that are new since last time."""
        steps, new_names, libraries = [], names - self._seen_names, integrations.loaded_with_storage()
        for at in range(0 if new_names else self._seen, len(self._things)):
            thing, wanted = self._things[at], new_names if at < self._seen else names
            for library in libraries:
                library.check_copy(thing, wanted)
            values = attributes_of(thing)
            for name in values.keys() & wanted:
                if self._is_lost(thing, name, values[name]):
                    steps.append(Call(rebuild.fill_missing, thing, {name: values[name]}))
        self._seen, self._seen_names = len(self._things), frozenset(names)
        return steps

    def _is_lost(self, thing: Any, name: str, value: Any) -> bool:
        """Say whether pickle drops this attribute. The first instance with the attribute answers for its class."""
        key = id(type(thing)), name
        if key not in self._verdicts:
            is_users = not name.startswith("_") or origins.is_own_class(type(thing))
            lost = is_users and not _is_in_state(thing, name)
            self._verdicts[key] = lost and (_is_data(value) or self.can_ship(value))
        return self._verdicts[key]

    def close(self) -> None:
        self._things, self.can_ship = [], bool


def _is_in_state(thing: Any, name: str) -> bool:
    reduced = thing.__reduce_ex__(5)
    if isinstance(reduced, str):
        return True  # the library's one instance
    state = reduced[2] if len(reduced) > 2 else None
    parts = [state, *(state.values() if isinstance(state, dict) else state if type(state) is tuple else ())]
    return any(isinstance(part, dict) and name in part for part in parts)


def _is_data(value: Any) -> bool:
    return is_plain(value) or type(value) in (np.ndarray, torch.Tensor)


# The pickler.

_OUT_OF_BAND_BYTES = 4096


class _NoFile:
    def write(self, data: Any) -> None:
        """Keep nothing, for a dump that is made only to see what it finds."""


class Packer(cloudpickle.Pickler):
    """Serves one dump. After it, the attributes say what was found on the way.

    A class may take charge with `__surefeed_reduce__(sent)`.
    """

    def __init__(
        self,
        file: Any,
        *,
        remote: bool,
        known: CodePacker | None = None,
        offers: Sequence[libraries.Setting] = (),
        trail: list[Any] | None = None,
    ) -> None:
        """Each of the `offers` travels once the code is seen to use it. `trail` gets each object that is no builtin."""
        self.large: list[memoryview] = []
        super().__init__(file, protocol=5, buffer_callback=functools.partial(_keep_inline, self.large))
        self.code = CodePacker(self.can_ship, known)
        self.sent = SentDescriptors(remote, self.code.libraries)
        self.buffers = BufferPacker(self.sent)
        self.offers = list(offers)  # those that have not travelled yet

        self.lent: dict[int, Any] = {}
        self._trail = trail
        self._tried: dict[int, tuple[Any, bool]] = {}
        self._losses = Losses(self.can_ship)
        self._singletons = singletons()
        self._sentinels: dict[int, Any] = {}
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}

    def pack(self, *parts: Any) -> None:
        """Write a dump that unpickles as a list: the parts, and what their code reaches."""
        try:
            pickle.Pickler.dump(self, [*parts, Later(self._remainder)])
        finally:
            self.clear_memo()
            self._reducers.clear()
            self.buffers.forget_blocks()  # before the collector is back, which would visit them all
            self.code.can_ship = bool  # no cycle is left to keep the dataset's memory
            self._losses.close()
            self._tried.clear()

    def _remainder(self) -> list[Any]:
        """Return what the things packed so far call for. The list ends with a further round."""
        steps = self.code.remainder() + self._losses.steps(self.code.names | self.code.strings)
        steps += [step_of(change) for change in self.offers if self.code.uses(change)]
        self.offer(self.offers)
        return [*steps, Later(self._remainder)] if steps else []

    def offer(self, settings: Sequence[libraries.Setting]) -> None:
        """Keep those of these settings that the code shipped so far does not use, for later payloads."""
        self.offers = [change for change in settings if not self.code.uses(change)]

    def can_ship(self, thing: Any) -> bool:
        """Say whether a part that may stay behind, such as a cache's entry, can be pickled."""
        if type(thing) is list:
            return all(_is_plain_data(part) or self._survives_trial(part) for part in thing)
        return _is_plain_data(thing) or self._survives_trial(thing)

    def _survives_trial(self, thing: Any) -> bool:
        if id(thing) not in self._tried:
            trial = _Trial(self)
            try:
                pickle.Pickler.dump(trial, thing)
                self._tried.update({key: (code, True) for key, code in trial.code.shipped.items()})
                self._tried[id(thing)] = thing, True
            except Exception:  # that is the answer
                self._tried[id(thing)] = thing, False
        return self._tried[id(thing)][1]

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Call:
            return NotImplemented
        if self._trail is not None:
            self._trail.append(thing)
        if id(thing) in self._singletons:
            return self._singletons[id(thing)]
        try:
            reducer = self._reducers[kind]
        except KeyError:
            reducer = self._reducers[kind] = self._choose(kind)
        except TypeError:  # a class that can't be hashed
            reducer = self._choose(kind)
        return NotImplemented if reducer is None else reducer(thing)

    def _choose(self, kind: type) -> Callable[[Any], Any] | None:
        exact: dict[Any, Callable[[Any], Any]] = {
            types.FunctionType: self.code.reduce_function,
            types.BuiltinFunctionType: self._reduce_builtin,
            types.CellType: _reduce_cell,
            origins.LRU_WRAPPER: self.code.reduce_cached_function,
            functools.cached_property: lambda p: (kind, (p.func,), {"attrname": p.attrname}),
            np.ndarray: self.buffers.reduce_array,
            np.memmap: self.buffers.reduce_array,
            typing.NewType: lambda new: (kind, (new.__name__, new.__supertype__)),  # pickle would go by name
            typing.TypeVar: _reduce_type_variable,
            typing.ParamSpec: lambda spec: (kind, (spec.__name__,)),
            getattr(typing, "TypeAliasType", None): self._reduce_alias,
            getattr(sys.modules.get("annotationlib"), "ForwardRef", None): lambda name: (kind, (name.__forward_arg__,)),
            Protected: lambda stand_in: (rebuild.same, (stand_in._surefeed_real,)),
            object: self._reduce_sentinel,
            memoryview: lambda view: (memoryview, (np.asarray(view),)),  # cloudpickle would give bytes
            types.MappingProxyType: lambda view: (kind, (gc.get_referents(view)[0],)),  # it stays a view
            mmap.mmap: self.buffers.reduce_mmap,
            threading.local: lambda local: reduce_thread_local(local, self.can_ship),
        }
        for known, reducer in exact.items():
            if kind is known:
                return reducer
        for bases, reducer in (
            (type, self._reduce_class),
            (types.ModuleType, self._reduce_module),
            (torch.Tensor, self.buffers.reduce_tensor),
            ((torch.UntypedStorage, torch.TypedStorage), self.buffers.reduce_storage),
            (enum.Enum, self.code.reduce_enum_member),
            (GENERATORS, self._note_generator),
        ):
            if issubclass(kind, bases):
                return reducer
        if hasattr(kind, "__surefeed_reduce__"):
            return lambda thing: thing.__surefeed_reduce__(self.sent)
        if kind in copyreg.dispatch_table:  # type: ignore[attr-defined]
            if origins.holds_own_code(teacher := copyreg.dispatch_table[kind]):  # type: ignore[attr-defined]
                return teacher
        elif has_own_hooks(kind):
            return self._reduce_with_hooks
        if handle_reducer := handles.reducer_for(kind):
            return lambda thing: handle_reducer(thing, self)
        if faithful_reducer := pickler.reducer_for(kind, origins.holds_own_code):
            return faithful_reducer
        return self._losses.note if may_lose_attributes(kind) else None

    def _reduce_with_hooks(self, thing: Any) -> Any:
        return reduce_with_hooks(thing, self.can_ship)

    def _reduce_alias(self, alias: Any) -> Any:
        """Reduce a type alias. Its value is pickled after it, and so may name it."""
        value: Any = object
        with contextlib.suppress(NameError):  # it names what only a type checker imports
            value = alias.__value__
        stars = {"TypeVarTuple": "*", "ParamSpec": "**"}
        parameters = [stars.get(type(each).__name__, "") + each.__name__ for each in alias.__type_params__]
        return rebuild.type_alias, (alias.__name__, parameters), [value], None, None, rebuild.fill_alias

    def _reduce_class(self, kind: type) -> Any:
        if is_replaced_builtin(kind):
            return libraries.original, (kind.__module__, kind.__name__)
        reduced = self.code.reduce_class(kind)
        return super().reducer_override(kind) if reduced is None else reduced

    def _reduce_module(self, module: types.ModuleType) -> Any:
        companions = [thing for library in integrations.loaded_with_storage() for thing in library.travels_with(module)]
        reduced = self.code.reduce_module(module)
        return (*reduced, companions, None, None, ignore) if companions else reduced

    def _reduce_sentinel(self, sentinel: object) -> Any:
        """Reduce a library's own `object()` to its name. The library knows it by identity, which a copy lacks."""
        self._sentinels = self._sentinels or library_sentinels()
        home = self._sentinels.get(id(sentinel))
        return (getattr, home) if home else NotImplemented

    def _reduce_builtin(self, function: Any) -> Any:
        if is_replaced_builtin(function):
            return libraries.original, (function.__module__, function.__name__)
        if isinstance(function.__module__, str) and function.__module__ in sys.modules:
            self.code.libraries.add(function.__module__)
        return NotImplemented

    def _note_generator(self, generator: Any) -> Any:
        if type(generator).__name__ == "SystemRandom":
            return type(generator), ()

        if isinstance(generator, torch.Generator) and generator.device.type == "cpu":
            return (torch.Generator, (), generator_state(generator), None, None, set_generator_state)
        return NotImplemented


class _Trial(Packer):
    """Finds out whether one part of a dump can travel.

    It goes neither into what is known to travel, nor into other parts that may stay behind. In a large
    body of code those lead to each other, and trials within trials would never end.
    """

    def __init__(self, dump: Packer) -> None:
        super().__init__(_NoFile(), remote=dump.sent.remote, known=dump.code)
        self._tried = dump._tried

    def can_ship(self, thing: Any) -> bool:
        return False

    def reducer_override(self, thing: Any) -> Any:
        if self._tried.get(id(thing), (None, False))[1]:
            return bool, ()
        return super().reducer_override(thing)

    def _reduce_with_hooks(self, thing: Any) -> Any:
        return obey(thing)


def _is_plain_data(thing: Any) -> bool:
    if type(thing) is np.ndarray:
        return thing.flags.owndata and not thing.dtype.hasobject
    return is_plain(thing) or (type(thing) is torch.Tensor and thing.is_cpu and not thing.is_shared())


def _keep_inline(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    raw = buffer.raw()
    if raw.nbytes < _OUT_OF_BAND_BYTES:
        return True
    large.append(raw)
    return False


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        return rebuild.cell, (), (cell.cell_contents,), None, None, rebuild.fill_cell
    except ValueError:
        return rebuild.cell, ()


def _reduce_type_variable(variable: Any) -> Any:
    options = {"infer_variance": True} if getattr(variable, "__infer_variance__", False) else {}
    kind: Any = type(variable)
    return functools.partial(kind, **options), (variable.__name__,)
