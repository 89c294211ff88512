"""One pass over an IterableDataset, from its start or from a cursor."""

import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from .._wire.board import MAX_STAMPS
from . import states
from .lanes import Raised
from .recipe import Cursor, Plan


def is_awaitable(sample: Any) -> bool:
    return hasattr(type(sample), "__await__")


class Stream:
    def __init__(self, dataset: Any, plan: Plan, wait_for: Callable[[Awaitable[Any]], Any]) -> None:
        self._dataset, self._wait_for, self._may_skip = dataset, wait_for, plan.may_skip
        self._may_be_spent = plan.may_be_spent and not (plan.cursor and plan.cursor.batches)
        self.batches = self.samples = 0
        self.ended = False
        cursor = plan.cursor
        if cursor and cursor.state is not None:
            self._iterator = states.resume(dataset, cursor.state, self._start)
            self.batches, self.samples, self.ended, _ = cursor
        else:
            if plan.may_be_spent:
                states.forget_loaded_state(dataset)
            self._iterator = self._start(dataset)
        stateful = states.is_stateful(dataset) or states.is_stateful(self._iterator)
        self._exact = stateful and not states.state_loses_rows(dataset)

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

    def take(self, count: int, stamps: Any, finish: Callable[[Any], Any] | None = None) -> list[Any]:
        """Up to `count` items, with a `Raised` for each that failed. `finish` gets each good one."""
        items: list[Any] = []
        advance = self._next if self._is_async else self._iterator.__next__
        while len(items) < count and not self.ended:
            stamps[len(items) % MAX_STAMPS] = time.perf_counter()
            try:
                item = advance()
            except StopIteration:
                if self._may_be_spent and not self.samples and not items:
                    self._may_be_spent = False
                    self._iterator = self._start(self._dataset)
                    return self.take(count, stamps, finish)
                self.ended = True
            except Exception as error:
                items.append(Raised(error))
                if not self._may_skip:
                    break
            else:
                items.append(finish(item) if finish else item)
        self.samples += len(items)
        self.batches += bool(items)
        return items

    def died_at(self, items: list[Any], place: int) -> bool:
        """Whether the failure at `place` ended the iterator, so that skipping would lose the rest."""
        if inspect.isgenerator(self._iterator) or inspect.isasyncgen(self._iterator):
            return True
        return self.ended and place == len(items) - 1

    def cursor(self) -> Cursor:
        state = states.snapshot(self._dataset, self._iterator) if self._exact else None
        return Cursor(self.batches, self.samples, self.ended, state)
