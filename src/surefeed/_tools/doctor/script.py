"""`surefeed doctor`: run a script up to its training loader, examine that, and report."""

import contextlib
import os
import runpy
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from surefeed._base import system
from surefeed._tools import inherit
from surefeed._tools.doctor.report import Findings, ProgressBar

if TYPE_CHECKING:
    from surefeed._tools.doctor.loaders import Built, Loaders

_OTHERS_NAMED = 4


class Request(NamedTuple):
    loader: int | None
    trace: str | None
    scan: str | None  # the CSV file to write


class _Examined(BaseException):
    """Ends the script."""


def _other_ranks() -> list[psutil.Process]:
    """Those that the script has started, as Lightning does, with their own children."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.environ().get("LOCAL_RANK", "0") != "0":
                found += [child, *child.children(recursive=True)]
    return found


@contextlib.contextmanager
def _alone() -> Iterator[bool]:
    """Other ranks are paused, and ended only afterwards: their launcher would answer by ending this one."""
    ranks = _other_ranks()
    try:
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.suspend()
        yield bool(ranks)
    finally:
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()


class _Visit:
    """Nothing imports torch before the script does."""

    def __init__(self, request: Request) -> None:
        self._request, self._pid = request, os.getpid()
        self._busy = threading.Lock()
        self.loaders: Loaders | None = None
        self.progress = ProgressBar()
        self.status: int | None = None

    def _is_scripts(self) -> bool:
        """Not so a loader of the dataset's own."""
        from surefeed._tools.doctor.loaders import Loaders

        self.loaders = self.loaders or Loaders(self._request.loader)
        return os.getpid() == self._pid and not self._busy.locked()

    def on_built(self, loader: Any) -> None:
        if self._is_scripts() and self.loaders:
            self.loaders.note(loader)

    def on_iterating(self, loader: Any) -> None:
        chosen = self._is_scripts() and self.loaders and self.loaders.choose(loader)
        if chosen and self._busy.acquire(blocking=False):
            self._examine(chosen)
            raise _Examined

    def on_end(self) -> None:
        if self.loaders and (chosen := self.loaders.choose(None)) and self._busy.acquire(blocking=False):
            self._examine(chosen)

    def _examine(self, chosen: "Built") -> None:
        if os.environ.get("RANK", "0") != "0":  # under torchrun, each rank has a doctor
            self.status = 0
            return
        with _alone() as had_ranks:
            report = self._report(chosen)
            self.progress.clear()
            print(report, file=sys.__stdout__, flush=True)
        self.status = int(bool(report.faults))
        if had_ranks or threading.current_thread() is not threading.main_thread():
            sys.stdout.flush()
            os._exit(self.status)  # unwinding would wait for the ranks, or not stop the script

    def _report(self, chosen: "Built") -> Findings:
        from surefeed._tools.doctor import checkup, scan

        assert self.loaders
        report, config = Findings(), checkup.config_of(chosen.loader)
        settings = f"batch_size={config.batch_size}, num_workers={config.num_workers}"
        report.rows.append(("loader", f"{chosen}; {settings}"))
        if others := [f"--loader {built}" for built in self.loaders.built if built is not chosen]:
            report.rows.append(("others", "\n".join(others[:_OTHERS_NAMED])))
        if self._request.scan:
            self.progress.clear()
            scan.run(config, self._request.scan, report)
        else:
            checkup.Checkup(config, report, self.progress).run(self._request.trace)
        return report


def examine_script(words: list[str], is_module: bool, request: Request) -> int:
    """The exit status: 0 for a sound loader, 1 for a fault, 2 if the script has no such loader."""
    if not system.abilities().passes_descriptors:
        print("surefeed doctor needs surefeed's own workers, which Windows can't run.", file=sys.stderr)
        return 2
    visit = _Visit(request)
    inherit.arm(visit.on_iterating, visit.on_built)
    visit.progress.show(0, "running the script up to its loader")
    sys.argv[:] = words
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    try:
        with contextlib.suppress(_Examined):
            if is_module:
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code and visit.status is None:
            raise
    visit.on_end()
    if visit.status is not None:
        return visit.status
    visit.progress.clear()
    if visit.loaders and visit.loaders.built:
        print(f"{words[0]} has no loader {request.loader}. It built:", *visit.loaders.built, sep="\n", file=sys.stderr)
    else:
        print(f"{words[0]} ended without iterating a DataLoader in its own process.", file=sys.stderr)
    return 2
