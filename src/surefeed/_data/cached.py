"""cached: keep the results of the deterministic part of loading, once for all workers."""

import contextlib
import enum
import functools
import hashlib
import itertools
import marshal
import os
import pickle
import stat
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from surefeed._base import integrations, processes, seeds
from surefeed._base.options import byte_count
from surefeed._base.seeds import state_check
from surefeed._batches import generators
from surefeed._data.shared_memory import ByteLocks, SharedFile
from surefeed._objects import reach
from surefeed._objects.parts import is_atom, is_python_class
from surefeed._objects.pickler import WirePickler

# The files that a cached result was made from, so that it is made anew when one of them is rewritten.
#
# They are the arguments that name a file, and the files that Python opens for reading during the call.

Stamp = tuple[int, int, int] | None  # inode, size and time of change; None if there is no such file
_SIZE = struct.Struct("<q")
_CLOCK_TICK_SECONDS = 0.01  # a file that is written twice within one tick has one time of change
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_calls = threading.local()


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # no file has this name, or could have
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def _note(files: dict[str, Stamp], path: Any) -> None:
    name = os.fsdecode(path)
    if name in files or name.startswith(_NOT_DATA) or name.endswith((".py", ".pyc")) or "\0" in name:
        return
    files[name] = stamp = _stamp(name)
    if stamp and abs(time.time() - stamp[2] / 1e9) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)  # any write that follows the read then shows


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], (str, bytes, os.PathLike)):
        for files, written in getattr(_calls, "open", ()):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                written.add(os.fsdecode(arguments[0]))
            else:
                _note(files, arguments[0])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


@contextlib.contextmanager
def noted(arguments: list[Any]) -> Iterator[dict[str, Stamp]]:
    """Give the stamps, taken before they are read, of the files of a call that runs in this block."""
    _listen()
    files: dict[str, Stamp] = {}
    written: set[str] = set()
    for argument in arguments:
        if isinstance(argument, os.PathLike) or (isinstance(argument, str) and len(argument) < 4096):
            _note(files, argument)
    _calls.open = (*getattr(_calls, "open", ()), (files, written))
    try:
        yield files
    finally:
        _calls.open = _calls.open[:-1]
    for name in written:  # the call's own products, such as a download or a temporary file
        files.pop(name, None)


def encode(files: dict[str, Stamp]) -> bytes:
    data = marshal.dumps(files, 2)
    return _SIZE.pack(len(data)) + data


def changed_since(entry: memoryview) -> tuple[bytes, memoryview]:
    """Return today's stamps of an entry's files, or nothing if they are as they were, and the rest of the entry."""
    end = _SIZE.size + _SIZE.unpack_from(entry)[0]
    then = marshal.loads(entry[_SIZE.size : end])
    now = {name: _stamp(name) for name in then}
    return b"" if now == then else marshal.dumps(now, 2), entry[end:]


# Bytes by key, in memory that all workers share. Nothing is ever evicted or changed.
#
# An entry is written where no one looks, and then linked into its bucket by one store. So a writer that is killed
# leaves a hole, and never a torn entry.

_USED, _HITS, _MISSES, _HEAD = range(4)
_ENTRY = struct.Struct("<16sqq")  # its key, the next entry in its bucket, its size
_BYTES_A_BUCKET, _MOST_BUCKETS = 4096, 1 << 22


class Usage(NamedTuple):
    hits: int
    misses: int
    bytes: int


class ValueStore:
    __surefeed_opaque__ = True

    def __init__(self, capacity: int, file: SharedFile | None = None) -> None:
        self._capacity, self._buckets = capacity, min(max(capacity // _BYTES_A_BUCKET, 1024), _MOST_BUCKETS)
        self._start = 8 * (_HEAD + self._buckets)
        self._file = file or SharedFile("surefeed-values", self._start + capacity, is_cache=True)
        self._locks, self._bytes = ByteLocks(self._file), self._file.bytes.data
        self._cells = self._bytes[: self._start].cast("q")

    def __reduce__(self) -> Any:
        return ValueStore, (self._capacity, self._file)

    def _bucket(self, key: bytes) -> int:
        return _HEAD + int.from_bytes(key[:8], "little") % self._buckets

    def _find(self, key: bytes) -> memoryview | None:
        at = self._cells[self._bucket(key)]
        while at:
            found, following, size = _ENTRY.unpack_from(self._bytes, at)
            if found == key:
                return self._bytes[at + _ENTRY.size : at + _ENTRY.size + size]
            at = following
        return None

    def get(self, key: bytes) -> memoryview | None:
        with self._locks.threads, self._locks:
            return self._find(key)

    def count(self, *, is_hit: bool) -> None:
        with self._locks.threads, self._locks:
            self._cells[_HITS if is_hit else _MISSES] += 1

    def put(self, key: bytes, parts: Sequence[bytes]) -> None:
        """Store the parts under the key, unless there is no room."""
        size = sum(map(len, parts))
        with self._locks.threads, self._locks:
            at = self._start + self._cells[_USED]
            if self._cells[_USED] + _ENTRY.size + size > self._capacity or self._find(key) is not None:
                return
            self._cells[_USED] += _ENTRY.size + size
        if self._file.write(at, [bytes(_ENTRY.size), *parts]):
            with self._locks.threads, self._locks:
                bucket = self._bucket(key)
                _ENTRY.pack_into(self._bytes, at, key, self._cells[bucket], size)
                self._cells[bucket] = at

    def usage(self) -> Usage:
        return Usage(self._cells[_HITS], self._cells[_MISSES], self._cells[_USED])


# The cached function, with its keys and its values.

F = TypeVar("F", bound=Callable[..., Any])
_COUNT = struct.Struct("<q")
_generators: "weakref.WeakKeyDictionary[_Cached, tuple[int, list[Any]]]" = weakref.WeakKeyDictionary()


def _key_bytes(value: Any) -> bytes:
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "iuU":
        return _key_bytes(value.item())
    if isinstance(value, np.generic):
        return b"s" + _key_bytes(np.asarray(value))
    if isinstance(value, (bytes, bytearray)):
        return b"b%d:" % len(value) + value
    if isinstance(value, os.PathLike):
        return b"p" + _key_bytes(os.fspath(value))
    if isinstance(value, enum.Enum):
        return b"e" + _key_bytes((kind.__module__, kind.__qualname__, value.name))
    if kind is slice or kind is range:
        return kind.__name__.encode() + _key_bytes((value.start, value.stop, value.step))
    if is_atom(value):
        return ascii(value).encode() + b"\0"
    if isinstance(value, (tuple, list, dict)):
        return b"%s(%s)" % (
            kind.__name__.encode(),
            b"".join(map(_key_bytes, value.items() if isinstance(value, dict) else value)),
        )
    if kind is torch.Tensor:
        return b"t" + _key_bytes(value.detach().numpy())
    if kind is np.ndarray and not value.dtype.hasobject:
        return _key_bytes((value.shape, str(value.dtype.descr), value.tobytes()))
    raise TypeError(
        f"A cached function can't tell one {kind.__name__} from another. Give it paths, numbers, strings, bytes, "
        "arrays, or containers of those. To cache a method, wrap the bound one: self.load = cached(self.load, ...)."
    )


class _Pickler(WirePickler):
    """A picture's pixels are read straight from the store. All else is copied out of it by pickle."""

    def __init__(self) -> None:
        self.apart: list[bytes] = []
        super().__init__(functools.partial(_keep_inline, self.apart), lend=True)

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is np.ndarray and not thing.flags.writeable:
            return thing.copy("K").__reduce_ex__(5)
        for library in integrations.loaded() if is_python_class(type(thing)) and not callable(thing) else ():
            if reduced := library.reduce_for_cache(thing):
                return reduced
        return super().reducer_override(thing)


def _keep_inline(apart: list[bytes], buffer: pickle.PickleBuffer) -> bool:
    owner = buffer.raw().obj
    if type(owner) is bytes:
        apart.append(owner)
    return type(owner) is not bytes


def _encode(value: Any) -> list[bytes]:
    pickler = _Pickler()
    parts = [pickler.dumps(value), *pickler.apart]
    return [struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts)), *parts]


def _decode(data: memoryview) -> Any:
    (count,) = _COUNT.unpack_from(data)
    ends = list(itertools.accumulate(struct.unpack_from(f"<{count}q", data, 8), initial=8 * (count + 1)))
    main, *apart = (data[start:end].toreadonly() for start, end in itertools.pairwise(ends))
    return pickle.loads(main, buffers=apart)


class _Cached:
    __surefeed_cache__ = True

    def __init__(self, function: Callable[..., Any], store: ValueStore) -> None:
        self.__wrapped__, self._store = function, store
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def usage(self) -> Usage:
        return self._store.usage()

    def _look_up(self, key: bytes) -> tuple[bytes, memoryview | None]:
        """Return the key under which today's result belongs, and that result if it is there.

        Entries are never changed. One whose files have been rewritten leads to another key, made of their new stamps.
        """
        while (entry := self._store.get(key)) is not None:
            changed, result = changed_since(entry)
            if not changed:
                self._store.count(is_hit=True)
                return key, result
            key = hashlib.blake2b(key + changed, digest_size=16).digest()
        self._store.count(is_hit=False)
        return key, None

    def _draws(self) -> tuple[Any, ...]:
        """Return a value that changes with each draw from a global generator, or from one that the function reaches."""
        pid, held = _generators.get(self, (0, []))
        if pid != os.getpid():  # worker_init_fn may have made new ones
            held = [thing for _, thing in reach.near({"": self.__wrapped__}) if generators.is_held(thing)]
            _generators[self] = os.getpid(), held
        return seeds.fingerprint(), *map(state_check, held)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if processes.is_checking.get():
            return self.__wrapped__(*arguments, **keywords)
        key = hashlib.blake2b(_key_bytes((arguments, sorted(keywords.items()))), digest_size=16).digest()
        key, found = self._look_up(key)
        if found is not None:
            return _decode(found)
        before = self._draws()
        with noted([*arguments, *keywords.values()]) as files:
            value = self.__wrapped__(*arguments, **keywords)
            parts = _encode(value)
        if self._draws() != before:
            # Where samples are loaded side by side, another may have drawn.
            is_alone = threading.current_thread() is threading.main_thread()
            if is_alone or _encode(self.__wrapped__(*arguments, **keywords)) != parts:
                raise RuntimeError(
                    f"The cached function {self.__name__} draws from a random generator, so its first draw "
                    "would be frozen for all epochs. Cache only the decoding, and apply the augmentation to its result."
                )
        self._store.put(key, [encode(files), *parts])
        return pickle.loads(parts[1], buffers=parts[2:])  # a copy, as the function may keep its own value

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"


def cached(function: F, *, max_bytes: int) -> F:
    """Keep a function's results in memory that all workers share, across epochs.

    Wrap the deterministic part of loading, before the workers start:
    `ImageFolder(root, loader=cached(default_loader, max_bytes=8 << 30), transform=augment)`.
    Each call gives a value that the caller may change freely.

    Args:
        function: Takes paths, numbers, strings, bytes or arrays. It gives Pillow pictures, arrays, tensors,
            bytes, or containers of them. It raises `RuntimeError` if it draws from a random generator.
        max_bytes: Memory is taken as it fills. When it is full, what it holds stays.
    """
    if not callable(function):
        raise TypeError(f"cached needs a function, not {function!r:.80}")
    return cast(F, _Cached(function, ValueStore(byte_count("max_bytes", max_bytes))))
