"""h5py: read-only files are reopened in fresh workers, and datasets serve as arrays."""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from surefeed._base.integrations import Handle, Integration, is_instance
from surefeed._data.arrays.containers import hdf5_arrays
from surefeed._data.arrays.readers import Reader, SlicingReader, as_tensor
from surefeed._data.arrays.zarrs import refuse_group
from surefeed._shipping.data.files import FileIdentity, identify
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("h5py", "HLObject", reduce_h5py)]

    def array_reader(self, source: Any, name: str) -> Reader | None:
        if is_instance(source, "h5py", "Group"):
            raise refuse_group(f"{name} ({source.file.filename})", list(hdf5_arrays(source)))
        if not is_instance(source, "h5py", "Dataset"):
            return None
        name = f"{source.file.filename}:{source.name}"
        return SlicingReader(name, source, source.chunks[0]) if source.chunks else ContiguousHdf5Reader(name, source)


def reduce_h5py(node: Any, packer: Packing) -> Any:
    if not node.id.valid:
        raise Unshippable(node, "a closed HDF5 object")
    file = node.file
    if file.driver != "sec2" or node.name is None:
        raise Unshippable(node, f"an HDF5 object with no plain file and name (driver {file.driver})")
    identity = identify(file.id.get_vfd_handle(), file.filename, packer.sent.remote)
    if identity is None:
        raise Unshippable(node, "an HDF5 object whose file is no longer found")
    if file.mode != "r":
        raise Unshippable(node, 'in an HDF5 file that is open for writing; open it with mode "r"')
    packer.sent.note_reopening()
    _, slots, size, weight = file.id.get_access_plist().get_cache()
    options = {"swmr": file.swmr_mode, "rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": weight}
    access = file.id.get_access_plist()
    if hasattr(access, "get_file_locking"):
        locks, forgives = access.get_file_locking()
        options["locking"] = "best-effort" if locks and forgives else bool(locks)
    filters = [name for name in ("hdf5plugin",) if name in sys.modules]
    return _h5py, (identity, options, filters, None if isinstance(node, type(file)) else node.name)


def _h5py(identity: FileIdentity, options: dict[str, Any], filters: list[str], name: str | None) -> Any:
    for library in filters:
        importlib.import_module(library)
    file = importlib.import_module("h5py").File(identity.check(), "r", **options)
    return file if name is None else file[name]


class ContiguousHdf5Reader(Reader):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array

    def take(self, rows: np.ndarray) -> torch.Tensor:
        wanted, places = np.unique(rows, return_inverse=True)  # h5py takes rising indices only
        return as_tensor(np.ascontiguousarray(self._array[wanted][places], self.dtype))
