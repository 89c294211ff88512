"""What does or does not change between epochs: bring changes to persistent workers, and warn of repeats."""

import operator
import re
import types
from typing import Any

import numpy as np
from torch.utils.data import Subset

from surefeed._base.errors import Notices
from surefeed._base.seeds import GENERATORS
from surefeed._batches import collate
from surefeed._batches.spec import BatchResult, DatasetSpec, Patch
from surefeed._config import LoaderConfig
from surefeed._objects import origins, reach
from surefeed._objects.parts import attributes_of, is_atom, is_resource
from surefeed._objects.pickler import dumps
from surefeed._objects.reach import facts_of
from surefeed._objects.snapshot import LOOK_SECONDS, Snapshot, changed_settings, process_settings
from surefeed._position import samplers

# Changes to the dataset: bring those between epochs to persistent workers, and warn of those within an epoch.

Patches = tuple[Patch, ...]
_LOOK_SHARE = 0.04  # of the last epoch's time, which looking may take if that is more than `LOOK_SECONDS`
_MOST_PATCH_BYTES = 16 << 20


class DatasetChanges:
    """Lives as long as its loader. It knows how the persistent workers' dataset differs from the original."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._settings: dict[str, Any] = {}
        self._number = 0
        self._seconds = LOOK_SECONDS

    def note_epoch(self, seconds: float) -> None:
        self._seconds = max(self._seconds, _LOOK_SHARE * seconds)

    def note_same(self, spec: DatasetSpec) -> None:
        """Record the dataset as it is now, because new workers are about to get it."""
        self._snapshot = Snapshot(spec.roots(), self._seconds)
        spec.snapshot, self._settings = self._snapshot, process_settings()

    def patches(self, config: LoaderConfig, sent: Patches) -> Patches | None:
        """Return all that the workers' first copy lacks, or None if only new workers can have the dataset as it is.

        `sent` are the patches that the workers have been given since they were started.
        """
        spec, earlier, earlier_settings = config.spec, self._snapshot, self._settings
        self.note_same(spec)
        now = self._snapshot
        assert earlier and now
        changed = now.changes_since(earlier)
        settings = {} if config.options.cluster else changed_settings(earlier_settings, self._settings)
        if not changed and not settings:
            return sent
        if changed and (_needs_init_again(spec, changed) or now.shares_objects(changed)):
            return None
        values = {path: now.variable(path).value for path in changed if path in now and "." in path}
        try:
            pickled = dumps({path: value for path, value in values.items() if _can_be_sent(spec, value)}, lend=True)
        except Exception:  # a worker that needs one of them is replaced
            pickled = dumps({})
        self.note_same(spec)  # pickling an object may change what it refers to
        self._number += 1
        patch = Patch(self._number, {path: now.is_assigned_since(earlier, path) for path in changed}, pickled, settings)
        patches = (*(each for each in sent if each.settings or each.assigned.items() - patch.assigned.items()), patch)
        return patches if sum(len(each.values) for each in patches) <= _MOST_PATCH_BYTES else None


def _needs_init_again(spec: DatasetSpec, changed: list[str]) -> bool:
    """Say whether `worker_init_fn` may have built something from a variable that has changed."""
    if not spec.worker_init_fn:
        return False
    names = {name for path in changed for name in re.findall(r"\w+", path)[1:]}
    return spec.kind == "stream" or not names.isdisjoint(reach.names_in_code(spec.worker_init_fn))


def _can_be_sent(spec: DatasetSpec, value: Any) -> bool:
    """Say whether a copy of the value would serve a worker as well as a new start."""
    size = 0
    for _, part in reach.near({"": value}):
        kind = type(part)
        is_loose_function = kind is types.FunctionType and "<" in part.__qualname__.rpartition(".")[2]
        if part is spec.dataset or is_loose_function or (is_resource(kind) and not issubclass(kind, GENERATORS)):
            return False
        size += part.nbytes if kind is np.ndarray or collate.is_ordinary(part) else 0
    return size <= _MOST_PATCH_BYTES and type(value) is not types.FunctionType and not isinstance(value, type)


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


# Warnings about loaders whose epochs or ranks would give the same data as each other.


class EpochStarts:
    """Lives as long as its loader. It notices epochs that begin alike because new workers forget a stream's state."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._first: bytes | None = None
        self._moved = ""

    def note(self, result: BatchResult) -> None:
        """Compare the first batch of worker 0 with that of the epoch before."""
        if result.digests and result.cursor and result.cursor.batches == 1:
            if result.digests[0] == self._first and self._moved:
                self._notices.warn_once(
                    "afresh",
                    f"This stream begins each epoch with the same samples, because new workers take {self._moved} back "
                    "to where it is in the training process. If it should go on from epoch to epoch, set "
                    "persistent_workers=True, or give the stream the epoch's number from the training loop.",
                )
            self._first = result.digests[0]
        if result.conduct:
            self._moved = result.conduct.moved


def _may_be_sharded(dataset: Any, world_size: int) -> bool:
    """Say whether the program seems to have given each rank its own part."""
    indices = dataset.indices if isinstance(dataset, Subset) else ()
    is_share = len(indices) and abs(len(indices) * world_size - len(dataset.dataset)) < world_size
    return bool(is_share) or any(re.search("rank|shard", str(name), re.I) for name in attributes_of(dataset))


def advise_at_start(config: LoaderConfig, notices: Notices) -> None:
    if config.keyed and config.world_size > 1 and not _may_be_sharded(config.spec.dataset, config.world_size):
        notices.warn_once(
            "ranks",
            f"All {config.world_size} ranks get the same batches: shuffle=True with seed gives each of them one order "
            "of the whole dataset. Pass sampler=torch.utils.data.DistributedSampler(dataset) in place of shuffle=True.",
        )
    if config.options.seed is None and samplers.repeats_its_order(config.index_sampler):
        notices.warn_once(
            "set_epoch",
            "This DistributedSampler shuffles, but gives the same order in every epoch, because its set_epoch is never "
            "called. Call sampler.set_epoch(epoch) before each epoch, or give the loader seed=.",
        )
    if config.options.sample_timeout_seconds and not config.num_workers:
        notices.warn_once(
            "timeout", "sample_timeout_seconds has no effect with num_workers=0: there is no worker to replace."
        )
