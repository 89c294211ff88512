"""PyTorch's DataLoader, without the ways that it fails, and faster."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _fork
from ._errors import FallbackWarning, LoaderWarning, WorkerDiedError

if TYPE_CHECKING:
    from ._arrays.dataset import ArrayDataset
    from ._arrays.sampler import ChunkSampler
    from ._batches.collate import default_collate
    from ._loader import DataLoader
    from ._pool.cluster import RayCluster
    from ._tools.install import install

__all__ = [
    "ArrayDataset",
    "ChunkSampler",
    "DataLoader",
    "FallbackWarning",
    "LoaderWarning",
    "RayCluster",
    "WorkerDiedError",
    "default_collate",
    "install",
]

# These load on first use, so that the command line and Ray's actors never import torch.
_HOMES = {
    "ArrayDataset": "._arrays.dataset",
    "ChunkSampler": "._arrays.sampler",
    "DataLoader": "._loader",
    "RayCluster": "._pool.cluster",
    "default_collate": "._batches.collate",
    "install": "._tools.install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_fork.register_handlers()
