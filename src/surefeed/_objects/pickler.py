"""The pickler for what passes between running processes: batches, keys, states and exceptions."""

import collections
import contextlib
import copyreg
import functools
import gc
import io
import itertools
import os
import pickle
import sys
import threading
import traceback
import types
import typing
import weakref
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from surefeed._base import integrations, processes, torch_internals
from surefeed._base.errors import add_note
from surefeed._objects import origins, tensors
from surefeed._objects.parts import attributes_of, is_python_class, slots_of

# Exceptions that cross processes as their own class, with their attributes.


class WorkerTraceback(Exception):
    """Stands as the cause of an exception from a worker, to show where it was raised."""


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str
    kind: str  # its class, and the line that raised it


def summarize(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # its `__str__` is broken, which must not hide the error itself
        return type(error).__name__


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def capture_error(error: BaseException | Failure, dumps: Callable[[Any], bytes]) -> Failure:
    """Return an error in a form that can travel. An attribute that can't be pickled travels as its repr."""
    if isinstance(error, Failure):
        return error

    def portable(value: Any) -> tuple[bytes, str]:
        pickled, text = b"", "?"
        with contextlib.suppress(Exception):  # the error matters more than one of its attributes
            text = repr(value)[:2000]
        with contextlib.suppress(Exception):  # then the text travels in its place
            pickled = dumps(value)
        return pickled, text

    kind, pickled = type(error), b""
    with contextlib.suppress(Exception):  # then `revive` makes a RuntimeError of its summary
        names = [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]
        if isinstance(error, (ImportError, NameError, AttributeError)):
            names += ["name", "path"]
        state = {name: getattr(error, name) for name in names if hasattr(error, name)} | vars(error)
        arguments = _builtin_base(kind).__reduce__(error)[1]
        pickled = dumps((kind, [*map(portable, arguments)], {k: portable(v) for k, v in state.items()}))
    lines = traceback.format_exception(error)
    if sys.version_info < (3, 11):  # it would not show the note that names the sample
        lines += [f"{note}\n" for note in vars(error).get("__notes__", ())]
    return Failure(pickled, summarize(error), "".join(lines), kind_of(error))


def kind_of(error: BaseException | Failure) -> str:
    """Return what two errors have in common that are alike: their class, and the line that raised them."""
    if isinstance(error, Failure):
        return error.kind
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    return f"{type(error).__qualname__} {places[-1:]}"


def _value(portable: tuple[bytes, str]) -> Any:
    try:
        return pickle.loads(portable[0])
    except Exception:  # its text stands in
        return portable[1]


def revive(failure: Failure | BaseException, worker_id: int | None) -> BaseException:
    """Build the exception again, without its `__init__`, whose arguments need not match its `args`."""
    if isinstance(failure, BaseException):  # it was raised in this process
        return failure
    error: BaseException
    try:
        kind, arguments, state = pickle.loads(failure.pickled)
        base, arguments = _builtin_base(kind), [_value(argument) for argument in arguments]
        error = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
        for name, value in state.items():
            with contextlib.suppress(AttributeError):
                object.__setattr__(error, name, _value(value))
        str(error)
    except Exception:  # its class can't be rebuilt here; its text and traceback still arrive
        error = RuntimeError(failure.summary)
    name = failure.summary.partition(":")[0]
    heading = f"Caught {name}" + ("." if worker_id is None else f" in DataLoader worker process {worker_id}.")
    add_note(error, heading)
    object.__setattr__(error, "__cause__", WorkerTraceback(f"{heading}\nOriginal {failure.traceback.rstrip()}"))
    return error


# Copy an instance as a fork would: its items and attributes, with no method of its own called on either side.

HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_IMMUTABLE: dict[type, Any] = {
    tuple: lambda thing: tuple(tuple.__iter__(thing)),
    frozenset: lambda thing: list(frozenset.__iter__(thing)),
    str: str.__str__,
    bytes: lambda thing: bytes.__getitem__(thing, slice(None)),
    int: int.__index__,
    float: float.__float__,
}
_NATIVE = (collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set, *_IMMUTABLE, object)
_NEW_ARGUMENTS = ("__getnewargs__", "__getnewargs_ex__")


def _native_base(kind: type) -> Any:
    return next(base for base in _NATIVE if base in kind.__mro__)


def put_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    attributes_of(thing).update(attributes)


def can_copy_directly(kind: type) -> bool:
    """Say whether an instance is no more than its items and attributes: it has no fields in C of its own."""
    bases = [base for base in kind.__mro__ if base not in _NATIVE]
    room = _native_base(kind).__basicsize__ + 8 * (2 + len(slots_of(kind)))
    return all(is_python_class(base) or base is typing.Generic for base in bases) and room >= kind.__basicsize__


def confuses_pickle(kind: type, is_own: Callable[[Any], Any]) -> bool:
    """Say whether pickle would call methods that were not written for it.

    A wrapper's `__getattr__` answers its questions, or recurses for ever. A container's `__init__`,
    `append` or `__setitem__`, and anything's `__new__`, would be run a second time on their own results.
    """
    native = _native_base(kind)
    bases = [base for base in kind.__mro__ if base not in _NATIVE and base is not collections.Counter]
    names = {name for base in bases for name in vars(base).copy()}
    own = {name for base in bases if is_own(base) for name in vars(base).copy()}
    if "_fields" in names and native is tuple:  # a named tuple's generated methods do suit pickle
        names -= set(_NEW_ARGUMENTS)
        own = {"__new__"} if any("__new__" in vars(b) and "_fields" not in vars(b) for b in bases) else set()
    if native is object:
        confuses = "__getattr__" in names or "__new__" in own or {"__setattr__", "__slots__"} <= own
    else:
        confuses = bool(own) or "__getattr__" in names or (native is dict and bool(bases))
    return (
        confuses
        and can_copy_directly(kind)
        and not names & {*HOOKS, "__setstate__", *_NEW_ARGUMENTS}
        and kind not in copyreg.dispatch_table  # type: ignore[attr-defined]
    )


def reduce_directly(thing: Any) -> Any:
    kind, slots, attributes = type(thing), {}, None
    native = _native_base(kind)
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(thing, "__dict__")
    for name, member in slots_of(kind).items():
        with contextlib.suppress(AttributeError):
            slots[name] = member.__get__(thing)
    content = [_IMMUTABLE[native](thing)] if native in _IMMUTABLE else []
    items: Any = None
    if issubclass(native, dict):
        items = dict(native.items(thing))
    elif native in (list, set, collections.deque):
        items = list(native.__iter__(thing))
    option = thing.maxlen if native is collections.deque else None
    option = thing.default_factory if native is collections.defaultdict else option
    return _bare, (kind, *content), (attributes, slots, items, option), None, None, _fill


def _bare(kind: type, *content: Any) -> Any:
    return _native_base(kind).__new__(kind, *content)


def _fill(thing: Any, state: tuple[Any, dict[str, Any], Any, Any]) -> None:
    attributes, slots, items, option = state
    native = _native_base(type(thing))
    if native is collections.deque:
        native.__init__(thing, items, option)
    elif native is collections.OrderedDict:  # its `update` would call the subclass's `__setitem__`
        for key, item in items.items():
            native.__setitem__(thing, key, item)
    elif items is not None:
        (native.extend if native is list else native.update)(thing, items)
    if native is collections.defaultdict:
        vars(native)["default_factory"].__set__(thing, option)
    if attributes is not None:
        object.__setattr__(thing, "__dict__", attributes)  # it may be the object itself
    members = slots_of(type(thing)) if slots else {}
    for name, value in slots.items():
        members[name].__set__(thing, value)


# Reducers for objects that pickle would change or refuse, on the way to a worker and on the way back.

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reducer_for(kind: type, is_own: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """`is_own` tells the user's classes and functions from a library's."""
    if any(kind is lock for lock in _LOCKS):
        return lambda _: (_LOCKS[kind], ())
    for library in integrations.loaded():
        if reducer := library.faithful_reducer(kind):
            return reducer
    if issubclass(kind, np.ndarray) and is_own(kind) and kind.__reduce__ is np.ndarray.__reduce__:
        return _reduce_array if kind.__dictoffset__ else None
    return reduce_directly if confuses_pickle(kind, is_own) else None


def _reduce_array(array: np.ndarray) -> Any:
    """Reduce an array with its subclass's attributes, which NumPy's pickle leaves out."""
    return np.ndarray.view, (np.asarray(array), type(array)), vars(array), None, None, put_attributes


# Tokens for classes and functions that can't be found by name.
#
# A class that comes back from a worker must be the class that left, not a second copy and not an update of it. Both
# sides therefore know it by one token. A token holds the object's address, by which any fork of the process that made
# it finds its own copy.

_objects: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_tokens: dict[int, str] = {}
_numbers = itertools.count()
_FAMILY = os.urandom(6).hex()  # the same in forks
_is_fork = False


def mark_inherited() -> None:
    """Record that this is a fork which has frozen the collector. What is frozen exists in its parent too."""
    global _is_fork
    _is_fork = True


def token_of(thing: Any) -> str | None:
    return _tokens.get(id(thing))


def token_if_inherited(thing: Any) -> str | None:
    """In a forked worker, return a token for a class or function of the script that came with the fork."""
    in_script = thing.__module__ == "__main__" and origins.lookup("__main__", thing.__qualname__) is thing
    if not _is_fork or not (in_script or (isinstance(thing, type) and is_python_class(thing))):
        return None
    if not in_script and origins.lookup(thing.__module__, thing.__qualname__) is thing:
        return None
    return None if id(thing) in map(id, gc.get_objects()) else register_token(thing)


def register_token(thing: Any, token: str | None = None) -> str:
    known = _tokens.get(id(thing))
    if known is None:
        fields = _FAMILY, f"{os.getpid()}.{next(_numbers)}", id(thing), thing.__qualname__
        known = _tokens[id(thing)] = token or " ".join(map(str, fields))
        weakref.finalize(thing, _tokens.pop, id(thing), None).atexit = False
    _objects[token or known] = thing
    return known


def find_by_name(token: str) -> Any:
    """Return the class or function that has this token, or None if this process does not have it."""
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


def resolve_token(token: str) -> Any:
    thing = find_by_name(token)
    if thing is not None:
        return thing
    if processes.current_worker() is None:
        raise LookupError("a batch holds an instance of a class that no longer exists")
    return processes.ask_trainer("token", token)


# The pickler for what passes between running processes: batches, keys, states, exceptions.


class WirePickler(cloudpickle.Pickler):
    """Reusable. With `lend`, the script's own classes get tokens for the other side to resolve."""

    # Connections, bound methods and the like travel as they would through a multiprocessing queue.
    dispatch_table = collections.ChainMap(
        *cloudpickle.Pickler.dispatch_table.maps,
        getattr(ForkingPickler, "_extra_reducers", {}),
        copyreg.dispatch_table,  # type: ignore[attr-defined]
    )

    def __init__(
        self,
        buffer_callback: Callable[[Any], bool] | None = None,
        *,
        lend: bool = False,
        file: io.BytesIO | None = None,
    ) -> None:
        self._file = io.BytesIO() if file is None else file
        self._lend = lend
        self.lent: dict[str, Any] = {}  # by token
        self.tensors: list[torch.Tensor] = []  # those of the latest dump
        self._views: dict[int, Any] = {}
        super().__init__(self._file, protocol=5, buffer_callback=buffer_callback)

    def dumps(self, thing: Any, views: dict[int, Any] | None = None) -> bytes:
        """`views` has a reduction for each tensor that shares memory with another, by its id."""
        self.tensors, self._views = [], views or {}
        try:
            pickle.Pickler.dump(self, thing)
            return self._file.getvalue()
        finally:
            self._views = {}
            self.clear_memo()
            self._file.seek(0)
            self._file.truncate()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            return self._views.get(id(thing)) or tensors.reduce_values(thing)
        if thing is tensors.from_code:
            return NotImplemented
        if isinstance(thing, (type, types.FunctionType)):
            token = token_of(thing) or token_if_inherited(thing)
            if self._lend and (thing.__module__ == "__main__" or "<" in thing.__qualname__):
                token = register_token(thing)
                self.lent[token] = thing
            return (resolve_token, (token,)) if token else super().reducer_override(thing)
        if isinstance(thing, torch.TypedStorage):
            return torch_internals.typed, (torch_internals.untyped(thing), thing.dtype)
        if isinstance(thing, torch.UntypedStorage) and thing.device.type == "cpu":
            return tensors.storage_over, (tensors.PickleBuffer(tensors.storage_bytes(thing)),)
        kind: Any = type(thing)
        reducer = _reducer_for(kind) if isinstance(kind, Hashable) else None
        return reducer(thing) if reducer else NotImplemented


@functools.lru_cache(maxsize=256)
def _reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return reducer_for(kind, origins.holds_own_code)


def dumps(thing: Any, *, lend: bool = False) -> bytes:
    return WirePickler(lend=lend).dumps(thing)


class ValueCodec:
    """Pickles values that are kept for other processes. Whoever gets a copy of it can unpickle them."""

    def __init__(self, lent: dict[str, Any] | None = None) -> None:
        self._lent = lent or {}
        for token, thing in self._lent.items():
            register_token(thing, token)
        self._pickler = WirePickler(lend=True)

    def dumps(self, value: Any) -> bytes:
        data = self._pickler.dumps(value)
        self._lent.update(self._pickler.lent)
        return data

    def __reduce__(self) -> Any:
        return ValueCodec, (self._lent,)
