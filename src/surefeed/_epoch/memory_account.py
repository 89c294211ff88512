"""The private memory of an epoch's workers, and what to say when it grows."""

import itertools
from typing import Any

import numpy as np

from surefeed._base.errors import Notices
from surefeed._base.system import megabytes
from surefeed._batches.spec import BatchResult, DatasetSpec
from surefeed._config import LoaderConfig
from surefeed._introspection import reach
from surefeed._introspection.objects import CONTAINERS

_WARN_BYTES = 10**9
_MANY_OBJECTS = 10_000


def _objects_in(container: Any) -> int:
    """An estimate, from its first item."""
    if type(container) is dict:
        first = next(iter(container.values()))
    else:
        first = next(iter(container.flat if type(container) is np.ndarray else container))
    return len(container) * (1 + sum(1 for _ in itertools.islice(reach.walk({"": first}), 200)))


def likeliest_cause(spec: DatasetSpec) -> str | None:
    """The path of the container with the most Python objects."""
    sizes = [
        (_objects_in(thing), path)
        for path, thing in reach.near(spec.roots())
        if (type(thing) in CONTAINERS or (type(thing) is np.ndarray and thing.dtype.hasobject and thing.ndim))
        and len(thing)
    ]
    return max(sizes)[1] if sizes and max(sizes)[0] >= _MANY_OBJECTS else None


class MemoryAccount:
    def __init__(self, config: LoaderConfig, notices: Notices) -> None:
        self._config, self._notices = config, notices
        self._sizes: dict[int, int] = {}
        self._has_looked = False

    @property
    def largest(self) -> int:
        return max(self._sizes.values(), default=0)

    def note(self, worker: int, result: BatchResult) -> None:
        limit = self._config.options.max_worker_bytes
        self._sizes[worker] = 0 if result.is_last else result.private_bytes
        if limit is not None and result.private_bytes > limit and not result.is_last and not result.end:
            self._notices.warn_once(
                "irreplaceable",
                f"A worker has passed max_worker_bytes={limit}, and can't be replaced: it is within a stream that has "
                "no exact state. Give the dataset state_dict() and load_state_dict().",
            )
        if limit is None and not self._has_looked and (total := sum(self._sizes.values())) > _WARN_BYTES:
            self._has_looked = True
            if path := likeliest_cause(self._config.spec):
                self._notices.warn_once(
                    "memory",
                    f"The workers' private memory has grown to {megabytes(total)}, most likely because of {path}: each "
                    "worker gets a copy of the pages of the Python objects that it reads. Keep them in a "
                    "surefeed.SharedList, which all workers share, or set max_worker_bytes.",
                )
