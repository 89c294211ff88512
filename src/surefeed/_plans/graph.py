"""What a plan is made of: nodes, their results for a batch, and the table of the calls that a node may stand for."""

import dataclasses
import enum
import functools
import itertools
import operator
import struct
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from surefeed._objects import tensors
from surefeed._plans.guards import is_stock_function

# Nodes: one for each call that a sample makes.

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


# Columns: a node's results for all samples of a batch.
#
# A column is an array or a tensor whose first axis runs over the samples, a `Ragged`, a plain list, or an object of a
# library's rule. In an array, every sample has the dtype and the shape of the node's example.

ARRAYS = (np.ndarray, torch.Tensor)
PLAIN_ARRAYS = (*ARRAYS, np.memmap)  # the classes whose rules are those of arrays
NUMBERS: dict[type, np.dtype[Any]] = {int: np.dtype("i8"), float: np.dtype("f8"), bool: np.dtype("?")}
LARGE_BYTES = 64 * 1024  # for a larger sample the copy is all that costs, and a column would copy it once more


class Ragged(NamedTuple):
    """Samples of one axis and of any lengths, end to end."""

    values: np.ndarray
    lengths: list[int]


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    return tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda") and not is_special


def form_of(example: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return the dtype and the shape, if values like this one can stand in an array."""
    if type(example) in NUMBERS:
        return NUMBERS[type(example)], ()
    if isinstance(example, torch.Tensor):
        return (example.dtype, tuple(example.shape)) if is_dense(example) else None
    is_numpy = type(example) in (np.ndarray, np.memmap) or isinstance(example, np.generic)
    if is_numpy and example.dtype.isnative and example.dtype.kind in "biufO":
        return example.dtype, example.shape
    return None


def strides_of(array: Any) -> tuple[int, ...]:
    return array.stride() if isinstance(array, torch.Tensor) else array.strides  # type: ignore[no-any-return]


def is_packed(example: Any) -> bool:
    """Say whether a row of a column is like this value in all that code can see."""
    if type(example) not in ARRAYS:
        return type(example) in (*NUMBERS, str, bytes, list) or isinstance(example, np.generic)
    size = 1 if type(example) is torch.Tensor else example.itemsize
    strides: list[int] = []
    for length in reversed(example.shape):
        strides.insert(0, size)
        size *= length
    return size > 0 and strides_of(example) == tuple(strides) and example.dtype != object


def stacked(items: list[Any], example: Any) -> Any:
    """Return the column of values of the example's type. It is their list, unless all are like the example."""
    kind = type(example)
    if kind in NUMBERS or (isinstance(example, np.generic) and example.dtype.kind in "biuf"):
        try:
            return np.fromiter(items, NUMBERS.get(kind) or example.dtype, len(items))
        except OverflowError:  # Python's integers have no limit
            return items
    if kind not in ARRAYS or not form_of(example) or not is_packed(example) or example.nbytes > LARGE_BYTES:
        return items
    if kind is np.ndarray:
        describe = operator.attrgetter("dtype", "shape", "strides")
        return np.array(items) if set(map(describe, items)) == {describe(example)} else items
    describe = operator.attrgetter("dtype", "shape", "requires_grad", "layout", "device")
    are_alike = set(map(describe, items)) == {describe(example)}
    return torch.stack(items) if are_alike and set(map(torch.Tensor.stride, items)) == {example.stride()} else items


def unstacked(column: Any, example: Any) -> list[Any]:
    """Return each sample's value. They share no memory with the column."""
    if type(column) is Ragged:
        if isinstance(example, torch.Tensor):
            return list(torch.from_numpy(column.values).clone().split_with_sizes(column.lengths))
        values = column.values.tolist() if type(example) is list else column.values.copy()
        return [values[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(column.lengths)])]
    if type(example) in NUMBERS:
        return column.tolist()  # type: ignore[no-any-return]
    if isinstance(example, torch.Tensor):
        if is_packed(example):
            return list(column.clone(memory_format=torch.contiguous_format).unbind())
        like = functools.partial(column.new_empty_strided, example.shape, example.stride())
        return [like().copy_(row).as_subclass(type(example)) for row in column]
    if isinstance(example, np.ndarray) and not (example.ndim and is_packed(example)):
        return [np.array(row, order="F" if example.flags.f_contiguous else "C") for row in column]
    return list(column.copy())


def ragged_of(column: Any, kind: type = int) -> Ragged:
    """Return a column of lists of Python's numbers, or of arrays with one axis, as a `Ragged`."""
    if type(column) is Ragged:
        return column
    if isinstance(column, ARRAYS):
        return Ragged(np.asarray(column).reshape(-1), [column.shape[1]] * len(column))
    lengths = list(map(len, column))
    if not set(map(type, column)) <= {list, tuple} or 0 in lengths:
        raise Unbatched
    values: list[Any] = functools.reduce(operator.iconcat, column, [])
    # To check every integer's type would take longer than to convert it. A row that begins with one is no row of bools.
    if set(map(type, map(operator.itemgetter(0), column) if kind is int else values)) != {kind}:
        raise Unbatched
    try:
        packed = struct.Struct(f"{len(values)}{'q' if kind is int else NUMBERS[kind].char}").pack(*values)
    except struct.error:
        raise Unbatched from None
    if kind is int and type(sum(values, 0.0)) is not float:  # `struct` also takes NumPy's integers, and tensors
        raise Unbatched
    return Ragged(np.frombuffer(bytearray(packed), NUMBERS[kind]), lengths)


def regular(ragged: Ragged, example: Any) -> Any:
    """Return an array or a tensor if all samples are as long as the example, which is one."""
    if type(example) is list or ragged.lengths.count(example.shape[0]) != len(ragged.lengths):
        return ragged
    column = ragged.values.reshape(len(ragged.lengths), ragged.lengths[0])
    return torch.from_numpy(column) if isinstance(example, torch.Tensor) else column


def padded(ragged: Ragged, width: int, fill: Any, *, is_left: bool = False) -> np.ndarray:
    places, lengths = np.arange(width), np.array(ragged.lengths)[:, None]
    batch = np.full((len(lengths), width), fill, ragged.values.dtype)
    batch[(places[::-1] if is_left else places) < lengths] = ragged.values
    return batch


def as_tensor(column: np.ndarray) -> torch.Tensor:
    """Return the column as a tensor.

    A column in a tensor's memory gets that tensor's storage, by which torch's allocator knows pinned memory.
    """
    tensor = torch.from_numpy(column if column.flags.c_contiguous else np.ascontiguousarray(column))
    owner: Any = column
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner = owner.owner if type(owner) is tensors.Borrowed else owner
    is_whole = isinstance(owner, torch.Tensor) and owner.data_ptr() == tensor.data_ptr() and owner.is_contiguous()
    if is_whole and (owner.dtype, owner.nbytes) == (tensor.dtype, tensor.nbytes):
        return owner.view(tensor.shape)  # type: ignore[no-any-return]
    return tensor


# The table of the calls that have no side effect, with the batching rule of each that has one.
#
# It names functions and methods, never whole libraries. `rules` and the libraries' own files add the rows.

ATOMS = frozenset((int, float, bool, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.Size))
Rule = Callable[[Node], Batched | None]


class Entry(NamedTuple):
    """What is known about a call."""

    rule: Rule | None = None  # it returns None where it would not be exact
    # Whether the result has memory of its own: "always", only if the dtype has changed, or perhaps not.
    is_new: Literal["always", "if converted", ""] = ""
    reads_file: bool = False
    writes: bool = False  # to its first argument
    is_attribute: bool = False  # it is read, and not called
    takes_any: bool = False  # it calls no code of the objects in its arguments
    draws: bool = False  # from the global generators
    rule_takes_whole: bool = False  # its rule also takes a list with an item for each sample


# Rows wait until their module has been imported: the names of the classes, if they are methods, and their own names.
_waiting: dict[str, list[tuple[str, str, Entry]]] = {}
_functions: dict[int, tuple[Any, str, Entry]] = {}
_methods: dict[type, dict[str, Entry]] = {}


def list_functions(module: str, names: str, rule: Rule | None = None, **facts: Any) -> None:
    _waiting.setdefault(module, []).append(("", names, Entry(rule, **facts)))


def list_methods(module: str, classes: str, names: str, rule: Rule | None = None, **facts: Any) -> None:
    """Add methods to the table. The row `__getattr__` covers the attributes that the class does not have."""
    _waiting.setdefault(module, []).append((classes, names, Entry(rule, **facts)))


def add_methods_as_functions(kind: type, names: str) -> None:
    for name in names.split():
        _functions[id(vars(kind)[name])] = vars(kind)[name], kind.__module__, Entry()


def take_in_new_modules() -> None:
    for name in [name for name in _waiting if name in sys.modules]:
        namespace = vars(sys.modules[name])
        for classes, names, entry in _waiting.pop(name, ()):
            for kind in filter(None, map(namespace.get, classes.split())):
                _methods.setdefault(kind, {}).update(dict.fromkeys(names.split(), entry))
            for function in () if classes else filter(None, map(namespace.get, names.split())):
                _functions[id(function)] = function, name, entry


def entry_of(function: Any) -> Entry | None:
    """Return a function's row in the table, unless it had been patched before the row was taken in."""
    _, module, entry = _functions.get(id(function), (None, "", None))
    return entry if entry and is_stock_function(function, module) else None


def listed_class(kind: type) -> type | None:
    """Return the class whose rows apply. A subclass has its parent's only within one library."""
    home = kind.__module__.partition(".")[0]
    for parent in kind.__mro__:
        if parent in _methods and (parent is kind or home in ("numpy", "PIL", "pathlib", "torchvision")):
            return parent
    return None


def method_entry(kind: type, name: str) -> Entry | None:
    listed = listed_class(kind)
    return _methods[listed].get(name) if listed else None


def is_immutable(thing: Any) -> bool:
    return type(thing) in ATOMS or isinstance(thing, (np.number, np.bool_, np.dtype, np.character, enum.Enum))


def is_known(thing: Any) -> bool:
    """Say whether the operators of this value are a library's, as far as its first items show."""
    if type(thing) in (list, tuple, dict):
        return all(map(is_known, itertools.islice(thing.values() if type(thing) is dict else thing, 8)))
    if type(thing) is np.ndarray and thing.dtype == object:
        return all(map(is_known, thing.flat[:8]))
    return is_immutable(thing) or type(thing) in (slice, range) or listed_class(type(thing)) is not None
