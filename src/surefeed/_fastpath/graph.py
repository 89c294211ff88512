"""What a plan is made of: one node for each call that a sample makes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

SHARED = -1  # among a node's roots, it stands for whatever outlives the sample, such as the dataset


class Unfit(Exception):
    """This batch has a sample that the plan can't take, so the dataset's own code makes it."""


class Unbatched(Exception):
    """A rule would not be exact for this batch, so its call runs for each sample."""


class Batched(NamedTuple):
    """What a rule has made of a call. `compute` gets the run and the inputs' columns, and returns a column."""

    compute: Callable[..., Any]
    inputs: tuple["Node", ...]
    takes_any: bool = False  # also columns that are no arrays
    is_alias: bool = False  # its column is its input's memory, in the same order


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """A call, whose arguments are nodes, `Whole`s or literals.

    A node with no function can only follow its rule. One with neither is the index, or an object of the dataset's.
    """

    number: int
    name: str
    function: Callable[..., Any] | None
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    example: Any = None  # the real result for one sample
    kind: type | None = None  # which every sample's result must have
    form: Any = None  # the dtype and the shape of each sample in its column, if that is an array
    rule: Batched | None = None
    roots: frozenset[int] = frozenset()  # the numbers of the nodes whose memory its result may share
    is_new: bool = False  # each call makes an object of its own
    is_constant: bool = False  # one result serves the whole batch
    is_static: bool = False  # all samples probably have the example's shape
    is_large: bool = False  # a batch of them should not be kept, or copied
    is_in_order: bool = False  # it reads a file, or what is written to, so it runs in its turn within each sample
    draws: bool = False
    is_reduced: bool = False  # along its first axis, which is faster with the samples' axis behind that one
    unstacks: bool = False  # the samples' values can be taken from its column
    is_final: bool = False  # its column is a part of the batch, and is used for nothing else
    is_output: bool = False  # it is, and without an alias between
    defers: bool = True  # as an output, it may leave its table to whoever delivers the batch
    # For an output: given the run, it returns the empty column and a function that computes one sample into that.
    sink: Callable[..., tuple[Any, Callable[..., None]]] | None = None

    operands: tuple[Any, ...] = ()  # the arguments of `bound`

    def __post_init__(self) -> None:
        self.operands = (*self.arguments, *filter(is_computed, self.keywords.values()))

    @property
    def inputs(self) -> list["Node"]:
        return [each.node if type(each) is Whole else each for each in self.operands if is_computed(each)]

    def bound(self) -> Callable[..., Any]:
        """Return the function with its keywords, as one that takes the operands."""
        function, keywords = self.function, self.keywords
        if function is None:
            raise Unfit(f"{self.name} can't take a sample")
        count = len(self.arguments)
        if len(self.operands) == count:
            return functools.partial(function, **keywords) if keywords else function
        names = [name for name, value in keywords.items() if is_computed(value)]
        return lambda *given: function(*given[:count], **keywords | dict(zip(names, given[count:])))

    def unary(self) -> Callable[[Any], Any] | None:
        """Return the call as a function of its first argument, if all the others are literals."""
        if not self.arguments or not is_computed(self.arguments[0]) or any(map(is_computed, self.operands[1:])):
            return None
        function, others = self.bound(), self.arguments[1:]
        return lambda first: function(first, *others)


@dataclasses.dataclass(slots=True, frozen=True)
class Whole:
    """As an argument in a `collate_fn`: a list or a tuple with one node's result for each sample."""

    node: Node
    container: type = list


def is_computed(argument: Any) -> bool:
    return type(argument) is Node or type(argument) is Whole


def example_of(argument: Any) -> Any:
    return argument.example if type(argument) is Node else argument


# The functions of the nodes that stand for `[a, b]`, `(a, b)` and `{"a": a}`.


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_dict(keys: tuple[Any, ...], *items: Any) -> dict[Any, Any]:
    return dict(zip(keys, items))


def items_of(argument: Any) -> tuple[Any, ...] | None:
    """Return the items of a list or a tuple that the traced code has written out."""
    is_display = type(argument) is Node and argument.function in (make_list, make_tuple)
    return argument.arguments if is_display else None


def fields_of(argument: Any) -> dict[Any, Any] | None:
    """Return the items of a dict that the traced code has written out."""
    is_display = type(argument) is Node and argument.function is make_dict
    return dict(zip(argument.arguments[0], argument.arguments[1:])) if is_display else None
