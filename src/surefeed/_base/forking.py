"""What happens when the user forks.

The child gets one torch thread, because OpenMP's threads are not copied and the first parallel
operation would wait for them. It lets go of the parent's workers, and starts its own.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol


class Abandonable(Protocol):
    def abandon(self) -> None:
        """Let go of what belongs to the parent, without disturbing it. Runs in the child."""


_owned: "weakref.WeakValueDictionary[int, Abandonable]" = weakref.WeakValueDictionary()

# Rises before and after each fork. A child may still read a slab that was leased at a lower count.
forks = 0


def abandon_in_child(resource: Abandonable) -> None:
    _owned[id(resource)] = resource


# Held while descriptors are made and given their owners, and by every fork, so that no child gets one that has none.
lock = threading.RLock()
_kept = threading.local()


@contextlib.contextmanager
def keeping_in_child(*resources: Abandonable) -> Iterator[None]:
    """A fork that this thread makes in the block does not abandon these."""
    _kept.ids = set(map(id, resources))
    try:
        yield
    finally:
        _kept.ids = ()


def _before() -> None:
    global forks
    lock.acquire()
    forks += 1


def _in_parent() -> None:
    global forks
    forks += 1
    lock.release()


def _in_child() -> None:
    lock.release()
    for key, resource in list(_owned.items()):
        if key not in getattr(_kept, "ids", ()):
            resource.abandon()
    _kept.ids = ()
    set_threads = getattr(sys.modules.get("torch"), "set_num_threads", None)
    if set_threads and os.environ.get("SUREFEED_KEEP_THREADS_AFTER_FORK", "0") in ("", "0"):
        set_threads(1)


def register_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
