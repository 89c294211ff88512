"""The template: a single-threaded copy of the training process, made at an epoch's start.

Invariants:
- It runs none of the user's code, so each of its forks sees the dataset as it was at that moment.
- It forks workers, and the process that packs the dataset should fresh workers become necessary.
- It ends with its lifeline.
"""

import os
import select
from typing import NoReturn

from surefeed._base.memory import Descriptor
from surefeed._batches.spec import DatasetSpec
from surefeed._transport import record
from surefeed._transport.channel import Channel
from surefeed._transport.messages import Fork, Reply
from surefeed._worker import loop, packing, process, signals
from surefeed._worker.children import Children
from surefeed._worker.inheritance import Inheritance
from surefeed._worker.link import Link
from surefeed._worker.process import Ends
from surefeed._worker.sender import ForkChecks


class Template:
    def __init__(self, spec: DatasetSpec, inheritance: Inheritance, control: int) -> None:
        self._spec, self._inheritance = spec, inheritance
        self._control = Channel(control)

    def run(self, lifeline: int) -> NoReturn:
        signals.leave_signals()
        # first, as it swaps pipes for a moment, which a watcher would take for a cut
        self._inheritance.settle_template()
        process.hold_lifeline(lifeline)
        self._control.send(Reply(sorted(set(self._inheritance.connections.values()))))
        children, poller = Children(), select.poll()
        poller.register(self._control.fileno(), select.POLLIN)
        poller.register(children.woken.fd, select.POLLIN)
        while not self._control.closed:
            for fd, _ in poller.poll():
                if fd == children.woken.fd:
                    children.reap()
                    continue
                for message in self._control.receive():
                    self._fork(children, message)
        os._exit(0)

    def _fork(self, children: Children, request: Fork) -> None:
        owners = [Descriptor(self._control.descriptors.popleft(), inherited=True) for _ in Ends._fields]
        ends = Ends(*(owner.fd for owner in owners))
        notices = Channel(owners[-1].detach())
        try:
            children.watch_worker(children.fork(lambda: self._be(request, ends)), notices)
        except OSError as error:
            os.write(ends.record, f"Could not start a process: {error}\n".encode())

    def _be(self, request: Fork, ends: Ends) -> NoReturn:
        process.hold_lifeline(ends.lifeline)
        wire = self._inheritance.arm_tripwire(record.status_of(ends.record))
        if request.to_pack:
            packing.serve(self._spec, ends)
        link = Link()

        def settle() -> DatasetSpec:
            self._inheritance.settle_worker(link, ends.lifeline)
            return self._spec

        loop.work(ends, link, settle, ForkChecks(wire, self._inheritance.lost_threads))
