"""What launchers have in common whose workers are sent a copy of the dataset."""

import contextlib
from typing import Any, NamedTuple, Protocol

from surefeed._base.errors import Notices
from surefeed._batches.spec import DatasetSpec
from surefeed._executors.handle import Waiting
from surefeed._executors.server import SINGLE_THREADED, ServerFailed, server
from surefeed._shipping.payload import Summary, pack
from surefeed._shipping.process import settings
from surefeed._shipping.process.libraries import Baseline
from surefeed._shipping.steps import CannotShip
from surefeed._transport.messages import Need, Unpacked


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


class ShippingLauncher:
    def __init__(self, shipment: Shipment, notices: Notices) -> None:
        self.shipment, self._notices = shipment, notices
        self.dataset_bytes = shipment.summary.size
        self._late_libraries: list[str] = []  # those that only the workers have imported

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
