"""Bad samples: count those that are left out, and find other samples for a batch that lost all of its own."""

from collections.abc import Iterator

from surefeed._base.errors import add_note, warn
from surefeed._batches.spec import BatchResult, Key, Located
from surefeed._checkpoint.position import Position
from surefeed._config import LoaderConfig
from surefeed._epoch.counters import Counters
from surefeed._epoch.schedule import PendingBatch
from surefeed._pickling import failures
from surefeed._pickling.failures import Failure, summarize

_LAST_RESORTS = 16


class SkipBudget:
    """An epoch's `max_skipped_samples`."""

    def __init__(self, limit: int, progress: Position, counters: Counters) -> None:
        self._limit, self._progress, self._counters = limit, progress, counters

    @property
    def has_room(self) -> bool:
        return self._progress.skipped < self._limit

    def allows(self, sample: Located) -> bool:
        return self.has_room or sample.identity in self._progress.skipped_samples

    def spend(self, batch: PendingBatch, result: BatchResult) -> BaseException | None:
        """Warn of each of a batch's bad samples, once an epoch. Returns the error to raise, if one is too many."""
        skips, progress = sorted(batch.skips + result.skips, key=lambda skip: skip.place), self._progress
        for skip in skips:
            if not self.allows(skip.sample):
                error = failures.revive(skip.error, batch.worker)
                add_note(
                    error, f"max_skipped_samples={self._limit} is used up in this epoch. Raise it, or mend the data."
                )
                return error
            if skip.sample.identity not in progress.skipped_samples:
                cause = skip.error.summary if isinstance(skip.error, Failure) else summarize(skip.error)
                progress.note_skipped(skip.sample.identity)
                self._counters.add_skipped(skip.sample, cause)
                warn(f"Skipped sample {skip.sample} ({progress.skipped} of at most {self._limit}). {cause}")
        return None


StandIn = tuple[Key, tuple[int, ...]]  # another batch's key, and the places in it to leave out


class StandIns:
    """Finds other samples for a batch that has lost all of its own, so that all ranks have as many batches."""

    def __init__(self, config: LoaderConfig) -> None:
        self._config = config
        self._last_good: PendingBatch | None = None
        self._untried: dict[int, Iterator[StandIn]] = {}  # by the number of the batch that was lost

    def note_good(self, batch: PendingBatch) -> None:
        self._last_good = batch

    def fills(self, batch: PendingBatch) -> bool:
        """Say whether the batch holds another's samples. Bad ones among those are counted in their own batch."""
        return batch.number in self._untried

    def next_for(self, batch: PendingBatch, later: Iterator[PendingBatch]) -> StandIn:
        """Return the next key to try. `later` has the epoch's other batches."""
        if batch.number not in self._untried:
            self._untried[batch.number] = _stand_ins(batch.key, self._last_good, later, self._config)
        return next(self._untried[batch.number])

    def close(self) -> None:
        self._untried.clear()


def _stand_ins(
    key: Key, last_good: PendingBatch | None, later: Iterator[PendingBatch], config: LoaderConfig
) -> Iterator[StandIn]:
    """Yield the last good batch, then later ones, and then the first indices, as after a resume at the last batch."""
    if last_good and last_good.result:
        yield last_good.sent_key, last_good.omit + tuple(skip.place for skip in last_good.result.skips)
    yield from ((other.key, other.omit) for other in later)
    if type(key) is list and all(type(index) is int for index in key):
        size, length = len(key), len(config.spec.dataset)
        for start in range(0, min(length - size + 1, _LAST_RESORTS * size), size):
            yield list(range(start, start + size)), ()
    raise RuntimeError("Every sample of this rank's epoch is bad, so there is none to fill a batch with.")
