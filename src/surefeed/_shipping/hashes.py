"""In a worker: a warning when the user's code takes a hash that the training process would not get."""

import itertools
import numbers
import sys
import traceback
from typing import Any

from .._errors import warn
from .origins import namespace_of

ADVICE = "Use zlib.crc32 for a hash and sorted() for a set, or start Python with PYTHONHASHSEED=0."
_CALLERS_SEARCHED = 4


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, numbers.Number)


def watch(module: Any, reference: int) -> None:
    """Stand in for `hash` in this module. `reference` is the training process's hash of "surefeed"."""
    values = namespace_of(module)

    def watched(value: Any) -> int:
        caller = sys._getframe(1)
        callers = itertools.islice(traceback.walk_stack(caller), _CALLERS_SEARCHED)
        if not _is_numeric(value) and all(frame.f_code.co_name != "__hash__" for frame, _ in callers):
            values["hash"] = hash
            warn(
                f"{caller.f_code.co_name} calls hash() on a {type(value).__name__}, which gives another value in "
                f"workers than in the training process, and again in the next run. {ADVICE}"
            )
        return hash(value)

    if hash("surefeed") != reference:
        values.setdefault("hash", watched)
