"""From what the user passes, such as an array, a path or a pattern, to readers."""

import asyncio
import functools
import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._arrays import readers, zarrs
from surefeed._arrays.containers import Container, open_variables
from surefeed._arrays.readers import Entry, Reader
from surefeed._base import errors, integrations
from surefeed._data import remote

# The members of a local zip file, read as the files behind a URL are: a zipped Zarr, or a `.npz` file.


@functools.lru_cache(maxsize=32)
def _opened_zip(path: str, _process: int, _stamp: int) -> zipfile.ZipFile:
    """Open a zip file once in each process, as a fork must not share its parent's place in the file."""
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} can't be read as a zip file: {error}") from None


class ZipFiles:
    __surefeed_opaque__ = True

    def __init__(self, path: str) -> None:
        self.name, self._stamp, self._root = path, os.stat(path).st_mtime_ns, ""
        tops = {name.partition("/")[:2] for name in self._file.namelist()}
        if len(tops) == 1 and (top := tops.pop())[1]:  # a folder was zipped, and not its contents
            self._root = "".join(top)

    @property
    def _file(self) -> zipfile.ZipFile:
        return _opened_zip(self.name, os.getpid(), self._stamp)

    def _member(self, key: str) -> zipfile.ZipInfo:
        try:
            return self._file.getinfo(self._root + key)
        except KeyError:
            raise FileNotFoundError(f"{self.name} has no {key}") from None

    def is_compressed(self, key: str) -> bool:
        return self._member(key).compress_type != zipfile.ZIP_STORED

    def read(self, key: str = "", start: int | None = None, end: int | None = None) -> bytes:
        member = self._member(key)
        start, end, _ = slice(start, end).indices(member.file_size)
        if self.is_compressed(key):
            with self._file.open(member) as file:
                return file.read(end)[start:]
        with open(self.name, "rb") as raw:  # zipfile would read all that lies before the start
            raw.seek(member.header_offset + 26)
            raw.seek(sum(struct.unpack("<HH", raw.read(4))) + start, os.SEEK_CUR)
            return raw.read(max(0, end - start))

    async def read_async(self, key: str, start: int | None, end: int | None) -> bytes:
        return await asyncio.to_thread(self.read, key, start, end)

    def children(self, key: str = "") -> list[str]:
        folder = self._root + f"{key.strip('/')}/".lstrip("/")
        inside = (name[len(folder) :].partition("/")[0] for name in self._file.namelist() if name.startswith(folder))
        return [name for name in dict.fromkeys(inside) if name]


# From what the user passes to readers, in the same nesting.


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_tree(change, part) for name, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(type(tree), "_make", type(tree))([map_tree(change, part) for part in tree])
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def is_address(source: Any) -> bool:
    return isinstance(source, (str, bytes, os.PathLike)) or hasattr(source, "protocol")


def open_source(source: Any, name: str = "source", options: Mapping[str, Any] | None = None) -> Any:
    """Return a reader, or dicts and tuples of readers. `options` are fsspec's."""
    if isinstance(source, Reader):
        return source
    for library in integrations.loaded_with_storage():
        if (found := library.array_reader(source, name)) is not None:
            return found if isinstance(found, Reader) else open_source(found, name)
    if isinstance(source, (Mapping, tuple, list)):
        if not source:
            raise ValueError(f"{name} is empty: it must hold at least one array")
        if isinstance(source, Mapping):
            return {key: open_source(part, f"{name}[{key!r}]", options) for key, part in source.items()}
        parts = [open_source(part, f"{name}[{i}]", options) for i, part in enumerate(source)]
        return getattr(type(source), "_make", type(source))(parts)
    if is_address(source):
        return from_address(remote.normalize(source), options)
    if isinstance(source, np.ndarray):
        return readers.NumpyReader(name, source)
    if isinstance(source, torch.Tensor):
        return readers.TorchReader(name, source)
    raise TypeError(
        f"{name} is a {type(source).__name__}, which ArrayDataset can't read. It takes a path or URL to Zarr or "
        ".npy; a Zarr, TensorStore, h5py, Dask, xarray, NumPy, torch or SciPy array; or a dict or tuple of these."
    )


def from_address(path: str, options: Mapping[str, Any] | None) -> Reader:
    if remote.is_url(path):
        if remote.without_query(path).lower().endswith(".npy"):
            return readers.NpyUrlReader(remote.RemoteFiles(path, options))
        return zarrs.decoded(zarrs.zarr_at(path, options))
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no array at {path}: the path does not exist.")
    if os.path.basename(path) in ("zarr.json", ".zarray"):
        path = os.path.dirname(path)
    if os.path.isdir(path):
        return zarrs.decoded(zarrs.ZarrReader(path))
    with open(path, "rb") as file:
        head = file.read(6)
        if head.startswith(b"PK") and not path.lower().endswith(".npz"):
            return zarrs.decoded(zarrs.ZarrReader(ZipFiles(path)))
        if head != b"\x93NUMPY":
            raise ValueError(
                f"{path} is neither a .npy file nor a Zarr folder. Open it with its library and pass the array, "
                "or pass it to ArrayDataset.concatenate."
            )
    return readers.NpyFileReader(path)


# From a list of files, or a glob pattern, to the readers of each.

Options = Mapping[str, Any] | None
_NETCDF_ENDINGS, _HDF5_ENDINGS = (".nc", ".nc4", ".cdf", ".netcdf"), (".h5", ".hdf5", ".hdf", ".he5", ".mat")
_HDF5_STARTS = (0, 512, 1024, 2048)  # after a block of the user's, as MATLAB writes


def _natural(path: str) -> tuple[list[Any], str]:
    """Return a sort key that puts 2 before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path))], path


def keys_of(variables: str | Iterable[str] | None) -> list[str] | None:
    keys = None if variables is None else [variables] if isinstance(variables, str) else list(variables)
    if keys is not None and not (keys and all(isinstance(key, str) for key in keys)):
        raise ValueError(f"variables must be a name or a list of names, not {variables!r:.80}")
    return keys


def open_each(sources: Any, keys: Sequence[str] | None, along: str | None, options: Options) -> list[Any]:
    """Return for each source a reader, or a dict of them."""
    if is_address(sources):
        sources = sorted(remote.matches(remote.normalize(sources), options), key=_natural)
    elif isinstance(sources, (set, frozenset)) or not hasattr(sources, "__len__"):  # such as Path.glob(), in no order
        sources = list(sources)
        if all(map(is_address, sources)):
            sources.sort(key=lambda source: _natural(remote.normalize(source)))
    if isinstance(sources, Mapping) or not len(sources):
        raise ValueError(f"sources must be a glob pattern, or a list of at least one file, not {sources!r:.80}")
    trees = []
    for number, source in enumerate(errors.progress_bar(sources, "surefeed: listing files", "file", delay=2)):
        name = remote.normalize(source) if is_address(source) else f"sources[{number}]"
        try:
            trees.append(_at(name, keys, along, options) if is_address(source) else _opened(source, name, keys, along))
        except (OSError, ValueError) as error:
            if (shown := remote.shown(name).rstrip("/")) in str(error):
                raise
            raise (OSError if isinstance(error, OSError) else ValueError)(f"Can't open {shown}: {error}") from error
    return trees


def _opened(source: Any, name: str, keys: Sequence[str] | None, along: str | None) -> Any:
    if hasattr(source, "data_vars"):
        return readers.of_xarray(source, name, keys, along, open_source)
    if keys is not None:
        present = [str(key) for key in getattr(source, "variables", source)] if hasattr(source, "keys") else []
        chosen = readers.choose_variables(name, keys, dict.fromkeys(present, Entry((1,), None, True)), along)
        source = {key: source[key] for key in chosen.keys}
    return open_source(source.detach().numpy() if isinstance(source, torch.Tensor) else source, name)


def _at(address: str, keys: Sequence[str] | None, along: str | None, options: Options) -> Any:
    is_url, ending = remote.is_url(address), os.path.splitext(remote.without_query(address))[1].lower()
    head = b""
    if not is_url and not os.path.isdir(address):
        with open(address, "rb") as file:
            head = file.read(_HDF5_STARTS[-1] + 8)
    is_netcdf = head.startswith(b"CDF") or ending in _NETCDF_ENDINGS
    is_hdf5 = any(head.startswith(b"\x89HDF\r\n\x1a\n", start) for start in _HDF5_STARTS)
    if head.startswith(b"MATLAB 5"):
        raise ValueError(f"{address} is a MATLAB file from before version 7.3. Load it with scipy.io.loadmat.")
    if is_netcdf or (is_hdf5 and not head.startswith((b"PK", b"\x93NUMPY"))) or ending in _HDF5_ENDINGS:
        place = remote.RemoteFiles(address, options) if is_url else address
        return open_variables(Container("netcdf" if is_netcdf else "hdf5", place), keys, along)
    if head.startswith(b"PK") and any(name.endswith(".npy") for name in ZipFiles(address).children()):
        return _in_npz(ZipFiles(address), keys, along)
    if is_url and ending != ".npy" and keys is not None:
        return zarrs.open_variables(remote.RemoteFiles(address, options), None, keys, along)
    try:
        reader = from_address(address, options)
    except zarrs.IsGroup as group:
        inside = remote.RemoteFiles(address, options) if is_url else ZipFiles(address) if head else address
        return zarrs.open_variables(inside, group.arrays, keys, along)
    if keys is not None:
        raise ValueError(f"{remote.shown(address)} is one array, not a group: leave out variables=.")
    return reader


def _in_npz(zipped: ZipFiles, keys: Sequence[str] | None, along: str | None) -> dict[str, Any]:
    headers = {name[:-4]: readers.npy_header(zipped, name) for name in zipped.children() if name.endswith(".npy")}
    entries = {key: Entry(shape, None, dtype.kind in "biufc") for key, (shape, _, dtype, _) in headers.items()}
    chosen = readers.choose_variables(zipped.name, keys, entries, along).keys
    return {
        key: readers.NpyUrlReader(zipped, f"{key}.npy", is_one_chunk=zipped.is_compressed(f"{key}.npy"))
        for key in chosen
    }
