"""Fresh workers: send them a copy of the dataset, and check that the copy gives the same samples."""

import abc
import contextlib
import pickle
import select
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefeed._base import system
from surefeed._base.errors import CannotShip, Notices
from surefeed._base.memory import Descriptor
from surefeed._batches.spec import DatasetSpec, Key
from surefeed._executors.local import ForkLauncher
from surefeed._executors.protocol import Died, Launcher, Waiting, Worker
from surefeed._executors.server import SINGLE_THREADED, ServerFailed, server, start_fresh
from surefeed._executors.watch import Liveness, StallTimer, Stopwatch
from surefeed._executors.workers import Pool
from surefeed._fresh import settings
from surefeed._fresh.libraries import Baseline
from surefeed._fresh.payload import Summary, pack
from surefeed._objects.pickler import dumps
from surefeed._transport.messages import Check, Checked, Describe, Fork, Need, Pack, Reply, Unpacked
from surefeed._worker import checking, stream_reader
from surefeed._worker.checking import Parts

# What launchers have in common whose workers are sent a copy of the dataset.


def pool_sizes(cores: float) -> dict[str, str]:
    """Environment variables for a worker that has this many cores to itself."""
    return SINGLE_THREADED | dict.fromkeys(settings.SHARED_POOLS, str(max(1, int(cores))))


class ServerImporter:
    """Has the clean server import the libraries that a dump names."""

    def __init__(self, waiting: Waiting | None) -> None:
        self._waiting = waiting

    @property
    def baseline(self) -> Baseline:
        return server.baseline

    def load(self, modules: set[str]) -> None:
        try:
            server.load(modules, self._waiting)
        except ServerFailed as failure:
            raise CannotShip(str(failure)) from None


class Extra(NamedTuple):
    """A further payload, which lives as long as `owner`."""

    descriptors: list[int]
    cautions: list[str]
    owner: Any


class Shipment(Protocol):
    """A packed dataset, and whoever can add to it."""

    summary: Summary

    @property
    def descriptors(self) -> list[int]: ...

    def synced_values(self) -> list[bytes]: ...

    def supplement(self, need: Need) -> Extra: ...

    def explain(self, unpacked: Unpacked) -> CannotShip: ...

    def close(self) -> None: ...


class PackedHere:
    """Raises CannotShip."""

    def __init__(self, spec: DatasetSpec, workers: int, waiting: Waiting | None, *, remote: bool = False) -> None:
        self.payload = pack(spec, ServerImporter(waiting), workers, remote)
        self.summary = self.payload.summary(server.shares_string_hash)
        self.descriptors = self.payload.descriptors

    def synced_values(self) -> list[bytes]:
        return self.payload.synced_values()

    def supplement(self, need: Need) -> Extra:
        extra = self.payload.supplement(need)
        return Extra(extra.descriptors, extra.cautions, extra)

    def explain(self, unpacked: Unpacked) -> CannotShip:
        return self.payload.explain(unpacked)

    def close(self) -> None:
        """The payload's file goes with its last reference."""


class ShippingLauncher(abc.ABC):
    def __init__(self, shipment: Shipment, notices: Notices) -> None:
        self.shipment, self._notices = shipment, notices
        self.dataset_bytes = shipment.summary.size
        self._late_libraries: list[str] = []  # those that only the workers have imported

    @abc.abstractmethod
    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        """Start workers, and send each of them the shipment."""

    def check(self, spec: DatasetSpec, key: Key, timer: StallTimer, *, may_have_changed: bool) -> None:
        """Raise CannotShip if a fresh worker gives another sample than the training process.

        `may_have_changed` says that the loop has run since the dataset was in the state that has been packed.
        """
        is_local = isinstance(self, FreshLauncher)
        found = is_local and first_difference(spec, self, key, timer)
        if not is_local or (found and may_have_changed):
            with contextlib.closing(FreshLauncher(PackedHere(spec, 1, timer.for_server()), 1, self._notices)) as now:
                found = first_difference(spec, now, key, timer)
        if found:
            raise CannotShip(
                f"in a fresh process its first sample {found}, so it depends on something that is not copied, such "
                "as a library's setting or the order of a set. Set that up in worker_init_fn"
            )

    def give_cautions(self, cautions: list[str]) -> None:
        for text in cautions:
            self._notices.warn_once(text, text)

    def synced_values(self) -> list[bytes]:
        return self.shipment.synced_values()

    def supplement(self, need: Need) -> Extra:
        extra = self.shipment.supplement(need)
        self.give_cautions(extra.cautions)
        if need.kind == "libraries":
            self._late_libraries += list(need.subject)[:1]
        return extra

    def explain(self, unpacked: Unpacked) -> Exception:
        return self.shipment.explain(unpacked)

    def close(self) -> None:
        self.shipment.close()
        if self._late_libraries:
            with contextlib.suppress(OSError):  # this only saves time: the next workers are born with them
                server.prepare(self._late_libraries)


# Fresh workers: forks of the clean server, which are sent a copy of the dataset.


class FreshLauncher(ShippingLauncher):
    def __init__(self, shipment: Shipment, workers: int, notices: Notices) -> None:
        super().__init__(shipment, notices)
        self._defaults = pool_sizes(system.core_share() / workers)

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        summary, payload = self.shipment.summary, self.shipment.descriptors
        return [*start_fresh(count, payload, summary.wants_template, self._defaults, summary.libraries, waiting)]


# A dataset that is packed in a fork of the template, and so as it was at the epoch's start.

_LOOK_SECONDS = 0.1
_STALL_SECONDS = 10.0


class PackerFailed(Exception):
    """The fork that packs has crashed or got stuck."""


class PackedInFork:
    """Raises CannotShip or PackerFailed."""

    def __init__(self, launcher: ForkLauncher, workers: int, waiting: Waiting) -> None:
        self._waiting = waiting
        self._owners: list[Descriptor] = []
        self._process = launcher.fork(Fork(to_pack=True))
        self._template_pid = launcher.template.pid
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            ServerImporter(waiting).load(set())
            self.summary, self._owners = self._call(Pack(workers, server.shares_string_hash))
            on_failure.pop_all()
        self.descriptors = [owner.fd for owner in self._owners]

    def _call(self, request: Any) -> tuple[Any, list[Descriptor]]:
        channel, liveness, poller = self._process.channel, Liveness(), select.poll()
        channel.send(request)
        poller.register(channel.fileno(), select.POLLIN)
        while not channel.closed:
            if not poller.poll(_LOOK_SECONDS * 1000):
                self._waiting(lambda: "The dataset is being packed for fresh workers.")
                if liveness.look(self._process.pid or self._template_pid, None, _STALL_SECONDS):
                    break
            for message in channel.receive(wait=False):
                if isinstance(message, Describe):
                    importer = ServerImporter(self._waiting)
                    importer.load(message.modules)
                    known = importer.baseline.descriptions
                    channel.send(Reply({name: known[name] for name in known.keys() - message.known}))
                    liveness = Liveness()
                    continue
                owners = [Descriptor(channel.descriptors.popleft()) for _ in range(len(channel.descriptors))]
                if isinstance(message.value, CannotShip):
                    raise message.value
                return message.value, owners
        raise PackerFailed

    def synced_values(self) -> list[bytes]:
        return []

    def supplement(self, need: Need) -> Extra:
        try:
            cautions, owners = self._call(need)
        except PackerFailed:
            raise CannotShip("copying it fails in a fork of the training process") from None
        return Extra([owner.fd for owner in owners], cautions, owners)

    def explain(self, unpacked: Unpacked) -> CannotShip:
        try:
            self._call(unpacked)
        except CannotShip as refusal:
            return refusal
        except PackerFailed:
            pass
        return CannotShip("the dataset can't be unpickled in a worker")

    def close(self) -> None:
        self._process.finish(0)
        for owner in self._owners:
            owner.close()


def packed(spec: DatasetSpec, workers: int, forks: ForkLauncher | None, waiting: Waiting) -> Shipment:
    """Pack the dataset as it was at the epoch's start, which only the template knows if the epoch began with forks."""
    if forks:
        with contextlib.suppress(PackerFailed):  # packing runs libraries' code, which may fail in a fork too
            return PackedInFork(forks, workers, waiting)
    return PackedHere(spec, workers, waiting)


# Check fresh workers against the training process, whose hidden state they may lack in silence.
#
# One sample is loaded in a fresh process and here, under the same seeds. A part of it that differs counts only if
# each side agrees with itself, so that a time or a process's number is no difference.

_TOLERANCE = 1e-3  # between the two sides, as sums of floats depend on the number of threads
_LONGEST_SAMPLE_SECONDS = 5.0  # a slower one is left to the workers, unchecked


def _is_same(one: Any, other: Any, tolerance: float) -> bool:
    if type(one) is not type(other) or getattr(one, "shape", None) != getattr(other, "shape", None):
        return False
    if isinstance(one, float) or (isinstance(one, np.ndarray) and one.dtype.kind in "fc"):
        return bool(np.allclose(one, other, rtol=tolerance, atol=tolerance / 100, equal_nan=True))
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _differing(one: Parts, other: Parts, tolerance: float = 0) -> set[str]:
    paths = one.keys() | other.keys()
    return {path for path in paths if not _is_same(one.get(path, ...), other.get(path, ...), tolerance)}


def _in_fresh_process(launcher: Launcher, check: Check, timer: StallTimer) -> Parts | None:
    """Return None if the sample can't be checked. Raises CannotShip."""
    waiting, pool = timer.for_server(), Pool(launcher, 1, timer.for_server())
    try:
        if pool.workers[0].post(check):
            pool.flush_later(0)
        loading: Stopwatch | None = None
        while loading is None or loading.tick() < min(_LONGEST_SAMPLE_SECONDS, timer.timeout or np.inf):
            for _, message in pool.wait(timer.interval):
                if isinstance(message, Unpacked) and message.failure:
                    raise launcher.explain(message)
                if isinstance(message, Unpacked):
                    loading = Stopwatch()
                elif isinstance(message, (Died, Checked)):
                    return pickle.loads(message.parts) if isinstance(message, Checked) and message.parts else None
            if loading is None:
                waiting(lambda: pool.workers[0].report().stack)
        return None
    finally:
        pool.close(0)


def first_difference(spec: DatasetSpec, launcher: Launcher, key: Key, timer: StallTimer) -> str | None:
    """Return the part of a sample that fresh workers get wrong, if there is one. Raises CannotShip."""
    if any(stream_reader.queues(spec.reached)):  # what the check took from a queue would be lost to the epoch
        return None
    pickled = dumps(key, lend=True)
    there = _in_fresh_process(launcher, Check(pickled, runs_init=False), timer)
    if there is None:
        return None
    here = checking.load_parts(spec, key)
    if not (differing := _differing(there, here, _TOLERANCE)):
        return None
    there_again = _in_fresh_process(launcher, Check(pickled, runs_init=True), timer)
    if there_again is None:
        return None
    differing -= _differing(here, checking.load_parts(spec, key))
    differing -= _differing(there, there_again)
    if "error" in differing:
        return f"raises {there['error']}" if there["error"] else None
    return f"has another value in {min(differing)}" if differing and not here["error"] else None
