"""Run a copy of the dataset's `__getitem__` on stand-ins, and record what it does.

The copy has the function's own bytecode, but other globals, builtins and closure cells. So it can have no side
effect, and needs no source. Every attribute and global that it reads is guarded.
"""

import builtins
import collections.abc
import enum
import functools
import inspect
import operator
import pathlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from surefeed._base import integrations
from surefeed._fastpath import concat, functions, gather, pictures
from surefeed._fastpath.guards import MISSING, Guards
from surefeed._fastpath.plan import Builder, Node
from surefeed._fastpath.symbols import GaveUp, Method, Symbol, proxy_of, symbol_of
from surefeed._fastpath.values import ARRAYS, MOST_ITEMS, Value, constant_array
from surefeed._introspection import origins
from surefeed._introspection.bytecode import facts_of, nested_code, steps_of

MARK = "__surefeed_traced__"  # in the globals of each copy
_IMMUTABLE = frozenset((int, float, bool, str, bytes, type(None), type(...), torch.dtype, torch.device))
_ON_PROXIES = frozenset(map(id, (len, iter, tuple, list, dict, zip, enumerate, bool, min, max, abs, slice)))
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_DEEPEST_CALL, _LONGEST_RANGE = 16, 256


@functools.lru_cache(maxsize=1 << 10)
def _unseen_step(code: types.CodeType) -> str | None:
    """Return what the code does that no stand-in would notice, if anything."""
    if code.co_flags & _NOT_PLAIN:
        return "it calls a generator or a coroutine"
    for each in nested_code(code):
        steps = steps_of(each)
        for before, step in zip([steps[0], *steps], steps):
            is_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
            if is_outer or step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                return f"it assigns to {step.argval}"
            # Python 3.14 asks whether `tuple` is the builtin before `tuple(...)`, and calls it either way.
            is_with_none = before.opname == "LOAD_CONST" and before.argval is None
            is_harmless = is_with_none or before.opname == "LOAD_COMMON_CONSTANT"
            if step.opname == "IS_OP" and not is_harmless:
                return "it compares by identity"
            if step.opname.startswith(("MATCH_", "IMPORT_")):
                return "it has an import or a match statement"
    return None


class Trace(Builder):
    def __init__(self, guards: Guards, *, takes_pictures: bool) -> None:
        super().__init__(guards, takes_pictures=takes_pictures)
        self._known: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self.libraries = integrations.loaded()

    def sample_of(self, dataset: Any, index: Any) -> Any:
        """Return `dataset[index]`, as containers of proxies. Raises GaveUp."""
        self.dataset = dataset
        try:
            sample = self.stand_in(dataset)[proxy_of(Value(self, 0, index))]
        except Exception as error:  # only an immutable dataset, such as a tuple, is not behind a proxy
            raise GaveUp(f"it meets {type(error).__name__}") from None
        if self.refusal:
            raise GaveUp(self.refusal)
        return sample

    def stand_in(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in _IMMUTABLE or issubclass(kind, (np.dtype, np.number, np.bool_)):
            return thing
        if kind is tuple and len(thing) <= MOST_ITEMS:
            return tuple(map(self.stand_in, thing))
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, proxy_of(self._symbol_for(thing))
        return self._known[id(thing)][1]

    def _symbol_for(self, thing: Any) -> Symbol:
        if type(thing) in ARRAYS:
            return constant_array(self, thing)
        if type(thing) in (list, tuple, dict, range):
            return Container(self, thing)
        for library in self.libraries:
            if symbol := library.symbol_for(self, thing):
                return symbol  # type: ignore[no-any-return]
        return Known(self, thing)

    def run(self, function: types.FunctionType, *arguments: Any, **keywords: Any) -> Any:
        code = self.guards.same(getattr, function, "__code__")
        if reason := _unseen_step(code) or (self._depth >= _DEEPEST_CALL and "its calls nest too deeply"):
            raise GaveUp(f"{reason} in {function.__qualname__}")
        home: dict[str, Any] = {MARK: True, "__builtins__": {}}
        for name in facts_of(code).globals:
            value = self.guards.same(function.__globals__.get, name, MISSING)
            value = self.guards.same(vars(builtins).get, name, MISSING) if value is MISSING else value
            home[name] = proxy_of(Symbol(self)) if value is MISSING else self.stand_in(value)
        cells = [self.stand_in(self.guards.same(origins.cell_contents, cell)) for cell in function.__closure__ or ()]
        defaults = tuple(map(self.stand_in, self.guards.same(getattr, function, "__defaults__") or ()))
        copy = types.FunctionType(code, home, function.__name__, defaults, tuple(map(types.CellType, cells)))
        named = self.guards.same(getattr, function, "__kwdefaults__") or {}
        copy.__kwdefaults__ = {name: self.stand_in(value) for name, value in named.items()}
        self._depth += 1
        try:
            return copy(*arguments, **keywords)
        finally:
            self._depth -= 1


class Container(Symbol):
    """A list, a tuple, a dict or a range of the dataset's."""

    def __init__(self, trace: Trace, thing: Any) -> None:
        super().__init__(trace)
        self._thing = thing

    @property
    def title(self) -> str:
        return f"a {type(self._thing).__name__}"

    def kind(self) -> type:
        return type(self._thing)

    def length(self) -> int:
        return int(self.trace.guards.equal(len, self._thing))

    def truth(self) -> bool:
        return bool(self.length())

    def contains(self, key: Any) -> bool:
        if type(key) not in _IMMUTABLE or type(self._thing) is not dict:
            return super().contains(key)
        return bool(self.trace.guards.same(operator.contains, self._thing, key))

    def _keys(self) -> Any:
        if self.length() > MOST_ITEMS:
            self.give_up("loops over a long container,")
        if type(self._thing) is not dict:
            return range(len(self._thing))
        return [self.trace.stand_in(key) for key in self.trace.guards.equal(list, self._thing)]

    def iterate(self) -> Iterator[Any]:
        return iter(self._keys() if type(self._thing) is dict else [self.item(key) for key in self._keys()])

    def plain(self) -> Any:
        return functions.plain(list(self.iterate())) if type(self._thing) is list else self.give_up("passes")

    def attribute(self, name: str) -> Any:
        views = {"keys": lambda key: key, "values": self.item, "items": lambda key: (key, self.item(key))}
        if type(self._thing) is not dict or name not in views:
            return super().attribute(name)
        return Method(self.trace, lambda: [views[name](key) for key in self._keys()])  # type: ignore[no-untyped-call]

    def item(self, key: Any) -> Any:
        thing, value = self._thing, symbol_of(key)
        if type(key) in (int, str):
            guard = self.trace.guards.equal if type(thing) is range else self.trace.guards.same
            return self.trace.stand_in(guard(operator.getitem, thing, key))
        if not isinstance(value, Value) or value.is_constant:
            return super().item(key)
        self.trace.parts["rows"] = None
        if type(thing) is dict and type(value.example) is str:
            return value.each(lambda _, keys: gather.items(thing, keys), thing[value.example])
        if type(thing) is dict and value.is_tensor:
            return super().item(key)
        if value.number == 0:  # the sampler's own list serves, and no array of it may be needed
            source = Value(self.trace, self.trace.add(Node(lambda run: run.keys, ())), None)
            return source.each(lambda _, keys: gather.items(thing, keys), thing[value.example])
        index = value.positions()
        return index.each(lambda _, indices: gather.items(thing, indices.tolist()), thing[index.example])


class Known(Symbol):
    """Any other object: a module, a function, a class, or an instance of a class that is written in Python."""

    trace: Trace

    def __init__(self, trace: Trace, thing: Any) -> None:
        super().__init__(trace)
        self.thing = thing

    @property
    def title(self) -> str:
        kind = type(self.thing)
        is_named = issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType))
        return str(self.thing.__name__) if is_named else f"an object of type {kind.__name__}"

    def kind(self) -> type:
        if type(self._member("__class__")) is not types.GetSetDescriptorType:
            return super().kind()
        return type(self.thing)

    def plain(self) -> Any:
        is_path = type(self.thing) is pathlib.PosixPath
        is_class = isinstance(self.thing, type)
        is_dtype = is_class and (self.thing in (int, float, bool) or np.generic in self.thing.__mro__)
        return self.thing if is_path or is_dtype else self.give_up("passes")

    def _member(self, name: str) -> Any:
        """Return what the object's class has under this name, as it stands in the class."""
        kind = self.trace.guards.same(type, self.thing)
        member = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), MISSING)
        if getattr(kind, name, MISSING) is getattr(kind, name, MISSING):  # else it is bound anew, and is not planned
            self.trace.guards.same(getattr, kind, name, MISSING)
        return member

    def _own(self, name: str) -> Any:
        if not type(self.thing).__dictoffset__:  # it has slots only
            return MISSING
        own = self.trace.guards.same(object.__getattribute__, self.thing, "__dict__")
        return self.trace.guards.same(own.get, name, MISSING)

    def attribute(self, name: str) -> Any:
        thing, guards = self.thing, self.trace.guards
        if type(thing) is types.ModuleType:
            value = guards.same(vars(thing).get, name, MISSING)
            return super().attribute(name) if value is MISSING else self.trace.stand_in(value)
        lookup = self._member("__getattribute__")
        is_usual = lookup is object.__getattribute__ or type(thing) is types.SimpleNamespace
        member = self._member(name)
        if not is_usual or name in ("__class__", "__dict__"):
            return super().attribute(name)
        if type(member) is property and type(member.fget) is types.FunctionType:
            return self.trace.run(member.fget, proxy_of(self))
        if type(member) is types.MemberDescriptorType:
            return self.trace.stand_in(guards.same(member.__get__, thing))
        if hasattr(type(member), "__set__"):
            return super().attribute(name)
        if (value := self._own(name)) is not MISSING:
            return self.trace.stand_in(value)
        if member is vars(collections.abc.Mapping)["items"]:
            return Method(self.trace, lambda: [(key, proxy_of(self.item(key))) for key in self.iterate()])
        if type(member) is types.FunctionType:
            return Method(self.trace, functools.partial(self.trace.run, member, proxy_of(self)))
        if type(member) is staticmethod:
            return self.trace.stand_in(member.__func__)
        if member is MISSING or hasattr(type(member), "__get__"):
            return super().attribute(name)
        return self.trace.stand_in(member)

    def _special(self, name: str, action: str, /, *arguments: Any, **keywords: Any) -> Any:
        if type(member := self._member(name)) is not types.FunctionType:
            self.give_up(action)
        return self.trace.run(member, proxy_of(self), *arguments, **keywords)

    def item(self, key: Any) -> Any:
        thing, reader = self.thing, self._member("__getitems__")
        has_own_reader = self._own("__getitems__") is not MISSING
        is_stock = reader in (MISSING, None) or (
            type(thing) in (Subset, StackDataset) and self.trace.guards.is_unpatched(type(thing))
        )
        if has_own_reader or not is_stock:
            self.give_up("has its own __getitems__ in")
        if type(thing) is ConcatDataset and self.trace.guards.is_unpatched(ConcatDataset):
            return concat.sample_of(self.trace, thing, symbol_of(key), Trace)
        if thing is self.trace.dataset and self._member("__getattr__") is not MISSING:
            self.give_up("may forward __getitems__ in")
        before = self.trace.drawing_nodes
        sample = self._special("__getitem__", "indexes", key)
        if type(thing) is StackDataset and self.trace.drawing_nodes > before + 1:
            self.give_up("draws for one dataset after the other in")
        return sample

    def length(self) -> int:
        return operator.index(self._special("__len__", "takes the length of"))

    def iterate(self) -> Iterator[Any]:
        return iter(self._special("__iter__", "loops over"))

    def truth(self) -> bool:
        if self._member("__bool__") is self._member("__len__") is MISSING:
            return True
        return super().truth()

    def operate(self, operation: Any, *operands: Any, in_place: bool = False) -> Any:
        are_members = all(isinstance(each, Known) and isinstance(each.thing, enum.Enum) for each in operands)
        if are_members and operation in (operator.eq, operator.ne) and self._member("__eq__") is object.__eq__:
            return operation(*(each.thing for each in operands))
        return super().operate(operation)

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        thing = self.thing
        if id(thing) in _ON_PROXIES:  # these only use their arguments in ways that a proxy hears of
            return thing(*arguments, **keywords)
        if planned := functions.FUNCTIONS.get(id(thing)):
            return planned(*arguments, **keywords)
        if thing is range and len(found := range(*arguments)) <= _LONGEST_RANGE:
            return found
        if thing is isinstance:
            return _is_instance(*arguments)
        if thing is torch.is_tensor and not origins.is_own_function(self.thing):
            return issubclass(_kind_of(*arguments), torch.Tensor)
        if steps := pictures.steps_of(self.trace, thing):
            return pictures.transformed(steps, *arguments, **keywords)
        if hasattr(type(thing), "__surefeed_cache__"):
            inner = symbol_of(self.trace.stand_in(self.trace.guards.same(getattr, thing, "__wrapped__")))
            if type(inner) is not pictures.Reader:
                inner.give_up("caches")
            return pictures.Reader(self.trace, thing).call(*arguments)
        if type(thing) is types.FunctionType and origins.is_own_function(thing):
            return self.trace.run(thing, *arguments, **keywords)
        if origins.is_own_class(type(thing)) and not isinstance(thing, (type, torch.nn.Module)):
            return self._special("__call__", "calls", *arguments, **keywords)
        return super().call()


def _kind_of(thing: Any) -> type:
    symbol = symbol_of(thing)
    return type(thing) if symbol is thing else symbol.kind()


def _is_instance(thing: Any, wanted: Any) -> bool:
    classes = [getattr(symbol_of(each), "thing", None) for each in (wanted if type(wanted) is tuple else [wanted])]
    if not all(type(each) is type or each is torch.Tensor for each in classes):
        raise GaveUp("it asks whether a value is an instance of an abstract class")
    return issubclass(_kind_of(thing), tuple(classes))  # type: ignore[arg-type]
