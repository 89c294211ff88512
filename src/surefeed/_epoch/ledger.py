"""The account of what an epoch has handed out, from which each checkpoint's mark is made."""

from .._batches.recipe import Cursor
from .checkpoint import Mark
from .schedule import Slot


class Ledger:
    def __init__(self, start: Mark, max_skipped: int) -> None:
        self.max_skipped = max_skipped
        self.batches, self.skipped, self.cursors = start.batches, start.skipped, start.cursors
        self._last: tuple[object, bytes | None, bool] = start.key, start.sampler_state, start.exhausted
        self._ahead: dict[int, tuple[object, bytes | None, bool]] = {}
        self.not_yet_drawn = set(start.ahead)  # handed out before the resume
        self._next_worker = start.next_worker

    @property
    def may_skip(self) -> bool:
        return self.skipped < self.max_skipped

    def note_cursor(self, worker: int, cursor: Cursor) -> None:
        self.cursors = (*self.cursors[:worker], cursor, *self.cursors[worker + 1 :])

    def close(self, slot: Slot, in_stream: bool) -> None:
        """The slot's batch is handed out, or left out for good."""
        self._next_worker = slot.worker + 1
        last = slot.key, slot.sampler_state, slot.exhausted
        if in_stream:
            self.batches += 1
        elif slot.position == self.batches and not self._ahead:
            self.batches, self._last = slot.position + 1, last
        else:
            self._ahead[slot.position] = last
        if self.not_yet_drawn:
            self.not_yet_drawn.discard(slot.position)
        while self._ahead and self.batches in self._ahead:
            self._last = self._ahead.pop(self.batches)
            self.batches += 1

    def mark(self) -> Mark:
        ahead = (*self._ahead, *self.not_yet_drawn) if self._ahead or self.not_yet_drawn else ()
        return tuple.__new__(Mark, (self.batches, ahead, self.skipped, *self._last, self.cursors, self._next_worker))
