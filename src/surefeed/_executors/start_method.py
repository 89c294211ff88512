"""On which rung a loader's workers start. `choose` decides, with no I/O, and the `Ladder` acts on it."""

import contextlib
import logging
import sys
from typing import NamedTuple

from surefeed._base import system
from surefeed._base.errors import FallbackWarning, Notices, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._executors import evidence
from surefeed._executors.evidence import Evidence
from surefeed._executors.protocol import Fault, StartMethod
from surefeed._executors.ray.cluster import IdleActors, RayCluster
from surefeed._executors.server import server
from surefeed._introspection import origins, reach
from surefeed._introspection.objects import attributes_of
from surefeed._shipping.steps import CannotShip

_log = logging.getLogger("surefeed")


class WorkerOptions(NamedTuple):
    num_workers: int
    context: str | None  # the name of `multiprocessing_context`
    cluster: RayCluster | None


class StartState:
    """What a loader learns about its workers, and keeps for its later epochs."""

    def __init__(self, notices: Notices) -> None:
        self.method = StartMethod("none", "no epoch has started")
        self.learnt: StartMethod | None = None  # once found necessary, it holds for every epoch
        self.unshippable: CannotShip | None = None
        self.is_checked = False  # fresh workers have been compared with the training process
        self.own_errors: set[str] = set()  # kinds that are known not to be the fork's doing
        self.stall_factor = 1  # it grows with each stall that proves to be the sample's own
        self.idle_actors = IdleActors()
        self.notices = notices

    def start_as(self, method: StartMethod) -> None:
        """This holds for one epoch."""
        _log.debug("Workers start as %r: %s", *method)
        self.method = method

    def learn(self, method: StartMethod) -> None:
        """This holds for every epoch from now on."""
        self.method = self.learnt = method

    def note_checked(self) -> None:
        self.is_checked = True

    def note_unshippable(self, refusal: CannotShip) -> None:
        """A copy is remembered, as the refusal's traceback would keep the packed dataset."""
        _log.debug("The dataset can't go to fresh workers: %s", refusal)
        self.unshippable = CannotShip(str(refusal), refusal.needs_this_process)

    def note_own(self, fault: Fault) -> None:
        """Fresh workers have had this fault too, so it is no reason to leave forks again."""
        self.own_errors.add(fault.detail)
        if fault.kind == "stalled":
            self.stall_factor *= 3

    def fall_back(self, reason: str) -> None:
        text = f"{reason[:1].upper()}{reason[1:]}" if reason.startswith(("the ", "a ")) else reason
        warn(f"{text}. Loading in the training process instead, with no workers.", FallbackWarning)
        self.learn(StartMethod("none", reason))


def choose(options: WorkerOptions, learnt: StartMethod | None, found: Evidence, can: system.Abilities) -> StartMethod:
    """`learnt` is what earlier epochs have shown to be necessary."""
    if not options.num_workers:
        return StartMethod("none", "num_workers=0")
    if options.cluster:
        return StartMethod("ray", "cluster was given")
    if options.context == "fork":
        return StartMethod("fork", 'multiprocessing_context="fork"')
    if learnt:
        return learnt
    if found.for_none:
        return StartMethod("none", found.for_none)
    if options.context:
        return StartMethod("fresh", f'multiprocessing_context="{options.context}"')
    if not can.safe_fork:
        return StartMethod("fresh", "a fork is not safe on this system")
    if found.for_fresh:
        return StartMethod("fresh", found.for_fresh)
    return StartMethod("fork", "nothing speaks against a fork")


def warm_up(spec: DatasetSpec, options: WorkerOptions) -> None:
    """If workers will be fresh, start the server in the background, on the libraries that the dataset plainly holds."""
    can = system.abilities()
    found = Evidence(evidence.crashes_in_fork(reach.near(spec.roots())) if options.num_workers else None)
    if can.passes_descriptors and choose(options, None, found, can).name in ("fresh", "ray"):
        things = [spec.dataset, *list(attributes_of(spec.dataset).values())[:100]]
        names = {type(thing).__module__ for thing in things}
        with contextlib.suppress(OSError):  # the first epoch will say what is wrong
            server.prepare(sorted(name for name in names if name in sys.modules and not origins.is_own_name(name)))
