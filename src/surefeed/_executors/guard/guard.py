"""Find out whether a forked worker's fault is the fork's doing. docs/workers.md gives the rules."""

import collections
import contextlib
import math
import signal
import threading
from collections.abc import Callable
from typing import NamedTuple

from torch.utils.data import IterableDataset

from surefeed._batches.spec import Cursor, DatasetSpec
from surefeed._batches.status import WHOLE_BATCH
from surefeed._executors.evidence import Evidence
from surefeed._executors.guard.faults import Fault
from surefeed._executors.guard.trial import Trial, returns_here
from surefeed._executors.handle import Waiting, Worker
from surefeed._executors.local.forked import ForkLauncher
from surefeed._executors.local.fresh import FreshLauncher
from surefeed._executors.local.packed_in_fork import PackedInFork, PackerFailed
from surefeed._executors.protocol import Backlog, NeedsTrainingProcess, StartMethod
from surefeed._executors.shipped import Extra, PackedHere, Shipment
from surefeed._executors.stall_timer import StallTimer
from surefeed._executors.start_state import StartState
from surefeed._shipping.steps import CannotShip
from surefeed._transport.messages import Need, Unpacked

_ERROR_TRIAL_SECONDS = 60.0  # that a trial of a crash or an error may sit still
_LONG_REPLAY_SECONDS = 5.0
_LAST_RESORT_SECONDS = 30.0  # of a stall, before the training process tries a dataset that can't be shipped
_HERE_SECONDS = 3.0
_WANDERING_FAULTS = 4  # in a row, each at another sample, which is no longer chance
_CHANCE_ERRORS = 3  # of one kind that did not repeat, after which that kind is left alone


class Guard:
    """It is also the launcher of the workers that it guards: of forks, until it has moved to fresh ones."""

    def __init__(
        self, spec: DatasetSpec, forks: ForkLauncher, width: int, found: Evidence, state: StartState, timer: StallTimer
    ) -> None:
        self._spec, self._found, self._had_threads = spec, found, threading.active_count() > 1
        self.forks, self.width, self.state, self.timer = forks, width, state, timer
        self._fresh: FreshLauncher | None = None
        self._by_chance: collections.Counter[str] = collections.Counter()
        self.has_moved = False
        self.shares_memory = forks.shares_memory

    @property
    def dataset_bytes(self) -> int:
        return self._fresh.dataset_bytes if self._fresh else 0

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        return (self._fresh if self._fresh and self.has_moved else self.forks).start(count, waiting)

    def synced_values(self) -> list[bytes]:
        return []

    def supplement(self, need: Need) -> Extra:
        return (self._fresh or self.forks).supplement(need)

    def explain(self, unpacked: Unpacked) -> Exception:
        return (self._fresh or self.forks).explain(unpacked)

    def close(self) -> None:
        self._drop_fresh()
        self.forks.close()

    def _drop_fresh(self) -> None:
        fresh, self._fresh = self._fresh, None
        if fresh:
            fresh.close()

    def _fresh_launcher(self) -> FreshLauncher:
        """Raises CannotShip."""
        if self.state.unshippable:
            raise CannotShip(str(self.state.unshippable))
        if self._fresh is None:
            waiting = self.timer.for_server()
            shipment: Shipment
            try:
                shipment = PackedInFork(self.forks, self.width, waiting)
            except PackerFailed:
                shipment = PackedHere(self._spec, self.width, waiting)
            self._fresh = FreshLauncher(shipment, self.width, self.state.notices)
        return self._fresh

    def judge(self, fault: Fault, backlog: Backlog, case: "Case") -> Trial | None:
        """A trial whose fresh worker has made the batches, or None if the fault stands.

        Raises NeedsTrainingProcess.
        """
        if backlog.needs_replay and not self._may_replay(fault, backlog.config.cursor, case):
            return None
        if fault.may_be_chance and not self.has_moved and not self._repeats(fault, backlog):
            self._by_chance[fault.detail] += 1
            self._stands(fault, for_good=self._by_chance[fault.detail] >= _CHANCE_ERRORS)
            return None
        where = backlog.name(*fault.held[0]) if fault.held else "nothing yet"
        text = f"a forked worker {fault.text}{self._connections(fault)}" + f" while loading {where}" * bool(fault.held)
        try:
            with contextlib.ExitStack() as unless_cured:
                launcher = self._fresh_launcher()
                trial = unless_cured.enter_context(Trial(launcher, backlog, self.timer))
                second = trial.run(
                    _ERROR_TRIAL_SECONDS if fault.may_be_chance else 2 * case.stall_seconds, case.is_moot
                )
                if second is None:
                    self._move(launcher, text)
                    unless_cured.pop_all()
                    return trial
        except CannotShip as refusal:
            self.state.unshippable = CannotShip(str(refusal))
            if self._needs_this_process(fault, backlog, case):
                raise NeedsTrainingProcess(
                    f"{text}, and the dataset can't be shipped to a fresh one: {refusal}"
                ) from None
        else:
            if self._fails_for_two_reasons(fault, second, backlog, case):
                raise NeedsTrainingProcess(
                    f"{text}, and a fresh one {second.text}. Open what the dataset needs with surefeed.PerWorker, "
                    "or in worker_init_fn"
                )
        self._stands(fault, for_good=True)
        return None

    def _connections(self, fault: Fault) -> str:
        names = self.forks.template.connections
        return f" (to {' or '.join(names[:4])}{' or others' * (len(names) > 4)})" if fault.what == "touched" else ""

    def _may_replay(self, fault: Fault, cursor: Cursor | None, case: "Case") -> bool:
        """A second reader of a stream must not take samples that the first would have given."""
        if fault.what in ("touched", "deadlocked"):
            return True
        if fault.may_be_chance and cursor and case.seconds_in_epoch > _LONG_REPLAY_SECONDS:
            return False
        return not case.goes_on or not (self._found.is_consumed or case.has_connections())

    def _repeats(self, fault: Fault, backlog: Backlog) -> bool:
        """With `concurrency`, a fault of the fork's meets another sample each time."""
        seen = [fault]
        while len(seen) < _WANDERING_FAULTS:
            again = self._in_new_fork(backlog)
            if again is None or not again.is_like(fault):
                return again is not None and again.what in ("touched", "deadlocked")
            if any(map(again.shares_sample_with, seen)):
                break
            seen.append(again)
        return True

    def _in_new_fork(self, backlog: Backlog) -> Fault | None:
        if self.forks.template.has_ended():
            return None
        with Trial(self.forks, backlog, self.timer, self.forks.template.pid) as trial:
            return trial.run(_ERROR_TRIAL_SECONDS)

    def _move(self, launcher: FreshLauncher, text: str) -> None:
        if not self.has_moved:
            launcher.give_cautions(launcher.shipment.summary.cautions)
            self.has_moved = True
            self.state.learn(StartMethod("fresh", f"{text}, and a fresh one did not"))

    def _stands(self, fault: Fault, *, for_good: bool) -> None:
        if fault.what in ("raised", "overdue") and for_good:
            self.state.own_errors.add(fault.detail)
        if not self.has_moved:
            self._drop_fresh()  # it holds a copy of the dataset

    def _needs_this_process(self, fault: Fault, backlog: Backlog, case: "Case") -> bool:
        """For a dataset that can't be shipped. A sample that crashes by itself must not be loaded here."""
        if fault.what in ("touched", "deadlocked"):
            return True
        if fault.what == "stalled":
            waited = case.stall_seconds >= min(_LAST_RESORT_SECONDS, 0.7 * (self.timer.timeout or math.inf))
            return waited and self._returns_here(backlog, case)
        if fault.what == "overdue":
            return (
                not case.has_delivered and self._fails_on_others(fault, backlog) and self._returns_here(backlog, case)
            )
        suspected = bool(self._found.for_fresh or self._found.fragile)
        if fault.what == "raised":
            return suspected and self._fails_on_others(fault, backlog)
        return fault.detail == str(-signal.SIGTERM) or (
            not case.has_delivered and self._fails_on_others(fault, backlog)
        )

    def _fails_on_others(self, fault: Fault, backlog: Backlog) -> bool:
        """Whether other samples fail in the same way, which one bad sample would not explain."""
        held = fault.held or [(0, WHOLE_BATCH)]
        others = [request for request in backlog.later if request.number != held[0][0]][:1]
        places = tuple(place for _, place in held)  # with `concurrency`, any of them may be the bad one
        if not others and WHOLE_BATCH not in places:
            others = [request._replace(omit=request.omit + places) for request in backlog.requests[-1:]]
        again = self._in_new_fork(backlog._replace(requests=others)) if others else fault
        return again is not None and again.is_like(fault)

    def _fails_for_two_reasons(self, fault: Fault, second: Fault, backlog: Backlog, case: "Case") -> bool:
        """The fresh worker has failed too. That is the dataset's own doing, unless it needs this process."""
        if fault.what == "touched":
            return True
        if fault.what != "deadlocked" or not self._had_threads or second.what == "crashed":
            return False
        return second.what == "raised" or self._returns_here(backlog, case)

    def _returns_here(self, backlog: Backlog, case: "Case") -> bool:
        is_stream = isinstance(self._spec.dataset, IterableDataset)  # a look at one would use up its samples
        return not is_stream and returns_here(self._spec, backlog, _HERE_SECONDS, case.is_moot)


class Case(NamedTuple):
    """What is known about the worker that has the fault."""

    stall_seconds: float  # for which it may sit still before it counts as stalled
    seconds_in_epoch: float
    has_delivered: bool  # it, or any other fork
    goes_on: bool  # if the fault stands
    is_moot: Callable[[], bool]  # it has moved on by itself
    has_connections: Callable[[], bool]
