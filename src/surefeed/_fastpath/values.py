"""Symbols for data: the index, the dataset's arrays and containers, and all that is computed from them."""

import collections
import copy
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from surefeed._fastpath import table
from surefeed._fastpath.columns import ARRAYS
from surefeed._fastpath.graph import Node
from surefeed._fastpath.guards import MISSING, is_stock_function
from surefeed._fastpath.symbols import OPERATORS, Method, Symbol, proxy_of, symbol_of
from surefeed._fastpath.table import Entry

if TYPE_CHECKING:
    from surefeed._fastpath.tracer import Trace

MOST_ITEMS = 64  # in a container that traced code loops over
_MOST_SETTINGS = 4096  # in a list of the dataset's that is taken as a literal
_IN_PLACE = {getattr(operator, f"i{name}"): getattr(operator, f"__{name}__") for name in OPERATORS}
_ITEM, _WRITE = Entry(takes_any=True), Entry(writes=True)
_VIEWS = ("keys", "values", "items")


def _view(symbol: Symbol, name: str) -> Method:
    """Return `keys`, `values` or `items` of a mapping."""

    def view() -> list[Any]:
        keys = list(symbol.iterate())
        items = [] if name == "keys" else [proxy_of(symbol.item(key)) for key in keys]
        return {"keys": keys, "values": items, "items": list(zip(keys, items))}[name]

    return Method(symbol.trace, view)


class Value(Symbol):
    """The result of a node. In a `collate_fn`, `place` says of which sample."""

    def __init__(self, trace: "Trace", node: Node, place: int | None = None) -> None:
        super().__init__(trace)
        self.node, self.place, self.example = node, place, node.example

    @property
    def title(self) -> str:
        return f"a value of type {self.kind().__name__}"

    def kind(self) -> type:
        return self.node.kind or type(self.example)

    def as_argument(self) -> Node:
        return self.node

    def fact(self, name: str, read: Callable[[Any], Any]) -> Any:
        """Return something as it is. A batch in which it differs goes the ordinary way."""
        self.trace.check(self.node, name, read)
        return read(self.example)

    def attribute(self, name: str) -> Any:
        kind, example, is_static = type(self.example), self.example, self.node.is_static
        is_array = self.node.form is not None and hasattr(example, "shape")
        if (is_array and name in ("ndim", "dtype", "device")) or (name == "shape" and is_static):
            return self.fact(name, operator.attrgetter(name))
        if is_array and hasattr(kind, "numel") and (name == "dim" or (is_static and name in ("size", "numel"))):
            return Method(self.trace, lambda *axis: self.fact(f"{name}{axis}", operator.methodcaller(name, *axis)))
        if name in _VIEWS and isinstance(example, Mapping) and table.listed_class(kind):
            return _view(self, name)
        is_field = not hasattr(kind, name) and not name.startswith("_")
        entry = table.method_entry(kind, "__getattr__" if is_field else name)
        if entry is None:
            return self._field(name)
        member = self.trace.guards.same(getattr, kind, name, MISSING)
        if is_field or entry.is_attribute:
            return self.trace.call_as(name, getattr, entry, self, name)
        if not is_stock_function(member, kind.__module__):
            self.give_up(f"uses a patched .{name} of")
        # Pictures of several formats may meet at one node, and each has methods of its own.
        function = member if self.node.kind is kind and kind.__module__ != "PIL.Image" else _method_named(name)
        return Method(
            self.trace, lambda *given, **named: self.trace.call_as(name, function, entry, self, *given, **named)
        )

    def _field(self, name: str) -> Any:
        """Return an attribute of a record, such as a dataclass or a named tuple, if no code runs to get it."""
        kind = type(self.example)
        member = self.trace.guards.same(getattr, kind, name, MISSING)
        is_stored = type(member) is types.MemberDescriptorType or type(member).__name__ == "_tuplegetter"
        is_plain = not hasattr(type(member), "__get__") and not hasattr(kind, "__getattr__")
        if not (is_stored or is_plain) or type(kind.__getattribute__) is not types.WrapperDescriptorType:
            return super().attribute(name)
        return self.trace.call_as(name, getattr, _ITEM, self, name)

    def _entry(self, name: str) -> Entry | None:
        kind = type(self.example)
        is_named_tuple = issubclass(kind, tuple) and kind.__getitem__ is tuple.__getitem__
        return table.method_entry(tuple if is_named_tuple else kind, name)

    def length(self) -> Any:
        entry = self._entry("__len__") or self.give_up("takes the length of")
        return self.fact("length", len) if self.node.is_static else self.trace.call_as("len", len, entry, self)

    def iterate(self) -> Iterator[Any]:
        is_mapping = isinstance(self.example, Mapping) and self._entry("__len__")
        if not (is_mapping or isinstance(self.example, (*ARRAYS, list, tuple))) or len(self.example) > MOST_ITEMS:
            return super().iterate()
        if is_mapping:
            return iter(self.fact("list of keys", list))
        return iter([self.item(place) for place in range(self.fact("length", len))])

    def contains(self, key: Any) -> bool:
        if not isinstance(self.example, Mapping) or type(key) is not str:
            return super().contains(key)
        return key in list(self.iterate())

    def truth(self) -> bool:
        return bool(self.fact("condition", bool)) if self.node.is_constant and self.node.is_static else super().truth()

    def item(self, key: Any) -> Any:
        entry = self._entry("__getitem__") or self.give_up("indexes")
        is_row = self.node.is_constant and isinstance(self.example, (*ARRAYS, list, tuple))
        if not table.is_known(getattr(symbol_of(key), "example", None)):
            symbol_of(key).give_up("indexes with")
        if type(self.example) is list and type(key) is slice:
            entry = entry._replace(is_new="always")
        return self.trace.call_as("rows" if is_row else "indexing", operator.getitem, entry, self, key)

    def set_item(self, key: Any, item: Any) -> None:
        if not isinstance(self.example, (*ARRAYS, list, Mapping)) or not self._entry("__getitem__"):
            self.give_up("writes to")
        self.trace.call_as("assignment", operator.setitem, _WRITE, self, key, item)

    def operate(self, operation: Callable[..., Any], *operands: Any) -> Any:
        if operation not in _IN_PLACE:
            return self.trace.call(operation, *operands)
        if not hasattr(self.example, f"__{operation.__name__}__"):
            return self.trace.call(_IN_PLACE[operation], *operands)
        self.trace.call_as(operation.__name__, operation, _WRITE, *operands)
        return self


def _method_named(name: str) -> Callable[..., Any]:
    return lambda thing, *arguments, **keywords: getattr(thing, name)(*arguments, **keywords)


def _are_settings(thing: Any, depth: int = 2) -> bool:
    if type(thing) in (list, tuple) and depth:
        return len(thing) <= _MOST_SETTINGS and all(_are_settings(each, depth - 1) for each in thing)
    return table.is_immutable(thing)


class Container(Value):
    """A list, a tuple, a dict or a range of the dataset's. What a literal key finds in it is guarded."""

    CLASSES = (list, tuple, dict, collections.OrderedDict, range)

    def as_argument(self) -> Any:
        """A list of settings, such as the names of columns, is a literal, so that a rule can go by it."""
        if type(self.example) is list and _are_settings(self.example):
            self.trace.guards.unchanged(self.example, settings := copy.deepcopy(self.example))
            return settings
        return self.node

    def fact(self, name: str, read: Callable[[Any], Any]) -> Any:
        return self.trace.guards.equal(read, self.example)

    def contains(self, key: Any) -> bool:
        if not table.is_immutable(key) or not (isinstance(self.example, dict) or _are_settings(self.example)):
            self.give_up("searches")
        return bool(self.trace.guards.same(operator.contains, self.example, key))

    def iterate(self) -> Iterator[Any]:
        found = super().iterate() if type(self.example) is not range else iter(self.fact("", list))
        return map(self.trace.stand_in, found) if isinstance(self.example, dict) else found

    def attribute(self, name: str) -> Any:
        if name == "get" and isinstance(self.example, dict):
            return Method(self.trace, self._get)
        return _view(self, name) if name in _VIEWS else Value(self.trace, self.node).attribute(name)

    def _get(self, key: Any, default: Any = None) -> Any:
        if table.is_immutable(key):
            return self.item(key) if self.contains(key) else default
        return self.trace.call_as("get", dict.get, _ITEM, Value(self.trace, self.node), key, default)

    def item(self, key: Any) -> Any:
        if type(key) in (int, str):
            guard = self.trace.guards.equal if type(self.example) is range else self.trace.guards.same
            return self.trace.stand_in(guard(operator.getitem, self.example, key))
        return Value(self.trace, self.node).item(key)
