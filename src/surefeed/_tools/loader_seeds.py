"""Under `install(seed=n)`, give each loader a seed of its own, which follows from n and is the same in every run.

Loaders are numbered within their kind, so that one which only rank 0 builds leaves the others' numbers alone. A
framework's run numbers its loaders by itself. Elsewhere, a loader draws from torch's generator as it would under
torch, and so gets an earlier loader's number only if the program has seeded torch alike for both.
"""

import collections
import weakref
import zlib
from typing import Any

import torch
from torch.utils.data import IterableDataset

from surefeed._base import integrations
from surefeed._batches import seeds
from surefeed._introspection.objects import length_of

_NUMBER_BITS = 20  # the low bits of a loader's seed are its number


class _Numbers:
    def __init__(self) -> None:
        self.next: dict[int, int] = collections.defaultdict(int)  # by kind
        self.by_draw: dict[tuple[int, int], int] = {}


class LoaderSeeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._of_process = _Numbers()
        self._of_runs: weakref.WeakKeyDictionary[Any, _Numbers] = weakref.WeakKeyDictionary()

    def _numbers(self) -> _Numbers:
        runs = [run for framework in integrations.loaded() if (run := framework.current_run()) is not None]
        return self._of_runs.setdefault(runs[0], _Numbers()) if runs else self._of_process

    def _kind_of(self, dataset: Any, batch_size: Any) -> int:
        length = None if isinstance(dataset, IterableDataset) else length_of(dataset)
        kind = zlib.crc32(f"{type(dataset).__name__} {length} {batch_size}".encode())
        return seeds.derive(b"loader", self._seed, kind) >> _NUMBER_BITS

    def new(self, dataset: Any, batch_size: Any) -> int:
        numbers, kind = self._numbers(), self._kind_of(dataset, batch_size)
        number = numbers.next[kind]
        if numbers is self._of_process:
            draw = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            number = numbers.by_draw.setdefault((kind, draw), number)
        numbers.next[kind] = max(numbers.next[kind], number + 1)
        return kind << _NUMBER_BITS | number % (1 << _NUMBER_BITS)

    def go_on_after(self, saved: int) -> None:
        """A loader has taken a saved seed. The next of its kind gets the number that it had in the saved run."""
        self._numbers().next[saved >> _NUMBER_BITS] = saved % (1 << _NUMBER_BITS) + 1
