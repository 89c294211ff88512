"""A dataset that is packed in a fork of the template, and so as it was at the epoch's start."""

import contextlib
import select
from typing import Any

from surefeed._base.memory import Descriptor
from surefeed._executors.handle import Waiting
from surefeed._executors.local.forked import ForkLauncher
from surefeed._executors.local.liveness import Liveness
from surefeed._executors.server import server
from surefeed._executors.shipped import Extra, ServerImporter
from surefeed._shipping.steps import CannotShip
from surefeed._transport.messages import Describe, Fork, Need, Pack, Reply, Unpacked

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
