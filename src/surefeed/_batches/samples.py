"""The one walker of samples and batches: what their containers hold, and how to build them anew."""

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


def leaves_of(sample: Any, *, whole: bool = False) -> Iterator[tuple[Path, Any]]:
    return ((path, part) for path, part in parts_of(sample, whole=whole) if children(part) is None)


def name_of(path: Path) -> str:
    return "sample" + "".join(f".{step}" if type(step) is Attribute else f"[{step!r}]" for step in path)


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
    """Each axis counts alone, so that a length that varies does not hide a channel that is missing."""
    found: dict[tuple[str, int], object] = {}
    for path, what in form.items():
        found[path, -1] = len(what.sizes) if isinstance(what, Shape) else what
        if isinstance(what, Shape):
            found |= {(path, axis): (len(what.sizes), size) for axis, size in enumerate(what.sizes)}
    return found


def unlike_most(forms: Sequence[Form], voters: Sequence[Form], share: float = 0.5) -> dict[int, str]:
    """By place, how each form differs from what more than this share of the voters agree on."""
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
