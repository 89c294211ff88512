"""The form of a sample, and which samples of a batch have another form than the rest."""

import collections
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surefeed._batches import samples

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
    return {samples.name_of(path): _describe(part) for path, part in samples.parts_of(sample)}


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


def difference(one: Any, other: Any) -> tuple[str, str, str] | None:
    """Return the first part whose shape, length or keys keep two samples from stacking, and how each has it."""
    others = dict(samples.parts_of(other))
    for path, part in samples.parts_of(one):
        mine, theirs = _describe(part), _describe(others.get(path, part))
        if mine != theirs and str(mine).split()[0] == str(theirs).split()[0] != "type":
            return samples.name_of(path), str(mine), str(theirs)
    return None
