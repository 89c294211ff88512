"""The training process's handle on one worker, wherever that runs."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from surefeed._batches.status import Activity
from surefeed._transport.messages import FromWorker, Need, RequestFields, ToWorker, Unpacked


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
    """Stands last among a worker's messages."""

    report: Report


class Unwatch(NamedTuple):
    """One of the worker's descriptors has nothing more to say."""

    fd: int


Heard = FromWorker | Died | Unwatch


class Worker(Protocol):
    def descriptors(self) -> list[int]:
        """When one is readable, call `read` with it."""

    def read(self, fd: int) -> list[Heard]:
        """Never blocks for long. A Result's buffers are arrays that are the caller's to keep."""

    def post(self, message: ToWorker) -> bool:
        """Never blocks. True if part is left over: then call `flush` when the first descriptor is writable."""

    def post_requests(self, requests: list[RequestFields]) -> bool: ...

    def flush(self) -> bool: ...

    def answer(self, payload: Any, refusal: str | None) -> None: ...

    def rest(self) -> bool: ...

    def activity(self) -> Activity:
        """Cheap, unlike `report`."""

    def generators(self) -> bytes | None:
        """Their states after its last batch, if it keeps them."""

    def report(self) -> Report: ...

    def shared_bytes(self) -> int: ...

    def ask_to_stop(self) -> None: ...

    def interrupt(self) -> None:
        """After `ask_to_stop`: raise KeyboardInterrupt in the sample that it is loading."""

    def kill(self, *, with_children: bool = False) -> None:
        """May be called from any thread."""

    def finish(self, deadline: float) -> list[Heard]:
        """Wait for its exit, kill it at the deadline, release all. Returns its last messages."""


# Called now and then while workers can't start yet, with a way to learn why. It may warn or raise.
Waiting = Callable[[Callable[[], str]], None]


class Launcher(Protocol):
    """Starts workers. Each gets the dataset as it was when this was made."""

    @property
    def dataset_bytes(self) -> int: ...

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]: ...

    def synced_values(self) -> list[bytes]:
        """For `Begin`."""

    def supplement(self, need: Need) -> Any:
        """What to give `Worker.answer`. Raises CannotShip."""

    def explain(self, unpacked: Unpacked) -> Exception:
        """Why a worker could not unpack the dataset."""

    def close(self) -> None:
        """Release the copy of the dataset. Its workers have ended."""
