"""One pass over the data: take the results in order, and hand out batches.

Invariants:
- A sample's own error leaves the epoch able to go on, as in torch. Any other failure, and any
  interruption outside a wait, ends the epoch and its workers: half a step is never built on.
- The checkpoint's position moves as the very last step before a batch is returned.
"""

import contextlib
import os
import threading
from time import perf_counter
from typing import Any, NoReturn

from surefeed._checkpoint.position import Position
from surefeed._config import LoaderConfig
from surefeed._epoch import advice
from surefeed._epoch.agreement import agreement_for
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.opening import KeptWorkers, open_epoch
from surefeed._epoch.pipeline import Pipeline
from surefeed._executors.protocol import StartMethod
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.start_method import start_executor
from surefeed._order.samplers import counts_its_passes, nested
from surefeed._pickling.failures import summarize


class Epoch:
    """Owns the pass's lifetime: its lock, its workers and its end. `Pipeline` does the work."""

    def __init__(self, config: LoaderConfig, state: LoaderState, kept: KeptWorkers | None = None) -> None:
        began = perf_counter()
        self.config, self._counters = config, state.counters
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._keeps_workers = config.persistent
        self._over: str | None = None  # why no batch can follow; "" at the natural end
        with contextlib.ExitStack() as on_failure:
            if kept:
                on_failure.callback(kept.executor.close, at_once=True)
            opening = open_epoch(config, state, kept)
            if state.resume and state.resume.had_no_workers(config):
                state.start.learn(StartMethod("none", "the checkpoint was saved by a loader that could use no workers"))
            timer = StallTimer(config.timeout, config.options.stall_warning_seconds)
            executor = kept.executor if kept else start_executor(config.spec, config.workers, state.start, timer)
            on_failure.callback(executor.close, at_once=True)
            self.progress = progress = opening.progress
            state.told_epoch, state.clock.next = None, progress.epoch + 1
            progress.position = Position(cursors=(None,) * executor.width)
            if resume := state.resume:
                progress.position = resume.position(config, executor.width)
                if resume.started:
                    progress.order.resume(resume.order(config), resume.batches, progress.position.cursors)
            state.progress = progress
            self._pipeline: Pipeline | None = Pipeline(config, state, executor, timer, opening, kept and kept.early)
            on_failure.pop_all()
        state.resume, state.keeps_workers = None, True
        self._agreement = state.agreement = agreement_for(config, state.agreement)
        self._ballot = self._agreement.begin() if self._agreement else 0
        advice.at_start(config, state.notices)
        state.epochs.add(self)
        self._counted_until = perf_counter()
        self._counters.seconds += self._counted_until - began
        self._counters.waited += self._counted_until - began

    def next(self) -> Any:
        asked = perf_counter()
        with self._lock:
            pipeline = self._pipeline
            if self._over is not None or self._pid != os.getpid() or pipeline is None:
                self._refuse()
            try:
                taken = pipeline.take(asked)
                if self._agreement and not self._agreement.all_go_on(
                    self._ballot, bool(taken), pipeline.supervisor.timer
                ):
                    self._counters.batches_left += bool(taken) and 1 + pipeline.count_rest()
                elif taken:
                    worker, result, batch = taken
                    now, progress = perf_counter(), self.progress
                    self._counters.count(worker, result, self._counted_until, asked, now)
                    self._counted_until = now
                    progress.previous, progress.position = progress.position, pipeline.tracker.position()
                    return batch
            except BaseException as error:  # passed on
                if pipeline.supervisor.is_closing:
                    self._end("the loader was closed", at_once=True)
                elif not pipeline.is_whole:
                    self._end(f"it failed with {summarize(error):.200}", at_once=True)
                raise
            self._finish(pipeline)

    def _refuse(self) -> NoReturn:
        if self._over == "":
            raise StopIteration
        reason = self._over or "it belongs to the process that this one was forked from"
        raise RuntimeError(f"This iterator can't go on: {reason}. Call iter() on the loader again.")

    def _finish(self, pipeline: Pipeline) -> NoReturn:
        self.progress.position, self.progress.finished = pipeline.tracker.position(), True
        if self._keeps_workers and pipeline.rest():
            self._over = ""
        else:
            self._end("")
        raise StopIteration

    def _end(self, reason: str, *, at_once: bool = False) -> None:
        self._over = self._over if self._over is not None else reason
        self.leave()
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close(at_once=at_once)

    def leave(self) -> None:
        """The loop takes no more batches."""
        if self._agreement and self._pid == os.getpid():
            self._agreement.leave(self._ballot)

    def lend_workers(self, config: LoaderConfig) -> KeptWorkers | None:
        """Give the persistent workers to the next epoch, if they can serve it."""
        if self._pid != os.getpid():
            return None
        with self._lock:
            self._keeps_workers = False
            return self._pipeline.lend() if self._pipeline and config.can_share_workers(self.config) else None

    def is_other_than_start_of(self, number: int) -> bool:
        """An epoch's number matters only where the order or the draws follow from it."""
        samplers = nested(self.config.index_sampler)
        counts = self.config.options.seed is not None or any(map(counts_its_passes, samplers))
        return bool(self.progress.position.batches or (counts and self.progress.epoch != number))

    def shared_bytes(self) -> int:
        pipeline = self._pipeline
        return pipeline.shared_bytes() if pipeline else 0

    def close(self) -> None:
        """Safe from any thread and from a signal handler."""
        if self._pid != os.getpid():
            return
        if self._lock.acquire(blocking=False):
            try:
                self._end("the loader was closed")
            finally:
                self._lock.release()
        elif pipeline := self._pipeline:  # whoever is in next() tidies up
            pipeline.interrupt()
