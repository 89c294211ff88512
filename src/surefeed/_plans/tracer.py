"""Run a copy of the dataset's `__getitem__` on stand-ins, and record what it does.

The copy has the function's own bytecode, but other globals, builtins and closure cells. So it can have no side
effect, and needs no source. Every attribute and global that it reads is guarded.
"""

import builtins
import collections.abc
import enum
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from surefeed._base import integrations, torch_internals
from surefeed._objects import origins
from surefeed._objects.reach import facts_of
from surefeed._plans import collation, graph, indexing, pictures, rules, symbols
from surefeed._plans.graph import Batched, Entry, Node, Unfit
from surefeed._plans.guards import MISSING, Guards
from surefeed._plans.recorder import MOST_ITEMS, Container, Recorder, Value, nodes_in, rebuilt
from surefeed._plans.run import Run, Schedule, Tools, draw_words
from surefeed._plans.symbols import GaveUp, Method, Symbol, proxy_of, symbol_of

# A `ConcatDataset`: each part gets a plan of its own, and their columns are merged.

_MOST_PARTS = 16


def _layout(part: Any) -> Any:
    """Return what must be the same in the samples of all parts."""
    if (fields := graph.fields_of(part)) is not None:
        return [(key, _layout(each)) for key, each in fields.items()]
    if (items := graph.items_of(part)) is not None:
        return part.kind, [*map(_layout, items)]
    if type(part) is not Node:
        return type(part), part
    has_strides = part.form and len(part.form[1]) > 2
    return part.kind, part.form, has_strides and graph.strides_of(part.example), getattr(part.example, "is_cuda", 0)


def _merged(pieces: list[Any], order: np.ndarray, example: Any) -> Any:
    """Return the column that has the pieces' samples, each at its place."""
    if all(isinstance(piece, graph.ARRAYS) for piece in pieces):
        join: Any = torch.cat if isinstance(pieces[0], torch.Tensor) else np.concatenate
        return join(pieces)[order]
    items = [each for piece in pieces for each in (piece if type(piece) is list else graph.unstacked(piece, example))]
    return [items[place] for place in order]


def sample_of(trace: "Trace", dataset: Any, index: Any) -> Any:
    guards, facts = trace.guards, trace.facts
    parts = guards.same(getattr, dataset, "datasets")
    ends = np.array(guards.equal(lambda: list(dataset.cumulative_sizes)))
    if (
        not isinstance(index, Value)
        or type(index.example) not in (int, np.int64)
        or guards.equal(len, parts) > _MOST_PARTS
    ):
        raise GaveUp(f"a ConcatDataset has more than {_MOST_PARTS} parts, or an unusual index")
    starts, key_type = np.array([0, *ends[:-1]]), type(index.example)
    traces = [type(trace)(guards, key_type(0), takes_pictures=trace.takes_pictures) for _ in parts]
    samples = []
    for place, own in enumerate(traces):
        try:
            part = own.stand_in(guards.same(operator.getitem, parts, place))
            samples.append(own.output_of(own.item(part, own.value(own.nodes[0]))))
        finally:
            own.close()
    draws = [(own.facts.words, any(node.draws and not node.rule for node in own.nodes)) for own in traces]
    if any(_layout(sample) != _layout(samples[0]) for sample in samples) or len(set(draws)) > 1:
        raise GaveUp("the parts of a ConcatDataset differ in their samples or their draws")
    leaves = [list(nodes_in(sample)) for sample in samples]
    for own in traces:
        pictures.put_decoding_off(own.nodes, guards)
    schedules = [Schedule(own.nodes, used) for own, used in zip(traces, leaves)]
    for name in ("reads_files", "maps_files", "is_on_gpu", "has_pictures", "has_photos"):
        setattr(facts, name, any(getattr(each.facts, name) for each in (trace, *traces)))
    facts.fewest_samples = max(facts.fewest_samples, sum(own.facts.fewest_samples for own in traces))
    words, is_in_order = draws[0][0], any(schedule.in_order for schedule in schedules)

    def compute(run: Run, indices: np.ndarray) -> tuple[Any, ...]:
        if indices.min() < 0 or indices.max() >= ends[-1]:
            raise Unfit("an index is negative or out of range")
        owners, drawn = np.searchsorted(ends, indices, "right"), draw_words(run.count, words)
        order = np.arange(run.count) if is_in_order else np.argsort(owners, kind="stable")
        pieces = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            part = owners[places[0]]
            tools = Tools(note_sample=lambda place, places=places: run.tools.note_sample(places[place]))  # type: ignore[misc]
            keys = indices[places] - starts[part]
            own = Run(schedules[part], keys.tolist() if key_type is int else list(keys), tools, words and drawn[places])
            pieces.append([own.items(node) if node.is_constant else own.column(node) for node in leaves[part]])
            run.batched += own.batched
            run.looped += own.looped
        back = indexing.within(np.argsort(order), run.count)
        return tuple(_merged(list(each), back, node.example) for each, node in zip(zip(*pieces), leaves[0]))

    together = trace.by_rule("", Batched(compute, (index.node,)), (), draws=draws[0] != (0, False))
    merged = []
    for place, leaf in enumerate(leaves[0]):
        rule = Batched(lambda _, every, place=place: every[place], (together,), takes_any=True)
        merged.append(trace.by_rule("", rule, leaf.example))
    values = iter(merged)
    return rebuilt(samples[0], lambda _: proxy_of(trace.value(next(values))))


# The trace.

MARK = "__surefeed_traced__"  # in the globals of each copy
# These only use their arguments in ways that a proxy hears of.
_ON_PROXIES = frozenset(map(id, (iter, next, tuple, list, dict, zip, map, enumerate, reversed, bool, slice)))
_ITERATORS = (types.GeneratorType, map, zip)
_DEEPEST_CALL, _LONGEST_RANGE = 16, 256


class Trace(Recorder):
    def __init__(self, guards: Guards, index: Any, *, takes_pictures: bool) -> None:
        """Begin a trace. Without `takes_pictures`, it gives up at the first file or picture, before any read."""
        super().__init__(guards, index)
        self.takes_pictures, self.libraries = takes_pictures, integrations.loaded()
        self._known: dict[int, tuple[Any, Any]] = {}
        self._calls: list[tuple[types.FunctionType, Any]] = []  # each with its first argument
        self.default_collate: Any = None  # set while a `collate_fn` is traced
        rules.load()

    def close(self) -> None:
        """Let go of the stand-ins, which refer to the trace."""
        self._known.clear()

    def sample_of(self, dataset: Any, index: Any) -> Any:
        """Return what a loader gets from the dataset for the index, as containers of proxies."""
        symbol = symbol_of(self.stand_in(dataset))
        if type(dataset) is Subset and self.guards.is_unpatched(Subset) and "__getitems__" not in vars(dataset):
            inner = self.guards.same(getattr, dataset, "dataset")
            return self.sample_of(inner, self.item(symbol.attribute("indices"), index))
        if hasattr(symbol, "item_of_batch"):
            return symbol.item_of_batch(index)
        if isinstance(symbol, Known):
            symbol.refuse_batch_reader()
        return self.item(symbol, index)

    def item(self, container: Any, key: Any) -> Any:
        container = symbol_of(container)
        found = container.item(key) if isinstance(container, Symbol) else self.call(operator.getitem, container, key)
        return proxy_of(found)

    def value(self, node: Any, place: int | None = None) -> Any:
        """Return a node's symbol. A node that gives None is only checked, as no stand-in could answer `is None`."""
        if type(node) is not Node:
            return node
        return None if node.example is None else Value(self, node, place)

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Record the call of a function that the table has."""
        entry = graph.entry_of(function)
        if entry is None:
            raise GaveUp(f"it calls {function.__name__}")
        return self.call_as(function.__name__.strip("_"), function, entry, *arguments, **keywords)

    def call_as(self, name: str, function: Any, entry: Entry, /, *arguments: Any, **keywords: Any) -> Any:
        if entry.reads_file and not self.takes_pictures:
            raise GaveUp("it reads files")
        if self.batch_size and (entry.reads_file or entry.draws):
            raise GaveUp("it reads files or draws")
        arguments = tuple(list(each) if type(each) in _ITERATORS else each for each in arguments)
        return self.value(*self.record(name, function, entry, arguments, keywords))

    def stand_in(self, thing: Any) -> Any:
        """Return what traced code gets in place of an object."""
        if graph.is_immutable(thing) and not isinstance(thing, enum.Enum):
            return thing
        if type(thing) is tuple and len(thing) <= MOST_ITEMS:
            return tuple(map(self.stand_in, thing))
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, proxy_of(self._symbol_for(thing))
        return self._known[id(thing)][1]

    def _symbol_for(self, thing: Any) -> Symbol:
        if type(thing) in Container.CLASSES:
            return Container(self, self.source(thing))
        if graph.listed_class(type(thing)) and not isinstance(thing, collections.UserDict):
            return Value(self, self.source(thing))
        if self.default_collate and thing is torch_internals.stock_collate():
            return collation.stock_symbol(self, self.default_collate)
        for library in self.libraries:
            if symbol := library.symbol_for(self, thing):
                return symbol  # type: ignore[no-any-return]
        return Known(self, thing)

    def run(self, function: types.FunctionType, /, *arguments: Any, **keywords: Any) -> Any:
        code = self.guards.same(getattr, function, "__code__")
        if len(self._calls) >= _DEEPEST_CALL:
            raise GaveUp(f"its calls nest too deeply in {function.__qualname__}")
        home: dict[str, Any] = {MARK: True, "__builtins__": {}}
        for name in facts_of(code).globals:
            value = self.guards.same(function.__globals__.get, name, MISSING)
            value = self.guards.same(vars(builtins).get, name, MISSING) if value is MISSING else value
            home[name] = proxy_of(Symbol(self)) if value is MISSING else self.stand_in(value)
        cells = [self.stand_in(self.guards.same(origins.cell_contents, cell)) for cell in function.__closure__ or ()]
        defaults = tuple(map(self.stand_in, self.guards.same(getattr, function, "__defaults__") or ()))
        code = symbols.prepared_code(code, code.co_filename)
        copy = types.FunctionType(code, home, function.__name__, defaults, tuple(map(types.CellType, cells)))
        named = self.guards.same(getattr, function, "__kwdefaults__") or {}
        copy.__kwdefaults__ = {name: self.stand_in(value) for name, value in named.items()}
        self._calls.append((function, arguments[0] if arguments else None))
        try:
            return copy(*arguments, **keywords)
        finally:
            self._calls.pop()

    def parent(self, *given: Any) -> "Parent":
        """Return what `super()` gives."""
        function, first = self._calls[-1]
        if given:
            return Parent(symbol_of(given[1]), symbol_of(given[0]).thing)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        return Parent(symbol_of(first), cells["__class__"].cell_contents)


class Known(Symbol):
    """Any other object: a module, a function, a class, or an instance of a class that is written in Python."""

    def __init__(self, trace: Trace, thing: Any) -> None:
        super().__init__(trace)
        self.thing = thing

    @property
    def title(self) -> str:
        name = getattr(self.thing, "__name__", None) if callable(self.thing) or _is_module(self.thing) else None
        return name if isinstance(name, str) else f"an object of type {type(self.thing).__name__}"

    def kind(self) -> type:
        if type(self._member("__class__")) is not types.GetSetDescriptorType:
            return super().kind()
        return type(self.thing)

    def as_argument(self) -> Any:
        thing = self.thing
        is_dtype = isinstance(thing, type) and (thing in (int, float, bool, str) or issubclass(thing, np.generic))
        is_dtype = is_dtype or type(thing) is type(torch.FloatTensor)
        is_setting = isinstance(thing, (enum.Enum, torch.memory_format))
        return thing if is_dtype or is_setting else self.give_up("passes on")

    def _member(self, name: str) -> Any:
        """Return what the object's class has under this name, as it stands in the class."""
        return _found_in(self.trace.guards, self.trace.guards.same(type, self.thing).__mro__, name)

    def _own(self, name: str) -> Any:
        if not type(self.thing).__dictoffset__:  # it has slots only
            return MISSING
        own = self.trace.guards.same(object.__getattribute__, self.thing, "__dict__")
        return self.trace.guards.same(own.get, name, MISSING)

    def attribute(self, name: str, default: Any = MISSING) -> Any:
        thing, guards = self.thing, self.trace.guards
        if _is_module(thing):
            value = guards.same(vars(thing).get, name, MISSING)
            return super().attribute(name) if value is MISSING else self.trace.stand_in(value)
        if isinstance(thing, type):
            member = _found_in(guards, thing.__mro__, name)
            if type(member) is types.FunctionType or isinstance(member, enum.Enum):
                return self.trace.stand_in(member)
            return (
                self.trace.stand_in(guards.same(getattr, thing, name))
                if enum.Enum in thing.__mro__
                else self.bound(member, name)
            )
        is_usual = self._member("__getattribute__") is object.__getattribute__ or type(thing) is types.SimpleNamespace
        member = self._member(name)
        if not is_usual or name in ("__class__", "__dict__"):
            return super().attribute(name)
        if not hasattr(type(member), "__set__") and (value := self._own(name)) is not MISSING:
            return self.trace.stand_in(value)
        if member is MISSING and default is not MISSING and self._member("__getattr__") is MISSING:
            return default
        return self.bound(member, name)

    def bound(self, member: Any, name: str) -> Any:
        """Return what a member of the object's class gives as its attribute."""
        trace, is_class = self.trace, isinstance(self.thing, type)
        if type(member) is property and type(member.fget) is types.FunctionType and not is_class:
            return trace.run(member.fget, proxy_of(self))
        if type(member) is types.MemberDescriptorType or type(member).__name__ == "_tuplegetter":
            return trace.stand_in(trace.guards.same(member.__get__, self.thing))
        if member is vars(collections.abc.Mapping)["items"]:
            return Method(trace, lambda: [(key, proxy_of(self.item(key))) for key in self.iterate()])
        if member is vars(collections.abc.Mapping)["keys"]:
            return Method(trace, lambda: list(self.iterate()))
        if type(member) is types.FunctionType:
            return Method(trace, functools.partial(trace.run, member, proxy_of(self)))
        if type(member) is classmethod and type(member.__func__) is types.FunctionType:
            owner = trace.stand_in(self.thing if is_class else type(self.thing))
            return Method(trace, functools.partial(trace.run, member.__func__, owner))
        if type(member) is staticmethod:
            return trace.stand_in(member.__func__)
        if member is MISSING or hasattr(type(member), "__get__"):
            return Symbol.attribute(self, name)
        return trace.stand_in(member)

    def _special(self, name: str, action: str, /, *arguments: Any, **keywords: Any) -> Any:
        if type(member := self._member(name)) is not types.FunctionType:
            self.give_up(action)
        return self.trace.run(member, proxy_of(self), *arguments, **keywords)

    def refuse_batch_reader(self) -> None:
        """Give up if the dataset has a `__getitems__`, since a loader would call that."""
        is_stock = type(self.thing) is StackDataset and self.trace.guards.is_unpatched(StackDataset)
        if self._own("__getitems__") is not MISSING or not (
            is_stock or self._member("__getitems__") in (MISSING, None)
        ):
            self.give_up("has its own __getitems__ in")
        if self._member("__getattr__") is not MISSING:
            self.give_up("may forward __getitems__ in")
        parts = self.thing.datasets if is_stock else ()
        for part in parts.values() if isinstance(parts, dict) else parts:
            if hasattr(part, "__getitems__") and (type(part) is not Subset or hasattr(part.dataset, "__getitems__")):
                self.give_up("has a part with its own __getitems__ in")

    def item(self, key: Any) -> Any:
        thing, trace = self.thing, self.trace
        if type(thing) is ConcatDataset and trace.guards.is_unpatched(ConcatDataset):
            return sample_of(trace, thing, symbol_of(key))
        before = len(trace.nodes)
        sample = self._special("__getitem__", "indexes", proxy_of(key))
        if type(thing) is StackDataset and sum(node.draws for node in trace.nodes[before:]) > 1:
            self.give_up("draws for one dataset after the other in")
        return sample

    def length(self) -> Any:
        return self._special("__len__", "takes the length of")

    def iterate(self) -> Iterator[Any]:
        return iter(self._special("__iter__", "loops over"))

    def contains(self, key: Any) -> bool:
        return bool(self._special("__contains__", "searches", key))

    def truth(self) -> bool:
        if self._member("__bool__") is self._member("__len__") is MISSING:
            return True
        return super().truth()

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        thing, trace = self.thing, self.trace
        if (found := self._call_builtin(arguments, keywords)) is not MISSING:
            return found
        if steps := pictures.steps_of(trace, thing):
            return pictures.transformed(trace, steps, *arguments, **keywords)
        if graph.entry_of(thing):
            return trace.call(thing, *arguments, **keywords)
        if hasattr(type(thing), "__surefeed_cache__"):
            entry = graph.entry_of(trace.guards.same(getattr, thing, "__wrapped__"))
            if not entry or not entry.reads_file:
                self.give_up("calls the cached function")
            return trace.call_as("cached", thing, Entry(reads_file=True), *arguments, **keywords)
        if type(thing) is functools.partial:
            given = {name: trace.stand_in(value) for name, value in trace.guards.equal(dict, thing.keywords).items()}
            return trace.stand_in(thing.func)(*trace.stand_in(thing.args), *arguments, **given | keywords)
        if type(thing) is types.MethodType and type(thing.__func__) is types.FunctionType:
            return trace.stand_in(thing.__func__)(trace.stand_in(thing.__self__), *arguments, **keywords)
        if type(thing) is types.FunctionType and origins.is_own_function(thing):
            return trace.run(thing, *arguments, **keywords)
        if isinstance(thing, type) or not origins.is_own_class(type(thing)):
            return super().call()
        if self._member("__call__") is not torch.nn.Module.__call__:
            return self._special("__call__", "calls", *arguments, **keywords)
        if trace.guards.same(torch_internals.has_hooks, thing):
            self.give_up("has a hook on")
        return proxy_of(self.attribute("forward"))(*arguments, **keywords)

    def _call_builtin(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        thing, first = self.thing, symbol_of(arguments[0]) if arguments else None
        is_copied = type(first) is Value and (thing is list or thing is tuple) and not first.node.is_static
        if id(thing) in _ON_PROXIES and not is_copied:
            return thing(*arguments, **keywords)
        if thing is len:
            return first.length() if isinstance(first, Symbol) else len(first)  # type: ignore[arg-type]
        if thing is range and len(found := range(*arguments)) <= max(_LONGEST_RANGE, self.trace.batch_size):
            return found
        if thing is super:
            return self.trace.parent(*arguments)
        if thing is isinstance:
            return _is_instance(*arguments)
        if thing is torch.is_tensor and not origins.is_own_function(self.thing):
            return issubclass(_kind_of(*arguments), torch.Tensor)
        if thing is getattr and isinstance(first, Known):
            return first.attribute(*arguments[1:])
        if thing is hasattr and isinstance(first, Known):
            return first.attribute(arguments[1], ...) is not ...
        return MISSING


class Parent(Symbol):
    """What `super()` gives."""

    def __init__(self, instance: Known, kind: type) -> None:
        super().__init__(instance.trace)
        self._instance, self._kind = instance, kind

    def attribute(self, name: str) -> Any:
        order = type(self._instance.thing).__mro__
        return self._instance.bound(_found_in(self.trace.guards, order[order.index(self._kind) + 1 :], name), name)


def _found_in(guards: Guards, classes: tuple[type, ...], name: str) -> Any:
    """Return the first member of this name among the classes. It is guarded, unless it is bound anew each time."""
    if classes and getattr(classes[0], name, MISSING) is getattr(classes[0], name, MISSING):
        guards.same(getattr, classes[0], name, MISSING)
    return next((vars(each)[name] for each in classes if name in vars(each)), MISSING)


def _is_module(thing: Any) -> bool:
    return type(thing) is types.ModuleType


def _kind_of(thing: Any) -> type:
    symbol = symbol_of(thing)
    return type(thing) if symbol is thing else symbol.kind()


def _is_instance(thing: Any, wanted: Any) -> bool:
    classes = [getattr(symbol_of(each), "thing", None) for each in (wanted if type(wanted) is tuple else [wanted])]
    kind = _kind_of(thing)
    for each in classes:
        is_usual = type(each) is type or each is torch.Tensor or getattr(each, "__module__", "") == "collections.abc"
        if not is_usual or (kind.__module__ == "PIL.Image" and kind in each.__mro__[1:]):  # type: ignore[union-attr]
            raise GaveUp("it asks whether a value is an instance of an abstract class, or of a picture's format")
    return issubclass(kind, tuple(classes))  # type: ignore[arg-type]
