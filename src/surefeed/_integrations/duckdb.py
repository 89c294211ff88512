"""DuckDB: a connection is reopened in fresh workers, unless it has something in memory."""

import contextlib
import importlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from surefeed._base.integrations import Handle, Integration
from surefeed._shipping.data.files import FileIdentity, existing_file
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("duckdb", "DuckDBPyConnection", reduce_duckdb)]

    def travels_with(self, module: types.ModuleType) -> list[Any]:
        if module is sys.modules["duckdb"]:
            check_default_duckdb(module)
        return []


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


def reduce_duckdb(connection: Any, packer: Packing) -> Any:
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
    packer.sent.note_reopening()
    return _duckdb, (path and existing_file(path, connection, packer), changed)


def _duckdb(identity: FileIdentity | None, settings: dict[str, str]) -> Any:
    duckdb = importlib.import_module("duckdb")
    connection = duckdb.connect(identity.check(), read_only=True) if identity else duckdb.connect()
    for name, value in ({"threads": os.environ.get("RAYON_NUM_THREADS", "1")} | settings).items():
        connection.execute(f'set "{name}" = ?', [value])
    return connection
