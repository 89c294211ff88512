"""Changes to the dataset: bring those between epochs to persistent workers, and warn of those within an epoch."""

import operator
import types
from typing import Any

import numpy as np
from torch.utils.data import Subset

from surefeed._base.errors import Notices
from surefeed._batches import collate
from surefeed._batches.spec import DatasetSpec
from surefeed._introspection import origins, reach
from surefeed._introspection.bytecode import facts_of
from surefeed._introspection.objects import attributes_of, is_atom
from surefeed._introspection.records import GENERATORS, is_resource
from surefeed._introspection.snapshot import Snapshot, Steps, TooLarge
from surefeed._pickling.pickler import dumps

Patches = tuple[tuple[int, bytes], ...]
# Looking may take this long, or this share of the last epoch. New forks cost less than that; fresh workers, more.
_LOOK_SECONDS, _LOOK_SHARE, _FRESH_FACTOR = 0.03, 0.03, 100
_MOST_PATCH_BYTES = 16 << 20


class DatasetChanges:
    """Lives as long as its loader. It knows how the persistent workers' dataset differs from the original."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._patches: list[tuple[int, set[Steps], bytes]] = []
        self._number = 0
        self._seconds = _LOOK_SECONDS

    def allow_for(self, epoch_seconds: float, *, are_fresh: bool) -> None:
        seconds = max(_LOOK_SECONDS * (_FRESH_FACTOR if are_fresh else 1), _LOOK_SHARE * epoch_seconds)
        self._seconds = max(self._seconds, seconds)

    def _look(self, spec: DatasetSpec) -> Snapshot | None:
        try:
            return Snapshot(spec.roots(), self._seconds)
        except TooLarge:
            return None

    def note_same(self, spec: DatasetSpec) -> None:
        """The workers have the dataset as it is now."""
        self._snapshot = self._look(spec)

    def patches(self, spec: DatasetSpec, sent: Patches) -> Patches | None:
        """Return all that the workers' first copy lacks, or None if only new workers can have the dataset as it is.

        `sent` are the patches that the workers have been given since they were started.
        """
        earlier, self._snapshot = self._snapshot, self._look(spec)
        changed = self._snapshot.changes_since(earlier) if earlier and self._snapshot else None
        self._patches = self._patches if sent else []
        if changed is None or not _may_be_patched(spec, changed):
            return None
        if changed:
            try:
                patch = dumps(list(changed.items()), lend=True)
            except Exception:  # new workers need no pickle
                return None
            self._number += 1
            still_needed = [each for each in self._patches if not each[1] <= changed.keys()]
            self._patches = [*still_needed, (self._number, set(changed), patch)]
        patches = tuple((number, patch) for number, _, patch in self._patches)
        return patches if sum(len(patch) for _, patch in patches) <= _MOST_PATCH_BYTES else None


def _may_be_patched(spec: DatasetSpec, changed: dict[Steps, Any]) -> bool:
    """Say whether a copy of each new value would serve a worker as well as a new start."""
    if changed and spec.worker_init_fn:  # it would have to run again on what it has read, or on a stream
        names = {key for steps in changed for _, key in steps}
        if spec.kind == "stream" or not names.isdisjoint(reach.names_in_code(spec.worker_init_fn)):
            return False
    size = 0
    for _, part in reach.near({str(place): value for place, value in enumerate(changed.values())}):
        kind = type(part)
        is_loose_function = kind is types.FunctionType and "<" in part.__qualname__.rpartition(".")[2]
        if part is spec.dataset or is_loose_function or (is_resource(kind) and not issubclass(kind, GENERATORS)):
            return False
        size += part.nbytes if kind is np.ndarray or collate.is_ordinary(part) else 0
    is_code = any(type(value) is types.FunctionType or isinstance(value, type) for value in changed.values())
    return size <= _MOST_PATCH_BYTES and not is_code and all(len(steps) > 1 for steps in changed)


class ChangesWithinEpoch:
    """Notices that the loop sets one of the dataset's own attributes, which workers do not see until the next epoch."""

    def __init__(self, spec: DatasetSpec, notices: Notices) -> None:
        self._spec, self._notices = spec, notices
        self._path, dataset = "dataset", spec.dataset
        while type(dataset) is Subset:
            self._path, dataset = f"{self._path}.dataset", dataset.dataset
        self._dataset, self._attributes = dataset, attributes_of(dataset)
        self._seen = dict(self._attributes)

    def look(self) -> None:
        now, seen = self._attributes, self._seen
        if len(now) == len(seen) and all(map(operator.is_, now.values(), seen.values())):
            return
        self._seen = dict(now)
        for name, value in self._seen.items():
            before = seen[name] if name in seen else getattr(type(self._dataset), name, None)
            is_same = before is value or (is_atom(before) and is_atom(value) and before == value)
            if before is not None and not is_same and self._steers_samples(name):
                self._warn(f"{self._path}.{name}")

    def _steers_samples(self, name: str) -> bool:
        """Say whether loading reads the attribute and never sets it, as it would a cache or a counter."""
        reached = self._spec.reached
        if not origins.is_own_class(type(self._dataset)):
            return name in ("transform", "target_transform", "transforms")
        is_set = any(name in facts_of(function.__code__).stored_attributes for function in reached.loading_functions)
        return name in reached.loading_names and not is_set

    def _warn(self, path: str) -> None:
        self._notices.warn_once(
            "changed",
            f"{path} was changed within an epoch. Workers keep the dataset as it was at the epoch's start, so they "
            "see the change from the next iter() on. To steer them at once, keep the value in a shared tensor: set "
            f"{path} = torch.tensor(value).share_memory_() before the epoch, and then call {path}.fill_(value).",
        )
