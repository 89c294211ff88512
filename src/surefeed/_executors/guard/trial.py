"""Try a worker's batches in one more worker, on the side."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from surefeed._batches import seeds
from surefeed._batches.kinds import fetcher_for
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import WorkerStatus
from surefeed._executors.guard.faults import Fault, look_at
from surefeed._executors.handle import Died, Launcher
from surefeed._executors.local.liveness import Liveness
from surefeed._executors.local.worker import LocalWorker
from surefeed._executors.pool import Pool
from surefeed._executors.protocol import Backlog
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.workers import encode_requests
from surefeed._transport.messages import BatchReady, Begin, Suspect, Unpacked

LOOK_SECONDS = 0.1


class _Borrowed:
    """A launcher that the trial's pool does not close."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def close(self) -> None:
        pass


class Trial:
    """Its results reach no one unless it is adopted."""

    def __init__(self, launcher: Launcher, backlog: Backlog, timer: StallTimer, parent: int | None = None) -> None:
        self._launcher, self._backlog, self._timer, self._parent = launcher, backlog, timer, parent
        self._pool = Pool(cast(Launcher, _Borrowed(launcher)), 1, timer.for_server())
        self._worker = cast(LocalWorker, self._pool.workers[0])
        self.messages: list[Any] = []

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close(0)

    def run(self, stall_seconds: float, is_moot: Callable[[], bool] = bool) -> Fault | None:
        """None if it has made every batch. Raises CannotShip. It counts as stalled once `is_moot`."""
        worker, backlog = self._worker, self._backlog
        worker.post(Begin(backlog.config, []))
        if worker.post_requests(encode_requests(backlog.requests)):
            self._pool.flush_later(0)
        owed, liveness, deadline = {request.number for request in backlog.requests}, Liveness(), math.inf
        while owed:
            messages = [message for _, message in self._pool.wait(LOOK_SECONDS)]
            for message in messages:
                if isinstance(message, Died):
                    return Fault.of_death(message.report)
                if isinstance(message, Suspect):
                    return Fault.of_error(message)
                if isinstance(message, Unpacked) and message.failure:
                    raise self._launcher.explain(message)
                if isinstance(message, BatchReady):
                    owed.discard(message.number)
                    if message.rare and message.rare.get("is_last"):
                        owed.clear()
                self.messages.append(message)
                deadline = time.perf_counter() + (self._timer.timeout or math.inf)
            if not messages:
                backlog.remind()
                limit = backlog.config.sample_timeout
                if limit and (samples := worker.activity().overdue(limit, backlog.config.batch_size)):
                    return Fault.of_overdue(samples)
                if stuck := look_at(worker, liveness, stall_seconds, self._parent):
                    return Fault.of_stuck(stuck, worker.activity())
                if is_moot() or time.perf_counter() > deadline:
                    return Fault.of_stuck("stalled", worker.activity())
        return None

    def adopt(self) -> LocalWorker:
        self._pool.release()
        return self._worker


def returns_here(spec: DatasetSpec, backlog: Backlog, seconds: float, is_moot: Callable[[], bool]) -> bool:
    """Whether the training process gets through the batches in time. A thread tries, so that a hang is survived."""

    def load() -> None:
        fetcher = fetcher_for(spec, WorkerStatus())
        fetcher.begin(backlog.config._replace(cursor=None, dataset_epoch=None, seed=None))
        for request in backlog.requests:
            fetcher.make(request)
        fetcher.close()

    thread, deadline = threading.Thread(target=load, daemon=True), time.perf_counter() + seconds
    with seeds.preserved():
        thread.start()
        while thread.is_alive() and time.perf_counter() < deadline:
            thread.join(LOOK_SECONDS)
            backlog.remind()
    return not thread.is_alive() and not is_moot()
