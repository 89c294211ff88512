"""One pass over the data: its lifetime, its position, and the handing out of its batches.

Invariants:
- A sample's own error leaves the epoch able to go on, as in torch. Any other failure, and any
  interruption outside a wait, ends the epoch and its workers: half a step is never built on.
- The checkpoint's position moves as the very last step before a batch is returned.
"""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch

from surefeed._base import cuda, integrations, torch_internals
from surefeed._base.errors import warn
from surefeed._base.options import Options
from surefeed._batches import map_fetcher
from surefeed._batches.spec import BatchResult, Reading
from surefeed._batches.stream_fetcher import OtherOrder
from surefeed._config import LoaderConfig
from surefeed._epoch import changes
from surefeed._epoch.changes import ChangesWithinEpoch
from surefeed._epoch.device import delivery_for
from surefeed._epoch.dispatch import Dispatcher
from surefeed._epoch.loader_state import LoaderState, open_epoch
from surefeed._epoch.schedule import PendingBatch, SkipBudget, StandIns, Tails
from surefeed._epoch.sharing import Readers
from surefeed._epoch.worker_group import Generators, KeptWorkers
from surefeed._executors.protocol import StartMethod, open_batch
from surefeed._objects import pickler
from surefeed._objects.parts import length_of
from surefeed._position import samplers
from surefeed._position.position import Resume

OTHER_ORDER = (
    "The loader gives other samples than when the framework saved its checkpoint, so nothing is skipped in this epoch. "
    "That is right if your code skips what was seen by itself. Else give the sampler or the stream a seed."
)
_COUNTING_SECONDS = 1.0
_MOST_LEFT = 0.05  # of a rank's batches, which an early end may leave out with no warning
_THREAD_EXIT_SECONDS = 0.5
_EXIT_SECONDS = 10.0  # for another thread to leave its wait and stop its workers
_with_workers: "weakref.WeakSet[Epoch]" = weakref.WeakSet()


class Handover(NamedTuple):
    """What an epoch with persistent workers leaves to the next one."""

    workers: KeptWorkers | None
    base_seed: int | None  # torch draws no new one for persistent workers


class Epoch:
    def __init__(self, config: LoaderConfig, state: LoaderState, earlier: Handover | None = None) -> None:
        self._began = perf_counter()
        self.config, self._state, self._counters = config, state, state.counters
        self._counters.begin_epoch()
        self.unasked = state.position.resume if state.position.is_unasked else None  # a framework has loaded it
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._keeps_workers = config.persistent
        self._over: str | None = None  # why no batch can follow; "" at the natural end
        self._is_between_steps, self._is_first, self._is_exiting = False, True, False
        self._first_copy_seconds, self._thread = 0.0, threading.current_thread()
        self._stand_ins = StandIns(config)
        # Planned rows need no persistent workers. Keep the workers' base seed, so that random numbers match torch's.
        self._workerless_seed: int | None = None
        with contextlib.ExitStack() as on_failure:
            kept, kept_seed = earlier or (None, None)
            if kept:
                on_failure.callback(kept.close)
            self._delivery = delivery_for(config, state.gpu)
            self._open(kept, kept_seed, on_failure)
            on_failure.pop_all()
        state.position.note_running()
        self._agreement = state.agreement(config)
        self._ballot = self._agreement.begin() if self._agreement else 0
        changes.advise_at_start(config, state.notices)
        state.epochs.add(self)
        if self._dispatcher and self._dispatcher.workers.are_processes:
            _with_workers.add(self)
        self._counted_until = perf_counter()
        self._counters.add_opening(self._counted_until - self._began)
        self._opening_seconds: float | None = self._counted_until - self._began  # until the first batch is handed out

    # The start.

    def _open(self, kept: KeptWorkers | None, kept_seed: int | None, on_failure: contextlib.ExitStack) -> None:
        config, state = self.config, self._state
        for other in list(state.epochs):
            other.note_if_all_handed_out()
        self.progress, epoch_config = open_epoch(config, state.position, kept_seed)
        self._open_order()

        generators: Generators = {}
        patches = state.changes.patches(config, kept.config.patches) if kept else ()
        if kept and patches is None:
            generators, kept = kept.stop_and_keep_generators(), None
        elif config.persistent and not kept:
            state.changes.note_same(config.spec)
        self._tails = self._tails_to_join()
        sends_tails = self._tails.wanted if self._tails else ""

        gpu = self._delivery.gpu if self._delivery else None
        epoch_config = epoch_config._replace(patches=patches or (), sends_tails=sends_tails, gpu=gpu)
        are_rows_planned = not kept and self._needs_no_workers(gpu)
        if are_rows_planned and config.persistent:
            self._workerless_seed = epoch_config.base_seed
        dispatcher = Dispatcher(config, state, self._order, epoch_config)
        dispatcher.start(kept, are_rows_planned=are_rows_planned)
        on_failure.callback(dispatcher.close, at_once=True)
        if config.persistent and not kept and state.start.method.name in ("fresh", "ray"):
            state.changes.note_same(config.spec)  # packing the dataset has touched it
        self._begin(dispatcher, generators)
        self._dispatcher: Dispatcher | None = dispatcher

    def _open_order(self) -> None:
        config, resume = self.config, self._state.position.resume
        self._order = self.progress.order
        if resume and resume.started:
            self._resume_order(resume)
        if resume and resume.had_no_workers(config):
            reason = "the checkpoint was saved by a loader that could use no workers"
            self._state.start.learn(StartMethod("none", reason))
        if config.num_workers and not samplers.is_stock(config.index_sampler):
            asked = perf_counter()
            self._order.peek()  # a sampler may tell the dataset the epoch as it starts, which workers must hear
            self._counters.add_sampling(perf_counter() - asked)

    def _resume_order(self, resume: Resume) -> None:
        try:
            self._order.resume(resume.order(self.config), resume.batches, resume.saved_cursors())
        except OtherOrder:
            # The program never asked for this state, and its sampler may well skip what was seen by itself.
            if not self._state.position.is_unasked:
                raise
            self._state.notices.warn_once("other order", OTHER_ORDER)
            self._order.start_over()
            self._state.position.resume_from_start()

    def _needs_no_workers(self, gpu: int | None) -> bool:
        """Say whether the batches are planned rows, which are gathered sooner than a worker could send them."""
        config, options, spec = self.config, self.config.options, self.config.spec
        asks_for_processes = config.context or options.cluster or spec.worker_init_fn
        if not config.num_workers or not options.optimize or asks_for_processes:
            return False
        if spec.kind != "map" or not samplers.is_stock(config.index_sampler):
            return False
        is_for_gpu = gpu is not None and options == Options(device=options.device)
        if not is_for_gpu and cuda.runtime.chosen_device() is None:
            return False
        return map_fetcher.needs_no_workers(spec, self._order.peek(), is_for_gpu=is_for_gpu)

    def _tails_to_join(self) -> Tails | None:
        """Decide whether short last batches are joined. With several ranks, that could make a collective hang."""
        config, spec, resume = self.config, self.config.spec, self._state.position.resume
        if spec.kind != "stream" or config.num_workers < 2 or (spec.batch_size or 1) < 2:
            return None
        needs_length = config.world_size == 1 and any(each.needs_exact_length() for each in integrations.loaded())
        if needs_length or (resume and resume.reading.kind == "format 3"):
            return Tails(length_of(spec.dataset), spec.batch_size or 1, spec.drop_last)
        return Tails(None, spec.batch_size or 1, True) if spec.drop_last and config.world_size == 1 else None

    def _begin(self, dispatcher: Dispatcher, generators: Generators) -> None:
        """Set up the position, which needs the number of workers, and send the first requests."""
        config, position, progress = self.config, self._state.position, self.progress
        if position.resume:
            position.resume.move(progress, config, dispatcher.workers.width)
        else:
            progress.cursors, progress.reading = (None,) * dispatcher.workers.width, position.next_reading()
        has_workers = dispatcher.workers.are_processes
        is_watched = config.spec.kind == "stream" and has_workers and "dataset" not in progress.shard_streams
        if not is_watched:
            progress.set_reading(Reading("unwatched"))
        progress.begin()
        position.begin_epoch(progress)
        self._skips = SkipBudget(config.options.max_skipped_samples, self.progress, self._counters)
        self._changes = ChangesWithinEpoch(config.spec, self._state.notices) if has_workers else None
        self._is_training = torch.is_grad_enabled()
        dispatcher.begin(progress, self._skips, generators)
        state = self._state
        self._readers = None
        if is_watched:
            ranks = self.config.world_size if position.is_same_on_all_ranks else 1
            self._readers = Readers(dispatcher, self.progress, state.epoch_starts, state.notices, ranks)
        position.draws.note_draws()

    def note_read_ahead(self, holds_one_back: Callable[[], bool] | None) -> None:
        """Record that the caller takes a batch ahead. The function says whether it holds one at the moment."""
        self.progress.holds_one_back = holds_one_back

    # Handing out.

    def next(self) -> Any:
        asked = perf_counter()
        with self._lock:
            dispatcher = self._dispatcher
            if self._over is not None or self._pid != os.getpid() or dispatcher is None:
                self._refuse()
            try:
                self._is_between_steps = False
                taken = self._take(dispatcher, asked)
                agreement = self._agreement
                if agreement and not agreement.all_go_on(self._ballot, bool(taken), dispatcher.workers.timer):
                    self._note_left(1 + self._count_rest(dispatcher) if taken else 0)
                elif taken:
                    pending, result, batch = taken
                    now = perf_counter()
                    self._counters.add_batch(pending.worker, result, self._counted_until, asked, now)
                    if self._opening_seconds is not None:
                        self._note_start(self._opening_seconds, now - asked, result)
                    self._counted_until = now
                    self.progress.publish()
                    return batch
            except BaseException as error:  # passed on
                if dispatcher.is_closing:
                    self._end("the loader was closed", at_once=not self._is_exiting)
                    if self._is_exiting:
                        self._refuse()
                elif not (self._is_between_steps or dispatcher.is_whole):
                    self._end(f"it failed with {pickler.summarize(error):.200}")
                raise
            self._finish(dispatcher)

    def _note_start(self, opening: float, waited: float, first: BatchResult) -> None:
        """Record the start-up time, which is the first wait minus that batch's load time."""
        making = first.fetch_seconds + first.collate_seconds + first.send_seconds + self._first_copy_seconds
        self._counters.add_start(opening + max(0.0, waited - making))
        self._opening_seconds = None

    def _take(self, dispatcher: Dispatcher, asked: float) -> tuple[PendingBatch, BatchResult, Any] | None:
        """Return the next batch, after its pending batch and its result, or None at the end."""
        progress, listens_first = self.progress, self._delivery is not None
        while batch := dispatcher.next_batch(asked, listens_first=listens_first) or self._join(dispatcher, asked):
            result, error = batch.result, None
            assert result
            if self._is_first or len(progress.cursors) != dispatcher.workers.width:
                self._note_workers(dispatcher)
            if not result.is_plain or batch.skips or not result.count:
                if result.has_other_order and dispatcher.tries_other_start(batch):
                    continue
                if self._readers and not self._readers.admits(batch, result):
                    continue
                error = self._record_extras(batch, result)
                if error is None and self._put_off_if_incomplete(dispatcher, batch, result):
                    continue
                if result.cursor:
                    progress.note_cursor(batch.worker, result.cursor)
            if not result.end:
                progress.close(batch)
            dispatcher.release(batch, ends_stream=result.end)
            if error is not None:
                result.error, self._is_between_steps = None, True
                try:
                    raise error
                finally:
                    del error  # else its traceback would keep this frame, and so itself
            if result.count:
                try:
                    return batch, result, self._hand_out(dispatcher, batch, result)
                except Exception:  # passed on in the batch's place. Ctrl-C instead ends the epoch, with none lost.
                    self._is_between_steps = True
                    raise
        return None

    def _note_workers(self, dispatcher: Dispatcher) -> None:
        """Follow the number of workers, which may change within the epoch."""
        self._is_first = False
        self._state.position.draws.note_draws()
        if len(self.progress.cursors) != dispatcher.workers.width:
            self._readers = None if self._readers and not dispatcher.workers.are_processes else self._readers
            self.progress.set_width(dispatcher.workers.width)

    def _record_extras(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Take note of all that came with a batch. Returns the error to raise in its place."""
        self._counters.add_extras(result)
        if result.error is not None:
            return pickler.revive(result.error, batch.worker)
        if (result.skips or batch.skips) and not self._stand_ins.fills(batch):
            return self._skips.spend(batch, result)
        return None

    def _put_off_if_incomplete(self, dispatcher: Dispatcher, batch: PendingBatch, result: BatchResult) -> bool:
        """Put the batch off if other samples must join or replace its own. Returns whether it was put off."""
        if result.tail and result.cursor and self._tails:
            if not self._tails.holds_back(batch.worker, result.tail, result.cursor, self.progress.cursors):
                return False
            dispatcher.release(batch, ends_stream=True)
            return True
        is_lost = not result.count and not batch.is_own_failure and self._order.is_shared
        if not is_lost or not torch_internals.is_distributed():
            return False
        dispatcher.make_again(batch, *self._stand_ins.next_for(batch, dispatcher.other_batches(batch)))
        return True

    def _join(self, dispatcher: Dispatcher, asked: float) -> PendingBatch | None:
        """Return the first batch that is made of what the workers had left when all their streams ended."""
        progress = self.progress
        of_workers = sum(cursor.batches for cursor in progress.cursors if cursor and cursor.samples)
        handed_out = max(0, progress.batches - progress.reading.batches_before - of_workers)
        keys = self._tails.joined()[handed_out:] if self._tails and (self._tails.length or not of_workers) else []
        if keys:
            dispatcher.add_last(keys)
        return dispatcher.next_batch(asked, listens_first=False) if keys else None

    def _hand_out(self, dispatcher: Dispatcher, batch: PendingBatch, result: BatchResult) -> Any:
        self._stand_ins.note_good(batch)
        if self._changes:
            self._changes.look()
        if self.config.reported_length is not None:
            self._check_length(self.config.reported_length)
        if not self._delivery:
            return open_batch(result)
        began = perf_counter()
        if dispatcher.prefetches:
            delivered = self._delivery.deliver(result, (later.result for later in dispatcher.ready_ahead()))
        else:
            delivered = self._delivery.deliver_now(result)
        seconds = perf_counter() - began
        self._counters.add_copy(seconds)
        self._first_copy_seconds = self._first_copy_seconds or seconds
        return delivered

    def _check_length(self, reported: int) -> None:
        if (given := self.progress.batches) > reported:
            warn(  # it begins as torch's does, as programs filter it by its text
                f"Length of IterableDataset {self.config.spec.dataset} was reported to be {reported}(when accessing "
                f"len(dataloader)), but {given} samples have been fetched. Its __len__ may be out of date, or may "
                "give one worker's share and not the whole.",
                UserWarning,
            )

    def _note_left(self, batches: int) -> None:
        self._counters.add_left(batches)
        if batches > max(1, _MOST_LEFT * (batches + self.progress.batches)):
            text = (
                f"Another rank's data have ended after {self.progress.batches:,} batches, so this rank leaves out "
                f"{batches:,} or more. Give the ranks equal shares, as a ShardStream does with sizes=."
            )
            self._state.notices.warn_once("left", text)

    def _count_rest(self, dispatcher: Dispatcher) -> int:
        """Count the batches that this rank will not hand out. A stream is read on a little, if that is harmless."""
        config, progress = self.config, self.progress
        if self._order.is_shared and not self._order.earlier and (length := length_of(config.index_sampler)):
            return max(0, length - progress.batches)
        lives_on = config.persistent or not config.num_workers
        if lives_on and any(cursor and cursor.state for cursor in progress.cursors):
            return 0
        count, deadline = 0, perf_counter() + _COUNTING_SECONDS
        progress.forget_cursors()
        while (batch := dispatcher.next_within(deadline - perf_counter())) and batch.result:
            if batch.result.count:
                count += 1
            dispatcher.release(batch, ends_stream=batch.result.end)
        return count

    # The end.

    def _refuse(self) -> NoReturn:
        if self._over == "":
            raise StopIteration
        if self._is_exiting and threading.current_thread() is not threading.main_thread():
            raise SystemExit from None  # it ends a thread in silence
        reason = self._over or "it belongs to the process that this one was forked from"
        raise RuntimeError(f"This iterator can't go on: {reason}. Call iter() on the loader again.")

    def _finish(self, dispatcher: Dispatcher) -> NoReturn:
        for worker, cursor in self._tails.cursors.items() if self._tails else ():
            self.progress.note_cursor(worker, cursor)
        self._note_whole_pass()
        if self._readers:
            self._readers.finish()
        self.progress.finish()
        self._state.changes.note_epoch(perf_counter() - self._began)
        if self._keeps_workers and dispatcher.workers.rest():
            self._over = ""
            if self._delivery:
                self._delivery.close()
        else:
            self._end("")
        raise StopIteration

    def _note_whole_pass(self) -> None:
        """Record the end of a training pass, so that a `DistributedSampler` that repeats its order is noticed."""
        if self._is_training and self._state.position.progress is self.progress:
            samplers.end_pass(self.config.index_sampler)

    def note_if_all_handed_out(self) -> None:
        """Count the pass as whole if the loop has taken exactly `len(loader)` batches."""
        sampler = self.config.index_sampler
        is_open = not self.progress.finished and samplers.is_stock(sampler)
        if is_open and self.progress.published.batches == length_of(sampler):
            self._note_whole_pass()

    def _end(self, reason: str, *, at_once: bool = False) -> None:
        self._over = self._over if self._over is not None else reason
        self.leave()
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is None:
            return
        self.note_if_all_handed_out()
        self._stand_ins.close()
        self._readers = None
        if self._delivery:
            self._delivery.close()
        dispatcher.close(at_once=at_once)
        self._order.close()

    def leave(self) -> None:
        """Tell the other ranks that this loop takes no more batches."""
        if self._agreement and self._pid == os.getpid():
            self._agreement.leave(self._ballot)

    def hand_over(self, config: LoaderConfig) -> Handover:
        """Give the persistent workers to the next epoch, if they can serve it."""
        kept = None
        if self._pid == os.getpid() and self.config.persistent:
            with self._lock:
                self._keeps_workers = False
                if self._dispatcher and config.can_share_workers(self.config):
                    kept = self._dispatcher.workers.lend()
        return Handover(kept, kept.config.base_seed if kept else self._workerless_seed)

    def is_other_than_start_of(self, number: int) -> bool:
        """Say whether this epoch can't serve as that one's start. Numbers count only if the data depend on them."""
        nested = samplers.nested(self.config.index_sampler)
        counts = self.config.options.seed is not None or any(map(samplers.counts_its_passes, nested))
        return bool(self.progress.published.batches or (counts and self.progress.epoch != number))

    def shared_bytes(self) -> int:
        usage = self._dispatcher.workers.usage() if self._dispatcher else None
        return usage.transport_bytes + usage.dataset_bytes if usage else 0

    def close(self) -> None:
        """End the epoch and its workers. This is safe from any thread, and from a signal handler."""
        if self._pid != os.getpid():
            return
        self._workerless_seed = None
        if self._lock.acquire(blocking=False):
            try:
                self._end("the loader was closed")
            finally:
                self._lock.release()
        elif dispatcher := self._dispatcher:  # whoever is in next() tidies up
            dispatcher.interrupt()

    def close_at_exit(self) -> None:
        """End the epoch at the program's exit. A daemon thread that is within `next` stops the workers itself."""
        self._is_exiting = True
        if self._pid == os.getpid() and (dispatcher := self._dispatcher):
            dispatcher.note_closing()
            if self._lock.acquire(timeout=_EXIT_SECONDS):
                self._lock.release()
                self.close()
            if self._thread.daemon and self._thread is not threading.current_thread():
                self._thread.join(_THREAD_EXIT_SECONDS)  # torch aborts if it frees a tensor while Python shuts down


@atexit.register
def _close_all() -> None:
    for epoch in list(_with_workers):
        epoch.close_at_exit()
