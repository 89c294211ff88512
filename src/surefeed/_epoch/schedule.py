"""Which batch each worker makes, which is handed out next, and which samples are left out. No I/O happens here."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from surefeed._base.errors import add_note, warn
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, JoinedTails, Key, Located, Skip, State, Tail
from surefeed._config import LoaderConfig
from surefeed._epoch.stats import Counters
from surefeed._objects import pickler
from surefeed._objects.pickler import Failure, summarize
from surefeed._position.position import Position
from surefeed._position.samplers import is_safe_to_read_ahead

# Which worker gets the next batch, and which batch is handed out next. No I/O happens here.

_numbers = itertools.count(1)
_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class PendingBatch:
    """One batch, from the moment its key is drawn until it is handed out."""

    result: BatchResult | None = None
    sampler_state: State = None
    exhausted = False  # the sampler had ended when this key was drawn
    omit: tuple[int, ...] = ()
    alone = False
    is_sent = False  # a living worker has been asked for it
    is_own_failure = False  # the sampler raised in its place
    skips: tuple[Skip, ...] = ()  # samples that killed their worker

    def __init__(self, position: int, key: Key, worker: int) -> None:
        self.number = next(_numbers)
        self.position, self.key, self.worker = position, key, worker
        self.sent_key = key

    def request(self) -> BatchRequest:
        request: BatchRequest = _new(BatchRequest, (self.number, self.position, self.sent_key, self.omit, self.alone))
        return request


class Schedule:
    def __init__(
        self, workers: int, depth: int, in_order: bool, first_worker: int = 0, *, is_free: bool = False
    ) -> None:
        """Each worker holds `depth` batches. With 0, a key is drawn only when its batch is asked for.

        `is_free`: it does not matter who makes a batch, so each goes to a worker only when that is about to need it.
        """
        self.pending: dict[int, PendingBatch] = {}  # by number, oldest first
        self._in_order, self.is_free = in_order, is_free
        self.prefetches = depth > 0
        self._depth = self._queue = max(depth, 1)
        self._turn = first_worker % workers
        self._loads, self.busy = [0] * workers, [0] * workers  # batches that are pending, and that are not made yet
        self._active = list(range(workers))
        self._arrived: collections.deque[PendingBatch] = collections.deque()
        self.set_depth(self._depth)

    def next_worker(self) -> int:
        """Return the next worker in turn, or the least busy one if the data do not depend on the choice."""
        active = self._active
        at = bisect.bisect_left(active, self._turn) % len(active)
        worker = active[at]
        if self.is_free or not self._in_order:
            worker = min(active[at:] + active[:at], key=(self.busy if self.is_free else self._loads).__getitem__)
        self._turn = worker + 1
        return worker

    def add(self, position: int, key: Key) -> PendingBatch:
        batch = PendingBatch(position, key, self.next_worker())
        self._loads[batch.worker] += 1
        self.busy[batch.worker] += 1
        self.pending[batch.number] = batch
        return batch

    def has_room(self) -> bool:
        if len(self.pending) >= self.window or not self._active:
            return False
        return not self.follows_arrivals or min(map(self.busy.__getitem__, self._active)) < self._queue

    def arrive(self, result: BatchResult) -> PendingBatch | None:
        """Give a result to its pending batch, and return that. Returns None if the batch is no longer wanted."""
        batch = self.pending.get(result.number)
        if batch is not None:
            batch.result = result
            self.busy[batch.worker] -= 1
            if not self._in_order:
                self._arrived.append(batch)
        return batch

    def made_by_idle_worker(self, other_than: int) -> BatchResult | None:
        """Return a finished batch of another worker that has nothing more to do."""
        idle = {worker for worker in self._active if not self.busy[worker]} - {other_than}
        return next((batch.result for batch in self.pending.values() if batch.worker in idle), None) if idle else None

    def ready(self) -> PendingBatch | None:
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        for batch in self.pending.values():
            return batch if batch.result else None
        return None

    def ready_ahead(self) -> Iterator[PendingBatch]:
        """Yield the batches that can be handed out next, in their order."""
        return itertools.takewhile(
            lambda batch: batch.result, self.pending.values() if self._in_order else self._arrived
        )

    def remove(self, batch: PendingBatch) -> None:
        del self.pending[batch.number]
        self._loads[batch.worker] -= 1
        if not batch.result:
            self.busy[batch.worker] -= 1
        if not self._in_order and batch.result:
            self._arrived.remove(batch)

    def reopen(self, batch: PendingBatch) -> None:
        """Drop the batch's result, so that it is made again."""
        if not self._in_order:
            self._arrived.remove(batch)
        batch.result, batch.is_sent = None, False
        self.busy[batch.worker] += 1

    def retire(self, worker: int) -> None:
        """Give no more batches to a worker whose stream has ended, and drop those that it has."""
        self._active.remove(worker)
        for batch in [batch for batch in self.pending.values() if batch.worker == worker]:
            self.remove(batch)

    def set_depth(self, depth: int, *, in_bulk: bool = False) -> None:
        """Set how many batches each worker holds. With `in_bulk`, half of them are refilled in one message."""
        self._depth, self._in_bulk = depth, in_bulk and depth > 2
        self.window = len(self._active) * depth  # keys are drawn when no more than `refill_at` batches are pending
        self.refill_at = self.window // 2 if self._in_bulk else self.window
        self.follows_arrivals = self.is_free and not self._in_bulk

    def use_workers(self, count: int) -> None:
        """Send later batches only to the first `count` workers."""
        more = [0] * (count - len(self.busy))
        self._loads, self.busy, self._active = self._loads + more, self.busy + more, list(range(count))
        self.set_depth(self._depth, in_bulk=self._in_bulk)

    def move_to(self, workers: int, depth: int) -> None:
        """Deal the pending batches out in turn to another number of workers."""
        self._loads, self.busy, self._active = [0] * workers, [0] * workers, list(range(workers))
        self._depth = self._queue = max(depth, 1)
        self.set_depth(self._depth)
        for batch in self.pending.values():
            batch.worker = batch.position % workers
            self._loads[batch.worker] += 1
            if not batch.result:
                self.busy[batch.worker] += 1

    def serve_from(self, worker: int) -> None:
        """Give further batches only to this worker."""
        for other in [other for other in self._active if other != worker]:
            self.retire(other)
        self._active = [worker]
        self.set_depth(self._depth)

    def widen(self) -> None:
        self.window = max(self.window, len(self.pending)) + 1

    def narrow(self) -> None:
        """Undo `widen`."""
        self.set_depth(self._depth, in_bulk=self._in_bulk)

    def clear(self) -> None:
        self.pending.clear()
        self._arrived.clear()

    def unfinished(self, worker: int) -> list[PendingBatch]:
        return [batch for batch in self.pending.values() if batch.worker == worker and not batch.result]

    def recall(self, worker: int) -> list[PendingBatch]:
        """Return the unfinished batches of a worker that has ended. They are to be sent again."""
        batches = self.unfinished(worker)
        for batch in batches:
            batch.is_sent = False
        return batches


# How many batches each worker is given at a time. No I/O happens here.
#
# Two for each worker are too few when the loop waits although a worker could have worked: behind one slow batch, or
# while the processes wake each other for batches that take well under a millisecond. Each worker is then given enough
# batches to cover such a wait, within a budget of memory, and only where that can't show.

_DEEPEST = 64
# What the batches beyond `prefetch_factor` may take. Without `seed`, a job must stay about as small as under torch.
_BUDGET_BYTES, _SEEDED_BUDGET_BYTES = 16 << 20, 256 << 20
_MESSAGE_BYTES = 64 << 10  # the most that a batch takes outside its slabs
_WAKING_SECONDS = 0.004  # what is covered for batches that travel in their messages
_SHORTEST_BATCH_SECONDS = 0.00025
_SLOW_SECONDS, _SLOW_FACTOR = 0.02, 3


def may_deepen(config: LoaderConfig, shares_memory: bool) -> bool:
    """Say whether nobody can tell that samples are loaded earlier than under torch.

    After a `break`, the generators of persistent workers stand wherever their last batch left them.
    """
    leaves_no_trace = not config.persistent or config.options.seed is not None
    is_free_to = not config.chose_prefetch and config.options.concurrency == 1 and not shares_memory
    return is_free_to and leaves_no_trace and is_safe_to_read_ahead(config.index_sampler)


class Prefetch:
    """Lives as long as its loader, so that short epochs profit too."""

    def __init__(self) -> None:
        self._extra = 0
        self.is_quick = False  # then keys are sent many at a time

    def depth(self, config: LoaderConfig, delivered: int) -> int:
        """Return how many batches a worker holds. That rises slowly, so that a short epoch loads little in vain."""
        return config.prefetch_factor + min(self._extra, delivered // (2 * config.num_workers))

    def note_wait(self, config: LoaderConfig, waited: float, awaited: BatchResult, later: BatchResult | None) -> None:
        """Deepen the queue after a wait. `later` is a batch whose worker had nothing more to do meanwhile."""
        typical, is_seeded = later or awaited, config.options.seed is not None
        usual = max(typical.fetch_seconds + typical.collate_seconds, _SHORTEST_BATCH_SECONDS)
        self.is_quick = not typical.buffers and 2 * usual < _WAKING_SECONDS
        cover = _WAKING_SECONDS if self.is_quick else 0.0
        if later and waited > (_WAKING_SECONDS if is_seeded else max(_SLOW_SECONDS, _SLOW_FACTOR * usual)):
            cover = self._extra * usual + 2 * waited
        size = config.num_workers * (_MESSAGE_BYTES + sum(buffer.nbytes for buffer in typical.buffers))
        room = (_SEEDED_BUDGET_BYTES if is_seeded else _BUDGET_BYTES) // size
        self._extra = min(max(self._extra, round(cover / usual)), room, _DEEPEST)


# Join the short batches at the ends of the workers' shares of a stream. No I/O happens here.


class Tails:
    """With a `length`, it makes the stream give `len(loader)` batches. Short batches are handed out as they are, as
    under torch, for as long as the count can still come out right.

    Without one, it only keeps an epoch from being empty because no worker's share fills a batch.
    """

    def __init__(self, length: int | None, batch_size: int, drop_last: bool) -> None:
        self.length, self._batch_size, self._drop_last = length, batch_size, drop_last
        # The places that len(loader) batches leave empty.
        self._spare = 0 if drop_last or not length else -length % batch_size
        self.wanted: Literal["", "first", "all"] = "all" if length else "first" if drop_last else ""
        self._held: dict[int, Tail] = {}
        self.cursors: dict[int, Cursor] = {}  # of the workers whose tails were held

    def holds_back(self, worker: int, tail: Tail, cursor: Cursor, handed_out: Iterable[Cursor | None]) -> bool:
        """Keep the tail for a later batch if it must be, and say so. `handed_out` has each worker's place."""
        empty = sum(-each.samples % self._batch_size for each in handed_out if each and each.ended)
        if empty + self._batch_size - tail.size <= self._spare:
            return False
        self._held[worker], self.cursors[worker] = tail, cursor
        return True

    def joined(self) -> list[JoinedTails]:
        """Return the keys of the batches that the held tails make, and forget those."""
        tails, size = tuple(tail for _, tail in sorted(self._held.items())), self._batch_size
        self._held.clear()
        total = sum(tail.size for tail in tails)
        starts = range(0, total - size + 1 if self._drop_last else total, size)
        return [JoinedTails(tails, start, min(start + size, total)) for start in starts]


# Bad samples: count those that are left out, and find other samples for a batch that lost all of its own.

_LAST_RESORTS = 16


class SkipBudget:
    """An epoch's `max_skipped_samples`."""

    def __init__(self, limit: int, progress: Position, counters: Counters) -> None:
        self._limit, self._progress, self._counters = limit, progress, counters

    @property
    def has_room(self) -> bool:
        return self._progress.skipped < self._limit

    def allows(self, sample: Located) -> bool:
        return self.has_room or sample.identity in self._progress.skipped_samples

    def spend(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Warn of each of a batch's bad samples, once an epoch. Returns the error to raise, if one is too many."""
        skips, progress = sorted(batch.skips + result.skips, key=lambda skip: skip.place), self._progress
        for skip in skips:
            if not self.allows(skip.sample):
                error = pickler.revive(skip.error, batch.worker)
                add_note(
                    error, f"max_skipped_samples={self._limit} is used up in this epoch. Raise it, or mend the data."
                )
                return error
            if skip.sample.identity not in progress.skipped_samples:
                cause = skip.error.summary if isinstance(skip.error, Failure) else summarize(skip.error)
                progress.note_skipped(skip.sample.identity)
                self._counters.add_skipped(skip.sample, cause)
                warn(f"Skipped sample {skip.sample} ({progress.skipped} of at most {self._limit}). {cause}")
        return None


StandIn = tuple[Key, tuple[int, ...]]  # another batch's key, and the places in it to leave out


class StandIns:
    """Finds other samples for a batch that has lost all of its own, so that all ranks have as many batches."""

    def __init__(self, config: LoaderConfig) -> None:
        self._config = config
        self._last_good: PendingBatch | None = None
        self._untried: dict[int, Iterator[StandIn]] = {}  # by the number of the batch that was lost

    def note_good(self, batch: PendingBatch) -> None:
        self._last_good = batch

    def fills(self, batch: PendingBatch) -> bool:
        """Say whether the batch holds another's samples. Bad ones among those are counted in their own batch."""
        return batch.number in self._untried

    def next_for(self, batch: PendingBatch, later: Iterator[PendingBatch]) -> StandIn:
        """Return the next key to try. `later` has the epoch's other batches."""
        if batch.number not in self._untried:
            self._untried[batch.number] = _stand_ins(batch.key, self._last_good, later, self._config)
        return next(self._untried[batch.number])

    def close(self) -> None:
        self._untried.clear()


def _stand_ins(
    key: Key, last_good: PendingBatch | None, later: Iterator[PendingBatch], config: LoaderConfig
) -> Iterator[StandIn]:
    """Yield the last good batch, then later ones, and then the first indices, as after a resume at the last batch."""
    if last_good and last_good.result:
        yield last_good.sent_key, last_good.omit + tuple(skip.place for skip in last_good.result.skips)
    yield from ((other.key, other.omit) for other in later)
    if type(key) is list and all(type(index) is int for index in key):
        size, length = len(key), len(config.spec.dataset)
        for start in range(0, min(length - size + 1, _LAST_RESORTS * size), size):
            yield list(range(start, start + size)), ()
    raise RuntimeError("Every sample of this rank's epoch is bad, so there is none to fill a batch with.")
