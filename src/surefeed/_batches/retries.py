"""Try a sample again when its storage has failed for a moment."""

import asyncio
import collections
import errno
import itertools
import os
import re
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
_PASSING_WORDS = re.compile(
    r"time(d )?out|reset|connection|unavailable|temporar|try again|throttl|slow ?down|incomplete ?read|chunkedencoding"
    r"|(http|status|code|error|server)\W{0,3}(\w+\W+)?(5\d\d|429)\b|^\w+ 5\d\d\b",
    re.I,
)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, wherever the usual clients put it."""
    response = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    named = (getattr(owner, name, None) for owner in (error, response) for name in ("status", "status_code", "code"))
    found = itertools.chain(named, [metadata.get("HTTPStatusCode")])
    return next((code for code in found if isinstance(code, int) and 400 <= code < 600), None)


def may_pass(error: BaseException) -> bool:
    """Whether it is an OSError that may not come again. A library's wrapper is judged by its cause."""
    if not isinstance(error, OSError):
        return False
    chain: list[BaseException] = [error]
    while len(chain) < 8 and isinstance(
        cause := chain[-1].__cause__ or getattr(chain[-1], "reason", None), BaseException
    ):
        chain.append(cause)
    for each in chain:
        if (status := _status_of(each)) is not None:
            return status >= 500 or status in (408, 429)
    for each in chain:
        if isinstance(each, _LASTING):
            return False
        if isinstance(each, (TimeoutError, ConnectionError)) or getattr(each, "errno", None) in _PASSING_CODES:
            return True
    return any(_PASSING_WORDS.search(f"{type(each).__name__} {each}") for each in chain)


def wait_before(retry: int) -> float:
    """It doubles, and is spread a little, so that workers do not all come back at once."""
    spread = 1 + os.urandom(1)[0] / 1024  # the global generators must not be drawn from
    return float(min(_FIRST_WAIT_SECONDS * 2 ** min(retry, 20), _LONGEST_WAIT_SECONDS) * spread)


class Retrier:
    """`rewinder()` gives a function that puts the random generators back as they are now."""

    def __init__(self, limit: int, status: WorkerStatus, rewinder: Callable[[], Callable[[], object]]) -> None:
        self._limit, self._status, self._rewinder = limit, status, rewinder
        self._done: collections.deque[None] = collections.deque()  # any thread adds to it

    def take_count(self) -> int:
        return len([self._done.pop() for _ in range(len(self._done))])

    def _wait_after(self, error: OSError, retry: int) -> float:
        """Raises the error if it is not to be tried again."""
        if retry == self._limit or not may_pass(error):
            if retry:
                add_note(error, f"It was tried {retry + 1} times.")
            raise error
        self._done.append(None)
        seconds = wait_before(retry)
        self._status.cells[TRIED] = perf_counter() + seconds
        return seconds

    def call(self, load: Callable[[Key], Any], key: Key) -> Any:
        rewind = self._rewinder()
        for retry in itertools.count():
            try:
                return load(key)
            except OSError as error:
                time.sleep(self._wait_after(error, retry))
                rewind()

    async def await_call(self, load: Callable[[Key], Awaitable[Any]], key: Key) -> Any:
        for retry in itertools.count():
            try:
                return await load(key)
            except OSError as error:
                await asyncio.sleep(self._wait_after(error, retry))
