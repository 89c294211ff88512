"""From what the user passes to readers, in the same nesting."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._data.arrays import readers, zarrs
from surefeed._data.arrays.readers import Reader


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_tree(change, part) for name, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(type(tree), "_make", type(tree))([map_tree(change, part) for part in tree])
    return change(tree)


def open_source(source: Any, name: str = "source") -> Any:
    """A reader, or dicts and tuples of readers."""
    for library in integrations.loaded():
        if (found := library.array_reader(source, name)) is not None:
            return found if isinstance(found, Reader) else open_source(found, name)
    if isinstance(source, (Mapping, tuple, list)):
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
