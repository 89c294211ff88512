"""Which worker gets the next batch, and which batch is handed out next. No I/O happens here."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import Any

from surefeed._batches.spec import BatchRequest, BatchResult, Key, Skip, State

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
        """The next in turn; where that is allowed, the one that holds fewest."""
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
        """None if the batch is no longer wanted."""
        batch = self.pending.get(result.number)
        if batch is not None:
            batch.result = result
            self.busy[batch.worker] -= 1
            if not self._in_order:
                self._arrived.append(batch)
        return batch

    def made_by_idle_worker(self, other_than: int) -> BatchResult | None:
        """A batch whose worker has had nothing more to do."""
        idle = {worker for worker in self._active if not self.busy[worker]} - {other_than}
        return next((batch.result for batch in self.pending.values() if batch.worker in idle), None) if idle else None

    def ready(self) -> PendingBatch | None:
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        for batch in self.pending.values():
            return batch if batch.result else None
        return None

    def ready_ahead(self) -> Iterator[PendingBatch]:
        """Those that can be handed out next, in their order."""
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
        """The batch is to be made again."""
        if not self._in_order:
            self._arrived.remove(batch)
        batch.result, batch.is_sent = None, False
        self.busy[batch.worker] += 1

    def retire(self, worker: int) -> None:
        """The worker's stream has ended."""
        self._active.remove(worker)
        for batch in [batch for batch in self.pending.values() if batch.worker == worker]:
            self.remove(batch)

    def set_depth(self, depth: int, *, in_bulk: bool = False) -> None:
        """`in_bulk`: it is refilled by halves, so that many keys go in one message."""
        self._depth, self._in_bulk = depth, in_bulk and depth > 2
        self.window = len(self._active) * depth  # keys are drawn when no more than `refill_at` batches are pending
        self.refill_at = self.window // 2 if self._in_bulk else self.window
        self.follows_arrivals = self.is_free and not self._in_bulk

    def use_workers(self, count: int) -> None:
        """Later batches go to the first `count` workers."""
        more = [0] * (count - len(self.busy))
        self._loads, self.busy, self._active = self._loads + more, self.busy + more, list(range(count))
        self.set_depth(self._depth, in_bulk=self._in_bulk)

    def move_to(self, workers: int, depth: int) -> None:
        """Another number of workers takes over, and the batches that are not made yet go to them in turn."""
        self._loads, self.busy, self._active = [0] * workers, [0] * workers, list(range(workers))
        self._depth = self._queue = max(depth, 1)
        self.set_depth(self._depth)
        for batch in self.pending.values():
            batch.worker = batch.position % workers
            self._loads[batch.worker] += 1
            if not batch.result:
                self.busy[batch.worker] += 1

    def serve_from(self, worker: int) -> None:
        """Only this worker is given further batches."""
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
        """The worker has ended. Return its unfinished batches, which are to be sent again."""
        batches = self.unfinished(worker)
        for batch in batches:
            batch.is_sent = False
        return batches
