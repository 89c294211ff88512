"""Look at the workers now and then, for the faults that none of them can report: a deadlock, a stall, a slow sample."""

from collections.abc import Callable
from typing import NamedTuple

from surefeed._batches.spec import EpochConfig
from surefeed._batches.status import WHOLE_BATCH, Activity, Stage
from surefeed._executors.handle import Report, Worker
from surefeed._executors.local.liveness import Liveness
from surefeed._executors.local.worker import LocalWorker
from surefeed._executors.protocol import Fault, Sample
from surefeed._executors.stall_timer import Stopwatch


class Guarding(NamedTuple):
    """How workers are watched whose faults may lead up the ladder."""

    patience: Callable[[], float | None]  # for how long one may sit still, or None if no stall can be a fork's doing
    parent: int | None  # the process to look at until a worker has started


def _progress_of(activity: Activity) -> object:
    """Return a value that changes whenever a worker begins a sample or a stage."""
    return activity.stage, activity.task, activity.tried, sorted((each.task, each.place) for each in activity.samples)


class Watch:
    """Follows one worker. It reports each time that the worker gets stuck once."""

    def __init__(self, number: int, worker: Worker, guarding: Guarding | None) -> None:
        self._number, self._worker, self._guarding = number, worker, guarding
        self._liveness = Liveness()
        self._reported: object = None
        self._in_hand: dict[tuple[int, int, float], Stopwatch] = {}

    def look(self, config: EpochConfig) -> Fault | None:
        limit = config.options.sample_timeout_seconds
        if not limit and not self._guarding:
            return None
        activity = self._worker.activity()
        fault = self.stuck(activity, self._guarding.patience()) if self._guarding else None
        if fault and self._reported != _progress_of(activity):
            self._reported = _progress_of(activity)
            return fault
        overdue = self._overdue(activity, limit, config.batch_size) if limit else ()
        return Fault("overdue", self._number, overdue, Report(None, activity, "")) if overdue else None

    def stuck(self, activity: Activity, patience: float | None) -> Fault | None:
        worker = self._worker
        if not isinstance(worker, LocalWorker) or worker.has_unread():
            return None
        report, pid = Report(worker.pid, activity, ""), worker.pid or (self._guarding and self._guarding.parent)
        if not pid or activity.since_tried < 0 or (activity.stage == Stage.IDLE and not activity.samples):
            return None
        # With `concurrency`, the main thread only waits for the others.
        stuck = self._liveness.look(pid, _progress_of(activity), patience, but_main=activity.stage == Stage.IDLE)
        kind = "touched" if activity.touched else stuck
        return Fault(kind, self._number, tuple(activity.held()), report) if kind else None

    def _overdue(self, activity: Activity, limit: float, batch_size: int) -> tuple[Sample, ...]:
        """Return the samples that were seen in hand for too long. A call that loads a batch has that long for each."""
        loading = [(each.task, each.place, activity.tried) for each in activity.samples if activity.since_tried >= 0]
        self._in_hand = {key: self._in_hand.get(key) or Stopwatch() for key in loading}
        return tuple(
            (task, place)
            for (task, place, _), stopwatch in self._in_hand.items()
            if stopwatch.tick() > limit * (batch_size if place == WHOLE_BATCH else 1)
        )
