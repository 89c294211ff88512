"""One class for each outside library, and the table through which the core finds them.

To support a library, add a row. If it needs code, add a class that overrides methods of
`surefeed._base.integrations.Integration`. A file is imported only after one of its libraries has been.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from surefeed._base.integrations import Integration, Library
from surefeed._base.processes import collector_paused


@functools.cache
def _support(file: str, name: str) -> Callable[[], Integration]:
    """Return a function that imports one of this package's files, and gives one instance of a class in it."""

    @functools.cache
    def support() -> Any:
        with collector_paused():
            return getattr(importlib.import_module(f"{__name__}.{file}"), name)()

    return support


_NEVER_OWN = Library(never_own=True)

TABLE = {
    "absl": Library(_support("others", "AbslSupport")),
    "accelerate": Library(_support("frameworks", "AccelerateSupport")),
    "albumentations": Library(_support("others", "AlbumentationsSupport")),
    "cv2": Library(_support("others", "OpenCVSupport")),
    "dask": Library(storage=_support("storage", "DaskSupport")),
    "datasets": Library(_support("datasets", "DatasetsSupport"), never_own=True),
    "duckdb": Library(storage=_support("storage", "DuckDBSupport")),
    "fsspec": Library(storage=_support("storage", "FsspecSupport")),
    "gin": Library(_support("others", "GinSupport")),
    "h5py": Library(storage=_support("storage", "H5pySupport")),
    "lightning": Library(_support("frameworks", "LightningSupport"), never_own=True),
    "lmdb": Library(storage=_support("storage", "LmdbSupport")),
    "matplotlib": Library(_support("others", "MatplotlibSupport")),
    "monai": Library(_support("others", "MonaiSupport"), never_own=True),
    "mpmath": Library(_support("others", "MpmathSupport")),
    "netCDF4": Library(storage=_support("storage", "NetCDF4Support")),
    "numba": Library(_support("others", "NumbaSupport")),
    "numcodecs": Library(storage=_support("storage", "ZarrSupport")),
    "pandas": Library(_support("pandas", "PandasSupport"), never_own=True),
    "PIL": Library(_support("pictures", "PillowSupport"), never_own=True),
    "pytorch_lightning": Library(_support("frameworks", "LightningSupport"), never_own=True),
    "rdkit": Library(_support("others", "RDKitSupport")),
    "scipy": Library(_support("others", "SciPySupport"), _support("storage", "SciPyArrays"), never_own=True),
    "sklearn": Library(_support("others", "SklearnSupport")),
    "tensorstore": Library(storage=_support("storage", "TensorStoreSupport"), crashes_in_fork=True),
    "timm": Library(_support("pictures", "TimmSupport")),
    "tokenizers": Library(_support("transformers", "TokenizersSupport")),
    "torch_geometric": _NEVER_OWN,
    "torchaudio": _NEVER_OWN,
    "torchdata": Library(_support("others", "TorchdataSupport")),
    "torchvision": Library(_support("pictures", "TorchvisionSupport"), never_own=True),
    "transformers": Library(_support("transformers", "TransformersSupport"), never_own=True),
    "xarray": Library(storage=_support("storage", "XarraySupport")),
    "zarr": Library(storage=_support("storage", "ZarrSupport")),
}
