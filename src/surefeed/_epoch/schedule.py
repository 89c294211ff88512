"""Which worker gets the next batch, and which batch is handed out next. No I/O happens here."""

import collections
import itertools
from typing import Any

from .._batches.recipe import Made, Skip

_numbers = itertools.count(1)


class Slot:
    """One batch, from the moment its key is drawn until it is handed out."""

    made: Made | None = None
    sampler_state: bytes | None = None
    exhausted = False  # the sampler had ended when this key was drawn
    omit: tuple[int, ...] = ()
    alone = False
    skips: tuple[Skip, ...] = ()  # samples that killed their worker
    stand_ins: Any = None  # keys still to try, once every sample of its own is lost
    moving: Any = None  # its copy to the device, if that has begun

    def __init__(self, position: int, key: Any, worker: int) -> None:
        self.number = next(_numbers)
        self.position, self.key, self.worker = position, key, worker
        self.sent_key = key


class Schedule:
    def __init__(self, workers: int, depth: int, in_order: bool, first_worker: int = 0) -> None:
        self.slots: dict[int, Slot] = {}  # by number, oldest first
        self._workers, self._in_order = workers, in_order
        self.window = self.refill_at = workers * depth  # keys are drawn when no more slots than this are open
        self._turn = first_worker % workers
        self._loads = [0] * workers
        self._active = [True] * workers
        self._arrived: collections.deque[Slot] = collections.deque()

    def add(self, position: int, key: Any) -> Slot:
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
        slot = Slot(position, key, worker)
        self.slots[slot.number] = slot
        return slot

    def has_room(self) -> bool:
        return len(self.slots) < self.window and True in self._active

    def arrive(self, number: int, made: Made) -> Slot | None:
        """None if the batch is no longer wanted."""
        slot = self.slots.get(number)
        if slot is not None:
            slot.made = made
            if not self._in_order:
                self._arrived.append(slot)
        return slot

    def ready(self) -> Slot | None:
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        for slot in self.slots.values():
            return slot if slot.made else None
        return None

    def remove(self, slot: Slot) -> None:
        del self.slots[slot.number]
        self._loads[slot.worker] -= 1
        if not self._in_order and slot.made:
            self._arrived.remove(slot)

    def reopen(self, slot: Slot) -> None:
        """The slot is to be made again."""
        if not self._in_order:
            self._arrived.remove(slot)
        slot.made = None

    def retire(self, worker: int) -> None:
        """The worker's stream has ended."""
        self._active[worker] = False
        for slot in [slot for slot in self.slots.values() if slot.worker == worker]:
            self.remove(slot)

    def set_depth(self, depth: int) -> None:
        """A deep schedule is refilled by halves, so that many keys go in one message."""
        self.window = self._workers * depth
        self.refill_at = self.window if depth <= 2 else self.window // 2

    def widen(self) -> None:
        self.window = max(self.window, len(self.slots)) + 1

    def clear(self) -> None:
        self.slots.clear()
        self._arrived.clear()

    def unfinished(self, worker: int) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.worker == worker and not slot.made]
