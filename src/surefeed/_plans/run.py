"""Compute a plan's nodes for one batch.

A node is computed when another asks for it, and in the way that it is asked for: as a column, by its rule; or as
the samples' real values, by a loop. Only nodes whose order matters run beforehand, one sample after the other.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base import seeds
from surefeed._plans import graph
from surefeed._plans.graph import ARRAYS, Node, Unbatched, Unfit, Whole, make_dict, make_list, make_tuple


@dataclasses.dataclass
class Tools:
    """What the loader gives a plan to work with."""

    # Returns memory from which a part of the batch can be handed on without a copy, or None if any will do.
    memory: Callable[[Sequence[int], torch.dtype], torch.Tensor | None] = lambda *_: None
    note_sample: Callable[[int], None] = lambda _: None  # called before a sample's file is read
    defers_table: bool = False  # pictures stay bytes, and whoever delivers the batch makes the floats
    is_in_worker: bool = False
    threads: int = 1  # that may decode pictures side by side


def _needs(node: Node) -> Iterable[Node]:
    return node.rule.inputs if node.rule else node.inputs


class Schedule:
    """What must be computed beside the outputs, and in which order. The first node stands for the index."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.index = nodes[0]
        used = set(outputs)
        self.unused: list[Node] = []  # they might still raise
        for node in reversed(nodes):
            if node not in used and node.arguments and node.function not in (make_list, make_tuple, make_dict):
                self.unused.append(node)
                used.add(node)
            used.update(node.inputs if node in used else ())
        nodes = [node for node in nodes if node in used]
        needed = {*outputs, *self.unused}
        for node in reversed(nodes):
            needed.update(_needs(node) if node in needed else ())
        varying = [node for node in nodes if node in needed and not node.is_constant]
        ordered = {
            node
            for node in varying
            if node.is_in_order or (not node.rule and any(each.is_large for each in (node, *node.inputs)))
        }
        later, earlier = set(ordered), set(ordered)
        for node in nodes:
            later.update([node] if not later.isdisjoint(node.inputs) else ())
        for node in reversed(nodes):
            earlier.update(node.inputs if node in earlier else ())
        self.in_order = [node for node in nodes if node in later and node in earlier]
        if any(node.is_constant or (node.draws and node.rule) for node in self.in_order):
            raise Unfit("its steps for one sample and for the batch are interleaved")
        inside = set(self.in_order)
        self._uses = [*outputs, *(each for node in needed - inside for each in _needs(node))]
        self.kept = inside & {*outputs, *(each for node in nodes if node not in inside for each in node.inputs)}
        self.unused = [node for node in self.unused if node not in inside]
        self._uses += [each for node in inside for each in node.inputs]

    def mark_final(self, output: Node) -> None:
        """Note that the column of this node goes into the batch as it is."""
        node = output
        output.is_output = self._uses.count(output) == 1
        while self._uses.count(node) == 1:
            node.is_final = True
            if not node.rule or not node.rule.is_alias:
                break
            node = node.rule.inputs[0]


def _checked(node: Node, items: list[Any]) -> list[Any]:
    kind = node.kind
    if kind and operator.countOf(map(type, items), kind) != len(items):
        is_picture = kind.__module__ == "PIL.Image"  # each format has a class of its own
        if not is_picture or not all(isinstance(item, kind) for item in items):
            raise Unfit(f"a result of {node.name} is no {kind.__name__}")
    return items


class Run:
    """The making of one batch."""

    __slots__ = (
        "_columns",
        "_constants",
        "_items",
        "_pool",
        "_tasks",
        "batched",
        "count",
        "looped",
        "node",
        "taken",
        "tools",
        "words",
    )

    def __init__(self, schedule: Schedule, keys: list[Any], tools: Tools, words: Any) -> None:
        """`words` has, for each sample, the 32-bit numbers that its transforms would take from torch's generator."""
        self.count, self.tools, self.words = len(keys), tools, words
        self.node: Node  # whose rule is at work
        self.taken: set[int] = set()  # the addresses of the batch's tensors
        self.batched: list[Node] = []
        self.looped: list[Node] = []
        self._columns: dict[Node, Any] = {}
        self._constants: dict[Node, Any] = {}
        self._items = {schedule.index: _checked(schedule.index, keys)}
        if schedule.in_order and tools.threads > 1:
            with concurrent.futures.ThreadPoolExecutor(tools.threads, "surefeed-pictures") as self._pool:
                self._tasks: list[concurrent.futures.Future[None]] = []
                self._run_in_order(schedule)
            for task in self._tasks:
                task.result()
        elif schedule.in_order:
            self._run_in_order(schedule)
        for node in schedule.unused:
            if node.is_constant:
                self.constant(node)
            elif self._by_rule(node) is None:
                self._loop(node)

    def memory(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """Return special memory for the column in the making, if that goes into the batch as it is."""
        return self.tools.memory((self.count, *shape), dtype) if self.node.is_final else None

    def beside(self, task: Callable[[], None], *, is_small: bool) -> None:
        """Have a task done by the end of the calls that run in order. One that holds much memory is done at once."""
        if self.tools.threads > 1 and is_small:
            self._tasks.append(self._pool.submit(task))
        else:
            task()

    def constant(self, node: Node) -> Any:
        """Return the one result of a node that serves the whole batch."""
        if node.function is None:
            return node.example
        if node not in self._constants:
            value = self._by_rule(node) if node.rule else None
            if value is None:
                value = node.bound()(*map(self._for_batch, node.operands))
            if node.kind is not type(value):
                _checked(node, [value])
            self._constants[node] = value
        return self._constants[node]

    def _for_batch(self, operand: Any) -> Any:
        if type(operand) is Whole:
            return operand.container(self.items(operand.node))
        return self.constant(operand) if type(operand) is Node else operand

    def column(self, node: Node) -> Any:
        """Return the column of a node that is no constant."""
        column = self._columns.get(node)
        if column is None:
            column = self._by_rule(node) if node.rule and node not in self._items else None
            if column is None or type(column) is list:
                items = self._items.get(node) or (_checked(node, column) if column else self._loop(node))
                self._items[node], column = items, graph.stacked(items, node.example)
            self._columns[node] = column
        return column

    def items(self, node: Node) -> list[Any]:
        """Return what the node's call gives for each sample."""
        if node not in self._items:
            column = self._columns.get(node) if node.unstacks else None
            if column is None and node.unstacks:
                column = self._by_rule(node)
            if column is None:
                self._items[node] = self._loop(node)
            elif type(column) is list:
                self._items[node] = _checked(node, column)
            else:
                self._columns[node], self._items[node] = column, graph.unstacked(column, node.example)
        return self._items[node]

    def _by_rule(self, node: Node) -> Any:
        """Return None if the node has no rule, or if that can't take this batch."""
        rule = node.rule
        if rule is None:
            return None
        given = []
        for each in rule.inputs:
            if not each.is_constant:
                column = self.column(each)
                if not (rule.takes_any or isinstance(column, ARRAYS)):
                    return None
            elif each.function is None:
                column = each.example
            else:
                column = self.constant(each)
                if each.form and graph.form_of(column) != each.form:
                    return None
            given.append(column)
        self.node = node
        try:
            column = rule.compute(self, *given)
        except (Unbatched, FloatingPointError):  # the real call then raises or warns in its own way
            return None
        if node.form and not node.is_constant and isinstance(column, ARRAYS):
            dtype, shape = node.form
            if column.dtype != dtype or column.shape != (self.count, *shape):
                return None
        self.batched.append(node)
        return column

    def _each(self, operand: Any) -> Iterable[Any]:
        if type(operand) is not Node:
            return itertools.repeat(operand, self.count)
        if operand.is_constant:
            return itertools.repeat(self.constant(operand), self.count)
        return self.items(operand)

    def _loop(self, node: Node) -> list[Any]:
        if node.draws:  # the draws of the whole batch have been taken
            raise Unfit("a picture has another size or type")
        if node.is_constant and not node.is_new:
            return [self.constant(node)] * self.count
        function, operands = node.bound(), node.operands
        self.looped.append(node)
        if not operands:
            return [function() for _ in range(self.count)]
        source, key = operands[0], operands[-1]
        is_lookup = function is operator.getitem and type(source) is Node and source.is_constant and self.count > 1
        if is_lookup and source.function is None:  # one call waits for memory far less than many do
            return _checked(node, list(operator.itemgetter(*self._each(key))(source.example)))
        # A container gets objects of its own, as it may be handed on.
        is_container = node.kind in (list, tuple, dict)
        each = [self.items(o) if is_container and type(o) is Node and o.is_new else self._each(o) for o in operands]
        items = list(map(function, *each))
        if len(items) != self.count:
            raise Unfit("a call has raised StopIteration")
        return _checked(node, items)

    def _run_in_order(self, schedule: Schedule) -> None:
        """Run one sample's calls before the next one's, so that draws keep their order and little is held at once."""
        own: dict[Node, Any] = dict.fromkeys(schedule.in_order)
        steps = []
        for node in schedule.in_order:
            # An operand is taken from the sample's own values, or from a list with one item for each sample.
            operands = [(o, None) if type(o) is Node and o in own else (None, [*self._each(o)]) for o in node.operands]
            fill = None
            if node.sink and node.is_output:
                self.node = node
                self._columns[node], fill = node.sink(self)
            elif node in schedule.kept:
                self._items[node] = []
            steps.append((node, node.bound(), operands, fill, self._items.get(node)))
        self.looped += schedule.in_order
        for place in range(self.count):
            self.tools.note_sample(place)
            for node, function, operands, fill, kept in steps:
                given = [own[inner] if inner else outer[place] for inner, outer in operands]  # type: ignore[index]
                if fill:
                    fill(place, *given)
                    continue
                value = own[node] = function(*given)
                if type(value) is not node.kind:
                    _checked(node, [value])
                if kept is not None:
                    kept.append(value)
            own.clear()


# The global generators that transforms draw from: take a batch's draws at once, or take draws back.


def generator_states() -> seeds.States:
    """Save the generators' states. NumPy's counts only if timm is loaded, as no other known step uses it."""
    generators = seeds.global_generators()
    if "timm" not in sys.modules:
        del generators["numpy"]
    return seeds.States(generators.values())


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Put the generators back as they were, after the block."""
    before = generator_states()
    try:
        yield
    finally:
        before.restore()


def draw_words(count: int, each: int) -> Any:
    """Take from torch's generator what `count` samples would, if each drew `each` times 32 bits."""
    if not each:
        return None
    total = count * each
    pairs = torch.empty(total // 2, dtype=torch.int64).random_(-(1 << 63), None).numpy()
    words = np.empty(total, np.int64)
    words[: total - total % 2] = pairs.astype(">u8").view(">u4")  # of 64 bits, the high half is drawn first
    if total % 2:
        words[-1] = _one_word()
    return words.reshape(count, each)


def _one_word() -> int:
    """Draw one 32-bit word. torch has no call for that, so the word is read as the first half of a pair."""
    state = torch.default_generator.get_state()
    word = int(torch.empty((), dtype=torch.int64).random_(-(1 << 63), None)) >> 32 & 0xFFFFFFFF
    torch.default_generator.set_state(state)
    torch.rand(())
    return word
