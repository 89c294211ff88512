"""What a batch is made from, and what comes of making it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

if TYPE_CHECKING:
    from surefeed._pickling.failures import Failure

Kind = Literal["map", "stream"]
Key = Any  # what a sampler yields: an index or a list of them. For a stream, the number of samples to take.


# A pickled state; None where there is none; or the error that `state_dict()` raised instead.
State = Union[bytes, None, "Failure"]


@dataclass
class DatasetSpec:
    """The user's objects. They go to a worker once."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    kind: Kind
    batched: bool
    batch_size: int | None
    drop_last: bool

    def roots(self) -> dict[str, object]:
        """By the names that paths in messages begin with."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}


class Cursor(NamedTuple):
    """How far one copy of a dataset has come in an epoch."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    state: "State" = None  # pickled (dataset's state, iterator's state), if they give an exact one
    check: int | None = None  # of the first samples of a stream that has none, to verify a replay by


class EpochConfig(NamedTuple):
    """The settings of one epoch, for one worker."""

    epoch: int
    seed: int | None
    base_seed: int
    rank: int
    world_size: int
    num_workers: int
    concurrency: int
    in_order: bool
    max_skipped: int
    refill: bool
    max_retries: int
    sample_timeout: float | None
    batch_size: int  # as far as it is known
    first_position: int  # of the epoch's first batch, if a framework's sampler has left out earlier ones
    dataset_epoch: int | None  # for the dataset's set_epoch
    pipe_seed: int | None
    may_be_spent: bool  # a loaded state may have left the stream at its end
    worker_id: int = 0
    cursor: Cursor | None = None  # where to go on from
    fresh_seed: int | None = None  # for a replacement, which must not replay its predecessor's draws
    generators: bytes | None = None  # for a successor, which goes on with its predecessor's draws
    logged_batches: int = 0  # the first so many are made ahead of their epoch, and say which files they read
    max_worker_bytes: int | None = None
    own_errors: frozenset[str] | None = None  # under the guard: the kinds that are known not to be the fork's

    @property
    def may_skip(self) -> bool:
        return self.max_skipped > 0

    @property
    def may_be_succeeded(self) -> bool:
        """Whether another worker may have to go on exactly where this one stops."""
        return self.own_errors is not None or self.max_worker_bytes is not None


class BatchRequest(NamedTuple):
    number: int
    position: int
    key: Key
    omit: tuple[int, ...] = ()  # places of samples to leave out
    alone: bool = False  # load its samples one at a time, so that a crash has one suspect


class Located(NamedTuple):
    """`str()` gives the words that follow "sample" in a message."""

    key: str  # as the sampler gave it
    inner: str  # the index in the innermost dataset
    part: str = ""  # of the ConcatDatasets on the way, such as "datasets[1]"
    wrapper: str = ""  # the outermost dataset's class, if it is a wrapper
    path: str | None = None

    @property
    def identity(self) -> str:
        """Equal for all keys that lead to one sample."""
        return f"{self.inner} of {self.part}" if self.part else self.inner

    def __str__(self) -> str:
        details = [self.path, self.wrapper and f"index {self.key} of the {self.wrapper}"]
        return self.identity + (f" ({'; '.join(filter(None, details))})" if any(details) else "")


class Skip(NamedTuple):
    place: int
    sample: Located
    error: "BaseException | Failure"


class BatchResult:
    """A request's outcome: an `error`, the stream's `end`, or a `batch` of `count` samples.

    A count of 0 means that every sample was skipped.
    """

    number = 0  # the request's
    batch: Any = None
    buffers: Sequence[Any] = ()  # as it comes from a worker, `batch` is encoded and refers to these
    count = 0
    end = omitted = False
    is_plain = False  # known to have nothing set but its batch, count and times
    undrawn = False  # the worker's first batches drew no random number
    error: "BaseException | Failure | None" = None
    skips: tuple[Skip, ...] = ()
    cursor: Cursor | None = None
    slow: tuple[tuple[float, str], ...] = ()  # (seconds, name) of samples that may be among the slowest
    digest: bytes | None = None  # of one of a stream's first batches
    drew_from: tuple[str, ...] = ()  # the dataset's own generators, which no one had seeded anew
    files: tuple[tuple[str, Any], ...] = ()  # each with its `file_log.stamp`
    retries = 0
    private_bytes = 0  # the worker's, if it has been measured anew
    is_last = False  # the worker has passed max_worker_bytes, and waits to be replaced
    started = fetch_seconds = collate_seconds = send_seconds = 0.0


def name_index(index: Key) -> str:
    text = repr(index.tolist() if hasattr(index, "tolist") else index)
    return text if len(text) <= 120 else text[:117] + "..."
