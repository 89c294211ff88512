"""Reopen h5py, LMDB, SQLite and DuckDB handles. Libraries are imported only where a handle exists."""

import contextlib
import importlib
import os
import sys
from typing import Any
from urllib.parse import quote

from .cargo import Cargo
from .files import FileIdentity, identify
from .steps import Unshippable

_SQLITE_SETTINGS = ("foreign_keys", "cache_size", "mmap_size", "query_only", "busy_timeout", "automatic_index")


def _existing(path: str, culprit: Any, load: Cargo) -> FileIdentity:
    if not os.path.exists(path):
        raise Unshippable(culprit, f"a handle of {path!r}, which is no longer found")
    load.reopens = True
    return FileIdentity.of(path, os.stat(path), load.remote)


def reduce_h5py(node: Any, load: Cargo) -> Any:
    if not node.id.valid:
        raise Unshippable(node, "a closed HDF5 object")
    file = node.file
    if file.driver != "sec2" or node.name is None:
        raise Unshippable(node, f"an HDF5 object with no plain file and name (driver {file.driver})")
    identity = identify(file.id.get_vfd_handle(), file.filename, load.remote)
    if identity is None:
        raise Unshippable(node, "an HDF5 object whose file is no longer found")
    if file.mode != "r":
        raise Unshippable(node, 'in an HDF5 file that is open for writing; open it with mode "r"')
    load.reopens = True
    _, slots, size, weight = file.id.get_access_plist().get_cache()
    options = {"swmr": file.swmr_mode, "rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": weight}
    filters = [name for name in ("hdf5plugin",) if name in sys.modules]
    return _h5py, (identity, options, filters, None if isinstance(node, type(file)) else node.name)


def _h5py(identity: FileIdentity, options: dict[str, Any], filters: list[str], name: str | None) -> Any:
    for library in filters:
        importlib.import_module(library)
    file = importlib.import_module("h5py").File(identity.check(), "r", **options)
    return file if name is None else file[name]


def reduce_lmdb(environment: Any, load: Cargo) -> Any:
    flags, info = environment.flags(), environment.info()
    path = os.path.abspath(environment.path())
    data = _existing(os.path.join(path, "data.mdb") if flags["subdir"] else path, environment, load)
    if sys.platform == "linux":
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            if f" {os.path.realpath(data.path)}\n" not in maps.read():
                raise Unshippable(environment, f"an LMDB environment that is no longer at {path!r}")
    options = {**flags, "map_size": info["map_size"], "max_readers": info["max_readers"], "max_dbs": 128}
    return _lmdb, (data, path, options)


def _lmdb(data: FileIdentity, path: str, options: dict[str, Any]) -> Any:
    data.check()
    return importlib.import_module("lmdb").open(path, create=False, **options)


def reduce_sqlite(connection: Any, load: Cargo) -> Any:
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
    identities = {name: _existing(path, connection, load) for name, path in files.items()}
    arguments = type(connection), identities, _detected_types(connection, cursor), settings
    state = attributes | getattr(connection, "__dict__", {}), dict(sqlite.converters)
    return _sqlite, arguments, state, None, None, _set_sqlite_state


def _detected_types(connection: Any, cursor: Any) -> int:
    """The `detect_types` argument, which has no attribute: see whether a converter gets called."""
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


def _sqlite(kind: type, files: dict[str, FileIdentity], detect_types: int, settings: dict[str, int]) -> Any:
    addresses = {name: f"file:{quote(identity.check())}?mode=rw" for name, identity in files.items()}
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


def reduce_sqlite_cursor(cursor: Any, _: Cargo) -> Any:
    """A cursor travels without rows that it has not yet given: code runs a query before it fetches."""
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
                    "This SQLite cursor ran its query in the training process, and its rows can't travel "
                    "to a worker. Run the query in __iter__ or __getitem__."
                )
            return method(*arguments)

    cursor = Cursor(connection)
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor


def _duckdb_holds(connection: Any, where: str) -> bool:
    """Whether it has tables, views, macros or variables that exist only in this process."""
    kinds = ("tables", "views", "functions")
    query = " union all ".join(f"select 1 from duckdb_{kind}() where not internal and {where}" for kind in kinds)
    query += " union all select 1 from duckdb_secrets() where not persistent union all select 1 from duckdb_variables()"
    return bool(connection.sql(query).fetchall())


def check_default_duckdb(duckdb: Any) -> None:
    """`duckdb.sql` uses a connection of the module's own, and a worker's would be empty."""
    default = duckdb.default_connection
    with contextlib.suppress(duckdb.Error):
        if _duckdb_holds(default() if callable(default) else default, "true"):
            reason = "DuckDB, whose default connection has tables in memory; keep them in a file"
            raise Unshippable(duckdb, reason, needs_this_process=True)


def reduce_duckdb(connection: Any, load: Cargo) -> Any:
    def rows(query: str) -> list[Any]:
        return connection.sql(query).fetchall()  # type: ignore[no-any-return]

    def refuse(reason: str) -> Unshippable:
        return Unshippable(connection, reason, needs_this_process=True)

    (path, read_only), *others = rows("select path, readonly from duckdb_databases() where not internal")
    if others:
        raise refuse("a DuckDB database with others attached")
    if path and not read_only:
        raise refuse("a DuckDB database that is locked for writing; connect with read_only=True")
    if _duckdb_holds(connection, "database_name = 'temp'" if path else "true"):
        raise refuse("a DuckDB database with tables in memory or registered frames; keep them in a file")
    functions = "select distinct function_name from duckdb_functions() where database_name in ('system', 'temp')"
    settings = "select name, value from duckdb_settings()"
    with sys.modules["duckdb"].connect() as fresh:
        if set(rows(functions)) - set(fresh.sql(functions).fetchall()):
            raise refuse("a DuckDB database with functions or extensions of the program's own")
        changed = dict(set(rows(settings)) - set(fresh.sql(settings).fetchall()))
    for name in ("access_mode", "temp_directory", "allocator_flush_threshold", "max_temp_directory_size"):
        changed.pop(name, None)
    load.reopens = True
    return _duckdb, (path and _existing(path, connection, load), changed)


def _duckdb(identity: FileIdentity | None, settings: dict[str, str]) -> Any:
    duckdb = importlib.import_module("duckdb")
    connection = duckdb.connect(identity.check(), read_only=True) if identity else duckdb.connect()
    for name, value in ({"threads": os.environ.get("RAYON_NUM_THREADS", "1")} | settings).items():
        connection.execute(f'set "{name}" = ?', [value])
    return connection
