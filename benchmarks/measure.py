"""Interleaved repeats, steady-state rates, memory of a process tree, and tables."""

import compileall
import contextlib
import ctypes
import gc
import importlib.util
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

REPEATS, ONLY, PUBLISH = 3, "", False
_HANG_SECONDS = 300
warnings.filterwarnings("ignore", "This DataLoader will create|.*set_vital")


class Figure:
    def __init__(self, values: Sequence[float]) -> None:
        self.median, self.low, self.high = statistics.median(values), min(values), max(values)

    def __str__(self) -> str:
        if self.low == self.high:
            return number(self.median)
        return f"{number(self.median)} ({number(self.low)}–{number(self.high)})"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def wanted(title: str) -> bool:
    return any(part in title for part in ONLY.split("|"))


def interleaved(trials: dict[str, Callable[[], Any]], repeats: int | None = None, times: int = 1) -> dict[str, Any]:
    """A Figure for each trial, or a list of them where the trial gives a tuple."""
    found: dict[str, list[Any]] = {name: [] for name in trials}
    for _ in range(times * min(repeats or REPEATS, REPEATS)):
        for name, trial in trials.items():
            signal.alarm(_HANG_SECONDS)  # ends the run if a loader hangs
            found[name].append(trial())
            signal.alarm(0)
            gc.collect()
    return {n: [*map(Figure, zip(*v))] if isinstance(v[0], tuple) else Figure(v) for n, v in found.items()}


def steady_rate(
    batches: Iterable[Any], check: Callable[[Any, bool], int], warm: float = 0.7, seconds: float = 2.0
) -> float:
    """Samples/s once the buffers have drained. `check(batch, thorough)` raises on wrong values, and counts samples."""
    iterator = iter(batches)
    try:
        for _ in range(4):
            check(next(iterator), True)
        began = time.perf_counter()
        while time.perf_counter() - began < warm:
            check(next(iterator), False)
        began, samples, count = time.perf_counter(), 0, 0
        while (elapsed := time.perf_counter() - began) < seconds or count % 2:  # two workers deliver in pairs
            samples += check(next(iterator), False)
            count += 1
        check(next(iterator), True)
        return samples / elapsed
    finally:
        getattr(iterator, "close", int)()


def _kilobytes(path: str) -> dict[str, int]:
    with open(path) as file:
        return {line.split(":")[0]: int(line.split()[1]) for line in file if line.endswith(" kB\n")}


def _megabytes(own: Callable[[dict[str, int]], int]) -> float:
    total = _kilobytes("/proc/meminfo")["Shmem"]
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError, KeyError):  # it has ended
            total += own(_kilobytes(f"/proc/{process.pid}/smaps_rollup"))
    return total * 1024 / 1e6


def tree_megabytes() -> float:
    """PSS of this process and its descendants, with shared files that none of them has touched."""
    return _megabytes(lambda fields: fields["Pss"] - fields["Pss_Shmem"])


def private_megabytes() -> float:
    """As `tree_megabytes`, less the pages of programs and other files on disk."""
    return _megabytes(lambda fields: fields["Pss_Anon"])


def keep_freed_memory() -> None:
    """As surefeed's workers do, so that a limit is not set too low."""
    for option, size in ((-3, 32 << 20), (-1, 256 << 20)):  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(option, size)


def compile_package() -> None:
    """As pip does, and has done for torch."""
    compileall.compile_dir(importlib.util.find_spec("surefeed").submodule_search_locations[0], quiet=2)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], *notes: str) -> str:
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    return "\n\n".join([f"**{title}**", body, *notes]) + "\n"
