"""Whether a process is getting anywhere, from what /proc shows of it."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from surefeed._base import system
from surefeed._executors.stall_timer import Stopwatch

Stuck = Literal["deadlocked", "stalled"]
# "for ever" and "timed" are waits for a lock that no other process shares. "outside" is a wait for anything else.
Wait = Literal["for ever", "timed", "sleep", "events", "running", "outside"]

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


def _wait_of(call: list[str]) -> Wait:
    name = _CALLS.get(os.uname().machine, {}).get(call[0])
    if call[0] in ("running", "-1"):
        return "running"
    if name == "futex" and int(call[2], 16) & 127 in _WAITS and int(call[2], 16) & _PRIVATE:
        return "timed" if int(call[4], 16) else "for ever"
    if name == "sleep" or (name == "select" and not int(call[1], 16)):
        return "sleep"
    return "events" if name == "events" else "outside"


class _Thread(NamedTuple):
    wait: Wait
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
