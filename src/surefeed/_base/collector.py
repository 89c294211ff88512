"""Pausing Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A million new objects would set off collection after collection.

    And before Python 3.12, a collection can start while a frame object is being made for another thread's stack. If
    that thread gets to run meanwhile, the object refers to freed memory.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
