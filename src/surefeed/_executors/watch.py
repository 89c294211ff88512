"""Look at the workers now and then, for the faults that none of them can report: a deadlock or a stall."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from surefeed._base import system
from surefeed._base.errors import warn
from surefeed._batches.spec import EpochConfig
from surefeed._batches.status import WHOLE_BATCH, Activity, SampleInProgress, Stage
from surefeed._executors.local import LocalWorker
from surefeed._executors.protocol import Fault, Report, Sample, Worker

# How long to wait for a batch before saying so, and before giving up.

LOOK_SECONDS = 0.2  # the longest that any wait sleeps at a time
_LONGEST_TICK_SECONDS = 0.3
# `timeout` is for samples. A fresh worker's start gets this much more, and the server's imports this.
START_GRACE_SECONDS = 5.0
IMPORT_GRACE_SECONDS = 120.0


class Stopwatch:
    """Counts only the time in which someone kept looking at it. A job that was suspended has not been waiting."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds, self._last = seconds, time.perf_counter()

    def tick(self) -> float:
        now = time.perf_counter()
        self.seconds += min(now - self._last, _LONGEST_TICK_SECONDS)
        self._last = now
        return self.seconds


class StallTimer:
    """A loader's `timeout` and `stall_warning_seconds`."""

    def __init__(self, timeout: float, warn_after: float | None) -> None:
        self.timeout, self.warn_after = timeout, warn_after
        self.interval = min([LOOK_SECONDS, *(float(limit) / 20 for limit in (timeout, warn_after) if limit)])

    def for_server(self) -> Callable[[Callable[[], str]], None]:
        wait = Wait(self)
        return lambda what: wait.check(lambda: f"Workers are still starting.\n{what()}", IMPORT_GRACE_SECONDS)


class Wait:
    """One wait. Its owner calls `check` at least every `interval` seconds."""

    def __init__(self, timer: StallTimer, waited: float = 0.0) -> None:
        """`waited` is how long ago it began."""
        self._timer, self._stopwatch = timer, Stopwatch(min(waited, timer.interval))
        self._quiet_from, self._has_warned = 0.0, False

    def restart_timeout(self) -> None:
        """Count `timeout` from now, because something has arrived or a fault has been cured."""
        self._quiet_from = self._stopwatch.tick()

    def check(self, where: Callable[[], str], grace: float = 0.0) -> None:
        """Warn or raise if it is time to."""
        timer, seconds = self._timer, self._stopwatch.tick()
        if timer.warn_after is not None and seconds >= timer.warn_after and not self._has_warned:
            self._has_warned = True
            warn(
                f"No batch has come for {seconds:.1f} s.\n{where()}\nStill waiting. If samples may take "
                "this long, raise stall_warning_seconds; to give up instead, set timeout."
            )
        if timer.timeout and seconds - self._quiet_from >= timer.timeout + grace:
            raise RuntimeError(f"DataLoader timed out after {timer.timeout} seconds.\n{where()}")


# Whether a process is getting anywhere, from what /proc shows of it.

Stuck = Literal["deadlocked", "stalled"]
# "for ever" and "timed" are waits for a lock that no other process shares. "outside" is a wait for anything else.
ThreadWait = Literal["for ever", "timed", "sleep", "events", "running", "outside"]

_GENERIC_CALLS = {"98": "futex", "101": "sleep", "115": "sleep", "72": "select", "22": "events"}
_CALLS = {
    "x86_64": {"202": "futex", "35": "sleep", "230": "sleep", "23": "select", "270": "select"}
    | {"232": "events", "281": "events"},
    "aarch64": _GENERIC_CALLS,
    "riscv64": _GENERIC_CALLS,
    "ppc64le": {"221": "futex", "162": "sleep", "248": "sleep"},
    "s390x": {"238": "futex", "162": "sleep", "262": "sleep"},
}
_WAITS, _PRIVATE = (0, 9), 128  # FUTEX_WAIT and FUTEX_WAIT_BITSET; no other process can wake it
_IDLE_SHARE = 0.1  # of a core, below which a process is only polling


def _wait_of(call: list[str]) -> ThreadWait:
    name = _CALLS.get(os.uname().machine, {}).get(call[0])
    if call[0] in ("running", "-1"):
        return "running"
    if name == "futex" and int(call[2], 16) & 127 in _WAITS and int(call[2], 16) & _PRIVATE:
        return "timed" if int(call[4], 16) else "for ever"
    if name == "sleep" or (name == "select" and not int(call[1], 16)):
        return "sleep"
    return "events" if name == "events" else "outside"


class _Thread(NamedTuple):
    wait: ThreadWait
    switches: str  # how often it has run


def _threads(pid: int, but_main: bool) -> dict[str, _Thread] | None:
    """Return what each thread waits for, or None where /proc won't say."""
    found = {}
    try:
        for task in os.listdir(f"/proc/{pid}/task"):
            folder = Path(f"/proc/{pid}/task/{task}")
            if (but_main and int(task) == pid) or (folder / "comm").read_text().strip() in system.HOUSEKEEPING_THREADS:
                continue
            wait = _wait_of((folder / "syscall").read_text().split())
            found[task] = _Thread(wait, (folder / "status").read_text().partition("voluntary_ctxt_switches")[2])
    except OSError:
        return None
    return found


def cpu_seconds(pid: int) -> float:
    import psutil

    try:
        return float(sum(psutil.Process(pid).cpu_times()[:4]))
    except psutil.Error:
        return 0.0


def _reads_and_writes(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/io").read_text()
    except OSError:
        return ""


def _may_wait_for_others(pid: int, *, through_sockets: bool) -> bool:
    """Say whether it has been stopped, has a child process, or has a network connection."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) or process.children():
            return True
        return through_sockets and bool((getattr(process, "net_connections", None) or process.connections)("inet"))
    except psutil.Error:
        return True


class Liveness:
    """Follows one process over successive looks.

    It is deadlocked if every thread waits for ever, and none has run between two looks. It has stalled if it has
    long done nothing but poll, or wait on locks of its own. One long sleep is no stall: it will end.
    """

    def __init__(self) -> None:
        self._progress: object = object()
        self._threads: dict[str, _Thread] | None = None
        self._quiet = Stopwatch()
        self._quiet_since: tuple[float, str, dict[str, _Thread] | None] | None = None

    def look(self, pid: int, progress: object, patience: float | None, *, but_main: bool = False) -> Stuck | None:
        """`progress` is any value that changes when the process moves on. With no `patience`, it never stalls."""
        if progress != self._progress:
            self._progress, self._threads, self._quiet_since = progress, None, None
            return None
        before, threads = self._threads, _threads(pid, but_main)
        self._threads, waits = threads, {thread.wait for thread in (threads or {}).values()}
        if waits == {"for ever"} and threads == before:
            return "deadlocked"
        if patience is None:
            return None
        traffic = _reads_and_writes(pid)
        if self._quiet_since is None or traffic != self._quiet_since[1] or "outside" in waits:
            self._quiet, self._quiet_since = Stopwatch(), (cpu_seconds(pid), traffic, threads)
        if (seconds := self._quiet.tick()) < patience:
            return None
        (cpu, _, first_threads), self._quiet_since = self._quiet_since, None
        is_one_sleep = any(
            each.wait == "sleep" and (first_threads or {}).get(task) == each for task, each in (threads or {}).items()
        )
        if is_one_sleep or cpu_seconds(pid) - cpu > _IDLE_SHARE * seconds + 0.011:
            return None
        return None if _may_wait_for_others(pid, through_sockets=threads is None or "events" in waits) else "stalled"


# Words for where a worker is, and for how one died.

# The name of the sample at a place in a task, or of the whole batch.
Namer = Callable[[int, int], str]

_DOING = {
    Stage.STARTING: "starting",
    Stage.UNPACKING: "unpacking the dataset",
    Stage.INITIALIZING: "running worker_init_fn or the dataset's __iter__",
    Stage.IDLE: "waiting for work",
    Stage.STOPPING: "stopping",
}
_MAX_NAMED = 4


def doing(report: Report, name: Namer) -> str:
    activity = report.activity
    if activity.stage in (Stage.COLLATING, Stage.SENDING):
        return f"{activity.stage.name.lower()} {name(activity.task, WHOLE_BATCH)}"
    if not activity.samples:
        return _DOING[activity.stage]
    held: list[SampleInProgress] = activity.samples
    more = f" and {len(held) - _MAX_NAMED} more" if len(held) > _MAX_NAMED else ""
    return f"loading {', '.join(name(each.task, each.place) for each in held[:_MAX_NAMED])}{more}"


def whereabouts(worker: str, report: Report, name: Namer) -> str:
    activity = report.activity
    seconds = activity.samples[0].seconds if activity.samples else activity.seconds
    pid = f" (pid {report.pid})" if report.pid else ""
    lines = [f"{worker}{pid} has been {doing(report, name)} for {seconds:.1f} s.", report.remark, report.stack]
    return "\n".join(filter(None, lines))


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(report: Report) -> str:
    if report.code is None:
        return "was lost"
    return f"was killed by {_signal_name(-report.code)}" if report.code < 0 else f"exited with exit code {report.code}"


def death(worker: int, report: Report, name: Namer, suffix: str = "") -> str:
    """Describe a worker's death. The text ends with torch's words, which people search for and handlers match."""
    code, pid = report.code, report.pid
    if code is not None and code < 0:
        torch_words = f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-code)}."
    else:
        torch_words = f"DataLoader worker (pid(s) {pid}) exited unexpectedly."
    hint = ""
    if code == -signal.SIGKILL:
        hint = " That is how the out-of-memory killer ends a process: try fewer workers or a smaller prefetch_factor."
    when = f"with its actor on Ray node {report.machine[:12]}" if report.machine else f"while {doing(report, name)}"
    lines = [f"worker {worker} {how_it_ended(report)} {when}{suffix}.", report.stack, report.remark + hint]
    return "\n".join(filter(None, [*lines, torch_words]))


# The regular look at each worker.


class Guarding(NamedTuple):
    """How workers are watched whose faults may lead up the ladder."""

    patience: Callable[[], float | None]  # for how long one may sit still, or None if no stall can be a fork's doing
    parent: int | None  # the process to look at until a worker has started


def _progress_of(activity: Activity) -> object:
    """Return a value that changes whenever a worker begins a sample or a stage."""
    return activity.stage, activity.task, activity.tried, sorted((each.task, each.place) for each in activity.samples)


class Watch:
    """Follows one worker. It reports each time that the worker gets stuck once."""

    def __init__(self, number: int, worker: Worker, guarding: Guarding | None) -> None:
        self._number, self._worker, self._guarding = number, worker, guarding
        self._liveness = Liveness()
        self._reported: object = None
        self._in_hand: dict[tuple[int, int, float], Stopwatch] = {}

    def look(self, config: EpochConfig) -> Fault | None:
        limit = config.options.sample_timeout_seconds
        if not limit and not self._guarding:
            return None
        activity = self._worker.activity()
        fault = self.stuck(activity, self._guarding.patience()) if self._guarding else None
        if fault and self._reported != _progress_of(activity):
            self._reported = _progress_of(activity)
            return fault
        overdue = self._overdue(activity, limit, config.batch_size) if limit else ()
        return Fault("overdue", self._number, overdue, Report(None, activity, "")) if overdue else None

    def stuck(self, activity: Activity, patience: float | None) -> Fault | None:
        worker = self._worker
        if not isinstance(worker, LocalWorker) or worker.has_unread():
            return None
        report, pid = Report(worker.pid, activity, ""), worker.pid or (self._guarding and self._guarding.parent)
        if not pid or activity.since_tried < 0 or (activity.stage == Stage.IDLE and not activity.samples):
            return None
        # With `concurrency`, the main thread only waits for the others.
        stuck = self._liveness.look(pid, _progress_of(activity), patience, but_main=activity.stage == Stage.IDLE)
        kind = "touched" if activity.touched else stuck
        return Fault(kind, self._number, tuple(activity.held()), report) if kind else None

    def _overdue(self, activity: Activity, limit: float, batch_size: int) -> tuple[Sample, ...]:
        """Return the samples that were seen in hand for too long. A call that loads a batch has that long for each."""
        loading = [(each.task, each.place, activity.tried) for each in activity.samples if activity.since_tried >= 0]
        self._in_hand = {key: self._in_hand.get(key) or Stopwatch() for key in loading}
        return tuple(
            (task, place)
            for (task, place, _), stopwatch in self._in_hand.items()
            if stopwatch.tick() > limit * (batch_size if place == WHOLE_BATCH else 1)
        )
