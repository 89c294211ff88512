"""Zarr arrays and groups by address, and open TensorStores."""

import contextlib
import functools
import importlib
import importlib.metadata
import json
import os
import pathlib
import posixpath
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from surefeed._arrays import conversions, readers
from surefeed._arrays.readers import Entry, Grid, Labels, NoRows, Reader, SlicingReader, Static, units_of
from surefeed._base import processes
from surefeed._data.remote import RemoteFiles, is_installed, is_url, joined_to, require, retrying, shown

# Remote files as a Zarr store in which only "not found" means that a chunk is absent.

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class _Absence:
    """Zarr asks for the metadata of every format, and a bucket may answer 403 for those that it lacks."""

    def __init__(self, files: RemoteFiles) -> None:
        self.files = files
        self.refusal: OSError | None = None

    @contextlib.contextmanager
    def taking_no_refusal(self) -> Iterator[None]:
        self.refusal = None
        yield
        if self.refusal:
            raise self.refusal

    def accept(self, key: str, error: OSError) -> None:
        """Raises the error, unless it says that the key is absent."""
        if isinstance(error, PermissionError) and key.rpartition("/")[2] in _METADATA:
            self.refusal = self.refusal or error
        elif not isinstance(error, FileNotFoundError):
            raise error


def _read_only(*_: Any) -> Any:
    raise PermissionError("ArrayDataset only reads")


def _zarr_2_store(files: RemoteFiles, absence: _Absence) -> Any:
    base: Any = importlib.import_module("zarr.storage").Store

    class RemoteStore(base):  # type: ignore[misc]
        __setitem__ = __delitem__ = _read_only

        def __getitem__(self, key: str) -> bytes:
            try:
                return files.read(key)
            except OSError as error:
                absence.accept(key, error)
                raise KeyError(key) from None

        def getitems(self, keys: list[str], **_: Any) -> dict[str, bytes]:
            """Read these chunks. Zarr's own method first asks whether each is there, which downloads it twice."""
            return {key: data for key in keys if (data := self.get(key)) is not None}

        def __iter__(self) -> Iterator[str]:
            return iter(files.children())

        def __len__(self) -> int:
            return len(files.children())

    return RemoteStore()


def open_store(files: RemoteFiles) -> tuple[Any, _Absence]:
    """Return a Zarr store of these files, and the record of the refusals that the store meets."""
    absence = _Absence(files)
    if importlib.import_module("zarr").__version__.startswith("2."):
        return _zarr_2_store(files, absence), absence
    base: Any = importlib.import_module("zarr.abc.store").Store

    class RemoteStore(base):  # type: ignore[misc]
        supports_writes = supports_deletes = supports_partial_writes = False
        supports_listing = True
        set = delete = set_partial_values = list = list_prefix = _read_only

        def __eq__(self, other: object) -> bool:
            return self is other

        def __repr__(self) -> str:
            return files.name

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            start = getattr(byte_range, "start", getattr(byte_range, "offset", None))
            start = -byte_range.suffix if hasattr(byte_range, "suffix") else start
            try:
                return prototype.buffer.from_bytes(await files.read_async(key, start, getattr(byte_range, "end", None)))
            except OSError as error:
                absence.accept(key, error)
                return None

        async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
            return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

        async def exists(self, key: str) -> bool:
            prototype = importlib.import_module("zarr.core.buffer").default_buffer_prototype()
            return await self.get(key, prototype) is not None

        async def list_dir(self, prefix: str) -> AsyncIterator[str]:
            for name in files.children(prefix):
                yield name

    return RemoteStore(read_only=True), absence


# Zarr arrays by address, and open TensorStores.
#
# TensorStore decodes faster than Zarr, and straight into the cache. But a process that has used it can't fork. So
# where both are installed, only workers use it, and only for local arrays: the two differ in how they treat
# credentials, redirects and failures.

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
    """Return the paths of the arrays in a folder, or ["."] if it is one. No array's chunks are listed."""
    if _is_array_on_disk(folder):
        return ["."]
    inner = [entry for entry in os.scandir(folder) if entry.is_dir()]
    return sorted(
        os.path.normpath(os.path.join(entry.name, name)) for entry in inner for name in arrays_on_disk(entry.path)
    )


def _as_xarray_sees(attributes: Mapping[str, Any], fill_value: Any, axes: Any, *, is_format_2: bool) -> dict[str, Any]:
    """Return the attributes that xarray would use. Only in format 2 does the fill value mark missing data."""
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
    """Read an array's attributes from its files, as TensorStore gives them only for some formats."""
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
        prefers_tensorstore = (
            isinstance(self._place, str) and processes.current_worker() and is_installed("tensorstore")
        )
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
    """Return a reader for an address. Without Zarr, TensorStore reads a URL that needs no options."""
    if not is_url(address):
        return ZarrReader(address)
    if not is_installed("zarr") and is_installed("tensorstore") and not options and shown(address) == address:
        return ZarrReader(address.rstrip("/"))
    require("zarr", shown(address), "'surefeed[zarr]'")
    return ZarrReader(RemoteFiles(address, options))


# The variables of a Zarr group, with the axes and coordinates that xarray has written for them.


def _whole(reader: Reader) -> np.ndarray:
    values = np.empty((reader.length, *reader.sample_shape), reader.dtype)
    reader.read(0, reader.length, values)
    return values


def open_variables(place: Any, present: Sequence[str] | None, keys: Sequence[str] | None, along: str | None) -> Any:
    """`place` is a folder, or remote or zipped files. `present` is None where the group has not been listed."""
    name = place if isinstance(place, str) else place.name

    @functools.cache
    def stored(key: str) -> ZarrReader | None:
        try:
            return ZarrReader(os.path.join(place, key)) if isinstance(place, str) else ZarrReader(place, key)
        except NoRows:  # a scalar, or texts
            if key in (keys or ()):
                raise
            return None

    def opened(key: str) -> Reader:
        reader = stored(key)
        assert reader
        return conversions.decoded(reader, reader.attributes)

    def coordinate_keys(key: str) -> dict[str, str]:
        """Return the path of each axis's coordinate. Coordinates of text are left out."""
        reader = stored(key)
        found: dict[str, str] = {}
        for axis in reader.axes if reader else ():
            path = posixpath.join(posixpath.dirname(key), axis)
            with contextlib.suppress(*(() if present else (FileNotFoundError, PermissionError))):  # it has none
                found |= {axis: path} if (present is None or path in present) and stored(path) else {}
        return found

    wanted = [key for key in keys or present or () if present is None or key in present]
    entries = dict.fromkeys(present or (), Entry((), None, False))
    coordinates = [path for key in wanted for path in coordinate_keys(key).values()]
    # As in xarray, a variable is also a coordinate if another one names it as such.
    named = [(key, str(reader.attributes.get("coordinates", ""))) for key in wanted if (reader := stored(key))]
    auxiliary = {posixpath.join(posixpath.dirname(key), name) for key, text in named for name in text.split()}
    for key in dict.fromkeys([*wanted, *coordinates]):
        if reader := stored(key):
            is_time = reader.axes == (posixpath.basename(key),) and " since " in str(reader.attributes.get("units"))
            is_usual = not reader.axes or (key not in coordinates and key not in auxiliary)
            entries[key] = Entry((reader.length, *reader.sample_shape), reader.axes or None, is_usual, is_time)
    if along and along in entries and (reader := stored(along)):
        entries[along] = Entry((reader.length,), reader.axes, False)
    choice = readers.choose_variables(name, keys, entries, along)
    coordinate = functools.cache(lambda key: readers.coordinate(_whole(opened(key)), stored(key).attributes))  # type: ignore[union-attr]
    found: dict[str, Reader] = {}
    for key in choice.keys:
        reader, found[key] = stored(key), opened(key)
        if not reader or not reader.axes:
            continue
        paths = coordinate_keys(key)
        bounded = [each for path in paths.values() if (each := stored(path)) and each.attributes.get("bounds") == key]
        units = readers.units_of((bounded[0] if bounded else reader).attributes)
        found[key].labels = Labels(reader.axes, {axis: coordinate(path) for axis, path in paths.items()}, units)
        if choice.axis in reader.axes[1:]:
            found[key] = found[key].along(reader.axes.index(choice.axis))
        if key in choice.static:
            found[key] = Static(reader.name, _whole(found[key]), found[key].labels)
    return found
