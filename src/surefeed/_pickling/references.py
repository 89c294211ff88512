"""Tokens for the classes and functions that travel by value.

A class that comes back from a worker must be the class that left, not a second copy and not an
update of it. Both sides therefore know it by one token.
"""

import itertools
import os
import weakref
from typing import Any

from surefeed._base import worker_context

_objects: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_tokens: dict[int, str] = {}
_numbers = itertools.count()


def token_of(thing: Any) -> str | None:
    return _tokens.get(id(thing))


def register(thing: Any, token: str | None = None) -> str:
    known = _tokens.get(id(thing))
    if known is None:
        known = _tokens[id(thing)] = token or f"{os.getpid()}.{next(_numbers)}"
        _objects[known] = thing
        weakref.finalize(thing, _tokens.pop, id(thing), None).atexit = False
    return known


def find(token: str) -> Any:
    return _objects.get(token)


def resolve(token: str) -> Any:
    thing = find(token)
    if thing is not None:
        return thing
    if worker_context.current() is None:
        raise LookupError("a batch holds an instance of a class that no longer exists")
    return worker_context.ask("token", token)
