"""The pickler that takes a dataset to a fresh worker."""

import contextlib
import copyreg
import enum
import functools
import gc
import mmap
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
from surefeed._base.generator_states import GENERATORS, generator_state, set_generator_state
from surefeed._introspection import origins
from surefeed._introspection.objects import is_plain
from surefeed._pickling import faithful
from surefeed._shipping.code import rebuild
from surefeed._shipping.code.reducers import CodePacker
from surefeed._shipping.data import handles, hooks, instances, lossy
from surefeed._shipping.data.buffers import BufferPacker
from surefeed._shipping.descriptors import SentDescriptors
from surefeed._shipping.process import changes
from surefeed._shipping.process.changes import step_of
from surefeed._shipping.steps import Call, Later, ignore

_OUT_OF_BAND_BYTES = 4096


class _Counter:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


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
        offers: Sequence[changes.Setting] = (),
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
        self._losses = lossy.Losses(self.can_ship)
        self._singletons = instances.singletons()
        self._sentinels: dict[int, Any] = {}
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}

    def pack(self, *parts: Any) -> None:
        """Unpickles as a list: the parts, and what their code reaches."""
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
        """What the things shipped so far call for. It ends with a further round."""
        steps = self.code.remainder() + self._losses.steps(self.code.names | self.code.strings)
        steps += [step_of(change) for change in self.offers if self.code.uses(change)]
        self.offer(self.offers)
        return [*steps, Later(self._remainder)] if steps else []

    def offer(self, settings: Sequence[changes.Setting]) -> None:
        """Keep those of these settings that the code shipped so far does not use, for later payloads."""
        self.offers = [change for change in settings if not self.code.uses(change)]

    def can_ship(self, thing: Any) -> bool:
        """For the parts that may stay behind, such as a cache's entries."""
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
            hooks.Protected: hooks.reduce_protected,
            object: self._reduce_sentinel,
            memoryview: lambda view: (memoryview, (np.asarray(view),)),  # cloudpickle would give bytes
            types.MappingProxyType: lambda view: (kind, (gc.get_referents(view)[0],)),  # it stays a view
            mmap.mmap: self.buffers.reduce_mmap,
            threading.local: lambda local: instances.reduce_thread_local(local, self.can_ship),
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
        elif hooks.has_own_hooks(kind):
            return self._reduce_with_hooks
        if handle_reducer := handles.reducer_for(kind):
            return lambda thing: handle_reducer(thing, self)
        if faithful_reducer := faithful.reducer_for(kind, origins.holds_own_code):
            return faithful_reducer
        return self._losses.note if lossy.may_lose_attributes(kind) else None

    def _reduce_with_hooks(self, thing: Any) -> Any:
        return hooks.reduce_with_hooks(thing, self.can_ship)

    def _reduce_alias(self, alias: Any) -> Any:
        """Its value follows it, and so may name it."""
        value: Any = object
        with contextlib.suppress(NameError):  # it names what only a type checker imports
            value = alias.__value__
        stars = {"TypeVarTuple": "*", "ParamSpec": "**"}
        parameters = [stars.get(type(each).__name__, "") + each.__name__ for each in alias.__type_params__]
        return rebuild.type_alias, (alias.__name__, parameters), [value], None, None, rebuild.fill_alias

    def _reduce_class(self, kind: type) -> Any:
        if instances.is_replaced_builtin(kind):
            return changes.original, (kind.__module__, kind.__name__)
        reduced = self.code.reduce_class(kind)
        return super().reducer_override(kind) if reduced is None else reduced

    def _reduce_module(self, module: types.ModuleType) -> Any:
        companions = [thing for library in integrations.loaded() for thing in library.travels_with(module)]
        reduced = self.code.reduce_module(module)
        return (*reduced, companions, None, None, ignore) if companions else reduced

    def _reduce_sentinel(self, sentinel: object) -> Any:
        """A library tells its own `object()` by identity, which a copy would not have."""
        self._sentinels = self._sentinels or instances.library_sentinels()
        home = self._sentinels.get(id(sentinel))
        return (getattr, home) if home else NotImplemented

    def _reduce_builtin(self, function: Any) -> Any:
        if instances.is_replaced_builtin(function):
            return changes.original, (function.__module__, function.__name__)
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
        super().__init__(_Counter(), remote=dump.sent.remote, known=dump.code)
        self._tried = dump._tried

    def can_ship(self, thing: Any) -> bool:
        return False

    def reducer_override(self, thing: Any) -> Any:
        if self._tried.get(id(thing), (None, False))[1]:
            return bool, ()
        return super().reducer_override(thing)

    def _reduce_with_hooks(self, thing: Any) -> Any:
        return hooks.obey(thing)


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


def size_of(thing: Any) -> int | None:
    """The bytes that it would add to a payload, or None if it can't be shipped."""
    counter = _Counter()
    packer = Packer(counter, remote=False)
    try:
        pickle.Pickler.dump(packer, thing)
    except Exception:  # that is the answer
        return None
    return counter.size + sum(buffer.nbytes for buffer in packer.large)


def _reduce_type_variable(variable: Any) -> Any:
    options = {"infer_variance": True} if getattr(variable, "__infer_variance__", False) else {}
    kind: Any = type(variable)
    return functools.partial(kind, **options), (variable.__name__,)
