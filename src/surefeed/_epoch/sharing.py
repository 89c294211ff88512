"""Watch how the workers of one epoch share a stream, and act once the digests have proved them wrong."""

import logging
import math
from collections.abc import Callable
from time import perf_counter
from typing import Literal, NamedTuple

import numpy as np

from surefeed._base.errors import Notices
from surefeed._batches import digests
from surefeed._batches.digests import UNKNOWN, Columns
from surefeed._batches.spec import BatchResult, Conduct, Cursor, Reading, ReadingKind
from surefeed._epoch.changes import EpochStarts
from surefeed._epoch.dispatch import Dispatcher
from surefeed._epoch.schedule import PendingBatch
from surefeed._position.position import HandedOut, Position

# What the digests of the workers' samples prove about a stream. No I/O happens here.
#
# `Overlap.add` takes each batch's digests, and `Overlap.verdict` is a function of those and of what the workers saw
# the stream do. docs/streams.md has the same rules as a table.

_SURE_IN_STEP = 32  # so many equal samples are no chance, unless the workers draw apart and may pick the same file
_SHORT_LOOK = 256  # samples that are waited for where the workers are probably right
_FEWEST_DISTINCT, _FEWEST_SHARED = 4, 8
_CLEAR_SHARE = 0.8  # of the overlap of the field that has most
_CHANCE = 0.01  # that workers which sample with replacement meet so often, and none of them repeats itself
_RECENT = 1 << 16  # digests beyond these are kept in a sorted array, at a sixth of the memory
_MANY_REPEATS = _SURE_MEETINGS = 64


class Verdict(NamedTuple):
    # "wait": more batches are needed. "experiment": start the workers again with their global generators alike.
    action: Literal["go on", "wait", "copies", "one", "experiment"]
    field: int = 0
    is_short: bool = False  # the wait is not worth much memory


_GO_ON = Verdict("go on")


class _Tally:
    """Which workers have given each value of one field."""

    def __init__(self, width: int) -> None:
        self._width, self._everyone = width, (1 << min(width, 64)) - 1
        self._recent: dict[int, int] = {}  # one bit for each worker
        self._keys = self._masks = np.empty(0, np.uint64)
        self._is_in_run = [False] * width
        self._repeated: set[int] = set()  # by one worker
        self.samples = self.distinct = self.repeats = 0
        self.shared = self.everywhere = 0  # values that several workers gave, and that all gave, none of them twice
        self.from_several = 0  # samples that have such a value
        self.meetings = 0  # a run of such samples, such as one file, counts once

    def add(self, worker: int, column: bytes) -> None:
        values, bit = digests.numbers(column), 1 << worker % 64
        self.samples += len(values)
        if len(self._keys):
            self._recall(np.frombuffer(column, np.uint64))
        new = dict.fromkeys(values, bit)
        if len(new) == len(values) and self._recent.keys().isdisjoint(new):
            self._recent.update(new)
            self.distinct += len(new)
            self._is_in_run[worker] = False
        else:
            for value in values:
                self._add_one(worker, bit, value)
        if len(self._recent) > _RECENT:
            self._archive()

    def _add_one(self, worker: int, bit: int, value: int) -> None:
        before = self._recent.get(value, 0)
        self._recent[value] = before | bit
        is_meeting = False
        if not before:
            self.distinct += 1
        elif before & bit or value in self._repeated:
            self.repeats += 1
            if value not in self._repeated and before.bit_count() > 1:
                self.shared, self.from_several = self.shared - 1, self.from_several - before.bit_count()
            self._repeated.add(value)
        else:
            is_meeting, is_first = True, before.bit_count() == 1
            self.shared += is_first
            self.from_several += 2 if is_first else 1
            self.meetings += not self._is_in_run[worker]
        if before != self._everyone == before | bit:
            self.everywhere += 1
        self._is_in_run[worker] = is_meeting

    def _recall(self, values: np.ndarray) -> None:
        places = np.minimum(np.searchsorted(self._keys, values), len(self._keys) - 1)
        for place in places[self._keys[places] == values].tolist():
            self._recent.setdefault(int(self._keys[place]), int(self._masks[place]))

    def _archive(self) -> None:
        keys, masks = (np.fromiter(part, np.uint64) for part in (self._recent, self._recent.values()))
        order = np.argsort(keys)
        places = np.searchsorted(self._keys, keys[order])  # before an older entry of the same value, which it hides
        self._keys, self._masks = (
            np.insert(self._keys, places, keys[order]),
            np.insert(self._masks, places, masks[order]),
        )
        self._recent = {}

    @property
    def is_chance(self) -> bool:
        """Whether a worker repeats its own samples about as often as another's, as sampling with replacement does."""
        return bool(self._repeated) and 4 * (self._width - 1) * len(self._repeated) >= self.shared

    @property
    def is_useless(self) -> bool:
        """Whether the field repeats itself too much to tell samples apart, as a label does."""
        repeats_mostly = self.repeats >= _MANY_REPEATS and 2 * self.repeats > self.samples
        return (repeats_mostly or len(self._repeated) >= _MANY_REPEATS) and self.is_chance

    @property
    def has_many_meetings(self) -> bool:
        return self.meetings >= math.log(_CHANCE) / math.log(1 - 1 / self._width)


class _Field:
    """One column of the digests: whether the workers give it in step, and its tally."""

    def __init__(self, width: int) -> None:
        self.tally: _Tally | None = _Tally(width)
        self._sequence: bytearray | None = bytearray()  # what every worker has given so far; None once they differ
        self._offsets = [0] * width
        self._firsts: dict[int, bytes] = {}
        self.varies = False  # within a worker
        self.follows_position = True  # the workers agree in it wherever several have a sample, as in a counter
        self.is_open = True  # it may still hold up a batch

    def add(self, worker: int, column: bytes) -> None:
        first = self._firsts.setdefault(worker, column[:8])
        self.varies = self.varies or column != first * (len(column) // 8)
        if UNKNOWN.to_bytes(8, "little") in column:
            self.tally = self._sequence = None
        if self._sequence is not None:
            start, self._offsets[worker] = self._offsets[worker], self._offsets[worker] + len(column)
            known = self._sequence[start : start + len(column)]
            self._sequence += column[len(known) :]
            if not column.startswith(known):
                self._sequence, self.follows_position = None, False
        if self.tally:
            self.tally.add(worker, column)
            self.tally = None if self.tally.is_useless else self.tally

    def note_end(self, worker: int) -> None:
        if self._sequence is not None and self._offsets[worker] < len(self._sequence):
            self._sequence = None

    @property
    def is_in_step(self) -> bool:
        return self._sequence is not None and sum(map(bool, self._offsets)) > 1

    @property
    def is_counter(self) -> bool:
        """Whether the workers have agreed in it until one has ended before another, which copies never do."""
        return self.follows_position and self._sequence is None

    @property
    def compared(self) -> int:
        return min(self._offsets) // 8


class Overlap:
    def __init__(self, width: int, ranks: int = 1) -> None:
        """`ranks`: a framework shares each worker's samples out among so many, so the workers meet less often."""
        self._width, self._ranks = width, ranks
        self._looks_first = ranks > 1  # no rank could leave out what another has handed out before the proof
        self._fields: list[_Field] = []
        self._conducts: dict[int, Conduct] = {}
        self._ended: set[int] = set()
        self.samples = [0] * width

    def add(self, worker: int, columns: Columns, conduct: Conduct | None = None, *, has_ended: bool = False) -> None:
        if columns:
            self._fields += [_Field(self._width) for _ in columns[len(self._fields) :]]
            self.samples[worker] += len(columns[0]) // 8
            for number, field in enumerate(self._fields):
                field.add(worker, digests.column_of(columns, number))
        if conduct:
            self._conducts[worker] = conduct
        if has_ended:
            self._ended.add(worker)
        for ended in self._ended:
            for field in self._fields:
                field.note_end(ended)

    def _any(self, fact: str) -> bool:
        return any(getattr(conduct, fact) for conduct in self._conducts.values())

    def _has_ending(self, ending: str) -> bool:
        return not self.has_ended and any(conduct.ending == ending for conduct in self._conducts.values())

    @property
    def has_ended(self) -> bool:
        return len(self._ended) == self._width

    @property
    def draws_apart(self) -> bool:
        return len({conduct.draws for conduct in self._conducts.values()}) > 1

    @property
    def has_own_draws(self) -> bool:
        return self._any("has_own_draws")

    @property
    def may_shuffle_then_shard(self) -> bool:
        return self._any("has_asked") and self._any("drew_first") and not self._any("shares_objects")

    @property
    def may_overlap_late(self) -> bool:
        """Whether workers that differ at first may still prove to be copies of each other."""
        if len(self._conducts) < self._width or any(field.is_in_step and field.varies for field in self._fields[:1]):
            return True
        is_told_apart = any(field.tally and field.is_open for field in self._fields)
        return is_told_apart and not self._has_ending("never") and (self.draws_apart or not self._any("has_asked"))

    def shared(self, field: int) -> int:
        """Return how many values of the field have come from several workers."""
        tally = self._fields[min(field, len(self._fields) - 1)].tally if self._fields else None
        return tally.shared if tally else 0

    def part_that_proves(self, field: int) -> float:
        """Return the share of the samples within which the workers have surely met. Meetings grow with its square."""
        tally = self._fields[field].tally
        return min(1.0, math.sqrt(_SURE_MEETINGS / tally.meetings)) if tally and tally.meetings else 1.0

    def repeats_itself(self, field: int) -> bool:
        """Say whether the field's values come again so often that no overlap among them could show."""
        tally = self._fields[min(field, len(self._fields) - 1)].tally if self._fields else None
        return bool(self._fields) and (tally is None or 8 * tally.repeats > tally.samples)

    def is_everywhere(self, field: int) -> bool:
        """Say whether the workers have ended, and each has given every value of the field."""
        tally = self._fields[field].tally if field < len(self._fields) else None
        return bool(self.has_ended and tally and tally.everywhere == tally.distinct >= _FEWEST_DISTINCT)

    @property
    def is_mostly_repeated(self) -> bool:
        """Whether most samples, or most of what looks like their ids beside noise, came from several workers."""
        parts = [field for field in self._fields[1:] if self.draws_apart and not field.is_counter]
        tallies = [field.tally for field in (*self._fields[:1], *parts) if field.tally]
        repeated = [tally for tally in tallies if 2 * tally.from_several > tally.samples and not tally.is_chance]
        return not self._has_ending("never") and any(tally.shared >= _FEWEST_SHARED for tally in repeated)

    def verdict(self, *, is_final: bool = False) -> Verdict:
        """`is_final`: no more batches can be waited for. What is not proven by then never holds up a batch again."""
        is_done, self._looks_first = is_final or self.has_ended, self._looks_first and not is_final
        is_uninformed = any(count and worker not in self._conducts for worker, count in enumerate(self.samples))
        if is_uninformed and not is_done and any(map(self.shared, range(len(self._fields)))):  # as after a resume
            return Verdict("wait", is_short=True)
        for number, field in enumerate(self._fields):
            judge = self._in_step if field.is_in_step else self._out_of_step
            verdict = judge(number, field, is_done) if field.is_open else _GO_ON
            if verdict != _GO_ON:
                return verdict
            if is_final and (field.is_in_step or (field.tally and field.tally.shared and not field.tally.is_chance)):
                field.is_open = False
        return _GO_ON

    def identifying_field(self, suspect: int, is_possible: Callable[[int], bool] = lambda _: True) -> int:
        """Return the field by which a sample is recognised when the stream is read in another way.

        A sample that carries its position is the same sample at another position. So of the fields that show the
        overlap clearly, the one serves that tells most samples apart, and the whole sample only if it does so better.
        """
        tallies = {
            number: field.tally
            for number, field in enumerate(self._fields)
            if field.tally and field.tally.shared and not field.tally.is_chance and not field.follows_position
            if is_possible(number)
        }
        most = max((tally.shared for tally in tallies.values()), default=0)
        clear = [number for number, tally in tallies.items() if tally.shared >= _CLEAR_SHARE * most]
        return min(clear, key=lambda at: (tallies[at].repeats, at == 0, tallies[at].shared), default=suspect)

    def _in_step(self, number: int, field: _Field, is_done: bool) -> Verdict:
        """Judge a field that the workers have given in one order, from their first sample on."""
        if number:
            return self._one_field_in_step(number, field, is_done)
        if not field.varies:
            return _GO_ON if is_done or field.compared >= _SHORT_LOOK else Verdict("wait", is_short=True)
        if not is_done and (self.draws_apart or field.compared < _SURE_IN_STEP):
            return Verdict("wait")
        if self.draws_apart and self.may_shuffle_then_shard:
            return Verdict("experiment")
        is_chance = self.draws_apart and field.tally is not None and field.tally.distinct < _FEWEST_DISTINCT
        if is_chance and field.compared < _SURE_IN_STEP:
            return _GO_ON
        # Right shares are equal too if the stream repeats each sample on purpose. A lone reader gives those repeats.
        return Verdict("one" if self._any("knows_count") else "copies")

    def _one_field_in_step(self, number: int, field: _Field, is_done: bool) -> Verdict:
        if self._has_ending("never") or (not field.varies and (field.tally is None or field.tally.repeats)):
            return _GO_ON
        if self._any("has_asked"):  # each worker numbers its own share, or two have begun with the same file
            is_worth_a_look = self.may_shuffle_then_shard and not is_done and field.compared < _SHORT_LOOK
            return Verdict("wait", is_short=True) if is_worth_a_look else _GO_ON
        if not self.draws_apart and any(other.varies and not other.is_in_step for other in self._fields[1:]):
            return _GO_ON  # what differs is no noise
        if not is_done and (field.compared < _SURE_IN_STEP or self._has_ending("unknown")):
            return Verdict("wait")
        is_proven = field.varies and field.compared >= _FEWEST_DISTINCT and not self._has_ending("unknown")
        return Verdict("copies", number) if is_proven else _GO_ON

    def _out_of_step(self, number: int, field: _Field, is_done: bool) -> Verdict:
        tally, has_asked = field.tally, self._any("has_asked")
        if self._looks_first and tally and not (is_done or has_asked or number or self._has_ending("never")):
            return Verdict("wait")
        if not tally or not tally.shared or tally.is_chance or self._has_ending("never"):
            return _GO_ON
        if ((number or has_asked) and not self.draws_apart) or (number and has_asked and field.is_counter):
            return _GO_ON
        if self.may_shuffle_then_shard:
            if self.has_ended or (is_done and tally.shared >= _FEWEST_SHARED):
                return Verdict("experiment", number)
        elif number and has_asked:
            return _GO_ON
        elif self.is_everywhere(number):
            return Verdict("one", number)
        elif is_done and not has_asked and not self._has_ending("unknown"):
            # Workers that have ended with few samples in common have each picked some for themselves.
            is_pick = self.has_ended and 2 * self._ranks * tally.from_several <= tally.samples
            is_sure = tally.has_many_meetings or (self.has_ended and self._ranks > 1)
            return Verdict("one", number) if is_sure and not is_pick else _GO_ON
        return _GO_ON if is_done else Verdict("wait")


# What the epoch does with that proof.
#
# A batch that repeats another worker's samples waits, while later batches are read ahead, until that is settled.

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


def _bytes_of_digests(result: BatchResult) -> int:
    return sum(map(len, result.digests)) + _BATCH_OVERHEAD_BYTES // 4


def _has_ended(result: BatchResult) -> bool:
    return result.end or bool(result.cursor and result.cursor.ended)


class _Copies:
    """What has come since the workers were taken for copies, so that the watch can go on if they part after all."""

    def __init__(self, overlap: Overlap, handed_out: list[HandedOut]) -> None:
        self.overlap = overlap
        self.handed_out = [entry[:3] for entry in handed_out]
        self.uncounted: list[tuple[int, Columns, bool]] = []  # to count them at once would slow true copies down


class Readers:
    """Serves one epoch of a stream that has workers."""

    def __init__(
        self, dispatcher: Dispatcher, progress: Position, starts: EpochStarts, notices: Notices, ranks: int
    ) -> None:
        self._dispatcher, self._progress, self._starts, self._notices = dispatcher, progress, starts, notices
        self._width = dispatcher.workers.width
        is_watched = self._width > 1 and progress.reading.kind == "watched"
        self._overlap = Overlap(self._width, ranks) if is_watched else None
        self._copies: _Copies | None = None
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
        return self._judge(batch, result)

    def _judge(self, batch: PendingBatch, result: BatchResult) -> bool:
        if self._overlap and not self._watch(self._overlap, batch, result):
            return False
        if self._progress.reading.kind == "copies":
            return self._is_first_copy(batch, result)
        if not self._overlap and result.digests:
            self._dispatcher.workers.digest_every(0)
        return True

    # Gathering proof.

    def _watch(self, overlap: Overlap, batch: PendingBatch, result: BatchResult) -> bool:
        self._count(overlap, batch)
        verdict = overlap.verdict() if result.digests else Verdict("go on")
        if verdict.action == "wait":
            verdict = self._read_ahead(overlap, batch, verdict)
        if verdict.action != "go on":
            _log.debug("The workers' samples overlap: %r", verdict)
            return self._cure(overlap, verdict)
        self._counted.discard(batch.number)
        if result.digests and result.cursor:
            self._bytes += _bytes_of_digests(result)
            if result.count and self._is_whole:
                self._progress.note_digests(batch.worker, result.cursor.batches, result.digests)
            self._save_effort(overlap)
        return True

    def _count(self, overlap: Overlap, batch: PendingBatch) -> None:
        result = batch.result
        if result and batch.number not in self._counted:
            self._counted.add(batch.number)
            overlap.add(batch.worker, result.digests, result.conduct, has_ended=_has_ended(result))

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
        """Ask for digests only while they can still lead to a cure, and later now and then for a warning."""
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
            self._dispatcher.workers.digest_every(_THEN_EVERY)

    def _stop_watching(self, overlap: Overlap) -> None:
        self._overlap = None
        self._progress.keep_digests_after(None)
        self._dispatcher.workers.digest_every(0)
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
            self._copies = _Copies(overlap, handed_out)
            return True
        kind, field = self._other_reading(overlap, verdict)
        columns = [(each.worker, digests.column_of(each.digests, field).hex()) for each in handed_out]
        by_worker = tuple("".join(text for at, text in columns if at == worker) for worker in range(self._width))
        progress.keep_digests_after(None)
        if kind != "unwatched":
            self._restart(Reading(kind, field, ("".join(by_worker),), progress.batches))
        elif overlap.has_own_draws or self._dispatcher.workers.are_kept:  # a replay might give other samples
            self._restart(Reading(kind, field, by_worker, progress.batches))
        else:
            self._restart(Reading(kind), progress.cursors)
        if kind == "unwatched" and overlap.is_mostly_repeated:
            self._warn("Most of this stream's samples come from several workers")
        return False

    def _other_reading(self, overlap: Overlap, verdict: Verdict) -> tuple[ReadingKind, int]:
        """Return how the stream is to be read, and by which field the samples that were handed out are left out.

        An experiment finds out whether the stream shuffles with a global generator and then takes its share.
        """
        if verdict.action == "experiment":
            outcomes: dict[ReadingKind, ReadingKind] = {"alike": "alike", "always alike": "one"}
            for tried, kind in outcomes.items():
                if is_disjoint := self._experiment(overlap, Reading(tried), verdict.field):
                    return kind, overlap.identifying_field(verdict.field, is_disjoint)
            if not overlap.is_everywhere(0):
                return "unwatched", verdict.field
        return "one", overlap.identifying_field(verdict.field)

    def _experiment(self, overlap: Overlap, reading: Reading, field: int) -> Callable[[int], bool] | None:
        """Read the stream in another way, and hand nothing out.

        Returns None if the workers still overlap in the field, and else a function that says which fields are disjoint.
        """
        dispatcher, again, part = self._dispatcher, Overlap(self._width), overlap.part_that_proves(field)
        samples = sum(overlap.samples) * (2 if overlap.has_ended and part == 1 else part)

        def is_disjoint(number: int) -> bool:
            allowed = int(overlap.shared(number) * part**2) // 20  # the data itself may hold a few samples twice
            return again.shared(number) <= allowed and not again.repeats_itself(number)

        dispatcher.restart(reading, (None,) * self._width)
        while sum(again.samples) < max(samples, 2 * self._width * self._size):
            batch = dispatcher.next_batch(perf_counter(), listens_first=False)
            if batch is None or batch.result is None:
                break
            again.add(batch.worker, batch.result.digests)
            if batch.result.error is not None or not is_disjoint(field):
                return None
            dispatcher.release(batch, ends_stream=batch.result.end)
        return is_disjoint

    def _restart(self, reading: Reading, cursors: tuple[Cursor | None, ...] | None = None) -> None:
        self._progress.set_reading(reading)
        first_worker = self._progress.next_worker if reading.kind == "unwatched" else 0
        if cursors is None:
            self._progress.forget_cursors()
        self._dispatcher.restart(reading, self._progress.cursors, first_worker)

    def _is_first_copy(self, batch: PendingBatch, result: BatchResult) -> bool:
        progress, field, cursor = self._progress, self._progress.reading.field, result.cursor
        self._count_later(batch, result)
        if not result.digests or not cursor or result.end:
            return True
        first = next((each for each in HandedOut.listed(progress.handed_out) if each.batch == cursor.batches), None)
        if first and digests.column_of(result.digests, field) != digests.column_of(first.digests, field):
            return self._part(batch, result, first)
        # Workers that agree in one field only may differ in their order, so all batches must come from one of them.
        is_of_other_worker = progress.handed_out is not None and progress.handed_out.worker != batch.worker
        if not first and not (field and is_of_other_worker and result.conduct and not result.conduct.has_asked):
            if self._copies:
                self._copies.handed_out.append((batch.worker, cursor.batches, result.digests))
            progress.note_digests(batch.worker, cursor.batches, result.digests)
            return True
        progress.note_cursor(batch.worker, cursor)
        progress.pass_over(batch)
        progress.keep_digests_after(min(each.batches if each else 0 for each in progress.cursors) - 1)
        self._dispatcher.release(batch)
        return False

    def _count_later(self, batch: PendingBatch, result: BatchResult) -> None:
        self._bytes += _bytes_of_digests(result)
        if self._bytes > _MOST_BYTES // 2:
            self._copies = None
        if self._copies and batch.number not in self._counted:
            self._copies.uncounted.append((batch.worker, result.digests, _has_ended(result)))

    def _part(self, batch: PendingBatch, result: BatchResult, first: HandedOut) -> bool:
        """Stop taking the workers for copies. Returns whether the batch in which they differ is to be handed out.

        A stream that has not asked for its worker may shuffle files, and its workers have begun alike by chance.
        """
        progress, field, copies, self._copies = self._progress, self._progress.reading.field, self._copies, None
        repeats_some = digests.column_of(result.digests, field)[:8] == digests.column_of(first.digests, field)[:8]
        progress.set_reading(Reading())
        progress.keep_digests_after(None)
        if copies and result.conduct and not result.conduct.has_asked:
            for entry in copies.handed_out:
                progress.note_digests(*entry)
            for worker, columns, has_ended in copies.uncounted:
                copies.overlap.add(worker, columns, has_ended=has_ended)
            self._counted.add(batch.number)
            self._overlap, repeats_some = copies.overlap, repeats_some and not field
            if not self._judge(batch, result):
                return False
        if repeats_some:
            self._warn("Where this stream's workers part, some samples come from several of them")
        return True

    def finish(self) -> None:
        """Keep what this epoch has proved for the later ones, now that every worker's stream has ended."""
        progress, overlap = self._progress, self._overlap
        if progress.reading.kind == "copies" and len({each and each.samples for each in progress.cursors}) == 1:
            progress.set_reading(Reading("one"))
        elif overlap and overlap.is_mostly_repeated:
            if not self._is_sparse and overlap.is_everywhere(0):
                progress.set_reading(Reading("one"))
            self._stop_watching(overlap)
        elif overlap and progress.reading.kind == "watched":
            progress.set_reading(Reading(clean_epochs=progress.reading.clean_epochs + 1))
