"""One file for each outside library, and the table through which the core finds them.

To support a library, add a row. If it needs code, add a file whose `Support` overrides methods of
`surefeed._base.integrations.Integration`. A file is imported only after its library has been.
A row also vouches that the library's private state need not travel to fresh workers: see `audit`.
"""

from surefeed._base.integrations import Library

_NEVER_OWN = Library(never_own=True)

TABLE = {
    "absl": Library("absl"),
    "accelerate": Library("accelerate"),
    "cv2": Library("opencv"),
    "dask": Library("dask", breaks_under_fork=True),
    "datasets": Library("datasets", never_own=True),
    "duckdb": Library("duckdb"),
    "fsspec": Library("fsspec"),
    "gin": Library("gin"),
    "h5py": Library("h5py"),
    "jax": Library(breaks_under_fork=True),
    "jaxlib": Library(breaks_under_fork=True),
    "lightning": Library("lightning", never_own=True),
    "lmdb": Library("lmdb"),
    "matplotlib": Library("matplotlib"),
    "monai": _NEVER_OWN,
    "mpmath": Library("mpmath"),
    "numba": Library(),
    "numcodecs": Library("zarr"),
    "pandas": _NEVER_OWN,
    "PIL": Library("pillow", never_own=True),
    "polars": Library(breaks_under_fork=True),
    "pytorch_lightning": Library("lightning", never_own=True),
    "rdkit": Library("rdkit"),
    "scipy": Library("scipy", never_own=True),
    "sklearn": Library("sklearn"),
    "tensorstore": Library("tensorstore", breaks_under_fork=True),
    "tokenizers": Library("tokenizers"),
    "torch_geometric": _NEVER_OWN,
    "torchaudio": _NEVER_OWN,
    "torchdata": Library("torchdata"),
    "torchvision": _NEVER_OWN,
    "transformers": _NEVER_OWN,
    "xarray": Library("xarray"),
    "zarr": Library("zarr"),
}
