"""The interfaces between an epoch and whatever makes its batches."""

import enum
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import Activity
from surefeed._transport import slabs
from surefeed._transport.messages import (
    Advice,
    Answer,
    Checked,
    DigestEvery,
    FromWorker,
    Need,
    Outdated,
    RequestFields,
    SeededByInit,
    ToWorker,
    Unpacked,
)

# The training process's handle on one worker, wherever that runs.


class Report(NamedTuple):
    """Where a worker is, or where it was when it died."""

    pid: int | None
    activity: Activity
    stack: str
    code: int | None = None  # negative for a signal; None if it lives, or if no one saw it end
    remark: str = ""
    machine: str = ""  # on a cluster, the node that it ran on
    never_began: bool = False  # the process that was to start it has died


class Died(NamedTuple):
    """The worker has ended. This is the last of its messages."""

    report: Report


class Unwatch(NamedTuple):
    """One of the worker's descriptors has nothing more to say."""

    fd: int


Heard = FromWorker | Died | Unwatch


class Worker(Protocol):
    def descriptors(self) -> list[int]:
        """Return the descriptors to wait on. When one is readable, call `read` with it."""

    def read(self, fd: int) -> list[Heard]:
        """Return the messages that have arrived, without a long wait. A batch's buffers are the caller's to keep."""

    def post(self, message: ToWorker) -> bool:
        """Send without blocking. If it returns True, call `flush` when the first descriptor is writable."""

    def post_requests(self, requests: list[RequestFields]) -> bool:
        """Ask for batches. It returns what `post` does."""

    def release_early(self) -> bool:
        """Tell the worker of large slabs that the loop has freed. It returns what `post` does."""

    def flush(self) -> bool: ...

    def answer(self, payload: Any, refusal: str | None) -> None: ...

    def rest(self) -> bool: ...

    def activity(self) -> Activity:
        """Return what the worker is doing. This is cheap, unlike `report`."""

    def generators(self) -> bytes | None:
        """Return the states of the worker's global generators after its last batch, if it keeps them."""

    def report(self) -> Report: ...

    def ask_to_stop(self) -> None: ...

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the sample that the worker is loading. Call `ask_to_stop` first."""

    def kill(self, *, with_children: bool = False) -> None:
        """End the worker at once. Any thread may call this."""

    def finish(self, deadline: float) -> list[Heard]:
        """Wait for its exit, kill it at the deadline, release all. Returns its last messages."""


# Called now and then while workers can't start yet, with a way to learn why. It may warn or raise.
Waiting = Callable[[Callable[[], str]], None]


class IdleActors:
    """A loader's Ray actors that wait for its next epoch."""

    def __init__(self) -> None:
        self.actors: list[Any] = []


class Launcher(Protocol):
    """Starts workers. Each gets the dataset as it was when this was made."""

    @property
    def dataset_bytes(self) -> int: ...

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]: ...

    def synced_values(self) -> list[bytes]:
        """Return today's contents of the shared values that a worker on another machine can't map."""

    def supplement(self, need: Need) -> Any:
        """Pack what a worker has asked for, to be given to `Worker.answer`. Raises CannotShip."""

    def explain(self, unpacked: Unpacked) -> Exception:
        """Return the error that says why a worker could not unpack the dataset."""

    def close(self) -> None:
        """Release the copy of the dataset. Its workers have ended."""


# The one interface between an epoch and whatever makes its batches.
#
# To add a kind of executor, implement `Executor`, and give it a rung in `ladder`.


class Rung(enum.IntEnum):
    """Where batches are made. A fault of one rung leads to the next."""

    FORK = 0
    FRESH = 1
    HERE = 2  # the training process


class StartMethod(NamedTuple):
    """How a loader's workers are started, and why."""

    name: str  # "fresh", "fork", "ray", "torch" or "none"
    reason: str


Sample = tuple[int, int]  # a batch's number, and a place in that batch
FaultKind = Literal["died", "touched", "deadlocked", "stalled", "raised", "overdue"]


class Fault(NamedTuple):
    """Something has gone wrong in a worker. It is not yet known whether the sample or the fork is the cause.

    A worker that has `raised` an error which a fork can cause waits for an `Answer` before it goes on.
    """

    kind: FaultKind
    worker: int
    samples: tuple[Sample, ...]  # those that it had in hand, or those that are overdue
    report: Report
    detail: str = ""  # what two faults have in common that are alike: an exit code, or where an error was raised
    summary: str = ""  # of the error


class News(NamedTuple):
    """Any other message of a worker's."""

    worker: int
    message: Unpacked | Advice | SeededByInit | Outdated | Checked


Event = BatchResult | Fault | News


class Usage(NamedTuple):
    transport_bytes: int = 0  # shared memory that carries batches
    dataset_bytes: int = 0  # shared memory that holds a copy of the dataset
    pids: tuple[int, ...] = ()  # of the workers on this machine


class Leftovers(NamedTuple):
    """What workers leave to their successors."""

    results: list[BatchResult]
    generators: dict[int, bytes | None]
    has_taken: bool = False  # one was ended within a batch, and had taken from a queue that processes share


class Executor(Protocol):
    """Its workers are numbered from 0 to `width`, and each makes its batches in the order asked for."""

    width: int

    @property
    def is_waiting(self) -> bool:
        """Whether it sleeps in `wait`, where an interruption disturbs nothing."""

    def tell(self, worker: int, message: EpochConfig | DigestEvery | Answer) -> None:
        """Send a message without blocking. An `EpochConfig` begins an epoch."""

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        """Ask a worker for batches, without blocking."""

    def wait(self, seconds: float) -> list[Event]:
        """Return what has happened, once something has or the time is up."""

    def report(self, worker: int) -> tuple[str, Report]:
        """Return what to call the worker, and where it is."""

    def start(self, worker: int) -> bytes | None:
        """Start a worker in this one's place, or add one. Returns the states of the old one's generators."""

    def usage(self) -> Usage: ...

    def rest(self) -> None:
        """Tell the workers that the epoch is over. Another one may follow."""

    def interrupt(self) -> None:
        """End a `wait`. It may be called from any thread."""

    def stop(self, cause: Fault | None) -> Leftovers:
        """End the workers, so that others can take over. Each finishes its batch, unless it has the same fault."""

    def close(self, *, at_once: bool = False) -> None:
        """End the workers. Unless `at_once`, they get as long as torch gives them to finish the batch in hand."""


def open_batch(result: BatchResult) -> Any:
    """Take the batch out of a result."""
    batch, buffers, result.batch, result.buffers = result.batch, result.buffers, None, ()
    return slabs.decode_batch(batch, buffers) if result.is_encoded else batch
