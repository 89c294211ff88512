"""Objects that pickle refuses, or would copy into something else: what becomes of each in a worker."""

import collections
import concurrent.futures
import contextvars
import gzip
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from surefeed._base import integrations
from surefeed._shipping.data import files, sqlite
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable

Reducer = Callable[[Any, Packing], Any]


def refusal(reason: str, *, needs_this_process: bool = False) -> Reducer:
    def refuse(thing: Any, _: Packing) -> Any:
        raise Unshippable(thing, reason, needs_this_process=needs_this_process)

    return refuse


def _thread_pool(pool: Any, _: Packing) -> Any:
    if hasattr(pool, "_create_worker_context"):  # Python 3.14
        context = pool._create_worker_context()
        return type(pool), (pool._max_workers, pool._thread_name_prefix, context.initializer, context.initargs)
    return type(pool), (pool._max_workers, pool._thread_name_prefix, pool._initializer, pool._initargs)


def _process_pool(pool: Any, _: Packing) -> Any:
    return type(pool), (pool._max_workers, pool._mp_context, pool._initializer, pool._initargs)


def _pool(pool: Any, packer: Packing) -> Any:
    packer.sent.note_reopening()
    return type(pool), (pool._processes, pool._initializer, pool._initargs)


def _queue(waiting: Any, _: Packing) -> Any:
    if any(not thread.name.startswith(("MainThread", "surefeed")) for thread in threading.enumerate()):
        raise Unshippable(waiting, "a queue that threads of this process may serve", needs_this_process=True)
    return NotImplemented


def _condition(condition: Any, _: Packing) -> Any:
    return threading.Condition, (condition._lock,)


def _weak_mapping(mapping: Any, _: Packing) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _dead_reference() -> Any:
    return weakref.ref(collections.UserDict())


def _weak_reference(reference: Any, _: Packing) -> Any:
    target = reference()
    return (_dead_reference, ()) if target is None else (_held_reference, (type(reference), target))


_held: list[Any] = []


def _held_reference(kind: type, target: Any) -> Any:
    _held.append(target)  # whatever kept it alive may have stayed behind
    return kind(target)


def _archive(archive: Any, _: Packing) -> Any:
    """Its index is plain data, and its file is reopened like any other."""
    if archive.mode != "r":
        raise Unshippable(archive, "an archive that is open for writing")
    return object.__new__, (type(archive),), dict(vars(archive))


def _gzip(file: Any, _: Packing) -> Any:
    if file.closed:
        return files.reduce_file(file, _)
    if file.writable():
        raise Unshippable(file, "a compressed file that is open for writing")
    inner = file.fileobj if isinstance(file, gzip.GzipFile) else file._fp
    options = getattr(getattr(file._buffer, "raw", None), "_decomp_args", {})  # a format, filters or a dictionary
    return _reopen_compressed, (type(file), inner, {} if isinstance(file, gzip.GzipFile) else options, file.tell())


def _reopen_compressed(kind: Any, inner: Any, options: dict[str, Any], position: int) -> Any:
    inner.seek(0)
    file = kind(fileobj=inner, mode="rb") if issubclass(kind, gzip.GzipFile) else kind(inner, **options)
    file.seek(position)
    return file


def _temporary_file(wrapper: Any, _: Packing) -> Any:
    """The copy must not delete the file."""
    return type(wrapper), (wrapper.file, wrapper.name, False)


def _connection(connection: Any, packer: Packing) -> Any:
    if connection.closed:
        return NotImplemented
    fd = packer.sent.duplicate(connection.fileno(), connection, "a multiprocessing connection")
    return _reopen_connection, (type(connection), fd, connection.readable, connection.writable)


def _reopen_connection(kind: type, fd: int, readable: bool, writable: bool) -> Any:
    return kind(os.dup(fd), readable, writable)


def _local_only(what: str) -> Reducer:
    def reduce(thing: Any, packer: Packing) -> Any:
        packer.sent.share(thing, what)
        packer.sent.note_reopening()
        return NotImplemented

    return reduce


def _ctypes_data(data: Any, _: Packing) -> Any:
    if hasattr(data, "_wrapper") or not data._b_needsfree_:
        raise Unshippable(data, "shared ctypes memory; a tensor with share_memory_() does the same and can travel")
    return NotImplemented


def _npz(archive: Any, _: Packing) -> Any:
    return _reopened_npz, (type(archive), type(archive.f), {k: v for k, v in vars(archive).items() if k != "f"})


def _reopened_npz(kind: type, bag: type, attributes: dict[str, Any]) -> Any:
    archive: Any = object.__new__(kind)
    vars(archive).update(attributes, f=bag(archive))
    return archive


def _context_variable(variable: Any, _: Packing) -> Any:
    try:
        return _new_context_variable, (variable.name, [variable.get()])
    except LookupError:
        return _new_context_variable, (variable.name, [])


def _new_context_variable(name: str, value: list[Any]) -> Any:
    return contextvars.ContextVar(name, default=value[0]) if value else contextvars.ContextVar(name)


_INHERITED_ONLY = refusal(
    "a multiprocessing object that only a fork inherits; a tensor with share_memory_() or a "
    "Manager's proxy does the same and can travel"
)

# (module, class, reducer), looked up only in modules that are loaded. The first match serves.
_TABLE: list[tuple[str, str, Reducer]] = [
    ("zipfile", "ZipFile", _archive),
    ("numpy.lib.npyio", "NpzFile", _npz),
    ("numpy.lib._npyio_impl", "NpzFile", _npz),
    ("struct", "Struct", lambda layout, _: (type(layout), (layout.format,))),
    ("contextvars", "ContextVar", _context_variable),
    ("gzip", "GzipFile", _gzip),
    ("bz2", "BZ2File", _gzip),
    ("lzma", "LZMAFile", _gzip),
    ("compression.zstd", "ZstdFile", _gzip),
    ("compression.zstd", "ZstdDict", lambda words, _: (type(words), (words.dict_content,))),
    ("tempfile", "_TemporaryFileWrapper", _temporary_file),
    ("sqlite3", "Connection", sqlite.reduce_sqlite),
    ("sqlite3", "Cursor", sqlite.reduce_sqlite_cursor),
    ("threading", "Condition", _condition),
    ("threading", "Thread", refusal("a thread", needs_this_process=True)),
    ("queue", "Queue", _queue),
    ("queue", "SimpleQueue", refusal("a queue between threads", needs_this_process=True)),
    ("socket", "socket", refusal("a socket; connect on first use instead", needs_this_process=True)),
    ("asyncio", "AbstractEventLoop", refusal("an event loop", needs_this_process=True)),
    ("subprocess", "Popen", refusal("a child of this process", needs_this_process=True)),
    ("concurrent.futures.process", "ProcessPoolExecutor", _process_pool),
    ("multiprocessing.pool", "Pool", _pool),
    ("multiprocessing.connection", "Connection", _connection),
    ("multiprocessing.synchronize", "SemLock", _INHERITED_ONLY),
    ("multiprocessing.synchronize", "Event", _INHERITED_ONLY),
    ("multiprocessing.synchronize", "Condition", _INHERITED_ONLY),
    ("multiprocessing.synchronize", "Barrier", _INHERITED_ONLY),
    ("multiprocessing.sharedctypes", "SynchronizedBase", _INHERITED_ONLY),
    ("multiprocessing.queues", "Queue", _INHERITED_ONLY),
    ("multiprocessing.queues", "SimpleQueue", _INHERITED_ONLY),
    ("multiprocessing.managers", "BaseProxy", _local_only("a Manager's proxy")),
    ("multiprocessing.shared_memory", "SharedMemory", _local_only("shared memory")),
    *(("ctypes", name, _ctypes_data) for name in ("Array", "Structure", "_SimpleCData")),
    ("weakref", "WeakKeyDictionary", _weak_mapping),
    ("weakref", "WeakValueDictionary", _weak_mapping),
    ("weakref", "WeakSet", lambda members, _: (weakref.WeakSet, (list(members),))),
    ("weakref", "ref", _weak_reference),
]
_EXACT: dict[type, Reducer] = {
    concurrent.futures.ThreadPoolExecutor: _thread_pool,
    **dict.fromkeys(
        (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper), files.reduce_file
    ),
}


def reducer_for(kind: type) -> Reducer | None:
    if kind in _EXACT:
        return _EXACT[kind]
    for module, name, reducer in [*(row for library in integrations.loaded() for row in library.handles()), *_TABLE]:
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and base in kind.__mro__:
            return reducer
    return None
