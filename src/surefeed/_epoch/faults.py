"""What follows from a fault: wait, replace, climb, skip or raise. No I/O happens here, and nothing is changed.

`decide` takes a fault, and `decide_made` a batch that was under suspicion and has been made. Each returns a decision
and the history that follows from it. A step up the ladder is provisional until the batch that led to it is made.
If the next rung fails in the same way, the fault is the sample's own, and the epoch goes back to forks.
"""

import signal
from collections.abc import Callable
from typing import Literal, NamedTuple

from surefeed._base.errors import WorkerDiedError
from surefeed._base.options import Options
from surefeed._batches.status import WHOLE_BATCH, Stage, Touch
from surefeed._executors import watch
from surefeed._executors.protocol import Fault, Rung, Sample

REFILL_BATCHES = 100  # this many batches win back one restart
_SAME_MOMENT_SECONDS = 0.5
_SAME_NODE_SECONDS = 60.0

Action = Literal["wait", "replace", "climb", "skip", "raise"]
# Why a sample is skipped, or an error raised.
Reason = Literal["", "twice", "overdue", "restarts", "place", "shared"]


class Situation(NamedTuple):
    """What is known beside the fault itself."""

    options: Options = Options()
    rung: Rung = Rung.FORK
    is_guarded: bool = True  # the epoch began with forks, and no climb has been settled
    can_ship: bool = True  # as far as is known
    lost_threads: bool = False  # the fork lost a thread that is no known bystander
    has_indices: bool = True  # a sample can be loaded again, or left out, by its index
    may_skip: bool = False  # `max_skipped_samples` has room for the samples in hand
    keeps_place: bool = True  # a successor finds the worker's place without reading its stream again
    may_replay: bool = True  # else that would take long
    loses_shared: bool = False  # the worker has taken from a shared queue, or a shared lock stays taken
    owed: tuple[int, ...] = ()  # the batches that the worker has yet to make
    has_delivered: bool = False  # any fork has
    delivered: int = 0
    window: int = 0  # how many more batches may be in flight
    now: float = 0.0


class Death(NamedTuple):
    fault: Fault
    time: float
    delivered: int
    awaits: frozenset[int]  # it counts once these batches are made after all
    is_told: bool  # the user has been warned of it
    is_incident: bool  # it is not part of the same event as an earlier one
    lost_place: bool = False


class Climb(NamedTuple):
    fault: Fault
    is_own: bool = False  # the next rung has had the fault too

    def is_answered_by(self, number: int) -> bool:
        return not self.fault.samples or any(number == batch for batch, _ in self.fault.samples)


class History(NamedTuple):
    deaths: tuple[Death, ...] = ()
    strikes: tuple[tuple[Sample, str], ...] = ()  # each time that a lone sample was in hand at a death, and its code
    timeouts: tuple[Sample, ...] = ()
    climb: Climb | None = None
    refilled_at: int = 0

    @property
    def is_open(self) -> bool:
        """Whether a batch that is made can settle anything."""
        return bool(self.climb or self.strikes or any(death.awaits for death in self.deaths))


class Decision(NamedTuple):
    action: Action
    reason: Reason = ""
    rung: Rung | None = None  # all workers are ended, and this rung takes over
    samples: tuple[Sample, ...] = ()  # to skip, or to name in the error
    alone: tuple[int, ...] = ()  # batches whose samples are now loaded one at a time, so that a fault has one suspect
    others_first: bool = False  # the new worker begins with the batches that are not under suspicion
    told: tuple[Fault, ...] = ()  # deaths to warn of now
    restarts: int = 0
    timeouts: int = 0
    retries: int = 0
    settled: Fault | None = None  # this fault has proved to be the fork's
    own: Fault | None = None  # this one has proved to be the sample's own


Outcome = tuple[Decision, History]


def decide(fault: Fault, history: History, situation: Situation) -> Outcome:
    if fault.kind == "died":
        return _died(fault, history, situation)
    if fault.kind == "overdue":
        return _overdue(fault, history, situation)
    return _needs_other_rung(fault, history, situation)


def _climb(fault: Fault, history: History, rung: Rung) -> Outcome:
    """Move to another kind of worker. The deaths that have led here were no chance, and so do not count."""
    counted = tuple(death for death in history.deaths if not death.awaits)
    return Decision("climb", rung=rung), history._replace(climb=Climb(fault), deaths=counted, strikes=())


def _needs_other_rung(fault: Fault, history: History, situation: Situation) -> Outcome:
    """Decide what follows from a touch, a deadlock, a stall, or an error that a fork can cause."""
    climb, is_stuck = history.climb, fault.kind in ("deadlocked", "stalled")
    if situation.loses_shared and fault.kind in ("touched", "deadlocked"):
        return Decision("raise", "shared"), history
    is_harmless = fault.kind in ("raised", "stalled")  # the worker can go on, so no sample or long replay is risked
    if not situation.is_guarded or (is_harmless and (situation.loses_shared or not situation.may_replay)):
        return Decision("wait"), history
    if situation.rung == Rung.FORK and situation.can_ship:
        return _climb(fault, history, Rung.FRESH)
    if situation.rung == Rung.FRESH and not (climb and is_stuck and not climb.is_own):
        return Decision("wait"), history
    # The training process can't be killed, so it gets no sample that may be stuck by itself and has a time limit.
    has_limit = situation.options.sample_timeout_seconds is not None and situation.has_delivered
    has_stalled_fresh = fault.kind == "stalled" and situation.rung == Rung.FRESH
    if not is_stuck or (situation.lost_threads and not has_limit and not has_stalled_fresh):
        return _climb(climb.fault if climb else fault, history, Rung.HERE)
    return Decision("wait"), history._replace(climb=climb and climb._replace(is_own=True))


def _lone_suspect(fault: Fault) -> Sample | None:
    """Return the sample at fault if the worker had only one in hand. A worker's start counts as a sample."""
    if len(fault.samples) == 1:
        return fault.samples[0]
    is_starting = fault.report.activity.stage < Stage.IDLE and not fault.report.machine
    return (-1 - fault.worker, WHOLE_BATCH) if is_starting and not fault.samples else None


def _died(fault: Fault, history: History, situation: Situation) -> Outcome:
    if situation.loses_shared:
        return Decision("raise", "shared"), history
    if fault.report.never_began:  # the process that starts workers has died, which says nothing about the dataset
        return _restart(fault, history, situation, is_silent=False)
    suspect, climb = _lone_suspect(fault), history.climb
    # SIGKILL comes from outside, mostly for want of memory, and is never a fork's doing.
    on_forks = situation.is_guarded and situation.rung == Rung.FORK and fault.detail != str(-signal.SIGKILL)
    if suspect is None:
        may_be_forks_doing = on_forks and bool(situation.owed) and _may_come_late(fault)
        return _restart(fault, history, situation, is_silent=may_be_forks_doing)
    history = history._replace(strikes=(*history.strikes, (suspect, fault.detail)))
    strikes = sum(sample == suspect for sample, _ in history.strikes)
    led_here = climb.fault if climb else None
    if led_here and (led_here.kind, led_here.detail, _lone_suspect(led_here)) == ("died", fault.detail, suspect):
        return _convict(suspect, history._replace(climb=None), situation, Rung.FORK)
    if strikes < 2:
        return _restart(fault, history, situation, is_silent=on_forks)
    if not on_forks or history.strikes.count((suspect, fault.detail)) < 2:
        return _convict(suspect, history, situation, None)
    if situation.can_ship:
        return _climb(fault, history, Rung.FRESH)
    return _died_with_no_fresh_rung(fault, suspect, strikes, history, situation)


def _may_come_late(fault: Fault) -> bool:
    """Say whether the sample at fault may have returned before its signal was obeyed, as with `concurrency`."""
    return bool(fault.samples) or fault.detail == str(-signal.SIGTERM)


def _died_with_no_fresh_rung(
    fault: Fault, suspect: Sample, strikes: int, history: History, situation: Situation
) -> Outcome:
    """Move to the training process only on proof that no sample crashes by itself, which would end the program."""
    if fault.detail == str(-signal.SIGTERM):  # a library has ended the worker on purpose, as OpenMP does after a fork
        return _climb(fault, history, Rung.HERE)
    if situation.has_delivered:
        return _convict(suspect, history, situation, None)
    others_die_too = any(sample != suspect and code == fault.detail for sample, code in history.strikes)
    if others_die_too or not situation.has_indices or not fault.samples:
        return _climb(fault, history, Rung.HERE)
    if strikes == 2 and len(situation.owed) > 1:
        return Decision("replace", others_first=True), history
    return _convict(suspect, history, situation, None)


def _convict(sample: Sample, history: History, situation: Situation, rung: Rung | None) -> Outcome:
    """Skip a sample that kills workers, or raise. The deaths that it caused don't count against `max_restarts`."""
    if sample[1] == WHOLE_BATCH or not situation.has_indices or not situation.may_skip:
        return Decision("raise", "twice", samples=(sample,)), history
    deaths = tuple(death for death in history.deaths if not (death.awaits and sample in death.fault.samples))
    strikes = tuple(strike for strike in history.strikes if strike[0] != sample)
    untold = sum(not death.is_told for death in history.deaths) - sum(not death.is_told for death in deaths)
    decision = Decision("skip", "twice", rung, (sample,), alone=(sample[0],), restarts=1 + untold + (rung is not None))
    return decision, history._replace(deaths=deaths, strikes=strikes)


def _restart(fault: Fault, history: History, situation: Situation, *, is_silent: bool) -> Outcome:
    """`is_silent`: the death may be the fork's doing, so it is told and counted only once it proves to be chance."""
    is_silent = is_silent and (situation.keeps_place or situation.may_replay)
    history = _refilled(history, situation.delivered)
    suspects = frozenset(number for number, _ in fault.samples)
    if situation.options.concurrency > 1 or not suspects:
        suspects = frozenset(situation.owed if situation.options.concurrency > 1 else situation.owed[:1])
    may_be_skipped = situation.may_skip and bool(fault.samples) and situation.options.max_restarts > 0
    awaits = suspects if is_silent or may_be_skipped else frozenset()
    is_incident = not _is_part_of_earlier(fault, history, situation)
    death = Death(
        fault, situation.now, situation.delivered, awaits, not is_silent, is_incident, not situation.keeps_place
    )
    history = history._replace(deaths=(*history.deaths, death))
    if _is_over_budget(history, situation):
        return Decision("raise", "restarts"), history
    if not is_silent and not situation.keeps_place:
        return Decision("raise", "place"), history
    told = () if is_silent or (fault.report.never_began and not is_incident) else (fault,)
    return Decision("replace", alone=tuple(suspects), told=told, restarts=len(told)), history


def _is_part_of_earlier(fault: Fault, history: History, situation: Situation) -> bool:
    """Say whether the same event has ended other workers, as when a node is lost or memory runs out."""
    machine = fault.report.machine
    for death in reversed(history.deaths):
        # A successor may have been asked of the process that starts workers while that was still dying.
        if death.fault.worker == fault.worker and not fault.report.never_began:
            return False
        if machine and machine == death.fault.report.machine and situation.now - death.time < _SAME_NODE_SECONDS:
            return True
        is_same_moment = situation.now - death.time < _SAME_MOMENT_SECONDS
        if death.is_incident and is_same_moment and death.delivered >= situation.delivered - situation.window:
            return True
    return False


def _counted(history: History) -> list[Death]:
    return [death for death in history.deaths if death.is_incident and not death.awaits]


def _is_over_budget(history: History, situation: Situation) -> bool:
    return len(_counted(history)) > situation.options.max_restarts


def _refilled(history: History, delivered: int) -> History:
    counted, earned = _counted(history), (delivered - history.refilled_at) // REFILL_BATCHES
    forgiven = set(map(id, counted[:earned]))
    return history._replace(
        deaths=tuple(death for death in history.deaths if id(death) not in forgiven),
        refilled_at=delivered if earned >= len(counted) else history.refilled_at + earned * REFILL_BATCHES,
    )


def _overdue(fault: Fault, history: History, situation: Situation) -> Outcome:
    """Try each overdue sample again in a new worker, or else let it fail as if it had raised."""
    if situation.loses_shared:
        return Decision("raise", "shared"), history
    can_find_sample = situation.has_indices
    alone, skipped, timeouts, retries = [], [], 0, 0
    for sample in fault.samples:
        if sample[1] == WHOLE_BATCH and can_find_sample and sample not in history.timeouts:
            alone.append(sample[0])  # single calls find the sample
            history = history._replace(timeouts=(*history.timeouts, sample))
            continue
        history, timeouts = history._replace(timeouts=(*history.timeouts, sample)), timeouts + 1
        tries = history.timeouts.count(sample) - (sample[1] == WHOLE_BATCH and can_find_sample)
        if tries <= situation.options.max_retries and situation.keeps_place:
            retries += 1
        elif sample[1] == WHOLE_BATCH or not can_find_sample:
            return Decision("raise", "overdue", samples=(sample,), timeouts=timeouts), history
        else:
            skipped.append(sample)
    action: Action = "skip" if skipped else "replace"
    return Decision(action, "overdue", None, tuple(skipped), tuple(alone), timeouts=timeouts, retries=retries), history


class Made(NamedTuple):
    """A batch that has arrived while a fault was open."""

    number: int
    worker: int
    errors: tuple[str, ...] = ()  # the kinds of its own error, and of those of the samples that it skipped
    has_failed: bool = False  # it has no sample


def decide_made(made: Made, history: History, situation: Situation) -> Outcome:
    cleared = (made.number, -1 - made.worker)
    history = history._replace(strikes=tuple(strike for strike in history.strikes if strike[0][0] not in cleared))
    if history.climb and history.climb.is_answered_by(made.number):
        return _answered(history.climb, made, history, situation)
    chance = [death for death in history.deaths if death.awaits == {made.number}]
    deaths = tuple(
        death._replace(awaits=death.awaits - {made.number}, is_told=death.is_told or death.awaits == {made.number})
        for death in history.deaths
    )
    history, told = history._replace(deaths=deaths), tuple(death.fault for death in chance if not death.is_told)
    if chance and _is_over_budget(history, situation):
        return Decision("raise", "restarts", told=(chance[-1].fault,)), history
    if lost := [death.fault for death in chance if death.lost_place]:
        return Decision("raise", "place", told=(lost[0],)), history
    return Decision("wait", told=told, restarts=len(told)), history


def _answered(climb: Climb, made: Made, history: History, situation: Situation) -> Outcome:
    fault = climb.fault
    if climb.is_own or (fault.kind == "raised" and fault.detail in made.errors):
        back = Rung.FORK if situation.has_indices else None  # a stream would have to be read again once more
        return Decision("climb" if back is not None else "wait", rung=back, own=fault), history._replace(climb=None)
    lacks_this_process = fault.kind == "touched" or (fault.kind == "deadlocked" and situation.lost_threads)
    if made.has_failed and situation.rung == Rung.FRESH and lacks_this_process and situation.has_indices:
        return Decision("climb", rung=Rung.HERE, alone=(made.number,)), history
    return Decision("wait", settled=fault), history._replace(climb=None)


# The words for a fault, and for what was decided about it.

_NAMED_CONNECTIONS = 4


def what_happened(fault: Fault, name: watch.Namer, connections: list[str]) -> str:
    """Return the reason for leaving forks, as `stats()` and a FallbackWarning give it."""
    if fault.kind == "touched" and fault.report.activity.touched == Touch.POOL:
        text = "used a pool or an event loop whose threads it does not have"
    elif fault.kind == "touched":
        others = " or others" if len(connections) > _NAMED_CONNECTIONS else ""
        text = f"used a connection of the training process (to {' or '.join(connections[:_NAMED_CONNECTIONS])}{others})"
    elif fault.kind == "died":
        text = watch.how_it_ended(fault.report)
    elif fault.kind == "raised":
        text = f"raised {fault.summary:.200}"
    else:
        text = fault.kind
    return f"a forked worker {text}" + (f" while loading {name(*fault.samples[0])}" if fault.samples else "")


def why_here(happened: str, refusal: str) -> str:
    if refusal:
        return f"{happened}, and the dataset can't be copied to a fresh one: {refusal}"
    advice = "Open what the dataset needs with surefeed.PerWorker, or in worker_init_fn"
    return f"{happened}, and a fresh one failed too. {advice}"


def replaced(death: str) -> str:
    return f"{death}\nIt has been replaced, and its batches are being made again."


def error_for(
    decision: Decision,
    fault: Fault,
    sample: Sample | None,
    name: watch.Namer,
    key: Callable[[], str | None],
    options: Options,
) -> BaseException:
    """Return the error to raise, or that of a sample to skip. `key()` gives the sample's index, if it has one."""
    if decision.reason == "overdue" and sample:
        text = f"Loading {name(*sample)} timed out after sample_timeout_seconds={options.sample_timeout_seconds:g}."
        return TimeoutError(f"{text}\n{fault.report.stack}".strip())
    death = watch.death(fault.worker, fault.report, name, ", twice" if decision.reason == "twice" else "")
    if decision.reason == "restarts":
        advice = f"That is more deaths than max_restarts={options.max_restarts} allows. Raise it, or find the cause."
    elif decision.reason == "place":
        advice = (
            "Its place in the stream is lost, and a replacement would repeat or miss samples. Give the dataset "
            "state_dict() and load_state_dict() to make it recoverable."
        )
    elif sample and sample[1] != WHOLE_BATCH and (index := key()) is not None:
        advice = f"Run dataset[{index}] on its own to reproduce it, or raise max_skipped_samples to leave it out."
    else:
        advice = "Load it with num_workers=0 to reproduce the crash."
    return WorkerDiedError(f"{death}\n{advice}")


def lost_shared(fault: Fault, name: watch.Namer, lock: str | None) -> WorkerDiedError:
    if fault.kind == "died":
        what = watch.death(fault.worker, fault.report, name)
    else:
        what = f"worker {fault.worker} had to be ended ({fault.kind}) while {watch.doing(fault.report, name)}."
    if lock:
        loss = f"It may have held {lock}, a lock that nobody can release now, so any other worker would wait for ever."
    elif path := fault.report.activity.writing:
        loss = f"It was writing {path}, which is cut short now, and which another worker might read. Delete that file."
    else:
        loss = "What it had taken from a queue that processes share is lost with it, and can't be loaded again."
    return WorkerDiedError(f"{what}\n{loss} Find the cause with num_workers=0.")
