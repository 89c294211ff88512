"""Keep a crew supplied and listen to it: results, deaths, stalls."""

import os
from time import perf_counter
from typing import Any

from .._batches import seeds
from .._batches.recipe import Cursor, Made, Skip, name_index
from .._errors import WorkerDiedError, warn
from .._pool.worker import Died, Report
from .._transport.messages import Advice, Begin, Unpacked
from .._wire.board import WHOLE_BATCH, Stage
from . import hiring, reports
from .advice import Advisor
from .crews import LocalCrew, WorkerCrew
from .history import History
from .ledger import Ledger
from .patience import Patience
from .recovery import Recovery, Sample
from .schedule import Schedule, Slot
from .setup import Setup

_MAX_REPORTED = 4


class Dispatch:
    """Between `start` and the epoch's end, every slot in the schedule is made or is with a worker."""

    def __init__(self, setup: Setup, history: History, inherited: WorkerCrew | None) -> None:
        self._setup, self._history = setup, history
        self.patience = Patience(setup.timeout, setup.options.stall_warning_seconds)
        self.delivered = 0
        self._early: list[Any] = []
        self._last_arrival = 0.0
        self._last_death = ""
        self._replacing = 0.0  # seconds in which other deaths could not be noticed
        self.is_closing = False
        self.is_lent = False  # a later iterator has taken the workers
        self.crew: WorkerCrew | LocalCrew
        self.crew, self._early = (inherited, []) if inherited else hiring.hire(setup, history, self.patience)

    def start(self, schedule: Schedule, ledger: Ledger, begin: Begin) -> None:
        self._schedule, self._ledger, self._begin, self._cursors = schedule, ledger, begin, list(ledger.cursors)
        self._recovery = Recovery(self._setup.options.max_restarts)
        parcel = self.crew.pool.launcher.parcel if isinstance(self.crew, WorkerCrew) else None
        reseeds = bool(parcel and {"seed", "manual_seed", "set_random_state"} & parcel.packer.code.names)
        self._advisor = Advisor(self._setup, self._history, reseeds)
        self._has_produced = [False] * self.crew.width
        for worker in range(self.crew.width):
            self._tell_epoch(worker, replacement=False)

    def _tell_epoch(self, worker: int, *, replacement: bool) -> None:
        plan = self._begin.plan._replace(worker_id=worker, cursor=self._cursors[worker])
        fresh_seed = None
        if replacement and plan.seed is None:
            fresh_seed = seeds.derive(b"restart", int.from_bytes(os.urandom(8), "little"))
        self.crew.begin(self._begin._replace(plan=plan, fresh_seed=fresh_seed))

    def await_slot(self, since: float) -> Slot:
        """Wait until a slot can be handed out."""
        seconds = self.patience.first_wait
        while True:
            self.listen(seconds)
            if slot := self._schedule.ready():
                return slot
            seconds = self.patience.check(since, self._last_arrival, bool(self.crew.starting), self._whereabouts)

    def listen(self, seconds: float) -> None:
        if self.is_lent:
            self._rehire()
        events, self._early = self._early or self.crew.wait(seconds), []
        if self.is_closing:
            raise RuntimeError("The loader was closed while this iterator waited for a batch.")
        others = []
        for number, message in events:
            if type(message) is not Made:
                others.append((number, message))
            elif slot := self._schedule.arrive(number, message):
                self._has_produced[slot.worker] = True
                if message.cursor:
                    self._cursors[slot.worker] = message.cursor
                if slot.alone:
                    others.append((number, slot))
                if self._setup.timeout:
                    self._last_arrival = perf_counter()
        for number, message in others:
            self._handle(number, message)

    @property
    def has_news(self) -> bool:
        """Whether a worker's death waits to be dealt with."""
        return any(type(message) is Died for _, message in self._early)

    def lend(self) -> None:
        self.is_lent = True
        self.crew.starting.difference_update(n for n, message in self._early if type(message) is Unpacked)
        self._early = []

    def advise(self, worker: int, made: Made) -> None:
        self._advisor.look_at(worker, made)

    def _handle(self, number: int, message: Any) -> None:
        if type(message) is Unpacked:
            if message.failure:
                raise self.crew.revive(message.failure, number)
            self.crew.starting.discard(number)
            self._last_arrival = perf_counter()
        elif type(message) is Advice:
            self._history.warn_once(message.text, message.text)
        elif type(message) is Died:
            self._recover(number, message.report)
        else:
            self._recovery.cleared(number)
            if self._recovery.is_over_budget():
                raise self._out_of_restarts(self._last_death)

    def name(self, number: int, place: int) -> str:
        slot = self._schedule.slots.get(number)
        if slot is None:
            return "a batch of an earlier epoch"
        if self._setup.recipe.is_stream:
            first = (self._cursors[slot.worker] or Cursor()).samples
            first += slot.key * self._schedule.unfinished(slot.worker).index(slot) if not slot.made else 0
            what = f"the batch from sample {first}" if place == WHOLE_BATCH else f"sample {first + place}"
            return f"{what} of stream {slot.worker}"
        if not self._setup.recipe.batched:
            return f"sample {name_index(slot.sent_key)}"
        if place == WHOLE_BATCH:
            return f"samples {name_index(slot.sent_key)}"
        return f"sample {name_index(list(slot.sent_key)[place])}"

    def _whereabouts(self) -> str:
        owing = dict.fromkeys(slot.worker for slot in self._schedule.slots.values() if not slot.made)
        found = self.crew.reports(list(owing)[:_MAX_REPORTED])
        return "\n".join(reports.whereabouts(*each, self.name) for each in found)

    def _suspects(self, report: Report) -> list[Sample]:
        held = [(each.task, each.place) for each in report.activity.samples]
        if report.activity.stage in (Stage.COLLATING, Stage.SENDING):
            held.append((report.activity.task, WHOLE_BATCH))
        slots = self._schedule.slots
        return [sample for sample in held if sample[0] in slots and not slots[sample[0]].made]

    def _recover(self, worker: int, report: Report) -> None:
        assert isinstance(self.crew, WorkerCrew)
        noticed = perf_counter()
        suspects, in_stream = self._suspects(report), self._setup.recipe.is_stream
        may_skip = self._ledger.may_skip and not in_stream
        verdict = self._recovery.died(
            worker,
            suspects,
            now=noticed - self._replacing,
            batches=self.delivered,
            window=self._schedule.window,
            may_skip=may_skip,
            lost_machine=report.machine,
        )
        text = self._last_death = reports.death(worker, report, self.name)
        if verdict.culprit:
            self._convict(verdict.culprit, reports.death(worker, report, self.name, ", twice"), may_skip)
        elif verdict.over_budget:
            raise self._out_of_restarts(text)
        elif not self._can_go_on(worker):
            raise WorkerDiedError(
                f"{text}\nIts place in the stream is lost, and a replacement would repeat or miss samples. Give "
                "the dataset state_dict() and load_state_dict() to make it recoverable."
            )
        else:
            warn(f"{text}\nIt has been replaced, and its batches are being made again.")
        self._history.tally.restarts += 1
        for number, _ in suspects:
            self._schedule.slots[number].alone = True
        self.crew.starting.add(worker)
        self.crew.pool.replace(worker, self.patience.for_server())
        self._hand_over(worker)
        self._replacing += perf_counter() - noticed

    def _convict(self, culprit: Sample, text: str, may_skip: bool) -> None:
        slot, place = self._schedule.slots[culprit[0]], culprit[1]
        sample = self.name(*culprit).removeprefix("sample ")
        if place == WHOLE_BATCH or self._setup.recipe.is_stream:
            raise WorkerDiedError(f"{text}\nLoad it with num_workers=0 to reproduce the crash.")
        advice = f"Run dataset[{sample}] on its own to reproduce it, or raise max_skipped_samples to leave it out."
        error = WorkerDiedError(f"{text}\n{advice}")
        if not may_skip:
            raise error
        self._recovery.skipped(culprit)
        slot.omit += (place,)
        slot.skips += (Skip(place, sample, error),)

    def _out_of_restarts(self, text: str) -> WorkerDiedError:
        limit = self._setup.options.max_restarts
        return WorkerDiedError(
            f"{text}\nThat is more deaths than max_restarts={limit} allows. Raise it, or find the cause."
        )

    def _can_go_on(self, worker: int) -> bool:
        """Whether another worker would give exactly the rest of this one's stream."""
        cursor = self._cursors[worker]
        if not self._setup.recipe.is_stream or not self._has_produced[worker] or cursor is None:
            return True
        return cursor.state is not None or cursor.ended

    def _hand_over(self, worker: int) -> None:
        self._tell_epoch(worker, replacement=True)
        self._last_arrival = perf_counter()
        self.crew.submit(self._schedule.unfinished(worker))

    def _rehire(self) -> None:
        """This iterator is used again after a later one took its persistent workers."""
        width = self.crew.width
        if not all(map(self._can_go_on, range(width))):
            raise RuntimeError(
                "A later iter() has taken this iterator's persistent workers, and with them its place in the "
                "stream. Use persistent_workers=False to run two iterators of a stream side by side."
            )
        self.crew, self._early = hiring.hire(self._setup, self._history, self.patience)
        self.is_lent = False
        if not isinstance(self.crew, WorkerCrew):
            raise RuntimeError("A later iter() has taken this iterator's workers, and no others can be started.")
        for worker in range(width):
            self._hand_over(worker)
