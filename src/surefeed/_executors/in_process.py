"""The training process as its own worker."""

import collections
import contextlib
import os
import queue
import threading
import traceback

from surefeed._base import seeds, torch_internals
from surefeed._batches.concurrent_fetch import ConcurrentFetcher, concurrent_for, fetcher_for
from surefeed._batches.spec import BatchRequest, BatchResult, DatasetSpec, EpochConfig
from surefeed._batches.status import Stage, WorkerStatus
from surefeed._executors.protocol import Event, Fault, Leftovers, Report, Usage
from surefeed._transport.messages import Answer, DigestEvery
from surefeed._worker.inheritance import frames_of_other_threads

_PLAIN_FIELDS = frozenset(("number", "batch", "count", "started", "fetch_seconds", "collate_seconds"))


class InProcessExecutor:
    """With `concurrency`, threads load ahead. Without, a batch is made when it is waited for.

    After workers have got stuck, the first batch is made on a thread. If it is stuck here too, that can be reported.
    """

    width = 1
    is_waiting = False

    def __init__(self, spec: DatasetSpec, *, may_be_stuck: bool = False) -> None:
        self._fetcher = fetcher_for(spec, WorkerStatus())
        self._fetcher.status.enter(Stage.IDLE)
        self._concurrent: ConcurrentFetcher | None = None
        self._requests: collections.deque[BatchRequest] = collections.deque()
        self._done: queue.SimpleQueue[BatchResult | None] = queue.SimpleQueue()
        self._may_be_stuck = may_be_stuck
        self._thread: threading.Thread | None = None

    def tell(self, worker: int, config: EpochConfig | DigestEvery | Answer) -> None:
        assert isinstance(config, EpochConfig)
        fetcher, done = self._fetcher, self._done
        torch_internals.shard_pipe(fetcher.spec.dataset, config.world_size, config.rank)
        config = config._replace(dataset_epoch=None)  # this copy has been told already
        fetcher.configure(config)
        anchor = config.cursor.anchor if config.cursor and not config.cursor.state else None
        with seeds.preserved() if anchor and anchor.generators else fetcher.keeping_generators():
            fetcher.begin(config)
        self._concurrent = concurrent_for(fetcher, lambda: done.put(None), in_worker=False)

    def submit(self, worker: int, requests: list[BatchRequest]) -> None:
        if self._concurrent is None:
            self._requests += requests
        else:
            for request in requests:
                self._concurrent.start(request)

    def wait(self, seconds: float) -> list[Event]:
        if self._concurrent is None:
            if not seconds:
                return []
            return self._wait_for_thread(seconds) if self._may_be_stuck else [self._make(self._requests.popleft())]
        finished = self._concurrent.finish()
        if finished is None:
            self.is_waiting = True
            with contextlib.suppress(queue.Empty):
                self._done.get(timeout=seconds)
            self.is_waiting = False
            finished = self._concurrent.finish()
        elif not self._done.empty():
            self._done.get()
        return [finished[1]] if finished else []

    def _make(self, request: BatchRequest) -> BatchResult:
        if self._fetcher.config.options.seed is None:
            result = self._fetcher.make(request)
        else:
            with self._fetcher.keeping_generators():
                result = self._fetcher.make(request)
        result.is_plain = _PLAIN_FIELDS.issuperset(vars(result))
        return result

    def _wait_for_thread(self, seconds: float) -> list[Event]:
        if self._thread is None:
            request, done = self._requests[0], self._done
            make = self._make
            self._thread = threading.Thread(target=lambda: done.put(make(request)), name="surefeed-first", daemon=True)
            self._thread.start()
        self.is_waiting, result = True, None
        with contextlib.suppress(queue.Empty):
            result = self._done.get(timeout=seconds)
        self.is_waiting = False
        if result is None:
            return []
        self._may_be_stuck = False
        if result.error is not None and self._fetcher.spec.kind == "map":  # a handle may serve its own thread only
            return []
        self._requests.popleft()
        return [result]

    def report(self, worker: int) -> tuple[str, Report]:
        stacks = []
        for thread, frames in frames_of_other_threads():
            if thread.name.startswith("surefeed-"):
                stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in reversed(frames))
                if stack[-1].name not in ("_serve", "_take_all"):
                    stacks.append("".join(traceback.format_list(stack[-6:])).rstrip())
        activity = self._fetcher.status.read()
        activity = activity._replace(stage=max(activity.stage, Stage.IDLE))
        return "the training process", Report(os.getpid(), activity, "\n\n".join(list(dict.fromkeys(stacks))[:4]))

    def start(self, worker: int) -> bytes | None:
        raise AssertionError("there is one training process, and it reports no death of its own")

    def usage(self) -> Usage:
        return Usage()

    def stop(self, cause: Fault | None) -> Leftovers:
        self.close()
        return Leftovers([], {})

    def rest(self) -> None:
        """Do nothing, as this executor serves only one epoch."""

    def interrupt(self) -> None:
        self._done.put(None)

    def close(self, *, at_once: bool = False) -> None:
        if self._concurrent is not None:
            self._concurrent.close()
        self._fetcher.close()
