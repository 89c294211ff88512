"""Who is calling, for the frameworks that tell a loader or a sampler too little."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(*modules: str) -> Iterator[FrameType]:
    """This thread's frames that run code of these modules, innermost first."""
    frame = sys._getframe(1) if any(name in sys.modules for name in modules) else None
    while frame:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
