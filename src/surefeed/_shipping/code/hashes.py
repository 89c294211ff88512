"""In a worker: a warning when the user's code takes a hash that the training process would not get."""

import itertools
import numbers
import sys
import traceback
from typing import Any

from surefeed._base import system
from surefeed._base.errors import warn
from surefeed._introspection.origins import namespace_of

ADVICE = "Use zlib.crc32 for a hash and sorted() for a set, or start Python with PYTHONHASHSEED=0."
_CALLERS_SEARCHED = 4


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, numbers.Number)


def _builtin() -> Any:
    return hash


class _Watched:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __call__(self, value: Any) -> int:
        if not _is_numeric(value):
            frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), _CALLERS_SEARCHED)
            callers = [frame.f_code.co_name for frame, _ in frames]
            if "__hash__" not in callers:
                self._values["hash"] = hash
                warn(
                    f"{callers[0]} calls hash() on a {type(value).__name__}, which gives another value in workers "
                    f"than in the training process, and again in the next run. {ADVICE}"
                )
        return hash(value)

    def __reduce__(self) -> Any:
        return _builtin, ()


def watch(module: Any, reference: int) -> None:
    """Stand in for `hash` in this module. `reference` is the training process's `string_hash()`."""
    if system.string_hash() != reference:
        namespace_of(module).setdefault("hash", _Watched(namespace_of(module)))
