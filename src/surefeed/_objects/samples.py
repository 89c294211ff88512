"""Walk through samples and batches, build them anew, and compare them."""

import array
import collections
import copy
import dataclasses
import itertools
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._objects.parts import is_atom
from surefeed._objects.tensors import NUMPY_CODES

Path = tuple[Any, ...]  # the keys, places and attribute names that lead from a sample to one of its parts
_COMMON_LEAVES = frozenset((int, float, bool, str, bytes, type(None), np.ndarray, torch.Tensor))
_FLAT = (str, bytes, bytearray, array.array, range, memoryview)
_MAX_DEPTH, _MAX_PARTS = 6, 64


class Attribute(str):
    """A step of a path that is written after a dot."""


def children(part: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return (step, child) for all that a container holds, or None if the part is no container."""
    kind = type(part)
    if kind is tuple or kind is list:
        return enumerate(part)
    if kind in _COMMON_LEAVES:
        return None
    if isinstance(part, Mapping):
        return part.items()
    if isinstance(part, Sequence) and not isinstance(part, _FLAT):
        return zip(map(Attribute, part._fields), part) if hasattr(part, "_fields") else enumerate(part)
    if dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace:
        names = vars(part) if hasattr(part, "__dict__") else [field.name for field in dataclasses.fields(part)]
        return [(Attribute(name), getattr(part, name)) for name in names]
    return None


def _rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """Return a container like this one that holds these parts."""
    kind = type(container)
    if kind is tuple or kind is list:
        return kind(parts.values())
    if kind is dict:
        return parts
    if isinstance(container, (MutableMapping, MutableSequence)):
        clone = copy.copy(container)
        for step, part in parts.items():
            clone[step] = part
        return clone
    if isinstance(container, (Mapping, Sequence)):
        plain = parts if isinstance(container, Mapping) else list(parts.values())
        try:
            return getattr(kind, "_make", kind)(plain)
        except TypeError:  # its constructor takes something else; torch gives a plain container too
            return plain
    clone = copy.copy(container)
    for name, part in parts.items():
        object.__setattr__(clone, str(name), part)
    return clone


def map_leaves(
    sample: Any, change: Callable[[Path, Any], Any], is_leaf: Callable[[Any], bool] | None = None, path: Path = ()
) -> Any:
    """Return the sample with `change` applied to each leaf. `is_leaf` may say that a container counts as one."""
    held = None if is_leaf and is_leaf(sample) else children(sample)
    if held is None:
        return change(path, sample)
    return _rebuilt(sample, {step: map_leaves(part, change, is_leaf, (*path, step)) for step, part in held})


def parts_of(sample: Any, path: Path = (), *, whole: bool = False) -> Iterator[tuple[Path, Any]]:
    """Yield the sample and what it holds. Unless `whole`, very long or deep containers are cut short."""
    yield path, sample
    held = children(sample) if whole or len(path) < _MAX_DEPTH else None
    for step, part in itertools.islice(held or (), None if whole else _MAX_PARTS):
        yield from parts_of(part, (*path, step), whole=whole)


def name_of(path: Path, root: str = "sample") -> str:
    return root + "".join(f".{step}" if type(step) is Attribute else f"[{step!r}]" for step in path)


# The one comparison of batches. It serves the check of a plan, the check of fresh workers, and the doctor.


class Field(NamedTuple):
    """One part of a batch, in a form that can be kept, sent to another process, and compared."""

    form: tuple[Any, ...]  # its class, and its keys or its dtype, shape and device
    strides: Any
    values: Any  # None for a container, whose parts are fields of their own


Fields = dict[Path, Field]


def _copy_of_values(part: Any) -> Any:
    """Return an array or a plain value. Any other object gives None, and so counts only by its class."""
    if isinstance(part, torch.Tensor) and not (part.is_nested or part.is_quantized or part.is_meta):
        if part.layout != torch.strided:
            sparse = part.detach().cpu().to_sparse_coo().coalesce()
            return np.append(sparse.indices().numpy(), _copy_of_values(sparse.values()))
        tensor = torch.Tensor.as_subclass(part, torch.Tensor).detach().cpu()
        is_foreign_to_numpy = tensor.is_floating_point() and tensor.dtype not in NUMPY_CODES
        return (tensor.float() if is_foreign_to_numpy else tensor.clone()).numpy(force=True)
    if isinstance(part, (np.ndarray, np.generic)):
        return None if part.dtype.hasobject else np.array(part)
    is_picture = hasattr(type(part), "getbands")
    if is_picture or type(part[0] if _is_flat_list(part) else part) is float:
        return np.array(part)
    return copy.copy(part) if is_atom(part) or _is_flat_list(part) else None


def _is_flat_list(part: Any) -> bool:
    """Say whether the part is a list or tuple of numbers or strings of one type, such as a row of tokens."""
    return type(part) in (list, tuple) and len(set(map(type, part))) == 1 and is_atom(part[0])


def fields_of(batch: Any, values_of: Callable[[Any], Any] = _copy_of_values, path: Path = ()) -> Fields:
    """Return all fields of a batch, outermost first. `values_of` gives what is kept of each leaf."""
    form: tuple[Any, ...] = (type(batch).__qualname__,)
    held = None if _is_flat_list(batch) else children(batch)
    if held is not None:
        parts = dict(held)
        found = {path: Field((*form, *map(repr, parts)), None, None)}
        for step, part in parts.items():
            found |= fields_of(part, values_of, (*path, step))
        return found
    strides = None
    if isinstance(batch, (np.ndarray, np.generic)):
        form, strides = (*form, batch.dtype, batch.shape), batch.strides
    elif isinstance(batch, torch.Tensor) and not batch.is_nested:
        form = (*form, batch.dtype, batch.shape, batch.device.type)
        strides = batch.stride() if batch.layout == torch.strided else None
    elif _is_flat_list(batch):
        form = (*form, type(batch[0]).__name__)
    return {path: Field(form, strides, values_of(batch))}


def _are_same_values(one: Any, other: Any, tolerance: float) -> bool:
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return type(one) is type(other) and bool(one == other)
    if one.shape != other.shape:
        return False
    if tolerance and one.dtype.kind in "fc":
        return bool(np.allclose(one, other, rtol=tolerance, atol=tolerance / 100, equal_nan=True))
    return one.tobytes() == other.tobytes()


def differences(one: Fields, other: Fields, *, tolerance: float = 0, with_strides: bool = False) -> list[Path]:
    """Return the paths at which two batches differ. With no `tolerance`, floats must be the same bit for bit."""

    def is_same(own: Field | None, theirs: Field | None) -> bool:
        if own is None or theirs is None or own.form != theirs.form or (with_strides and own.strides != theirs.strides):
            return False
        return _are_same_values(own.values, theirs.values, tolerance)

    return [path for path in one | other if not is_same(one.get(path), other.get(path))]


# The form of a sample, and which samples of a batch have another form than the rest.

Form = dict[str, Any]  # by the path of each part: its shape, its length, its keys, or its kind


class Shape(NamedTuple):
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"shape {self.sizes}"


def _describe(part: Any) -> Shape | str:
    if isinstance(part, Mapping):
        return f"keys {sorted(map(str, part))}"
    if isinstance(part, (tuple, list)):
        return f"length {len(part)}"
    if isinstance(part, numbers.Number):
        return Shape(())
    if hasattr(part, "shape") and not getattr(part, "is_nested", False):
        return Shape(tuple(part.shape))
    if hasattr(part, "getbands"):  # a picture
        return Shape((part.size[1], part.size[0], len(part.getbands())))
    return f"type {type(part).__name__}"


def form_of(sample: Any) -> Form:
    return {name_of(path): _describe(part) for path, part in parts_of(sample)}


def _features(form: Form) -> dict[tuple[str, int], object]:
    """Split a form by axis, so that a length that varies does not hide a channel that is missing."""
    found: dict[tuple[str, int], object] = {}
    for path, what in form.items():
        found[path, -1] = len(what.sizes) if isinstance(what, Shape) else what
        if isinstance(what, Shape):
            found |= {(path, axis): (len(what.sizes), size) for axis, size in enumerate(what.sizes)}
    return found


def unlike_most(forms: Sequence[Form], voters: Sequence[Form], share: float = 0.5) -> dict[int, str]:
    """Return, by place, how each form differs from what more than this share of the voters agree on."""
    votes: dict[tuple[str, int], collections.Counter[object]] = collections.defaultdict(collections.Counter)
    examples: dict[tuple[tuple[str, int], object], Form] = {}
    for form in voters:
        for feature, value in _features(form).items():
            votes[feature][value] += 1
            examples.setdefault((feature, value), form)
    usual = {feature: found.most_common(1)[0] for feature, found in votes.items()}
    usual = {feature: top for feature, top in usual.items() if top[1] > share * len(voters)}
    odd = {}
    for place, form in enumerate(forms):
        for feature, value in _features(form).items():
            if feature in usual and usual[feature][0] != value:
                path, others = feature[0], examples[feature, usual[feature][0]]
                odd[place] = f"{path} has {form[path]}, and the others have {others[path]}"
                break
    return odd


def form_difference(one: Any, other: Any) -> tuple[str, str, str] | None:
    """Return the first part whose shape, length or keys keep two samples from stacking, and how each has it."""
    others = dict(parts_of(other))
    for path, part in parts_of(one):
        mine, theirs = _describe(part), _describe(others.get(path, part))
        if mine != theirs and str(mine).split()[0] == str(theirs).split()[0] != "type":
            return name_of(path), str(mine), str(theirs)
    return None
