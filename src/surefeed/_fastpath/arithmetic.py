"""The rules for calls that work element by element, and for reductions. Each applies only where no bit can differ."""

import operator
from typing import Any

import numpy as np
import torch

from surefeed._fastpath import columns
from surefeed._fastpath.columns import NUMBERS
from surefeed._fastpath.graph import Batched, Node, Unbatched, example_of, is_computed
from surefeed._fastpath.run import Run

_PROMOTES_BY_VALUE = np.lib.NumpyVersion(np.__version__) < "2.0.0"
_EXACT = 1 << 53
_MOST_REDUCED = 4096  # elements; NumPy may add up more in several parts


def _is_full_precision(example: Any) -> bool:
    """Half precision may give one element another result alone than among many."""
    if isinstance(example, torch.Tensor):
        is_plain = type(example) is torch.Tensor and example.is_cpu and columns.is_dense(example)
        return is_plain and (not example.is_floating_point() or example.element_size() >= 4)
    if type(example) in (np.ndarray, np.memmap) or isinstance(example, np.generic):
        return (example.dtype.kind in "biu" and example.dtype != np.uint64) or example.dtype.char in "fd"
    return type(example) in (int, float, bool)


def _common_dtype(operands: tuple[Any, ...]) -> Any:
    """Return the dtype in which one sample's call computes, if a column converted to it computes alike.

    A scalar is promoted otherwise than an array, so a column of scalars can't be left to the library.
    """
    examples = [example_of(each) for each in operands]
    varying = [each.example for each in operands if type(each) is Node and not each.is_constant]
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if tensors:
        if len(examples) > 2 or not all(type(each) in (torch.Tensor, *NUMBERS) for each in examples):
            return None
        common = torch.result_type(*examples) if len(examples) == 2 else tensors[0].dtype
        takes_numbers = common in (torch.float32, torch.float64, torch.int64)
        return common if takes_numbers or not any(type(each) in NUMBERS for each in varying) else None
    dtype = np.result_type(*examples)
    has_axes = any(np.ndim(each) for each in examples)
    for each in varying:
        is_exact = columns.form_of(each)[0] == dtype  # type: ignore[index]
        if not is_exact and _PROMOTES_BY_VALUE and has_axes and not np.ndim(each):
            return None
        if not is_exact and type(each) in NUMBERS and dtype.char != "d" and (type(each), dtype.char) != (float, "f"):
            return None
    return dtype


def _shifted(node: Node) -> Batched | None:
    """Python's own numbers are as fast in a loop. But an index plus a constant is on its way to become a column."""
    first, last = node.arguments[0], node.arguments[-1]
    is_shift = node.function in (operator.add, operator.sub) and type(last) is int and abs(last) < _EXACT
    if not is_shift or type(first.example) is not int or not (first.number == 0 or first.rule):
        return None
    if first.number and first.function not in (operator.add, operator.sub):
        return None
    step = last if node.function is operator.add else -last
    return Batched(lambda _, column: column + step, (first,))


def elementwise(node: Node) -> Batched | None:
    operands, function = node.arguments, node.function
    examples = [example_of(each) for each in operands]
    if node.keywords or not function or not node.form or not all(map(_is_full_precision, (*examples, node.example))):
        return None
    if all(type(each) in NUMBERS for each in (*examples, node.example)):
        return _shifted(node)
    is_torch, common = isinstance(node.example, torch.Tensor), _common_dtype(operands)
    if common is None or (is_torch and type(examples[0]) in NUMBERS and function is operator.truediv):
        return None  # torch multiplies by the reciprocal there
    rank, inputs = len(node.form[1]), tuple(filter(is_computed, operands))
    # Each sample's axes are lined up as broadcasting would.
    keys = [None if each.is_constant else (slice(None), *[None] * (rank - len(each.form[1]))) for each in inputs]
    keys = [key if key and len(key) > 1 else None for key in keys]
    places = [place for place, each in enumerate(operands) if is_computed(each)]

    def compute(_: Run, *given: Any) -> Any:
        arguments = list(operands)
        for place, column, key in zip(places, given, keys):
            if type(column) not in NUMBERS:
                if is_torch:
                    column = (column if type(column) is torch.Tensor else torch.from_numpy(column)).to(common)
                else:
                    column = column.astype(common, copy=False)
            arguments[place] = column if key is None else column[key]
        return function(*arguments)

    def compute_or_raise(run: Run, *given: Any) -> Any:
        with np.errstate(all="raise"):
            return compute(run, *given)

    if not is_torch and any(type(each.example) in NUMBERS and each.is_constant for each in inputs):
        return None  # its value, which may change, can decide the dtype
    return Batched(compute if is_torch else compute_or_raise, inputs)


def by_vector_code(node: Node) -> Batched | None:
    """NumPy's logarithms and the like have vector code for packed arrays, which may round otherwise than the rest."""
    rule = elementwise(node) if len(node.arguments) == 1 and columns.is_packed(node.arguments[0].example) else None
    return rule and rule._replace(compute=lambda run, column: rule.compute(run, np.ascontiguousarray(column)))


def power(node: Node) -> Batched | None:
    """Only the square is a plain multiplication, and only for an array."""
    base, exponent = map(example_of, node.arguments[:2])
    is_square = type(node.arguments[1]) is int and exponent == 2 and isinstance(base, columns.ARRAYS) and base.ndim
    return elementwise(node) if is_square else None


def bounded(node: Node) -> Batched | None:
    """`clip` and `clamp` between literals, which leave the dtype as it is."""
    call, first = node.unary(), node.arguments[0]
    if not call or not isinstance(first.example, columns.ARRAYS) or not _is_full_precision(first.example):
        return None
    limits = [each for each in (*node.arguments[1:], *node.keywords.values()) if each is not None]
    is_float = node.form and "float" in str(node.form[0])
    if node.form != first.form or not all(type(each) in (int, float) and (each or not is_float) for each in limits):
        return None  # vector code and scalar code may give zeros of other signs
    return Batched(lambda _, column: call(column), (first,))


def _fastest_axis(array: Any) -> int | None:
    """NumPy adds in pairs along the axis that is fastest in memory, and one by one along any other."""
    steps = {stride: axis for axis, stride in enumerate(columns.strides_of(array)) if array.shape[axis] > 1}
    is_plain = steps and min(steps) > 0 and len(steps) == len(array.shape) - array.shape.count(1)
    return steps[min(steps)] if is_plain else None


def reduction(node: Node) -> Batched | None:
    """torch adds floats up in an order that depends on the whole shape, so only its other reductions are batched."""
    source, options = node.arguments[0], dict(node.keywords)
    if not node.unary() or len(node.arguments) > 2 or not node.form or not _is_full_precision(source.example):
        return None
    example, name = source.example, node.name
    axis = options.pop("axis", options.pop("dim", node.arguments[1] if node.arguments[1:] else None))
    if not isinstance(example, columns.ARRAYS) or not 0 < np.prod(example.shape) <= _MOST_REDUCED or not example.ndim:
        return None
    if not options.keys() <= {"keepdims", "keepdim", "ddof"} or not (axis is None or type(axis) is int):
        return None
    is_torch, shape = isinstance(example, torch.Tensor), node.form[1]
    is_float = "float" in str(example.dtype)
    if is_torch and (is_float or name not in ("sum", "any", "all", "amin", "amax")):
        return None
    if not is_float and name in ("mean", "std", "var") and (name != "mean" or example.itemsize > 4):
        return None
    fastest, reduce = _fastest_axis(example), getattr(torch.Tensor if is_torch else np.ndarray, name)
    if fastest is None or (axis is None and not columns.is_packed(example)):
        return None
    source.is_reduced |= axis == 0
    options = {"ddof": options["ddof"]} if "ddof" in options else {}

    def compute(run: Run, column: Any) -> Any:
        if axis is None:
            column = (column if is_torch else np.ascontiguousarray(column)).reshape(run.count, -1)
        elif not is_torch and _fastest_axis(column) != fastest + 1:
            raise Unbatched
        with np.errstate(all="raise"):
            found = reduce(column, 1 if axis is None else axis % example.ndim + 1, **options)
        return found.reshape(run.count, *shape)

    return Batched(compute, (source,))
