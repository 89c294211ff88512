"""The pending batches of one epoch: who has which, how many there are, and what is done when a worker fails.

Invariants:
- Keys are drawn from the order exactly when torch would draw them, unless `prefetch` says that it can't show.
- Every pending batch has a result, or is with a living worker.
- A batch is never with two workers. Before it is sent again, the worker that had it has ended.

Its parts are `schedule`, which holds the batches, and `worker_group`, which holds the workers. `faults` decides.
"""

import collections
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from time import perf_counter

from surefeed._base.errors import CannotShip, WorkerDiedError, warn
from surefeed._batches import failures, stream
from surefeed._batches.spec import (
    BatchRequest,
    BatchResult,
    Cursor,
    EpochConfig,
    JoinedTails,
    Key,
    Located,
    Reading,
    Skip,
)
from surefeed._batches.status import WHOLE_BATCH
from surefeed._config import LoaderConfig
from surefeed._epoch import faults, schedule
from surefeed._epoch.faults import Decision, History, Made, Situation
from surefeed._epoch.loader_state import LoaderState
from surefeed._epoch.schedule import PendingBatch, Schedule, SkipBudget
from surefeed._epoch.tuner import MemoryAccount, Tuner
from surefeed._epoch.worker_group import Generators, KeptWorkers, WorkerGroup
from surefeed._executors import watch
from surefeed._executors.protocol import Event, Executor, Fault, News, Rung, Sample, StartMethod
from surefeed._executors.watch import START_GRACE_SECONDS, Wait
from surefeed._objects import pickler
from surefeed._position.order import END, Order
from surefeed._position.position import Position
from surefeed._transport.messages import Advice, Answer, Outdated, SeededByInit, Unpacked

_MAX_REPORTED = 4
_KEPT_KEYS = 3  # before the oldest pending batch: those in the hands of the loop and of a framework
_LONG_REPLAY_SECONDS = 5.0
_AHEAD_OF_THREADS = 2  # batches, where `concurrency` loads in the training process
_log = logging.getLogger("surefeed")


class Dispatcher:
    def __init__(self, config: LoaderConfig, state: LoaderState, order: Order, epoch_config: EpochConfig) -> None:
        """`start` and `begin` must follow."""
        self._config, self._state, self._order = config, state, order
        self.workers = WorkerGroup(config, state.start, order, epoch_config)
        self._history = History()
        self._memory = MemoryAccount(config, state.notices)
        self._schedule = Schedule(1, 0, True)
        self._tuner: Tuner | None = None
        self._has_delivered = self._is_checking_wait = self.is_closing = False
        self._is_drawing = True
        self._delivered = 0
        self._recovery_seconds = 0.0  # spent on faults, in which other deaths could not be noticed
        self._has_had_fault = False
        self._wait: Wait | None = None

    def start(self, kept: KeptWorkers | None, *, are_rows_planned: bool) -> None:
        """Start the workers, or take over persistent ones."""
        if kept:
            self.workers.adopt(kept)
        else:
            self.workers.start(self._one_key, are_rows_planned=are_rows_planned)

    def _one_key(self) -> Key | None:
        """Return a key with one sample: the one under suspicion, or else the next."""
        climb, pending = self._history.climb, self._schedule.pending
        number, place = climb.fault.samples[0] if climb and climb.fault.samples else (next(iter(pending), 0), 0)
        key = pending[number].sent_key if number in pending else self._order.peek()
        if not self._order.is_shared:
            return 1
        if key is END or (self._config.spec.batched and not (isinstance(key, list) and key)):
            return None
        return key[max(place, 0) :][:1] if self._config.spec.batched else key

    @property
    def prefetches(self) -> bool:
        return self._schedule.prefetches

    @property
    def is_whole(self) -> bool:
        """Whether the latest exception came from a wait, and so has left no step half done."""
        return self.workers.executor.is_waiting or self._is_checking_wait

    def _depth(self) -> int:
        """Return how many batches each worker holds. With 0, each is made when it is asked for."""
        concurrency = self._config.options.concurrency
        in_flight = math.ceil(concurrency / self.workers.epoch_config.batch_size) if concurrency > 1 else 0
        if self.workers.are_processes:
            return in_flight + self._config.prefetch_factor
        return in_flight + _AHEAD_OF_THREADS if in_flight else 0

    def begin(self, start: Position, skips: SkipBudget, generators: Generators) -> None:
        """`generators` are those of persistent workers that had to be replaced."""
        config = self._config
        self._skips, self._position, self._handed_out_early = skips, start.batches, set(start.ahead)
        self._has_begun = any(start.cursors)
        is_free = config.options.seed is not None and self._order.is_shared and self.workers.are_processes
        is_free = is_free and not stream.is_stateful(config.spec.dataset)
        self._schedule = Schedule(
            self.workers.width, self._depth(), config.in_order, start.next_worker, is_free=is_free
        )
        self._may_deepen = self.workers.are_processes and schedule.may_deepen(config, self.workers.ladder.shares_memory)
        self.workers.begin(start.cursors, start.reading, generators)
        self._follow_reading()
        if config.auto and self.workers.are_processes and not config.auto.is_fixed:
            self._resize(config.auto.count)
            self._tuner = Tuner(config.auto, self._state.counters)
        if self.prefetches or config.options.seed is not None:
            self._fill()

    def _note_workers(self) -> None:
        count = self.workers.width if self.workers.are_processes else 0
        self._state.counters.note_workers(count, has_one_reader=self.workers.has_one_reader)

    def _follow_reading(self) -> None:
        if self.workers.has_one_reader:
            self._schedule.serve_from(0)
        self._note_workers()

    def _resize(self, count: int) -> None:
        self.workers.grow_to(count)
        self._schedule.use_workers(count)
        self._state.counters.note_workers(count)

    # Keeping the workers supplied.

    def _fill(self) -> list[PendingBatch]:
        """Draw keys for as many batches as there is room for, and return those that were sent."""
        schedule, order, drawn = self._schedule, self._order, []
        began = perf_counter()
        while self._is_drawing and schedule.has_room():
            position, failure = self._position, None
            try:
                key = order.draw()
            except Exception as error:  # it is raised in its turn, after the batches that were drawn before it
                if not position and schedule.prefetches:
                    raise
                key, failure = None, error
            if key is END:
                self._is_drawing = False
                break
            self._position += 1
            batch = schedule.add(position, key)
            batch.sampler_state, batch.exhausted = order.state, order.exhausted
            if order.keeps_keys:
                order.forget_keys_before(next(iter(schedule.pending.values())).position - _KEPT_KEYS)
            if failure or (self._handed_out_early and position in self._handed_out_early):
                result = BatchResult()  # with no error it has no sample either, and only moves the position
                result.number, result.error, self._is_drawing = batch.number, failure, not failure
                batch.is_own_failure = True
                schedule.arrive(result)
            else:
                drawn.append(batch)
        self._state.counters.add_sampling(perf_counter() - began)
        if drawn:
            self._submit(drawn)
        return drawn

    def _submit(self, batches: list[PendingBatch]) -> None:
        if self.workers.is_lent:
            return
        requests: dict[int, list[BatchRequest]] = {}
        for batch in batches:
            if not batch.is_sent:
                batch.is_sent = True
                requests.setdefault(batch.worker, []).append(batch.request())
        for worker, own in requests.items():
            self.workers.executor.submit(worker, own)

    def _submit_rest(self) -> None:
        self._submit([batch for batch in self._schedule.pending.values() if not batch.result])

    def next_batch(self, asked: float, *, listens_first: bool) -> PendingBatch | None:
        """Wait for the batch that is to be handed out next. Returns None at the epoch's end."""
        schedule = self._schedule
        self._is_checking_wait = False
        tuner = self._tuner if self._tuner and self.workers.are_processes else None
        if tuner and (count := tuner.new_count(self.workers.usage, self._memory.largest)):
            self._resize(count)
        if (listens_first or schedule.follows_arrivals) and schedule.prefetches and schedule.pending:
            self._listen(0)  # so that what has arrived is delivered ahead, and its worker gets more
        if not schedule.pending:
            self._fill()
            if not schedule.pending:
                return None
        return self._schedule.ready() or self._await(asked)

    def _await(self, asked: float) -> PendingBatch:
        schedule, self._wait = self._schedule, None
        while True:
            self._listen(self.workers.timer.interval)
            if schedule.follows_arrivals or not schedule.pending:
                self._fill()
            if batch := self._schedule.ready():
                break
            self._wait = self._wait or Wait(self.workers.timer, waited=perf_counter() - asked)
            self._is_checking_wait = True
            self._wait.check(self._whereabouts, START_GRACE_SECONDS if self.workers.are_starting else 0)
            self._is_checking_wait = False
        if self._may_deepen and self._delivered > self.workers.width and batch.result:
            policy, later = self._state.prefetch, schedule.made_by_idle_worker(batch.worker)
            policy.note_wait(self._config, perf_counter() - asked, batch.result, later)
            schedule.set_depth(policy.depth(self._config, self._delivered), in_bulk=policy.is_quick)
        return batch

    def release(self, batch: PendingBatch, *, ends_stream: bool = False) -> None:
        """Give the place of a batch that is handed out, or left out, to another batch."""
        schedule = self._schedule
        if ends_stream:
            schedule.retire(batch.worker)
        else:
            schedule.remove(batch)
            self._delivered += 1
        if schedule.prefetches and len(schedule.pending) <= schedule.refill_at:
            self._fill()

    def ready_ahead(self) -> Iterator[PendingBatch]:
        return self._schedule.ready_ahead()

    def make_again(self, batch: PendingBatch, key: Key, omit: tuple[int, ...]) -> None:
        batch.sent_key, batch.omit, batch.skips = key, omit, ()
        self._schedule.reopen(batch)
        self._submit([batch])

    def other_batches(self, batch: PendingBatch) -> Iterator[PendingBatch]:
        """Yield the epoch's later batches, drawing as many as are asked for."""
        schedule, given = self._schedule, {batch.number}
        while True:
            if not schedule.pending.keys() - given:
                schedule.widen()
                self._fill()
            other = next((each for each in schedule.pending.values() if each.number not in given), None)
            if other is None:
                return
            given.add(other.number)
            yield other

    def later_batches(self, first: PendingBatch, deadline: float) -> Iterator[PendingBatch]:
        """Yield the batches that follow this one as they are made, until the deadline. None is handed out."""
        schedule = self._schedule
        waiting = collections.deque(batch for batch in schedule.pending.values() if batch is not first)
        ahead = schedule.window
        try:
            while perf_counter() < deadline:
                if len(waiting) < ahead:
                    schedule.widen()
                    waiting += self._fill()
                if not waiting:
                    return
                if waiting[0].result:
                    yield waiting.popleft()
                else:
                    self._listen(self.workers.timer.interval)
        finally:
            schedule.narrow()

    def note_copies(self) -> None:
        """Record that the workers do the same work, so that in effect the stream has one reader."""
        self._state.counters.note_workers(self.workers.width, has_one_reader=True)

    def restart(self, reading: Reading, cursors: Sequence[Cursor | None], first_worker: int = 0) -> None:
        """End the workers and drop their batches. New ones read the stream in another way, from these places."""
        self._stop_workers(None)
        self._schedule = Schedule(self.workers.width, self._depth(), self._config.in_order, first_worker)
        self.workers.restart(reading, cursors, self._one_key)
        self._follow_reading()
        self._fill()

    def tries_other_start(self, batch: PendingBatch) -> bool:
        """Say whether a new worker tries in another way the replay that the batch's worker could not do."""
        if self.workers.is_successor(batch.worker):
            raise WorkerDiedError(
                f"Worker {batch.worker} had to be replaced, and its stream gives other samples when it is read again "
                "from its own state, so going on would repeat some and miss others. Have state_dict() hold all of its "
                "position, buffers included, and count each sample before it is yielded."
            )
        if not self.workers.try_other_start(batch.worker):
            return False
        for own in [own for own in self._schedule.pending.values() if own.worker == batch.worker and own.result]:
            self._schedule.reopen(own)
        self._replace(batch.worker)
        return True

    def add_last(self, keys: list[JoinedTails]) -> None:
        """Have worker 0 make these batches too, now that every worker's stream has ended."""
        self._is_drawing = False
        self._schedule.serve_from(0)
        self._submit([self._schedule.add(self._position, key) for key in keys])

    def next_within(self, seconds: float) -> PendingBatch | None:
        """Do as `next_batch` does, but also return None when the time is up."""
        deadline = perf_counter() + seconds
        self._fill()
        while self._schedule.pending and not self._schedule.ready() and perf_counter() < deadline:
            self._listen(self.workers.timer.interval)
        return self._schedule.ready() if perf_counter() < deadline else None

    # Listening to the workers.

    def _listen(self, seconds: float) -> None:
        if self.workers.is_lent:
            self._start_anew()
        executor = self.workers.executor
        events = executor.wait(seconds)
        if self.is_closing:
            raise RuntimeError("The loader was closed while this iterator waited for a batch.")
        later = [event for event in events if type(event) is not BatchResult or self._arrive(event)]
        for event in later:  # these may raise, which must lose no result
            if self.workers.executor is executor or isinstance(event, BatchResult):
                self._handle(event, executor)
        if events and self._wait:
            self._wait.restart_timeout()

    def _arrive(self, result: BatchResult) -> bool:
        """Give the result to its batch. Returns whether more follows from it."""
        batch = self._schedule.arrive(result)
        if batch is None:
            return False
        self.workers.note_result(batch.worker, batch.request, result)
        self._has_delivered = True
        return bool(result.private_bytes) or (self._has_had_fault and self._history.is_open)

    def _handle(self, event: Event, source: Executor) -> None:
        if isinstance(event, News):
            self._handle_news(event)
        elif isinstance(event, Fault):
            began = perf_counter()
            self._handle_fault(event, began - self._recovery_seconds)
            self._recovery_seconds += perf_counter() - began
        elif batch := self._schedule.pending.get(event.number):
            if event.private_bytes:
                self._memory.note(batch.worker, event)
            if event.is_last and source is self.workers.executor:
                self._replace(batch.worker)
            if self._history.is_open and source is self.workers.executor:
                self._handle_made_batch(batch, event)

    def _handle_news(self, news: News) -> None:
        worker, message = news
        if isinstance(message, Unpacked):
            self.workers.note_started(worker)
        elif isinstance(message, Advice):
            self._state.notices.warn_once(message.text, message.text)
        elif isinstance(message, Outdated):
            self._stop_workers(None)
            self.workers.start_from_today(self._one_key)
            self._take_over()
        elif isinstance(message, SeededByInit):
            self._state.position.held_draws.note_seeded_by_init(message.paths)

    # Faults.

    def _situation(self, worker: int, samples: tuple[Sample, ...] = (), now: float = 0.0) -> Situation:
        ladder, has_indices = self.workers.ladder, self._order.is_shared
        may_skip = has_indices and (self._skips.has_room or any(self._skips.allows(self._locate(s)) for s in samples))
        return Situation(
            options=self._config.options,
            rung=ladder.rung,
            is_guarded=ladder.is_guarded,
            can_ship=not ladder.refusal,
            lost_threads=ladder.lost_threads,
            has_indices=has_indices,
            may_skip=may_skip,
            keeps_place=self.workers.keeps_place(worker),
            may_replay=self.workers.replay_seconds() <= _LONG_REPLAY_SECONDS,
            owed=tuple(batch.number for batch in self._schedule.unfinished(worker)),
            has_delivered=self._has_delivered,
            delivered=self._delivered,
            window=self._schedule.window,
            now=now,
        )

    def _handle_fault(self, fault: Fault, now: float) -> None:
        pending, self._has_had_fault = self._schedule.pending, True
        owed = tuple(sample for sample in fault.samples if sample[0] in pending and not pending[sample[0]].result)
        if fault.kind == "raised" and not owed:  # nobody waits for that batch any more
            self.workers.executor.tell(fault.worker, Answer())
            return
        fault = fault._replace(samples=owed)
        lock = self.workers.ladder.held_lock() if fault.kind in ("died", "overdue") else None
        situation = self._situation(fault.worker, owed, now)
        activity = fault.report.activity
        is_cut_short = fault.kind in ("died", "overdue") and bool(activity.writing)
        situation = situation._replace(loses_shared=bool(lock or is_cut_short or activity.has_taken))
        decision, history = faults.decide(fault, self._history, situation)
        if decision.rung == Rung.FRESH and not self.workers.ladder.can_ship():
            decision, history = faults.decide(fault, self._history, situation._replace(can_ship=False))
        if decision.reason == "shared":
            raise faults.lost_shared(fault, self._name, lock)
        earlier, self._history = self._history, history
        try:
            self._act(decision, fault)
        except CannotShip:  # the old workers have ended, and fresh ones turn out to be of no use
            decision, self._history = faults.decide(fault, earlier, situation._replace(can_ship=False))
            self._act(decision._replace(rung=Rung.FORK if decision.rung is None else decision.rung), fault)

    def _handle_made_batch(self, batch: PendingBatch, result: BatchResult) -> None:
        errors = (result.error, *(skip.error for skip in result.skips))
        kinds = tuple(map(pickler.kind_of, filter(None, errors)))
        made = Made(batch.number, batch.worker, kinds, has_failed=bool(kinds) and not result.count)
        decision, self._history = faults.decide_made(made, self._history, self._situation(batch.worker))
        if decision.rung == Rung.HERE:
            self._schedule.reopen(batch)
        self._act(decision, decision.told[0] if decision.action == "raise" else None)

    def _act(self, decision: Decision, fault: Fault | None) -> None:
        ladder, pending = self.workers.ladder, self._schedule.pending
        if decision != Decision("wait"):
            _log.debug("After %s: %s", fault and (fault.kind, f"worker {fault.worker}"), decision[:4])
        self._state.counters.add_faults(decision.restarts, decision.timeouts, decision.retries)
        if fault and decision.action == "raise":
            raise self._error(decision, fault, next(iter(decision.samples), None))
        for death in decision.told:
            warn(faults.replaced(watch.death(death.worker, death.report, self._name)))
        if decision.settled:
            happened = self._what_happened(decision.settled)
            ladder.settle(happened if self.workers.are_processes else faults.why_here(happened, ladder.refusal))
        if decision.own:
            self._state.start.note_own(decision.own)
        for number in decision.alone:
            pending[number].alone = True
        if fault:
            self._leave_out(decision, fault)
        if decision.rung is not None:
            self._move(decision.rung, fault)
        elif fault and decision.action in ("replace", "skip"):
            suspects = {number for number, _ in fault.samples}
            self._replace(fault.worker, last=suspects if decision.others_first else ())
        elif fault and fault.kind == "raised":
            self.workers.executor.tell(fault.worker, Answer())

    def _leave_out(self, decision: Decision, fault: Fault) -> None:
        """Mark the samples to skip, so that they are not sent again."""
        for sample in decision.samples:
            number, place = sample
            batch = self._schedule.pending[number]
            batch.omit += (place,)
            batch.skips += (Skip(place, self._locate(sample), self._error(decision, fault, sample)),)

    def _what_happened(self, fault: Fault) -> str:
        return faults.what_happened(fault, self._name, self.workers.ladder.connections)

    def _error(self, decision: Decision, fault: Fault, sample: Sample | None) -> BaseException:
        def key() -> str | None:
            return self._locate(sample).key if sample and self._order.is_shared else None

        return faults.error_for(decision, fault, sample, self._name, key, self._config.options)

    def _replace(self, worker: int, last: Collection[int] = ()) -> None:
        """Give a new worker what its predecessor had left to do. It makes the `last` batches after the others."""
        self.workers.replace(worker)
        self._submit(sorted(self._schedule.recall(worker), key=lambda batch: batch.number in last))

    def _stop_workers(self, cause: Fault | None) -> None:
        """End all workers, and keep what they have finished. Raises if something shared is lost with them."""
        left = self.workers.stop(cause)
        if left is None:
            return
        for result in left.results:
            self._arrive(result)
        lock = self.workers.ladder.held_lock() if cause else None
        if cause and (lock or left.has_taken):
            raise faults.lost_shared(cause, self._name, lock)

    def _move(self, rung: Rung, cause: Fault | None) -> None:
        """End the workers, and send their unfinished batches to those of another rung. Raises CannotShip."""
        self._stop_workers(cause)
        if rung == Rung.HERE and self.workers.have_shares:
            self._drop_shares()
        climb = self._history.climb
        is_stuck = climb is not None and climb.fault.kind in ("deadlocked", "stalled")
        self.workers.open(rung, self._one_key, may_be_stuck=is_stuck)
        self._take_over()

    def _drop_shares(self) -> None:
        """Drop the workers' batches, as the training process can read the whole stream only from its start."""
        if self._delivered or self._has_begun:
            assert self._history.climb
            reason = faults.why_here(self._what_happened(self._history.climb.fault), self.workers.ladder.refusal)
            self._state.start.learn(StartMethod("none", reason))
            raise WorkerDiedError(
                f"This epoch can't go on, as {reason}. The training process can't take over the streams of "
                "several workers that have begun. It loads from the next iter() on."
            )
        for batch in [batch for batch in self._schedule.pending.values() if batch.result]:
            self._schedule.reopen(batch)

    def _take_over(self) -> None:
        """Send all unfinished batches to the workers that have taken the others' place."""
        if self.workers.take_over():
            self._schedule.move_to(self.workers.width, self._depth())
            self._may_deepen = False
        for worker in range(self.workers.width):
            self._schedule.recall(worker)
        self._note_workers()
        self._submit_rest()

    def _start_anew(self) -> None:
        """Start new workers for an iterator that is used again after a later one took its persistent workers."""
        if not self.workers.all_keep_places():
            raise RuntimeError(
                "A later iter() has taken this iterator's persistent workers, and with them its place in the "
                "stream. Use persistent_workers=False to run two iterators of a stream side by side."
            )
        self.workers.start(self._one_key)
        self._take_over()

    # Naming samples.

    def _locate(self, sample: Sample) -> Located:
        key, place = self._schedule.pending[sample[0]].sent_key, sample[1]
        is_one = not self._config.spec.batched or place == WHOLE_BATCH
        return failures.locate(self._config.spec.dataset, key if is_one else list(key)[place])

    def _name(self, number: int, place: int) -> str:
        batch = self._schedule.pending.get(number)
        if batch is None:
            return "an earlier batch"
        if type(batch.key) is JoinedTails:
            return "the samples that were left at the stream's end"

        def taken() -> int:
            before = -1 if batch.result else self._schedule.unfinished(batch.worker).index(batch)
            return max(0, self.workers.samples_taken(batch.worker) + batch.key * before)

        return self._order.name(batch.sent_key, place, batch.worker, taken)

    def _whereabouts(self) -> str:
        owing = dict.fromkeys(batch.worker for batch in self._schedule.pending.values() if not batch.result)
        found = [self.workers.executor.report(worker) for worker in list(owing)[:_MAX_REPORTED]]
        return "\n".join(watch.whereabouts(title, report, self._name) for title, report in found)

    # The end.

    def note_closing(self) -> None:
        """Make the next wait end with an error. Any thread may call this."""
        self.is_closing = True

    def interrupt(self) -> None:
        self.note_closing()
        self.workers.executor.interrupt()

    def close(self, *, at_once: bool) -> None:
        try:
            self.workers.close(at_once=at_once)
        finally:
            self._schedule.clear()
