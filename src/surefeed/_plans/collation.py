"""Plan the collation: the default one, and the rules for what a `collate_fn` does to all samples together."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from surefeed._plans import graph
from surefeed._plans.floats import Deferred
from surefeed._plans.graph import ARRAYS, NUMBERS, Batched, Node, Ragged, Unbatched, Whole
from surefeed._plans.recorder import rebuilt
from surefeed._plans.run import Run
from surefeed._plans.symbols import GaveUp, Method, proxy_of

if TYPE_CHECKING:
    from surefeed._plans.tracer import Trace

Collate = Callable[[list[Any]], Any]


def owned(run: Run, column: Any, strides: tuple[int, ...] | None = None) -> torch.Tensor:
    """Return a column as a tensor that shares no memory with another of the batch, and that can be resized."""
    tensor = column if type(column) is torch.Tensor else graph.as_tensor(column)
    is_foreign = not (run.tools.is_in_worker or run.tools.defers_table or tensor.untyped_storage().resizable())
    if tensor.stride() != strides or is_foreign or tensor.data_ptr() in run.taken:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if strides and tensor.stride() != strides:
            tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    run.taken.add(tensor.data_ptr())
    return tensor


def _leaf_rule(source: Node, model: Any) -> Batched | None:
    """`model` is the collation of two samples, whose class and strides the batch takes on."""
    if not isinstance(model, torch.Tensor) or not graph.is_dense(model) or not source.form:
        return None
    kind, strides = type(model), model.stride()

    def compute(run: Run, column: Any) -> Any:
        if type(column) is Deferred:
            column.strides = strides
            return column
        if not isinstance(column, ARRAYS):
            raise Unbatched
        tensor = owned(run, column, strides)
        return tensor if kind is torch.Tensor else tensor.as_subclass(kind)

    def repeat(run: Run, constant: Any) -> Any:
        one = constant if isinstance(constant, torch.Tensor) else torch.from_numpy(np.array(constant))
        return one.new_empty_strided((run.count, *one.shape), strides).copy_(one)

    if source.is_constant:
        return Batched(repeat, (source,)) if kind is torch.Tensor else None
    return Batched(compute, (source,), takes_any=True) if source.rule or source.sink else None


def by_default(trace: "Trace", sample: Any, collate: Collate, container: type = list) -> Node:
    """Return the node of default collation's batch. That hands on texts in the `container` that they came in."""
    fields, items = graph.fields_of(sample), graph.items_of(sample)
    if fields or items:
        inner = list if fields else tuple
        parts = [by_default(trace, part, collate, inner) for part in (fields.values() if fields else items or ())]
        node = (
            trace.for_batch(graph.make_dict, tuple(fields), *parts)
            if fields
            else trace.for_batch(graph.make_list, *parts)
        )
        node.example = node.bound()(*map(graph.example_of, node.arguments))
        return node
    if type(sample) is not Node:
        node = trace.for_batch(lambda keys: collate(container([sample] * len(keys))), Whole(trace.nodes[0]))
        node.example = collate([sample] * 2)
        return node
    try:
        model = collate([sample.example] * 2)
    except Exception as error:  # the ordinary batch raises it
        raise GaveUp(f"its samples raise {type(error).__name__} in the default collation") from None
    node = trace.for_batch(collate, Whole(sample, container))
    node.example, node.rule = model, _leaf_rule(sample, model)
    if type(model) is not torch.Tensor:
        sample.defers = False
    return node


def _stand_in(trace: "Trace", node: Node, place: int | None = None) -> Any:
    node.kind = node.kind or type(node.example)
    return proxy_of(trace.value(node, place))


def traced(trace: "Trace", sample: Node, collate_fn: Any, count: int) -> Node:
    """Return the node of the batch that a `collate_fn` makes of exactly so many samples. Raises GaveUp."""
    trace.batch_size = count
    samples = [rebuilt(sample, functools.partial(_stand_in, trace, place=place)) for place in range(count)]
    batch = trace.stand_in(collate_fn)(samples)
    node, place = trace.argument(batch, is_output=True)
    if type(node) is Whole:
        return trace.for_batch(node.container, node)
    if type(node) is not Node or place is not None:
        raise GaveUp("its collate_fn returns a single sample")
    return node


def stock_symbol(trace: "Trace", collate: Collate) -> Method:
    """Return what stands for `default_collate` within a `collate_fn`."""

    def call(samples: Any) -> Any:
        whole, _ = trace.argument(samples)
        if type(whole) is not Whole or whole.container is not list:
            raise GaveUp("it collates some of a batch's samples")
        return rebuilt(by_default(trace, whole.node, collate), functools.partial(_stand_in, trace))

    return Method(trace, call)


# Rules for calls on a list with one item for each sample.


def _source(node: Node) -> Node | None:
    whole = node.arguments[0] if node.arguments else None
    is_plain = type(whole) is Whole and type(node.example) is torch.Tensor and node.unary()
    return whole.node if is_plain and whole.node.rule and whole.node.form else None  # type: ignore[union-attr]


def stack(node: Node) -> Batched | None:
    """`torch.stack` along the first axis, which keeps packed samples packed."""
    source = _source(node)
    if not source or any((*node.arguments[1:], *node.keywords.values())) or not node.example.is_contiguous():
        return None
    strides = node.example.stride()
    return Batched(lambda run, column: owned(run, column, strides), (source,))


def tensor_of_numbers(node: Node) -> Batched | None:
    """`torch.tensor` of one number for each sample, where that keeps their dtype."""
    whole = node.arguments[0]
    if type(whole) is not Whole or not node.unary() or not node.keywords.keys() <= {"dtype"}:
        return None
    source = whole.node
    is_number = type(source.example) in NUMBERS or isinstance(source.example, np.generic)
    if not is_number or source.is_constant or not source.form or not node.form:
        return None
    if str(node.form[0]) != f"torch.{source.form[0]}" or not node.example.is_cpu:
        return None
    return Batched(lambda run, column: owned(run, column), (source,))


def pad_sequence(node: Node) -> Batched | None:
    source = _source(node)
    options = dict(zip(("batch_first", "padding_value", "padding_side"), node.arguments[1:])) | node.keywords
    fill, is_left = options.get("padding_value", 0), options.get("padding_side") == "left"
    if not source or len(source.form[1]) != 1 or not source.example.is_cpu or source.example.element_size() < 4:
        return None
    if type(fill) not in (int, float) or not abs(fill) < 1 << 24 or fill != int(fill):
        return None

    def compute(run: Run, column: Any) -> Any:
        if type(column) is list:
            raise Unbatched
        ragged: Ragged = graph.ragged_of(column)
        batch = graph.padded(ragged, max(ragged.lengths), fill, is_left=is_left)
        return owned(run, batch if options.get("batch_first") else batch.T)

    return Batched(compute, (source,), takes_any=True)
