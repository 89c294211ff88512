"""The script's other ranks, while the doctor examines the first one.

Under torchrun each rank has a doctor, and the last one tells the first which samples it has. Ranks that the script has
started itself, as Lightning does, have none: they are paused for the examination, and are then ended.
"""

import contextlib
import datetime
import itertools
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from surefeed._base import integrations, torch_internals
from surefeed._batches import seeds
from surefeed._batches.digests import digest_of
from surefeed._config import LoaderConfig
from surefeed._introspection.objects import length_of
from surefeed._order.samplers import innermost
from surefeed._tools.doctor import readings

_ARRIVAL_SECONDS = 60  # for another rank to come to the same point of the script
_KEYS, _STREAM_BATCHES, _SAMPLER_SECONDS = 2000, 4, 2.0


_MARKS = "surefeed/doctor/marks"


def _started_ranks() -> list[psutil.Process]:
    """Return the ranks that this process has started, with their own children."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.environ().get("LOCAL_RANK", "0") != "0":
                found += [child, *child.children(recursive=True)]
    return found


def _signal_all(processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)


class Ranks:
    """Make it at the moment when the script iterates a loader."""

    def __init__(self) -> None:
        self._rank, self.world = torch_internals.rank_and_world()
        self.is_first = os.environ.get("RANK", "0") == "0"
        self._started = _started_ranks()
        is_shared_out_later = any(framework.shares_out_later() for framework in integrations.loaded())
        # Whether this loader gives what its rank trains on, so that it can be compared with another rank's.
        self.are_comparable = self.world > 1 and not is_shared_out_later
        self.have_doctors = self.are_comparable and not self._started and "TORCHELASTIC_RUN_ID" in os.environ

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        _signal_all(self._started, psutil.Process.suspend)
        yield
        _signal_all(self._started, psutil.Process.resume)

    def end(self) -> None:
        """Call this last, as a launcher answers the end of its ranks by ending this one."""
        if self._started:
            _signal_all([*self._started, *_started_ranks()], psutil.Process.kill)

    # What the doctors tell each other.

    def publish(self, config: LoaderConfig) -> None:
        """The last rank is no tensor-parallel peer of the first, unless all are."""
        if self.have_doctors and self._rank == self.world - 1:
            torch_internals.default_store().set(_MARKS, pickle.dumps(_marks_of(config)))

    def shared_samples(self, config: LoaderConfig) -> str | None:
        """Return the fault if another rank trains on this one's samples."""
        if not self.are_comparable or getattr(innermost(config.index_sampler), "replacement", False):
            return None
        own, has_keys = _marks_of(config), config.spec.kind == "map"
        if self.have_doctors:
            store = torch_internals.default_store()
            store.wait([_MARKS], datetime.timedelta(seconds=_ARRIVAL_SECONDS))
            both = len(own & pickle.loads(store.get(_MARKS)))
            if both < (self.world if has_keys else _STREAM_BATCHES):  # so many may be padding
                return None
            what = "samples" if has_keys else "batches"
            found = f"Ranks 0 and {self.world - 1} both train on {both:,} of the {len(own):,} {what} compared"
        elif has_keys and len(own) == length_of(config.spec.dataset) and len(own) > self.world:
            found = f"Each of the {self.world} ranks trains on all {len(own):,} samples"
        else:
            return None
        cure = "a DistributedSampler with one seed on all ranks" if has_keys else "surefeed.ShardStream"
        return f"{found}. Unless they share one model, give each its own share, with {cure}."


def _marks_of(config: LoaderConfig) -> set[Any]:
    """Return what stands for this rank's samples: its first indices, or the digests of a stream's first batches."""
    with seeds.preserved():
        if config.spec.kind != "map":
            with readings.by_surefeed(readings.for_trial(config, num_workers=max(config.num_workers, 1))) as (start, _):
                return set(map(digest_of, itertools.islice(start(), _STREAM_BATCHES)))
        deadline = time.monotonic() + _SAMPLER_SECONDS
        keys = [
            *itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.islice(config.index_sampler, _KEYS))
        ]
        return set(map(seeds.key_bytes, itertools.chain(*keys) if config.spec.batched else keys))
