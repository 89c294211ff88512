"""The rules for calls that only move a sample's elements."""

from typing import Any

import numpy as np
import torch

from surefeed._fastpath import graph
from surefeed._fastpath.columns import PLAIN_ARRAYS, Ragged
from surefeed._fastpath.graph import Batched, Node, Unbatched, is_computed
from surefeed._fastpath.run import Run


def _keeps_elements(node: Node) -> bool:
    """A text among the options names an order of elements."""
    if not node.unary() or (
        any(type(each) is str for each in (*node.arguments, *node.keywords.values())) and node.name != "T"
    ):
        return False
    source = node.arguments[0]
    return bool(type(source.example) in PLAIN_ARRAYS and source.form and node.form and source.form[0] == node.form[0])


def reshape(node: Node) -> Batched | None:
    if not _keeps_elements(node) or type(node.example) not in PLAIN_ARRAYS:
        return None
    shape = node.form[1]
    return Batched(lambda run, column: column.reshape(run.count, *shape), node.arguments[:1], is_alias=True)


def permute(node: Node) -> Batched | None:
    """Which axis goes where is read from what the real function does to an empty array with distinct sizes."""
    call = node.unary()
    if not call or not _keeps_elements(node):
        return None
    is_torch = isinstance(node.example, torch.Tensor)
    probe = (torch if is_torch else np).empty(tuple(range(node.example.ndim)))
    order = (0, *(axis + 1 for axis in call(probe).shape))
    move: Any = torch.Tensor.permute if is_torch else np.ndarray.transpose
    return Batched(lambda _, column: move(column, order), node.arguments[:1])


def join(node: Node) -> Batched | None:
    """`concatenate`, `cat` and `stack` of arrays of one dtype."""
    parts, options = graph.items_of(node.arguments[0]), [*node.arguments[1:], *node.keywords.values()]
    axis = options[0] if options else 0
    if (
        not parts
        or not node.form
        or len(options) > 1
        or type(axis) is not int
        or not node.keywords.keys() <= {"axis", "dim"}
    ):
        return None
    rank, function = len(node.form[1]) - (node.name == "stack"), node.function
    for part in parts:
        if not is_computed(part) or part.is_constant or type(part.example) is not type(node.example):
            return None
        if not part.form or part.form[0] != node.form[0] or len(part.form[1]) != rank:
            return None
    axis = axis % len(node.form[1]) + 1
    return Batched(lambda _, *given: function(given, axis), parts)  # type: ignore[misc]


def length(node: Node) -> Batched | None:
    """`len`, or `size(0)`."""

    def compute(run: Run, column: Any) -> Any:
        if type(column) is list:
            raise Unbatched
        return list(column.lengths) if type(column) is Ragged else [column.shape[1]] * run.count

    source = node.arguments[0]
    is_first_axis = node.name == "len" or (node.arguments[1:], node.keywords) == ((0,), {})
    return Batched(compute, (source,), takes_any=True) if source.rule and is_first_axis else None
