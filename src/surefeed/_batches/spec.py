"""What a batch is made from, and what comes of making it."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Union

from surefeed._base.options import Options

if TYPE_CHECKING:
    from surefeed._objects.pickler import Failure
    from surefeed._objects.reach import Reached
    from surefeed._objects.snapshot import Snapshot

Kind = Literal["map", "stream"]
Key = Any  # what a sampler yields: an index or a list of them. For a stream, the number of samples to take.


# A pickled state; None where there is none; or the error that `state_dict()` raised instead.
State = Union[bytes, None, "Failure"]


# A `ShardStream`'s or a `Mixture`'s plan for an epoch, with the state that each worker's reader has reached in it.
Earlier = tuple[dict[str, Any], list[Any]]


class OnFailure(NamedTuple):
    """What a `ShardStream` does when reading a shard fails."""

    retry: Callable[[Callable[[int], list[Any]], int], list[Any]] | None = None  # calls the function until it works
    may_skip: bool = False  # the rest of the shard may be left out


class ShardPlans(Protocol):
    """What the loader does with a `ShardStream` or a `Mixture`. `_streams/plans.py` explains each method."""

    def place(self) -> tuple[int, int]: ...
    def set_epoch(self, epoch: int) -> None: ...
    def begin(self, saved: dict[str, Any] | None, earlier: Earlier | None, batch_size: int) -> dict[str, Any]: ...
    def serve(self, plan: dict[str, Any] | None, on_failure: OnFailure = ...) -> None: ...
    def saved(self, plan: dict[str, Any] | None, earlier: Earlier | None = None) -> dict[str, Any]: ...
    def check(self, saved: dict[str, Any]) -> None: ...
    def is_whole(self, plan: dict[str, Any], states: list[Any]) -> bool: ...

    def between_epochs(self, plans: list[dict[str, Any]]) -> dict[str, Any]: ...

    def rest(self, plans: list[Earlier]) -> dict[str, Any]: ...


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
    log_handlers: Sequence[tuple[str, int, Any]] = ()  # the dataset's own: logger, place there, handler
    snapshot: "Snapshot | None" = None  # for persistent workers; a forked one inherits it

    def roots(self) -> dict[str, object]:
        """Return the user's objects, by the names that paths in messages begin with."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}

    @functools.cached_property
    def reached(self) -> "Reached":
        """All that the roots reach. A forked worker inherits this, and a fresh one looks for itself."""
        from surefeed._objects.reach import Reached  # Ray's actors import this module, and must not import torch

        return Reached(self.roots())

    def shard_streams(self) -> dict[str, ShardPlans]:
        """Return the plans of each `ShardStream` that the dataset is or holds, by its path."""
        if self.kind != "stream" or "surefeed._streams.stream" not in sys.modules:
            return {}
        found = [("dataset", self.dataset)] if _has_shards(type(self.dataset)) else self.reached.where(_has_shards)
        return {path: thing.__surefeed_shards__() for path, thing in found}

    def look_again(self) -> None:
        vars(self).pop("reached", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("reached", "snapshot")}


def _has_shards(kind: type) -> bool:
    return hasattr(kind, "__surefeed_shards__")


class Anchor(NamedTuple):
    """A point of a stateful stream from which it can be read again. Without a state, that is the epoch's start."""

    batches: int = 0
    samples: int = 0
    state: "State" = None
    generators: bytes | None = None  # pickled: the global ones, and those that the stream holds


class Cursor(NamedTuple):
    """How far one copy of a dataset has come in an epoch."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    state: "State" = None  # pickled (dataset's state, iterator's state), if they are cheap to take
    check: tuple[int, ...] | None = None  # of a stream's samples since its start or its anchor, to verify a replay by
    has_old_check: bool = False  # it was computed as in format 3
    anchor: Anchor | None = None  # a worker leaves it out for as long as it stays the same
    is_trusted: bool = False  # its state is surefeed's own or one that the user has loaded, and needs no check
    ask: "Callable[[int], State] | None" = None  # in the training process: the state now, if it is at so many samples
    # The batches that a map-style dataset has made since its state was taken: epoch, position, key, omitted places.
    replay: tuple[Any, ...] = ()


ReadingKind = Literal["watched", "unwatched", "copies", "one", "alike", "always alike", "format 3"]


class Reading(NamedTuple):
    """How the workers read a stream. Every stream begins as under torch, and only proof leads to another kind.

    - "watched" and "unwatched": as under torch, with and without digests of the samples.
    - "copies": the workers give the same batches, and one copy of each is handed out.
    - "one": only worker 0 reads, and it is told that it is the only worker.
    - "alike": the global generators are the same in all workers until the first sample.
    - "always alike": they stay so. That is only ever an experiment.
    - "format 3": the rest of an epoch that was saved in that format.
    """

    kind: ReadingKind = "watched"
    field: int = 0  # the column of digests that tells the samples apart
    left_out: tuple[str, ...] = ()  # for each worker, the digests of the samples handed out before a restart, in hex
    batches_before: int = 0  # handed out before that restart
    clean_epochs: int = 0  # that were watched to their end and showed nothing

    def for_next_epoch(self) -> "Reading":
        return (
            Reading(self.kind)
            if self.kind in ("one", "alike", "unwatched")
            else Reading(clean_epochs=self.clean_epochs)
        )


class Conduct(NamedTuple):
    """What a worker has seen its stream do."""

    has_asked: bool = False  # it has learnt which worker it is in, or can through an object that processes share
    knows_count: bool = False  # it has read the number of workers, and so may give more as the only one
    shares_objects: bool = False
    drew_first: bool = False  # it drew from a global generator before its first sample
    draws: int = 0  # a checksum of the generators that its first batch drew from, or 0 if there was none
    has_own_draws: bool = False  # it has made generators of its own, which may have no seed
    ending: Literal["possible", "unknown", "never"] = "possible"
    moved: str = ""  # the path of a counter or generator of its own that has moved on


class Tail(NamedTuple):
    """The samples that were left at the end of one worker's share of a stream, too few for a batch."""

    size: int
    pickled: bytes


class JoinedTails(NamedTuple):
    """The key of a batch that is made of several workers' tails."""

    tails: tuple[Tail, ...]
    start: int
    stop: int


class Patch(NamedTuple):
    """The variables of the dataset that the training process has changed between two epochs."""

    number: int
    assigned: dict[str, bool]  # by path: whether it was given another value, as opposed to changed in place
    values: bytes  # a pickled dict, without those that can't be sent
    settings: dict[str, tuple[Any, Any]]  # those of the process that have changed: the old value and the new


class EpochConfig(NamedTuple):
    """The settings of one epoch, for one worker."""

    epoch: int
    options: Options
    base_seed: int = 0
    rank: int = 0
    world_size: int = 1
    num_workers: int = 0
    is_persistent: bool = False
    in_order: bool = True
    batch_size: int = 1  # as far as it is known
    first_position: int = 0  # of the epoch's first batch, if a framework's sampler has left out earlier ones
    dataset_epoch: int | None = None  # for the dataset's set_epoch
    pipe_seed: int | None = None
    may_be_spent: bool = False  # a loaded state may have left the stream at its end
    patches: tuple["Patch", ...] = ()  # numbered changes to the dataset since the workers' copy was made
    own_errors: frozenset[str] | None = None  # under the guard: the kinds that are known not to be the fork's
    gpu: int | None = None  # the CUDA device for which the training process pins the batches
    worker_id: int = 0
    cursor: Cursor | None = None  # where to go on from
    fresh_seed: int | None = None  # for a worker that must not replay an earlier one's draws
    generators: bytes | None = None  # for a successor, which goes on with its predecessor's draws
    generator_keys: dict[str, str] = {}  # by path: what the seeds of the dataset's own generators follow from
    # The rest is for a stream.
    reading: Reading = Reading("unwatched")
    digest_every: int = 0  # the batches whose number is a multiple of this come with digests; with 0, none does
    old_start: int = 0  # which of `stream.STARTS` is tried
    sends_tails: Literal["", "first", "all"] = ""  # "first": only if the worker's share fills no batch
    rank_seeds: tuple[int, int, int] | None = None  # with `seed`, what its draws follow from in place of the rank
    shard_plans: tuple[tuple[str, dict[str, Any]], ...] = ()

    @property
    def may_skip(self) -> bool:
        return self.options.max_skipped_samples > 0

    @property
    def may_be_succeeded(self) -> bool:
        """Whether another worker may have to go on exactly where this one stops."""
        return self.own_errors is not None or self.is_persistent or self.options.max_worker_bytes is not None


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
        """A text that is equal for all keys that lead to one sample."""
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
    is_encoded = False
    error: "BaseException | Failure | None" = None
    skips: tuple[Skip, ...] = ()
    cursor: Cursor | None = None
    slow: tuple[tuple[float, str], ...] = ()  # (seconds, name) of samples that may be among the slowest
    digests: tuple[bytes, ...] = ()  # of a stream's samples, in columns
    conduct: Conduct | None = None
    tail: Tail | None = None
    has_other_order = False  # the error is that a replay gave other samples
    plan: str | None = None  # what the fast path does, if that has changed
    retries = 0
    private_bytes = 0  # the worker's, if it has been measured anew
    is_last = False  # the worker has passed max_worker_bytes, and waits to be replaced
    started = fetch_seconds = collate_seconds = send_seconds = 0.0
    blocked_seconds = 0.0  # in which it waited and used no core, if that was measured
    pool_seconds = 0.0  # of CPU time, which the process's other threads used meanwhile


def name_index(index: Key) -> str:
    text = repr(index.tolist() if hasattr(index, "tolist") else index)
    return text if len(text) <= 120 else text[:117] + "..."
