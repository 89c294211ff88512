"""Zarr: registered codecs, and arrays that the user has opened."""

import os
from typing import Any

from surefeed._base.integrations import Integration, is_instance
from surefeed._data.arrays import conversions, zarrs
from surefeed._data.arrays.readers import Reader, SlicingReader
from surefeed._data.arrays.zarrs import refuse_group, zarr_arrays


class Support(Integration):
    whole_tables = ("numcodecs.registry:codec_registry",)

    def array_reader(self, source: Any, name: str) -> Reader | None:
        if is_instance(source, "zarr", "Group"):
            raise refuse_group(name, zarr_arrays(source))
        return _from_zarr(source, name) if is_instance(source, "zarr", "Array") else None


def _from_zarr(array: Any, name: str) -> Reader:
    if type(array.store).__name__ == "LocalStore":  # by address, workers can use the faster reader
        return zarrs.decoded(zarrs.ZarrReader(os.path.abspath(os.path.join(array.store.root, array.path))))
    reader = SlicingReader(name, array, array.chunks[0] if array.shape else None)
    return conversions.decoded(reader, zarrs.attributes_of(array))
