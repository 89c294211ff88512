"""PyTorch's DataLoader, without the ways that it fails, and faster."""

import importlib
from typing import TYPE_CHECKING, Any

from surefeed import _integrations
from surefeed._base import integrations, processes
from surefeed._base.errors import FallbackWarning, LoaderWarning, WorkerDiedError

if TYPE_CHECKING:
    from surefeed._arrays.dataset import ArrayDataset
    from surefeed._arrays.sampler import ChunkSampler
    from surefeed._batches.collate import default_collate
    from surefeed._cli.install import install
    from surefeed._data.cached import cached
    from surefeed._data.per_worker import PerWorker
    from surefeed._data.shared_memory import SharedList
    from surefeed._epoch.stats import Stats
    from surefeed._executors.ray_cluster import RayCluster
    from surefeed._loader import DataLoader
    from surefeed._position.samplers import EvaluationSampler
    from surefeed._streams.mixture import Mixture
    from surefeed._streams.stream import ShardStream

__all__ = [
    "ArrayDataset",
    "ChunkSampler",
    "DataLoader",
    "EvaluationSampler",
    "FallbackWarning",
    "LoaderWarning",
    "Mixture",
    "PerWorker",
    "RayCluster",
    "ShardStream",
    "SharedList",
    "Stats",
    "WorkerDiedError",
    "cached",
    "default_collate",
    "install",
]

# These load on first use, so that the command line and Ray's actors never import torch.
_HOMES = {
    "ArrayDataset": "._arrays.dataset",
    "ChunkSampler": "._arrays.sampler",
    "DataLoader": "._loader",
    "EvaluationSampler": "._position.samplers",
    "Mixture": "._streams.mixture",
    "PerWorker": "._data.per_worker",
    "RayCluster": "._executors.ray_cluster",
    "ShardStream": "._streams.stream",
    "SharedList": "._data.shared_memory",
    "Stats": "._epoch.stats",
    "cached": "._data.cached",
    "default_collate": "._batches.collate",
    "install": "._cli.install",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


processes.register_handlers()
integrations.register(_integrations.TABLE)
