"""The worker's loop, the same whichever way the worker was started."""

import collections
import contextlib
import gc
import hashlib
import multiprocessing
import os
import pickle
import select
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

import torch

from .. import _errors, _torch
from .._batches import collate, seeds
from .._batches.fetch import Fetcher
from .._batches.overlap import Overlap
from .._batches.recipe import Job, Made, name_index
from .._shipping import arrival, cargo, rebuild
from .._transport import record
from .._transport.codec import Encoder
from .._transport.messages import Begin, Rest, Result, Task, Unpacked
from .._transport.slabs import Slabs
from .._wire import failures, memory, tensors
from .._wire.board import STAGE, STOP, Board, Stage
from .._wire.pickler import dumps
from . import link, process

_REST_SECONDS = 2.0  # between epochs, after which free slabs are given back
_DIGESTED_BATCHES = 2
_WATCHED_BATCHES = 8
_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long
_IDLE, _SENDING = float(Stage.IDLE), float(Stage.SENDING)


def work(ends: process.Ends, obtain: Callable[[], arrival.Arrived]) -> NoReturn:
    """Serve the training process until it says stop, and exit."""
    code = 1
    try:
        process.become_worker()
        record.write_stacks_to(ends.record)
        board = record.board_of(ends.record)
        link.current = own = link.Link(ends)
        rebuild.ask, _errors.forward_warning = link.ask, link.forward_warning
        torch.set_num_threads(1)
        board.enter(Stage.UNPACKING)
        try:
            arrived = obtain()
        except Exception as error:
            own.send(Unpacked(failures.capture(error, dumps), arrival.suspects_of(error)))
        else:
            gc.freeze()  # the collector need not visit, and so copy, the dataset's pages
            gc.enable()
            own.send(Unpacked())
            loop = _Loop(own, board, arrived)
            loop.run()
            board.enter(Stage.STOPPING)
            loop.close()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        process.finish(code, *reversed(cargo.open_for_writing))


class _Loop:
    def __init__(self, own: link.Link, board: Board, arrived: arrival.Arrived) -> None:
        self._link, self._board, self._recipe = own, board, arrived.recipe
        self._slabs = Slabs(own.send)
        self._encoder = Encoder(self._slabs)
        self._fetcher = Fetcher(arrived.recipe, board)
        self._overlap: Overlap | None = None
        self._generators = [(each, seeds.generator_state(each)) for each in arrived.generators[:100]]
        self._init_error: Exception | None = None
        self._begin_error: Exception | None = None
        self._begun = self._resting = False
        self._to_digest = self._to_watch = 0
        self._woken, self._wake = memory.pipe()
        os.set_blocking(self._wake.fd, False)
        self._poller = select.poll()
        self._poller.register(own.channel.fileno(), select.POLLIN)
        self._poller.register(self._woken.fd, select.POLLIN)
        collate.allocate = self._slabs.allocate
        _torch.redirect_shared_storages(self._storage)

    def _storage(self, size: int) -> torch.UntypedStorage:
        shared = self._slabs.allocate(size) if size >= collate.LARGE_BYTES else None
        return torch.UntypedStorage(size) if shared is None else tensors.storage_over(shared)

    def run(self) -> None:
        channel, cells = self._link.channel, self._board.cells
        inbox: collections.deque[Any] = collections.deque()
        while not cells[STOP]:
            if self._overlap:
                self._send_finished()
            if not inbox:
                if (self._overlap or self._resting) and not self._await_message():
                    continue
                inbox.extend(channel.receive())
                if channel.closed:
                    return
                continue
            message = inbox.popleft()
            if type(message) is tuple:
                self._do(*message)
            elif type(message) is Task:
                if message.released:
                    self._slabs.release(message.released)
                inbox.extendleft(reversed(message.jobs))
            elif type(message) is Begin:
                self._begin(message)
            elif type(message) is Rest:
                self._slabs.release(message.released)
                self._slabs.forget_lent()
                self._resting = True
                process.flush_output(*reversed(cargo.open_for_writing))
            else:
                return

    def _await_message(self) -> bool:
        """False if something else ended the wait."""
        ready = dict(self._poller.poll(_REST_SECONDS * 1000 if self._resting else None))
        if self._resting and not ready:
            self._slabs.drop_free()
        self._resting = False
        if self._woken.fd in ready:
            os.read(self._woken.fd, 1 << 16)
        return self._link.channel.fileno() in ready

    def _on_samples_done(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake.fd, b"\0")

    def _send_finished(self) -> None:
        while self._overlap and (finished := self._overlap.finish(self._in_order)):
            self._send(*finished)

    def _begin(self, begin: Begin) -> None:
        self._board.enter(Stage.INITIALIZING)
        self._close_overlap()
        self._in_order, plan, recipe = begin.in_order, begin.plan, self._recipe
        for number, storage in cargo.synced_storages:
            tensors.storage_bytes(storage).data[:] = begin.synced[number]
        if not self._begun or plan.seed is not None:
            # Streams shuffle their shards by this seed, so a replacement must see the same one.
            seen = begin.base_seed if recipe.is_stream or begin.fresh_seed is None else begin.fresh_seed
            _torch.set_worker_info(plan.worker_id, begin.num_workers, seen + plan.worker_id, recipe.dataset)
            seeds.seed_worker(seen, plan.worker_id)
        if not self._begun:
            self._begun = True
            self._initialize(begin)
        self._begin_error = self._init_error
        self._to_digest = _DIGESTED_BATCHES if recipe.is_stream and begin.num_workers > 1 and not plan.cursor else 0
        try:
            if not self._begin_error:
                self._fetcher.begin(plan)
                if plan.concurrency > 1:
                    self._overlap = Overlap(self._fetcher, self._on_samples_done, in_worker=True)
        except Exception as error:
            _errors.add_note(error, "Raised at the start of the epoch, before any sample.")
            self._begin_error = error
        if begin.fresh_seed is not None:
            seeds.seed_worker(begin.fresh_seed, plan.worker_id)  # worker_init_fn may have set a fixed seed
        self._board.enter(Stage.IDLE)

    def _initialize(self, begin: Begin) -> None:
        plan, recipe = begin.plan, self._recipe
        identity: Any = multiprocessing.current_process()
        identity.name, identity._identity = f"Process-{plan.worker_id + 1}", (plan.worker_id + 1,)
        try:
            shards, shard = (begin.num_workers * begin.world_size, plan.worker_id * begin.world_size + plan.rank)
            _torch.shard_pipe(recipe.dataset, shards, shard)
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(plan.worker_id)
        except Exception as error:
            _errors.add_note(error, "Raised in worker_init_fn.")
            self._init_error = error
        kept = [(g, state) for g, state in self._generators if seeds.generator_state(g) == state]
        self._to_watch, self._undrawn = _WATCHED_BATCHES * (len(kept) == len(self._generators)), seeds.fingerprint()
        self._generators = kept

    def _do(self, number: int, position: int, key: Any, omit: tuple[int, ...], alone: bool) -> None:
        try:
            if self._begin_error:
                raise self._begin_error
            job = _new(Job, (number, position, pickle.loads(key) if type(key) is bytes else key, omit, alone))
        except Exception as error:
            made = Made()
            made.error, made.end = error, self._recipe.is_stream
            self._send(Job(number, position, None), made)
            return
        if self._overlap is not None and not alone:
            self._overlap.start(job)
            return
        while self._overlap:
            os.read(self._woken.fd, 1 << 16)
            self._send_finished()
        self._send(job, self._fetcher.make(job))

    def _send(self, job: Job, made: Made) -> None:
        cells, began = self._board.cells, perf_counter()
        cells[STAGE] = _SENDING
        payload, places = None, ()
        rare: dict[str, Any] = {}
        if made.count:
            digest = hashlib.blake2b(digest_size=16) if self._to_digest else None
            try:
                payload, places = self._encoder.encode(made.batch, digest)
            except Exception as error:
                what = "a stream's samples" if self._recipe.is_stream else f"samples {name_index(job.key)}"
                _errors.add_note(error, f"Raised while pickling the batch of {what}. Return data, not handles.")
                made.error = error
            made.batch = None
            if digest:
                self._to_digest -= 1
                rare["digest"] = digest.digest()
            if self._generators:
                drawn = [g for g, state in self._generators if seeds.generator_state(g) != state]
                rare["drew_from"], self._generators = tuple(type(g).__name__ for g in drawn), []
            if self._to_watch:
                self._to_watch = 0 if rare.get("drew_from") else self._to_watch - 1
                if self._to_watch == 1:
                    rare["undrawn"] = seeds.fingerprint() == self._undrawn
        if made.error is not None:
            rare["error"] = failures.capture(made.error, dumps)
        if made.skips:
            rare["skips"] = tuple(skip._replace(error=failures.capture(skip.error, dumps)) for skip in made.skips)
        if made.end:
            rare["end"] = True
        if made.cursor:
            rare["cursor"] = made.cursor
        if made.slow:
            rare["slow"] = made.slow
        self._slabs.end_batch()
        timings = made.started, made.fetch_seconds, made.collate_seconds, perf_counter() - began
        self._link.send(_new(Result, (job.number, payload, places, made.count, *timings, rare or None)))
        cells[STAGE] = _IDLE

    def _close_overlap(self) -> None:
        if self._overlap is not None:
            self._overlap.close()
            self._overlap = None

    def close(self) -> None:
        self._close_overlap()
        self._fetcher.close()
