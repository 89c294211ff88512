"""Objects that pickle refuses, or would copy into something else: what becomes of each in a worker."""

import codecs
import collections
import concurrent.futures
import contextlib
import contextvars
import gc
import gzip
import importlib
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from surefeed._base import integrations, system
from surefeed._base.errors import Unshippable
from surefeed._fresh import rebuild
from surefeed._fresh.rebuild import Packing

# Open files: those that read are reopened at their position, those that write keep their descriptor.


class FileIdentity(NamedTuple):
    """On another machine, only the size can tell that a path is the same file."""

    path: str
    inode: tuple[int, int] | None
    size: int

    @classmethod
    def of(cls, path: Any, status: os.stat_result, remote: bool) -> "FileIdentity":
        return cls(
            os.path.abspath(os.fsdecode(path)), None if remote else (status.st_dev, status.st_ino), status.st_size
        )

    def check(self, status: os.stat_result | None = None) -> str:
        status = status or os.stat(self.path)
        if (status.st_dev, status.st_ino) != self.inode if self.inode else status.st_size != self.size:
            raise OSError(f"{self.path} is not the file that the training process has open")
        return self.path


def open_same_file(identity: FileIdentity, flags: int) -> int:
    fd = os.open(identity.path, flags)
    identity.check(os.fstat(fd))
    return fd


def identify(fd: int, name: Any, remote: bool) -> FileIdentity | None:
    """Return the path that leads to an open file today, if any does."""
    status = os.fstat(fd)
    for path in (f"/proc/self/fd/{fd}", name):
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.realpath(path)
            if not path.startswith(("/proc/", "/dev/fd/")) and os.path.samestat(os.stat(path), status):
                return FileIdentity.of(path, status, remote)
    return None


def reduce_file(file: Any, packer: Packing) -> Any:
    """Reduce a FileIO, a buffered file or a TextIOWrapper. Each layer is reduced to the one below it."""
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if file.closed:
        return _closed, (getattr(file, "name", None),)
    if isinstance(file, io.FileIO):
        return _reduce_raw(file, packer)
    if file.writable():
        file.flush()
    if isinstance(file, io.TextIOWrapper):
        return _reduce_text(file)
    position = file.tell() if file.readable() and file.seekable() else None
    if file.readable() and position is None:
        raise Unshippable(file, "a pipe or device that only one reader can use", needs_this_process=True)
    return _buffered, (rebuild.RECEIVED, type(file), file.raw, position)


def _reduce_raw(file: io.FileIO, packer: Packing) -> Any:
    fd, name = file.fileno(), getattr(file, "name", None)
    if not file.readable():
        return _raw, (packer.sent.duplicate(fd, file, "a file open for writing"), file.mode, name, None)
    if stat.S_ISFIFO(os.fstat(fd).st_mode) or not file.seekable():
        raise Unshippable(file, "a pipe or device that only one reader can use", needs_this_process=True)
    if system.is_locked(fd):
        raise Unshippable(file, "a file that this process has locked, and a reopened one would not own the lock")
    if file.writable():
        packer.sent.share(file, "a file open for writing")
    identity = identify(fd, name, packer.sent.remote)
    if identity is None and not system.abilities().procfs:
        raise Unshippable(file, "an open file that has no path", needs_this_process=True)
    return _raw, (
        identity or packer.sent.duplicate(fd, file, "an open file that has no path"),
        file.mode,
        name,
        file.tell(),
    )


def _raw(source: Any, mode: str, name: Any, position: int | None) -> io.FileIO:
    flags = (os.O_RDWR if "+" in mode else os.O_RDONLY) | (os.O_APPEND if "a" in mode else 0)
    if position is None:
        fd = os.dup(source)
    elif isinstance(source, int):
        fd = os.open(f"/proc/self/fd/{source}", flags)  # a dup would share the offset
    else:
        fd = open_same_file(source, flags)
    file = io.FileIO(fd, mode)
    file.name = name
    if position is not None:
        file.seek(position)
    return file


def _buffered(received: rebuild.Received, kind: type, raw: Any, position: int | None) -> Any:
    file = kind(raw)
    if position is not None:
        file.seek(position)
    if file.writable():
        received.open_for_writing.append(file)
    return file


def _reduce_text(file: io.TextIOWrapper) -> Any:
    try:
        position = file.tell() if file.readable() else None
    except OSError:
        reason = "a text file in the middle of a `for` loop or `next()`, whose position Python won't tell"
        raise Unshippable(file, f"{reason}; use readline()") from None
    options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    options |= {"line_buffering": file.line_buffering, "write_through": file.write_through}  # type: ignore[dict-item]
    return _text, (rebuild.RECEIVED, file.buffer, options, getattr(file, "mode", None), position)


def _newline(file: io.TextIOWrapper) -> str | None:
    """Return the `newline` argument, which has no attribute. It follows the encoding among the file's parts."""
    strings = [part for part in gc.get_referents(file) if type(part) is str]
    return strings[1] if len(strings) > 2 and strings[1] in ("", "\n", "\r", "\r\n") else None


def _text(
    received: rebuild.Received, buffer: Any, options: dict[str, Any], mode: str | None, position: int | None
) -> io.TextIOWrapper:
    file = io.TextIOWrapper(buffer, **options)
    if mode is not None:
        file.mode = mode  # type: ignore[misc]
    if position is not None:
        if codecs.lookup(file.encoding).name in ("utf-16", "utf-32"):
            file.seek(0)
            file.read(1)  # learn the byte order
        file.seek(position)
    if file.writable():
        received.open_for_writing.append(file)
    return file


def _closed(name: Any) -> io.FileIO:
    with io.FileIO(os.devnull) as file:
        file.name = name
    return file


def existing_file(path: str, culprit: Any, packer: Packing) -> FileIdentity:
    if not os.path.exists(path):
        raise Unshippable(culprit, f"a handle of {path!r}, which is no longer found")
    return FileIdentity.of(path, os.stat(path), packer.sent.remote)


# Reopen SQLite connections and cursors.

_SQLITE_SETTINGS = ("foreign_keys", "cache_size", "mmap_size", "query_only", "busy_timeout", "automatic_index")


def reduce_sqlite(connection: Any, packer: Packing) -> Any:
    sqlite = sys.modules["sqlite3"]
    try:
        in_transaction = connection.in_transaction
        cursor = sqlite.Cursor(connection)
    except sqlite.ProgrammingError as error:
        if "closed" not in str(error):
            raise
        return _closed_sqlite, ()

    def rows(query: str) -> list[Any]:
        found = cursor.execute(query).fetchall()
        return [[value.decode() if isinstance(value, bytes) else value for value in row] for row in found]

    files = {name: path for _, name, path in rows("pragma database_list") if name != "temp"}
    functions = {row[0] for row in rows("pragma function_list") if not row[1]}
    fresh = sqlite.connect(":memory:")
    functions -= {row[0] for row in fresh.execute("pragma function_list") if not row[1]}
    collations = len(rows("pragma collation_list")) > len(fresh.execute("pragma collation_list").fetchall())
    fresh.close()
    for fault, reason in (
        (not all(files.values()), "an in-memory database"),
        (in_transaction, "a database with changes that are not committed"),
        (rows("select 1 from sqlite_temp_master"), "a database with temporary tables"),
        (functions or collations, "a database with functions of the program's own"),
    ):
        if fault:
            raise Unshippable(connection, reason)
    settings = {name: rows(f"pragma {name}")[0][0] for name in _SQLITE_SETTINGS}
    settings["case_sensitive_like"] = not rows("select 'a' like 'A'")[0][0]
    attributes = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    identities = {name: existing_file(path, connection, packer) for name, path in files.items()}
    modes = {name: "ro" if _is_read_only(cursor, name, path) else "rw" for name, path in files.items()}
    arguments = type(connection), identities, modes, _detected_types(connection, cursor), settings
    state = attributes | getattr(connection, "__dict__", {}), dict(sqlite.converters)
    return _sqlite, arguments, state, None, None, _set_sqlite_state


def _is_read_only(cursor: Any, name: str, path: str) -> bool:
    """Say whether a database is read-only, which Python can't ask. A trial write finds out, and is undone."""
    sqlite, quoted = sys.modules["sqlite3"], name.replace('"', '""')
    if not os.access(path, os.W_OK):
        return True
    timeout = cursor.execute("pragma busy_timeout").fetchone()[0]
    cursor.execute("pragma busy_timeout = 0")
    cursor.execute("begin")
    try:
        cursor.execute(f'pragma "{quoted}".user_version = 0')
    except sqlite.OperationalError as error:
        return "readonly" in str(error)
    finally:
        cursor.execute("rollback")
        cursor.execute(f"pragma busy_timeout = {int(timeout)}")
    return False


def _detected_types(connection: Any, cursor: Any) -> int:
    """Return the `detect_types` argument, which has no attribute, by seeing whether a converter gets called."""
    sqlite, mark = sys.modules["sqlite3"], object()
    converters = dict(sqlite.converters)
    try:
        sqlite.converters.update(PROBE=lambda _: mark, TEXT=lambda _: mark)
        by_name = cursor.execute('select 1 as "x [probe]"').fetchone()[0] is mark
        declared = (cursor.execute("select type from sqlite_master").fetchone() or [None])[0] is mark
    finally:
        sqlite.converters.clear()
        sqlite.converters.update(converters)
    return int(by_name * sqlite.PARSE_COLNAMES | declared * sqlite.PARSE_DECLTYPES)


def _sqlite(
    kind: type, files: dict[str, FileIdentity], modes: dict[str, str], detect_types: int, settings: dict[str, int]
) -> Any:
    addresses = {name: f"file:{quote(identity.check())}?mode={modes[name]}" for name, identity in files.items()}
    connection = kind.__new__(kind)  # type: ignore[call-overload]
    importlib.import_module("sqlite3").Connection.__init__(
        connection, addresses.pop("main"), uri=True, detect_types=detect_types, check_same_thread=False
    )
    for name, address in addresses.items():
        connection.execute("attach database ? as ?", (address, name))
    for name, value in settings.items():
        connection.execute(f"pragma {name} = {int(value)}")
    return connection


def _set_sqlite_state(connection: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(connection, name, value)
    sys.modules["sqlite3"].converters.update(state[1])


def _closed_sqlite() -> Any:
    connection = importlib.import_module("sqlite3").connect(":memory:")
    connection.close()
    return connection


def reduce_sqlite_cursor(cursor: Any, _: Packing) -> Any:
    """Reduce a cursor without the rows that it has not yet given. Code runs a query before it fetches."""
    return _sqlite_cursor, (cursor.connection, cursor.row_factory, cursor.arraysize, cursor.description is not None)


def _sqlite_cursor(connection: Any, row_factory: Any, arraysize: int, had_query: bool) -> Any:
    sqlite = sys.modules["sqlite3"]

    class Cursor(sqlite.Cursor):  # type: ignore[name-defined,misc]
        def __next__(self) -> Any:
            return self._fetch(super().__next__)

        def fetchone(self) -> Any:
            return self._fetch(super().fetchone)

        def fetchmany(self, *size: int) -> Any:
            return self._fetch(super().fetchmany, *size)

        def fetchall(self) -> Any:
            return self._fetch(super().fetchall)

        def _fetch(self, method: Any, *arguments: Any) -> Any:
            if had_query and self.description is None:
                raise RuntimeError(
                    "This SQLite cursor ran its query in the training process, and its rows can't be sent "
                    "to a worker. Run the query in __iter__ or __getitem__."
                )
            return method(*arguments)

    cursor = Cursor(connection)
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor


# All other handles, and the table of their reducers.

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
    """Reduce an archive. Its index is plain data, and its file is reopened like any other."""
    if archive.mode != "r":
        raise Unshippable(archive, "an archive that is open for writing")
    return object.__new__, (type(archive),), dict(vars(archive))


def _gzip(file: Any, _: Packing) -> Any:
    if file.closed:
        return reduce_file(file, _)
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
    """Reduce a temporary file to a copy that does not delete the file."""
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
        return NotImplemented

    return reduce


def _ctypes_data(data: Any, _: Packing) -> Any:
    if hasattr(data, "_wrapper") or not data._b_needsfree_:
        raise Unshippable(data, "shared ctypes memory; a tensor with share_memory_() does the same and can be sent")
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
    "Manager's proxy does the same and can be sent"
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
    ("sqlite3", "Connection", reduce_sqlite),
    ("sqlite3", "Cursor", reduce_sqlite_cursor),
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
        (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper), reduce_file
    ),
}


def reducer_for(kind: type) -> Reducer | None:
    if kind in _EXACT:
        return _EXACT[kind]
    for module, name, reducer in [
        *(row for library in integrations.loaded_with_storage() for row in library.handles()),
        *_TABLE,
    ]:
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and base in kind.__mro__:
            return reducer
    return None
