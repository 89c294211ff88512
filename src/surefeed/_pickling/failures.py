"""Exceptions that cross processes as their own class, with their attributes."""

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from surefeed._base.errors import add_note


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


def capture(error: BaseException | Failure, dumps: Callable[[Any], bytes]) -> Failure:
    """Never raises. An attribute that can't be pickled travels as its repr."""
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
    """The exception, built without its `__init__`, whose arguments need not match its `args`."""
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
