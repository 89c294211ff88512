"""Keep the schedule full: draw keys from the order, exactly when torch would, and submit them."""

import collections
from collections.abc import Sequence

from surefeed._batches.spec import BatchResult
from surefeed._checkpoint.position import PositionTracker
from surefeed._epoch.schedule import PendingBatch
from surefeed._epoch.supervisor import Supervisor
from surefeed._order.order import END, Order


class Feeder:
    def __init__(
        self, order: Order, tracker: PositionTracker, supervisor: Supervisor, early: Sequence[PendingBatch] = ()
    ) -> None:
        """`early` are batches of this epoch that workers were given during the last."""
        self._early = collections.deque(early)
        self._order, self._tracker, self._supervisor = order, tracker, supervisor
        self._schedule, self._position = supervisor.schedule, tracker.batches
        self._drawing = True

    def fill(self) -> None:
        schedule, order, tracker = self._schedule, self._order, self._tracker
        drawn = []
        while self._drawing and (self._early or schedule.has_room()):
            position, failure = self._position, None
            try:
                key = order.draw()
            except Exception as error:  # it is raised in its turn, after the batches that were drawn before it
                if not position and schedule.prefetches:
                    raise
                key, failure = None, error
            if key is END:
                self._drawing = False
                break
            self._position += 1
            early = self._early.popleft() if self._early else None
            if early and (early.position, early.key) == (position, key):
                schedule.adopt(early)
                continue
            self._early.clear()
            batch = schedule.add(position, key)
            batch.sampler_state, batch.exhausted = order.state, order.exhausted
            if tracker.not_yet_drawn and position in tracker.not_yet_drawn:
                schedule.remove(batch)
                tracker.close(batch)
            elif failure:
                result = BatchResult()
                result.number, result.error, self._drawing = batch.number, failure, False
                batch.is_own_failure = True
                schedule.arrive(result)
            else:
                drawn.append(batch)
        if drawn:
            self._supervisor.submit(drawn)
        if not self._drawing and self._supervisor.run_ahead:
            self._supervisor.run_ahead.fill(schedule, self._supervisor.executor)
