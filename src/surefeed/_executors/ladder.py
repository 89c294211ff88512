"""How a loader's workers start. `choose` decides, with no I/O, and the `Ladder` makes the executor."""

import contextlib
import io
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from surefeed._base import system
from surefeed._base.errors import CannotShip, FallbackWarning, Notices, warn
from surefeed._batches import generators
from surefeed._batches.spec import DatasetSpec, Key
from surefeed._executors import evidence
from surefeed._executors.evidence import Evidence
from surefeed._executors.in_process import InProcessExecutor
from surefeed._executors.local import ForkLauncher
from surefeed._executors.protocol import Executor, Fault, IdleActors, Rung, StartMethod
from surefeed._executors.watch import Guarding, StallTimer
from surefeed._executors.workers import WorkerPool, naming_the_limit
from surefeed._objects import origins, reach
from surefeed._objects.parts import attributes_of
from surefeed._transport import logs
from surefeed._worker import stream_reader

if TYPE_CHECKING:
    from surefeed._executors.fresh import ShippingLauncher
    from surefeed._executors.ray_cluster import RayCluster

_log = logging.getLogger("surefeed")


class WorkerOptions(NamedTuple):
    num_workers: int
    context: str | None  # the name of `multiprocessing_context`
    cluster: "RayCluster | None"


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
        """Record how this epoch's workers start."""
        _log.debug("Workers start as %r: %s", *method)
        self.method = method

    def learn(self, method: StartMethod) -> None:
        """Record how workers must start in every epoch from now on."""
        self.method = self.learnt = method

    def note_checked(self) -> None:
        self.is_checked = True

    def note_unshippable(self, refusal: CannotShip) -> None:
        """Remember a copy of the error, because its traceback would keep the packed dataset in memory."""
        _log.debug("The dataset can't go to fresh workers: %s", refusal)
        self.unshippable = CannotShip(str(refusal), refusal.needs_this_process)

    def note_own(self, fault: Fault) -> None:
        """Record that fresh workers have had this fault too, so that it is no reason to leave forks again."""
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
        from surefeed._executors.server import server

        things = [spec.dataset, *list(attributes_of(spec.dataset).values())[:100]]
        names = {type(thing).__module__ for thing in things}
        with contextlib.suppress(OSError):  # the first epoch will say what is wrong
            server.prepare(sorted(name for name in names if name in sys.modules and not origins.is_own_name(name)))


# The rungs on which one copy of a dataset can be loaded, and the executor for each.
#
#     fork ──▶ a new fork ──▶ fresh workers ──▶ the training process
#
# The ladder starts executors and keeps what they are started from. `_epoch/faults.py` decides when to climb. Every
# rung but the last sees the dataset as it was when the ladder was made.

_RUNGS = {"fork": Rung.FORK, "fresh": Rung.FRESH, "ray": Rung.FRESH, "none": Rung.HERE}
_STALL_SECONDS = 5.0

# Gives a key whose batch has one sample, by which fresh workers are checked, or None if the epoch is empty.
OneKey = Callable[[], Key | None]


class Ladder:
    def __init__(
        self, spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer, limit: float | None
    ) -> None:
        """`limit` is `sample_timeout_seconds`, within which a stall must be noticed."""
        self._spec, self._options, self._state, self._timer = spec, options, state, timer
        self._shortest_limit = min(timer.timeout or math.inf, limit or math.inf)
        self._forks: ForkLauncher | None = None
        self._fresh: ShippingLauncher | None = None
        self._found = Evidence()
        self.rung = Rung.HERE
        self.is_guarded = False  # it has begun with forks, and may climb

    @property
    def shares_memory(self) -> bool:
        return self._found.shares_memory

    @property
    def lost_threads(self) -> bool:
        """Whether the fork has left behind a thread that is no known bystander."""
        lost = self._forks.guard.lost_threads if self._forks and self._forks.guard else None
        return bool(lost and (lost.named or lost.unnamed))

    @property
    def connections(self) -> list[str]:
        return self._forks.template.connections if self._forks else []

    @property
    def refusal(self) -> str:
        """The reason why the dataset can't go to fresh workers."""
        return str(self._state.unshippable or "")

    def held_lock(self) -> str | None:
        """Return the path of a lock of the dataset's that an ended worker may have taken with it."""
        return stream_reader.held_lock(self._spec.reached)

    def for_planned_rows(self) -> Executor:
        """Return the executor for an epoch that needs no workers."""
        self._state.start_as(StartMethod("none", "the rows are planned, and go straight to the GPU or lie there"))
        return InProcessExecutor(self._spec)

    def first(self, one_key: OneKey) -> Executor:
        """Return the executor with which an epoch starts."""
        options, state = self._options, self._state
        if options.num_workers:
            self._found = evidence.gather(self._spec, options.num_workers)
            self._spec.log_handlers = self._own_handlers()
        state.start_as(choose(options, state.learnt, self._found, system.abilities()))
        if state.method.name == "none" and options.num_workers and not state.learnt:
            state.fall_back(state.method.reason)
        self.is_guarded = state.method.name == "fork" and options.context != "fork"
        try:
            return self.open(_RUNGS[state.method.name], options.num_workers, one_key)
        except CannotShip as refusal:
            if options.cluster:
                raise RuntimeError(f"surefeed can't send the dataset to the cluster: {refusal}.") from None
        self._go_without_shipping()
        return self.first(one_key)

    def _go_without_shipping(self) -> None:
        """Choose forks or the training process, because the dataset can't go to the fresh workers that were chosen."""
        state, context, text = self._state, self._options.context, "the dataset can't be copied to fresh workers"
        assert state.unshippable
        if state.unshippable.needs_this_process or not system.abilities().safe_fork:
            state.fall_back(f"{text}: {self.refusal}")
            return
        if context:
            advice = "Forking the training process instead. Leave multiprocessing_context out to accept that."
            warn(f"You asked for {context!r}, but {text}: {self.refusal}. {advice}", FallbackWarning)
        state.learn(StartMethod("fork", f"the dataset can't be copied: {self.refusal}"))

    def _own_handlers(self) -> list[logs.PlacedHandler]:
        """Return the log handlers that the dataset holds, or whose stream it does."""
        held = {id(thing) for _, thing in self._spec.reached.objects}
        return logs.handlers_where(lambda handler: id(handler) in held or _writes_to_memory(handler, held))

    def open(self, rung: Rung, width: int, one_key: OneKey, *, may_be_stuck: bool = False) -> Executor:
        """Start workers on a rung. Those of any other have ended. Raises CannotShip."""
        self.rung = rung
        if rung != Rung.FRESH:
            self._drop_fresh()
        if rung == Rung.HERE:
            return InProcessExecutor(self._spec, may_be_stuck=may_be_stuck)
        with naming_the_limit():
            if rung == Rung.FORK:
                return self._forked(width)
            with self._remembering_refusal():
                return self._shipped(width, one_key)

    def _forked(self, width: int) -> Executor:
        if self._forks is None:
            guard = evidence.guard_for(self._spec, width) if self.is_guarded else None
            generators.find_in_libraries(self._spec.reached)
            self._forks = ForkLauncher(self._spec, guard)
        return WorkerPool(self._forks, width, self._timer, self._guarding())

    def _guarding(self) -> Guarding | None:
        if not self.is_guarded or not self._forks or not self._forks.guard:
            return None
        lost, state, limit = self._forks.guard.lost_threads, self._state, self._shortest_limit
        may_stall = lost.named or lost.unnamed >= torch.get_num_threads()  # fewer may all be OpenMP's
        seconds = min(_STALL_SECONDS, 0.6 * limit)
        return Guarding(lambda: seconds * state.stall_factor if may_stall else None, self._forks.template.pid)

    def can_ship(self) -> bool:
        """Pack the dataset for fresh workers, if that has not been done, and say whether it worked."""
        with contextlib.suppress(CannotShip), self._remembering_refusal():
            self._fresh_launcher()
        return self._state.unshippable is None

    @contextlib.contextmanager
    def _remembering_refusal(self) -> Iterator[None]:
        try:
            yield
        except CannotShip as refusal:  # passed on
            self._state.note_unshippable(refusal)
            self._drop_fresh()
            raise

    def _fresh_launcher(self) -> "ShippingLauncher":
        from surefeed._executors import fresh  # a job that forks never imports this

        options, state, waiting = self._options, self._state, self._timer.for_server()
        if state.unshippable and self._forks:
            raise CannotShip(self.refusal, state.unshippable.needs_this_process)
        if self._fresh is None and options.num_workers > 1 and (pipe := evidence.answering_pipe(self._spec)):
            raise CannotShip(f"{pipe} is a pipe, from which each worker would take the others' answers", True)
        if self._fresh is None and options.cluster:
            from surefeed._executors.ray_launcher import RayLauncher

            width = options.num_workers
            self._fresh = RayLauncher(options.cluster, state.idle_actors, self._spec, width, state.notices, waiting)
        elif self._fresh is None:
            payload = fresh.packed(self._spec, options.num_workers, self._forks, waiting)
            self._fresh = fresh.FreshLauncher(payload, options.num_workers, state.notices)
        return self._fresh

    def _shipped(self, width: int, one_key: OneKey) -> Executor:
        launcher = self._fresh_launcher()
        if not self._state.is_checked and (key := one_key()) is not None:
            launcher.check(self._spec, key, self._timer, may_have_changed=self._forks is not None)
            self._state.note_checked()
        launcher.give_cautions(launcher.payload.cautions)
        executor = WorkerPool(launcher, width, self._timer, self._guarding())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(executor.close, at_once=True)
            executor.await_first()
            on_failure.pop_all()
        return executor

    def settle(self, reason: str) -> None:
        """Start later epochs on this rung, as the fault that led to it has proved to be the fork's."""
        _log.debug("Starting workers as %s has cured the fault: %s", self.rung.name, reason)
        self.is_guarded = False
        if self.rung == Rung.HERE:
            self._state.fall_back(reason)
        else:
            self._state.learn(StartMethod("fresh", f"{reason}, and a fresh one did not"))

    def _drop_fresh(self) -> None:
        launcher, self._fresh = self._fresh, None
        if launcher:
            launcher.close()

    def close(self) -> None:
        self._drop_fresh()
        forks, self._forks = self._forks, None
        if forks:
            forks.close()


def _writes_to_memory(handler: logging.Handler, held: set[int]) -> bool:
    stream = vars(handler).get("stream")
    return isinstance(stream, io.StringIO) and id(stream) in held
