"""A worker's private memory, measured only when a cheap bound says that it may matter."""

import mmap
from time import perf_counter

from surefeed._base import system

_STEP_BYTES = 48 << 20  # growth that is worth telling the training process of
_LOOK_SECONDS = 0.02
_COST_FACTOR = 50  # without a limit, measuring takes at most a fiftieth of the time


def _growth_bound() -> int:
    """Rises by at least as much as private memory does: a page is copied or first touched in a fault."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * (1024 if system.abilities().linux_calls else 1)


class MemoryWatch:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._known, self._bound, self._next_look = 0, _growth_bound() if limit is None else 0, 0.0

    def measure(self, now: float) -> int | None:
        """None if nothing much can have changed."""
        if self.limit is None and now < self._next_look:
            return None
        self._next_look, bound = now + _LOOK_SECONDS, _growth_bound()
        room = _STEP_BYTES if self.limit is None else min(_STEP_BYTES, self.limit - self._known)
        if bound - self._bound <= room:
            return None
        self._known, self._bound = system.private_bytes(), bound
        self._next_look += _COST_FACTOR * (perf_counter() - now)
        return self._known
