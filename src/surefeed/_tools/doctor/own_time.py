"""Where a sample's time goes, by the user's own functions, by transform, and by decoding and collation."""

import collections
import os
import re
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils.data import Dataset, Sampler

from surefeed._base.errors import PACKAGE
from surefeed._introspection import origins

_MOST_LABELS = 7
_ENTRIES = ("__call__", "forward")
_OF_TRANSFORMS = re.compile(r"transform|augment", re.IGNORECASE)


def _label(frame: FrameType) -> str | None:
    code = frame.f_code
    if code.co_filename.startswith(PACKAGE):
        return "collation" if code.co_name == "collate_samples" else None
    if origins.is_own_name(frame.f_globals.get("__name__")):
        name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        if name in ("<listcomp>", "<dictcomp>"):
            return None
        return f"{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    if code.co_name == "load" and frame.f_globals.get("__name__") == "PIL.ImageFile":
        return "decoding pictures, whose results surefeed.cached can keep"
    if code.co_name in ("__getitem__", "__getitems__", "__iter__") and isinstance(
        owner := frame.f_locals.get("self"), (Dataset, Sampler)
    ):
        return f"{type(owner).__name__}.{code.co_name}"
    kind = type(frame.f_locals.get("self")) if code.co_name in _ENTRIES else object
    return kind.__name__ if _OF_TRANSFORMS.search(kind.__module__) and kind.__name__ != "Compose" else None


def shares(work: Callable[[], Any]) -> list[tuple[str, float]]:
    """Run `work`, and return each label's share of its time, largest first. A call counts for its innermost label."""
    seconds: collections.Counter[Any] = collections.Counter()
    stack, last = ["the loader itself"], time.perf_counter()

    def note(frame: FrameType, event: str, _: Any) -> None:
        nonlocal last
        if event in ("call", "return"):
            seconds[stack[-1]] += time.perf_counter() - last  # type: ignore[assignment]
            if event == "call":
                stack.append(_label(frame) or stack[-1])
            elif len(stack) > 1:
                stack.pop()
            last = time.perf_counter()

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    total = sum(seconds.values()) or 1
    found = [(label, spent / total) for label, spent in seconds.most_common(_MOST_LABELS) if spent >= total / 100]
    rest = 1 - sum(share for _, share in found)
    return found + [(f"{len(seconds) - len(found)} smaller parts", rest)] * (rest >= 0.01)
