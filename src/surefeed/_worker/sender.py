"""The end of a batch in a worker: encode it, add what was noticed on the way, and send it."""

from time import perf_counter
from typing import Any, NamedTuple

from surefeed._base.errors import add_note
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import STAGE, Stage
from surefeed._pickling import failures
from surefeed._pickling.pickler import dumps
from surefeed._transport.codec import Encoder
from surefeed._transport.messages import BatchReady, Extras, Suspect
from surefeed._worker.generator_log import GeneratorLog
from surefeed._worker.link import Link
from surefeed._worker.lost_threads import LostThreads
from surefeed._worker.memory_watch import MemoryWatch
from surefeed._worker.tripwire import Tripwire

_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long
# The fields of a result that most batches lack. They travel as they are, and only if they are set.
_EXTRAS = frozenset("end tail retries blocked_seconds pool_seconds plan slow digests conduct has_other_order".split())
_IDLE, _SENDING = float(Stage.IDLE), float(Stage.SENDING)


class ForkChecks(NamedTuple):
    """What a forked worker under the guard checks before it sends a batch."""

    wire: Tripwire | None = None
    lost_threads: LostThreads | None = None


class Sender:
    def __init__(self, link: Link, fetcher: Fetcher, record: int, checks: ForkChecks) -> None:
        self._link, self._fetcher = link, fetcher
        self._wire, self._lost_threads = checks
        self._generators = GeneratorLog(record)
        self._encoder = Encoder(link.slabs, may_have_views=not fetcher.makes_new_tensors)
        self._memory: MemoryWatch | None = None
        self._own_errors: set[str] = set()
        self._logs_generators = False
        self.is_done = False  # it serves no more, and its successor makes the rest

    def begin(self, config: EpochConfig) -> None:
        self.is_done = False  # it has not been replaced, so no one took the batch that said so
        if self._memory is None or self._memory.limit != config.options.max_worker_bytes:
            self._memory = MemoryWatch(config.options.max_worker_bytes)
        self._own_errors = set(config.own_errors or ())
        self._logs_generators = config.options.seed is None and config.may_be_succeeded
        if self._logs_generators:
            self._generators.at_start()

    def stop_serving(self) -> None:
        self.is_done = True

    def log_generators(self) -> None:
        """Save the generators' states now, so that a successor goes on from here."""
        if self._logs_generators:
            self._generators.after_batch(perf_counter(), surely=True)

    def send(self, request: BatchRequest, result: BatchResult) -> None:
        if self.is_done:
            return
        cells, began = self._fetcher.status.cells, perf_counter()
        cells[STAGE] = _SENDING
        extras: Extras = {}
        payload, places = self._encode(request, result) if result.count else (None, ())
        if self._wire:
            self._wire.check()
        if result.error is not None or result.skips:
            self._report_errors(request, result, extras)
        for name in vars(result).keys() & _EXTRAS:
            if value := vars(result)[name]:
                extras[name] = value
        if self._memory and (size := self._memory.measure(began)):
            extras["private_bytes"], limit = size, self._memory.limit
            self.is_done = extras["is_last"] = limit is not None and size > limit and self._fetcher.hand_over(result)
        if result.cursor:
            extras["cursor"] = result.cursor
        is_replayed = result.cursor is not None and result.cursor.check is not None and not result.cursor.is_trusted
        if self._logs_generators and not is_replayed:  # else a successor replays from the start, or from an anchor
            self._generators.after_batch(began, surely=self.is_done)
        self._link.slabs.end_batch()
        fields = request.number, payload, places, result.count, result.started, result.fetch_seconds
        self._link.send(_new(BatchReady, (*fields, result.collate_seconds, perf_counter() - began, extras or None)))
        cells[STAGE] = _IDLE

    def _encode(self, request: BatchRequest, result: BatchResult) -> tuple[Any, Any]:
        batch, result.batch = result.batch, None
        try:
            return self._encoder.encode(batch)
        except Exception as error:  # it is raised in the training process, in the batch's turn
            what = self._fetcher.name_batch(request.key)
            add_note(error, f"Raised while pickling the batch of {what}. Return data, not handles.")
            result.error = error
            return None, ()

    def _report_errors(self, request: BatchRequest, result: BatchResult, extras: Extras) -> None:
        if result.skips:
            extras["skips"] = tuple(skip._replace(error=failures.capture(skip.error, dumps)) for skip in result.skips)
        if result.error is not None:
            extras["error"] = failures.capture(result.error, dumps)
        for error in (result.error, *(skip.error for skip in result.skips)) if self._lost_threads else ():
            if isinstance(error, BaseException) and self._lost_threads and self._lost_threads.may_have_caused(error):
                self._ask_whether_own(request, failures.capture(error, dumps))

    def _ask_whether_own(self, request: BatchRequest, failure: failures.Failure) -> None:
        """Wait for the training process. If it climbs the ladder, this worker ends here."""
        if failure.kind not in self._own_errors:
            self._link.request(Suspect(request.number, failure.kind, failure.summary))
            self._own_errors.add(failure.kind)
