"""The position of an epoch: how it began, and how far it has been handed out."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from surefeed._batches.spec import Cursor, Earlier, Key, Reading, ShardPlans, State
from surefeed._order.order import END, Order

SamplerAfter = tuple[Key, State, bool]  # a batch's key, the sampler's state after it, and whether the sampler had ended


class HandedOut(NamedTuple):
    """The digests of a stream's batch that the loop has got. Each entry leads to the one before it."""

    worker: int
    batch: int  # its number among that worker's, from 1
    digests: tuple[bytes, ...]
    earlier: "HandedOut | None"
    size: int  # of this entry and the earlier ones, in bytes

    @staticmethod
    def after(earlier: "HandedOut | None", worker: int, batch: int, digests: tuple[bytes, ...]) -> "HandedOut":
        return HandedOut(
            worker, batch, digests, earlier, 64 + sum(map(len, digests)) + (earlier.size if earlier else 0)
        )

    @staticmethod
    def listed(last: "HandedOut | None") -> list["HandedOut"]:
        found = []
        while last:
            found.append(last)
            last = last.earlier
        return found[::-1]


class Drawn(Protocol):
    """A batch, with the sampler as it was once its key had been drawn."""

    position: int
    worker: int
    key: Key
    sampler_state: State
    exhausted: bool


@dataclasses.dataclass(eq=False)
class Position:
    """Only its epoch writes it, and it outlives that epoch's workers.

    Its attributes follow each step. A checkpoint is made from `published`, a copy that `publish` replaces whole after
    each batch, so that a signal handler never sees half a step.
    """

    # What was settled when the epoch began.
    epoch: int
    order: Order
    base_seed: int = 0
    pipe_seed: int | None = None
    dataset_epoch: int | None = None
    shard_streams: dict[str, ShardPlans] = dataclasses.field(default_factory=dict)  # by their paths in the dataset
    shard_plans: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    stream_ranks: dict[str, str] | None = None
    draws_by_rank: bool = False  # as in formats 1 and 2, a stream's draws follow from the rank and not from its seeds
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)  # from a state of format 3

    # What moves with the batches.
    batches: int = 0  # all before this position are handed out
    ahead: tuple[int, ...] = ()  # and these later ones, with in_order=False
    sampler: SamplerAfter = (END, None, False)  # after the batch before `batches`
    cursors: tuple[Cursor | None, ...] = ()  # each worker's place in its copy of the dataset
    next_worker: int = 0
    reading: Reading = Reading("unwatched")
    handed_out: HandedOut | None = None
    skipped: int = 0
    # The epoch's skipped samples, in a dict that only grows. Each has the count of skips that it brought about.
    skipped_samples: dict[str, int] = dataclasses.field(default_factory=dict)
    finished: bool = False
    holds_one_back: Callable[[], bool] | None = None  # whether the caller has a batch that its loop has not seen

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        """The attributes have been set to where the epoch starts."""
        self.not_yet_drawn = set(self.ahead)  # handed out before the resume
        self._only_counts = not self.order.is_shared
        self._ahead: dict[int, SamplerAfter] = {}
        self.published: Position = self
        self.publish()
        self._previous: Position | None = None

    @property
    def skipped_so_far(self) -> list[str]:
        return [name for name, count in self.skipped_samples.copy().items() if count <= self.skipped]

    def last_trained_on(self) -> "Position":
        return self._previous if self._previous and self.holds_one_back and self.holds_one_back() else self.published

    def shards_read(self, path: str) -> Earlier | None:
        """Return how far the stream at this path has been handed out. That is known only of the dataset itself."""
        if path != "dataset" or path not in self.shard_plans:
            return None
        saved = [cursor.state if cursor and cursor.batches else None for cursor in self.last_trained_on().cursors]
        return self.shard_plans[path], [pickle.loads(each)[1] if type(each) is bytes else None for each in saved]

    def finish(self) -> None:
        self.publish()
        self.finished = True

    def note_cursor(self, worker: int, cursor: Cursor) -> None:
        self.cursors = (*self.cursors[:worker], cursor, *self.cursors[worker + 1 :])

    def forget_cursors(self) -> None:
        self.cursors = (None,) * len(self.cursors)

    def set_reading(self, reading: Reading) -> None:
        self.reading = reading

    def note_digests(self, worker: int, batch: int, digests: tuple[bytes, ...]) -> None:
        self.handed_out = HandedOut.after(self.handed_out, worker, batch, digests)

    def keep_digests_after(self, batch: int | None) -> None:
        """Forget the digests of each worker's batches up to this number, or with None all of them."""
        entries, self.handed_out = HandedOut.listed(self.handed_out) if batch is not None else [], None
        for entry in entries:
            if batch is not None and entry.batch > batch:
                self.note_digests(*entry[:3])

    def pass_over(self, batch: Drawn) -> None:
        """The batch was a copy of one that is handed out."""
        self.next_worker = batch.worker + 1

    def note_skipped(self, identity: str) -> None:
        self.skipped += 1
        self.skipped_samples[identity] = self.skipped

    def set_width(self, width: int) -> None:
        """Another number of workers has taken over. Only a stream's lone reader has a place to hand on."""
        self.cursors = (self.cursors[0] if self._only_counts else None, *(None,) * (width - 1))

    def close(self, batch: Drawn) -> None:
        """The batch is handed out, or left out for good."""
        self.next_worker = batch.worker + 1
        last = batch.key, batch.sampler_state, batch.exhausted
        if self._only_counts:
            self.batches += 1
        elif batch.position == self.batches and not self._ahead:
            self.batches, self.sampler = batch.position + 1, last
        else:
            self._ahead[batch.position] = last
        if self.not_yet_drawn:
            self.not_yet_drawn.discard(batch.position)
        while self._ahead and self.batches in self._ahead:
            self.sampler = self._ahead.pop(self.batches)
            self.batches += 1

    def publish(self) -> None:
        if self.ahead or self._ahead or self.not_yet_drawn:
            self.ahead = (*self._ahead, *self.not_yet_drawn)
        copy = object.__new__(Position)
        vars(copy).update(vars(self), published=None, _previous=None)
        self._previous, self.published = self.published, copy
