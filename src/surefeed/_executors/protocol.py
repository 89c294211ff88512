"""The one interface between an epoch and whatever makes its batches.

To add a kind of executor, implement `Executor`, and add its starter to the table in `start_method`.
"""

from typing import Any, NamedTuple, Protocol

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._executors.handle import Report, Waiting
from surefeed._transport.messages import Advice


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


Event = BatchResult | WorkerReady | WorkerDied | Advice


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

    def replace(self, worker: int, waiting: Waiting) -> None:
        """Start another in the place of one that has died. It needs `begin`."""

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
