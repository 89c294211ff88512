"""Variables of HDF5 and NetCDF files, of which each process keeps a few open."""

import collections
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.readers import Reader
from surefeed._data.arrays.remote import RemoteFiles, require, retrying

_MAX_OPEN = 32


class Container(NamedTuple):
    kind: Literal["hdf5", "netcdf"]
    place: str | RemoteFiles

    @property
    def name(self) -> str:
        return self.place if isinstance(self.place, str) else self.place.name

    def open(self) -> Any:
        target = self.place if isinstance(self.place, str) else self.place.open()
        if self.kind == "hdf5":
            file = require("h5py", self.name).File(target, "r")
        else:
            xarray = require("xarray", self.name, "'surefeed[netcdf]'")
            file = xarray.open_dataset(target, cache=False, decode_times=False, decode_timedelta=False)
        _open_files.hold_over_forks("h5py" in sys.modules)
        return file


class _OpenFiles:
    """The libraries are not thread-safe, so they are used under `lock` alone, and no fork falls within a call."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._files: collections.OrderedDict[Container, Any] = collections.OrderedDict()
        self._registered: set[bool] = set()

    def hold_over_forks(self, has_h5py: bool) -> None:
        """h5py takes a lock of its own before a fork. Ours must be taken first, and so be registered later."""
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
        super().__init__(f"{container.name}:{key}", array.shape, array.dtype)
        self._container, self._key = container, key
        if container.kind == "netcdf":
            chunks, self.attributes = array.encoding.get("chunksizes"), {"_ARRAY_DIMENSIONS": list(array.dims)}
        else:
            chunks = array.chunks
        if chunks:  # each call is slow, so tiny chunks are read several at a time
            self.grid = Grid(self.length, chunks[0] * max(1, (1 << 16) // max(chunks[0] * self.row_bytes, 1)))
        elif not isinstance(container.place, str) or container.kind == "netcdf":
            self.grid = self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        def read_once() -> None:
            with _open_files.lock:
                file = _open_files.get(self._container)
                array = getattr(file, "variables", file)[self._key]
                if array.shape[0] < stop or array.shape[1:] != self.sample_shape:
                    raise OSError(f"its shape has changed to {array.shape}")
                out[...] = np.asarray(array[start:stop])

        read_once() if isinstance(self._container.place, str) else retrying(read_once)


def open_variables(container: Container, keys: Sequence[str] | None) -> dict[str, Reader]:
    """Those of `keys`, or else all. NetCDF is decoded as xarray does it, but times stay numbers."""
    with _open_files.lock, container.open() as file:
        if container.kind == "hdf5":
            if "_NCProperties" in file.attrs:
                return open_variables(Container("netcdf", container.place), keys)
            present: list[str] = []
            if keys is None or not all(hasattr(file.get(key), "shape") for key in keys):
                file.visititems(lambda path, node: present.append(path) if hasattr(node, "shape") else None)
            else:
                present = list(keys)
            arrays = file
        else:
            present, arrays = list(file.data_vars if keys is None else file.variables), file.variables
        return {key: VariableReader(container, key, arrays[key]) for key in choose(container.name, keys, present)}


def choose(name: str, keys: Sequence[str] | None, present: Sequence[str]) -> Sequence[str]:
    for key in keys or ():
        if key not in present:
            raise ValueError(f"{name} has no variable {key!r}. It holds: {', '.join(present[:20]) or 'none'}.")
    if not present:
        raise ValueError(f"No array was found in {name}. Name its arrays with variables=.")
    return present if keys is None else keys
