"""The training process as its own worker."""

import collections
import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from typing import Any

from surefeed._base import torch_internals
from surefeed._batches.concurrent_fetch import ConcurrentFetcher
from surefeed._batches.kinds import concurrent_for, fetcher_for
from surefeed._batches.spec import BatchRequest, BatchResult, DatasetSpec, EpochConfig
from surefeed._batches.status import Stage, WorkerStatus
from surefeed._executors.handle import Report, Waiting
from surefeed._executors.protocol import Backlog, Event, Trouble

_PREFETCH = 2


class InProcessExecutor:
    """With `concurrency`, threads load ahead. Without, a batch is made when it is waited for."""

    width = 1
    is_starting = is_waiting = is_reusable = False
    shares_memory = True

    def __init__(self, spec: DatasetSpec) -> None:
        self._fetcher = fetcher_for(spec, WorkerStatus())
        self._concurrent: ConcurrentFetcher | None = None
        self._requests: collections.deque[BatchRequest] = collections.deque()
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()

    def depth(self, in_flight: int, prefetch_factor: int) -> int:
        return in_flight and in_flight + _PREFETCH

    def begin(self, config: EpochConfig) -> None:
        fetcher, done = self._fetcher, self._done
        torch_internals.shard_pipe(fetcher.spec.dataset, config.world_size, config.rank)
        config = config._replace(dataset_epoch=None)  # this copy has been told already
        fetcher.configure(config)
        with fetcher.keeping_generators():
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
            with self._fetcher.keeping_generators():
                return [self._fetcher.make(self._requests.popleft())]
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

    def open(self, result: BatchResult) -> Any:
        batch, result.batch = result.batch, None
        return batch

    def report(self, worker: int) -> tuple[str, Report]:
        frames, stacks = sys._current_frames(), []
        for thread in threading.enumerate():
            if thread.name.startswith("surefeed-") and thread.ident in frames:
                stack = traceback.extract_stack(frames[thread.ident])
                if stack[-1].name not in ("_serve", "_take_all"):
                    stacks.append("".join(traceback.format_list(stack[-6:])).rstrip())
        activity = self._fetcher.status.read()
        activity = activity._replace(stage=max(activity.stage, Stage.IDLE))
        return "the training process", Report(os.getpid(), activity, "\n\n".join(list(dict.fromkeys(stacks))[:4]))

    def cure(self, fault: Trouble, backlog: Backlog) -> bool:
        return False

    def replace(self, worker: int, waiting: Waiting) -> bytes | None:
        raise AssertionError("the training process reports no death of its own")

    def grow(self, width: int, waiting: Waiting) -> None:
        raise AssertionError("there is one training process")

    def cpu_seconds(self) -> float:
        return time.process_time()

    def transport_bytes(self) -> int:
        return 0

    def dataset_bytes(self) -> int:
        return 0

    def rest(self) -> None:
        """It serves one epoch only."""

    def interrupt(self) -> None:
        self._done.put(None)

    def close(self, *, at_once: bool = False) -> None:
        if self._concurrent is not None:
            self._concurrent.close()
        self._fetcher.close()
