"""The one interface between an epoch and whatever makes its batches.

To add a kind of executor, implement `Executor`, and add its starter to the table in `start_method`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._executors.handle import Report, Waiting
from surefeed._executors.local.liveness import Stuck
from surefeed._transport.messages import Advice, Suspect


class StartMethod(NamedTuple):
    """How a loader's workers are started, and why."""

    name: str  # "fresh", "fork", "ray", "torch" or "none"
    reason: str


class WorkerReady(NamedTuple):
    """It has the dataset."""

    worker: int


class WorkerDied(NamedTuple):
    worker: int
    report: Report


class WorkerSuspect(NamedTuple):
    """It is stuck, or has met an error, and the way that it was started may be to blame."""

    worker: int
    what: Stuck | Suspect


class WorkerOverdue(NamedTuple):
    """These samples have passed `sample_timeout_seconds`. Until it is replaced, nothing more comes from it."""

    worker: int
    samples: list[tuple[int, int]]
    report: Report


Trouble = WorkerDied | WorkerSuspect | WorkerOverdue
Event = BatchResult | WorkerReady | Trouble | Advice


class Backlog(NamedTuple):
    """What a worker has left to do, and so what a successor must be given."""

    config: EpochConfig
    requests: list[BatchRequest]
    later: list[BatchRequest]  # those that come after the ones to be tried
    needs_replay: bool  # it is within a stream that has no exact state
    name: Callable[[int, int], str]  # of the sample at a place in a request
    remind: Callable[[], None]  # call it now and then during a long wait; it may warn or raise


class NeedsTrainingProcess(Exception):
    """No kind of worker can load this dataset. The message says why, and what to change."""


class Executor(Protocol):
    """Its workers are numbered from 0 to `width`, and each makes its batches in the order asked for."""

    width: int

    @property
    def is_starting(self) -> bool:
        """Whether a worker does not have the dataset yet."""

    @property
    def is_waiting(self) -> bool:
        """Whether it sleeps in `wait`, where an interruption disturbs nothing."""

    @property
    def is_reusable(self) -> bool:
        """Whether it can serve another epoch."""

    @property
    def shares_memory(self) -> bool:
        """Whether the loop may steer the dataset while batches are made."""

    def depth(self, in_flight: int, prefetch_factor: int) -> int:
        """Batches for each worker to hold, where `concurrency` keeps `in_flight` busy. 0: make each when asked."""

    def begin(self, config: EpochConfig) -> None:
        """Start an epoch on the worker that it names."""

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        """Never blocks."""

    def wait(self, seconds: float) -> list[Event]:
        """What has happened, once something has or the time is up."""

    def open(self, result: BatchResult) -> Any:
        """Take the batch out of a result."""

    def report(self, worker: int) -> tuple[str, Report]:
        """What to call the worker, and where it is."""

    def cure(self, fault: Trouble, backlog: Backlog) -> bool:
        """True if the fault was the executor's own doing, and another worker has taken over the backlog.

        May raise NeedsTrainingProcess.
        """

    def replace(self, worker: int, waiting: Waiting) -> bytes | None:
        """Start another in this one's place, which needs `begin`. Returns the old one's generators, if it lived."""

    def grow(self, width: int, waiting: Waiting) -> None:
        """Start more workers, up to this many. Each needs `begin`."""

    def cpu_seconds(self) -> float:
        """What its workers on this machine have used so far."""

    def transport_bytes(self) -> int:
        """Shared memory that carries batches."""

    def dataset_bytes(self) -> int:
        """Shared memory that holds a copy of the dataset."""

    def rest(self) -> None:
        """The epoch is over, and another may follow."""

    def interrupt(self) -> None:
        """End a `wait`. May be called from any thread."""

    def close(self, *, at_once: bool = False) -> None:
        """Unless `at_once`, workers get a moment to finish the batch in hand."""
