"""The end of a batch in a worker: encode it, add what was noticed on the way, and send it."""

from time import perf_counter
from typing import Any

from surefeed._base.errors import add_note
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import STAGE, Stage
from surefeed._pickling import failures
from surefeed._pickling.pickler import dumps
from surefeed._transport.codec import Encoder
from surefeed._transport.messages import BatchReady, Suspect
from surefeed._worker.file_log import FileLog
from surefeed._worker.generator_log import GeneratorLog
from surefeed._worker.link import Link
from surefeed._worker.memory_watch import MemoryWatch
from surefeed._worker.observations import Observations
from surefeed._worker.tripwire import Tripwire

_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long
_IDLE, _SENDING = float(Stage.IDLE), float(Stage.SENDING)


class Sender:
    def __init__(self, link: Link, fetcher: Fetcher, record: int, wire: Tripwire | None) -> None:
        self._link, self._fetcher, self._generators, self._wire = link, fetcher, GeneratorLog(record), wire
        self._encoder = Encoder(link.slabs)
        self._memory: MemoryWatch | None = None
        self._own_errors: set[str] | None = None
        self._logs_generators = False
        self._files = FileLog(fetcher.spec, record)
        self.observations = Observations(fetcher.spec)
        self.is_done = False  # it has outgrown its limit, and its successor makes the rest

    def begin(self, config: EpochConfig) -> None:
        self.is_done = False  # it has not been replaced, so no one took the batch that said so
        self.observations.begin(self._fetcher.must_shard_itself and config.num_workers > 1 and not config.cursor)
        if self._memory is None or self._memory.limit != config.max_worker_bytes:
            self._memory = MemoryWatch(config.max_worker_bytes)
        self._files.watch(config.logged_batches)
        self._own_errors = None if config.own_errors is None else set(config.own_errors)
        self._logs_generators = config.seed is None and config.may_be_succeeded
        if self._logs_generators:
            self._generators.at_start()

    def send(self, request: BatchRequest, result: BatchResult) -> None:
        if self.is_done:
            return
        cells, began = self._fetcher.status.cells, perf_counter()
        cells[STAGE] = _SENDING
        rare: dict[str, object] = {}
        payload, places = self._encode(request, result, rare) if result.count else (None, ())
        if self._wire:
            self._wire.check()
        if result.error is not None or result.skips:
            self._report_errors(request, result, rare)
        if result.end:
            rare["end"] = True
        if result.cursor:
            rare["cursor"] = result.cursor
        if files := self._files.after_batch(request.key):
            rare["files"] = files
        if result.retries:
            rare["retries"] = result.retries
        if result.slow:
            rare["slow"] = result.slow
        if self._memory and (size := self._memory.measure(began)):
            rare["private_bytes"], limit = size, self._memory.limit
            self.is_done = rare["is_last"] = limit is not None and size > limit and self._fetcher.can_hand_over(result)
        if self._logs_generators and self._fetcher.can_hand_over(result):  # else a successor replays from the start
            self._generators.after_batch(began, surely=self.is_done)
        self._link.slabs.end_batch()
        fields = request.number, payload, places, result.count, result.started, result.fetch_seconds
        self._link.send(_new(BatchReady, (*fields, result.collate_seconds, perf_counter() - began, rare or None)))
        cells[STAGE] = _IDLE

    def _encode(self, request: BatchRequest, result: BatchResult, rare: dict[str, object]) -> tuple[Any, Any]:
        observations = None if self.observations.is_over else self.observations
        digest = observations.new_digest() if observations else None
        batch, result.batch = result.batch, None
        try:
            encoded = self._encoder.encode(batch, digest)
        except Exception as error:  # it is raised in the training process, in the batch's turn
            what = self._fetcher.name_batch(request.key)
            add_note(error, f"Raised while pickling the batch of {what}. Return data, not handles.")
            result.error = error
            return None, ()
        if observations:
            rare |= observations.after_batch(digest)
        return encoded

    def _report_errors(self, request: BatchRequest, result: BatchResult, rare: dict[str, object]) -> None:
        skips = tuple(skip._replace(error=failures.capture(skip.error, dumps)) for skip in result.skips)
        found: list[Any] = [skip.error for skip in skips]
        if skips:
            rare["skips"] = skips
        if result.error is not None:
            rare["error"] = failures.capture(result.error, dumps)
            found = [rare["error"], *found]
        for failure in {failure.kind: failure for failure in found}.values():
            if self._own_errors is not None and failure.kind not in self._own_errors:
                suspect = Suspect(request.number, failure.kind, failure.summary, result.error is None)
                if self._link.request(suspect)[0].is_settled:
                    self._own_errors.add(failure.kind)
