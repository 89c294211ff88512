"""Start workers on a Ray cluster, and speak to them through their actors."""

import collections
import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import ray

from surefeed._base import memory
from surefeed._base.errors import Notices, warn
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import Activity, Stage
from surefeed._executors.fresh import ServerImporter, ShippingLauncher, pool_sizes
from surefeed._executors.protocol import Died, IdleActors, Report, Waiting, Worker
from surefeed._executors.ray_cluster import RayCluster, connect
from surefeed._executors.ray_relay import Relay
from surefeed._executors.server import server
from surefeed._executors.workers import GRACE_SECONDS
from surefeed._fresh.payload import pack
from surefeed._transport.messages import BatchReady, Requests

# The training process's handle on a worker behind a Ray actor.

_REPLY_SECONDS = 2.0
_MOST_LISTENING = 8  # one reply carries every batch that is ready
_sessions = itertools.count()


class WorkerStart(NamedTuple):
    contents: Any  # a reference to the payload in the object store
    defaults: dict[str, str]
    modules: set[str]


class Actor:
    """Ray ends the actor when this is dropped, or when the program dies."""

    def __init__(self, handle: Any, options: dict[str, Any]) -> None:
        self.handle, self.options = handle, options
        self.located = handle.locate.remote()
        self.node, self.pid = "", 0


def _owned(message: Any) -> Any:
    """Copy a batch out of Ray's object store, which is read-only."""
    if type(message) is BatchReady and message.buffers:
        return message._replace(buffers=[np.array(buffer) for buffer in message.buffers])
    return message


class _Inbox:
    """Filled on Ray's own thread, which has fetched each reply by then."""

    def __init__(self) -> None:
        self.replies: collections.deque[Any] = collections.deque()
        self.woken, self._wake = memory.pipe()
        for end in (self.woken, self._wake):
            os.set_blocking(end.fd, False)

    def put(self, reply: Any) -> None:
        self.replies.append(reply)
        with contextlib.suppress(OSError):
            os.write(self._wake.fd, b"\0")

    def on_reply(self, future: Any) -> None:
        try:
            if reply := future.result():
                self.put((reply[0], [*map(_owned, reply[1])]))
        except BaseException as error:  # `read` reports it as the worker's death
            self.put(error)


class RayWorker:
    def __init__(self, actor: Actor, start: WorkerStart, give_back: Callable[[Actor], None]) -> None:
        self._actor, self._relay, self._give_back = actor, actor.handle, give_back
        self._session, self._inbox = next(_sessions), _Inbox()
        self._began = time.perf_counter()
        self._turn = self._next_reply = 0
        self._listening = self._owed = 0  # calls that wait for a reply, and batches that are to come
        self._early: dict[int, list[Any]] = {}
        self._stopping: Any = None
        self._lost = self._finished = False
        self._listen_to(self._relay.start.remote(self._session, start.contents, start.defaults, start.modules))
        self.post(None)

    def _listen_to(self, reference: Any) -> None:
        reference.future().add_done_callback(self._inbox.on_reply)

    def descriptors(self) -> list[int]:
        return [self._inbox.woken.fd]

    def post(self, message: Any) -> bool:
        wants_reply = self._listening <= min(self._owed, _MOST_LISTENING)
        if not self._finished:
            reference = self._relay.exchange.remote(self._session, self._turn, message, wants_reply)
            self._turn += 1
            if wants_reply:
                self._listening += 1
                self._listen_to(reference)
        return False

    def post_requests(self, requests: list[Any]) -> bool:
        self._owed += len(requests)
        return self.post(Requests(requests, []))

    def release_early(self) -> bool:
        return False

    def flush(self) -> bool:
        return False

    def rest(self) -> bool:
        return self.post("rest")

    def answer(self, payload: Any, refusal: str | None) -> None:
        self._listen_to(self._relay.answer.remote(self._session, payload.contents() if payload else None, refusal))

    def read(self, fd: int) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            os.read(fd, 1 << 16)
        messages, loss = [], None
        while self._inbox.replies:
            reply = self._inbox.replies.popleft()
            if isinstance(reply, BaseException):
                loss = reply
            else:
                self._early[reply[0]] = reply[1]
                self._listening -= 1
        while self._next_reply in self._early:
            messages += self._early.pop(self._next_reply)
            self._next_reply += 1
        self._owed -= sum(type(message) is BatchReady for message in messages)
        if messages and type(messages[-1]) is Died:
            return messages
        if loss is not None:
            self._lost = True
            remark = f"Ray says: {' '.join(str(loss).split())[-400:]}"
            return [*messages, Died(self._unknown()._replace(remark=remark, machine=self._actor.node))]
        while self._listening < max(1, min(self._owed, _MOST_LISTENING)):
            self.post(None)
        return messages

    def _unknown(self) -> Report:
        return Report(self._actor.pid, Activity(Stage.STARTING, 0, time.perf_counter() - self._began, []), "")

    def activity(self) -> Activity:
        with contextlib.suppress(ray.exceptions.RayError):  # `read` reports its loss
            if found := ray.get(self._relay.activity.remote(self._session), timeout=_REPLY_SECONDS):
                return cast(Activity, found)
        return self._unknown().activity

    def generators(self) -> bytes | None:
        found: bytes | None = ray.get(self._relay.generators.remote(self._session), timeout=30 * _REPLY_SECONDS)
        return found

    def report(self) -> Report:
        try:
            report = ray.get(self._relay.report.remote(self._session), timeout=_REPLY_SECONDS)
        except ray.exceptions.RayError:
            report = self._unknown()._replace(
                remark="Its actor does not answer: it is starting, or its node is cut off."
            )
        report = report or self._unknown()
        return report._replace(remark=f"It is on Ray node {self._actor.node[:12]}. {report.remark}".strip())  # type: ignore[no-any-return]

    def ask_to_stop(self) -> None:
        if not self._finished and self._stopping is None and not self._lost and ray.is_initialized():
            with contextlib.suppress(Exception):  # the actor may be of a Ray that has been shut down
                self._stopping = self._relay.stop.remote(self._session, GRACE_SECONDS)

    def interrupt(self) -> None:
        """Do nothing, as the actor interrupts its worker when the time to stop is up."""

    def kill(self, *, with_children: bool = False) -> None:
        self._inbox.put(RuntimeError("the loader was closed"))

    def finish(self, deadline: float) -> list[Any]:
        if self._finished:
            return []
        self.ask_to_stop()
        self._finished = True
        messages: list[Any] = []
        if ray.is_initialized():
            try:
                messages = ray.get(self._stopping, timeout=max(0, deadline - time.monotonic()) + _REPLY_SECONDS)
                self._give_back(self._actor)
            except Exception:  # an actor that does not stop in order is not used again
                with contextlib.suppress(Exception):  # nor can one be killed whose Ray has gone
                    ray.kill(self._relay)
        del self._actor, self._relay, self._stopping  # they would keep the actor alive
        return messages


# Start workers on a Ray cluster. A loader keeps its idle actors between epochs.

_PLACEMENT_SECONDS = 10.0  # with no actor placed and no room, after which the rest share cores
_all_idle: "weakref.WeakSet[IdleActors]" = weakref.WeakSet()


def _demand(options: dict[str, Any]) -> dict[str, float]:
    standard = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    return {name: amount for name, amount in (standard | (options.get("resources") or {})).items() if amount}


def _room(resources: dict[str, float], demand: dict[str, float]) -> float:
    """Return how many workers fit."""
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
        payload = pack(spec, ServerImporter(waiting), workers, remote=True)
        super().__init__(payload, notices)
        connect(cluster)
        self._options, self._idle = cluster.actor_options, idle
        if not {"scheduling_strategy", "placement_group"} & self._options.keys():
            # Within a Tune trial, actors would else be put in the trial's placement group, which has no room for them.
            self._options = self._options | {"scheduling_strategy": "DEFAULT"}
        self._kind = ray.remote(Relay).options(**self._options)  # Ray checks the options here
        self._refuse_if_too_small(workers)
        _all_idle.add(idle)
        defaults = pool_sizes(self._options.get("num_cpus") or 1)
        self._start = WorkerStart(ray.put(payload.contents()), defaults, payload.libraries)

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
        """Take idle actors, also another loader's, as those hold the cores that new ones would wait for."""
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
