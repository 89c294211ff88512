"""`surefeed doctor`: run a script up to its training loader, examine that, and report."""

import collections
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
    from surefeed._tools.doctor.steps import Steps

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
        self._findings: Findings | None = None  # until they are printed
        self._waiting: Built | None = None  # the loader whose steps are yet to be timed
        self._steps: Steps | None = None

    def _is_scripts(self) -> bool:
        """Not so a loader of the dataset's own."""
        from surefeed._tools.doctor.loaders import Loaders

        self.loaders = self.loaders or Loaders(self._request.loader)
        return os.getpid() == self._pid and not self._busy.locked()

    def on_built(self, loader: Any) -> None:
        if self._is_scripts() and self.loaders:
            self.loaders.note(loader)

    def on_iterating(self, loader: Any) -> Any:
        """Return the iterator that the script gets in place of the loader's own, if any."""
        if self._waiting and loader is self._waiting.loader and os.getpid() == self._pid:
            return self._take_steps(self._waiting)
        chosen = self._is_scripts() and self.loaders and self.loaders.choose(loader)
        if not chosen or not self._busy.acquire(blocking=False):
            return None
        self._examine(chosen, may_step=True)
        if self._waiting is None:
            raise _Examined
        self.progress.show(1, "taking a few of the script's steps")
        return self._take_steps(chosen) if loader is chosen.loader else None

    def _take_steps(self, chosen: "Built") -> "Steps":
        from surefeed._tools.doctor import checkup, steps

        def end() -> None:
            self.finish()
            raise _Examined

        if self._steps is not None:
            self._steps.verdict()  # the script has only peeked at it
        self._steps = steps.Steps(checkup.config_of(chosen.loader), end)
        return self._steps

    def on_end(self) -> None:
        if self.loaders and (chosen := self.loaders.choose(None)) and self._busy.acquire(blocking=False):
            self._examine(chosen, may_step=False)

    def _examine(self, chosen: "Built", *, may_step: bool) -> None:
        """Examine the loader. The script then goes on for a few steps, if it is sound and needs no other rank."""
        from surefeed._base import torch_internals
        from surefeed._tools.doctor import checkup, repeats, steps, trials

        world, is_first = torch_internals.rank_and_world()[1], os.environ.get("RANK", "0") == "0"
        compares = (
            world > 1 and "accelerate" not in sys.modules and not self._request.scan
        )  # it shards after the loader
        if not is_first:  # under torchrun, each rank has a doctor
            if compares:
                config = checkup.config_of(chosen.loader)
                repeats.publish(repeats.marks_of(config, trials.Trials(config, {})))
            self.status = 0
            return
        with _alone() as had_ranks:
            has_doctors = not had_ranks and "TORCHELASTIC_RUN_ID" in os.environ
            ranks = "not compared" if not compares else "with doctors" if has_doctors else "without doctors"
            self._findings = report = self._report(chosen, ranks)
            is_sound = not report.faults and not self._request.scan
            is_main = threading.current_thread() is threading.main_thread()
            if is_sound and may_step and is_main and world == 1 and not had_ranks:
                self._waiting = chosen
                return
            if is_sound:
                self._steps = steps.Steps(checkup.config_of(chosen.loader), lambda: None)
                collections.deque(self._steps, maxlen=0)
                report.rows.append(("note", "The verdict is of the loader alone, without the script's steps."))
            self.finish()
        if had_ranks or not is_main:
            sys.stdout.flush()
            os._exit(self.status or 0)  # unwinding would wait for the ranks, or not stop the script

    def finish(self) -> None:
        """Print the report, if there is one that has not been printed."""
        report, self._findings, self._waiting = self._findings, None, None
        if report is None:
            return
        if self._steps is not None:
            limit, report.verdict = self._steps.verdict()
            report.paste = "" if limit in ("model", "sampler") else report.paste  # no other setting would help
        self.progress.clear()
        print(report, file=sys.__stdout__, flush=True)
        self.status = int(bool(report.faults))

    def _report(self, chosen: "Built", ranks: Any) -> Findings:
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
            checkup.Checkup(config, report, self.progress, ranks).run(self._request.trace)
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
    finally:
        visit.finish()
    visit.on_end()
    if visit.status is not None:
        return visit.status
    visit.progress.clear()
    if visit.loaders and visit.loaders.built:
        print(f"{words[0]} has no loader {request.loader}. It built:", *visit.loaders.built, sep="\n", file=sys.stderr)
    else:
        print(f"{words[0]} ended without iterating a DataLoader in its own process.", file=sys.stderr)
    return 2
