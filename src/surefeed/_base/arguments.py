"""Checks that the public classes share for their arguments."""

import operator
from typing import Any


def whole_number(name: str, value: Any, minimum: int | None = 0) -> int:
    """`value` as an int. NumPy and torch integers pass; floats and bools don't."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def byte_count(name: str, value: Any, minimum: int = 0) -> int:
    """As `whole_number`, but 256e6 passes too."""
    return whole_number(name, int(value) if isinstance(value, float) and value % 1 == 0 else value, minimum)


def is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word
