"""From what the user passes to readers, in the same nesting."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import torch

from . import readers, zarrs
from .readers import Reader


def _is(thing: Any, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_tree(change, part) for name, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(type(tree), "_make", type(tree))([map_tree(change, part) for part in tree])
    return change(tree)


def open_source(source: Any, name: str = "source") -> Any:
    """A reader, or dicts and tuples of readers."""
    if _is(source, "xarray", "Dataset"):
        firsts = {str(key): array.dims[:1] for key, array in source.data_vars.items()}
        if len(set(firsts.values())) > 1:
            raise ValueError(f"The variables of {name} have different first axes: {firsts}. Select or transpose them.")
        source = dict(source.data_vars)
    if _is(source, "zarr", "Group"):
        raise zarrs.refuse_group(name, zarrs.zarr_arrays(source))
    if _is(source, "h5py", "Group"):
        found: list[str] = []
        source.visititems(lambda path, node: found.append(path) if hasattr(node, "shape") else None)
        raise zarrs.refuse_group(f"{name} ({source.file.filename})", found)
    if isinstance(source, (Mapping, tuple, list)) and not _is(source, "scipy.sparse", "dok_matrix"):
        if not source:
            raise ValueError(f"{name} is empty: it must hold at least one array")
        if isinstance(source, Mapping):
            return {key: open_source(part, f"{name}[{key!r}]") for key, part in source.items()}
        parts = [open_source(part, f"{name}[{i}]") for i, part in enumerate(source)]
        return getattr(type(source), "_make", type(source))(parts)
    return _reader(source, name)


def _reader(source: Any, name: str) -> Reader:
    if isinstance(source, (str, bytes, os.PathLike)):
        return _from_address(os.fsdecode(source) if not hasattr(source, "protocol") else str(source))
    if isinstance(source, np.ndarray):
        return readers.NumpyReader(name, source)
    if isinstance(source, torch.Tensor):
        return readers.TorchReader(name, source)
    if _is(source, "zarr", "Array"):
        return _from_zarr(source, name)
    if _is(source, "tensorstore", "TensorStore"):
        return zarrs.TensorStoreReader(name, source)
    if _is(source, "h5py", "Dataset"):
        name = f"{source.file.filename}:{source.name}"
        return (
            readers.SlicingReader(name, source, source.chunks[0])
            if source.chunks
            else readers.ContiguousHdf5Reader(name, source)
        )
    if _is(source, "dask.array", "Array"):
        return readers.DaskReader(name, source)
    if _is(source, "xarray", "DataArray"):
        return _from_xarray(source, name)
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(source):
        return readers.ScipyReader(name, source)
    raise TypeError(
        f"{name} is a {type(source).__name__}, which ArrayDataset can't read. It takes a path or URL to Zarr or "
        ".npy; a Zarr, TensorStore, h5py, Dask, xarray, NumPy, torch or SciPy array; or a dict or tuple of these."
    )


def _from_address(address: str) -> Reader:
    scheme, separator, rest = address.partition("://")
    if separator and scheme.lower() != "file":
        address = f"{scheme.lower()}://{rest}"
        if urlsplit(address).path.lower().endswith(".npy"):
            return readers.NpyUrlReader(address, zarrs.require("fsspec", address, "'fsspec[http]'"))
        return zarrs.ZarrReader(address.rstrip("/"))
    path = os.path.abspath(os.path.expanduser(unquote(rest) if separator else address))
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no array at {path}: the path does not exist.")
    if os.path.basename(path) in ("zarr.json", ".zarray"):
        path = os.path.dirname(path)
    if os.path.isdir(path):
        return zarrs.ZarrReader(path)
    with open(path, "rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise ValueError(
                f"{path} is neither a .npy file nor a Zarr folder. Open it with its library, and pass the array."
            )
    return readers.NpyFileReader(path)


def _from_zarr(array: Any, name: str) -> Reader:
    if type(array.store).__name__ == "LocalStore":  # by address, workers can use the faster reader
        return zarrs.ZarrReader(os.path.abspath(os.path.join(array.store.root, array.path)))
    return readers.SlicingReader(name, array, array.chunks[0] if array.shape else None)


def _from_xarray(array: Any, name: str) -> Reader:
    if array.chunks is not None:
        return readers.DaskReader(name, array.data)
    if array.variable._in_memory or not array.dims:
        return readers.NumpyReader(name, array.values)
    return readers.SlicingReader(name, array.variable, array.encoding.get("preferred_chunks", {}).get(array.dims[0]))
