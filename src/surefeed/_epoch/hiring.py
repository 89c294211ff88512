"""Get an epoch its crew: fresh workers if at all possible, else the fallback."""

import time
from typing import Any

from .._pool.launchers import ForkLauncher, FreshLauncher, Launcher, Method, fall_back
from .._pool.pool import naming_the_limit
from .._pool.server import server
from .._pool.worker import Died
from .._shipping.steps import CannotShip
from .._transport.messages import Unpacked
from . import reports
from .crews import LocalCrew, WorkerCrew
from .history import History
from .patience import Patience
from .setup import Setup


def hire(setup: Setup, history: History, patience: Patience) -> tuple[WorkerCrew | LocalCrew, list[Any]]:
    """The crew, and the messages that it has sent so far."""
    cluster, recipe = setup.options.cluster, setup.recipe
    if not setup.num_workers:
        history.method = Method("none", "num_workers=0")
    elif cluster:
        history.method = Method("ray", "cluster was given")
    elif setup.asks_for_fork:
        history.method = Method("fork", 'multiprocessing_context="fork"')
    else:
        history.method = history.fallback or Method("fresh", "forked from a clean server")
    if history.method.name in ("fresh", "ray"):
        try:
            with naming_the_limit():
                return _ship(setup, history, patience)
        except CannotShip as fault:
            if cluster:
                raise RuntimeError(f"surefeed can't ship the dataset to the cluster: {fault}.") from None
            reason = CannotShip(str(fault), fault.needs_this_process)  # its traceback would keep the parcel
        history.method = history.fallback = fall_back(recipe, reason)
    if history.method.name == "fork":
        return WorkerCrew(ForkLauncher(recipe), setup.num_workers, patience.for_server()), []
    return LocalCrew(recipe), []


def _ship(setup: Setup, history: History, patience: Patience) -> tuple[WorkerCrew, list[Any]]:
    waiting = patience.for_server()
    launcher: Launcher
    if setup.options.cluster:
        from .._pool.ray_launcher import RayLauncher

        launcher = RayLauncher(setup.options.cluster, history.bench, setup.recipe, setup.num_workers, waiting)
    else:
        launcher = FreshLauncher(setup.recipe, setup.num_workers, waiting)
    parcel = launcher.parcel
    assert parcel
    if not history.tally.batches and (text := parcel.order_warning(server.shares_string_hash)):
        history.warn_once("order", text)
    crew = WorkerCrew(launcher, setup.num_workers, waiting)
    try:
        return crew, _await_first(crew, patience)
    except BaseException:
        crew.close(0)
        raise


def _await_first(crew: WorkerCrew, patience: Patience) -> list[Any]:
    """Wait until one worker has unpacked the dataset, so that the fallback comes before any batch."""
    since, seconds, events = time.perf_counter(), patience.first_wait, []

    def where() -> str:
        return "\n".join(reports.whereabouts(*each, lambda *_: "") for each in crew.reports([0]))

    while True:
        events += crew.wait(seconds)
        for _, message in events:
            if type(message) is Unpacked and message.failure:
                assert crew.pool.launcher.parcel
                raise crew.pool.launcher.parcel.explain(message.failure.summary, message.suspects)
        if any(type(message) in (Unpacked, Died) for _, message in events):
            return events
        seconds = patience.check(since, since, True, where)
