"""From what the user passes to readers, in the same nesting."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._data.arrays import readers, remote, zarrs
from surefeed._data.arrays.readers import Reader
from surefeed._data.arrays.zip_files import ZipFiles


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
    """A reader, or dicts and tuples of readers. `options` are fsspec's."""
    if isinstance(source, Reader):
        return source
    for library in integrations.loaded():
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
