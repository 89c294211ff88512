"""Where two batches differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def compare(one: Any, other: Any, field: str = "batch", depth: int = 12) -> Iterator[tuple[str, bool]]:
    """The path of each part that can be compared, and whether it is the same."""
    parts = []
    if type(one) is not type(other):
        yield field, False
    elif isinstance(one, (torch.Tensor, np.ndarray)):
        yield field, _same_values(one, other)
    elif isinstance(one, Mapping) and one.keys() == other.keys():
        parts = [(one[name], other[name], f"{field}[{name!r}]") for name in one]
    elif isinstance(one, (list, tuple)) and len(one) == len(other):
        is_column = all(isinstance(item, (str, bytes, int, float)) for item in one)
        parts = [(a, b, field if is_column else f"{field}[{i}]") for i, (a, b) in enumerate(zip(one, other))]
    elif hasattr(one, "tobytes"):  # a picture, or a NumPy scalar
        yield field, one.tobytes() == other.tobytes()
    elif hasattr(one, "__dict__") and vars(one).keys() == vars(other).keys():
        parts = [(value, vars(other)[name], f"{field}.{name}") for name, value in vars(one).items()]
    elif isinstance(one, (str, bytes, int, float, complex, Mapping, list, tuple, set, frozenset)):
        yield field, one == other or (one != one and other != other)
    for part in parts if depth else ():
        yield from compare(*part, depth - 1)


def _same_values(one: Any, other: Any) -> bool:
    """Floats may differ in their last digits: sums depend on the number of threads."""
    if one.dtype != other.dtype or (not getattr(one, "is_nested", False) and one.shape != other.shape):
        return False
    if isinstance(one, np.ndarray):
        return bool(np.allclose(one, other, equal_nan=True) if one.dtype.kind in "fc" else np.array_equal(one, other))
    if one.is_nested:
        return all(is_same for _, is_same in compare(one.unbind(), other.unbind()))
    one, other = one.detach().to_dense(), other.detach().to_dense()
    return torch.allclose(one, other, atol=1e-6, equal_nan=True) if one.is_floating_point() else torch.equal(one, other)
