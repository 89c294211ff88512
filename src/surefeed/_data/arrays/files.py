"""From a list of files, or a glob pattern, to the readers of each."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base import progress
from surefeed._data.arrays import remote, zarrs
from surefeed._data.arrays.containers import Container, choose, open_variables
from surefeed._data.arrays.readers import Reader
from surefeed._data.arrays.sources import from_address, is_address, open_source

Options = Mapping[str, Any] | None
_NETCDF_ENDINGS, _HDF5_ENDINGS = (".nc", ".nc4", ".cdf", ".netcdf"), (".h5", ".hdf5", ".hdf", ".he5")
_PACKING = ("scale_factor", "add_offset", "missing_value", "_FillValue")


def _natural(path: str) -> tuple[list[Any], str]:
    """Puts 2 before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path))], path


def _matches(source: Any, options: Options) -> list[str]:
    pattern = remote.normalize(source)
    if remote.is_url(pattern):
        found = (
            remote.RemoteFiles(pattern, options).matches()
            if glob.has_magic(remote.without_query(pattern))
            else [pattern]
        )
    else:
        found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not found:
        raise FileNotFoundError(f"No file matches {pattern}.")
    return sorted(found, key=_natural)


def open_each(sources: Any, variables: str | Iterable[str] | None, options: Options) -> list[Any]:
    """For each source a reader, or a dict of them."""
    if is_address(sources):
        sources = _matches(sources, options)
    elif isinstance(sources, (set, frozenset)) or not hasattr(sources, "__len__"):  # such as Path.glob(), in no order
        sources = list(sources)
        if all(map(is_address, sources)):
            sources.sort(key=lambda source: _natural(remote.normalize(source)))
    if isinstance(sources, Mapping) or not len(sources):
        raise ValueError(f"sources must be a glob pattern, or a list of at least one file, not {sources!r:.80}")
    keys = None if variables is None else [variables] if isinstance(variables, str) else list(variables)
    if keys is not None and not (keys and all(isinstance(key, str) for key in keys)):
        raise ValueError(f"variables must be a name or a list of names, not {variables!r:.80}")
    trees = []
    for number, source in enumerate(progress.bar(sources, "surefeed: listing files", "file", delay=2)):
        name = remote.normalize(source) if is_address(source) else f"sources[{number}]"
        try:
            tree = _at(name, keys, options) if is_address(source) else _opened(source, name, keys, options)
        except (OSError, ValueError) as error:
            if (shown := remote.without_query(name).rstrip("/")) in str(error):
                raise
            raise (OSError if isinstance(error, OSError) else ValueError)(f"Can't open {shown}: {error}") from error
        trees.append(tree[variables] if isinstance(variables, str) else tree)
    return trees


def _opened(source: Any, name: str, keys: Sequence[str] | None, options: Options) -> Any:
    if keys is not None:
        present = [str(key) for key in getattr(source, "variables", source)] if hasattr(source, "keys") else []
        source = {key: source[key] for key in choose(name, keys, present)}
    return open_source(source.detach().numpy() if isinstance(source, torch.Tensor) else source, name, options)


def _at(address: str, keys: Sequence[str] | None, options: Options) -> Any:
    is_url, ending = remote.is_url(address), os.path.splitext(remote.without_query(address))[1].lower()
    magic = b""
    if not is_url and not os.path.isdir(address):
        with open(address, "rb") as file:
            magic = file.read(6)
    is_netcdf = magic.startswith(b"CDF") or ending in _NETCDF_ENDINGS
    if is_netcdf or magic.startswith(b"\x89HDF") or ending in _HDF5_ENDINGS:
        place = remote.RemoteFiles(address, options) if is_url else address
        return open_variables(Container("netcdf" if is_netcdf else "hdf5", place), keys)
    if is_url and ending != ".npy":
        if keys is None:
            try:
                return from_address(address, options)
            except zarrs.IsGroup as group:
                keys = choose(remote.without_query(address), None, group.arrays)
        files = remote.RemoteFiles(address, options)
        return {key: _unpacked(zarrs.ZarrReader(files, key)) for key in keys}
    if os.path.isdir(address) and (present := zarrs.arrays_on_disk(address)) != ["."]:
        return {key: _unpacked(zarrs.ZarrReader(os.path.join(address, key))) for key in choose(address, keys, present)}
    if keys is not None:
        raise ValueError(f"{remote.without_query(address)} is one array, not a group: leave out variables=.")
    return from_address(address, options)


def _unpacked(reader: Reader) -> Reader:
    packing = {
        name: value for name in _PACKING if isinstance(value := reader.attributes.get(name), (int, float, np.number))
    }
    return _Unpacked(reader, packing) if packing.keys() - {"_FillValue"} else reader


class _Unpacked(Reader):
    """A variable of a Zarr group that is stored by the CF conventions, whose scale may differ from file to file."""

    def __init__(self, stored: Reader, packing: dict[str, Any]) -> None:
        self._stored, self._packing = stored, packing
        dtype = self._decode(np.zeros(1, stored.dtype)).dtype
        super().__init__(stored.name, (stored.length, *stored.sample_shape), dtype)
        self.grid, self.attributes = stored.grid, stored.attributes

    def _decode(self, values: np.ndarray) -> Any:
        xarray = remote.require("xarray", f"{self._stored.name}, which has a scale or missing values,")
        return xarray.decode_cf(xarray.Dataset({"values": ("place", values, dict(self._packing))}))["values"].values

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        self._stored.read(start, stop, values := np.empty(out.shape, self._stored.dtype))
        out[...] = self._decode(values.reshape(-1)).reshape(out.shape)
