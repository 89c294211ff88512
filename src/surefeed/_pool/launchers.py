"""The ways to start workers on this machine, and the choice between them."""

import contextlib
import os
import sys
import types
import warnings
from typing import Any, NamedTuple, Protocol

from .. import _system
from .._batches.recipe import Recipe
from .._errors import FallbackWarning, warn
from .._shipping import blame, origins, parcel, settings
from .._shipping.arrival import Arrived
from .._shipping.parcel import Parcel
from .._shipping.steps import CannotShip
from .._wire import direct, references
from .._worker import loop, process
from .server import SINGLE_THREADED, ServerFailed, Waiting, server
from .worker import LocalWorker, Worker, start_fresh


class Launcher(Protocol):
    parcel: Parcel | None

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]: ...


class Method(NamedTuple):
    """How a loader's workers are started, and why."""

    name: str  # "fresh", "fork", "ray", "torch" or "none"
    reason: str


class Importer:
    def __init__(self, waiting: Waiting | None) -> None:
        self._waiting = waiting

    @property
    def baseline(self) -> Any:
        return server.baseline

    def load(self, modules: set[str]) -> None:
        try:
            server.load(modules, self._waiting)
        except ServerFailed as failure:
            raise CannotShip(str(failure)) from None


def pool_sizes(cores: float) -> dict[str, str]:
    """Environment variables for a worker that has this many cores to itself."""
    return SINGLE_THREADED | dict.fromkeys(settings.SHARED_POOLS, str(max(1, int(cores))))


class FreshLauncher:
    """Forks of the clean server. A replacement gets the dataset as it was when this was made."""

    def __init__(self, recipe: Recipe, workers: int, waiting: Waiting | None) -> None:
        self.parcel: Parcel | None = parcel.pack(recipe, Importer(waiting), workers)
        self._defaults = pool_sizes(_system.usable_cores() / (workers * _system.ranks_on_machine()))

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        packed = self.parcel
        assert packed
        modules = packed.packer.code.libraries
        return [*start_fresh(count, packed.descriptors, packed.wants_template, self._defaults, modules, waiting)]


class ForkLauncher:
    """Forks of the training process."""

    parcel: Parcel | None = None

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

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
                    loop.work(own, lambda: Arrived(self._recipe, []))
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


def fall_back(recipe: Recipe, fault: CannotShip) -> Method:
    """Choose what to do about a dataset that can't be shipped, and say so."""
    text = f"surefeed can't ship the dataset to fresh workers: {fault}."
    fragile = None
    with contextlib.suppress(Exception):
        fragile = blame.first(parcel.roots_of(recipe), blame.breaks_under_fork)
    if fragile or fault.needs_this_process:
        if fragile and fragile[0] not in text:
            text += f" Nor is a fork safe, because of {fragile[0]} ({blame.describe(fragile[1])})."
        warn(f"{text} Loading in the training process instead, with no workers.", FallbackWarning)
        return Method("none", str(fault))
    warn(
        f"{text} Forking the training process instead, as torch does, which can hang if it has threads. "
        'Pass multiprocessing_context="fork" to accept that without this warning.',
        FallbackWarning,
    )
    return Method("fork", str(fault))


def warm_up(dataset: Any) -> None:
    """Start the server in the background, on the libraries that the dataset plainly holds."""
    if _system.platform() == "windows":
        return
    things = [dataset, *list(direct.attributes_of(dataset).values())[:100]]
    names = {type(thing).__module__ for thing in things}
    with contextlib.suppress(OSError):  # the first epoch will say what is wrong
        server.prepare(sorted(name for name in names if name in sys.modules and not origins.is_own_name(name)))
