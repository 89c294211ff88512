"""A reader for each kind of array. Libraries are used only through the objects that they made."""

import io
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from surefeed._base import memory, system
from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.remote import RemoteFiles, retrying

_MAX_MAPPED = 16_384  # a quarter of what Linux allows a process
_mapped: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_NPY_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one

_VIRTUAL_CHUNK_BYTES = 1 << 20
_TORCH_CODES = frozenset(("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"))


class Reader:
    """One array. With a `grid` it goes through the cache; without, it has `take`."""

    grid: Grid | None = None
    attributes: Mapping[str, Any] = {}
    is_sparse = False

    def __init__(self, name: str, shape: Any, dtype: Any) -> None:
        if not len(shape):
            raise ValueError(f"{name} has no axis to index: its shape is ()")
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
        """The rows of each part that no window may leave."""
        return [self.length]

    def take(self, rows: np.ndarray) -> torch.Tensor:
        raise NotImplementedError

    def virtual_grid(self) -> Grid:
        return Grid(self.length, _VIRTUAL_CHUNK_BYTES // max(self.row_bytes, 1))


def _native(name: str, dtype: Any) -> np.dtype:
    if not isinstance(dtype, np.dtype) or not (dtype.str[1:] in _TORCH_CODES or dtype.name == "bfloat16"):
        raise TypeError(
            f"{name} has dtype {dtype}, which torch lacks. Convert it to numbers, or leave it out of the source."
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class NumpyReader(Reader):
    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return as_tensor(np.ascontiguousarray(self._array[rows], self.dtype))


class NpyFileReader(Reader):
    """Holds the path, so that no pickle copies the data."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._array: Any = None
        array = self._open()
        super().__init__(path, array.shape, array.dtype)
        self._layout = array.shape, array.dtype, array.offset, array.strides
        self._array = None  # NumPy's mapping holds a descriptor

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """For one file of many: its mapping holds no descriptor."""
        array = self._array
        if array is None:
            array = self._map() if system.abilities().passes_descriptors else np.load(self._path, mmap_mode="r")
            if system.abilities().passes_descriptors and len(_mapped) < _MAX_MAPPED:
                self._array = _mapped[id(array)] = array
        out[...] = array[start:stop]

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

    def _open(self) -> Any:
        if self._array is None:
            try:
                self._array = np.load(self._path, mmap_mode="r")
            except (ValueError, EOFError) as error:
                raise ValueError(f"{self._path} can't be read as a .npy file of numbers: {error}") from None
        return self._array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return as_tensor(np.ascontiguousarray(self._open()[rows], self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": None}


class NpyUrlReader(Reader):
    def __init__(self, files: RemoteFiles) -> None:
        self._files = files
        with io.BytesIO(retrying(lambda: files.read("", 0, _NPY_HEADER_BYTES))) as file:
            version = np.lib.format.read_magic(file)
            read_header = (
                np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            )
            shape, self._fortran, self._stored = read_header(file)
            self._offset = file.tell()
        super().__init__(files.name, shape, self._stored)
        self.grid = Grid(self.length, self.length) if self._fortran else self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        first, last = (0, self.length) if self._fortran else (start, stop)
        begin, end = (self._offset + row * self.row_bytes for row in (first, last))
        values = np.frombuffer(retrying(lambda: self._files.read("", begin, end)), self._stored)
        values = values.reshape((last - first, *self.sample_shape), order="F" if self._fortran else "C")
        out[...] = values[start - first : stop - first]


class TorchReader(Reader):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tensor.shape, np.dtype("u1"))
        self.row_bytes *= tensor.element_size()
        self.is_sparse = tensor.layout != torch.strided
        self._tensor = tensor.to_sparse(layout=torch.sparse_coo) if self.is_sparse else tensor

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return self._tensor.index_select(0, torch.from_numpy(rows).to(self._tensor.device))


class SlicingReader(Reader):
    """Anything whose slices NumPy can read: Zarr, h5py, an xarray variable."""

    def __init__(self, name: str, array: Any, rows: int | None) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array
        self.grid = Grid(self.length, rows) if rows else self.virtual_grid()

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = np.asarray(self._array[start:stop])
