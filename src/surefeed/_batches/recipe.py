"""What a batch is made from, and what comes of making it."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Recipe:
    """The user's objects. They go to a worker once."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    is_stream: bool
    batched: bool
    drop_last: bool


class Cursor(NamedTuple):
    """How far one copy of a dataset has come in an epoch."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    state: bytes | None = None  # pickled (dataset's state, iterator's state), if they give an exact one


class Plan(NamedTuple):
    """The settings of one epoch, for one worker."""

    seed: int | None
    epoch: int
    rank: int
    worker_id: int
    concurrency: int
    may_skip: bool
    dataset_epoch: int | None = None  # for the dataset's set_epoch
    pipe_seed: int | None = None
    cursor: Cursor | None = None  # where to go on from
    may_be_spent: bool = False  # a loaded state may have left the stream at its end


class Job(NamedTuple):
    """One batch to make. A stream's key is the number of samples to take."""

    number: int
    position: int
    key: Any
    omit: tuple[int, ...] = ()  # places of samples to leave out
    alone: bool = False  # load its samples one at a time, so that a crash has one suspect


class Skip(NamedTuple):
    place: int
    sample: str
    error: Any


class Made:
    """A job's outcome: an `error`, the stream's `end`, or a `batch` of `count` samples.

    A count of 0 means that every sample was skipped.
    """

    batch: Any = None
    buffers: Any = ()  # as it comes from a worker, `batch` is a payload that refers to these
    count = 0
    end = omitted = False
    is_plain = False  # known to have nothing set but its batch, count and times
    undrawn = False  # the worker's first batches drew no random number
    error: Any = None
    skips: tuple[Skip, ...] = ()
    cursor: Cursor | None = None
    slow: tuple[tuple[float, str], ...] = ()  # (seconds, name) of samples that may be among the slowest
    digest: bytes | None = None  # of one of a stream's first batches
    drew_from: tuple[str, ...] = ()  # the dataset's own generators, which no one had seeded anew
    started = fetch_seconds = collate_seconds = send_seconds = 0.0


def name_index(index: Any) -> str:
    text = repr(index.tolist() if hasattr(index, "tolist") else index)
    return text if len(text) <= 120 else text[:117] + "..."
