"""netCDF4: a variable is read through its file, as xarray decodes it."""

import os
import posixpath
from typing import Any

from surefeed._base.integrations import Integration, is_instance
from surefeed._data.arrays.containers import Container, open_variables


class Support(Integration):
    def array_reader(self, source: Any, name: str) -> Any:
        if not is_instance(source, "netCDF4", "Variable"):
            return None
        path, key = os.path.abspath(source.group().filepath()), posixpath.join(source.group().path, source.name)
        if not os.path.isfile(path):
            raise ValueError(f"{name} is a netCDF4 variable with no file on disk. Pass its values, variable[:].")
        return open_variables(Container("netcdf", path), [key], None)[key]
