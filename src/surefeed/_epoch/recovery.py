"""Whether a dead worker is replaced, and which sample, if any, is to blame. No I/O happens here."""

import collections
from typing import NamedTuple

REFILL_BATCHES = 100  # this many batches win back one restart
_SAME_MOMENT_SECONDS = 0.5
_SAME_NODE_SECONDS = 60.0

Sample = tuple[int, int]  # a batch's number, and a place in its batch


class _Incident:
    def __init__(self, time: float, batches: int, machine: str) -> None:
        self.time, self.batches, self.machine = time, batches, machine
        self.workers: set[int] = set()
        self.suspects: set[Sample] = set()  # not yet cleared, and may still be skipped
        self.counts = False


class Verdict(NamedTuple):
    culprit: Sample | None  # it has now killed a worker twice
    over_budget: bool


class Recovery:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._incidents: list[_Incident] = []
        self._strikes: collections.Counter[Sample] = collections.Counter()
        self._refilled_at = 0

    def died(
        self,
        worker: int,
        suspects: list[Sample],
        *,
        now: float,
        batches: int,
        window: int,
        may_skip: bool,
        lost_machine: str = "",
    ) -> Verdict:
        """`batches` have been handed out so far, and `window` more may be in flight."""
        self._refill(batches)
        self._strikes.update(suspects if len(suspects) == 1 else ())  # among several, none is known to be the cause
        culprit = suspects[0] if len(suspects) == 1 and self._strikes[suspects[0]] >= 2 else None
        incident = next(
            (i for i in reversed(self._incidents) if self._is_part(i, worker, now, batches - window, lost_machine)),
            None,
        )
        if incident is None:
            incident = _Incident(now, batches, lost_machine)
            self._incidents.append(incident)
        incident.workers.add(worker)
        if may_skip and suspects and self._max_restarts:
            incident.suspects.update(suspects)
        else:
            incident.counts = True
        return Verdict(culprit, self.is_over_budget())

    def _is_part(self, incident: _Incident, worker: int, now: float, since_batch: int, machine: str) -> bool:
        if worker in incident.workers:
            return False
        if machine and machine == incident.machine:
            return now - incident.time < _SAME_NODE_SECONDS
        return now - incident.time < _SAME_MOMENT_SECONDS and incident.batches >= since_batch

    def _refill(self, batches: int) -> None:
        counted = [incident for incident in self._incidents if incident.counts]
        earned = (batches - self._refilled_at) // REFILL_BATCHES
        self._refilled_at = batches if earned >= len(counted) else self._refilled_at + earned * REFILL_BATCHES
        self._incidents = [incident for incident in self._incidents if incident not in counted[:earned]]

    def skipped(self, sample: Sample) -> None:
        """The deaths that it caused do not count."""
        self._incidents = [i for i in self._incidents if i.counts or sample not in i.suspects]

    def cleared(self, number: int) -> None:
        """A batch was made after all, so its samples were not the cause."""
        for sample in [sample for sample in self._strikes if sample[0] == number]:
            del self._strikes[sample]
        for incident in self._incidents:
            if incident.suspects:
                incident.suspects = {sample for sample in incident.suspects if sample[0] != number}
                incident.counts = incident.counts or not incident.suspects

    def is_over_budget(self) -> bool:
        return sum(incident.counts for incident in self._incidents) > self._max_restarts
