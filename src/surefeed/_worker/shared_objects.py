"""The locks and queues that a dataset shares between processes, and what a lost worker takes with it."""

from collections.abc import Callable, Iterator
from typing import Any

from surefeed._base.integrations import is_instance
from surefeed._introspection.reach import Reached

_LOCKS = "multiprocessing.synchronize"
_TAKING_METHODS = ("get_nowait", "pop", "popitem", "popleft", "__next__", "send")
_LOCK_SECONDS = 2.0  # within which a living holder is expected to let go


def _of_multiprocessing(reached: Reached) -> list[tuple[str, Any]]:
    def is_shared(kind: type) -> bool:
        return any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__)

    return [(path, thing) for path, thing in reached.objects if is_shared(type(thing))]


def any_in(reached: Reached) -> bool:
    """Say whether the dataset holds an object through which the workers could agree on their shares."""
    return bool(_of_multiprocessing(reached))


def locks(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield each lock with its path, also those within a Value, a queue, a Condition or an Event."""
    for path, thing in _of_multiprocessing(reached):
        if is_instance(thing, _LOCKS, "SemLock") or is_instance(thing, "multiprocessing.managers", "AcquirerProxy"):
            yield path, thing
            continue
        inner = vars(vars(thing).get("_cond", thing)) if hasattr(thing, "__dict__") else {}
        within = (inner.get(name) for name in ("_lock", "_rlock", "_wlock"))
        yield from ((path, lock) for lock in within if is_instance(lock, _LOCKS, "SemLock"))


def held_lock(reached: Reached) -> str | None:
    """Return the path of a lock that nobody lets go of."""
    for path, lock in locks(reached):
        if not lock.acquire(True, _LOCK_SECONDS):
            return path
        lock.release()
    return None


def queues(reached: Reached) -> Iterator[tuple[str, Any]]:
    """Yield, with its path, each connection or proxy through which one process can take what no other then gets."""
    for path, thing in _of_multiprocessing(reached):
        reader = getattr(thing, "__dict__", {}).get("_reader", thing)
        if is_instance(reader, "multiprocessing.connection", "Connection"):
            yield path, reader
        elif is_instance(thing, "multiprocessing.managers", "BaseProxy"):
            yield path, thing


def note_taking(reached: Reached, on_taking: Callable[[], None]) -> None:
    """In a worker: call `on_taking` whenever the dataset is about to take something from one of its queues."""

    def wrap(owner: Any, name: str, takes: Callable[..., bool]) -> None:
        stock = getattr(owner, name)

        def noting(*arguments: Any, **keywords: Any) -> Any:
            if takes(*arguments):
                on_taking()
            return stock(*arguments, **keywords)

        vars(owner)[name] = noting

    for _, thing in queues(reached):
        if not hasattr(type(thing), "_callmethod"):
            wrap(thing, "_recv_bytes", lambda *_: True)
        elif hasattr(type(thing), "put"):
            wrap(thing, "_callmethod", lambda method, *_: method.startswith("get"))
        else:
            wrap(thing, "_callmethod", lambda method, *_: method in _TAKING_METHODS)
