"""Record the calls of traced code as nodes, and keep track of which of them share memory."""

import collections
import copy
import dataclasses
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._plans import graph
from surefeed._plans.graph import ARRAYS, SHARED, Batched, Entry, Node, Whole, is_computed
from surefeed._plans.guards import MISSING, Guards, is_stock_function
from surefeed._plans.symbols import OPERATORS, GaveUp, Method, Symbol, proxy_of, symbol_of

if TYPE_CHECKING:
    from surefeed._plans.tracer import Trace

FEWEST_SAMPLES = 4  # in a batch that any plan takes
_MOST_NODES, _MOST_USES = 512, 20_000
_WRITING_OPTIONS = frozenset(("out", "inplace", "dst", "generator", "allow_pickle"))
_TYPED_TENSORS = frozenset(f"{kind}Tensor" for kind in ("", "Float", "Double", "Long", "Int", "Bool"))
_DISPLAY = Entry(is_new="always", takes_any=True)
_DISPLAYS: dict[type, Any] = {list: graph.make_list, tuple: graph.make_tuple}


def _read_only(thing: Any) -> Any:
    """Return a read-only view of an array, so that a call that would write to it raises."""
    if isinstance(thing, np.ndarray):
        thing = thing.view()
        thing.flags.writeable = False
    return thing


def _is_picture(thing: Any) -> bool:
    return integrations.is_instance(thing, "PIL.Image", "Image")


def _dtype_name(thing: Any) -> str:
    return str(thing.dtype).removeprefix("torch.")


@dataclasses.dataclass
class Facts:
    """What the loader needs to know about a plan."""

    words: int = 0  # that each sample takes from torch's generator, for the rules that draw
    reads_files: bool = False
    maps_files: bool = False
    is_on_gpu: bool = False
    has_pictures: bool = False
    has_photos: bool = False  # pictures that are large enough for the compiled kernels
    fewest_samples: int = FEWEST_SAMPLES  # a smaller batch gains nothing


class Recorder:
    """In a `collate_fn`, a value has the place of its sample, and a call is recorded once for all places."""

    def __init__(self, guards: Guards, index: Any) -> None:
        self.guards, self.facts = guards, Facts()
        self.nodes: list[Node] = []
        self.refusal = ""
        self.batch_size = 0  # while a `collate_fn` is traced
        self._uses = 0
        self._written: set[int] = set()
        self._converted: set[int] = set()  # the nodes that are new only as long as their input keeps its dtype
        self._for_places: dict[Any, Node] = {}
        self._repeats: collections.Counter[Any] = collections.Counter()
        self._finish(self._add("index", None), index)

    def count_use(self) -> None:
        self._uses += 1
        if self._uses > _MOST_USES + 200 * self.batch_size:
            raise GaveUp("it takes too many steps")

    def _add(self, name: str, function: Any, arguments: Any = (), keywords: Any = None) -> Node:
        if len(self.nodes) >= _MOST_NODES:
            raise GaveUp(f"a sample takes more than {_MOST_NODES} operations")
        self.nodes.append(Node(len(self.nodes), name, function, tuple(arguments), keywords or {}))
        return self.nodes[-1]

    def _finish(self, node: Node, example: Any) -> None:
        node.example, node.form = example, graph.form_of(example)
        node.kind = graph.listed_class(type(example)) if _is_picture(example) else type(example)
        is_large = isinstance(example, ARRAYS) and node.form and example.nbytes > graph.LARGE_BYTES
        node.is_large = not node.is_constant and bool(is_large or _is_picture(example))
        node.is_static = graph.is_immutable(example) and type(example) is not str

    def source(self, thing: Any) -> Node:
        """Return the node of one of the dataset's own objects. A plan reads that anew for each batch."""
        node = self._add("", None)
        node.is_constant, node.roots = True, frozenset([SHARED])
        self._finish(node, thing)
        node.is_static = True
        if isinstance(thing, ARRAYS):
            base: Any = thing
            while isinstance(base, np.ndarray):
                base = base.base
            self.facts.maps_files |= type(base).__name__ == "mmap"
            self.facts.is_on_gpu |= isinstance(thing, torch.Tensor) and thing.is_cuda
            if node.form:
                self.guards.equal(lambda: (graph.form_of(thing), graph.strides_of(thing)))
        return node

    def by_rule(self, name: str, rule: Batched, example: Any, *, draws: bool = False) -> Node:
        """Return a node that only its rule can compute."""
        node = self._add(name, None, rule.inputs)
        self._finish(node, example)
        node.rule, node.unstacks, node.draws, node.is_large = rule, True, draws, False
        node.is_new, node.roots = True, frozenset([node.number, SHARED])
        return node

    def for_batch(self, function: Any, *arguments: Any) -> Node:
        """Return a node of the collation, which has no example."""
        node = self._add("", function, arguments)
        node.is_constant, node.roots = True, frozenset([SHARED])
        return node

    def output_of(self, sample: Any) -> Any:
        """Return the node of a sample whose trace has ended."""
        found, _ = self.argument(sample, is_output=True)
        if self.refusal:
            raise GaveUp(self.refusal)
        self._settle_draws()
        return found

    def argument(self, thing: Any, *, is_output: bool = False) -> tuple[Any, int | None]:
        """Return what stands for an object of the traced code in a node, and the place of its sample, if any."""
        thing = symbol_of(thing)
        kind = type(thing)
        if isinstance(thing, Symbol):
            return thing.as_argument(), getattr(thing, "place", None)
        if kind not in (list, tuple, dict, slice):
            if not graph.is_immutable(thing) and kind is not range:
                raise GaveUp(f"it passes on an object of type {kind.__name__}")
            return thing, None
        given = (thing.start, thing.stop, thing.step) if kind is slice else thing.values() if kind is dict else thing
        found = [self.argument(each, is_output=is_output) for each in given]
        items, places = [item for item, _ in found], [place for _, place in found]
        if kind in _DISPLAYS and items and places == list(range(self.batch_size)) and len(set(items)) == 1:
            return Whole(items[0], kind), None
        keys = [tuple(thing)] if kind is dict else []
        function: Any = slice if kind is slice else _DISPLAYS.get(kind, graph.make_dict)
        if not any(map(is_computed, items)) and not (is_output and kind is not slice):
            return function(*keys, *items), None
        return self._at(places, "", function, _DISPLAY, [*keys, *items], {})

    def record(self, name: str, function: Any, entry: Entry, arguments: Any, keywords: Any) -> tuple[Any, int | None]:
        """Return the call's node and its place. A call on literals that gives an immutable value returns that."""
        found = [self.argument(each) for each in (*arguments, *keywords.values())]
        given, count = [each for each, _ in found], len(arguments)
        places = [place for _, place in found]
        return self._at(places, name, function, entry, given[:count], dict(zip(keywords, given[count:])))

    def _at(
        self, places: list[int | None], name: str, function: Any, entry: Entry, arguments: Any, keywords: Any
    ) -> tuple[Any, int | None]:
        known = {place for place in places if place is not None}
        if not known:
            return self.node(name, function, entry, arguments, keywords), None
        operands = (*arguments, *keywords.values())
        if len(known) > 1 or any(type(each) is Whole for each in operands):
            raise GaveUp("it combines some of a batch's samples")
        call = (name, function, *keywords, *(each if type(each) is Node else repr(each) for each in operands))
        (place,) = known
        self._repeats[call, place] += 1
        key = call, self._repeats[call, place]
        if key not in self._for_places:
            self._for_places[key] = self.node(name, function, entry, arguments, keywords)
        return self._for_places[key], place

    def node(self, name: str, function: Any, entry: Entry, arguments: Any, keywords: Any) -> Any:
        """Record a call, as `record` does, whose arguments are nodes or literals already."""
        if name == "normalize" and len(arguments) > 3:
            raise GaveUp("it gives normalize an option by which that may write")
        if any(keywords[option] not in (None, False) for option in _WRITING_OPTIONS & keywords.keys()):
            raise GaveUp(f"it gives {name} an option by which that may write")
        node = self._add(name, function, arguments, keywords)
        inputs = node.inputs
        for each in () if entry.takes_any else inputs:
            if not graph.is_known(each.example):
                raise GaveUp(f"it gives {name} an object of type {type(each.example).__name__}")
        if entry.writes:
            self._note_write(node)
        first = graph.example_of(arguments[0]) if arguments else []
        if name in _TYPED_TENSORS and type(first) not in (Whole, list, tuple) and not getattr(first, "ndim", 0):
            raise GaveUp("it makes a tensor with whatever is in memory")
        # Collation comes after all writes.
        is_touched = not self.batch_size and any(not self._written.isdisjoint(each.roots) for each in inputs)
        is_varying = any(type(each) is Node and not each.is_constant for each in node.operands)
        node.is_constant = not (is_varying or entry.draws or entry.reads_file or is_touched)
        node.is_in_order, node.draws = entry.reads_file or is_touched, entry.draws
        self.facts.reads_files |= entry.reads_file
        self._finish(node, self._example(node, entry))
        if node.is_constant and not inputs and graph.is_immutable(node.example):
            return self.nodes.pop().example
        self._note_memory(node, entry)
        is_of_batch = any(type(each) is Whole for each in node.operands)
        if entry.rule and not node.is_in_order and not node.is_large and (is_varying or is_of_batch) and node.arguments:
            rule = entry.rule(node) if not is_of_batch or entry.rule_takes_whole else None
            node.rule = None if rule is None or any(each.is_large for each in rule.inputs) else rule
        if node.rule and not node.is_constant:
            is_own = node.is_new or graph.is_immutable(node.example)
            node.unstacks = node.draws or (is_own and graph.is_packed(node.example))
        if node.is_constant:
            node.is_static = not is_of_batch and all(each.is_static for each in inputs)
        elif node.rule and node.form:
            node.is_static = node.is_static or all(each.is_static for each in node.rule.inputs)
        return node

    def _example(self, node: Node, entry: Entry) -> Any:
        def real(operand: Any) -> Any:
            if type(operand) is Whole:
                return operand.container([operand.node.example] * self.batch_size)
            example = graph.example_of(operand)
            is_protected = entry.is_new == "always" and not entry.writes and not entry.takes_any
            return _read_only(example) if is_protected else example

        try:
            return node.bound()(*map(real, node.operands))
        except Exception as error:  # the dataset's own code is about to meet it, and deals with it in its own way
            raise GaveUp(f"{node.name} raises {type(error).__name__} for the first sample") from None

    def _note_memory(self, node: Node, entry: Entry) -> None:
        example, inputs = node.example, node.inputs
        if graph.is_immutable(example):
            return
        first = graph.example_of(node.arguments[0]) if node.arguments else None
        is_mapped = type(example) is np.memmap and example.filename is not None
        node.is_new = entry.is_new == "always" and "copy" not in node.keywords and not is_mapped
        if entry.is_new == "if converted" and isinstance(example, ARRAYS):
            is_converted = isinstance(first, ARRAYS) and _dtype_name(first) != _dtype_name(example)
            node.is_new = is_converted or graph.is_immutable(first) or type(first) in (list, tuple)
            self._converted.update([node.number] if is_converted else ())
        node.roots = frozenset([node.number])
        if not (node.is_new and (_is_picture(example) or (node.form and example.dtype != object))):
            has_literal = not node.form and any(type(each) in (list, dict, tuple) for each in node.operands)
            is_kept = entry.reads_file and not node.is_new  # a write would reach the file, or a cache
            node.roots = node.roots.union(*(each.roots for each in inputs))
            if has_literal or is_kept:
                node.roots |= {SHARED}

    def _note_write(self, write: Node) -> None:
        """Make all nodes that share or read the written memory run for each sample, and in their order."""
        target = write.arguments[0]
        is_own = type(target) is Node and not self.batch_size
        is_container = is_own and not isinstance(target.example, ARRAYS) and not _is_picture(target.example)
        if not is_own or not (target.is_new if is_container else SHARED not in target.roots):
            raise GaveUp("it writes to a value that the sample has not made itself")
        roots = {target.number} if is_container else target.roots
        if is_container:
            target.roots = target.roots.union([SHARED], *(each.roots for each in write.inputs))
        self.nodes.pop()
        for number in (self._converted & roots) - self._written:
            converted = self.nodes[number].arguments[0]
            self.check(converted, "dtype", lambda value: value.dtype).is_in_order = not converted.is_constant
        self._written |= roots
        changed: set[Node] = set()
        for node in self.nodes:
            is_touched = any(not roots.isdisjoint(each.roots) for each in (node, *node.inputs))
            if is_touched or not changed.isdisjoint(node.inputs):
                if node.function is None:
                    raise GaveUp("it writes to a value that a plan makes for the whole batch")
                changed.update([node] if node.is_constant else ())
                node.is_in_order |= is_touched
                node.rule, node.unstacks, node.is_constant = None, False, False
        write.number = len(self.nodes)
        self.nodes.append(write)

    def check(self, node: Node, name: str, read: Callable[[Any], Any]) -> Node:
        """Return a node which makes sure that every sample agrees with the example in what `read` gives."""
        key = node, name, len(self._written) and len(self.nodes)
        if key not in self._for_places:
            expected = read(node.example)

            def verify(value: Any) -> bool:
                if read(value) != expected:
                    raise graph.Unfit(f"its samples differ in a {name}")
                return True

            def by_column(_: Any, column: Any) -> bool:
                if type(column) in (list, graph.Ragged):
                    raise graph.Unbatched
                return True

            entry = Entry(lambda _: node.rule and Batched(by_column, (node,), takes_any=True), takes_any=True)
            self._for_places[key] = self.node("", verify, entry, [node], {})
        return self._for_places[key]

    def _settle_draws(self) -> None:
        """Let rules draw for the whole batch at once only if every node that draws has a rule."""
        drawing = [node for node in self.nodes if node.draws]
        if all(node.rule for node in drawing) and (len(drawing) < 2 or all(node.function for node in drawing)):
            return
        if not all(node.function for node in drawing):
            raise GaveUp("it draws both within and around a ConcatDataset")
        self.facts.words = 0
        for node in drawing:
            node.rule, node.unstacks, node.is_in_order = None, False, True


def nodes_in(thing: Any) -> Iterator[Node]:
    """Yield the leaves of the containers that traced code has written out."""
    fields = graph.fields_of(thing)
    items = graph.items_of(thing) if fields is None else fields.values()
    if items is not None:
        yield from itertools.chain.from_iterable(map(nodes_in, items))
    elif type(thing) is Node:
        yield thing


def rebuilt(thing: Any, leaf: Callable[[Node], Any]) -> Any:
    """Return the containers that traced code has written out, with something else for each leaf."""
    if (fields := graph.fields_of(thing)) is not None:
        return {key: rebuilt(each, leaf) for key, each in fields.items()}
    if (items := graph.items_of(thing)) is not None:
        return thing.function(*(rebuilt(each, leaf) for each in items))
    return leaf(thing) if type(thing) is Node else thing


# Symbols for data: the index, the dataset's arrays and containers, and all that is computed from them.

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
        if name in _VIEWS and isinstance(example, Mapping) and graph.listed_class(kind):
            return _view(self, name)
        is_field = not hasattr(kind, name) and not name.startswith("_")
        entry = graph.method_entry(kind, "__getattr__" if is_field else name)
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
        return graph.method_entry(tuple if is_named_tuple else kind, name)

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
        if not graph.is_known(getattr(symbol_of(key), "example", None)):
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
    return graph.is_immutable(thing)


class Container(Value):
    """A list, a tuple, a dict or a range of the dataset's. What a literal key finds in it is guarded."""

    CLASSES = (list, tuple, dict, collections.OrderedDict, range)

    def as_argument(self) -> Any:
        """Return this value's node, or a literal for a list of settings such as the names of columns.

        A rule can go by a literal.
        """
        if type(self.example) is list and _are_settings(self.example):
            self.trace.guards.unchanged(self.example, settings := copy.deepcopy(self.example))
            return settings
        return self.node

    def fact(self, name: str, read: Callable[[Any], Any]) -> Any:
        return self.trace.guards.equal(read, self.example)

    def contains(self, key: Any) -> bool:
        if not graph.is_immutable(key) or not (isinstance(self.example, dict) or _are_settings(self.example)):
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
        if graph.is_immutable(key):
            return self.item(key) if self.contains(key) else default
        return self.trace.call_as("get", dict.get, _ITEM, Value(self.trace, self.node), key, default)

    def item(self, key: Any) -> Any:
        if type(key) in (int, str):
            guard = self.trace.guards.equal if type(self.example) is range else self.trace.guards.same
            return self.trace.stand_in(guard(operator.getitem, self.example, key))
        return Value(self.trace, self.node).item(key)
