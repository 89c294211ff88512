"""Make batches one sample at a time: what map-style datasets and streams have in common."""

import abc
import contextlib
import ctypes
import heapq
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations, memory, processes, seeds, system, torch_internals
from surefeed._base.errors import PACKAGE, add_note, warn
from surefeed._batches import collate, digests, generators
from surefeed._batches.collate import LARGE_BYTES, Placed
from surefeed._batches.generators import Held
from surefeed._batches.sample_runner import EventLoop, Raised
from surefeed._batches.spec import BatchRequest, BatchResult, DatasetSpec, EpochConfig, Key, Located, Skip, name_index
from surefeed._batches.status import SINCE, STAGE, TASK, Stage, WorkerStatus
from surefeed._batches.stream import is_awaitable
from surefeed._objects import samples, tensors
from surefeed._objects.parts import is_atom
from surefeed._objects.samples import form_of, unlike_most

# Copy samples as they are made: large ones while they are still in the cache, and any that the dataset reuses.

_FIRST_SAMPLES, _MOST_EQUAL_SAMPLES, _WATCH_EVERY = 64, 1024, 128
_LATE_REUSE = (
    "The dataset writes a sample over the one before it, which it did not do at first. Samples are copied from now "
    "on, but earlier batches may hold one sample several times, as under torch's loader. Return a copy of the buffer."
)


def _is_array(part: Any) -> bool:
    return type(part) is np.ndarray or collate.is_ordinary(part)


def _is_worth_a_column(part: Any) -> bool:
    if not _is_array(part) or part.nbytes < LARGE_BYTES:
        return False
    if type(part) is np.ndarray:
        is_known, contiguous = part.dtype in tensors.TORCH_TYPES, part.flags.c_contiguous
    else:
        is_known, contiguous = part.dtype in tensors.NUMPY_CODES, part.is_contiguous()
    return is_known and (contiguous or processes.current_worker() is not None)


def is_worth_placing(sample: Any) -> bool:
    """Say whether the sample has a large part, and all its other parts can be copied along with that."""
    parts = [part for _, part in samples.parts_of(sample, whole=True)]
    is_known = all(
        type(part) in (tuple, list, dict) or is_atom(part) or _is_array(part) or isinstance(part, (np.number, np.bool_))
        for part in parts
    )
    return is_known and any(map(_is_worth_a_column, parts))


class _Column:
    """One field of the batch."""

    def __init__(self, capacity: int, first: Any) -> None:
        self.batch = collate.empty_batch(capacity, first)
        self._rows, self._address = tensors.array_in(self.batch), self.batch.data_ptr()
        self._shape, self._dtype, self._size = tuple(first.shape), self.batch.dtype, first.nbytes
        # Without workers, torch keeps a channels-last order, so such a part is left to its collation.
        self._takes_any_order = processes.current_worker() is not None

    def place_array(self, array: np.ndarray, row: int) -> bool:
        if array.shape != self._shape or array.dtype != self._rows.dtype:
            return False
        if array.flags.c_contiguous:
            ctypes.memmove(self._address + row * self._size, memory.address_of(array), self._size)
            return True
        if self._takes_any_order:
            self._rows[row] = array
        return self._takes_any_order

    def place_tensor(self, tensor: torch.Tensor, row: int) -> bool:
        if not collate.is_ordinary(tensor) or tensor.shape != self._shape or tensor.dtype != self._dtype:
            return False
        if collate.is_plain_memory(tensor):
            ctypes.memmove(self._address + row * self._size, tensor.data_ptr(), self._size)
            return True
        if self._takes_any_order:
            self.batch[row].copy_(tensor)
        return self._takes_any_order


class Placer:
    """Serves one batch. It returns each sample with a `Placed` for every large tensor that it has copied.

    The sample's other arrays are copied too. Else a dataset that reuses its buffers would have one sample's
    picture paired with a later one's label.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._columns: dict[samples.Path, _Column] = {}

    def place(self, sample: Any) -> Any:
        sample = samples.map_leaves(sample, self._place_leaf)
        self._count += 1
        return sample

    def _place_leaf(self, path: samples.Path, leaf: Any) -> Any:
        if self._count == 0 and _is_worth_a_column(leaf):
            self._columns[path] = _Column(self._capacity, leaf)
        column, is_array = self._columns.get(path), type(leaf) is np.ndarray
        if column and (column.place_array if is_array else column.place_tensor)(leaf, self._count):
            return Placed(column.batch, self._count)
        return _copied(leaf)


def _copied(part: Any) -> Any:
    kind = type(part)
    if kind is np.ndarray:
        return part.copy("K")
    if kind is tuple or kind is list:
        return kind(map(_copied, part))
    if kind is dict:
        return dict(zip(part, map(_copied, part.values())))
    if collate.is_ordinary(part):
        return part.clone()
    return part if samples.children(part) is None else samples.map_leaves(part, lambda _, leaf: _copied(leaf))


class ReuseWatch:
    """Notices a dataset that writes each small sample over the one before, and from then on copies every sample.

    To copy always would slow cheap datasets down. So the first batches are copied, and later ones now and then,
    and the first sample of such a batch is compared with its copy once the others have been made.
    """

    def __init__(self) -> None:
        self._is_reused = False
        self._batches = self._samples = 0
        self._wanted_samples = _FIRST_SAMPLES
        self._first: tuple[Any, int] | None = None  # the batch's first sample, and its digest when it was made
        self._last: Any = None
        self._has_gaps = False

    def begin_batch(self) -> bool:
        """Say whether this batch's samples are to be copied."""
        if self._first:
            self._judge(*self._first)
        self._batches += 1
        is_watched = self._samples < self._wanted_samples or not self._batches % _WATCH_EVERY
        self._has_gaps = self._has_gaps or not (is_watched or self._is_reused)
        return is_watched or self._is_reused

    def copy(self, sample: Any) -> Any:
        if not self._is_reused:
            self._samples, self._last = self._samples + 1, sample
            self._first = self._first or (sample, digests.digest_of(sample, reads_objects=False))
        return _copied(sample)

    def _judge(self, first: Any, digest: int) -> None:
        last, self._first, self._last = self._last, None, None
        self._is_reused = digests.digest_of(first, reads_objects=False) != digest
        if self._is_reused and self._has_gaps:
            warn(_LATE_REUSE)
        elif digests.digest_of(last, reads_objects=False) == digest:
            # Equal samples show nothing, so the next batch is watched too.
            self._wanted_samples = min(max(self._samples + 1, _FIRST_SAMPLES), _MOST_EQUAL_SAMPLES)


# The base class of the fetchers.

SLOWEST_KEPT = 5
# Looking for slow samples in a batch that took less would cost more than loading it.
_WORTH_TIMING_SECONDS = 0.001
_FETCHING, _COLLATING = float(Stage.FETCHING), float(Stage.COLLATING)


_MORE_VOTERS, _ODD_ONES_NAMED = 7, 4


def _without_our_variables(error: Exception) -> Exception:
    """Clear the fetcher's frames in the traceback. They refer to the error, and that cycle would keep the iterator."""
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:  # the first one is still running
        if frame.f_code.co_filename.startswith(PACKAGE):
            frame.clear()
    return error


class Samples(NamedTuple):
    values: list[Any]
    indices: list[Key]


class Fetcher(abc.ABC):
    """Lives as long as its copy of the dataset; `begin` starts each epoch."""

    config: EpochConfig

    def __init__(self, spec: DatasetSpec, status: WorkerStatus) -> None:
        self.spec, self.status = spec, status
        self._event_loop: EventLoop | None = None
        self._event_loop_lock = threading.Lock()
        self._default_collate = collate.is_default(spec.collate_fn)
        self._placing: bool | None = None if self._default_collate and spec.batched else False
        self._is_slow = True  # the last batch took long enough for a look at its CPU time to cost nothing
        self._awaits: bool | None = None
        self._held: list[tuple[str, Any]] = []  # the dataset's own generators, if `seed` is to reach them
        self._libraries: list[integrations.Integration] = []
        self._generators: Held | None = None
        self.apart = generators.Apart()  # a worker's generators that wait for their first draw
        self._reuse = ReuseWatch()

    @property
    def makes_new_tensors(self) -> bool:
        """Whether each tensor of a batch is sure to have memory of its own."""
        return self._default_collate and self.spec.batched

    @property
    def refills(self) -> bool:
        return self.config.options.refill_skipped and self.spec.batched

    @property
    def held(self) -> list[Any]:
        return [generator for _, generator in self._held]

    def configure(self, config: EpochConfig) -> None:
        """Take on an epoch's settings. Unlike `begin`, this does not touch the dataset."""
        self.config = config
        if config.options.seed is None:
            self._held, self._libraries = [], []
            return
        held = self.generators()
        keys = {path: path for path in held.to_seed(is_stream=self.spec.kind == "stream")} | config.generator_keys
        self._held = [(key, held.every[path]) for path, key in keys.items() if path in held.every]
        self._libraries = integrations.loaded(generators.packages_reached(self.spec.reached))

    def generators(self) -> Held:
        self._generators = self._generators or generators.held_generators(self.spec.reached)
        return self._generators

    def look_again(self) -> None:
        """Forget what is known of the dataset, because it has been changed."""
        self.spec.look_again()
        self._generators = None

    def begin(self, config: EpochConfig) -> None:
        self._slowest = [0.0] * SLOWEST_KEPT
        if config.dataset_epoch is not None:
            self.spec.dataset.set_epoch(config.dataset_epoch)
        self.configure(config)
        if config.pipe_seed is not None:
            torch_internals.seed_pipe(self.spec.dataset, config.pipe_seed)

    @abc.abstractmethod
    def locate(self, index: Key, error: BaseException | None = None) -> Located: ...

    @abc.abstractmethod
    def _refill(self, result: BatchResult, found: Samples, gaps: list[int]) -> Samples:
        """Make up for the samples that were skipped at these places."""

    def _more_voters(self, count: int) -> list[Any]:
        """Return other samples, to tell by which of a few is the odd one out."""
        return []

    @abc.abstractmethod
    def name_batch(self, key: Key) -> str: ...

    @abc.abstractmethod
    def _identity(self, key: Key) -> bytes:
        """Return what, beside its position, a batch's seeds follow from."""

    @abc.abstractmethod
    def _fill(self, request: BatchRequest, result: BatchResult) -> None: ...

    def hand_over(self, result: BatchResult) -> bool:
        """Let another worker go on after this batch. Returns False if that would have to load the earlier ones."""
        return True

    def failed(self, error: Exception) -> BatchResult:
        """Return the outcome of a request that could not even be begun."""
        result = BatchResult()
        result.error = error
        return result

    def seed(self, position: int, key: Key) -> None:
        config = self.config
        if config.options.seed is not None:
            identity = self._identity(key)
            seeds.seed_batch(config.options.seed, config.epoch, position, identity, config.rank_seeds)
            identity += repr(config.rank_seeds[0]).encode() if config.rank_seeds else b""
            if self._held:
                seeds.seed_held(self._held, config.options.seed, config.epoch, position, identity)
            if self._libraries:
                seeds.seed_libraries(self._libraries, config.options.seed, config.epoch, position, identity)

    def keeping_generators(self) -> contextlib.AbstractContextManager[None]:
        """Return a block after which the generators that `seed` touches are as they were before it."""
        return contextlib.nullcontext() if self.config.options.seed is None else seeds.preserved(self.held)

    def event_loop(self) -> EventLoop:
        with self._event_loop_lock:
            self._event_loop = self._event_loop or EventLoop()
            return self._event_loop

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return self.event_loop().wait_for(awaitable)

    def awaited(self, sample: Any) -> Any:
        return self.wait_for(sample) if is_awaitable(sample) else sample

    def make(self, request: BatchRequest) -> BatchResult:
        """Make one batch. It raises no Exception: a failure is the result's `error`."""
        result, cells = BatchResult(), self.status.cells
        result.started = cells[SINCE] = perf_counter()
        cells[TASK] = result.number = request.number
        cells[STAGE] = _FETCHING
        before = system.usage_so_far() if self._is_slow else None
        try:
            self._fill(request, result)
        except Exception as error:  # it is raised in the training process, in the batch's turn
            result.error = _without_our_variables(error)
        self._is_slow = result.fetch_seconds > _WORTH_TIMING_SECONDS
        if before and self._is_slow:
            self._note_blocked(result, before, system.usage_so_far())
        return result

    def _note_blocked(self, result: BatchResult, before: tuple[float, ...], after: tuple[float, ...]) -> None:
        """Record how long the batch waited. A process that never gave up its core has not waited."""
        result.pool_seconds = max(0.0, (after[0] - before[0]) - (after[2] - before[2]))
        if after[1] > before[1]:
            idle = perf_counter() - result.started - (after[0] - before[0])
            result.blocked_seconds = max(0.0, min(idle, result.fetch_seconds))

    def _finisher(self, count: int) -> Callable[[Any], Any] | None:
        """Return what is to be done to each sample as it is made, if anything. The first sample decides."""
        copies = self.makes_new_tensors and not self._placing and self._reuse.begin_batch()
        if self._awaits is False and self._placing is False and not copies and not self.apart.waiting:
            return None
        placer = Placer(count)

        def finish(sample: Any) -> Any:
            awaits = is_awaitable(sample)
            self._awaits = self._awaits or awaits
            if awaits:
                sample = self.wait_for(sample)
            if self.apart.waiting:
                self.apart.after_sample()
            if self._placing is None:
                self._placing = is_worth_placing(sample) and collate.table_is_stock()
            if self._placing:
                return placer.place(sample)
            return self._reuse.copy(sample) if copies else sample

        return finish

    def _blame(self, error: BaseException, index: Key) -> BaseException:
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            cause, error = error, RuntimeError(f"the dataset raised {type(error).__name__}")
            error.__cause__ = cause  # left as it is, it would pass for the end of the epoch or of the program
        add_note(error, f"Raised while loading sample {self.locate(index, error)}.")
        return error

    def sift(
        self, result: BatchResult, samples: list[Any], indices: Sequence[Key], omit: tuple[int, ...] = ()
    ) -> Samples:
        """Return the good samples. A bad one is noted as skipped, or its error is raised."""
        good = Samples([], [])
        for place, (sample, index) in enumerate(zip(samples, indices)):
            if isinstance(sample, Raised):
                error = self._blame(sample.error, index)
                if not self.config.may_skip:
                    raise error
                result.skips += (Skip(place, self.locate(index, error), error),)
            elif place in omit:
                result.omitted = True
            else:
                good.values.append(sample)
                good.indices.append(index)
        return good

    def mend(
        self, result: BatchResult, samples: list[Any], indices: Sequence[Key], omit: tuple[int, ...] = ()
    ) -> Samples:
        """`sift`, and with `refill_skipped` fill the gaps."""
        good = self.sift(result, samples, indices, omit)
        gaps = [place for place, sample in enumerate(samples) if isinstance(sample, Raised) or place in omit]
        return self._refill(result, good, gaps) if gaps and self.refills else good

    def _durations(self, result: BatchResult, count: int) -> Sequence[float]:
        now = perf_counter()
        if count >= len(self.status.stamps) or (now - result.started < _WORTH_TIMING_SECONDS and self._slowest[0]):
            return ()
        starts = np.asarray(self.status.stamps[:count])
        return list(np.diff(starts[starts >= result.started], append=now).tolist())

    def note_slow(self, result: BatchResult, seconds: Sequence[float], indices: Sequence[Key]) -> None:
        if seconds and max(seconds) > self._slowest[0]:
            for place in heapq.nlargest(SLOWEST_KEPT, range(len(seconds)), key=seconds.__getitem__):
                if seconds[place] > self._slowest[0]:
                    heapq.heapreplace(self._slowest, seconds[place])
                    result.slow += ((seconds[place], self._short_name(indices[place])),)

    def _short_name(self, index: Key) -> str:
        return name_index(index)

    def collate(self, result: BatchResult, samples: Any, indices: Any) -> None:
        cells = self.status.cells
        fetched = cells[SINCE] = perf_counter()
        cells[STAGE] = _COLLATING
        result.fetch_seconds = fetched - result.started
        if self.apart.waiting:  # samples that are loaded together, or side by side, are not finished one by one
            self.apart.after_sample()
        while (count := len(indices) if hasattr(indices, "__len__") else 1) or not (result.skips or result.omitted):
            # The user's function may sort or change its list.
            as_given = samples[:] if type(samples) is list and not self._default_collate else samples
            try:
                result.batch = self._collated(samples, indices)
            except Exception as error:  # passed on with the samples' names, unless some of them are to blame
                samples, indices = self._without_odd_ones(result, as_given, indices, error)
            else:
                result.count = count or 1
                break
        result.collate_seconds = perf_counter() - fetched

    def _without_odd_ones(self, result: BatchResult, samples: Any, indices: Any, error: Exception) -> Samples:
        is_batch = self.spec.batched and isinstance(samples, Sequence) and len(samples) == len(indices) > 1
        odd = self._odd_ones(list(samples), list(indices)) if is_batch else {}
        if odd and self.config.may_skip:
            marked = [Raised(RuntimeError(odd[at])) if at in odd else sample for at, sample in enumerate(samples)]
            return self.mend(result, marked, list(indices))
        for place, how in list(odd.items())[:_ODD_ONES_NAMED]:
            sample = self.locate(indices[place])
            add_note(error, f"The odd one out is sample {sample}: {how}. Mend it, or set max_skipped_samples.")
        add_note(error, f"Raised while collating samples {name_index(indices)}.")
        if isinstance(error, StopIteration):
            raise RuntimeError("collate_fn raised StopIteration") from error
        raise error

    def _odd_ones(self, samples: list[Any], indices: list[Key]) -> dict[int, str]:
        """Return the places of the samples that have another form than the rest, and so break the collation."""
        found = [*map(form_of, samples)]
        if all(form == found[0] for form in found):
            return {}
        voters = list(dict(zip(map(name_index, indices), found)).values())  # a sample that is drawn twice votes once
        lead = max(map(voters.count, (voters[0], voters[-1])))
        if 2 * lead - len(voters) <= _MORE_VOTERS:  # else they could change nothing, and one of them might crash
            voters += map(form_of, self._more_voters(_MORE_VOTERS))
        odd = unlike_most(found, voters)
        rest = [sample for place, sample in enumerate(samples) if place not in odd]
        if not rest or not self._collates(rest):
            return odd if not rest and self._collates(self._more_voters(2)) else {}
        return {place: how for place, how in odd.items() if not self._collates([*rest, samples[place]])}

    def _collates(self, samples: list[Any]) -> bool:
        try:
            self._collated(samples[:], None)
        except Exception:  # that is the answer
            return False
        return bool(samples)

    def _collated(self, samples: Any, indices: Any) -> Any:
        if not self.spec.batched:
            return self.spec.collate_fn(samples[0])
        if self._default_collate:
            return collate.collate_samples(samples, indices)
        return self.spec.collate_fn(list(samples) if type(samples) is collate.Collated else samples)

    def close(self) -> None:
        if self._event_loop:
            self._event_loop.close()
            self._event_loop = None
