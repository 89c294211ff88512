"""Reopen SQLite connections and cursors."""

import importlib
import os
import sys
from typing import Any
from urllib.parse import quote

from surefeed._shipping.data.files import FileIdentity, existing_file
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable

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
    """Python can't ask. A read-only connection refuses a write before it asks for a lock, and this one is undone."""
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
