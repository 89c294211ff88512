"""What went wrong in a worker, and whether two workers had the same fault. No I/O happens here."""

from typing import Literal, NamedTuple

from surefeed._batches.status import WHOLE_BATCH, Activity, Stage
from surefeed._executors import reports
from surefeed._executors.handle import Report
from surefeed._executors.local.liveness import Liveness, Stuck
from surefeed._executors.local.worker import LocalWorker
from surefeed._transport.messages import Suspect
from surefeed._worker import signals, tripwire

What = Literal["crashed", "touched", "deadlocked", "stalled", "raised", "overdue"]


class Fault(NamedTuple):
    what: What
    held: list[tuple[int, int]]  # (request, place) of what it had in hand
    detail: str = ""  # how it died, or the kind of its error
    text: str = ""

    @classmethod
    def of_death(cls, report: Report) -> "Fault":
        if report.code == -tripwire.SIGNAL:
            return cls("touched", report.activity.held(), text="used a connection of the training process")
        return cls("crashed", report.activity.held(), str(report.code), reports.how_it_ended(report))

    @classmethod
    def of_error(cls, suspect: Suspect) -> "Fault":
        return cls("raised", [(suspect.number, WHOLE_BATCH)], suspect.kind, f"raised {suspect.summary:.200}")

    @classmethod
    def of_stuck(cls, what: Stuck, activity: Activity) -> "Fault":
        return cls(what, activity.held(), text=what)

    @classmethod
    def of_overdue(cls, samples: list[tuple[int, int]]) -> "Fault":
        return cls("overdue", samples, "overdue", "timed out")

    @property
    def may_be_chance(self) -> bool:
        """Then it is the fork's only if it comes again in a new fork."""
        return self.what in ("crashed", "raised", "overdue")

    @property
    def comes_late(self) -> bool:
        """A signal that a sample's thread sends is obeyed on the main thread, when that sample may have returned."""
        return self.what == "crashed" and self.detail in {str(-number) for number in signals.LEFT_TO_TRAINING}

    def is_like(self, other: "Fault") -> bool:
        return (self.what, self.detail) == (other.what, other.detail)

    def shares_sample_with(self, other: "Fault") -> bool:
        return not set(self.held).isdisjoint(other.held) or not (self.held or other.held)


def progress_of(activity: Activity) -> object:
    """Changes whenever a worker begins a sample or a stage."""
    return activity.stage, activity.task, activity.tried, sorted((each.task, each.place) for each in activity.samples)


def look_at(worker: LocalWorker, liveness: Liveness, stall_seconds: float, parent: int | None) -> Stuck | None:
    """For a worker that has work to do. Until it has started, its parent is looked at."""
    activity, pid = worker.activity(), worker.pid or parent
    if pid is None or activity.since_tried < 0 or (activity.stage == Stage.IDLE and not activity.samples):
        return None
    # With `concurrency`, the main thread only waits for the others.
    return liveness.look(pid, progress_of(activity), stall_seconds, but_main=activity.stage == Stage.IDLE)
