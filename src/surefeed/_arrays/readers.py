"""A reader for each kind of array. Libraries are used only through the objects that they made."""

import hashlib
import io
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import memory, system
from surefeed._data.remote import retrying

# Where the chunks of an array's first axis begin and end.


def runs(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the ranges that begin at `firsts`, end to end."""
    return np.asarray(np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()))


class Grid:
    """Chunks of `rows` rows each, the first one `shift` rows short; or of the given `sizes`."""

    def __init__(self, length: int, rows: int = 1, shift: int = 0, sizes: tuple[int, ...] | None = None) -> None:
        self.length = length
        self._bounds = None if sizes is None else np.unique(np.cumsum([0, *sizes], dtype=np.int64))
        self._rows, self._shift = max(rows, 1), shift
        if self._bounds is None:
            self.count = -(-(length + shift) // self._rows) if length else 0
            self.most_rows = min(self._rows, length)
        else:
            self.count, self.most_rows = len(self._bounds) - 1, int(np.diff(self._bounds).max(initial=0))

    def chunks_of(self, rows: np.ndarray) -> np.ndarray:
        if self._bounds is None:
            return (rows + self._shift) // self._rows
        return np.searchsorted(self._bounds, rows, "right") - 1

    def starts(self, chunks: np.ndarray) -> np.ndarray:
        if self._bounds is None:
            return np.minimum(np.maximum(chunks * self._rows - self._shift, 0), self.length)
        return self._bounds[chunks]

    def bounds(self) -> np.ndarray:
        return self.starts(np.arange(self.count + 1))

    def span(self, chunk: int) -> tuple[int, int]:
        start, stop = self.starts(np.array([chunk, chunk + 1])).tolist()
        return start, stop

    def touched_by_one_of(self, other: "Grid") -> int:
        """Return the most chunks of this grid that one chunk of `other` can overlap."""
        if self._bounds is None and other._bounds is None:
            aligned = self._shift == other._shift == 0 and not (self._rows % other._rows and other._rows % self._rows)
            return -(-other._rows // self._rows) + (not aligned)
        bounds = other.bounds()
        return int((self.chunks_of(bounds[1:] - 1) - self.chunks_of(bounds[:-1])).max(initial=0)) + 1


# What a NetCDF file or a Zarr group says about a variable's axes, and which variables make a sample.

_seen: "weakref.WeakValueDictionary[tuple[str, bytes], np.ndarray]" = weakref.WeakValueDictionary()
_DURATIONS = frozenset("days hours minutes seconds milliseconds microseconds nanoseconds".split())


class Units(NamedTuple):
    """Of a time, such as "hours since 2020-01-01", or of a duration."""

    text: str
    calendar: str


def units_of(attributes: Mapping[str, Any]) -> Units | None:
    text, calendar = str(attributes.get("units", "")), str(attributes.get("calendar", "standard")).lower()
    return Units(text, calendar) if " since " in text or text in _DURATIONS else None


class Coordinate(NamedTuple):
    values: np.ndarray
    units: Units | None


def coordinate(values: Any, attributes: Mapping[str, Any]) -> Coordinate:
    """Return a coordinate. Equal values are kept only once, as thousands of files may share a grid."""
    values = np.array(values)
    if values.dtype.kind == "M":
        return Coordinate(values.astype("M8[us]").astype(np.int64), Units("microseconds since 1970-01-01", "standard"))
    if values.dtype.hasobject and values.size and hasattr(values.flat[0], "calendar"):  # cftime's, as for "noleap"
        units = Units("microseconds since 1970-01-01", values.flat[0].calendar)
        return Coordinate(np.asarray(sys.modules["cftime"].date2num(values, *units), np.int64), units)
    if values.dtype.kind in "biuf":
        values = _seen.setdefault((values.dtype.str, hashlib.blake2b(values.tobytes()).digest()), values)
    return Coordinate(values, units_of(attributes))


class Labels(NamedTuple):
    axes: tuple[str, ...]
    coordinates: Mapping[str, Coordinate] = {}  # by axis
    units: Units | None = None  # of the variable's own values


class Entry(NamedTuple):
    """A variable of a file, before it is opened."""

    shape: tuple[int, ...]
    axes: tuple[str, ...] | None
    is_usual: bool  # it is taken if no variables are named: it holds numbers, and is no coordinate
    is_time: bool = False  # it is a coordinate of times


class Choice(NamedTuple):
    axis: str | None  # along which the samples lie, if the axes have names
    keys: list[str]
    static: list[str]  # those among `keys` that come whole with each sample


def _sample_axis(entries: Mapping[str, Entry], keys: Sequence[str]) -> str | None:
    """Return the axis of times, or else the first one of the variable with most axes."""
    named = [entries[key] for key in keys if entries[key].axes]
    times = {entry.axes[0] for entry in entries.values() if entry.is_time and entry.axes}
    lead = max(named, key=lambda e: (e.axes and e.axes[0] in times, len(e.shape), e.shape[0]), default=None)
    return lead.axes[0] if lead and lead.axes else None


def choose_variables(name: str, keys: Sequence[str] | None, entries: Mapping[str, Entry], along: str | None) -> Choice:
    """Decide which variables make a sample. With `along`, each file may hold only some of them."""
    for key in keys if keys and along is None else ():
        if key not in entries:
            raise ValueError(f"{name} has no variable {key!r}. It holds: {', '.join([*entries][:20]) or 'none'}.")
    usual = [key for key, entry in entries.items() if entry.is_usual and entry.shape]
    wanted = usual if keys is None else [key for key in keys if key in entries]
    axis = along or _sample_axis(entries, wanted)
    if along and not any(entry.axes == (along,) and key.rpartition("/")[2] == along for key, entry in entries.items()):
        raise ValueError(f"{name} has no coordinate {along!r} to order it by. It holds: {', '.join([*entries][:20])}.")
    lying = [entries[key] for key in wanted if axis in (entries[key].axes or ())]
    beside = {each for entry in lying for each in entry.axes or ()} - {axis}

    def is_static(entry: Entry) -> bool:
        if not entry.shape or not entry.axes or axis in entry.axes:
            return not entry.shape and len(wanted) > 1
        length = lying[0].shape[(lying[0].axes or ()).index(axis or "")] if lying else None
        return bool(along) or keys is None or entry.axes[0] in beside or entry.shape[0] != length

    static = [key for key in wanted if is_static(entries[key])]
    if keys is None:
        wanted, static = [key for key in wanted if key not in static], []
    if not wanted and keys is None:
        raise ValueError(f"No array was found in {name}. Name its arrays with variables=.")
    return Choice(axis, wanted, static)


# The readers.

_MAX_MAPPED = 16_384  # a quarter of what Linux allows a process
_mapped: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_NPY_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one

_VIRTUAL_CHUNK_BYTES = 1 << 20
_TORCH_CODES = frozenset(("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"))


class NoRows(Exception):
    """An array can give no samples."""


class NoAxis(NoRows, ValueError):
    pass


class NoNumbers(NoRows, TypeError):
    pass


class Reader:
    """One array. With a `grid` it goes through the cache; without, it has `take`."""

    grid: Grid | None = None
    labels: Labels | None = None  # they serve only to join files, and do not travel to workers
    is_sparse = is_static = is_torch = False

    def __init__(self, name: str, shape: Any, dtype: Any) -> None:
        if not len(shape):
            raise NoAxis(f"{name} has no axis to index: its shape is ()")
        self.name, self.length, self.sample_shape = name, int(shape[0]), tuple(map(int, shape[1:]))
        self.dtype = _native(name, dtype)
        self.row_bytes = self.dtype.itemsize * int(np.prod(self.sample_shape))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """Decode these rows into `out`. Safe from many threads."""
        out[...] = self.take(np.arange(start, stop)).numpy()

    def describe(self, chunk: int) -> str:
        assert self.grid
        start, stop = self.grid.span(chunk)
        return f"chunk {chunk} (rows {start} to {stop - 1}) of {self.name}"

    def file_lengths(self) -> list[int]:
        """Return the rows of each part that no window may leave."""
        return [self.length]

    def take(self, rows: np.ndarray) -> torch.Tensor:
        raise NotImplementedError

    def along(self, axis: int) -> "Reader":
        """Return a reader whose rows lie along another axis."""
        moved = self._moved(axis)
        if self.labels:
            axes = list(self.labels.axes)
            moved.labels = self.labels._replace(axes=(axes.pop(axis), *axes))
        return moved

    def _moved(self, axis: int) -> "Reader":
        raise ValueError(
            f"{self.name} can be read only along its first axis. Open it with its library, and transpose it."
        )

    def as_dtype(self, dtype: np.dtype) -> "Reader | None":
        """Return a reader of the same values in another dtype, if this kind has a way of its own."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "labels": None}

    def virtual_grid(self) -> Grid:
        return Grid(self.length, _VIRTUAL_CHUNK_BYTES // max(self.row_bytes, 1))


def _native(name: str, dtype: Any) -> np.dtype:
    if not isinstance(dtype, np.dtype) or not (dtype.str[1:] in _TORCH_CODES or dtype.name == "bfloat16"):
        raise NoNumbers(
            f"{name} has dtype {dtype}, which torch lacks. Convert it to numbers, or leave it out of the source."
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class NumpyReader(Reader):
    def __init__(self, name: str, array: np.ndarray) -> None:
        """A masked value is read as NaN, as in xarray, so a masked array's integers become floats."""
        is_masked = np.ma.is_masked(array) and array.dtype.kind in "biuf"
        super().__init__(name, array.shape, np.promote_types(array.dtype, "f4") if is_masked else array.dtype)
        self._array = array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        values = self._array[rows]
        if np.ma.is_masked(values):
            values = values.astype(self.dtype).filled(np.nan)  # type: ignore[attr-defined]
        return as_tensor(np.ascontiguousarray(values, self.dtype))

    def _moved(self, axis: int) -> Reader:
        return NumpyReader(self.name, np.moveaxis(self._array, axis, 0))


class Static(NumpyReader):
    """A field that does not run along the samples' axis, as an array of one row."""

    is_static = True

    def __init__(self, name: str, field: np.ndarray, own: Labels | None) -> None:
        super().__init__(name, np.asarray(field)[None])
        self.labels = own and own._replace(axes=("", *filter(None, own.axes)))

    def as_dtype(self, dtype: np.dtype) -> Reader:
        return Static(self.name, self._array[0, ...].astype(dtype), self.labels)


def of_xarray(data: Any, name: str, keys: Any, along: str | None, read: Callable[[Any, str], Reader]) -> dict[str, Any]:
    """Return readers for an open `xarray.Dataset`. `read` makes one of a `DataArray` and its name."""
    entries = {
        str(key): Entry(
            each.shape,
            tuple(map(str, each.dims)),
            key in data.data_vars and each.dtype.kind in "biufc",
            each.dims == (key,) and (each.dtype.kind == "M" or " since " in str(each.attrs.get("units"))),
        )
        for key, each in data.variables.items()
    }
    choice = choose_variables(name, keys, entries, along)
    found: dict[str, Reader] = {}
    coordinates = {key: coordinate(data[key].values, data[key].attrs) for key in data.dims if key in data.coords}
    bounds = {each.attrs["bounds"]: each.attrs for each in data.variables.values() if "bounds" in each.attrs}
    for key in choice.keys:
        array = data[key].transpose(choice.axis, ...) if choice.axis in data[key].dims[1:] else data[key]
        own = Labels(tuple(map(str, array.dims)), coordinates, units_of({**bounds.get(key, {}), **array.attrs}))
        if key in choice.static:
            found[key] = Static(f"{name}:{key}", array.values, own)
        elif array.dtype.kind in "MO" and key in coordinates and coordinates[key].units:  # xarray has decoded times
            found[key] = NumpyReader(f"{name}:{key}", coordinates[key].values)
            found[key].labels = own._replace(units=coordinates[key].units)
        else:
            found[key] = read(array, f"{name}:{key}")
            found[key].labels = own
    return found


class NpyFileReader(Reader):
    """Holds the path, so that no pickle copies the data."""

    def __init__(self, path: str) -> None:
        try:
            array = np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} can't be read as a .npy file of numbers: {error}") from None
        super().__init__(path, array.shape, array.dtype)
        self._path, self._layout = path, (array.shape, array.dtype, array.offset, array.strides)
        self._array: np.ndarray | None = None

    def _open(self) -> np.ndarray:
        """Map the file. NumPy's own mapping would hold a descriptor, and a program may have thousands of files."""
        array = self._array
        if array is None:
            array = self._map() if system.abilities().passes_descriptors else np.load(self._path, mmap_mode="r")
            if len(_mapped) < _MAX_MAPPED:
                self._array = _mapped[id(array)] = array
        return array

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self._open()[start:stop]

    def _map(self) -> np.ndarray:
        shape, dtype, offset, strides = self._layout
        size = offset + self.length * self.row_bytes
        with open(self._path, "rb") as file:
            if os.fstat(file.fileno()).st_size < size:
                raise OSError(f"{self._path} has been cut short since it was listed")
            array: np.ndarray = np.ndarray(
                shape, dtype, memory.Mapping(file.fileno(), size, shared=False).array(), offset, strides
            )
        array.flags.writeable = False
        return array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return as_tensor(np.ascontiguousarray(self._open()[rows], self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_array": None}


def npy_header(files: Any, key: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return a `.npy` file's shape, whether it is in Fortran's order, its dtype, and where its values begin."""
    with io.BytesIO(retrying(lambda: files.read(key, 0, _NPY_HEADER_BYTES))) as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        return *read_header(file), file.tell()


class NpyUrlReader(Reader):
    """A `.npy` file behind a URL, or in a zip file."""

    def __init__(self, files: Any, key: str = "", *, is_one_chunk: bool = False) -> None:
        self._files, self._key = files, key
        shape, self._fortran, self._stored, self._offset = npy_header(files, key)
        super().__init__(f"{files.name}:{key}" if key else files.name, shape, self._stored)
        self.grid = Grid(self.length, self.length) if self._fortran or is_one_chunk else self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        first, last = (0, self.length) if self._fortran else (start, stop)
        begin, end = (self._offset + row * self.row_bytes for row in (first, last))
        values = np.frombuffer(retrying(lambda: self._files.read(self._key, begin, end)), self._stored)
        values = values.reshape((last - first, *self.sample_shape), order="F" if self._fortran else "C")
        out[...] = values[start - first : stop - first]


class TorchReader(Reader):
    is_torch = True

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tensor.shape, np.dtype("u1"))
        self.row_bytes *= tensor.element_size()
        self.is_sparse = tensor.layout != torch.strided
        self._tensor = tensor.to_sparse(layout=torch.sparse_coo) if self.is_sparse else tensor

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return self._tensor.index_select(0, torch.from_numpy(rows).to(self._tensor.device))

    def _moved(self, axis: int) -> Reader:
        return super()._moved(axis) if self.is_sparse else TorchReader(self.name, self._tensor.movedim(axis, 0))

    def as_dtype(self, dtype: np.dtype) -> Reader:
        return TorchReader(self.name, self._tensor.to(as_tensor(np.empty(0, dtype)).dtype))


class SlicingReader(Reader):
    """Anything whose slices NumPy can read: Zarr, h5py, an xarray variable."""

    def __init__(self, name: str, array: Any, rows: int | None, axis: int = 0) -> None:
        shape = list(array.shape)
        super().__init__(name, shape and [shape.pop(axis), *shape], array.dtype)
        self._array, self._axis = array, axis
        self.grid = Grid(self.length, rows) if rows else self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        part = self._array[(*[slice(None)] * self._axis, slice(start, stop))]
        out[...] = np.moveaxis(np.asarray(part), self._axis, 0)

    def _moved(self, axis: int) -> Reader:
        chunks = getattr(self._array, "chunks", None)
        return SlicingReader(
            self.name, self._array, chunks[axis] if chunks and type(chunks[axis]) is int else None, axis
        )
