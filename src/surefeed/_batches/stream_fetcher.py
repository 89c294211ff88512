"""Batches of an IterableDataset."""

import contextlib
import functools
import itertools
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from surefeed._base.errors import add_note, warn
from surefeed._base.seeds import GENERATORS
from surefeed._batches import failures, generators, stream
from surefeed._batches.failures import Retrier
from surefeed._batches.fetcher import Fetcher, Samples
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import (
    BatchRequest,
    BatchResult,
    Cursor,
    DatasetSpec,
    EpochConfig,
    JoinedTails,
    Key,
    Located,
    OnFailure,
    ShardPlans,
    Tail,
)
from surefeed._batches.stream import Stream, is_awaitable
from surefeed._objects.pickler import dumps


class _RaisedLater(Raised):
    """An awaitable that a stream yielded has failed. The stream itself is unharmed."""


def _held_by(spec: DatasetSpec) -> list[Any]:
    return [thing for _, thing in spec.reached.of_kind(GENERATORS) if generators.is_held(thing)]


def _discard(item: Any) -> None:
    if is_awaitable(item) and hasattr(item, "close"):
        item.close()


def identity_of(config: EpochConfig, worker: int) -> bytes:
    return struct.pack("<qq", 0 if config.rank_seeds else config.rank, worker)


class OtherOrder(ValueError):
    """A stream that was read again gave other samples."""


class Observer(Protocol):
    """What a worker adds to the reading of a stream that it shares with others."""

    def after_seeding(self, position: int) -> None:
        """`seed` has given the global generators this worker's own states."""

    def after_opening(self) -> None: ...

    def after_first_sample(self, iterator: Any) -> None: ...

    def before_collation(self, result: BatchResult, samples: Sequence[Any]) -> None: ...


class StreamFetcher(Fetcher):
    stream: Stream
    observer: Observer | None = None
    _retrier: Retrier | None = None
    _served: Sequence[ShardPlans] = ()
    _loaded: Cursor | None = None  # the last whose state this copy of the dataset was given

    def begin(self, config: EpochConfig) -> None:
        if self._loaded:
            self._use_up_state(self._loaded)
            config = config._replace(may_be_spent=True)
        self._drop_stream()
        self._own_identity = identity_of(config, config.worker_id)
        super().begin(config)
        self._serve_shards(config)
        self.seed(-1, None)
        on_first_sample = self.observer.after_first_sample if self.observer else None
        self.stream = Stream(
            self.spec.dataset, config, self.wait_for, on_first_sample, functools.partial(_held_by, self.spec)
        )
        if self.observer:
            self.observer.after_opening()
        if config.cursor and stream.is_exact(config.cursor.state):
            self._loaded = config.cursor
        elif config.cursor:
            self.stream.is_replaying = True
            self._replay(config.cursor)
            self.stream.is_replaying = False

    def _serve_shards(self, config: EpochConfig) -> None:
        """Give each of the dataset's `ShardStream`s its plan. Only those can read again after a failure."""
        streams = self.spec.shard_streams() if config.shard_plans else {}
        retries = config.options.max_retries
        self._retrier = Retrier(retries, self.status) if retries and streams else None
        self._served = [streams[path] for path, _ in config.shard_plans if path in streams]
        for path, plan in config.shard_plans:
            if path in streams:
                streams[path].serve(plan, OnFailure(self._retrier.call if self._retrier else None, config.may_skip))

    def seed(self, position: int, key: Key) -> None:
        if self.config.options.seed is not None:
            super().seed(position, key)
            if self.observer:
                self.observer.after_seeding(position)

    def _use_up_state(self, loaded: Cursor) -> None:
        """Make a generator read its loaded state now. Otherwise the next epoch would begin at that state."""
        stream = vars(self).get("stream")
        if stream and stream.is_untouched and not loaded.ended:
            stream.take(1, self.status.stamps, _discard)

    def _replay(self, cursor: Cursor) -> None:
        """Take again, with the same draws, what was handed out before."""
        stream, size = self.stream, -(-cursor.samples // max(cursor.batches, 1))
        collate_may_draw = not self._default_collate and self.config.options.seed is None and cursor.check is not None
        while not cursor.ended and stream.samples < cursor.samples and not stream.ended:
            if collate_may_draw or self.refills:
                self.make(BatchRequest(0, stream.batches, self.spec.batch_size or 1))
            else:
                self.seed(stream.batches, None)
                count = size if cursor.check is None else self.spec.batch_size or 1
                stream.take(min(count, cursor.samples - stream.samples), self.status.stamps, _discard)
        if stream.ended and stream.samples < cursor.samples:
            raise OtherOrder(
                f"The checkpoint is {cursor.samples} samples into this stream, which now ends after "
                f"{stream.samples}. Resume with the data that it was saved with."
            )
        check, stream.old_check = stream.old_check or stream.check, None
        saved = None if cursor.ended else cursor.check
        if saved is not None and not check.agrees_with(saved):
            raise OtherOrder(
                "The stream gives other samples when it is read again, so going on from sample "
                f"{cursor.samples} would repeat some and miss others. Give its shuffle a seed and the loader seed=, "
                "or a state_dict() that holds all of its position, buffers included. To start the epoch "
                "afresh, load {}."
            )
        if saved is not None and check.sums != saved:
            warn(
                "Some fields of this stream's samples have other values now that it is read again. That is harmless if "
                "they are random noise. If they tell the samples apart, going on repeats some and misses others: give "
                "the stream's own generators a seed that follows from the epoch."
            )
        stream.move_to(cursor)

    def _short_name(self, index: Key) -> str:
        return f"{index} of stream {self.config.worker_id}"

    def locate(self, index: Key, error: BaseException | None = None) -> Located:
        return failures.locate(None, failures.Named(self._short_name(index)), error)

    def _refill(self, result: BatchResult, found: Samples, gaps: list[int]) -> Samples:
        """Fill gaps with the stream's next samples, or with the batch's own if later batches have taken those."""
        size = self.spec.batch_size or 1
        while (
            len(found.values) < size
            and not self.stream.ended
            and len(result.skips) <= self.config.options.max_skipped_samples
        ):
            if self.config.options.concurrency > 1:
                again = list(itertools.islice(itertools.cycle(zip(*found)), size))
                return Samples([sample for sample, _ in again], [index for _, index in again])
            more = self.sift(result, *self._take(size - len(found.values), result, self._awaited_or_raised))
            found = Samples(found.values + more.values, found.indices + more.indices)
        return Samples([], []) if self.spec.drop_last and self.stream.ended and len(found.values) < size else found

    def _awaited_or_raised(self, item: Any, finish: Callable[[Any], Any] | None = None) -> Any:
        try:
            return (finish or self.awaited)(item)
        except Exception as error:  # `sift` raises it or counts it as skipped
            return _RaisedLater(error)

    def name_batch(self, key: Key) -> str:
        return "a stream's samples"

    def _identity(self, key: Key) -> bytes:
        return self._own_identity

    def hand_over(self, result: BatchResult) -> bool:
        """`max_worker_bytes` is how the user asks us to rely on the stream's own state."""
        if not result.cursor or not self.stream.is_stateful:
            return False
        # With `concurrency`, the stream has been read beyond this batch, so only the batch's own state is right.
        state = result.cursor.state if self.config.options.concurrency > 1 else self.stream.state()
        if stream.is_exact(state):
            result.cursor = result.cursor._replace(state=state, is_trusted=True)
        return stream.is_exact(state)

    def failed(self, error: Exception) -> BatchResult:
        result = super().failed(error)
        result.end, result.has_other_order = True, isinstance(error, OtherOrder)
        return result

    def collate(self, result: BatchResult, samples: Any, indices: Any) -> None:
        if self.observer and result.cursor:
            self.observer.before_collation(result, samples)
        is_tail = result.cursor and result.cursor.ended and 0 < len(samples) < (self.spec.batch_size or 1)
        if is_tail and self._sends_tail(result):
            with contextlib.suppress(pickle.PicklingError, TypeError):  # then it can't be joined with another
                result.tail = Tail(len(samples), dumps(samples))
            if self.spec.drop_last:
                return
        super().collate(result, samples, indices)

    def _sends_tail(self, result: BatchResult) -> bool:
        is_first = result.cursor is not None and result.cursor.batches == 1
        return self.config.sends_tails == "all" or (self.config.sends_tails == "first" and is_first)

    def _join(self, key: JoinedTails, result: BatchResult) -> None:
        self.seed(-(1 << 62) + key.start, None)
        samples = [sample for tail in key.tails for sample in pickle.loads(tail.pickled)]
        self.collate(result, samples[key.start : key.stop], range(key.start, key.stop))

    def _fill(self, request: BatchRequest, result: BatchResult) -> None:
        if type(request.key) is JoinedTails:
            self._join(request.key, result)
            return
        self.seed(self.stream.batches, None)
        finish = None if self.refills else self._finisher(request.key)
        items, numbers = self.take(request, result, functools.partial(self._awaited_or_raised, finish=finish))
        if not result.end:
            self.note_slow(result, self._durations(result, len(items)), numbers)
            samples, indices = self.mend(result, items, numbers)
            self.collate(result, samples, indices)

    def _take(self, count: int, result: BatchResult, finish: Callable[[Any], Any] | None) -> tuple[list[Any], range]:
        stream, config = self.stream, self.config
        first = stream.samples
        spare = config.options.max_skipped_samples + 1 if self.refills else 0
        items = stream.take(count, self.status.stamps, finish, spare, is_new_batch=result.cursor is None)
        result.cursor = stream.cursor()
        result.retries += self._retrier.take_count() if self._retrier else 0
        for place, item in enumerate(items) if config.may_skip else ():
            if type(item) is Raised and stream.died_of(item.error):
                add_note(item.error, "It can't be skipped, as the stream ended with it: catch it in __iter__.")
                raise self._blame(item.error, first + place)
        return items, range(first, first + len(items))

    def take(
        self, request: BatchRequest, result: BatchResult, finish: Callable[[Any], Any] | None = None
    ) -> tuple[list[Any], range]:
        """Return the stream's next items, and their numbers in it."""
        items, numbers = self._take(request.key, result, finish)
        short = self.spec.drop_last and self.stream.ended and len(items) < request.key and not self._sends_tail(result)
        result.end = not items or (short and not any(isinstance(item, Raised) for item in items))
        if result.end:
            if self.observer:
                self.observer.before_collation(result, [item for item in items if not is_awaitable(item)])
            for item in items:
                _discard(item)
        elif short and self.config.may_skip:  # its bad samples are counted, and its good ones dropped
            self.sift(result, items, numbers)
            return [], range(0)
        return items, numbers

    def _drop_stream(self) -> None:
        """Close the stream, so that its generator's `finally` runs now and not at some later time."""
        if stream := vars(self).pop("stream", None):
            stream.close()

    def close(self) -> None:
        self._drop_stream()
        for plans in self._served:
            plans.serve(None)
        super().close()
