"""Words for where a worker is, and for how one died."""

import signal
from collections.abc import Callable

from surefeed._batches.status import WHOLE_BATCH, SampleInProgress, Stage
from surefeed._executors.handle import Report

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
    """Ends with the words that torch would have used, which people search for and handlers match."""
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
