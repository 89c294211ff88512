"""What a batch is made from, and what comes of making it."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Union

from surefeed._base.options import Options

if TYPE_CHECKING:
    from surefeed._introspection.reach import Reached
    from surefeed._pickling.failures import Failure

Kind = Literal["map", "stream"]
Key = Any  # what a sampler yields: an index or a list of them. For a stream, the number of samples to take.


# A pickled state; None where there is none; or the error that `state_dict()` raised instead.
State = Union[bytes, None, "Failure"]


class ShardPlans(Protocol):
    """What the loader does with a `ShardStream`. `_data/shards/plans.py` explains each method."""

    def place(self) -> tuple[int, int]: ...
    def set_epoch(self, epoch: int) -> None: ...
    def begin(self, saved: dict[str, Any] | None) -> dict[str, Any]: ...
    def serve(self, plan: dict[str, Any] | None, take: Callable[..., Any] | None = None) -> None: ...
    def saved(self, plan: dict[str, Any] | None) -> dict[str, Any]: ...
    def check(self, saved: dict[str, Any]) -> None: ...
    def rest(self, plans: list[tuple[dict[str, Any], list[Any]]]) -> dict[str, Any]: ...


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

    def roots(self) -> dict[str, object]:
        """By the names that paths in messages begin with."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}

    @functools.cached_property
    def reached(self) -> "Reached":
        """What the roots reach. A forked worker inherits it, and a fresh one looks for itself."""
        from surefeed._introspection.reach import Reached  # Ray's actors import this module, and must not import torch

        return Reached(self.roots())

    def shard_streams(self) -> dict[str, ShardPlans]:
        """Return the plans of each `ShardStream` that the dataset is or holds, by its path."""
        if self.kind != "stream" or "surefeed._data.shards.stream" not in sys.modules:
            return {}
        found = [("dataset", self.dataset)] if _has_shards(self.dataset) else self.reached.objects
        return {path: thing.__surefeed_shards__() for path, thing in found if _has_shards(thing)}

    def look_again(self) -> None:
        vars(self).pop("reached", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reached"}


def _has_shards(thing: Any) -> bool:
    return hasattr(type(thing), "__surefeed_shards__")


class Cursor(NamedTuple):
    """How far one copy of a dataset has come in an epoch."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    state: "State" = None  # pickled (dataset's state, iterator's state), if they give an exact one
    check: tuple[int, ...] | None = None  # of the samples of a stream that has none, to verify a replay by


class Sharing(NamedTuple):
    """How the workers share a stream in one epoch, as was observed."""

    # "one": only worker 0 reads. "shares": each takes its part of one order. "apart": each makes samples of its own.
    # "as saved": each does as under torch, for the rest of an epoch that was saved in format 1 or 2.
    kind: Literal["one", "shares", "apart", "as saved"]
    is_counted: bool = False  # it has read how many workers there are
    draws_first: bool = False  # it draws from a global generator before it learns which worker it is in


class Tail(NamedTuple):
    """The samples that were left at the end of one worker's share of a stream, too few for a batch."""

    size: int
    pickled: bytes


class JoinedTails(NamedTuple):
    """The key of a batch that is made of several workers' tails."""

    tails: tuple[Tail, ...]
    start: int
    stop: int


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
    patches: tuple[tuple[int, bytes], ...] = ()  # numbered changes to the dataset since the workers' copy was made
    own_errors: frozenset[str] | None = None  # under the guard: the kinds that are known not to be the fork's
    gpu: int | None = None  # the CUDA device for which the training process pins the batches
    worker_id: int = 0
    cursor: Cursor | None = None  # where to go on from
    fresh_seed: int | None = None  # for a worker that must not replay an earlier one's draws
    generators: bytes | None = None  # for a successor, which goes on with its predecessor's draws
    # The rest is for a stream.
    opens: bool = True  # false while this worker only starts, and worker 0 finds out how the stream is shared
    sharing: Sharing | None = None
    common_generators: bytes | None = None  # worker 0's at the epoch's start, by which all workers shuffle
    sends_tails: bool = False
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
    is_encoded = False
    error: "BaseException | Failure | None" = None
    skips: tuple[Skip, ...] = ()
    cursor: Cursor | None = None
    slow: tuple[tuple[float, str], ...] = ()  # (seconds, name) of samples that may be among the slowest
    digest: bytes | None = None  # of one of a stream's first batches
    tail: Tail | None = None
    carried: dict[str, Any] | None = None  # the stream's counters and generators that go on in the next epoch
    plan: str | None = None  # what the fast path does, if that has changed
    retries = 0
    private_bytes = 0  # the worker's, if it has been measured anew
    is_last = False  # the worker has passed max_worker_bytes, and waits to be replaced
    started = fetch_seconds = collate_seconds = send_seconds = 0.0
    blocked_seconds = 0.0  # in which it waited and used no core, if that was measured


def name_index(index: Key) -> str:
    text = repr(index.tolist() if hasattr(index, "tolist") else index)
    return text if len(text) <= 120 else text[:117] + "..."
