"""Batches of an IterableDataset."""

import struct
from collections.abc import Callable
from typing import Any

from surefeed._base.errors import add_note
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig, Key
from surefeed._batches.stream import CHECKED_SAMPLES, Stream, is_awaitable


class _RaisedLater(Raised):
    """An awaitable that a stream yielded has failed. The stream itself is unharmed."""


def _discard(item: Any) -> None:
    if is_awaitable(item):
        getattr(item, "close", int)()


class StreamFetcher(Fetcher):
    stream: Stream
    must_shard_itself = True

    def begin(self, config: EpochConfig) -> None:
        self._drop_stream()
        self._own_identity = struct.pack("<qq", config.rank, config.worker_id)
        super().begin(config)
        self.seed(-1, None)
        self.stream = Stream(self.spec.dataset, config, self.wait_for)
        if config.cursor and config.cursor.state is None:
            self._replay(config.cursor)

    def _replay(self, cursor: Cursor) -> None:
        """Take again, with the same draws, what was handed out before."""
        stream, size = self.stream, -(-cursor.samples // max(cursor.batches, 1))
        while not cursor.ended and stream.samples < cursor.samples and not stream.ended:
            if cursor.check is None:
                self.seed(stream.batches, None)
                stream.take(min(size, cursor.samples - stream.samples), self.status.stamps, _discard)
            else:  # whole batches, as collate_fn may draw too
                self.make(BatchRequest(0, stream.batches, self.spec.batch_size or 1))
                if stream.samples >= min(cursor.samples, CHECKED_SAMPLES) and stream.check != cursor.check:
                    raise RuntimeError("The stream gives other samples when it is read again from its start.")
        if stream.ended and stream.samples < cursor.samples:
            raise ValueError(
                f"The checkpoint is {cursor.samples} samples into this stream, which now ends after "
                f"{stream.samples}. Resume with the data that it was saved with."
            )
        stream.move_to(cursor)

    def worker_seed(self, config: EpochConfig) -> int:
        """Streams shuffle their shards by this seed, so a replacement must see the same one."""
        return config.base_seed

    def name(self, index: Key) -> str:
        return f"{index} of stream {self.config.worker_id}"

    def name_batch(self, key: Key) -> str:
        return "a stream's samples"

    def _identity(self, key: Key) -> bytes:
        return self._own_identity

    def can_hand_over(self, result: BatchResult) -> bool:
        return result.cursor is not None and result.cursor.state is not None

    def failed(self, error: Exception) -> BatchResult:
        result = super().failed(error)
        result.end = True
        return result

    def _fill(self, request: BatchRequest, result: BatchResult) -> None:
        self.seed(self.stream.batches, None)
        finish = self._finisher(request.key) or self.awaited

        def guarded(item: Any) -> Any:
            try:
                return finish(item)
            except Exception as error:  # `sift` raises it or counts it as skipped
                return _RaisedLater(error)

        items, numbers = self.take(request, result, guarded)
        if not result.end:
            self.note_slow(result, self._durations(result, len(items)), numbers)
            self.collate(result, *self.sift(result, items, numbers))

    def take(
        self, request: BatchRequest, result: BatchResult, finish: Callable[[Any], Any] | None = None
    ) -> tuple[list[Any], range]:
        """The stream's next items, and their numbers in it."""
        stream, may_skip = self.stream, self.config.may_skip
        first = stream.samples
        items = stream.take(request.key, self.status.stamps, finish)
        result.cursor = stream.cursor()
        for place, item in enumerate(items) if may_skip else ():
            if type(item) is Raised and stream.died_at(items, place):
                add_note(item.error, "It can't be skipped, as the stream ended with it: catch it in __iter__.")
                raise self._blame(item.error, first + place)
        short = self.spec.drop_last and stream.ended and len(items) < request.key
        must_raise = short and not may_skip and any(isinstance(item, Raised) for item in items)
        result.end = not items or (short and not must_raise)
        if result.end:
            for item in items:
                _discard(item)
        return items, range(first, first + len(items))

    def _drop_stream(self) -> None:
        """Its generator's `finally` runs now, and not at some later time."""
        vars(self).pop("stream", None)

    def close(self) -> None:
        self._drop_stream()
        super().close()
