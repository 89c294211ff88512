"""One pass over the data: draw keys, take the results in order, hand out batches.

Invariants:
- The sampler is drawn from exactly when torch would draw, so random numbers match torch's.
- A sample's own error leaves the epoch able to go on, as in torch. Any other failure, and any
  interruption outside a wait, ends the epoch and its workers: half a step is never built on.
- The checkpoint's mark moves as the very last step before a batch is returned.
"""

import os
import threading
import warnings
from time import perf_counter
from typing import Any

from .. import _torch
from .._batches.recipe import Made, Plan
from .._errors import warn
from .._transport.messages import Begin
from .._wire.failures import summarize
from . import checkpoint
from .checkpoint import Mark, Progress, Resume
from .crews import LocalCrew, WorkerCrew
from .device import delivery_for
from .dispatch import Dispatch
from .history import History
from .ledger import Ledger
from .opening import draw_seeds
from .order import END, Order, counts_its_passes, nested
from .pace import DEEP, JUDGED_EVERY, may_deepen
from .schedule import Schedule, Slot
from .setup import Setup
from .skips import count_skips, stand_ins

_PREFETCH_WITHOUT_WORKERS = 2


class Epoch:
    def __init__(self, setup: Setup, history: History, inherited: WorkerCrew | None = None) -> None:
        began = perf_counter()
        self.setup, self._history, self._tally = setup, history, history.tally
        self._is_stream = setup.recipe.is_stream
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._keeps_workers = setup.persistent
        self._over: str | None = None  # why no batch can follow; "" at the natural end
        self._last_good: Slot | None = None
        self._delivery = delivery_for(setup, history.gpu)
        self._dispatch: Dispatch | None = None
        try:
            self._start(history.resume, inherited)
        except BaseException:
            if inherited:
                inherited.close(0)
            self._end("it failed to start", 0)
            raise
        history.resume = None
        history.epochs.add(self)
        self._counted_until = perf_counter()
        self._tally.seconds += self._counted_until - began
        self._tally.waited += self._counted_until - began

    def _start(self, resume: Resume | None, inherited: WorkerCrew | None) -> None:
        setup, history = self.setup, self._history
        options, dataset = setup.options, setup.recipe.dataset
        within = resume.state if resume and resume.state["started"] else None
        number = within["epoch"] if within else history.clock.next
        told = history.told_epoch if hasattr(type(dataset), "set_epoch") else None
        if within and within["dataset_epoch"] is not None and hasattr(type(dataset), "set_epoch"):
            told = within["dataset_epoch"]
            dataset.set_epoch(told)
        self._order = order = None if self._is_stream else Order(setup, number, history.has_resumed)
        same_rank = bool(resume and resume.state["rank"] == setup.rank)
        if order and resume and not within and resume.order["origin"]:
            order.restore(resume.order["origin"], same_rank=same_rank, epochs=False)
        pipe_seed, base_seed = draw_seeds(setup, order, number, within, inherited.base_seed if inherited else None)

        self._dispatch = dispatch = Dispatch(setup, history, inherited)
        crew = dispatch.crew
        history.told_epoch, history.clock.next = None, number + 1
        cursors = resume.cursors_for(setup, crew.width) if resume else (None,) * crew.width
        mark = Mark(cursors=cursors)
        if resume and within:
            mark = Mark(
                *(within["batches"], tuple(within["ahead"]), within["skipped"], END),
                *(resume.order["state"], resume.order["exhausted"], cursors, within["next_worker"]),
            )
            if order:
                order.resume(resume.order, mark.batches, same_rank)
            elif any(cursor and cursor.state is None and not cursor.ended for cursor in cursors):
                warn(
                    f"This stream has no exact state of its own, so its first {mark.batches} batches are loaded "
                    "again and dropped. That is right only if it gives the same order each time: use seed=, or "
                    "give it state_dict() and load_state_dict()."
                )
        self._ledger, self._position = Ledger(mark, options.max_skipped_samples), mark.batches
        self.progress = Progress(number, base_seed, order, checkpoint.dataset_epoch(setup, told), mark)
        self.progress.pipe_seed = pipe_seed
        history.progress = self.progress

        depth = self._depth(crew)
        self._prefetches, self._drawing = depth > 0, True
        self._schedule = Schedule(crew.width, max(depth, 1), setup.in_order, mark.next_worker)
        if isinstance(crew, WorkerCrew):
            crew.base_seed = base_seed
            # New workers have the dataset as it is now; a replacement of an old one has not.
            told = self.progress.dataset_epoch if told is not None else crew.dataset_epoch
            crew.dataset_epoch = told
        else:
            told = None
        plan = Plan(
            *(options.seed, number, setup.rank, 0, options.concurrency, options.max_skipped_samples > 0),
            *(told, pipe_seed, None, history.has_resumed),
        )
        begin = Begin(plan, crew.width, setup.world_size, base_seed, None, setup.in_order, [])
        dispatch.start(self._schedule, self._ledger, begin)
        self._paced = isinstance(crew, WorkerCrew) and may_deepen(setup, crew.shares_memory)
        if self._paced:
            self._set_pace()
        if self._prefetches or options.seed is not None:
            self._fill()

    def _depth(self, crew: WorkerCrew | LocalCrew) -> int:
        """Batches with each worker: those that `concurrency` has in flight, and `prefetch_factor` more."""
        setup = self.setup
        size = getattr(setup.index_sampler, "batch_size", None) if setup.recipe.batched else 1
        in_flight = 0
        if setup.options.concurrency > 1:
            in_flight = -(-setup.options.concurrency // (size if isinstance(size, int) and size > 0 else 8))
        if isinstance(crew, LocalCrew):
            return in_flight and in_flight + _PREFETCH_WITHOUT_WORKERS
        return in_flight + setup.prefetch_factor

    def _set_pace(self) -> None:
        pace = self._history.pace
        # After a `break`, persistent workers' generators stand wherever their last batch left them.
        leaves_no_trace = not self.setup.persistent or self.setup.options.seed is not None or pace.draws_nothing
        self._schedule.set_depth(DEEP if pace.is_deep and leaves_no_trace else self.setup.prefetch_factor)

    def _fill(self) -> None:
        schedule, order, dispatch = self._schedule, self._order, self._dispatch
        assert dispatch
        drawn = []
        while self._drawing and schedule.has_room():
            position, failure = self._position, None
            try:
                key = order.draw() if order else self.setup.batch_size or 1
            except Exception as error:
                if not position and self._prefetches:
                    raise
                key, failure = None, error
            if key is END:
                self._drawing = False
                break
            self._position += 1
            slot = schedule.add(position, key)
            if order:
                slot.sampler_state, slot.exhausted = order.state, order.exhausted
                if self._ledger.not_yet_drawn and position in self._ledger.not_yet_drawn:
                    schedule.remove(slot)
                    self._ledger.close(slot, False)
                    continue
            if failure:  # it is raised in its turn, after the batches that were drawn before it
                made = Made()
                made.error, self._drawing = failure, False
                schedule.arrive(slot.number, made)
            else:
                drawn.append(slot)
        if drawn and not dispatch.is_lent:
            dispatch.crew.submit(drawn)

    def next(self) -> Any:
        asked = perf_counter()
        with self._lock:
            if self._over is not None or self._pid != os.getpid():
                self._refuse()
            dispatch = self._dispatch
            assert dispatch
            self._steady = dispatch.patience.is_speaking = False
            try:
                slot, made, batch = self._take(dispatch, asked)
            except BaseException as error:
                if dispatch.is_closing:
                    self._end("the loader was closed", 0)
                elif not (self._steady or dispatch.crew.asleep or dispatch.patience.is_speaking):
                    self._end(f"it failed with {summarize(error):.200}", 0)
                raise
            tally, now = self._tally, perf_counter()
            tally.samples += made.count
            tally.batches += 1
            tally.waited += now - asked
            tally.seconds += now - self._counted_until
            tally.fetching += made.fetch_seconds
            tally.collating += made.collate_seconds
            tally.sending += made.send_seconds
            if tally.trace is not None:
                tally.trace.append((slot.worker, made, asked, now))
            self._counted_until = now
            if self._paced and not tally.batches % JUDGED_EVERY:
                self._history.pace.judge(tally.seconds, tally.waited, bool(dispatch.crew.shared_bytes(False)))
                self._set_pace()
            mark = self._ledger.mark()
        progress = self.progress
        progress.previous, progress.mark = progress.mark, mark
        return batch

    def _refuse(self) -> None:
        if self._over == "":
            raise StopIteration
        reason = self._over or "it belongs to the process that this one was forked from"
        raise RuntimeError(f"This iterator can't go on: {reason}. Call iter() on the loader again.")

    def _take(self, dispatch: Dispatch, asked: float) -> tuple[Slot, Made, Any]:
        schedule, ledger = self._schedule, self._ledger
        while True:
            if not schedule.slots:
                self._fill()
                if not schedule.slots:
                    self._finish()
            slot = schedule.ready() or dispatch.await_slot(asked)
            made = slot.made
            assert made
            error = None
            if not made.is_plain or slot.skips or not made.count:
                error = self._look_into(slot, made, dispatch)
                if error is None and not made.count and not made.end and self._stand_in(slot, dispatch):
                    continue
            if made.end:
                schedule.retire(slot.worker)
            else:
                schedule.remove(slot)
                ledger.close(slot, self._is_stream)
            if self._prefetches and len(schedule.slots) <= schedule.refill_at:
                self._fill()
                if type(dispatch.crew) is LocalCrew:
                    dispatch.crew.start_jobs()
            if error is not None:
                made.error, self._steady = None, True
                try:
                    raise error
                finally:
                    del error  # else its traceback would keep this frame, and so itself
            if made.count:
                self._last_good = slot
                dispatch.delivered += 1
                self._steady = True
                if self._is_stream:
                    self._check_length()
                batch = self._deliver(slot, made) if self._delivery else dispatch.crew.open(made)
                return slot, made, batch

    def _look_into(self, slot: Slot, made: Made, dispatch: Dispatch) -> BaseException | None:
        """Take note of all that came with a batch. Returns the error to raise in its place."""
        if made.cursor:
            self._ledger.note_cursor(slot.worker, made.cursor)
        if made.slow:
            self._tally.note_slow(made.slow)
        if made.digest or made.drew_from or made.end:
            dispatch.advise(slot.worker, made)
        if made.undrawn:
            self._history.pace.draws_nothing = True
        if made.error is not None:
            return dispatch.crew.revive(made.error, slot.worker)
        return count_skips(slot, made, dispatch, self._ledger, self._tally) if made.skips or slot.skips else None

    def _deliver(self, slot: Slot, made: Made) -> Any:
        delivery, dispatch = self._delivery, self._dispatch
        assert delivery and dispatch

        def begin(slot: Slot, made: Made) -> None:
            buffers = made.buffers
            slot.moving = [delivery.start(dispatch.crew.open(made), buffers)]

        if slot.moving is None:
            begin(slot, made)
        batch = delivery.finish(slot.moving.pop())
        if delivery.runs_ahead and self._prefetches:
            self._steady = False
            dispatch.listen(0)
            following = self._schedule.ready()
            if following and following.made and following.made.count and following.made.error is None:
                begin(following, following.made)
        return batch

    def _stand_in(self, slot: Slot, dispatch: Dispatch) -> bool:
        """Fill a batch that has lost every sample with another's, so that all ranks have as many batches."""
        if self._is_stream or not _torch.is_distributed():
            return False
        slot.stand_ins = slot.stand_ins or stand_ins(slot, self._last_good, self._schedule, self._fill, self.setup)
        slot.sent_key, slot.omit = next(slot.stand_ins)
        self._schedule.reopen(slot)
        dispatch.crew.submit([slot])
        return True

    def _check_length(self) -> None:
        reported, given = self.setup.reported_length, self._ledger.batches
        if reported is not None and given > reported:
            warnings.warn(  # it begins as torch's does, as programs filter it by its text
                f"Length of IterableDataset {self.setup.recipe.dataset} was reported to be {reported}(when accessing "
                f"len(dataloader)), but {given} samples have been fetched. For multiprocessing data-loading, this "
                "usually means that every worker gives the whole stream: shard it by get_worker_info().",
                stacklevel=5,
            )

    def _finish(self) -> None:
        self.progress.mark, self.progress.finished = self._ledger.mark(), True
        self._steady = True
        crew = self._dispatch.crew if self._dispatch and not self._dispatch.is_lent else None
        if self._keeps_workers and isinstance(crew, WorkerCrew):
            self._over = ""
            crew.rest()
            if self._delivery:
                self._delivery.close()
        else:
            self._end("")
        raise StopIteration

    def _end(self, reason: str, *grace: float) -> None:
        self._over = self._over if self._over is not None else reason
        dispatch, self._dispatch = self._dispatch, None
        if dispatch and not dispatch.is_lent:
            dispatch.crew.close(*grace)
        if self._delivery:
            self._delivery.close()
        if hasattr(self, "_schedule"):
            self._schedule.clear()

    def lend_workers(self, setup: Setup) -> WorkerCrew | None:
        """Give the persistent workers to the next epoch, if they can serve it."""
        if self._pid != os.getpid():
            return None
        with self._lock:
            dispatch, self._keeps_workers = self._dispatch, False
            if not dispatch or dispatch.is_lent or not isinstance(dispatch.crew, WorkerCrew):
                return None
            if dispatch.crew.closed or dispatch.has_news or not setup.can_share_workers(self.setup):
                return None
            dispatch.lend()
            return dispatch.crew

    def is_other_than_start_of(self, number: int) -> bool:
        """An epoch's number matters only where the order or the draws follow from it."""
        counts = self.setup.options.seed is not None or any(map(counts_its_passes, nested(self.setup.index_sampler)))
        return bool(self.progress.mark.batches or (counts and self.progress.epoch != number))

    def shared_bytes(self) -> int:
        dispatch = self._dispatch
        return dispatch.crew.shared_bytes() if dispatch and not dispatch.is_lent else 0

    def close(self) -> None:
        """Safe from any thread and from a signal handler."""
        if self._pid != os.getpid():
            return
        if self._lock.acquire(blocking=False):
            try:
                self._end("the loader was closed")
            finally:
                self._lock.release()
        elif dispatch := self._dispatch:  # whoever is in next() tidies up
            dispatch.is_closing = True
            dispatch.crew.interrupt()
