"""How workers start. `choose` decides, with no I/O; `start_executor` acts on it."""

import contextlib
from typing import NamedTuple, cast

from surefeed._base.errors import FallbackWarning, Notices, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._executors import evidence
from surefeed._executors.handle import Launcher
from surefeed._executors.in_process import InProcessExecutor
from surefeed._executors.local.launchers import ForkLauncher, FreshLauncher
from surefeed._executors.pool import naming_the_limit
from surefeed._executors.protocol import Executor, StartMethod
from surefeed._executors.ray.cluster import IdleActors, RayCluster
from surefeed._executors.server import server
from surefeed._executors.shipped import ShippingLauncher
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.workers import WorkerExecutor
from surefeed._introspection import reach
from surefeed._shipping.steps import CannotShip


class WorkerOptions(NamedTuple):
    num_workers: int
    context: str | None  # the name of `multiprocessing_context`
    cluster: RayCluster | None


class StartState:
    """What a loader keeps about its workers from one epoch to the next."""

    def __init__(self, notices: Notices) -> None:
        self.method = StartMethod("none", "no epoch has started")
        self.learnt: StartMethod | None = None  # once found necessary, it holds for every epoch
        self.idle_actors = IdleActors()
        self.notices = notices


def choose(options: WorkerOptions, learnt: StartMethod | None) -> StartMethod:
    if not options.num_workers:
        return StartMethod("none", "num_workers=0")
    if options.cluster:
        return StartMethod("ray", "cluster was given")
    if options.context == "fork":
        return StartMethod("fork", 'multiprocessing_context="fork"')
    return learnt or StartMethod("fresh", "forked from a clean server")


def start_executor(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    state.method = choose(options, state.learnt)
    try:
        with naming_the_limit():
            return _STARTERS[state.method.name](spec, options, state, timer)
    except CannotShip as fault:
        if options.cluster:
            raise RuntimeError(f"surefeed can't ship the dataset to the cluster: {fault}.") from None
        reason = CannotShip(str(fault), fault.needs_this_process)  # its traceback would keep the payload
    state.learnt = _fall_back(spec, reason)
    return start_executor(spec, options, state, timer)


def _in_process(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    return InProcessExecutor(spec)


def _forked(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    return WorkerExecutor(ForkLauncher(spec), options.num_workers, timer.for_server())


def _fresh(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    return _shipped(FreshLauncher(spec, options.num_workers, timer.for_server()), options, state, timer)


def _on_ray(spec: DatasetSpec, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    from surefeed._executors.ray.launcher import RayLauncher

    assert options.cluster
    launcher = RayLauncher(options.cluster, state.idle_actors, spec, options.num_workers, timer.for_server())
    return _shipped(launcher, options, state, timer)


_STARTERS = {"none": _in_process, "fork": _forked, "fresh": _fresh, "ray": _on_ray}


def _shipped(launcher: ShippingLauncher, options: WorkerOptions, state: StartState, timer: StallTimer) -> Executor:
    if text := launcher.payload.order_warning(server.shares_string_hash):
        state.notices.warn_once("order", text)
    executor = WorkerExecutor(cast(Launcher, launcher), options.num_workers, timer.for_server())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(executor.close, at_once=True)
        executor.await_first(timer)
        on_failure.pop_all()
    return executor


def _fall_back(spec: DatasetSpec, fault: CannotShip) -> StartMethod:
    """Choose what to do about a dataset that can't be shipped, and say so."""
    text = f"surefeed can't ship the dataset to fresh workers: {fault}."
    fragile = reach.first(spec.roots(), evidence.breaks_under_fork)
    if fragile or fault.needs_this_process:
        if fragile and fragile[0] not in text:
            text += f" Nor is a fork safe, because of {fragile[0]} ({reach.describe(fragile[1])})."
        warn(f"{text} Loading in the training process instead, with no workers.", FallbackWarning)
        return StartMethod("none", str(fault))
    warn(
        f"{text} Forking the training process instead, as torch does, which can hang if it has threads. "
        'Pass multiprocessing_context="fork" to accept that without this warning.',
        FallbackWarning,
    )
    return StartMethod("fork", str(fault))
