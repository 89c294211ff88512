"""One pass over an IterableDataset, and the states from which a dataset can go on."""

import collections
import inspect
import io
import itertools
import pickle
import re
import time
import traceback
import zlib
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any, TypeGuard

import numpy as np
import torch

from surefeed._base import integrations, processes
from surefeed._base.errors import PACKAGE, add_note
from surefeed._base.seeds import generator_state, global_generators, set_generator_state, state_check
from surefeed._batches import collate
from surefeed._batches.digests import ReplayCheck, column_of, columns_of, numbers
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import Anchor, Cursor, EpochConfig, State
from surefeed._objects import pickler, samples
from surefeed._objects.parts import is_atom
from surefeed._objects.pickler import WirePickler, dumps

# The states of datasets and their iterators, under the contract of torchdata's StatefulDataLoader.

_CHEAP_BYTES, _CHEAP_SECONDS, _MOST_SLOW = 32 << 10, 0.0003, 8
_LARGE_SECONDS = 0.05
TIME_SHARE = 0.015  # which costly states may take


def is_stateful(thing: Any) -> bool:
    """Say whether an object can save its position. A model's `state_dict` is its weights, and does not count."""
    return (
        callable(getattr(type(thing), "state_dict", None))
        and callable(getattr(type(thing), "load_state_dict", None))
        and not isinstance(thing, torch.nn.Module)
    )


def _state_of(thing: Any) -> Any:
    return thing.state_dict() if is_stateful(thing) else None


class TooLarge(BaseException):
    """A state has passed the limit that it was pickled under."""


def take_state(outer: Any, iterator: Any, limit: int | None = None) -> State:
    """Return the pickled states of a dataset or sampler and of its iterator, if any. Raises TooLarge."""
    try:
        states = [_state_of(outer), None if iterator is outer else _state_of(iterator)]
        if all(state is None for state in states):
            return None
        return dumps(states) if limit is None else WirePickler(file=_Limited(limit)).dumps(states)
    except Exception as error:  # it costs no epoch, and is raised to whoever asks for the loader's state
        add_note(error, f"Raised by the state_dict() of {type(outer).__name__}, or while its result was pickled.")
        return pickler.capture_error(error, dumps)


class _Limited(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise TooLarge
        return super().write(data)


class CheapStates:
    """Takes a state after every batch for as long as that costs next to nothing."""

    def __init__(self) -> None:
        self.is_cheap = True
        self.seconds = 0.0  # that the quickest state took, or a guess if it was too large to finish
        self._slow_in_a_row, self._next_due = 0, 0.0

    def take(self, outer: Any, iterator: Any) -> State:
        """Returns None once states have proved to be costly."""
        if not self.is_cheap:
            return None
        began = perf_counter()
        try:
            state = take_state(outer, iterator, _CHEAP_BYTES)
        except TooLarge:
            self.is_cheap, self.seconds = False, _LARGE_SECONDS
            return None
        seconds = perf_counter() - began
        self.seconds = min(self.seconds or seconds, seconds)
        self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > _CHEAP_SECONDS else 0
        self.is_cheap = self._slow_in_a_row < _MOST_SLOW
        return state

    def take_now_and_then(self, outer: Any) -> State:
        """Do as `take` does, but still take a costly state at intervals, and the first time."""
        state = self.take(outer, None)
        if state is None and not self.is_cheap and (began := perf_counter()) >= self._next_due:
            state = take_state(outer, None)
            self._next_due = began + (perf_counter() - began) / TIME_SHARE
        return state


def is_exact(state: State) -> TypeGuard[bytes]:
    return type(state) is bytes


def resume_from_state(outer: Any, state: bytes, start: Any) -> Any:
    """Load a snapshot, and return the iterator that `start(outer)` makes."""
    outer_state, iterator_state = pickle.loads(state)
    if outer_state is not None:
        outer.load_state_dict(outer_state)
    iterator = start(outer)
    if iterator_state is not None:
        iterator.load_state_dict(iterator_state)
    return iterator


# What a worker needs to finish a stream's epoch that was saved in format 3.

_PART_OF_A_CONCATENATION = re.compile(r".*\.datasets\[\d+\]")
# That format does not say how a worker began. These are tried in turn, until its replay agrees with the saved check.
# Each says whether it shuffled as worker 0 did, and whether its own generators were seeded apart.
STARTS = ((False, False), (True, False), (False, True), (True, True))


def _text_of(part: Any) -> bytes:
    if collate.is_ordinary(part) or (type(part) is np.ndarray and part.dtype.kind in "biuf"):
        flat = part.reshape(-1)
        numbers = flat[:: len(flat) // 32 + 1].tolist()
        return " ".join(f"{number:.3g}" if type(number) is float else str(number) for number in numbers).encode()
    if type(part) is bytes:
        return part
    return ascii(part).encode() if is_atom(part) or isinstance(part, np.generic) else b""


class SavedCheck(ReplayCheck):
    """Computes the check as that format holds it."""

    def _fields_of(self, sample: Any) -> list[int]:
        leaves = (part for _, part in samples.parts_of(sample) if samples.children(part) is None)
        return [zlib.crc32(_text_of(part)) for part in itertools.islice(leaves, 16)]

    def _added(self, before: int, field: int) -> int:
        return zlib.crc32(field.to_bytes(4, "little"), before)


def names_of(generators: dict[str, Any], *, with_states: bool = False) -> dict[str, str]:
    """Return the names from which the generators' seeds followed in formats 1 to 3, by path."""
    first: dict[tuple[str, int], str] = {}
    names = {}
    for path, generator in generators.items():
        part, state = _PART_OF_A_CONCATENATION.match(path), state_check(generator)
        names[path] = first.setdefault(
            (part.group() if part else "", state), f"{path} {state}" if with_states else path
        )
    return names


# One pass over an IterableDataset, from its start or from a cursor.
#
# A stream's own state is taken after each batch only while that is cheap. Beside that, a stateful stream has an
# anchor: a state that is taken now and then, with the generators of that moment. From there it can be replayed, and
# checked.

_SHORTEST_ANCHOR_SECONDS = 0.001


def is_awaitable(sample: Any) -> bool:
    return hasattr(type(sample), "__await__")


class _LiveState:
    """Lets the training process ask a stream that it reads itself for its state, at the moment that the user does."""

    def __init__(self, dataset: Any, iterator: Any) -> None:
        self._dataset, self._iterator = dataset, iterator if is_stateful(iterator) else None
        self.samples: int | None = None  # None while the stream is being read, or once it was closed early

    def __call__(self, samples: int) -> State:
        return take_state(self._dataset, self._iterator) if samples == self.samples else None


class Stream:
    def __init__(
        self,
        dataset: Any,
        config: EpochConfig,
        wait_for: Callable[[Awaitable[Any]], Any],
        on_first_sample: Callable[[Any], None] | None = None,
        find_held: Callable[[], Sequence[Any]] = tuple,
    ) -> None:
        """`on_first_sample` gets the iterator. `find_held` returns the generators that the dataset holds."""
        self._dataset, self._wait_for, self._may_skip = dataset, wait_for, config.may_skip
        self._may_be_spent = config.may_be_spent and not (config.cursor and config.cursor.batches)
        self.batches = self.samples = 0
        self.ended = False
        cursor = config.cursor
        self.is_untouched = bool(cursor)  # it stands at a cursor, and has not been read since
        self._find_held, self._config = find_held, config
        anchor = cursor.anchor if cursor else None
        if cursor and is_exact(cursor.state):
            self._iterator = resume_from_state(dataset, cursor.state, self._start)
            self.move_to(cursor)
            anchor = Anchor(cursor.batches, cursor.samples, cursor.state)
        elif anchor and is_exact(anchor.state):
            self._iterator = resume_from_state(dataset, anchor.state, self._start)
            self.batches, self.samples = anchor.batches, anchor.samples
            self._set_generators(anchor)
        else:
            for library in integrations.loaded() if config.may_be_spent else ():
                library.forget_loaded_state(dataset)
            self._iterator = self._start(dataset)
        stateful = is_stateful(dataset) or is_stateful(self._iterator)
        self.is_stateful = stateful and not any(library.state_loses_rows(dataset) for library in integrations.loaded())

        self.check = ReplayCheck(self.samples)
        self._cheap, self._live = CheapStates(), _LiveState(dataset, self._iterator)
        self._is_ours = hasattr(type(dataset), "__surefeed_shards__")
        self._anchor = (anchor or Anchor()) if self.is_stateful else None
        self._anchored_at, self._is_anchor_new = time.perf_counter(), True
        self.is_replaying = False
        # A stream that goes on from a state, or from an earlier epoch, can't be replayed with the epoch's own seeds.
        self._needs_anchor = bool(cursor and cursor.state) or (config.is_persistent and config.epoch > 0 and not cursor)
        self.old_check = SavedCheck() if cursor and cursor.has_old_check else None  # until the replay has ended
        self._on_first_sample = on_first_sample
        reading = config.reading
        handed_out = bytes.fromhex(
            reading.left_out[config.worker_id % len(reading.left_out)] if reading.left_out else ""
        )
        self._handed_out, self._field = collections.Counter(numbers(handed_out)), reading.field

    def move_to(self, cursor: Cursor) -> None:
        self.batches, self.samples, self.ended = cursor.batches, cursor.samples, cursor.ended

    def _start(self, dataset: Any) -> Any:
        if inspect.isasyncgenfunction(getattr(type(dataset), "__iter__", None)):
            iterator = dataset.__iter__()
        else:
            iterator = aiter(dataset) if hasattr(type(dataset), "__aiter__") else iter(dataset)
        self._is_async = not hasattr(iterator, "__next__")
        return iterator

    def _next(self) -> Any:
        if not self._is_async:
            return next(self._iterator)
        try:
            return self._wait_for(anext(self._iterator))
        except StopAsyncIteration:
            raise StopIteration from None

    def take(
        self,
        count: int,
        stamps: Any,
        finish: Callable[[Any], Any] | None = None,
        spare: int = 0,
        *,
        is_new_batch: bool = True,
    ) -> list[Any]:
        """Return up to `count` items, with a `Raised` for each that failed. `finish` gets each good one.

        The first `spare` failures do not count.
        """
        items: list[Any] = []
        room = len(stamps)
        if self._anchor and is_new_batch and not self._is_ours and not self.is_replaying:
            self._renew_anchor()
        self.is_untouched, self._live.samples = False, None
        advance = self._next if self._is_async else self._iterator.__next__
        while len(items) < count and not self.ended:
            stamps[len(items) % room] = time.perf_counter()
            try:
                item = advance()
            except StopIteration:
                if self._may_be_spent and not self.samples and not items:
                    self._may_be_spent = False
                    self._iterator = self._start(self._dataset)
                    return self.take(count, stamps, finish, spare, is_new_batch=is_new_batch)
                self.ended = True
            except Exception as error:  # the fetcher raises it or counts it as skipped
                items.append(Raised(error))
                if not self._may_skip or self.died_of(error):
                    break
                if spare:
                    count, spare = count + 1, spare - 1
            else:
                if self._on_first_sample:
                    on_first_sample, self._on_first_sample = self._on_first_sample, None
                    on_first_sample(self._iterator)
                if self._handed_out:
                    item = self._wait_for(item) if is_awaitable(item) else item
                    if self._was_handed_out(item):
                        self._may_be_spent = False
                        continue
                if self.check.wants(self.samples + len(items)):
                    self.check.add(item)
                    if self.old_check:
                        self.old_check.add(item)
                items.append(finish(item) if finish else item)
        self.samples += len(items)
        if items and is_new_batch:
            self.batches += 1
        self._live.samples = self.samples
        return items

    def _generators(self) -> list[Any]:
        return [*global_generators().values(), *self._find_held()]

    def _set_generators(self, anchor: Anchor) -> None:
        for generator, state in zip(self._generators(), pickle.loads(anchor.generators) if anchor.generators else ()):
            set_generator_state(generator, state)

    def _renew_anchor(self) -> None:
        """Take a new anchor if one is due. That is done before a batch, so that a replay has samples to check."""
        began, cost = time.perf_counter(), max(self._cheap.seconds, _SHORTEST_ANCHOR_SECONDS)
        if self.ended or not (self._needs_anchor or (began - self._anchored_at) * TIME_SHARE > cost):
            return
        if self.is_untouched and self._anchor and self._anchor.samples == self.samples:
            state = self._anchor.state  # a generator reads a loaded state only at its first step
        else:
            state = self.state() if self.samples else None
        if not self.samples and state is None:  # the first batch comes first, as it may reset the stream's state
            return
        self._needs_anchor, self._anchored_at = False, time.perf_counter()
        if is_exact(state):
            generators = pickle.dumps([*map(generator_state, self._generators())])
            self._anchor, self._is_anchor_new = Anchor(self.batches, self.samples, state, generators), True
            self.check = ReplayCheck(self.samples)
        if not self._cheap.is_cheap:
            self._cheap.seconds = time.perf_counter() - began

    def _was_handed_out(self, sample: Any) -> bool:
        """Say whether the loop got this sample before the stream was started again, and strike it off."""
        (digest,) = numbers(column_of(columns_of([sample]), self._field))
        count = self._handed_out.pop(digest, 0)
        if count > 1:
            self._handed_out[digest] = count - 1
        return count > 0

    def died_of(self, error: BaseException) -> bool:
        """Say whether the error has ended the generator of the samples, so that skipping would lose its rest."""
        if inspect.isgenerator(self._iterator) or inspect.isasyncgen(self._iterator):
            return True
        for frame, _ in traceback.walk_tb(error.__traceback__):
            code = frame.f_code
            if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
                return True
            is_on_the_way = code.co_name in ("__next__", "__anext__") or code.co_filename.startswith(PACKAGE)
            if not is_on_the_way and not frame.f_globals.get("__name__", "").startswith("concurrent."):
                break  # from here on, the frames are those of one sample
        return False

    def state(self) -> State:
        return take_state(self._dataset, self._iterator)

    def cursor(self) -> Cursor:
        if not self.is_stateful:
            return Cursor(self.batches, self.samples, self.ended, None, self.check.sums)
        is_in_worker = processes.current_worker() is not None and self._config.num_workers > 0
        if self._is_ours or (self.ended and self._config.is_persistent):
            state = self.state()
        else:
            state = self._cheap.take(self._dataset, self._iterator)
        anchor = self._anchor if self._is_anchor_new or not is_in_worker else None
        self._is_anchor_new = self.is_replaying
        ask = None if is_in_worker or state else self._live
        return Cursor(self.batches, self.samples, self.ended, state, self.check.sums, False, anchor, self._is_ours, ask)

    def close(self) -> None:
        """Refuse later requests for the state, as a generator that is closed early may change the dataset."""
        if not self.ended and inspect.isgenerator(self._iterator):
            self._live.samples = None
