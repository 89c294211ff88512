"""Start workers on a Ray cluster. A loader keeps its idle actors between epochs."""

import contextlib
import time
import weakref
from typing import Any

import ray

from surefeed._base.errors import Notices, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._executors.handle import Waiting, Worker
from surefeed._executors.ray.cluster import IdleActors, RayCluster, connect
from surefeed._executors.ray.relay import Relay
from surefeed._executors.ray.worker import Actor, RayWorker, WorkerStart
from surefeed._executors.server import server
from surefeed._executors.shipped import PackedHere, ShippingLauncher, pool_sizes

_PLACEMENT_SECONDS = 10.0  # with no actor placed and no room, after which the rest share cores
_all_idle: "weakref.WeakSet[IdleActors]" = weakref.WeakSet()


def _demand(options: dict[str, Any]) -> dict[str, float]:
    standard = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (standard | (options.get("resources") or {})).items() if amount}


def _room(resources: dict[str, float], demand: dict[str, float]) -> float:
    """How many workers fit."""
    return min((int(resources.get(name, 0) / amount + 1e-6) for name, amount in demand.items()), default=float("inf"))


def _free_room(demand: dict[str, float]) -> float:
    try:
        nodes = list(ray._private.state.available_resources_per_node().values())
    except Exception:  # a Ray client has only the totals
        nodes = [ray.available_resources()]
    return sum(_room(free, demand) for free in nodes)


def _has_lost_its_node(error: Exception) -> bool:
    is_gone = isinstance(error, ray.exceptions.RayActorError) and not getattr(error, "actor_init_failed", False)
    return is_gone and "node" in str(error).lower()


class RayLauncher(ShippingLauncher):
    def __init__(
        self,
        cluster: RayCluster,
        idle: IdleActors,
        spec: DatasetSpec,
        workers: int,
        notices: Notices,
        waiting: Waiting | None,
    ) -> None:
        packed = PackedHere(spec, workers, waiting, remote=True)
        super().__init__(packed, notices)
        connect(cluster)
        self._options, self._idle = cluster.actor_options, idle
        if not {"scheduling_strategy", "placement_group"} & self._options.keys():
            # Within a Tune trial, actors would else be put in the trial's placement group, which has no room for them.
            self._options = self._options | {"scheduling_strategy": "DEFAULT"}
        self._kind = ray.remote(Relay).options(**self._options)  # Ray checks the options here
        self._refuse_if_too_small(workers)
        _all_idle.add(idle)
        defaults = pool_sizes(self._options.get("num_cpus") or 1)
        self._start = WorkerStart(ray.put(packed.payload.contents()), defaults, packed.summary.libraries)

    def _refuse_if_too_small(self, workers: int) -> None:
        demand = _demand(self._options)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(_room(node, demand) for node in nodes)
        if room < workers:
            totals = {name: sum(node.get(name, 0) for node in nodes) for name in demand}
            raise RuntimeError(
                f"The Ray cluster is too small for num_workers={workers}: it has room for {room}. Each worker needs "
                f"{demand}, and its {len(nodes)} nodes have {totals}. Add nodes, lower num_workers, or ask for less "
                "with RayCluster(num_cpus=0.5)."
            )

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        actors = self._take_idle(count)
        new, demand = count - len(actors), _demand(self._options)
        shortfall = new - _free_room(demand) if new and "CPU" in demand else 0
        actors += [self._create(self._kind) for _ in range(new)]
        self._await_placement(actors, shortfall, waiting)
        return [RayWorker(actor, self._start, self._idle.actors.append) for actor in actors]

    def _create(self, kind: Any) -> Actor:
        return Actor(kind.remote(server.hash_seed), self._options)

    def _take_idle(self, count: int) -> list[Actor]:
        """Another loader's idle actors serve too: they hold the cores that new ones would wait for."""
        found: list[Actor] = []
        for idle in (self._idle, *_all_idle):
            for actor in [actor for actor in idle.actors if actor.options == self._options][: count - len(found)]:
                with contextlib.suppress(Exception):  # one of a Ray that has been shut down
                    idle.actors.remove(actor)
                    actor.located = actor.handle.locate.remote()
                    found.append(actor)
        return found

    def _await_placement(self, actors: list[Actor], shortfall: float, waiting: Waiting | None) -> None:
        """`shortfall` is the number of them for which no CPU was free."""
        pending, since, kind = set(range(len(actors))), time.monotonic(), self._kind
        while pending:
            references = {actors[number].located: number for number in pending}
            for reference in ray.wait(list(references), num_returns=len(references), timeout=0.25)[0]:
                actor, since = actors[references[reference]], time.monotonic()
                try:
                    actor.node, actor.pid = ray.get(reference)
                    pending.remove(references[reference])
                except ray.exceptions.RayError as error:
                    if actor.node:  # it was lost while it waited
                        actors[references[reference]] = self._create(kind)
                    elif _has_lost_its_node(error):  # its worker reports that, and it counts as a restart
                        pending.remove(references[reference])
                        actor.node = "unknown"
                    else:
                        raise RuntimeError(
                            "A worker's actor could not start on the Ray cluster. Every node needs the same "
                            f"Python, torch and surefeed as this machine. Ray says: {error}"
                        ) from None
            if waiting:
                waiting(
                    lambda: f"{len(pending)} wait for room on the Ray cluster; free now: {ray.available_resources()}"
                )
            if 0 < len(pending) <= shortfall and time.monotonic() - since > _PLACEMENT_SECONDS:
                shortfall = 0
                warn(
                    f"The Ray cluster has no free CPU for {len(pending)} of the workers, so they share cores with "
                    "what runs there. Add nodes, or lower num_workers."
                )
                kind = ray.remote(Relay).options(**self._options | {"num_cpus": 0})
                for number in pending:
                    ray.kill(actors[number].handle)
                    actors[number] = self._create(kind)
