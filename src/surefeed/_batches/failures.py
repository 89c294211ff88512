"""When a sample fails: say which one it is, and try it again if its storage has failed for a moment."""

import asyncio
import bisect
import collections
import errno
import hashlib
import itertools
import operator
import os
import re
import socket
import time
import types
from collections.abc import Awaitable, Callable
from pathlib import PosixPath, WindowsPath
from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from surefeed._base.errors import add_note
from surefeed._batches.spec import Key, Located, name_index
from surefeed._batches.status import TRIED, WorkerStatus
from surefeed._objects.parts import attributes_of, is_plain
from surefeed._objects.pickler import dumps, summarize
from surefeed._objects.reach import loaded_names, steps_of

# Which sample an index stands for: through `Subset` and `ConcatDataset`, and by its file where that can be known.

PATHS = (str, PosixPath, WindowsPath, os.DirEntry)  # not every os.PathLike: one of a bucket may download its file
_LOOKS_LIKE_A_FILE = re.compile(r"[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{1,4}")
_PATH_IN_TEXT = re.compile(r"""'[^'\n]+'|"[^"\n]+"|/[^\s:,)]+""")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


_SAME_INDEX = ("tolist", "item", "int")  # `index = int(index)` stands for the same sample


class Named(str):
    """An index that is already a name, such as that of a stream's sample."""

    def __repr__(self) -> str:
        return str(self)


def _as_int(index: Key) -> int | None:
    try:
        return operator.index(index)
    except TypeError:
        return None


def locate(dataset: Any, key: Key, error: BaseException | None = None) -> Located:
    outer, index, parts = dataset, key, []
    while (at := _as_int(index)) is not None and isinstance(dataset, (Subset, ConcatDataset)):
        if not -len(dataset) <= at < len(dataset):
            break
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[at]
        else:
            at %= len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, at)
            dataset, index = dataset.datasets[part], at - (dataset.cumulative_sizes[part - 1] if part else 0)
            parts.append(f"datasets[{part}]")
    path = _named_by(error) or _file_of(dataset, index)
    wrapper = "" if dataset is outer else type(outer).__name__
    return Located(name_index(key), _name_uniquely(index), ".".join(parts), wrapper, path)


def _name_uniquely(index: Key) -> str:
    """Return the index as text. Where the text does not tell it from every other, a digest of it follows."""
    text = name_index(index)
    plain = index.tolist() if isinstance(index, (np.generic, np.ndarray, torch.Tensor)) else index
    if type(plain) is int or type(index) is Named or (is_plain(plain) and text == repr(plain)):
        return text
    try:
        whole = repr(plain).encode(errors="backslashreplace") if is_plain(plain) else dumps(plain)
    except Exception:  # a key that can't be pickled is only ever itself
        whole = b"%d" % id(index)
    return f"{_ADDRESS.sub('', text)} #{hashlib.blake2b(whole, digest_size=8).hexdigest()}"


def _named_by(error: BaseException | None) -> str | None:
    """Return the file that the error itself names."""
    if isinstance(error, OSError) and isinstance(error.filename, (str, bytes, os.PathLike)):
        return os.fsdecode(error.filename)
    quoted = _PATH_IN_TEXT.findall(summarize(error)[:2000]) if error else []
    return next(filter(os.path.isfile, (each.strip("'\"") for each in quoted)), None)


def _tables_read_by_index(function: types.FunctionType) -> set[str]:
    """Return the attributes that a `__getitem__` subscripts with its own index, as in `self.paths[index]`."""
    code = function.__code__
    if code.co_argcount < 2:
        return set()
    index, steps = code.co_varnames[1], steps_of(code)
    found: set[str] = set()
    for at, step in enumerate(steps):
        is_conversion = any(earlier.argval in _SAME_INDEX for earlier in steps[max(0, at - 4) : at])
        if step.opname.startswith("STORE_") and step.argval == index and not is_conversion:
            return found
    for at in range(2, len(steps) - 1):
        is_subscript = steps[at + 1].opname == "BINARY_SUBSCR" or steps[at + 1].argrepr == "[]"
        is_cell = steps[at - 1].argval == "iloc"  # the column comes after the row
        if loaded_names(steps[at]) == (index,) and steps[at - 1].opname == "LOAD_ATTR" and (is_subscript or is_cell):
            found.add(steps[at - 2 if is_cell else at - 1].argval)
    return found


def _file_of(dataset: Any, index: Key) -> str | None:
    """Return the sample's file, from a table that `__getitem__` reads at its own index, as `ImageFolder` does."""
    if isinstance(index, os.PathLike):
        return os.fsdecode(index)
    attributes = {**vars(type(dataset)), **attributes_of(dataset)}
    at, values, reader = _as_int(index), list(attributes.values()), getattr(type(dataset), "__getitem__", None)
    if at is None or type(reader) is not types.FunctionType:
        return None
    tables = _tables_read_by_index(reader)
    roots = ["", *(os.fsdecode(v) for v in values if isinstance(v, PATHS) and os.path.isdir(v))]
    guess = None
    for value in [value for name, value in attributes.items() if name in tables]:
        table = value.iloc if hasattr(type(value), "iloc") else value
        is_sequence = isinstance(value, (list, tuple, np.ndarray)) or hasattr(type(value), "__surefeed_table__")
        is_table = is_sequence or table is not value
        try:
            row = table[at] if is_table and len(value) == len(dataset) else None
        except (TypeError, IndexError, NotImplementedError):  # one of the two has no length
            continue
        row = cast(Any, row)
        is_row = isinstance(row, (list, tuple)) or hasattr(type(row), "iloc")
        for field in itertools.islice(row.values() if isinstance(row, dict) else row if is_row else [row], 16):
            if isinstance(field, PATHS) and len(text := os.fsdecode(field)) < 4096:
                for root in roots:
                    if os.path.isfile(os.path.join(root, text)):
                        return os.path.join(root, text)
                is_file_name = _LOOKS_LIKE_A_FILE.fullmatch(text) and ("/" in text or " " not in text)
                if is_file_name or isinstance(field, os.PathLike):
                    guess = guess or text
    return guess


# Try a sample again when its storage has failed for a moment.

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 30.0
_PASSING_CODES = {
    getattr(errno, name, None)
    for name in "EIO EAGAIN EBUSY EINTR ESTALE ETIMEDOUT EREMOTEIO ENETDOWN ENETUNREACH ENETRESET EHOSTDOWN "
    "EHOSTUNREACH ENOTCONN ENOBUFS ENOLINK ECOMM".split()
} - {None}
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
# By package, the classes with which its client reports a lost connection, a timeout or a reply that was cut short.
_PASSING_CLASSES = {
    "builtins": "ConnectionError TimeoutError",
    "asyncio": "TimeoutError IncompleteReadError",
    "http": "IncompleteRead BadStatusLine",
    "ssl": "SSLEOFError",
    "urllib": "ContentTooShortError",
    "urllib3": "TimeoutError ProtocolError ResponseError",
    "requests": "ConnectionError Timeout ChunkedEncodingError RetryError",
    "httpx": "TimeoutException NetworkError RemoteProtocolError",
    "httpx2": "TimeoutException NetworkError RemoteProtocolError",
    "aiohttp": "ClientConnectionError ClientPayloadError",
    "botocore": "ConnectionError HTTPClientError IncompleteReadError",
    "azure": "ServiceRequestError ServiceResponseError IncompleteReadError",
}
# These derive from one of the above, and come again all the same.
_LASTING_CLASSES = {"ssl": "SSLCertVerificationError"}
_THROTTLING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")  # AWS sends some as a 400
_LONGEST_CHAIN = 8


def _is_listed(error: BaseException, classes: dict[str, str]) -> bool:
    return any(
        base.__name__ in classes.get(base.__module__.partition(".")[0], "").split() for base in type(error).__mro__
    )


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[-1]
        causes = (last.__cause__, getattr(last, "reason", None), getattr(last, "last_exception", None), *last.args[:1])
        cause = next((each for each in causes if isinstance(each, BaseException)), None)
        if cause is None:
            break
        chain.append(cause)
    return chain


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status, wherever the usual clients put it."""
    response = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    if isinstance(response, dict) and response.get("Error", {}).get("Code") in _THROTTLING_CODES:
        return 429
    named = (getattr(owner, name, None) for owner in (error, response) for name in ("status", "status_code", "code"))
    found = itertools.chain(named, [metadata.get("HTTPStatusCode")])
    return next((code for code in found if isinstance(code, int) and 400 <= code < 600), None)


def may_pass(error: BaseException) -> bool:
    """Say whether an error may not come again. It is judged by its class, its status and its causes, never its text."""
    chain = _with_causes(error)
    for each in chain:
        if (status := _status_of(each)) is not None:
            return (status >= 500 and status != 501) or status in (408, 429)
    if any(_is_listed(each, _LASTING_CLASSES) for each in chain):
        return False
    for each in reversed(chain):  # fsspec reports whatever went wrong as a missing file
        if isinstance(each, _LASTING):
            return False
        if isinstance(each, socket.gaierror):
            return each.errno == socket.EAI_AGAIN
        if _is_listed(each, _PASSING_CLASSES) or (isinstance(each, OSError) and each.errno in _PASSING_CODES):
            return True
    return False


def wait_before(retry: int) -> float:
    """Return the seconds before a retry. They double, and vary a little, so that workers do not retry together."""
    spread = 1 + os.urandom(1)[0] / 1024  # the global generators must not be drawn from
    return float(min(_FIRST_WAIT_SECONDS * 2 ** min(retry, 20), _LONGEST_WAIT_SECONDS) * spread)


# Gives a function that puts the random generators back as they are now.
Rewinder = Callable[[], Callable[[], None]]


class Retrier:
    def __init__(self, limit: int, status: WorkerStatus | None = None, rewinder: Rewinder | None = None) -> None:
        self._limit, self._status, self._rewinder = limit, status, rewinder
        self._done: collections.deque[None] = collections.deque()  # any thread adds to it

    def take_count(self) -> int:
        return len([self._done.pop() for _ in range(len(self._done))])

    def _wait_after(self, error: Exception, retry: int) -> float:
        """Raises the error if it is not to be tried again."""
        if retry == self._limit or not may_pass(error):
            if retry:
                add_note(error, f"It was tried {retry + 1} times.")
            raise error
        self._done.append(None)
        seconds = wait_before(retry)
        if self._status:
            self._status.cells[TRIED] = perf_counter() + seconds
        return seconds

    def call(self, load: Callable[[Key], Any], key: Key) -> Any:
        rewind = self._rewinder() if self._rewinder else None
        for retry in itertools.count():
            try:
                return load(key)
            except Exception as error:  # raised again, unless it may pass
                time.sleep(self._wait_after(error, retry))
                if rewind:
                    rewind()

    async def await_call(self, load: Callable[[Key], Awaitable[Any]], key: Key) -> Any:
        for retry in itertools.count():
            try:
                return await load(key)
            except Exception as error:  # raised again, unless it may pass
                await asyncio.sleep(self._wait_after(error, retry))
