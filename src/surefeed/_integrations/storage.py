"""Libraries that store data: how their objects reach a fresh worker, and how they serve as arrays."""

import contextlib
import importlib
import os
import posixpath
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from surefeed._arrays import conversions, zarrs
from surefeed._arrays.containers import Container, hdf5_arrays, open_variables
from surefeed._arrays.readers import Grid, Labels, NumpyReader, Reader, SlicingReader, as_tensor, coordinate, units_of
from surefeed._arrays.sources import open_source
from surefeed._arrays.zarrs import TensorStoreReader, refuse_group, zarr_arrays
from surefeed._base import system
from surefeed._base.errors import Unshippable
from surefeed._base.integrations import Handle, Integration, is_instance
from surefeed._fresh.handles import FileIdentity, existing_file, identify, refusal
from surefeed._fresh.rebuild import Packing
from surefeed._integrations.others import from_scipy
from surefeed._objects.tensors import sparse_from_parts

# h5py: read-only files are reopened in fresh workers, and datasets serve as arrays.


class H5pySupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("h5py", "HLObject", reduce_h5py)]

    def array_reader(self, source: Any, name: str) -> Reader | None:
        if is_instance(source, "h5py", "Group"):
            raise refuse_group(f"{name} ({source.file.filename})", list(hdf5_arrays(source)))
        if not is_instance(source, "h5py", "Dataset"):
            return None
        name = f"{source.file.filename}:{source.name}"
        return SlicingReader(name, source, source.chunks[0]) if source.chunks else ContiguousHdf5Reader(name, source)


def reduce_h5py(node: Any, packer: Packing) -> Any:
    if not node.id.valid:
        raise Unshippable(node, "a closed HDF5 object")
    file = node.file
    if file.driver != "sec2" or node.name is None:
        raise Unshippable(node, f"an HDF5 object with no plain file and name (driver {file.driver})")
    identity = identify(file.id.get_vfd_handle(), file.filename, packer.sent.remote)
    if identity is None:
        raise Unshippable(node, "an HDF5 object whose file is no longer found")
    if file.mode != "r":
        raise Unshippable(node, 'in an HDF5 file that is open for writing; open it with mode "r"')
    _, slots, size, weight = file.id.get_access_plist().get_cache()
    options = {"swmr": file.swmr_mode, "rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": weight}
    access = file.id.get_access_plist()
    if hasattr(access, "get_file_locking"):
        locks, forgives = access.get_file_locking()
        options["locking"] = "best-effort" if locks and forgives else bool(locks)
    filters = [name for name in ("hdf5plugin",) if name in sys.modules]
    return _h5py, (identity, options, filters, None if isinstance(node, type(file)) else node.name)


def _h5py(identity: FileIdentity, options: dict[str, Any], filters: list[str], name: str | None) -> Any:
    for library in filters:
        importlib.import_module(library)
    file = importlib.import_module("h5py").File(identity.check(), "r", **options)
    return file if name is None else file[name]


class ContiguousHdf5Reader(Reader):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        wanted, places = np.unique(rows, return_inverse=True)  # h5py takes rising indices only
        return as_tensor(np.ascontiguousarray(self._array[wanted][places], self.dtype))


# netCDF4: a variable is read through its file, as xarray decodes it.


class NetCDF4Support(Integration):
    def array_reader(self, source: Any, name: str) -> Any:
        if not is_instance(source, "netCDF4", "Variable"):
            return None
        path, key = os.path.abspath(source.group().filepath()), posixpath.join(source.group().path, source.name)
        if not os.path.isfile(path):
            raise ValueError(f"{name} is a netCDF4 variable with no file on disk. Pass its values, variable[:].")
        return open_variables(Container("netcdf", path), [key], None)[key]


# Zarr: registered codecs, and arrays that the user has opened.


class ZarrSupport(Integration):
    whole_tables = ("numcodecs.registry:codec_registry",)

    def array_reader(self, source: Any, name: str) -> Reader | None:
        if is_instance(source, "zarr", "Group"):
            raise refuse_group(name, zarr_arrays(source))
        return _from_zarr(source, name) if is_instance(source, "zarr", "Array") else None


def _from_zarr(array: Any, name: str) -> Reader:
    if type(array.store).__name__ == "LocalStore":  # by address, workers can use the faster reader
        return zarrs.decoded(zarrs.ZarrReader(os.path.abspath(os.path.join(array.store.root, array.path))))
    reader = SlicingReader(name, array, array.chunks[0] if array.shape else None)
    return conversions.decoded(reader, zarrs.attributes_of(array))


# xarray: its arrays, decoded.


class XarraySupport(Integration):
    def array_reader(self, source: Any, name: str) -> Any:
        if is_instance(source, "xarray", "Dataset"):
            firsts = {str(key): array.dims[:1] for key, array in source.data_vars.items() if array.dims}
            if len(set(firsts.values())) > 1:
                raise ValueError(
                    f"The variables of {name} have different first axes: {firsts}. Select or transpose them."
                )
            return {key: array for key, array in source.data_vars.items() if array.dims}
        if not is_instance(source, "xarray", "DataArray"):
            return None
        reader = self._values_of(source, name)
        axes = tuple(map(str, source.dims))
        found = {axis: coordinate(source[axis].values, source[axis].attrs) for axis in axes if axis in source.coords}
        reader.labels = Labels(axes, found, units_of(source.attrs))
        return reader

    def _values_of(self, source: Any, name: str) -> Any:
        if source.chunks is not None:
            return open_source(source.data, name)
        if source.variable._in_memory or not source.dims:
            return NumpyReader(name, source.values)
        return SlicingReader(name, source.variable, source.encoding.get("preferred_chunks", {}).get(source.dims[0]))


# Dask: its share of the cores in a fresh worker, and its arrays.


class DaskSupport(Integration):
    def after_arrival(self) -> None:
        """Give Dask its share of the cores. It reads its variable at import, which the server has done already."""
        config, share = sys.modules.get("dask.config"), os.environ.get("DASK_NUM_WORKERS", "")
        if config and share.isdigit() and config.get("num_workers", None) is None:
            config.set(num_workers=int(share))

    def array_reader(self, source: Any, name: str) -> Reader | None:
        return DaskReader(name, source) if is_instance(source, "dask.array", "Array") else None


class DaskReader(Reader):
    def __init__(self, name: str, array: Any) -> None:
        if any(size != size for size in array.shape):
            raise ValueError(f"{name} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        super().__init__(name, array.shape, array.dtype)
        self._array, self.grid = array, Grid(self.length, sizes=array.chunks[0])

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self._array[start:stop].compute(scheduler="synchronous")  # chunks run side by side already


# TensorStore: stores that can't travel are refused, and stores serve as arrays.


class TensorStoreSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("tensorstore", "TensorStore", _tensorstore), ("tensorstore", "KvStore", _tensorstore)]

    def array_reader(self, source: Any, name: str) -> Reader | None:
        return TensorStoreReader(name, source) if is_instance(source, "tensorstore", "TensorStore") else None


def _tensorstore(store: Any, _: Packing) -> Any:
    """Refuse a store that lives in this process. Its pickle is only an address, and would read as empty."""
    if store.transaction is not None:
        raise Unshippable(store, "a TensorStore in an open transaction", needs_this_process=True)
    with contextlib.suppress(ValueError):
        if re.search(r"'driver': 'memory'|memory://", str(store.spec().to_json())):
            raise Unshippable(store, "a TensorStore that lives in memory", needs_this_process=True)
    return NotImplemented


# LMDB: an environment is reopened in fresh workers.


class LmdbSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        transaction = refusal("an LMDB transaction; keep the environment, and begin one for each read")
        return [("lmdb", "Environment", reduce_lmdb), ("lmdb", "Transaction", transaction)]


def reduce_lmdb(environment: Any, packer: Packing) -> Any:
    flags, info = environment.flags(), environment.info()
    path = os.path.abspath(environment.path())
    data = existing_file(os.path.join(path, "data.mdb") if flags["subdir"] else path, environment, packer)
    if system.abilities().procfs:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            if f" {os.path.realpath(data.path)}\n" not in maps.read():
                raise Unshippable(environment, f"an LMDB environment that is no longer at {path!r}")
    options = {**flags, "map_size": info["map_size"], "max_readers": info["max_readers"], "max_dbs": 128}
    return _lmdb, (data, path, options)


def _lmdb(data: FileIdentity, path: str, options: dict[str, Any]) -> Any:
    data.check()
    return importlib.import_module("lmdb").open(path, create=False, **options)


# DuckDB: a connection is reopened in fresh workers, unless it has something in memory.


class DuckDBSupport(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("duckdb", "DuckDBPyConnection", reduce_duckdb)]

    def travels_with(self, module: types.ModuleType) -> list[Any]:
        if module is sys.modules["duckdb"]:
            check_default_duckdb(module)
        return []


def _duckdb_holds(connection: Any, where: str) -> bool:
    """Say whether a connection has tables, views, macros or variables that exist only in this process."""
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
    return _duckdb, (path and existing_file(path, connection, packer), changed)


def _duckdb(identity: FileIdentity | None, settings: dict[str, str]) -> Any:
    duckdb = importlib.import_module("duckdb")
    connection = duckdb.connect(identity.check(), read_only=True) if identity else duckdb.connect()
    for name, value in ({"threads": os.environ.get("RAYON_NUM_THREADS", "1")} | settings).items():
        connection.execute(f'set "{name}" = ?', [value])
    return connection


# fsspec: registered file systems, and files in memory.


class FsspecSupport(Integration):
    whole_tables = ("fsspec.registry:_registry", "fsspec.implementations.memory:store")


# SciPy: sparse matrices as arrays.


class SciPyArrays(Integration):
    def array_reader(self, source: Any, name: str) -> Reader | None:
        sparse = sys.modules.get("scipy.sparse")
        return ScipyReader(name, source) if sparse and sparse.issparse(source) else None


class ScipyReader(Reader):
    is_sparse = True

    def __init__(self, name: str, matrix: Any) -> None:
        super().__init__(name, matrix.shape, matrix.dtype)
        if matrix.ndim != 2:
            raise ValueError(f"{name} must be a sparse matrix with two axes, not {matrix.ndim}")
        self._matrix = matrix.tocsr()

    def take(self, rows: np.ndarray) -> torch.Tensor:
        if not len(rows):
            parts = (
                torch.zeros(1, dtype=torch.long),
                torch.zeros(0, dtype=torch.long),
                as_tensor(np.empty(0, self.dtype)),
            )
            return sparse_from_parts("sparse_csr", (0, *self.sample_shape), parts)
        return from_scipy(self._matrix[rows])
