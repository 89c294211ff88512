"""One file for each outside library, and the table through which the core finds them.

To support a library, add a row. If it needs code, add a file whose `Support` overrides methods of
`surefeed._base.integrations.Integration`. A file is imported only after its library has been.
"""

import functools
import importlib
from collections.abc import Callable

from surefeed._base.integrations import Integration, Library


@functools.cache
def _file(name: str) -> Callable[[], Integration]:
    """Return a function that imports one of this package's files, and gives its one `Support`."""
    return functools.cache(lambda: importlib.import_module(f"{__name__}.{name}").Support())


_NEVER_OWN = Library(never_own=True)

TABLE = {
    "absl": Library(_file("absl")),
    "accelerate": Library(_file("accelerate")),
    "albumentations": Library(_file("albumentations")),
    "cv2": Library(_file("opencv")),
    "dask": Library(_file("dask")),
    "datasets": Library(_file("datasets"), never_own=True),
    "duckdb": Library(_file("duckdb")),
    "fsspec": Library(_file("fsspec")),
    "gin": Library(_file("gin")),
    "h5py": Library(_file("h5py")),
    "lightning": Library(_file("lightning"), never_own=True),
    "lmdb": Library(_file("lmdb")),
    "matplotlib": Library(_file("matplotlib")),
    "monai": Library(_file("monai"), never_own=True),
    "mpmath": Library(_file("mpmath")),
    "netCDF4": Library(_file("netcdf4")),
    "numba": Library(_file("numba")),
    "numcodecs": Library(_file("zarr")),
    "pandas": Library(_file("pandas"), never_own=True),
    "PIL": Library(_file("pillow"), never_own=True),
    "pytorch_lightning": Library(_file("lightning"), never_own=True),
    "rdkit": Library(_file("rdkit")),
    "scipy": Library(_file("scipy"), never_own=True),
    "sklearn": Library(_file("sklearn")),
    "tensorstore": Library(_file("tensorstore"), crashes_in_fork=True),
    "timm": Library(_file("timm")),
    "tokenizers": Library(_file("tokenizers")),
    "torch_geometric": _NEVER_OWN,
    "torchaudio": _NEVER_OWN,
    "torchdata": Library(_file("torchdata")),
    "torchvision": Library(_file("torchvision"), never_own=True),
    "transformers": Library(_file("transformers"), never_own=True),
    "xarray": Library(_file("xarray")),
    "zarr": Library(_file("zarr")),
}
