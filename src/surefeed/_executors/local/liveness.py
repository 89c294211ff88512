"""Whether a process is getting anywhere, from what /proc shows of it."""

import os
import time
from pathlib import Path
from typing import Literal

from surefeed._base import system

Stuck = Literal["deadlocked", "stalled"]

_FUTEX = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221", "s390x": "238"}
_WAITS, _PRIVATE = (0, 9), 128  # FUTEX_WAIT and FUTEX_WAIT_BITSET; no other process can wake it
_IDLE_SHARE = 0.1  # of a core, below which a process is only polling


def _waits_for_ever(call: list[str]) -> bool:
    if call[0] != _FUTEX.get(os.uname().machine):
        return False
    operation, timeout = int(call[2], 16), int(call[4], 16)
    return operation & 127 in _WAITS and bool(operation & _PRIVATE) and not timeout


def blocked_threads(pid: int, *, but_main: bool) -> dict[str, str] | None:
    """If every thread waits for ever: how often each has run. Equal at two looks, that proves a deadlock."""
    found = {}
    try:
        for task in os.listdir(f"/proc/{pid}/task"):
            folder = Path(f"/proc/{pid}/task/{task}")
            if (but_main and int(task) == pid) or (folder / "comm").read_text().strip() in system.HOUSEKEEPING_THREADS:
                continue
            if not _waits_for_ever((folder / "syscall").read_text().split()):
                return None
            found[task] = (folder / "status").read_text().partition("voluntary_ctxt_switches")[2]
    except OSError:  # /proc won't say, so it can only be a stall
        return None
    return found or None


def cpu_seconds(pid: int, *, with_children: bool = True) -> float | None:
    """None if it has been stopped or has ended."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return None
        children = process.children(recursive=True) if with_children else []
        return float(sum(sum(each.cpu_times()[:4]) for each in (process, *children)))
    except psutil.Error:
        return None


def has_connections(pid: int) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        return bool((getattr(process, "net_connections", None) or process.connections)("inet"))
    except psutil.Error:
        return False


class Liveness:
    """Follows one process over successive looks."""

    def __init__(self) -> None:
        self._progress: object = object()
        self._since = self._cpu_since = 0.0
        self._cpu: float | None = None
        self._blocked: dict[str, str] | None = None

    @property
    def seconds(self) -> float:
        """Since it was last seen to move."""
        return time.perf_counter() - self._since

    def look(self, pid: int, progress: object, stall_seconds: float, *, but_main: bool = False) -> Stuck | None:
        """`progress` is any value that changes when the process moves on."""
        now = time.perf_counter()
        if progress != self._progress:
            self._progress, self._since, self._cpu, self._blocked = progress, now, None, None
            return None
        before, self._blocked = self._blocked, blocked_threads(pid, but_main=but_main)
        if before and before == self._blocked:
            return "deadlocked"
        if self._cpu is None:
            if now - self._since >= stall_seconds / 2:
                self._cpu, self._cpu_since = cpu_seconds(pid), now
        elif now - self._since >= stall_seconds:
            earlier, self._cpu = self._cpu, None
            used = cpu_seconds(pid)
            if used is not None and used - earlier <= _IDLE_SHARE * (now - self._cpu_since) + 0.011:
                return "stalled"
            self._since = now
        return None
