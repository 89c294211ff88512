"""What kind of process this is: whether it is a worker, and what happens when it forks."""

import contextlib
import contextvars
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

# What a worker offers to code that the user's own code calls, and that can therefore be passed nothing.
#
# `default_collate` inside a `collate_fn` is such code. Everything else is given what it needs.

Allocator = Callable[[int], "np.ndarray | None"]


class Received:
    """In a worker: what came with its payloads, and what it must look after once they are unpacked."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []  # of the payload that is being unpacked
        self.open_for_writing: list[Any] = []  # flushed at each epoch's end
        self.synced_storages: list[tuple[int, Any]] = []  # refreshed at each epoch's start


class WorkerContext(Protocol):
    def allocate(self, size: int) -> "np.ndarray | None":
        """Return shared bytes for a large part of the current batch, or None if ordinary memory must serve."""

    def ask(self, kind: str, subject: Any) -> Any:
        """Fetch something from the training process that was not sent with the dataset."""

    def warn(self, text: str) -> None:
        """Have the training process, whose filters judge it, give this LoaderWarning once."""


_current: WorkerContext | None = None


def enter_worker(context: WorkerContext | None) -> None:
    global _current
    _current = context


def current_worker() -> WorkerContext | None:
    """Return the worker's context, or None outside a worker."""
    return _current


def batch_allocator() -> Allocator | None:
    return _current.allocate if _current else None


def ask_trainer(kind: str, subject: Any) -> Any:
    if _current is None:
        raise RuntimeError(f"Only a worker can ask the training process for {subject!r:.200}.")
    return _current.ask(kind, subject)


# True while a sample is loaded only to compare a fresh worker with the training process.
is_checking = contextvars.ContextVar("is_checking", default=False)


# What happens when the user forks.
#
# The child gets one torch thread, because OpenMP's threads are not copied and the first parallel operation would wait
# for them. It lets go of the parent's workers, and starts its own.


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
    """Let a fork that this thread makes in the block keep these resources."""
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


# Pausing Python's garbage collector.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. A million new objects would set off collection after collection.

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
