"""Watch how the workers of one epoch share a stream, and act once `overlap` has proved them wrong.

A batch that repeats another worker's samples waits, while later batches are read ahead, until that is settled.
"""

import logging
from time import perf_counter

from surefeed._base.errors import Notices
from surefeed._batches import digests
from surefeed._batches.spec import BatchResult, Cursor, Reading, ReadingKind
from surefeed._checkpoint.position import HandedOut, Position
from surefeed._epoch.advice import EpochStarts
from surefeed._epoch.dispatch import Dispatcher
from surefeed._epoch.overlap import Overlap, Verdict
from surefeed._epoch.schedule import PendingBatch

# How far the workers read ahead while a batch waits: samples of each worker, bytes of all, and seconds.
_AHEAD_SAMPLES, _AHEAD_BYTES, _SHORT_AHEAD_BYTES, _AHEAD_SECONDS = 1 << 16, 192 << 20, 24 << 20, 10.0
_BATCH_OVERHEAD_BYTES = 1024
_FIRST_SAMPLES = 256  # of each worker, which are watched in every epoch
_THEN_EVERY = 64  # batches, of a stream that has taken its share with no draw
_MOST_BYTES = 16 << 20  # of digests in one epoch; the tallies take about twice as much again
_CLEAN_EPOCHS = 10  # of a stream that shuffles first, whose workers may pick other files by luck
_ADVICE = "If that is not meant, take each worker's share in __iter__ by torch.utils.data.get_worker_info()."
_log = logging.getLogger("surefeed")


def _bytes_of(result: BatchResult) -> int:
    flat = [part[-1] for part in result.batch[1]] if type(result.batch) is tuple else [result.batch or b""]
    return _BATCH_OVERHEAD_BYTES + sum(memoryview(part).nbytes for part in (*flat, *result.buffers))


class Readers:
    """Serves one epoch of a stream that has workers."""

    def __init__(
        self, dispatcher: Dispatcher, progress: Position, starts: EpochStarts, notices: Notices, ranks: int
    ) -> None:
        self._dispatcher, self._progress, self._starts, self._notices = dispatcher, progress, starts, notices
        self._width = dispatcher.width
        is_watched = self._width > 1 and progress.reading.kind == "watched"
        self._overlap = Overlap(self._width, ranks) if is_watched else None
        self._counted: set[int] = set()  # the batches that were read ahead
        self._bytes = 0
        self._size = 1  # of a batch
        self._is_sparse = False
        self._is_whole = progress.handed_out is not None or not progress.batches  # every sample handed out is known
        for earlier in HandedOut.listed(progress.handed_out) if self._overlap else ():
            self._overlap.add(earlier.worker, earlier.digests)  # type: ignore[union-attr]

    def admits(self, batch: PendingBatch, result: BatchResult) -> bool:
        """Say whether the batch is to be handed out. If not, it has been disposed of."""
        if not batch.worker:
            self._starts.note(result)
        if self._overlap and not self._watch(self._overlap, batch, result):
            return False
        if self._progress.reading.kind == "copies":
            return self._is_first_copy(batch, result)
        if not self._overlap and result.digests:
            self._dispatcher.digest_every(0)
        return True

    # Gathering proof.

    def _watch(self, overlap: Overlap, batch: PendingBatch, result: BatchResult) -> bool:
        self._count(overlap, batch)
        self._counted.discard(batch.number)
        verdict = overlap.verdict() if result.digests else Verdict("go on")
        if verdict.action == "wait":
            verdict = self._read_ahead(overlap, batch, verdict)
        if verdict.action != "go on":
            _log.debug("The workers' samples overlap: %r", verdict)
            return self._cure(overlap, verdict)
        if result.digests and result.cursor:
            self._bytes += sum(map(len, result.digests)) + _BATCH_OVERHEAD_BYTES // 4
            if result.count and self._is_whole:
                self._progress.note_digests(batch.worker, result.cursor.batches, result.digests)
            self._save_effort(overlap)
        return True

    def _count(self, overlap: Overlap, batch: PendingBatch) -> None:
        result = batch.result
        if result and batch.number not in self._counted:
            self._counted.add(batch.number)
            has_ended = result.end or bool(result.cursor and result.cursor.ended)
            overlap.add(batch.worker, result.digests, result.conduct, has_ended=has_ended)

    def _read_ahead(self, overlap: Overlap, first: PendingBatch, verdict: Verdict) -> Verdict:
        size, most_samples = 0, max(overlap.samples) + _AHEAD_SAMPLES
        for later in self._dispatcher.later_batches(first, perf_counter() + _AHEAD_SECONDS):
            assert later.result
            if later.result.error is not None:
                break
            self._count(overlap, later)
            self._size = max(self._size, later.result.count)
            size += _bytes_of(later.result)
            if (verdict := overlap.verdict()).action != "wait":
                return verdict
            if size > (_SHORT_AHEAD_BYTES if verdict.is_short else _AHEAD_BYTES) or max(overlap.samples) > most_samples:
                break
        if not verdict.is_short:
            self._progress.set_reading(Reading("unwatched"))  # no later epoch waits in vain again
        return overlap.verdict(is_final=True)

    def _save_effort(self, overlap: Overlap) -> None:
        """Digests are made only for as long as they can still lead to a cure, and later now and then for a warning."""
        if self._is_sparse or (min(overlap.samples) < _FIRST_SAMPLES and self._bytes < _MOST_BYTES):
            if self._bytes > 2 * _MOST_BYTES:
                self._stop_watching(overlap)
            return
        reading = self._progress.reading
        is_known = reading.clean_epochs >= (_CLEAN_EPOCHS if overlap.may_shuffle_then_shard else 1)
        if self._bytes >= _MOST_BYTES:
            self._progress.set_reading(reading._replace(clean_epochs=_CLEAN_EPOCHS))
        if is_known:
            self._stop_watching(overlap)
        elif self._bytes >= _MOST_BYTES or not overlap.may_overlap_late:
            self._is_sparse, self._is_whole = True, False
            self._progress.keep_digests_after(None)
            self._dispatcher.digest_every(_THEN_EVERY)

    def _stop_watching(self, overlap: Overlap) -> None:
        self._overlap = None
        self._progress.keep_digests_after(None)
        self._dispatcher.digest_every(0)
        if overlap.is_mostly_repeated:
            self._warn("Most of this stream's samples come from several workers")

    def _warn(self, what: str) -> None:
        self._notices.warn_once("shards", f"{what}, as they would under torch's loader. {_ADVICE}")

    # The cures.

    def _cure(self, overlap: Overlap, verdict: Verdict) -> bool:
        """Returns whether the waiting batch is still of use."""
        progress, self._overlap = self._progress, None
        if not self._is_whole:
            self._stop_watching(overlap)
            self._warn("Some of this stream's samples come from several workers")
            return True
        handed_out = HandedOut.listed(progress.handed_out)
        if verdict.action == "copies":
            if len({each.batch for each in handed_out}) < len(handed_out):
                self._warn("This stream's first samples have come from several workers")
            progress.set_reading(Reading("copies", verdict.field))
            self._dispatcher.note_copies()
            return True
        columns = [(each.worker, digests.column_of(each.digests, verdict.field).hex()) for each in handed_out]
        by_worker = tuple("".join(text for at, text in columns if at == worker) for worker in range(self._width))
        kind = "one" if verdict.action == "one" else self._experiment(overlap, verdict.field)
        progress.keep_digests_after(None)
        if kind != "unwatched":
            self._restart(Reading(kind, verdict.field, ("".join(by_worker),), progress.batches))
        elif overlap.has_own_draws or self._dispatcher.has_kept_workers:  # a replay might give other samples
            self._restart(Reading(kind, verdict.field, by_worker, progress.batches))
        else:
            self._restart(Reading(kind), progress.cursors)
        if kind == "unwatched" and overlap.is_mostly_repeated:
            self._warn("Most of this stream's samples come from several workers")
        return False

    def _experiment(self, overlap: Overlap, field: int) -> ReadingKind:
        """Find out whether the stream shuffles with a global generator and then takes its share."""
        outcomes: dict[ReadingKind, ReadingKind] = {"alike": "alike", "always alike": "one"}
        part = overlap.part_that_proves(field)
        wanted = max(
            sum(overlap.samples) * (2 if overlap.has_ended and part == 1 else part), 2 * self._width * self._size
        )
        allowed = int(overlap.shared(field) * part**2) // 20  # the data itself may hold a few samples twice
        for tried, kind in outcomes.items():
            if self._is_disjoint(Reading(tried), field, wanted, allowed):
                return kind
        return "one" if not field and overlap.is_everywhere(field) else "unwatched"

    def _is_disjoint(self, reading: Reading, field: int, wanted: float, allowed: int) -> bool:
        """Read so many samples in another way, and hand none of them out."""
        dispatcher, again = self._dispatcher, Overlap(self._width)
        dispatcher.restart(reading, (None,) * self._width)
        while sum(again.samples) < wanted:
            batch = dispatcher.next_batch(perf_counter(), listens_first=False)
            if batch is None or batch.result is None:
                break
            again.add(batch.worker, batch.result.digests)
            if batch.result.error is not None or again.shared(field) > allowed or again.repeats_itself(field):
                return False
            dispatcher.release(batch, ends_stream=batch.result.end)
        return True

    def _restart(self, reading: Reading, cursors: tuple[Cursor | None, ...] | None = None) -> None:
        self._progress.set_reading(reading)
        first_worker = self._progress.next_worker if reading.kind == "unwatched" else 0
        if cursors is None:
            self._progress.forget_cursors()
        self._dispatcher.restart(reading, self._progress.cursors, first_worker)

    def _is_first_copy(self, batch: PendingBatch, result: BatchResult) -> bool:
        progress, field, cursor = self._progress, self._progress.reading.field, result.cursor
        if not result.digests or not cursor or result.end:
            return True
        first = next((each for each in HandedOut.listed(progress.handed_out) if each.batch == cursor.batches), None)
        if first is None:
            progress.note_digests(batch.worker, cursor.batches, result.digests)
            return True
        own, theirs = digests.column_of(result.digests, field), digests.column_of(first.digests, field)
        if own != theirs:
            progress.set_reading(Reading())
            progress.keep_digests_after(None)
            if own[:8] == theirs[:8]:
                self._warn("Where this stream's workers part, some samples come from several of them")
            return True
        progress.note_cursor(batch.worker, cursor)
        progress.pass_over(batch)
        progress.keep_digests_after(min(each.batches if each else 0 for each in progress.cursors))
        self._dispatcher.release(batch)
        return False

    def finish(self) -> None:
        """Every worker's stream has ended. What this epoch has proved holds for the later ones."""
        progress, overlap = self._progress, self._overlap
        if progress.reading.kind == "copies" and len({each and each.samples for each in progress.cursors}) == 1:
            progress.set_reading(Reading("one"))
        elif overlap and overlap.is_mostly_repeated:
            if not self._is_sparse and overlap.is_everywhere(0):
                progress.set_reading(Reading("one"))
            self._stop_watching(overlap)
        elif overlap and progress.reading.kind == "watched":
            progress.set_reading(Reading(clean_epochs=progress.reading.clean_epochs + 1))
