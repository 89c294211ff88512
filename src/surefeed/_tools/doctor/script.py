"""`surefeed doctor`: run a script up to its first loader, examine that, and report."""

import contextlib
import os
import runpy
import sys
import threading
from collections.abc import Iterator
from typing import Any

from surefeed._base import system
from surefeed._tools import inherit
from surefeed._tools.doctor.report import Findings, ProgressBar


class _Examined(BaseException):
    """Ends the script."""


@contextlib.contextmanager
def _as_main(words: list[str], is_module: bool) -> Iterator[None]:
    sys.argv[:] = words
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    with contextlib.suppress(_Examined):
        yield


def examine_script(words: list[str], is_module: bool, trace: str | None) -> int:
    """The exit status: 0 for a sound loader, 1 for a fault, 2 if the script uses no loader."""
    progress, reports, pid = ProgressBar(), [], os.getpid()
    busy = threading.Lock()

    def on_loader(loader: Any) -> None:
        if os.getpid() != pid or not busy.acquire(blocking=False):
            return  # a loader of the dataset's own
        from surefeed._tools.doctor.checkup import Checkup

        reports.append(report := Findings())
        Checkup(loader, report, progress).run(trace)
        progress.clear()
        print(report, file=sys.__stdout__, flush=True)
        if threading.current_thread() is not threading.main_thread():
            os._exit(int(bool(report.faults)))  # nothing else would stop the script
        raise _Examined

    if not system.abilities().passes_descriptors:
        print("surefeed doctor needs surefeed's own workers, which Windows can't run.", file=sys.stderr)
        return 2
    inherit.arm(on_loader)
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
