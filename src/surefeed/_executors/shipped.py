"""What launchers have in common whose workers are sent a copy of the dataset."""

from surefeed._executors.handle import Waiting
from surefeed._executors.server import SINGLE_THREADED, ServerFailed, server
from surefeed._shipping.payload import Payload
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


class ShippingLauncher:
    def __init__(self, payload: Payload) -> None:
        self.payload = payload

    @property
    def shares_memory(self) -> bool:
        return self.payload.packer.sent.shares

    @property
    def dataset_bytes(self) -> int:
        return self.payload.size

    def synced_values(self) -> list[bytes]:
        return self.payload.synced_values()

    def supplement(self, need: Need) -> Payload:
        extra = self.payload.supplement(need.kind, need.subject)
        if need.kind == "libraries":
            server.prepare(list(need.subject)[:1])  # the next workers are born with it
        return extra

    def explain(self, unpacked: Unpacked) -> Exception:
        assert unpacked.failure
        return self.payload.explain(unpacked.failure.summary, unpacked.suspects)

    def close(self) -> None:
        """The payload's file goes with its last reference."""
