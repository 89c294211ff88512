"""How far an epoch has been handed out."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from surefeed._batches.spec import Cursor, Earlier, Key, Reading, ShardPlans, State
from surefeed._order.order import END, Order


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


class Position(NamedTuple):
    """The position after a batch. It is replaced whole, so that a signal handler never sees half of one."""

    batches: int = 0  # all before this position are handed out
    ahead: tuple[int, ...] = ()  # and these later ones, with in_order=False
    skipped: int = 0
    key: Key = END  # of the batch before `batches`
    sampler_state: State = None
    exhausted: bool = False
    cursors: tuple[Cursor | None, ...] = ()
    next_worker: int = 0
    # The epoch's skipped samples, in a dict that only grows. Each has the count of skips that it brought about.
    skipped_samples: dict[str, int] = {}
    reading: Reading = Reading("unwatched")
    handed_out: HandedOut | None = None

    @property
    def skipped_so_far(self) -> list[str]:
        return [name for name, count in self.skipped_samples.copy().items() if count <= self.skipped]


class Start(NamedTuple):
    """What was settled when an epoch began, and is needed to go on within it."""

    base_seed: int = 0
    pipe_seed: int | None = None
    dataset_epoch: int | None = None
    shard_streams: dict[str, ShardPlans] = {}  # by their paths in the dataset
    shard_plans: dict[str, dict[str, Any]] = {}
    stream_ranks: dict[str, str] | None = None
    draws_by_rank: bool = False  # as in formats 1 and 2, a stream's draws follow from the rank and not from its seeds
    carried: dict[str, Any] = {}  # from a state of format 3


class Drawn(Protocol):
    """A batch, with the sampler as it was once its key had been drawn."""

    position: int
    worker: int
    key: Key
    sampler_state: State
    exhausted: bool


class Progress:
    """Where one epoch is. Only that epoch writes it, and it outlives the epoch's workers.

    Its attributes follow each step. `position` is what a checkpoint sees, and is replaced whole by `publish`.
    """

    def __init__(self, epoch: int, order: Order, start: Start = Start()) -> None:  # noqa: B008
        self.epoch, self.order, self.start = epoch, order, start
        self.finished = False
        self.holds_one_back: Callable[[], bool] | None = (
            None  # whether the caller has a batch that its loop has not seen
        )
        self._previous: Position | None = None
        self.begin_at(Position())

    def begin_at(self, position: Position) -> None:
        self.batches, self.skipped, self.cursors = position.batches, position.skipped, position.cursors
        self.skipped_samples = dict(position.skipped_samples)
        self.reading, self.handed_out = position.reading, position.handed_out
        self.not_yet_drawn = set(position.ahead)  # handed out before the resume
        self._only_counts = not self.order.is_shared
        self._last = position.key, position.sampler_state, position.exhausted
        self._ahead: dict[int, tuple[Key, State, bool]] = {}
        self.next_worker = position.next_worker
        self.position = position

    def last_trained_on(self) -> Position:
        return self._previous if self._previous and self.holds_one_back and self.holds_one_back() else self.position

    def shards_read(self, path: str) -> Earlier | None:
        """Return how far the stream at this path has been handed out. That is known only of the dataset itself."""
        if path != "dataset" or path not in self.start.shard_plans:
            return None
        saved = [cursor.state if cursor and cursor.batches else None for cursor in self.last_trained_on().cursors]
        return self.start.shard_plans[path], [pickle.loads(each)[1] if type(each) is bytes else None for each in saved]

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
            self.batches, self._last = batch.position + 1, last
        else:
            self._ahead[batch.position] = last
        if self.not_yet_drawn:
            self.not_yet_drawn.discard(batch.position)
        while self._ahead and self.batches in self._ahead:
            self._last = self._ahead.pop(self.batches)
            self.batches += 1

    def publish(self) -> None:
        ahead = (*self._ahead, *self.not_yet_drawn) if self._ahead or self.not_yet_drawn else ()
        key, state, exhausted = self._last
        fields = (
            self.batches,
            ahead,
            self.skipped,
            key,
            state,
            exhausted,
            self.cursors,
            self.next_worker,
            self.skipped_samples,
            self.reading,
            self.handed_out,
        )
        # This happens once a batch, and the constructor takes three times as long.
        self._previous, self.position = self.position, tuple.__new__(Position, fields)
