"""One pass over an IterableDataset, from its start or from a cursor."""

import collections
import inspect
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from surefeed._base import integrations
from surefeed._base.errors import PACKAGE
from surefeed._batches import states
from surefeed._batches.digests import ReplayCheck, column_of, columns_of, numbers
from surefeed._batches.format_3 import SavedCheck
from surefeed._batches.sample_runner import Raised
from surefeed._batches.spec import Cursor, EpochConfig


def is_awaitable(sample: Any) -> bool:
    return hasattr(type(sample), "__await__")


class Stream:
    def __init__(
        self,
        dataset: Any,
        config: EpochConfig,
        wait_for: Callable[[Awaitable[Any]], Any],
        on_first_sample: Callable[[Any], None] | None = None,
    ) -> None:
        """`on_first_sample` gets the iterator."""
        self._dataset, self._wait_for, self._may_skip = dataset, wait_for, config.may_skip
        self._may_be_spent = config.may_be_spent and not (config.cursor and config.cursor.batches)
        self.batches = self.samples = 0
        self.ended = False
        cursor = config.cursor
        self.is_untouched = bool(cursor)  # it stands at a cursor, and has not been read since
        if cursor and states.is_exact(cursor.state):
            self._iterator = states.resume(dataset, cursor.state, self._start)
            self.move_to(cursor)
        else:
            for library in integrations.loaded() if config.may_be_spent else ():
                library.forget_loaded_state(dataset)
            self._iterator = self._start(dataset)
        stateful = states.is_stateful(dataset) or states.is_stateful(self._iterator)
        self._exact = stateful and not any(library.state_loses_rows(dataset) for library in integrations.loaded())

        self.check = ReplayCheck()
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
        """Up to `count` items, with a `Raised` for each that failed. `finish` gets each good one.

        The first `spare` failures do not count.
        """
        items: list[Any] = []
        room = len(stamps)
        self.is_untouched = False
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
                        continue
                if self.check.wants(self.samples + len(items)):
                    self.check.add(item)
                    if self.old_check:
                        self.old_check.add(item)
                items.append(finish(item) if finish else item)
        self.samples += len(items)
        if items and is_new_batch:
            self.batches += 1
        return items

    def _was_handed_out(self, sample: Any) -> bool:
        """Say whether the loop got this sample before the stream was started again, and strike it off."""
        (digest,) = numbers(column_of(columns_of([sample]), self._field))
        count = self._handed_out.pop(digest, 0)
        if count > 1:
            self._handed_out[digest] = count - 1
        return count > 0

    def died_of(self, error: BaseException) -> bool:
        """Whether the error has ended a generator that the samples come from, so that skipping would lose its rest."""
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

    def cursor(self) -> Cursor:
        state = states.snapshot(self._dataset, self._iterator) if self._exact else None
        check = None if states.is_exact(state) else self.check.sums
        return Cursor(self.batches, self.samples, self.ended, state, check)
