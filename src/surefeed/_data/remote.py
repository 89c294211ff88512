"""Files behind a URL. Every process reads them through fsspec, with the same options."""

import asyncio
import fnmatch
import functools
import glob
import importlib
import importlib.util
import io
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from surefeed._base.processes import collector_paused
from surefeed._batches import failures

_T = TypeVar("_T")
_RETRIES = 4
_LOGIN = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@")
_BLOCK_BYTES, _BLOCKS_KEPT = 1 << 18, 16
_PACKAGES = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "zarr")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
}
# By process too: a fork must neither use its parent's connections, nor close them.
_systems: dict[tuple[int, int], Any] = {}


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library.partition(".")[0]) is not None


def require(library: str, what: str, package: str | None = None) -> Any:
    if not is_installed(library):
        raise ImportError(f"Reading {what} needs {library}. Install it with: pip install {package or library}")
    return importlib.import_module(library)


def normalize(source: Any) -> str:
    """Return a URL with its scheme in lower case, or an absolute path."""
    address = str(source) if hasattr(source, "protocol") else os.fsdecode(source)
    scheme, separator, rest = address.partition("://")
    if separator and scheme.lower() != "file":
        return f"{scheme.lower()}://{rest}"
    if separator:
        address = url2pathname(rest[len("localhost") :] if rest.lower().startswith("localhost/") else rest)
    return os.path.abspath(os.path.expanduser(address))


def is_url(address: str) -> bool:
    return "://" in address


def without_query(address: str) -> str:
    """Cut off a URL's query, which may be a secret signature. Anywhere but in HTTP, "?" is part of the name."""
    return address.partition("?")[0] if address.startswith(("http://", "https://")) else address


def shown(address: str) -> str:
    """Return the address without its secrets: a signature, and a user's name and password."""
    return _LOGIN.sub("", without_query(address))


def joined_to(folder: str, key: str) -> str:
    """Return the path of a key in a folder, or the folder itself if there is no key."""
    return f"{folder}/{key}" if key else folder


def retrying(read: Callable[[], _T]) -> _T:
    result: _T = failures.Retrier(_RETRIES).call(lambda _: read(), None)
    return result


def matches(pattern: str, options: Mapping[str, Any] | None) -> list[str]:
    """Return the paths or URLs that match a glob pattern, in no order. Raises FileNotFoundError if none does."""
    if not is_url(pattern):
        folder = pattern  # one that exists is taken as it is, brackets and all
        while folder and not os.path.exists(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        found = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    elif glob.has_magic(without_query(pattern)):
        found = RemoteFiles(pattern, options).matches()
    else:
        found = [pattern]
    if not found:
        raise FileNotFoundError(f"No file matches {shown(pattern)}.")
    return found


class RemoteFiles:
    """The file or folder at a URL. `name` leaves out its secrets."""

    __surefeed_opaque__ = True

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        scheme, options = urlsplit(url).scheme, dict(options or {})
        self._is_http = scheme in ("http", "https")
        self._url, self._query = without_query(url).rstrip("/"), url.removeprefix(without_query(url))
        self.name = shown(self._url)
        library, extra = _PACKAGES.get(scheme, ("fsspec", "zarr"))
        for needed in ("fsspec", library):
            require(needed, self.name, f"'surefeed[{extra}]'")
        if self._query:  # a signature must arrive as it was typed
            options.setdefault("encoded", True)
        system, self._path = importlib.import_module("fsspec.core").url_to_fs(self._url, **options)
        self._reduced = system.__reduce__()  # with what fsspec's configuration has added
        self._made: tuple[int, Any] | None = None
        self._has_loop = system.async_impl

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None}

    def _system(self) -> Any:
        if self._made is None or self._made[0] != os.getpid():
            system = self._reduced[0](*self._reduced[1])
            self._made = os.getpid(), _systems.setdefault((os.getpid(), id(system)), system)
        return self._made[1]

    def _place(self, key: str) -> str:
        return joined_to(str(self._path), key) + self._query

    def _fail(self, key: str, error: Exception) -> NoReturn:
        """Raise the error without its secrets. FileNotFoundError is kept for the storage's own "not found"."""
        if self._is_http and isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # when fsspec asks a server for a size, it calls every failure "not found"
        status = getattr(error, "status", None)
        text = _LOGIN.sub("", f"{joined_to(self.name, key)}: {type(error).__name__} {error}")
        text = text.replace(self._query, "") if self._query else text
        if self._query:  # a client quotes the URL in its own way, and a traceback would show the cause
            text = re.sub(r"\?[^\s'\"]+", "", text)
        cause = None if self._query or self.name != self._url else error
        if isinstance(error, FileNotFoundError) or status == 404:
            raise FileNotFoundError(text) from cause
        if isinstance(error, PermissionError) or status in (401, 403):
            raise PermissionError(
                f"{text}. Check the credentials in storage_options. A bucket that may not be listed also refuses "
                "chunks that were never written: allow listing, or write every chunk"
            ) from cause
        raise (ConnectionError if failures.may_pass(error) else OSError)(text) from cause

    def read(self, key: str = "", start: int | None = None, end: int | None = None) -> bytes:
        try:
            return _cut(self._system().cat_file(self._place(key), start=start, end=end), start, end)
        except Exception as error:  # passed on
            self._fail(key, error)

    def read_on_this_thread(self, start: int, end: int) -> bytes:
        """Read a range without waiting for fsspec's thread. Only one thread at a time may call this.

        h5py holds its lock while it reads. If fsspec's thread collected an object of h5py's, it would wait for that
        lock, and the two would wait for each other. So these requests have an event loop that runs only in here.
        """
        if not self._has_loop:
            return self.read("", start, end)
        make, (kind, arguments, options) = self._reduced[:2]
        loop = _loop_of_process(os.getpid())
        system = make(kind, arguments, options | {"loop": loop})
        _systems.setdefault((os.getpid(), id(system)), system)
        try:
            with collector_paused():  # a host's name is looked up on yet another thread
                return _cut(_run(loop, system._cat_file(self._place(""), start=start, end=end)), start, end)
        except Exception as error:  # passed on
            self._fail("", error)

    async def read_async(self, key: str, start: int | None, end: int | None) -> bytes:
        system = self._system()
        if not system.async_impl:
            return await asyncio.to_thread(self.read, key, start, end)
        try:
            request = system._cat_file(self._place(key), start=start, end=end)
            return _cut(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request, system.loop)), start, end)
        except Exception as error:  # passed on
            self._fail(key, error)

    def open(self) -> Any:
        """Return the file, for a library that reads it by ranges."""
        return _RangeFile(self, retrying(self._size))

    def _size(self) -> int:
        try:
            size = self._system().info(self._place(""))["size"]
        except Exception as error:  # passed on
            self._fail("", error)
        if size is None:
            raise OSError(f"{self.name} can't be read in parts, as its server gives no size. Download it.")
        return int(size)

    def _listing(self, folder: str, name: str) -> list[str]:
        """Return the names in a folder. Over HTTP, that of a folder ends with a slash."""
        try:  # a page's links are relative to it
            found = self._system().ls((f"{folder}/" if self._is_http else folder) + self._query, detail=False)
        except Exception as error:  # passed on
            self._fail(name, error)
        paths = (without_query(path.replace(self._query, "")) for path in found)  # a link is put behind the query
        return [re.split(r"/(?=[^/]+/?$)", path)[-1] for path in paths]

    def children(self, key: str = "") -> list[str]:
        return [name.rstrip("/") for name in self._listing(joined_to(str(self._path), key), key)]

    def matches(self) -> list[str]:
        """Return the URLs that this one stands for, as a glob pattern."""
        parts = self._url.split("/")
        fixed = next(place for place, part in enumerate(parts) if glob.has_magic(part))
        top = "/".join(parts[:fixed])
        if self._is_http:
            return [url + self._query for url in self._below(top, parts[fixed:])]
        inner = str(self._path).removesuffix("/".join(parts[fixed:]))  # fsspec's paths leave out the host
        return [f"{top}/{path.removeprefix(inner)}" for path in retrying(lambda: self._system().glob(self._path))]

    def _below(self, folder: str, parts: list[str]) -> set[str]:
        """Return the matches below a folder. fsspec's search takes a failed page for empty, and sends no signature."""
        if not parts:
            return {folder}
        names = retrying(lambda: self._listing(folder, ""))
        found = self._below(folder, parts[1:] or ["*"]) if parts[0] == "**" else set()
        for name in names:
            is_passed = name.endswith("/") or (len(parts) == 1 and parts[0] != "**")
            if is_passed and name.strip("./") and fnmatch.fnmatchcase(unquote(name.rstrip("/")), unquote(parts[0])):
                found |= self._below(f"{folder}/{name.rstrip('/')}", parts if parts[0] == "**" else parts[1:])
        return found


@functools.cache
def _loop_of_process(_pid: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _run(loop: asyncio.AbstractEventLoop, request: Any) -> Any:
    """Run a request to its end. A thread that already runs an event loop, as in a notebook, needs a helper."""
    if asyncio._get_running_loop() is None:
        return loop.run_until_complete(request)
    with ThreadPoolExecutor(1, "surefeed-request") as thread:
        return thread.submit(loop.run_until_complete, request).result()


class _RangeFile(io.RawIOBase):
    """It keeps the latest blocks, as HDF5 reads its index in many small steps."""

    def __init__(self, files: RemoteFiles, size: int) -> None:
        self._files, self._size, self._at = files, size, 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def _range(self, start: int, end: int) -> bytes:
        """Read a whole range, although a server may send less than was asked for."""
        data, end = b"", min(end, self._size)
        while start + len(data) < end:
            more = retrying(functools.partial(self._files.read_on_this_thread, start + len(data), end))
            if not more:
                raise OSError(f"{self._files.name} ends after {start + len(data):,} of its {self._size:,} bytes.")
            data += more
        return data

    def _block(self, number: int) -> bytes:
        block = self._blocks.pop(number, None) or self._range(number * _BLOCK_BYTES, (number + 1) * _BLOCK_BYTES)
        if len(self._blocks) >= _BLOCKS_KEPT:
            del self._blocks[next(iter(self._blocks))]
        return self._blocks.setdefault(number, block)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start, end = self._at, min(self._at + len(out), self._size)
        if end - start >= _BLOCK_BYTES:
            data = self._range(start, end)
        else:
            numbers = range(start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)) if start < end else ()
            data = b"".join(map(self._block, numbers))[start % _BLOCK_BYTES :][: end - start]
        out[: len(data)], self._at = data, start + len(data)
        return len(data)


def _cut(data: bytes, start: int | None, end: int | None) -> bytes:
    """Return the range that was asked for, as a server may ignore the range and send the whole file."""
    if start is None or (start >= 0 and end is None):
        return data
    asked = -start if start < 0 or end is None else end - start
    return data[start:end] if len(data) > asked else data
