"""Variables of HDF5 and NetCDF files, of which each process keeps a few open."""

import collections
import contextlib
import functools
import importlib
import inspect
import math
import os
import posixpath
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from surefeed._arrays import readers
from surefeed._arrays.readers import Entry, Grid, Reader, Static, of_xarray
from surefeed._data.remote import RemoteFiles, is_installed, require

_MAX_OPEN = 32
_DEFAULT_FILL = 9.969209968386869e36  # NetCDF's float for what was never written, which xarray leaves as it is
_DEFAULT_FILLS = {"i2": -32767, "i4": -2147483647, "f4": _DEFAULT_FILL, "f8": _DEFAULT_FILL}


@functools.cache
def _options_for(opener: Callable[..., Any]) -> dict[str, bool]:
    """Return xarray's options. Its indexes take half the time of opening a small file, and are not needed."""
    options = {"cache": False, "decode_times": False, "decode_timedelta": False}
    if "create_default_indexes" in inspect.signature(opener).parameters:  # since xarray 2025.7
        options["create_default_indexes"] = False
    return options


class Container(NamedTuple):
    kind: Literal["hdf5", "netcdf"]
    place: str | RemoteFiles
    group: str = ""

    @property
    def name(self) -> str:
        return self.place if isinstance(self.place, str) else self.place.name

    def open(self, *, all_groups: bool = False) -> Any:
        target = self.place if isinstance(self.place, str) else self.place.open()
        if is_installed("hdf5plugin"):  # its import registers its filters, which a fresh worker needs too
            importlib.import_module("hdf5plugin")
        if self.kind == "hdf5":
            file = require("h5py", self.name).File(target, "r")
        else:
            xarray = require("xarray", self.name, "'surefeed[netcdf]'")
            opener = xarray.open_groups if all_groups else xarray.open_dataset
            file = opener(target, **_options_for(opener), **({"group": self.group} if self.group else {}))
        _open_files.hold_over_forks("h5py" in sys.modules)
        return file


class _OpenFiles:
    """The libraries are not thread-safe, so they are used under `lock` alone, and no fork falls within a call."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._files: collections.OrderedDict[Container, Any] = collections.OrderedDict()
        self._registered: set[bool] = set()

    def hold_over_forks(self, has_h5py: bool) -> None:
        """Register fork handlers after h5py's, so that our lock is taken before the one that h5py takes."""
        if has_h5py not in self._registered and hasattr(os, "register_at_fork"):
            self._registered.add(has_h5py)
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self.lock.release, after_in_child=self.lock.release
            )

    def _before_fork(self) -> None:
        self.lock.acquire()
        self.close_beyond(0)

    def close_beyond(self, count: int) -> None:
        while len(self._files) > count:
            self._files.popitem(last=False)[1].close()

    def get(self, container: Container) -> Any:
        if container not in self._files:
            self.close_beyond(_MAX_OPEN - 1)
            self._files[container] = container.open()
        self._files.move_to_end(container)
        return self._files[container]


_open_files = _OpenFiles()


class VariableReader(Reader):
    def __init__(self, container: Container, key: str, array: Any) -> None:
        """`array` is a variable of h5py's or xarray's, whose axes may have been put in another order."""
        super().__init__(f"{container.name}:{posixpath.join(container.group, key)}", array.shape, array.dtype)
        self._container, self._key = container, key
        if container.kind == "hdf5" and not isinstance(container.place, str) and (array.is_virtual or array.external):
            raise ValueError(
                f"{self.name} lies in other files, which HDF5 can't reach by URL. Name those, or download all."
            )
        self._unwritten = _unwritten_value(array) if container.kind == "netcdf" else None
        self._is_packed = container.kind == "netcdf" and "scale_factor" in array.encoding
        self._axes = tuple(array.dims) if container.kind == "netcdf" else None
        if self._axes:
            rows = array.encoding.get("preferred_chunks", {}).get(self._axes[0])
            chunks = (rows,) if rows else array.encoding.get("chunksizes")
        else:
            chunks = array.chunks
        if chunks:  # each call is slow, so tiny chunks are read several at a time
            self.grid = Grid(self.length, chunks[0] * max(1, (1 << 16) // max(chunks[0] * self.row_bytes, 1)))
        elif not isinstance(container.place, str) or container.kind == "netcdf":
            self.grid = self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        with _open_files.lock:
            file = _open_files.get(self._container)
            array = file.variables[self._key] if self._axes else file[self._key]
            if self._axes and array.dims != self._axes:
                array = array.transpose(*self._axes)
            if array.shape[0] < stop or array.shape[1:] != self.sample_shape:
                raise OSError(f"its shape has changed to {array.shape}")
            out[...] = np.asarray(array[start:stop])
        if self._unwritten is not None:
            is_unwritten = out == self._unwritten
            # A packed variable may use that number for its least value, so only whole rows of it count.
            out[is_unwritten.reshape(len(out), -1).all(axis=1) if self._is_packed else is_unwritten] = np.nan


def _unwritten_value(array: Any) -> Any:
    """Return what xarray makes of NetCDF's default for places that were never written, if that is a float."""
    encoding = array.encoding
    if array.dtype.char not in "fd":
        return None
    if "scale_factor" not in encoding:
        return array.dtype.type(_DEFAULT_FILL)
    stored = np.dtype(encoding["dtype"])
    if "_FillValue" in encoding or stored.str[1:] not in _DEFAULT_FILLS or math.prod(array.shape[1:]) == 1:
        return None
    value = np.array([_DEFAULT_FILLS[stored.str[1:]]], stored).astype(array.dtype)
    value *= encoding["scale_factor"]
    value += encoding.get("add_offset", 0)
    return value[0]


def hdf5_arrays(group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Return each array by each path to it, through links too. MATLAB's own groups are left out."""
    found = {}
    for name in group:
        node = group.get(name)
        if node is None:
            raise ValueError(f"its link {prefix}{name} leads nowhere. Name the other arrays with variables=")
        if hasattr(node, "shape"):
            found[prefix + name] = node
        elif hasattr(node, "keys") and not name.startswith("#") and node not in (*above, group):
            found |= hdf5_arrays(node, f"{prefix}{name}/", (*above, group))
    return found


def open_variables(container: Container, keys: Sequence[str] | None, along: str | None) -> dict[str, Reader]:
    """Return readers for `keys`, or else for all that run along the samples."""
    with _open_files.lock:
        if container.kind == "netcdf":
            return _netcdf_variables(container, keys, along)
        with container.open() as file:
            if "_NCProperties" not in file.attrs:
                is_known = keys and all(hasattr(file.get(key), "shape") for key in keys)
                arrays = {key: file[key] for key in keys} if keys and is_known else hdf5_arrays(file)
                entries = {key: Entry(a.shape or (), None, a.dtype.kind in "biufc") for key, a in arrays.items()}
                choice = readers.choose_variables(container.name, keys, entries, along)
                return {
                    key: Static(f"{container.name}:{key}", arrays[key][()], None)
                    if key in choice.static
                    else VariableReader(container, key, arrays[key])
                    for key in choice.keys
                }
        return _netcdf_variables(container._replace(kind="netcdf"), keys, along)


def _netcdf_variables(container: Container, keys: Sequence[str] | None, along: str | None) -> dict[str, Reader]:
    """Return readers that decode as xarray does, but leave times as numbers. A group's variable has a path."""
    found: dict[str, Reader] = {}
    groups = dict.fromkeys(posixpath.dirname(key.lstrip("/")) for key in keys or ("",))
    for group in groups:
        inner = container._replace(group=group)
        names = {posixpath.basename(key): key for key in keys or () if posixpath.dirname(key.lstrip("/")) == group}
        with inner.open() as file:
            if keys is None and not any(array.shape for array in file.data_vars.values()):
                return _in_groups(container, along)
            found |= {names.get(key, key): each for key, each in _of_group(inner, file, [*names], along).items()}
    return {key: found[key] for key in keys or found if key in found}


def _of_group(container: Container, file: Any, keys: list[str], along: str | None) -> dict[str, Reader]:
    def read(array: Any, _: str) -> Reader:
        return VariableReader(container, array.name, array)

    return of_xarray(file, container.name, keys or None, along, read)


def _in_groups(container: Container, along: str | None) -> dict[str, Reader]:
    groups = container.open(all_groups=True)
    found: dict[str, Reader] = {}
    with contextlib.ExitStack() as stack:
        for file in groups.values():
            stack.enter_context(file)
        for path, file in groups.items():
            if any(array.shape and array.dtype.kind in "biufc" for array in file.data_vars.values()):
                inner = container._replace(group=path.strip("/"))
                found |= {f"{inner.group}/{key}": each for key, each in _of_group(inner, file, [], along).items()}
    if not found:
        raise ValueError(f"No array was found in {container.name}. Name its arrays with variables=.")
    return found
