"""Tokens for classes and functions that can't be found by name.

A class that comes back from a worker must be the class that left, not a second copy and not an
update of it. Both sides therefore know it by one token. A token holds the object's address, by which
any fork of the process that made it finds its own copy.
"""

import gc
import itertools
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any

from surefeed._base import worker_context
from surefeed._introspection import origins
from surefeed._introspection.objects import is_python_class

_objects: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_tokens: dict[int, str] = {}
_numbers = itertools.count()
_FAMILY = os.urandom(6).hex()  # the same in forks
_is_fork = False


def mark_inherited() -> None:
    """In a fork that has frozen the collector: what is frozen exists in the training process too."""
    global _is_fork
    _is_fork = True


def token_of(thing: Any) -> str | None:
    return _tokens.get(id(thing))


def token_if_inherited(thing: Any) -> str | None:
    """In a forked worker, for a class or function of the script, or a local class, that came with the fork."""
    in_script = thing.__module__ == "__main__" and origins.lookup("__main__", thing.__qualname__) is thing
    if not _is_fork or not (in_script or (isinstance(thing, type) and is_python_class(thing))):
        return None
    if not in_script and origins.lookup(thing.__module__, thing.__qualname__) is thing:
        return None
    return None if id(thing) in map(id, gc.get_objects()) else register(thing)


def register(thing: Any, token: str | None = None) -> str:
    known = _tokens.get(id(thing))
    if known is None:
        fields = _FAMILY, f"{os.getpid()}.{next(_numbers)}", id(thing), thing.__qualname__
        known = _tokens[id(thing)] = token or " ".join(map(str, fields))
        weakref.finalize(thing, _tokens.pop, id(thing), None).atexit = False
    _objects[token or known] = thing
    return known


def find(token: str) -> Any:
    """None if this process does not have it."""
    thing = _objects.get(token)
    if thing is None and token.startswith(_FAMILY):
        _, _, address, name = token.split(" ", 3)
        candidates = itertools.chain([origins.lookup("__main__", name)], _classes(), _functions())
        thing = next((each for each in candidates if id(each) == int(address) and each.__qualname__ == name), None)
        if thing is not None:
            _objects[token] = thing
    return thing


def _classes() -> Iterator[type]:
    waiting: list[Any] = [object]
    kind: type
    for base in waiting:
        for kind in type.__subclasses__(base):
            if kind.__bases__[0] is base:
                waiting.append(kind)
                yield kind


def _functions() -> Iterator[types.FunctionType]:
    yield from (thing for thing in gc.get_objects() if type(thing) is types.FunctionType)


def resolve(token: str) -> Any:
    thing = find(token)
    if thing is not None:
        return thing
    if worker_context.current() is None:
        raise LookupError("a batch holds an instance of a class that no longer exists")
    return worker_context.ask("token", token)
