"""Zarr arrays by address, and open TensorStores.

TensorStore decodes faster than Zarr, and straight into the cache. But a process that has used it
can't fork. So where both are installed, only workers use it, and only for local arrays: the two
differ in how they treat credentials, redirects and failures.
"""

import functools
import importlib
import importlib.metadata
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from surefeed._base import worker_context
from surefeed._data.arrays import conversions
from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.labels import Labels, units_of
from surefeed._data.arrays.readers import NoRows, Reader, SlicingReader
from surefeed._data.arrays.remote import RemoteFiles, is_installed, is_url, joined_to, require, retrying, shown
from surefeed._data.arrays.zarr_store import open_store

# TensorStore's default is to try for minutes, which looks like a hang.
_RETRIES = {"max_retries": 3, "initial_delay": "0.2s", "max_delay": "2s"}
_MAX_LISTED = 20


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


def _open_array(name: str, place: str | RemoteFiles, key: str) -> Any:
    library = require("zarr", "Zarr", "'surefeed[zarr]'")
    if isinstance(place, str):
        return library.open_array(place, path=key, mode="r")
    store, absence = open_store(place)
    try:
        node = retrying(lambda: library.open(store, path=key, mode="r"))
    except (FileNotFoundError, ValueError, KeyError) as error:
        if "NotFound" not in type(error).__name__:
            raise
        raise absence.refusal or FileNotFoundError("it has neither zarr.json nor .zarray") from None
    if hasattr(node, "shape"):
        return node
    try:
        with absence.taking_no_refusal():  # Zarr would leave out an array that it may not read
            arrays = retrying(lambda: zarr_arrays(node))
    except OSError as error:
        raise OSError(
            f"it is a group, and its arrays can't be listed: {error}. Pass the address of one, or name them to "
            "concatenate with variables="
        ) from error
    raise refuse_group(name, arrays)


class IsGroup(ValueError):
    arrays: list[str]


def refuse_group(name: str, arrays: list[str]) -> IsGroup:
    shown = ", ".join([*arrays[:_MAX_LISTED], "..."] if len(arrays) > _MAX_LISTED else arrays)
    found = f"It holds: {shown}. Pass one of them, or a dict of several." if arrays else "No array was found in it."
    error = IsGroup(f"{name} is a group, not an array. {found}")
    error.arrays = arrays
    return error


def zarr_arrays(group: Any, prefix: str = "") -> list[str]:
    found = [prefix + name for name in group.array_keys()]
    for name in group.group_keys():
        found += zarr_arrays(group[name], f"{prefix}{name}/")
    return sorted(found)


def _is_array_on_disk(folder: str) -> bool:
    if os.path.exists(metadata := os.path.join(folder, "zarr.json")):
        with open(metadata) as file:
            return bool(json.load(file).get("node_type") == "array")
    return os.path.exists(os.path.join(folder, ".zarray"))


def arrays_on_disk(folder: str) -> list[str]:
    """["."] for an array. No array's own folder is listed, as it may hold a million chunks."""
    if _is_array_on_disk(folder):
        return ["."]
    inner = [entry for entry in os.scandir(folder) if entry.is_dir()]
    return sorted(
        os.path.normpath(os.path.join(entry.name, name)) for entry in inner for name in arrays_on_disk(entry.path)
    )


def _as_xarray_sees(attributes: Mapping[str, Any], fill_value: Any, axes: Any, *, is_format_2: bool) -> dict[str, Any]:
    """Only format 2 has xarray's axes among the attributes, and only there the fill value marks what is missing."""
    if is_format_2:
        return {"_FillValue": fill_value, **attributes}
    return {
        **attributes,
        "_ARRAY_DIMENSIONS": list(axes) if axes and all(axes) else attributes.get("_ARRAY_DIMENSIONS"),
    }


def attributes_of(array: Any) -> dict[str, Any]:
    metadata = getattr(array, "metadata", None)  # Zarr 2 has none
    axes, is_format_2 = getattr(metadata, "dimension_names", None), getattr(metadata, "zarr_format", 2) == 2
    return _as_xarray_sees(dict(array.attrs), array.fill_value, axes, is_format_2=is_format_2)


def _attributes_on_disk(folder: str) -> dict[str, Any]:
    """For TensorStore, which has them only for some formats."""
    files = {name: pathlib.Path(folder, name) for name in ("zarr.json", ".zarray", ".zattrs")}
    found: Any = {name: json.loads(path.read_bytes()) if path.is_file() else {} for name, path in files.items()}
    fill = found[".zarray"].get("fill_value")
    attributes = found["zarr.json"].get("attributes") or found[".zattrs"]
    return _as_xarray_sees(
        attributes, fill, found["zarr.json"].get("dimension_names"), is_format_2=not found["zarr.json"]
    )


class _OpenZarr(SlicingReader):
    __surefeed_opaque__ = True  # each process opens its own, so what Zarr keeps in it is no part of the dataset

    def __init__(self, name: str, array: Any, axis: int) -> None:
        super().__init__(name, array, array.chunks[axis] if array.shape else None, axis)
        self.attributes = attributes_of(array)


class ZarrReader(Reader):
    """Holds the address, and opens it in each process that reads. `key` is the array's path in a remote group."""

    def __init__(self, place: Any, key: str = "", axis: int = 0) -> None:
        self._place, self._key, self._axis = place, key, axis
        self._opened: dict[int, Reader] = {}  # by process
        self.name = place if isinstance(place, str) else joined_to(place.name, key)
        if isinstance(place, str) and not is_url(place):
            if not any(os.path.exists(os.path.join(place, name)) for name in ("zarr.json", ".zarray", ".zgroup")):
                raise ValueError(f"{place} is not a Zarr array: it has neither zarr.json nor .zarray.")
            if (arrays := arrays_on_disk(place)) != ["."]:
                raise refuse_group(place, arrays)
            if is_installed("tensorstore"):
                importlib.import_module("tensorstore")  # once, for every fork; it starts no thread yet
        first = self._open()
        super().__init__(self.name, (first.length, *first.sample_shape), first.dtype)
        self.grid = first.grid
        self.attributes = first.attributes if isinstance(first, _OpenZarr) else _attributes_on_disk(self.name)
        self.axes: tuple[str, ...] = tuple(self.attributes.get("_ARRAY_DIMENSIONS") or ())
        self.labels = Labels(self.axes, {}, units_of(self.attributes)) if self.axes else None

    def _moved(self, axis: int) -> Reader:
        return ZarrReader(self._place, self._key, axis)

    def _open(self) -> Reader:
        return self._opened.get(os.getpid()) or self._opened.setdefault(os.getpid(), self._choose())

    def _has_zarr(self) -> bool:
        if is_installed("zarr") and _zarr_is_old() and isinstance(self._place, str) and is_installed("tensorstore"):
            return os.path.exists(os.path.join(self._place, ".zarray"))  # Zarr 2 can't read format 3
        return is_installed("zarr")

    def _choose(self) -> Reader:
        name, has_zarr = self.name, self._has_zarr()
        if not has_zarr:
            require("tensorstore", f"the Zarr array {name}", "tensorstore zarr")
        prefers_tensorstore = isinstance(self._place, str) and worker_context.current() and is_installed("tensorstore")
        try:
            if not has_zarr or prefers_tensorstore:
                try:
                    store = _open_tensorstore(name)
                    order = [self._axis, *(axis for axis in range(store.rank) if axis != self._axis)]
                    return TensorStoreReader(name, store.transpose(order) if self._axis else store)
                except ValueError:
                    if not has_zarr:  # else it may be a codec that only Zarr knows
                        raise
            array = _open_array(name, self._place, self._key)
        except (ImportError, IsGroup, NoRows):
            raise
        except Exception as error:  # passed on
            missing = isinstance(error, FileNotFoundError) or str(error).count("NOT_FOUND") == 2
            kind = FileNotFoundError if missing else PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"Can't open a Zarr array at {name}: {error}") from error
        return _OpenZarr(name, array, self._axis)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        opened = self._open()
        if opened.length < stop:
            raise OSError(f"it has shrunk from {self.length} rows to {opened.length}")
        if isinstance(self._place, str):
            opened.read(start, stop, out)
        else:
            retrying(lambda: opened.read(start, stop, out))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_opened": {}}

    def __surefeed_reduce__(self, sent: Any) -> Any:
        sent.imports.add("tensorstore" if isinstance(self._place, str) and is_installed("tensorstore") else "zarr")
        return object.__new__, (type(self),), self.__getstate__()


@functools.cache
def _zarr_is_old() -> bool:
    return importlib.metadata.version("zarr").startswith("2.")


def decoded(reader: ZarrReader) -> Reader:
    return conversions.decoded(reader, reader.attributes)


def zarr_at(address: str, options: Mapping[str, Any] | None) -> ZarrReader:
    """Where TensorStore alone is installed, it reads a URL that needs no options."""
    if not is_url(address):
        return ZarrReader(address)
    if not is_installed("zarr") and is_installed("tensorstore") and not options and shown(address) == address:
        return ZarrReader(address.rstrip("/"))
    require("zarr", shown(address), "'surefeed[zarr]'")
    return ZarrReader(RemoteFiles(address, options))
