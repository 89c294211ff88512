"""The words for a fault, and for what was decided about it."""

from collections.abc import Callable

from surefeed._base.errors import WorkerDiedError
from surefeed._base.options import Options
from surefeed._batches.status import WHOLE_BATCH, Touch
from surefeed._epoch.faults import Decision
from surefeed._executors import reports
from surefeed._executors.protocol import Fault, Sample

_NAMED_CONNECTIONS = 4


def what_happened(fault: Fault, name: reports.Namer, connections: list[str]) -> str:
    """Return the reason for leaving forks, as `stats()` and a FallbackWarning give it."""
    if fault.kind == "touched" and fault.report.activity.touched == Touch.POOL:
        text = "used a pool or an event loop whose threads it does not have"
    elif fault.kind == "touched":
        others = " or others" if len(connections) > _NAMED_CONNECTIONS else ""
        text = f"used a connection of the training process (to {' or '.join(connections[:_NAMED_CONNECTIONS])}{others})"
    elif fault.kind == "died":
        text = reports.how_it_ended(fault.report)
    elif fault.kind == "raised":
        text = f"raised {fault.summary:.200}"
    else:
        text = fault.kind
    return f"a forked worker {text}" + (f" while loading {name(*fault.samples[0])}" if fault.samples else "")


def why_here(happened: str, refusal: str) -> str:
    if refusal:
        return f"{happened}, and the dataset can't be shipped to a fresh one: {refusal}"
    advice = "Open what the dataset needs with surefeed.PerWorker, or in worker_init_fn"
    return f"{happened}, and a fresh one failed too. {advice}"


def replaced(death: str) -> str:
    return f"{death}\nIt has been replaced, and its batches are being made again."


def error_for(
    decision: Decision,
    fault: Fault,
    sample: Sample | None,
    name: reports.Namer,
    key: Callable[[], str | None],
    options: Options,
) -> BaseException:
    """Return the error to raise, or that of a sample to skip. `key()` gives the sample's index, if it has one."""
    if decision.reason == "overdue" and sample:
        text = f"Loading {name(*sample)} timed out after sample_timeout_seconds={options.sample_timeout_seconds:g}."
        return TimeoutError(f"{text}\n{fault.report.stack}".strip())
    death = reports.death(fault.worker, fault.report, name, ", twice" if decision.reason == "twice" else "")
    if decision.reason == "restarts":
        advice = f"That is more deaths than max_restarts={options.max_restarts} allows. Raise it, or find the cause."
    elif decision.reason == "place":
        advice = (
            "Its place in the stream is lost, and a replacement would repeat or miss samples. Give the dataset "
            "state_dict() and load_state_dict() to make it recoverable."
        )
    elif sample and sample[1] != WHOLE_BATCH and (index := key()) is not None:
        advice = f"Run dataset[{index}] on its own to reproduce it, or raise max_skipped_samples to leave it out."
    else:
        advice = "Load it with num_workers=0 to reproduce the crash."
    return WorkerDiedError(f"{death}\n{advice}")


def lost_shared(fault: Fault, name: reports.Namer, lock: str | None) -> WorkerDiedError:
    if fault.kind == "died":
        what = reports.death(fault.worker, fault.report, name)
    else:
        what = f"worker {fault.worker} had to be ended ({fault.kind}) while {reports.doing(fault.report, name)}."
    if lock:
        loss = f"It may have held {lock}, a lock that nobody can release now, so any other worker would wait for ever."
    elif path := fault.report.activity.writing:
        loss = f"It was writing {path}, which is cut short now, and which another worker might read. Delete that file."
    else:
        loss = "What it had taken from a queue that processes share is lost with it, and can't be loaded again."
    return WorkerDiedError(f"{what}\n{loss} Find the cause with num_workers=0.")
