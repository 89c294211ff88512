"""`surefeed doctor`: run a script up to its first loader, examine that, and report."""

import contextlib
import os
import runpy
import sys
import textwrap
import threading
from collections.abc import Iterator
from typing import Any

from .. import _system
from . import inherit

_SCREEN_COLUMNS = 100


class _Examined(BaseException):
    """Ends the script."""


class Report:
    def __init__(self) -> None:
        self.rows: list[tuple[str, str]] = []
        self.faults: list[str] = []
        self.paste = ""

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    def __str__(self) -> str:
        rows = [*self.rows, *(("FAULT", text) for text in self.faults)]
        rows += [("verdict", "no fault found")] * (not self.faults)
        lines = []
        for title, text in rows:
            parts = [textwrap.wrap(line, _SCREEN_COLUMNS - 10) for line in text.splitlines()]
            lines += [f"{'' if i else title:<10}{line}" for i, line in enumerate(sum(parts, [])[:16])]  # noqa: RUF017
        return "\n".join(lines + [f"{'use':<10}{self.paste}"] * bool(self.paste))


class Progress:
    """A bar on standard error: redrawn on a terminal, a line for each step elsewhere."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()

    def show(self, fraction: float, what: str) -> None:
        line = f"[{'#' * round(20 * fraction):<20}] {fraction:4.0%} {what}"
        print(f"\r\x1b[K{line}" if self._redraws else line, end="\n" * (not self._redraws), file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._redraws:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _as_main(words: list[str], is_module: bool) -> Iterator[None]:
    sys.argv[:] = words
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    with contextlib.suppress(_Examined):
        yield


def examine_script(words: list[str], is_module: bool, trace: str | None) -> int:
    """The exit status: 0 for a sound loader, 1 for a fault, 2 if the script uses no loader."""
    progress, reports, pid = Progress(), [], os.getpid()
    busy = threading.Lock()

    def on_loader(loader: Any) -> None:
        if os.getpid() != pid or not busy.acquire(blocking=False):
            return  # a loader of the dataset's own
        from .checkup import Checkup

        reports.append(report := Report())
        Checkup(loader, report, progress).run(trace)
        progress.clear()
        print(report, file=sys.__stdout__, flush=True)
        if threading.current_thread() is not threading.main_thread():
            os._exit(int(bool(report.faults)))  # nothing else would stop the script
        raise _Examined

    if _system.platform() == "windows":
        print("surefeed doctor needs surefeed's own workers, which Windows can't run.", file=sys.stderr)
        return 2
    inherit.before_iterating = on_loader
    inherit.arm()
    progress.show(0, "running the script up to its first loader")
    try:
        with _as_main(words, is_module):
            if is_module:
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(words[0], run_name="__main__")
    except SystemExit as request:
        if request.code and not reports:
            raise
    if not reports:
        progress.clear()
        print(f"{words[0]} ended without iterating a DataLoader in its own process.", file=sys.stderr)
        return 2
    return int(bool(reports[0].faults))
