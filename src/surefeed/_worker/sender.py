"""What a worker says to the training process: its notices, and its batches."""

import mmap
import os
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from surefeed._base import processes, system
from surefeed._base.errors import add_note
from surefeed._base.processes import Received
from surefeed._batches.fetcher import Fetcher
from surefeed._batches.spec import BatchRequest, BatchResult, EpochConfig
from surefeed._batches.status import STAGE, Stage
from surefeed._objects import pickler
from surefeed._objects.pickler import dumps
from surefeed._transport.messages import Advice, Answer, BatchReady, Channel, Extras, Log, Message, Need, Suspect
from surefeed._transport.slabs import Encoder, Slabs
from surefeed._worker import process
from surefeed._worker.inheritance import LostThreads, Tripwire
from surefeed._worker.process import Ends
from surefeed._worker.seeding import GeneratorLog

# A worker's side of its channels. Any of its threads may speak.


class Link:
    """The `WorkerContext`."""

    def __init__(self, ends: Ends) -> None:
        self.channel, self._answers = Channel(ends.channel), Channel(ends.answers)
        self.received = Received()
        self.slabs = Slabs(self.send)
        self._pid = os.getpid()
        self._sending, self._asking = threading.RLock(), threading.Lock()
        processes.enter_worker(self)

    @property
    def is_ours(self) -> bool:
        """Whether this is the worker itself, and not a process that the dataset has forked."""
        return self._pid == os.getpid()

    def allocate(self, size: int) -> np.ndarray | None:
        return self.slabs.allocate(size)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            self.channel.send(message, descriptors)

    def request(self, message: Message) -> tuple[Answer, list[int]]:
        """Send it, and wait for the answer and its descriptors."""
        with self._asking:
            self.send(message)
            answer = self._answers.receive_one()
            descriptors = list(self._answers.descriptors)
            self._answers.descriptors.clear()
        if answer is None:
            raise SystemExit(0)  # the training process has gone
        return answer, descriptors

    def ask(self, kind: str, subject: Any) -> Any:
        if not self.is_ours:
            if kind == "libraries":
                return None
            raise RuntimeError(
                f"A process that the dataset started needs {subject!r:.200} of the training process, and can't ask "
                "for it. Use it once in the worker before starting the process."
            )
        answer, descriptors = self.request(Need(kind, subject))
        if answer.refusal:
            raise RuntimeError(
                f"A worker needs something that can't be copied to it: {answer.refusal}. To inherit it "
                'instead, pass multiprocessing_context="fork".'
            )
        from surefeed._fresh.payload import Contents

        return Contents(descriptors).load(self.received)[1]

    def log(self, logger: str, fields: dict[str, Any]) -> None:
        if self.is_ours:
            self.send(Log(logger, fields))
        else:
            os.write(2, f"{fields['msg']}\n".encode(errors="replace"))

    def warn(self, text: str) -> None:
        if self.is_ours:
            self.send(Advice(text))

    def flush_files(self) -> None:
        process.flush_output(*reversed(self.received.open_for_writing))


# A worker's private memory, measured only when a cheap bound says that it may matter.

_STEP_BYTES = 48 << 20  # growth that is worth telling the training process of
_LOOK_SECONDS = 0.02
_COST_FACTOR = 50  # without a limit, measuring takes at most a fiftieth of the time


def _growth_bound() -> int:
    """Return a number that rises at least as fast as private memory, as each new private page costs a fault."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * (1024 if system.abilities().linux_calls else 1)


class MemoryWatch:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._known, self._bound = 0, _growth_bound() if limit is None else 0
        self._next_look: float | None = None

    def measure(self, now: float) -> int | None:
        """Return the worker's private bytes, or None if they can't have changed much."""
        if self._next_look is None:  # without a limit, the first batch does not wait for this
            self._next_look = now + _LOOK_SECONDS
        if self.limit is None and now < self._next_look:
            return None
        self._next_look, bound = now + _LOOK_SECONDS, _growth_bound()
        room = _STEP_BYTES if self.limit is None else min(_STEP_BYTES, self.limit - self._known)
        if bound - self._bound <= room:
            return None
        self._known, self._bound = system.private_bytes(), bound
        self._next_look += _COST_FACTOR * (perf_counter() - now)
        return self._known


# The end of a batch in a worker: encode it, add what was noticed on the way, and send it.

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
            extras["skips"] = tuple(
                skip._replace(error=pickler.capture_error(skip.error, dumps)) for skip in result.skips
            )
        if result.error is not None:
            extras["error"] = pickler.capture_error(result.error, dumps)
        for error in (result.error, *(skip.error for skip in result.skips)) if self._lost_threads else ():
            if isinstance(error, BaseException) and self._lost_threads and self._lost_threads.may_have_caused(error):
                self._ask_whether_own(request, pickler.capture_error(error, dumps))

    def _ask_whether_own(self, request: BatchRequest, failure: pickler.Failure) -> None:
        """Ask the training process about the error. If that moves to another kind of worker, this one ends here."""
        if failure.kind not in self._own_errors:
            self._link.request(Suspect(request.number, failure.kind, failure.summary))
            self._own_errors.add(failure.kind)
