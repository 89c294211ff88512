"""From a list of files, or a glob pattern, to the readers of each."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from surefeed._base import progress
from surefeed._data.arrays import labels, readers, remote, zarr_groups, zarrs
from surefeed._data.arrays.containers import Container, open_variables
from surefeed._data.arrays.labels import Entry
from surefeed._data.arrays.sources import from_address, is_address, open_source
from surefeed._data.arrays.zip_files import ZipFiles

Options = Mapping[str, Any] | None
_NETCDF_ENDINGS, _HDF5_ENDINGS = (".nc", ".nc4", ".cdf", ".netcdf"), (".h5", ".hdf5", ".hdf", ".he5", ".mat")
_HDF5_STARTS = (0, 512, 1024, 2048)  # after a block of the user's, as MATLAB writes


def _natural(path: str) -> tuple[list[Any], str]:
    """Puts 2 before 10."""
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
    for number, source in enumerate(progress.bar(sources, "surefeed: listing files", "file", delay=2)):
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
        chosen = labels.choose(name, keys, dict.fromkeys(present, Entry((1,), None, True)), along)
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
        return zarr_groups.open_variables(remote.RemoteFiles(address, options), None, keys, along)
    try:
        reader = from_address(address, options)
    except zarrs.IsGroup as group:
        inside = remote.RemoteFiles(address, options) if is_url else ZipFiles(address) if head else address
        return zarr_groups.open_variables(inside, group.arrays, keys, along)
    if keys is not None:
        raise ValueError(f"{remote.shown(address)} is one array, not a group: leave out variables=.")
    return reader


def _in_npz(zipped: ZipFiles, keys: Sequence[str] | None, along: str | None) -> dict[str, Any]:
    headers = {name[:-4]: readers.npy_header(zipped, name) for name in zipped.children() if name.endswith(".npy")}
    entries = {key: Entry(shape, None, dtype.kind in "biufc") for key, (shape, _, dtype, _) in headers.items()}
    chosen = labels.choose(zipped.name, keys, entries, along).keys
    return {
        key: readers.NpyUrlReader(zipped, f"{key}.npy", is_one_chunk=zipped.is_compressed(f"{key}.npy"))
        for key in chosen
    }
