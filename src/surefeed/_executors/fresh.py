"""Fresh workers: send them a copy of the dataset, and check that the copy gives the same samples."""

import abc
import contextlib
import math
import pickle
import select
from typing import Any, NamedTuple

from surefeed._base import system
from surefeed._base.errors import CannotShip, Notices
from surefeed._base.memory import Descriptor
from surefeed._batches.spec import DatasetSpec, Key
from surefeed._executors.local import ForkLauncher
from surefeed._executors.protocol import Fault, Launcher, News, Waiting, Worker
from surefeed._executors.server import SINGLE_THREADED, ServerFailed, server
from surefeed._executors.watch import IMPORT_GRACE_SECONDS, Liveness, StallTimer, Stopwatch
from surefeed._executors.workers import WorkerPool
from surefeed._fresh import settings
from surefeed._fresh.libraries import Baseline
from surefeed._fresh.payload import Payload, pack
from surefeed._objects.pickler import dumps
from surefeed._objects.samples import differences, name_of
from surefeed._transport.messages import Check, Checked, Describe, Fork, Need, Pack, Reply, Unpacked
from surefeed._worker import checking, stream_reader
from surefeed._worker.checking import Loaded

# What launchers have in common whose workers are sent a copy of the dataset.


def pool_sizes(cores: float) -> dict[str, str]:
    """Return environment variables for a worker that has this many cores to itself."""
    return SINGLE_THREADED | dict.fromkeys(settings.SHARED_POOLS, str(max(1, int(cores))))


class ServerImporter:
    """Has the clean server import the libraries that a dump names."""

    def __init__(self, waiting: Waiting | None) -> None:
        self._waiting = waiting

    @property
    def baseline(self) -> Baseline:
        return server.baseline

    @property
    def string_hash(self) -> int | None:
        return server.string_hash

    def load(self, modules: set[str]) -> None:
        try:
            server.load(modules, self._waiting)
        except ServerFailed as failure:
            raise CannotShip(str(failure)) from None


class ShippingLauncher(abc.ABC):
    def __init__(self, payload: "Payload | PackedInFork", notices: Notices) -> None:
        self.payload, self._notices = payload, notices
        self.dataset_bytes = payload.size
        self._late_libraries: list[str] = []  # those that only the workers have imported

    @abc.abstractmethod
    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        """Start workers, and send each of them the payload."""

    def check(self, spec: DatasetSpec, key: Key, timer: StallTimer, *, may_have_changed: bool) -> None:
        """Raise CannotShip if a fresh worker gives another sample than the training process.

        `may_have_changed` says that the loop has run since the dataset was in the state that has been packed.
        """
        is_local = isinstance(self, FreshLauncher)
        found = is_local and first_difference(spec, self, key, timer)
        if not is_local or (found and may_have_changed):
            payload = pack(spec, ServerImporter(timer.for_server()), 1)
            with contextlib.closing(FreshLauncher(payload, 1, self._notices)) as now:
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
        return self.payload.synced_values()

    def supplement(self, need: Need) -> "Payload | _Supplement":
        extra = self.payload.supplement(need)
        self.give_cautions(extra.cautions)
        if need.kind == "libraries":
            self._late_libraries += list(need.subject)[:1]
        return extra

    def explain(self, unpacked: Unpacked) -> Exception:
        return self.payload.explain(unpacked)

    def close(self) -> None:
        self.payload.close()
        if self._late_libraries:
            with contextlib.suppress(OSError):  # this only saves time: the next workers are born with them
                server.prepare(self._late_libraries)


# Fresh workers: forks of the clean server, which are sent a copy of the dataset.


class FreshLauncher(ShippingLauncher):
    def __init__(self, payload: "Payload | PackedInFork", workers: int, notices: Notices) -> None:
        super().__init__(payload, notices)
        self._defaults = pool_sizes(system.core_share() / workers)

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        payload, defaults = self.payload, self._defaults
        return [*server.start(count, payload.descriptors, defaults, payload.libraries, waiting)]


# A dataset that is packed in a fork of the template, and so as it was at the epoch's start.

_LOOK_SECONDS = 0.1
_STALL_SECONDS = 10.0


class PackerFailed(Exception):
    """The fork that packs has crashed or got stuck."""


class _Supplement(NamedTuple):
    descriptors: list[int]
    cautions: list[str]
    owners: list[Descriptor]  # they keep the descriptors open


class PackedInFork:
    """Stands for a `Payload` that the fork holds. Raises CannotShip or PackerFailed."""

    def __init__(self, launcher: ForkLauncher, workers: int, waiting: Waiting) -> None:
        self._waiting = waiting
        self._owners: list[Descriptor] = []
        self._process = launcher.fork(Fork(to_pack=True))
        self._template_pid = launcher.template.pid
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            ServerImporter(waiting).load(set())
            facts, self._owners = self._call(Pack(workers, server.string_hash))
            on_failure.pop_all()
        self.size, self.libraries, self.cautions = facts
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

    def supplement(self, need: Need) -> _Supplement:
        try:
            cautions, owners = self._call(need)
        except PackerFailed:
            raise CannotShip("copying it fails in a fork of the training process") from None
        return _Supplement([owner.fd for owner in owners], cautions, owners)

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


def packed(spec: DatasetSpec, workers: int, forks: ForkLauncher | None, waiting: Waiting) -> Payload | PackedInFork:
    """Pack the dataset as it was at the epoch's start, which only the template knows if the epoch began with forks."""
    if forks:
        with contextlib.suppress(PackerFailed):  # packing runs libraries' code, which may fail in a fork too
            return PackedInFork(forks, workers, waiting)
    return pack(spec, ServerImporter(waiting), workers)


# Check fresh workers against the training process, whose hidden state they may lack in silence.
#
# One sample is loaded in a fresh process and here, under the same seeds. A part of it that differs counts only if
# each side agrees with itself, so that a time or a process's number is no difference.

_TOLERANCE = 1e-3  # between the two sides, as sums of floats depend on the number of threads
_LONGEST_SAMPLE_SECONDS = 5.0  # a slower one is left to the workers, unchecked


def _in_fresh_process(launcher: Launcher, check: Check, timer: StallTimer) -> Loaded | None:
    """Return None if the sample can't be checked. Raises CannotShip."""
    pool = WorkerPool(launcher, 1, timer)
    try:
        pool.tell(0, check)
        pool.await_first(IMPORT_GRACE_SECONDS)
        loading = Stopwatch()
        while loading.tick() < min(_LONGEST_SAMPLE_SECONDS, timer.timeout or math.inf):
            for event in pool.wait(timer.interval):
                if isinstance(event, Fault):
                    return None
                if isinstance(event, News) and isinstance(event.message, Checked):
                    return pickle.loads(event.message.loaded) if event.message.loaded else None
        return None
    finally:
        pool.close(at_once=True)


def first_difference(spec: DatasetSpec, launcher: Launcher, key: Key, timer: StallTimer) -> str | None:
    """Return the part of a sample that fresh workers get wrong, if there is one. Raises CannotShip."""
    if any(stream_reader.queues(spec.reached)):  # what the check took from a queue would be lost to the epoch
        return None
    pickled = dumps(key, lend=True)
    there = _in_fresh_process(launcher, Check(pickled, runs_init=False), timer)
    if there is None:
        return None
    here = checking.load_one(spec, key)
    paths = differences(there.fields, here.fields, tolerance=_TOLERANCE)
    if not paths or here.error:
        return None
    there_again = _in_fresh_process(launcher, Check(pickled, runs_init=True), timer)
    if there_again is None or there_again.error != there.error:
        return None
    here_again = checking.load_one(spec, key)
    if there.error:
        return None if here_again.error else f"raises {there.error}"
    unsteady = {*differences(here.fields, here_again.fields), *differences(there.fields, there_again.fields)}
    steady = [path for path in paths if path not in unsteady]
    return f"has another value in {name_of(steady[0])}" if steady else None
