"""A progress bar on standard error."""

import functools
import threading
from collections.abc import Iterable
from typing import Any


@functools.cache
def _bar_type() -> Any:
    import tqdm

    class Bar(tqdm.tqdm):
        monitor_interval = 0  # its thread would rule out forking

    Bar.set_lock(threading.RLock())  # the default is a semaphore in /dev/shm
    return Bar


def bar(items: Iterable[Any] | None, what: str, unit: str, *, total: int | None = None, delay: float = 0) -> Any:
    """It shows after `delay` seconds."""
    return _bar_type()(items, what, total, unit=unit, delay=delay, mininterval=0.5, leave=False)
