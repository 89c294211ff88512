"""Bad samples: count those that are left out, and find other samples for a batch that lost all of its own."""

from collections.abc import Iterator

from surefeed._base.errors import add_note, warn
from surefeed._batches.spec import BatchResult, Key, Located
from surefeed._checkpoint.position import PositionTracker
from surefeed._config import LoaderConfig
from surefeed._epoch.schedule import PendingBatch
from surefeed._epoch.stats import Counters
from surefeed._pickling import failures
from surefeed._pickling.failures import Failure, summarize

_LAST_RESORTS = 16


class SkipBudget:
    """An epoch's `max_skipped_samples`."""

    def __init__(self, limit: int, tracker: PositionTracker, counters: Counters) -> None:
        self._limit, self._tracker, self._counters = limit, tracker, counters

    @property
    def has_room(self) -> bool:
        return self._tracker.skipped < self._limit

    def allows(self, sample: Located) -> bool:
        return self.has_room or sample.identity in self._tracker.skipped_samples

    def spend(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Warn of each of a batch's bad samples, once an epoch. Returns the error to raise, if one is too many."""
        skips, tracker = sorted(batch.skips + result.skips, key=lambda skip: skip.place), self._tracker
        batch.skips, batch.omit = (), tuple(skip.place for skip in skips)
        for skip in skips if batch.stand_ins is None else ():  # another batch's are counted there
            if not self.allows(skip.sample):
                error = failures.revive(skip.error, batch.worker)
                add_note(
                    error, f"max_skipped_samples={self._limit} is used up in this epoch. Raise it, or mend the data."
                )
                return error
            if skip.sample.identity not in tracker.skipped_samples:
                cause = skip.error.summary if isinstance(skip.error, Failure) else summarize(skip.error)
                tracker.note_skipped(skip.sample.identity)
                self._counters.note_skipped(skip.sample, cause)
                warn(f"Skipped sample {skip.sample} ({tracker.skipped} of at most {self._limit}). {cause}")
        return None


def stand_ins(
    batch: PendingBatch, last_good: PendingBatch | None, later: Iterator[PendingBatch], config: LoaderConfig
) -> Iterator[tuple[Key, tuple[int, ...]]]:
    """Yield other batches' keys, each with the places to leave out: the last one's, later ones', the first indices."""
    if last_good:
        yield last_good.sent_key, last_good.omit
    yield from ((other.key, other.omit) for other in later)
    if type(batch.key) is list and all(
        type(index) is int for index in batch.key
    ):  # as after a resume at the last batch
        size, length = len(batch.key), len(config.spec.dataset)
        for start in range(0, min(length - size + 1, _LAST_RESORTS * size), size):
            yield list(range(start, start + size)), ()
    raise RuntimeError("Every sample of this rank's epoch is bad, so there is none to fill a batch with.")
