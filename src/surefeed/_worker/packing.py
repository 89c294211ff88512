"""A fork of the template that packs the dataset of the epoch's start, and then serves what workers ask for.

Packing runs libraries' code, which may fail in a fork as loading did. That costs only this process.
"""

import os
import signal
from typing import NoReturn

from surefeed._base import worker_context
from surefeed._batches.spec import DatasetSpec
from surefeed._shipping.payload import pack
from surefeed._shipping.process.libraries import Baseline
from surefeed._shipping.steps import CannotShip
from surefeed._transport import record
from surefeed._transport.channel import Channel
from surefeed._transport.messages import Describe, Need, Pack, Reply, Unpacked
from surefeed._worker.process import Ends


class _RemoteImporter:
    """Has the training process, which owns the clean server, import libraries there."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.baseline = Baseline()

    def load(self, modules: set[str]) -> None:
        self._channel.send(Describe(modules, set(self.baseline.descriptions)))
        self.baseline.descriptions.update(self._channel.receive_one().value)


def serve(spec: DatasetSpec, ends: Ends) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    record.write_stacks_to(ends.record)
    worker_context.enter(None)
    channel, payload = Channel(ends.channel), None
    importer = _RemoteImporter(channel)
    while request := channel.receive_one():
        try:
            if isinstance(request, Pack):
                importer.load(set())
                payload = pack(spec, importer, request.workers, may_change=False)
                channel.send(Reply(payload.summary(request.shares_secret)), payload.descriptors)
            elif payload and isinstance(request, Need):
                extra = payload.supplement(request)
                channel.send(Reply(extra.cautions), extra.descriptors)
            elif payload and isinstance(request, Unpacked):
                channel.send(Reply(payload.explain(request)))
        except CannotShip as refusal:
            channel.send(Reply(refusal))
    os._exit(0)
