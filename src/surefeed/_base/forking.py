"""What happens when the user forks.

The child gets one torch thread, because OpenMP's threads are not copied and the first parallel
operation would wait for them. It lets go of the parent's workers, and starts its own.
"""

import os
import sys
import weakref
from typing import Protocol


class Abandonable(Protocol):
    def abandon(self) -> None:
        """Let go of what belongs to the parent, without disturbing it. Runs in the child."""


_owned: "weakref.WeakValueDictionary[int, Abandonable]" = weakref.WeakValueDictionary()

# Rises before and after each fork. A child may still read a slab that was leased at a lower count.
forks = 0


def abandon_in_child(resource: Abandonable) -> None:
    _owned[id(resource)] = resource


def keep_in_child(resource: Abandonable) -> None:
    _owned.pop(id(resource), None)


def _count() -> None:
    global forks
    forks += 1


def _in_child() -> None:
    for resource in list(_owned.values()):
        resource.abandon()
    set_threads = getattr(sys.modules.get("torch"), "set_num_threads", None)
    if set_threads and os.environ.get("SUREFEED_KEEP_THREADS_AFTER_FORK", "0") in ("", "0"):
        set_threads(1)


def register_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_count, after_in_parent=_count, after_in_child=_in_child)
