"""Which worker gets the next batch, and which batch is handed out next. No I/O happens here."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from surefeed._batches.spec import BatchRequest, BatchResult, Key, Skip

_numbers = itertools.count(1)
_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class PendingBatch:
    """One batch, from the moment its key is drawn until it is handed out."""

    result: BatchResult | None = None
    sampler_state: bytes | None = None
    exhausted = False  # the sampler had ended when this key was drawn
    omit: tuple[int, ...] = ()
    alone = False
    is_own_failure = False  # the sampler raised in its place
    skips: tuple[Skip, ...] = ()  # samples that killed their worker
    stand_ins: Iterator[tuple[Key, tuple[int, ...]]] | None = None  # keys to try, once all its own samples are lost
    moving: Callable[[], Any] | None = None  # hands it out, if its delivery has begun

    def __init__(self, position: int, key: Key, worker: int) -> None:
        self.number = next(_numbers)
        self.position, self.key, self.worker = position, key, worker
        self.sent_key = key

    def request(self) -> BatchRequest:
        request: BatchRequest = _new(BatchRequest, (self.number, self.position, self.sent_key, self.omit, self.alone))
        return request


class Schedule:
    def __init__(self, workers: int, depth: int, in_order: bool, first_worker: int = 0) -> None:
        """Each worker holds `depth` batches. With 0, a key is drawn only when its batch is asked for."""
        self.pending: dict[int, PendingBatch] = {}  # by number, oldest first
        self._workers, self._in_order = workers, in_order
        self.prefetches = depth > 0
        self.window = self.refill_at = workers * max(depth, 1)  # keys are drawn when no more than this are pending
        self._turn = first_worker % workers
        self._loads = [0] * workers
        self._active = [True] * workers
        self._arrived: collections.deque[PendingBatch] = collections.deque()

    def add(self, position: int, key: Key) -> PendingBatch:
        """Give a key to the next worker in turn; without `in_order`, to the one that holds fewest."""
        worker, count = self._turn, self._workers
        if self._in_order:
            while not self._active[worker]:
                worker = (worker + 1) % count
        else:
            candidates = [w % count for w in range(worker, worker + count) if self._active[w % count]]
            worker = min(candidates, key=self._loads.__getitem__)
        self._turn = (worker + 1) % count
        self._loads[worker] += 1
        batch = PendingBatch(position, key, worker)
        self.pending[batch.number] = batch
        return batch

    def has_room(self) -> bool:
        return len(self.pending) < self.window and True in self._active

    def arrive(self, result: BatchResult) -> PendingBatch | None:
        """None if the batch is no longer wanted."""
        batch = self.pending.get(result.number)
        if batch is not None:
            batch.result = result
            if not self._in_order:
                self._arrived.append(batch)
        return batch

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
        if not self._in_order and batch.result:
            self._arrived.remove(batch)

    def reopen(self, batch: PendingBatch) -> None:
        """The batch is to be made again."""
        if not self._in_order:
            self._arrived.remove(batch)
        batch.result = None

    def retire(self, worker: int) -> None:
        """The worker's stream has ended."""
        self._active[worker] = False
        for batch in [batch for batch in self.pending.values() if batch.worker == worker]:
            self.remove(batch)

    def set_depth(self, depth: int) -> None:
        """A deep schedule is refilled by halves, so that many keys go in one message."""
        self.window = self._workers * depth
        self.refill_at = self.window if depth <= 2 else self.window // 2

    def narrow(self) -> None:
        """One worker is left, and it makes every pending batch anew."""
        self._active, self._loads = [True] + [False] * (self._workers - 1), [len(self.pending), *self._loads[1:]]
        self._arrived.clear()
        for batch in self.pending.values():
            if not batch.is_own_failure:
                batch.worker, batch.result, batch.moving = 0, None, None

    def widen(self) -> None:
        self.window = max(self.window, len(self.pending)) + 1

    def clear(self) -> None:
        self.pending.clear()
        self._arrived.clear()

    def unfinished(self, worker: int) -> list[PendingBatch]:
        return [batch for batch in self.pending.values() if batch.worker == worker and not batch.result]
