"""xarray: its arrays, decoded."""

from typing import Any

from surefeed._base.integrations import Integration, is_instance
from surefeed._data.arrays.readers import NumpyReader, SlicingReader
from surefeed._data.arrays.sources import open_source


class Support(Integration):
    def array_reader(self, source: Any, name: str) -> Any:
        if is_instance(source, "xarray", "Dataset"):
            firsts = {str(key): array.dims[:1] for key, array in source.data_vars.items()}
            if len(set(firsts.values())) > 1:
                raise ValueError(
                    f"The variables of {name} have different first axes: {firsts}. Select or transpose them."
                )
            return dict(source.data_vars)
        if not is_instance(source, "xarray", "DataArray"):
            return None
        if source.chunks is not None:
            return open_source(source.data, name)
        if source.variable._in_memory or not source.dims:
            return NumpyReader(name, source.values)
        return SlicingReader(name, source.variable, source.encoding.get("preferred_chunks", {}).get(source.dims[0]))
