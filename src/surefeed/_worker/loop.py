"""The worker's loop, the same whichever way the worker was started."""

import collections
import contextlib
import gc
import multiprocessing
import os
import pickle
import select
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from surefeed._base import errors, memory, torch_internals
from surefeed._base.seeds import GENERATORS
from surefeed._batches import collate, stream
from surefeed._batches.concurrent_fetch import ConcurrentFetcher, concurrent_for, fetcher_for
from surefeed._batches.spec import BatchRequest, DatasetSpec, EpochConfig, Patch
from surefeed._batches.status import STAGE, STOP, TAKEN, Stage, WorkerStatus, status_of, write_stacks_to
from surefeed._batches.stream_fetcher import StreamFetcher
from surefeed._objects import origins, parts, pickler, reach, tensors
from surefeed._objects.parts import CONTAINERS
from surefeed._objects.pickler import dumps
from surefeed._objects.reach import facts_of
from surefeed._objects.snapshot import Snapshot, take_settings
from surefeed._transport import logs
from surefeed._transport.messages import Begin, Check, DigestEvery, Outdated, Requests, Rest, Unpacked
from surefeed._worker import checking, process, seeding, stream_reader
from surefeed._worker.open_files import WrittenFiles
from surefeed._worker.seeding import Seeding
from surefeed._worker.sender import ForkChecks, Link, Sender
from surefeed._worker.stream_reader import StreamReader

# Take on, in a persistent worker, what the training process has changed in the dataset between epochs.
#
# A variable that the worker has changed too is the worker's own, as a cache is, and stays as it is.


class Patching:
    """Lives as long as its worker. Make it before any of the user's code has run there."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        self._baseline = spec.snapshot or Snapshot(spec.roots())
        self._number = 0

    def is_behind(self, patches: tuple[Patch, ...]) -> bool:
        return bool(patches) and patches[-1].number > self._number

    def apply(self, patches: tuple[Patch, ...]) -> bool:
        """Returns False if only a new worker can have the dataset as it is."""
        for patch in [each for each in patches if each.number > self._number]:
            self._number = patch.number
            take_settings(patch.settings)
            if patch.assigned and not self._apply(patch):
                return False
        return True

    def _apply(self, patch: Patch) -> bool:
        now, baseline = self._look(), self._baseline
        kept = [path for path, is_assigned in patch.assigned.items() if self._is_own(now, path, is_assigned)]
        wanted = [path for path in patch.assigned if path not in kept]
        changed_by_both = [path for path in kept if not now.is_assigned_since(baseline, path)]
        if not all(_may_be_a_cache(now.variable(path).value) for path in changed_by_both):
            return False
        if not wanted:
            return True
        try:
            values = pickle.loads(patch.values)
        except Exception:  # new workers need no pickle
            return False
        places = {path: now.place_of(path) for path in wanted}
        if not all(path in values and places[path] for path in wanted) or (kept and self._is_set_by_loading(wanted)):
            return False
        for path, place in places.items():
            assert place
            place.assign(values[path])
        baseline.take_over(self._look(), wanted)
        return True

    def _look(self) -> Snapshot:
        return Snapshot(self._spec.roots(), self._baseline.seconds)

    def _is_own(self, now: Snapshot, path: str, is_assigned: bool) -> bool:
        """Say whether the worker's value stays. A new value replaces one that it has only changed in place."""
        if is_assigned:
            return now.is_assigned_since(self._baseline, path)
        return now.is_changed_since(self._baseline, path)

    def _is_set_by_loading(self, paths: list[str]) -> bool:
        """Say whether loading sets one of these variables, which may then belong with one that the worker keeps."""
        functions: list[types.FunctionType] = self._spec.reached.loading_functions
        stored = {name for function in functions for name in facts_of(function.__code__).stored_attributes}
        return not stored.isdisjoint(map(reach.last_name, paths))


def _may_be_a_cache(value: object) -> bool:
    """Say whether a value may be a worker's cache. A DataFrame is none, though reading changes its insides."""
    kind = type(value)
    is_data = issubclass(kind, (*CONTAINERS, *GENERATORS, np.ndarray, torch.Tensor, bytearray))
    is_standard = str(kind.__module__).partition(".")[0] in ("collections", "functools", "cachetools")
    return is_data or is_standard or parts.is_resource(kind) or origins.is_own_class(kind)


# The loop.

_UNCHECKED = ForkChecks()
_REST_SECONDS = 2.0  # between epochs, after which free slabs are given back

_new: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


def work(ends: process.Ends, obtain: Callable[[Link], DatasetSpec], checks: ForkChecks = _UNCHECKED) -> NoReturn:
    """Serve the training process until it says stop, and exit."""
    code, link = 1, Link(ends)
    try:
        write_stacks_to(ends.record)
        process.become_worker()
        status = status_of(ends.record)
        process.obey_interrupts(lambda: Stage.INITIALIZING <= status.cells[STAGE] <= Stage.COLLATING)
        torch.set_num_threads(1)
        status.enter(Stage.UNPACKING)
        try:
            spec = obtain(link)
        except Exception as error:  # the training process explains it
            from surefeed._fresh import payload

            link.send(Unpacked(pickler.capture_error(error, dumps), payload.suspects_of(error)))
        else:
            gc.freeze()  # the collector need not visit, and so copy, the dataset's pages
            gc.enable()
            logs.keep_here(spec.log_handlers)
            link.send(Unpacked())
            loop = _Loop(link, status, spec, ends.record, checks)
            try:
                loop.run()
            except KeyboardInterrupt:
                if not status.cells[STOP]:  # the dataset has raised it by itself
                    raise
            status.enter(Stage.STOPPING)
            loop.close()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:  # the top of a process: it is shown, and the exit code reports it
        traceback.print_exc()
    finally:
        process.finish(code, ends.lifeline, link.flush_files)


class _Loop:
    def __init__(self, link: Link, status: WorkerStatus, spec: DatasetSpec, record: int, checks: ForkChecks) -> None:
        self._link, self._status, self._spec = link, status, spec
        self._slabs = link.slabs
        self._fetcher = fetcher_for(spec, status)
        self._seeding = Seeding(self._fetcher, link.send)
        self._reader = None
        if isinstance(self._fetcher, StreamFetcher):
            self._reader = self._fetcher.observer = StreamReader(spec)
        self._sender = Sender(link, self._fetcher, record, checks)
        self._patching: Patching | None = None
        self._written: WrittenFiles | None = None
        self._concurrent: ConcurrentFetcher | None = None
        self._init_error: Exception | None = None
        self._begin_error: Exception | None = None
        self._begun = self._resting = False
        self._woken, self._wake = memory.pipe()
        os.set_blocking(self._wake.fd, False)
        self._poller = select.poll()
        self._poller.register(link.channel.fileno(), select.POLLIN)
        self._poller.register(self._woken.fd, select.POLLIN)
        torch_internals.redirect_shared_storages(self._storage)
        collate.replace_torchs_stacking()

    def _storage(self, size: int) -> torch.UntypedStorage:
        shared = self._slabs.allocate(size) if size >= collate.LARGE_BYTES else None
        return torch.UntypedStorage(size) if shared is None else tensors.storage_over(shared)

    def run(self) -> None:
        channel, cells = self._link.channel, self._status.cells
        inbox: collections.deque[Any] = collections.deque()
        while not cells[STOP]:
            if self._concurrent:
                self._send_finished()
            if not inbox:
                if (self._concurrent or self._resting) and not self._await_message():
                    continue
                inbox.extend(self._receive())
                if channel.closed:
                    return
                continue
            message = inbox.popleft()
            if type(message) is tuple:
                if not self._sender.is_done:
                    self._do(_new(BatchRequest, message))
            elif type(message) is Requests:
                inbox.extendleft(reversed(message.requests))
            elif type(message) is Begin:
                self._begin(message)
            elif type(message) is Rest:
                self._slabs.release(message.released)
                self._slabs.forget_lent()
                self._resting = True
                self._sender.log_generators()
                self._link.flush_files()
            elif type(message) is DigestEvery and self._reader:
                self._reader.digest_every = message.batches
            elif type(message) is Check:
                has_open_logs = bool(self._link.received.open_for_writing)
                checking.answer(self._spec, message, self._link.send, has_open_logs=has_open_logs)
            else:
                return

    def _receive(self) -> list[Any]:
        """Return new messages. Slabs are released at once, so that the requests among them can use those again."""
        messages = self._link.channel.receive()
        for message in messages:
            if type(message) is Requests and message.released:
                self._slabs.release(message.released)
        return messages

    def _await_message(self) -> bool:
        """Wait for a message. Returns False if something else ended the wait."""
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
        while self._concurrent and (finished := self._concurrent.finish()):
            self._sender.send(finished[0], finished[1])

    def _begin(self, begin: Begin) -> None:
        self._status.enter(Stage.INITIALIZING)
        self._close_concurrent()
        config = begin.config
        for number, storage in self._link.received.synced_storages:
            tensors.storage_bytes(storage).data[:] = begin.synced[number]
        if not self._patch(config):
            self._sender.stop_serving()
            self._link.send(Outdated())
        else:
            self._start_epoch(config)
        self._status.enter(Stage.IDLE)

    def _patch(self, config: EpochConfig) -> bool:
        """Take on what the training process has changed in the dataset. False if that can't be done here."""
        if config.is_persistent and not self._begun:
            self._patching = self._patching or Patching(self._spec)
        if not self._patching or not self._patching.is_behind(config.patches):
            return not config.patches or self._patching is not None
        is_patched = self._patching.apply(config.patches)
        self._fetcher.look_again()
        return is_patched

    def _start_epoch(self, config: EpochConfig) -> None:
        reader = self._reader
        is_alone = config.reading.kind == "one"
        if is_alone and config.worker_id:
            return
        if not self._begun or config.options.seed is not None:
            # A stream may shuffle its shards by the seed that it is shown, so a replacement must see the same one.
            seed = config.base_seed if reader or config.fresh_seed is None else config.fresh_seed
            place = config.worker_id, config.num_workers, seed + config.worker_id
            torch_internals.set_worker_info(*place, self._spec.dataset, reader.note_read if reader else None)
            self._seeding.seed_globals(config, seed)
        if reader:
            torch_internals.set_number_of_workers(1 if is_alone else config.num_workers)
        if not self._begun:
            self._begun = True
            self._initialize(config)
            self._written = WrittenFiles(self._status) if config.options.max_restarts else None
        self._begin_error = self._init_error
        if config.generators:
            seeding.restore_generators(config.generators, at_start=True)
        self._sender.begin(config)
        self._open(config)

    def _initialize(self, config: EpochConfig) -> None:
        identity: Any = multiprocessing.current_process()
        identity.name, identity._identity = f"Process-{config.worker_id + 1}", (config.worker_id + 1,)
        stream_reader.note_taking(self._spec.reached, self._note_taking)
        watching = self._reader.initializing(config) if self._reader else contextlib.nullcontext()
        try:
            with self._seeding.initializing(), watching:
                shard = config.worker_id * config.world_size + config.rank
                readers = 1 if config.reading.kind == "one" else config.num_workers
                torch_internals.shard_pipe(self._spec.dataset, readers * config.world_size, shard)
                if self._spec.worker_init_fn is not None:
                    self._spec.worker_init_fn(config.worker_id)
        except Exception as error:  # it stands in for each of this worker's batches
            errors.add_note(error, "Raised in worker_init_fn.")
            self._init_error = error

    def _note_taking(self) -> None:
        self._status.cells[TAKEN] = 1

    def _open(self, config: EpochConfig) -> None:
        reader = self._reader
        is_replay = reader is not None and not (config.cursor and stream.is_exact(config.cursor.state))
        if config.options.seed is None:
            self._seeding.set_held_apart(config, is_replay=is_replay)
        if reader:
            reader.open(config, self._fetcher.generators())
        try:
            if not self._begin_error:
                self._fetcher.begin(config)
                self._concurrent = concurrent_for(self._fetcher, self._on_samples_done, in_worker=True)
        except Exception as error:  # it stands in for each of this epoch's batches
            errors.add_note(error, "Raised at the start of the epoch, before any sample.")
            self._begin_error = error
        if not (is_replay and config.cursor and config.cursor.anchor and config.cursor.anchor.state):
            with reader.own_generators() if reader else contextlib.nullcontext():
                self._seeding.go_on(config)
        if (config.generators or config.fresh_seed is not None) and not is_replay:
            self._sender.log_generators()  # should this worker die at once, its successor goes on from the same states

    def _do(self, request: BatchRequest) -> None:
        try:
            if self._begin_error:
                raise self._begin_error
            if type(request.key) is bytes:
                request = request._replace(key=pickle.loads(request.key))
        except Exception as error:  # it is raised in the training process, in the batch's turn
            self._sender.send(request, self._fetcher.failed(error))
            return
        if self._concurrent is not None and not request.alone:
            self._concurrent.start(request)
            return
        while self._concurrent:
            os.read(self._woken.fd, 1 << 16)
            self._send_finished()
        self._sender.send(request, self._fetcher.make(request))
        if self._written and not self._reader:  # a stream may fill one cache file through the whole epoch
            self._written.forget_all()

    def _close_concurrent(self) -> None:
        if self._concurrent is not None:
            self._concurrent.close()
            self._concurrent = None

    def close(self) -> None:
        self._close_concurrent()
        self._fetcher.close()
