"""Try a sample again when its storage has failed for a moment."""

import asyncio
import collections
import errno
import itertools
import os
import socket
import time
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

from surefeed._base.errors import add_note
from surefeed._batches.spec import Key
from surefeed._batches.status import TRIED, WorkerStatus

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
    """The HTTP status, wherever the usual clients put it."""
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
    """It doubles, and is spread a little, so that workers do not all come back at once."""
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
