"""xarray: its arrays, decoded."""

from typing import Any

from surefeed._base.integrations import Integration, is_instance
from surefeed._data.arrays.labels import Labels, coordinate, units_of
from surefeed._data.arrays.readers import NumpyReader, SlicingReader
from surefeed._data.arrays.sources import open_source


class Support(Integration):
    def array_reader(self, source: Any, name: str) -> Any:
        if is_instance(source, "xarray", "Dataset"):
            firsts = {str(key): array.dims[:1] for key, array in source.data_vars.items() if array.dims}
            if len(set(firsts.values())) > 1:
                raise ValueError(
                    f"The variables of {name} have different first axes: {firsts}. Select or transpose them."
                )
            return {key: array for key, array in source.data_vars.items() if array.dims}
        if not is_instance(source, "xarray", "DataArray"):
            return None
        reader = self._values_of(source, name)
        axes = tuple(map(str, source.dims))
        found = {axis: coordinate(source[axis].values, source[axis].attrs) for axis in axes if axis in source.coords}
        reader.labels = Labels(axes, found, units_of(source.attrs))
        return reader

    def _values_of(self, source: Any, name: str) -> Any:
        if source.chunks is not None:
            return open_source(source.data, name)
        if source.variable._in_memory or not source.dims:
            return NumpyReader(name, source.values)
        return SlicingReader(name, source.variable, source.encoding.get("preferred_chunks", {}).get(source.dims[0]))
