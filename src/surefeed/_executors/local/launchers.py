"""The ways to start workers on this machine."""

import contextlib
import os
import sys
import types
import warnings
from typing import Any

from surefeed._base import system
from surefeed._batches.spec import DatasetSpec
from surefeed._executors.handle import Waiting, Worker
from surefeed._executors.local.worker import LocalWorker, start_fresh
from surefeed._executors.server import server
from surefeed._executors.shipped import ServerImporter, ShippingLauncher, pool_sizes
from surefeed._introspection import origins
from surefeed._introspection.objects import attributes_of
from surefeed._pickling import references
from surefeed._shipping.arrival import Arrived
from surefeed._shipping.payload import pack
from surefeed._shipping.steps import CannotShip
from surefeed._transport.messages import Need, Unpacked
from surefeed._worker import loop, process
from surefeed._worker.link import Link


class FreshLauncher(ShippingLauncher):
    """Forks of the clean server."""

    def __init__(self, spec: DatasetSpec, workers: int, waiting: Waiting | None) -> None:
        super().__init__(pack(spec, ServerImporter(waiting), workers))
        self._defaults = pool_sizes(system.usable_cores() / (workers * system.ranks_on_machine()))

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        packed = self.payload

        modules = packed.packer.code.libraries
        return [*start_fresh(count, packed.descriptors, packed.wants_template, self._defaults, modules, waiting)]


class ForkLauncher:
    """Forks of the training process."""

    shares_memory, dataset_bytes = True, 0

    def synced_values(self) -> list[bytes]:
        return []

    def supplement(self, need: Need) -> Any:
        raise CannotShip("it was made after the worker was forked")

    def explain(self, unpacked: Unpacked) -> Exception:
        raise AssertionError("a fork unpacks nothing")

    def close(self) -> None:
        pass

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        _register_own_classes()
        process.flush_output()
        offsets = process.read_offsets()
        workers: list[Worker] = []
        try:
            for _ in range(count):
                workers.append(self._fork(offsets))
        except BaseException:
            for worker in workers:
                worker.finish(0)
            raise
        return workers

    def _fork(self, offsets: dict[int, int]) -> LocalWorker:
        worker = LocalWorker(own_child=True)
        worker.keep_theirs_in_child()
        with process.signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            filters = warnings.filters[1:]
            pid = os.fork()
            if pid == 0:
                try:
                    warnings.filters[:] = filters  # type: ignore[index]
                    ends = worker.theirs
                    own = ends._replace(channel=os.dup(ends.channel), answers=os.dup(ends.answers))
                    worker.become_theirs()
                    process.hold_lifeline(ends.lifeline)
                    process.leave_training_process(offsets)
                    loop.work(own, Link(), lambda: Arrived(self._spec, []))
                finally:
                    os._exit(1)
        worker.launched(pid)
        return worker


def _register_own_classes() -> None:
    """Give tokens to the classes that a forked worker could not name in a batch."""
    seen: set[int] = set()
    waiting: list[Any] = [object]
    kind: type
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                module = vars(kind).get("__module__")
                if isinstance(module, str) and (
                    "<" in kind.__qualname__ or module == "__main__" or module not in sys.modules
                ):
                    references.register(kind)
    for value in list(origins.namespace_of(sys.modules["__main__"]).values()):
        if type(value) is types.FunctionType and value.__module__ == "__main__":
            references.register(value)


def warm_up(dataset: Any) -> None:
    """Start the server in the background, on the libraries that the dataset plainly holds."""
    if system.platform() == "windows":
        return
    things = [dataset, *list(attributes_of(dataset).values())[:100]]
    names = {type(thing).__module__ for thing in things}
    with contextlib.suppress(OSError):  # the first epoch will say what is wrong
        server.prepare(sorted(name for name in names if name in sys.modules and not origins.is_own_name(name)))
