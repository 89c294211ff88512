"""How workers start. `choose` decides, with no I/O; `start_executor` acts on it."""

import contextlib
import sys
from typing import NamedTuple, cast

from surefeed._base import system
from surefeed._base.errors import FallbackWarning, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._executors import evidence
from surefeed._executors.evidence import Evidence
from surefeed._executors.guard.executor import GuardedExecutor
from surefeed._executors.guard.guard import Guard
from surefeed._executors.handle import Launcher
from surefeed._executors.in_process import InProcessExecutor
from surefeed._executors.local.forked import ForkLauncher
from surefeed._executors.local.fresh import FreshLauncher
from surefeed._executors.pool import naming_the_limit
from surefeed._executors.protocol import Executor, StartMethod
from surefeed._executors.ray.cluster import RayCluster
from surefeed._executors.server import server
from surefeed._executors.shipped import PackedHere, ShippingLauncher
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.start_state import StartState
from surefeed._executors.workers import WorkerExecutor
from surefeed._introspection import origins
from surefeed._introspection.objects import attributes_of
from surefeed._shipping.steps import CannotShip


class WorkerOptions(NamedTuple):
    num_workers: int
    context: str | None  # the name of `multiprocessing_context`
    cluster: RayCluster | None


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
    if options.context:
        return StartMethod("fresh", f'multiprocessing_context="{options.context}"')
    if not can.safe_fork:
        return StartMethod("fresh", "a fork is not safe on this system")
    if found.for_none:
        return StartMethod("none", f"{found.for_none} can be read by one process only")
    if found.for_fresh:
        return StartMethod("fresh", f"{found.for_fresh} does not survive a fork")
    return StartMethod("fork", "nothing speaks against a fork")


def without_shipping(fault: CannotShip, found: Evidence, can: system.Abilities) -> StartMethod:
    """What is left when fresh workers were chosen, and the dataset can't go to them."""
    if fault.needs_this_process or found.for_none or not can.safe_fork:
        return StartMethod("none", str(fault))
    return StartMethod("fork", f"the dataset can't be shipped: {fault}")


class _Start(NamedTuple):
    spec: DatasetSpec
    options: WorkerOptions
    found: Evidence
    state: StartState
    timer: StallTimer


def _evidence(spec: DatasetSpec, options: WorkerOptions) -> Evidence:
    return evidence.gather(spec) if options.num_workers and not options.cluster else Evidence()


def warm_up(spec: DatasetSpec, options: WorkerOptions) -> None:
    """If workers will be fresh, start the server in the background, on the libraries that the dataset plainly holds."""
    can = system.abilities()
    if can.passes_descriptors and choose(options, None, _evidence(spec, options), can).name in ("fresh", "ray"):
        things = [spec.dataset, *list(attributes_of(spec.dataset).values())[:100]]
        names = {type(thing).__module__ for thing in things}
        with contextlib.suppress(OSError):  # the first epoch will say what is wrong
            server.prepare(sorted(name for name in names if name in sys.modules and not origins.is_own_name(name)))


def start_executor(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    found, can = _evidence(spec, options), system.abilities()
    state.method = choose(options, state.learnt, found, can)
    if state.method.name == "none" and options.num_workers and not state.learnt:
        state.fall_back(f"{state.method.reason}. Open it in __iter__ or in worker_init_fn instead")
    try:
        with naming_the_limit():
            return _STARTERS[state.method.name](_Start(spec, options, found, state, timer))
    except CannotShip as fault:
        if options.cluster:
            raise RuntimeError(f"surefeed can't ship the dataset to the cluster: {fault}.") from None
        state.unshippable = CannotShip(str(fault), fault.needs_this_process)  # its traceback would keep the payload
    method, text = without_shipping(state.unshippable, found, can), "the dataset can't be shipped to fresh workers"
    if method.name == "none":
        state.fall_back(f"{text}: {method.reason}")
    elif options.context:
        advice = "Forking the training process instead. Leave multiprocessing_context out to accept that."
        warn(f"You asked for {options.context!r}, but {text}: {state.unshippable}. {advice}", FallbackWarning)
    state.learnt = method
    return start_executor(spec, options, state, timer)


def _in_process(start: _Start) -> Executor:
    return InProcessExecutor(start.spec)


def _forked(start: _Start) -> Executor:
    guarded, width = start.options.context != "fork", start.options.num_workers
    launcher = ForkLauncher(start.spec, guarded=guarded, shares_memory=start.found.shares_memory)
    if not guarded:
        return WorkerExecutor(launcher, width, start.timer.for_server())
    return GuardedExecutor(Guard(start.spec, launcher, width, start.found, start.state, start.timer))


def _fresh(start: _Start) -> Executor:
    width = start.options.num_workers
    packed = PackedHere(start.spec, width, start.timer.for_server())
    return _shipped(FreshLauncher(packed, width, start.state.notices), start)


def _on_ray(start: _Start) -> Executor:
    from surefeed._executors.ray.launcher import RayLauncher

    cluster, width, state = start.options.cluster, start.options.num_workers, start.state
    assert cluster
    launcher = RayLauncher(cluster, state.idle_actors, start.spec, width, state.notices, start.timer.for_server())
    return _shipped(launcher, start)


_STARTERS = {"none": _in_process, "fork": _forked, "fresh": _fresh, "ray": _on_ray}


def _shipped(launcher: ShippingLauncher, start: _Start) -> Executor:
    launcher.give_cautions(launcher.shipment.summary.cautions)
    executor = WorkerExecutor(cast(Launcher, launcher), start.options.num_workers, start.timer.for_server())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(executor.close, at_once=True)
        executor.await_first(start.timer)
        on_failure.pop_all()
    return executor
