"""One file for each outside library, and the table through which the core finds them.

To support a library, add a row. If it needs code, add a file whose `Support` overrides methods of
`surefeed._base.integrations.Integration`. A file is imported only after its library has been.
"""

from surefeed._base.integrations import Library

_THREADED = Library(breaks_under_fork=True)
_NEVER_OWN = Library(never_own=True)

TABLE = {
    "absl": Library("absl"),
    "accelerate": Library("accelerate"),
    "aiohttp": _THREADED,
    "cv2": Library("opencv"),
    "dask": Library("dask", breaks_under_fork=True, even_if_only_named=True),
    "datasets": Library("datasets", never_own=True),
    "distributed": _THREADED,
    "duckdb": Library("duckdb", breaks_under_fork=True, even_if_only_named=True),
    "_duckdb": _THREADED,
    "fsspec": Library("fsspec"),
    "fsspec.asyn": _THREADED,
    "gcsfs": _THREADED,
    "gin": Library("gin"),
    "grpc": _THREADED,
    "h5py": Library("h5py"),
    "jax": Library(breaks_under_fork=True, even_if_only_named=True),
    "jaxlib": _THREADED,
    "lightning": Library("lightning", never_own=True),
    "lmdb": Library("lmdb"),
    "matplotlib": Library("matplotlib"),
    "monai": _NEVER_OWN,
    "mpmath": Library("mpmath"),
    "numcodecs": Library("zarr"),
    "pandas": _NEVER_OWN,
    "PIL": Library("pillow", never_own=True),
    "polars": Library(breaks_under_fork=True, even_if_only_named=True),
    "psycopg": _THREADED,
    "psycopg2": _THREADED,
    "pymongo": _THREADED,
    "pytorch_lightning": Library("lightning", never_own=True),
    "ray": _THREADED,
    "rdkit": Library("rdkit"),
    "s3fs": _THREADED,
    "scipy": Library("scipy", never_own=True),
    "sklearn": Library("sklearn"),
    "tensorflow": _THREADED,
    "tensorstore": Library("tensorstore", breaks_under_fork=True, even_if_only_named=True),
    "tokenizers": Library("tokenizers"),
    "torch_geometric": _NEVER_OWN,
    "torchaudio": _NEVER_OWN,
    "torchvision": _NEVER_OWN,
    "transformers": _NEVER_OWN,
    "xarray": Library("xarray"),
    "zarr": Library("zarr", breaks_under_fork=True),
}
