"""Who makes an epoch's batches: workers, or the training process itself. Both look the same to the epoch."""

import contextlib
import os
import queue
import sys
import threading
import traceback
from typing import Any

from .. import _torch
from .._batches import seeds
from .._batches.fetch import Fetcher
from .._batches.overlap import Overlap
from .._batches.recipe import Job, Made, Plan, Recipe
from .._pool.launchers import Launcher
from .._pool.pool import Pool
from .._pool.server import Waiting
from .._pool.worker import Report
from .._transport import codec
from .._transport.messages import Begin, Result
from .._wire import failures
from .._wire.board import Board, Stage
from .._wire.pickler import dumps
from .schedule import Slot

_ONLY_INTS = {int}


class WorkerCrew:
    """Lives for one epoch, or for many if the workers are persistent."""

    def __init__(self, launcher: Launcher, width: int, waiting: Waiting) -> None:
        self.pool = Pool(launcher, width, waiting)
        self.width = width
        self.starting = set(range(width))  # those that have not yet unpacked the dataset
        self.base_seed: int | None = None
        self.dataset_epoch: int | None = None  # the last that set_epoch gave

    @property
    def asleep(self) -> bool:
        return self.pool.asleep

    @property
    def closed(self) -> bool:
        return self.pool.closed

    def begin(self, begin: Begin) -> None:
        parcel, worker = self.pool.launcher.parcel, begin.plan.worker_id
        if self.pool.workers[worker].post(begin._replace(synced=parcel.synced_values() if parcel else [])):
            self.pool.flush_later(worker)

    def submit(self, slots: list[Slot]) -> None:
        jobs: dict[int, list[Any]] = {}
        for slot in slots:
            key = slot.sent_key
            if not (set(map(type, key)) == _ONLY_INTS if type(key) is list else type(key) is int):
                key = dumps(key, lend=True)
            jobs.setdefault(slot.worker, []).append((slot.number, slot.position, key, slot.omit, slot.alone))
        for worker, own in jobs.items():
            if self.pool.workers[worker].post_jobs(own):
                self.pool.flush_later(worker)

    def wait(self, seconds: float) -> list[tuple[int, Any]]:
        """(a slot's number, its `Made`), or (a worker's id, another message)."""
        events = self.pool.wait(seconds)
        for at, (_, message) in enumerate(events):
            if type(message) is Result:
                made = Made()
                number, made.batch, made.buffers, made.count, made.started, fetching, collating, sending, rare = message
                made.fetch_seconds, made.collate_seconds, made.send_seconds = fetching, collating, sending
                if rare:
                    vars(made).update(rare)
                else:
                    made.is_plain = True
                events[at] = number, made
        return events

    def open(self, made: Made) -> Any:
        payload, buffers, made.batch, made.buffers = made.batch, made.buffers, None, ()
        return codec.decode(payload, buffers)

    def revive(self, error: Any, worker: int) -> BaseException:
        return error if isinstance(error, BaseException) else failures.revive(error, worker)

    def reports(self, workers: list[int]) -> list[tuple[str, Report]]:
        return [(f"worker {number}", self.pool.workers[number].report()) for number in workers]

    @property
    def shares_memory(self) -> bool:
        """Whether the loop may steer the dataset while workers run."""
        parcel = self.pool.launcher.parcel
        return parcel is None or parcel.packer.cargo.shares

    def shared_bytes(self, with_parcel: bool = True) -> int:
        parcel = getattr(getattr(self.pool, "launcher", None), "parcel", None) if with_parcel else None
        return sum(worker.shared_bytes() for worker in self.pool.workers) + (parcel.size if parcel else 0)

    def rest(self) -> None:
        for number, worker in enumerate(self.pool.workers):
            if worker.rest():
                self.pool.flush_later(number)

    def interrupt(self) -> None:
        self.pool.kill()

    def close(self, *grace: float) -> None:
        self.pool.close(*grace)


class LocalCrew:
    """With `concurrency`, threads load ahead; without, a batch is made when it is waited for."""

    width = 1
    asleep = closed = False

    def __init__(self, recipe: Recipe) -> None:
        self.starting: set[int] = set()
        self._board = Board()
        self._fetcher = Fetcher(recipe, self._board)
        self._overlap: Overlap | None = None
        self._jobs: list[Job] = []
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()

    def _guarding_draws(self, plan: Plan) -> Any:
        return contextlib.nullcontext() if plan.seed is None else seeds.preserved()

    def begin(self, begin: Begin) -> None:
        plan, self._in_order = begin.plan, begin.in_order
        _torch.shard_pipe(self._fetcher.recipe.dataset, begin.world_size, plan.rank)
        with self._guarding_draws(plan):
            self._fetcher.begin(plan)
        if plan.concurrency > 1:
            done = self._done
            self._overlap = Overlap(self._fetcher, lambda: done.put(None), in_worker=False)

    def submit(self, slots: list[Slot]) -> None:
        self._jobs += [Job(slot.number, slot.position, slot.sent_key) for slot in slots]

    def wait(self, seconds: float) -> list[tuple[int, Any]]:
        if self._overlap is None:
            job = self._jobs.pop(0)
            if self._fetcher.plan.seed is None:
                return [(job.number, self._fetcher.make(job))]
            with seeds.preserved():
                return [(job.number, self._fetcher.make(job))]
        self.start_jobs()
        finished = self._overlap.finish(self._in_order)
        if finished is None:
            self.asleep = True
            with contextlib.suppress(queue.Empty):
                self._done.get(timeout=seconds)
            self.asleep = False
            finished = self._overlap.finish(self._in_order)
        elif not self._done.empty():
            self._done.get()
        return [(finished[0].number, finished[1])] if finished else []

    def start_jobs(self) -> None:
        while self._overlap is not None and self._jobs:
            self._overlap.start(self._jobs.pop(0))

    def open(self, made: Made) -> Any:
        batch, made.batch = made.batch, None
        return batch

    def revive(self, error: Any, worker: int) -> BaseException:
        return error  # type: ignore[no-any-return]

    def reports(self, workers: list[int]) -> list[tuple[str, Report]]:
        frames, stacks = sys._current_frames(), []
        for thread in threading.enumerate():
            if thread.name.startswith("surefeed-") and thread.ident in frames:
                stack = traceback.extract_stack(frames[thread.ident])
                if stack[-1].name not in ("_serve", "_take_all"):
                    stacks.append("".join(traceback.format_list(stack[-6:])).rstrip())
        activity = self._board.read()
        activity = activity._replace(stage=max(activity.stage, Stage.IDLE))
        return [("the training process", Report(os.getpid(), activity, "\n\n".join(list(dict.fromkeys(stacks))[:4])))]

    def shared_bytes(self, with_parcel: bool = True) -> int:
        return 0

    def interrupt(self) -> None:
        self._done.put(None)

    def close(self, *grace: float) -> None:
        self.closed = True
        if self._overlap is not None:
            self._overlap.close()
        self._fetcher.close()
