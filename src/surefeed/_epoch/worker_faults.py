"""What a worker's death or timeout means for the samples that it held: each is tried again, skipped or raised."""

from surefeed._base.errors import WorkerDiedError, warn
from surefeed._batches import naming
from surefeed._batches.spec import Located, Skip
from surefeed._batches.status import WHOLE_BATCH
from surefeed._config import LoaderConfig
from surefeed._epoch.recovery import Recovery, Sample
from surefeed._epoch.schedule import Schedule
from surefeed._epoch.skips import SkipBudget
from surefeed._epoch.stats import Counters
from surefeed._executors import reports
from surefeed._executors.handle import Report
from surefeed._executors.protocol import WorkerDied, WorkerOverdue


class WorkerFaults:
    """It marks the pending batches, or raises. Its caller then replaces the worker."""

    def __init__(
        self, config: LoaderConfig, schedule: Schedule, skips: SkipBudget, counters: Counters, *, has_indices: bool
    ) -> None:
        """`has_indices`: a sample can be loaded again, or left out, by its index."""
        self._config, self._schedule, self._skips, self._counters = config, schedule, skips, counters
        self._has_indices = has_indices
        self._recovery = Recovery(config.options.max_restarts)
        self._last_death = ""

    def died(self, event: WorkerDied, name: reports.Namer, *, now: float, delivered: int, can_go_on: bool) -> None:
        """`can_go_on`: a replacement would find the worker's place."""
        worker, report = event
        suspects = self._suspects(report)
        may_skip = self._has_indices and (
            self._skips.has_room or any(self._skips.allows(self._locate(s)) for s in suspects)
        )
        self._last_death = text = reports.death(worker, report, name)
        verdict = self._recovery.died(
            worker,
            suspects,
            now=now,
            batches=delivered,
            window=self._schedule.window,
            may_skip=may_skip,
            lost_machine=report.machine,
        )
        if verdict.culprit:
            self._convict(verdict.culprit, reports.death(worker, report, name, ", twice"), may_skip)
        elif verdict.over_budget:
            raise self._out_of_restarts()
        elif not can_go_on:
            raise WorkerDiedError(
                f"{text}\nIts place in the stream is lost, and a replacement would repeat or miss samples. Give "
                "the dataset state_dict() and load_state_dict() to make it recoverable."
            )
        else:
            warn(f"{text}\nIt has been replaced, and its batches are being made again.")
        self._counters.restarts += 1
        for number, _ in suspects:
            self._schedule.pending[number].alone = True

    def timed_out(self, event: WorkerOverdue, name: reports.Namer, *, can_go_on: bool) -> None:
        """Each sample is tried again, or else fails as if it had raised."""
        options, counters = self._config.options, self._counters
        for sample in [each for each in event.samples if each in self._suspects(event.report)]:
            batch, (_, place) = self._schedule.pending[sample[0]], sample
            if place == WHOLE_BATCH and self._has_indices and not batch.alone:
                batch.alone = True  # single calls find the sample
                continue
            counters.timeouts += 1
            batch.timeouts = (*batch.timeouts, place)
            if batch.timeouts.count(place) <= options.max_retries and can_go_on:
                counters.retries += 1
                continue
            limit = options.sample_timeout_seconds
            text = f"Loading {name(*sample)} timed out after sample_timeout_seconds={limit:g}."
            error = TimeoutError(f"{text}\n{event.report.stack}".strip())
            if place == WHOLE_BATCH or not self._has_indices:
                raise error
            self._leave_out(sample, error)

    def made_after_all(self, number: int) -> None:
        """This batch was under suspicion, so a death that waited on it now counts as a restart."""
        self._recovery.cleared(number)
        if self._recovery.is_over_budget():
            raise self._out_of_restarts()

    def _suspects(self, report: Report) -> list[Sample]:
        pending = self._schedule.pending
        return [each for each in report.activity.held() if each[0] in pending and not pending[each[0]].result]

    def _locate(self, sample: Sample) -> Located:
        key, place = self._schedule.pending[sample[0]].sent_key, sample[1]
        is_one = not self._config.spec.batched or place == WHOLE_BATCH
        return naming.locate(self._config.spec.dataset, key if is_one else list(key)[place])

    def _leave_out(self, sample: Sample, error: BaseException) -> None:
        batch = self._schedule.pending[sample[0]]
        batch.omit += (sample[1],)
        batch.skips += (Skip(sample[1], self._locate(sample), error),)

    def _convict(self, culprit: Sample, text: str, may_skip: bool) -> None:
        if culprit[1] == WHOLE_BATCH or not self._has_indices:
            raise WorkerDiedError(f"{text}\nLoad it with num_workers=0 to reproduce the crash.")
        key = self._locate(culprit).key
        advice = f"Run dataset[{key}] on its own to reproduce it, or raise max_skipped_samples to leave it out."
        error = WorkerDiedError(f"{text}\n{advice}")
        if not may_skip:
            raise error
        self._recovery.skipped(culprit)
        self._leave_out(culprit, error)

    def _out_of_restarts(self) -> WorkerDiedError:
        limit = self._config.options.max_restarts
        return WorkerDiedError(
            f"{self._last_death}\nThat is more deaths than max_restarts={limit} allows. Raise it, or find the cause."
        )
