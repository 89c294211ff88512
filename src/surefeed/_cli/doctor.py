"""`surefeed doctor`: run a script up to its training loader, examine that, and report."""

import os
import runpy
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from surefeed._base import system
from surefeed._cli import inherit
from surefeed._cli.report import Findings, show_step

if TYPE_CHECKING:
    from surefeed._cli.checkup import Built, Loaders
    from surefeed._cli.readings import Ranks
    from surefeed._config import LoaderConfig

_OTHERS_NAMED = 4


class Request(NamedTuple):
    loader: int | None
    trace: str | None
    scan: str | None  # the CSV file to write
    as_json: bool


class _Visit:
    """Nothing imports torch before the script does."""

    def __init__(self, request: Request) -> None:
        self._request, self._pid = request, os.getpid()
        self._busy = threading.Lock()
        self.loaders: Loaders | None = None
        self.status: int | None = None
        self.out = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        if request.as_json:  # what the script prints goes to standard error
            os.dup2(2, 1)

    def _is_scripts(self) -> bool:
        """Say whether a loader is the script's own, and not one that the dataset has built."""
        from surefeed._cli.checkup import Loaders

        self.loaders = self.loaders or Loaders(self._request.loader)
        return os.getpid() == self._pid and not self._busy.locked()

    def on_built(self, loader: Any) -> None:
        if self._is_scripts() and self.loaders:
            self.loaders.note(loader)

    def on_iterating(self, loader: Any) -> None:
        """Examine the loader if it is the chosen one. The script then ends, so that it takes no training step."""
        chosen = self._is_scripts() and self.loaders and self.loaders.choose(loader)
        if not chosen or not self._busy.acquire(blocking=False):
            return
        self._examine(chosen)
        sys.stdout.flush()
        os._exit(self.status or 0)  # the script's `finally` or `atexit` might save its untrained model

    def on_end(self) -> None:
        if self.loaders and (chosen := self.loaders.choose(None)) and self._busy.acquire(blocking=False):
            self._examine(chosen)

    def _examine(self, chosen: "Built") -> None:
        from surefeed._cli import checkup
        from surefeed._cli.readings import Ranks

        ranks = Ranks()
        config, self.status = checkup.config_of(chosen.loader), 0
        if not ranks.is_first:  # it reports nothing
            return None if self._request.scan else ranks.publish(config)
        try:
            with ranks.paused():
                report = self._report(chosen, config, ranks)
            print(report.as_json() if self._request.as_json else report, file=self.out, flush=True)
            self.status = 1 if report.faults else 0
        finally:
            ranks.end()

    def _report(self, chosen: "Built", config: "LoaderConfig", ranks: "Ranks") -> Findings:
        from surefeed._cli import checkup

        assert self.loaders
        report = Findings()
        report.add("loader", f"{chosen}; batch_size={config.batch_size}, num_workers={config.num_workers}")
        others = [f"--loader {built}" for built in self.loaders.built if built is not chosen]
        report.add("others", "\n".join(others[:_OTHERS_NAMED]))
        if self._request.scan:
            checkup.run(config, self._request.scan, report)
            return report
        is_map = config.spec.kind == "map"  # its sampler must still be as on the other ranks
        shared = ranks.shared_samples(config) if is_map else None
        checkup.Checkup(config, report).run(self._request.trace)
        if shared := shared if is_map or report.faults else ranks.shared_samples(config):
            report.fault(shared)
        elif ranks.world > 1 and not ranks.are_comparable:
            report.add("note", "The ranks are not compared, as a framework shares out this loader's batches.")
        return report


def examine_script(words: list[str], is_module: bool, request: Request) -> int:
    """Return the exit status: 0 for a sound loader, 1 for a fault, 2 if the script has no such loader."""
    if not system.abilities().passes_descriptors:
        print("surefeed doctor needs surefeed's own workers, which Windows can't run.", file=sys.stderr)
        return 2
    visit = _Visit(request)
    inherit.arm(visit.on_iterating, visit.on_built)
    show_step("running the script up to its loader")
    sys.argv[:] = words
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    try:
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
    if visit.loaders and visit.loaders.built:
        print(f"{words[0]} has no loader {request.loader}. It built:", *visit.loaders.built, sep="\n", file=sys.stderr)
    else:
        print(f"{words[0]} ended without iterating a DataLoader in its own process.", file=sys.stderr)
    return 2
