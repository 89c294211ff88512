"""A plan: a list of nodes, each of which makes one column of a batch from earlier ones.

A column is a list with one object for each sample, or an array or tensor whose first axis runs over the samples.
A constant's column is the live object itself, so a plan sees what is written into the dataset's arrays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._fastpath.guards import Guards

FEWEST_SAMPLES = 4  # in a batch that any plan takes
_MOST_NODES = 256


class Unfit(Exception):
    """This batch has a sample that the plan can't take, so the dataset's own code makes it."""


@dataclasses.dataclass
class Tools:
    """What the loader gives a plan to work with."""

    # Returns memory from which a part of the batch can be handed on without a copy, or None if any will do.
    memory: Callable[[Sequence[int], torch.dtype], torch.Tensor | None] = lambda *_: None
    note_sample: Callable[[int], None] = lambda _: None  # called before a sample's file is read
    defers_table: bool = False  # pictures stay bytes, and whoever delivers the batch makes the floats


class Run:
    """The making of one batch."""

    __slots__ = ("count", "keys", "node", "tools", "words")

    def __init__(self, keys: list[Any], tools: Tools, words: Any) -> None:
        """`words` has, for each sample, the 32-bit numbers that its transforms would take from torch's generator."""
        self.keys, self.count, self.tools, self.words = keys, len(keys), tools, words
        self.node: Node

    def memory(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """Return special memory for the column in the making, if that goes into the batch as it is."""
        return self.tools.memory((self.count, *shape), dtype) if self.node.is_final else None


@dataclasses.dataclass(slots=True)
class Node:
    compute: Callable[..., Any]  # it gets the run and the input columns
    inputs: tuple[int, ...]
    form: tuple[Any, tuple[int, ...]] | None = None  # the dtype and the shape that each sample must have
    is_alias: bool = False  # its column is its input's memory, in the same order
    is_needed: bool = True  # false for one that can't raise, and that nothing uses
    is_final: bool = False  # its column is a part of the batch, and is used for nothing else
    is_output: bool = False  # it is, and without an alias between


class Builder:
    """What a trace has recorded so far. Its symbols add to it, and it never changes after the trace.

    Node 0 stands for the index.
    """

    def __init__(self, guards: Guards, *, takes_pictures: bool) -> None:
        """Without `takes_pictures`, the trace gives up at the first, before it reads a file or draws."""
        self.guards, self.takes_pictures = guards, takes_pictures
        self.nodes = [Node(int, (), is_needed=False)]
        self.refusal = ""
        self.words = 0  # that each sample takes from torch's generator
        self.draws_in_turn = False  # a node calls real transforms that draw, sample by sample
        self.drawing_nodes = 0
        self.reads_files = self.maps_files = self.is_on_gpu = False
        self.has_pictures = False
        self.unread_files = 0  # pictures that were opened and not yet transformed
        self.fewest_samples = FEWEST_SAMPLES  # a smaller batch gains nothing
        self.parts: dict[str, None] = {}  # what the plan covers, in words

    def add(self, node: Node) -> int:
        if len(self.nodes) >= _MOST_NODES:
            raise OverflowError(f"a sample takes more than {_MOST_NODES} operations")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def stand_in(self, thing: Any) -> Any:
        """Return what traced code gets in place of an object."""
        raise NotImplementedError

    def take_on(self, parts: Sequence["Builder"]) -> None:
        """One of this trace's nodes runs these others, each for some of the samples. They all draw alike."""
        self.words += parts[0].words
        self.drawing_nodes += parts[0].drawing_nodes
        self.fewest_samples = max(self.fewest_samples, sum(part.fewest_samples for part in parts))
        for part in parts:
            self.parts |= part.parts
            self.draws_in_turn |= part.draws_in_turn
            self.reads_files |= part.reads_files
            self.maps_files |= part.maps_files
            self.is_on_gpu |= part.is_on_gpu
            self.has_pictures |= part.has_pictures
            self.unread_files += part.unread_files

    def mark_outputs(self, outputs: Sequence[int]) -> None:
        uses = [*outputs, *(number for node in self.nodes for number in node.inputs)]
        for number in uses:
            self.nodes[number].is_needed = True
        for number in outputs:
            self.nodes[number].is_output = uses.count(number) == 1
            while uses.count(number) == 1:
                node = self.nodes[number]
                node.is_final = True
                if not node.is_alias:
                    break
                number = node.inputs[0]

    def columns(self, run: Run, indices: np.ndarray | None) -> list[Any]:
        """Compute every node, also one that the sample does not use, since it might raise."""
        columns: list[Any] = [indices]
        for node in self.nodes[1:]:
            if not node.is_needed:
                columns.append(None)
                continue
            run.node = node
            column = node.compute(run, *[columns[number] for number in node.inputs])
            if node.form and (column.dtype != node.form[0] or column.shape[1:] != node.form[1]):
                raise Unfit(f"a value has become {column.dtype} of shape {tuple(column.shape[1:])}")
            columns.append(column)
        return columns
