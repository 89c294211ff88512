"""`surefeed doctor`: run a script up to its training loader, examine that, and report."""

import collections
import contextlib
import os
import runpy
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from surefeed._base import system
from surefeed._tools import inherit
from surefeed._tools.doctor.report import Findings, ProgressBar

if TYPE_CHECKING:
    from surefeed._config import LoaderConfig
    from surefeed._tools.doctor.loaders import Built, Loaders
    from surefeed._tools.doctor.ranks import Ranks
    from surefeed._tools.doctor.steps import Steps

_OTHERS_NAMED = 4


class Request(NamedTuple):
    loader: int | None
    trace: str | None
    scan: str | None  # the CSV file to write


class _Examined(BaseException):
    """Ends the script."""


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
        self._ranks: Ranks | None = None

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
        if self._waiting and os.getpid() == self._pid and self._waiting.is_served_by(loader):
            return self._take_steps(loader)
        chosen = self._is_scripts() and self.loaders and self.loaders.choose(loader)
        if not chosen or not self._busy.acquire(blocking=False):
            return None
        if not self._examine(chosen, may_step=threading.current_thread() is threading.main_thread()):
            self._end_script()
        self._waiting = chosen
        self.progress.show(1, "taking a few of the script's steps")
        return self._take_steps(loader) if loader is chosen.loader else None

    def on_end(self) -> None:
        if self.loaders and (chosen := self.loaders.choose(None)) and self._busy.acquire(blocking=False):
            self._examine(chosen, may_step=False)
            self.finish()

    def _take_steps(self, loader: Any) -> "Steps":
        from surefeed._tools.doctor import checkup, steps

        assert self._ranks
        if self._steps is not None:
            self._steps.close()  # the script has only peeked at it
        self._steps = steps.Steps(checkup.config_of(loader), self._ranks.all_go_on, self._end_script)
        return self._steps

    def _examine(self, chosen: "Built", *, may_step: bool) -> bool:
        """Examine the loader. Returns whether the script goes on for a few steps, as it does if that is sound."""
        from surefeed._tools.doctor import checkup, repeats, steps, trials
        from surefeed._tools.doctor.ranks import Ranks

        self._ranks = ranks = Ranks()
        config = checkup.config_of(chosen.loader)
        may_step = may_step and ranks.can_step and not self._request.scan
        if not ranks.is_first:  # it reports nothing
            self.status = 0
            if ranks.have_doctors and not self._request.scan:
                ranks.publish(repeats.marks_of(config, trials.Trials(config, {})))
            return ranks.all_go_on(may_step)

        with ranks.paused():
            self._findings = report = self._report(chosen, config, ranks)
        if ranks.all_go_on(may_step and not report.faults):
            return True
        if not report.faults and not self._request.scan:
            self._steps = steps.Steps(config, bool, lambda: None)
            collections.deque(self._steps, maxlen=0)
            report.add("note", "The verdict is of the loader alone, without the script's steps.")
        return False

    def _report(self, chosen: "Built", config: "LoaderConfig", ranks: "Ranks") -> Findings:
        from surefeed._tools.doctor import checkup, scan

        assert self.loaders
        report = Findings()
        report.add("loader", f"{chosen}; batch_size={config.batch_size}, num_workers={config.num_workers}")
        if others := [f"--loader {built}" for built in self.loaders.built if built is not chosen]:
            report.add("others", "\n".join(others[:_OTHERS_NAMED]))
        if self._request.scan:
            self.progress.clear()
            scan.run(config, self._request.scan, report)
        else:
            checkup.Checkup(config, report, self.progress, ranks).run(self._request.trace)
        return report

    def _end_script(self) -> NoReturn:
        self.finish()
        has_started_ranks = self._ranks is not None and self._ranks.were_started_here
        if has_started_ranks or threading.current_thread() is not threading.main_thread():
            sys.stdout.flush()
            os._exit(self.status or 0)  # unwinding would wait for the ranks, or not stop the script
        raise _Examined

    def finish(self) -> None:
        """Print the report, if there is one that has not been printed, and end the ranks that the script started."""
        report, steps = self._findings, self._steps
        self._findings = self._steps = self._waiting = None
        if steps is not None:
            steps.close()
        if report is not None:
            if steps is not None:
                report.conclude(*steps.verdict())
            self.progress.clear()
            print(report, file=sys.__stdout__, flush=True)
            self.status = 1 if report.faults else 0
        if self._ranks:
            self._ranks.end()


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
