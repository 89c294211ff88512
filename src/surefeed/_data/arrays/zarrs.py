"""Zarr arrays by address, and open TensorStores.

TensorStore decodes faster than Zarr, and straight into the cache. But a process that has used it
can't fork workers, as torch's loader would. So where both are installed, only fresh workers use it.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import threading
from typing import Any

import numpy as np

from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.readers import Reader, SlicingReader

# TensorStore's default is to try for minutes, which looks like a hang.
_RETRIES = {"max_retries": 3, "initial_delay": "0.2s", "max_delay": "2s"}
_MAX_LISTED = 20
_opening = threading.Lock()


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def require(library: str, what: str, package: str | None = None) -> Any:
    if not is_installed(library):
        raise ImportError(f"Reading {what} needs {library}. Install it with: pip install {package or library}")
    return importlib.import_module(library)


def _read_tensorstore(store: Any, start: int, stop: int, out: np.ndarray) -> None:
    part, library = store[start:stop].translate_to[0], importlib.import_module("tensorstore")
    try:
        target = library.array(out, copy=False, write=True)
    except TypeError:  # an older TensorStore
        out[...] = part.read().result()
    else:
        target.write(part).result()


class TensorStoreReader(Reader):
    def __init__(self, name: str, store: Any) -> None:
        super().__init__(name, store.shape, store.dtype.numpy_dtype)
        self._store = store.translate_to[0]
        layout = self._store.chunk_layout
        rows, origin = (layout.read_chunk.shape or (None,))[0], (layout.grid_origin or (None,))[0]
        self.grid = Grid(self.length, rows, -(origin or 0) % rows) if rows else self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        _read_tensorstore(self._store, start, stop, out)


def _open_tensorstore(address: str) -> Any:
    library, failures = importlib.import_module("tensorstore"), []
    place = address.rstrip("/") + "/" if "://" in address else {"driver": "file", "path": os.path.join(address, "")}
    context = {f"{kind}_request_retries": _RETRIES for kind in ("http", "gcs", "s3")}
    for driver in ("zarr3", "zarr"):
        try:
            return library.open({"driver": driver, "kvstore": place, "context": context}, read=True).result()
        except ValueError as error:
            failures.append(str(error).partition(" [")[0])
    raise ValueError("; ".join(failures))


def _open_zarr(address: str) -> Any:
    if address.startswith(("http://", "https://")):
        require("aiohttp", address, "'fsspec[http]'")
    return importlib.import_module("zarr").open(address, mode="r")


def refuse_group(name: str, arrays: list[str]) -> ValueError:
    shown = ", ".join(arrays[:_MAX_LISTED]) + ", ..." * (len(arrays) > _MAX_LISTED)
    found = f"It holds: {shown}. Pass one of them, or a dict of several." if arrays else "No array was found in it."
    return ValueError(f"{name} is a group, not an array. {found}")


def zarr_arrays(group: Any, prefix: str = "") -> list[str]:
    found = []
    with contextlib.suppress(Exception):  # a server need not list its files
        found += [prefix + name for name in group.array_keys()]
        for name in group.group_keys():
            found += zarr_arrays(group[name], f"{prefix}{name}/")
    return sorted(found)


def _arrays_on_disk(folder: str) -> list[str]:
    found = []
    for place, children, files in os.walk(folder):
        is_array = ".zarray" in files
        if "zarr.json" in files:
            with open(os.path.join(place, "zarr.json")) as file:
                is_array = json.load(file).get("node_type") == "array"
        if is_array:
            found.append(os.path.relpath(place, folder))
            children.clear()
    return sorted(found)


class ZarrReader(Reader):
    """Holds the address, and opens it in each process that reads."""

    def __init__(self, address: str) -> None:
        self._address, self._in_fresh_worker = address, False
        self._opened: Reader | None = None
        if "://" not in address:
            if not {"zarr.json", ".zarray", ".zgroup"} & set(os.listdir(address)):
                raise ValueError(f"{address} is not a Zarr array: it has neither zarr.json nor .zarray.")
            if (arrays := _arrays_on_disk(address)) != ["."]:
                raise refuse_group(address, arrays)
        first = self._open()
        super().__init__(address, (first.length, *first.sample_shape), first.dtype)
        self.grid = first.grid

    def _open(self) -> Reader:
        with _opening:
            self._opened = self._opened or self._choose()
            return self._opened

    def _choose(self) -> Reader:
        address, has_zarr = self._address, is_installed("zarr")
        if has_zarr and importlib.metadata.version("zarr").startswith("2.") and is_installed("tensorstore"):
            has_zarr = os.path.exists(os.path.join(address, ".zarray"))  # Zarr 2 can't read format 3
        if not has_zarr:
            require("tensorstore", f"the Zarr array {address}", "tensorstore zarr")
        try:
            if not has_zarr or (self._in_fresh_worker and is_installed("tensorstore")):
                try:
                    return TensorStoreReader(address, _open_tensorstore(address))
                except ValueError:
                    if not has_zarr:  # else it may be a codec that only Zarr knows
                        raise
            array = _open_zarr(address)
        except ImportError:
            raise
        except Exception as error:
            missing = isinstance(error, FileNotFoundError) or str(error).count("NOT_FOUND") == 2
            raise (FileNotFoundError if missing else OSError)(
                f"Can't open a Zarr array at {address}: {error}"
            ) from error
        if not hasattr(array, "shape"):
            raise refuse_group(address, zarr_arrays(array))
        return SlicingReader(address, array, array.chunks[0] if array.shape else None)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        opened = self._opened or self._open()
        if opened.length < stop:
            raise OSError(f"it has shrunk from {self.length} rows to {opened.length}")
        opened.read(start, stop, out)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_in_fresh_worker": False}

    def __surefeed_reduce__(self, sent: Any) -> Any:
        sent.imports.add("tensorstore" if is_installed("tensorstore") else "zarr")
        return object.__new__, (type(self),), self.__getstate__() | {"_in_fresh_worker": True}
