"""ChunkSampler: a shuffle that decodes each chunk once. Its order is frozen, as checkpoints depend on it.

The chunks are permuted and laid end to end, and each rank takes an equal stretch of the rows. A
rank's chunks are cut into windows, and the rows of each window are permuted.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefeed._arrays.dataset import ArrayDataset
from surefeed._base.options import whole_number
from surefeed._position.samplers import ShardedSampler
from surefeed._position.shuffle import Permutation

# A window takes this share of the cache. The rest holds the next one, and the tail of the last.
_WINDOW_SHARE = 0.45
_FORMAT = 1


class ChunkSampler(ShardedSampler):
    """Every index of an `ArrayDataset` once an epoch, mixed within windows of many chunks.

    The order depends on `seed`, the epoch, the chunks and the dataset's `cache_bytes`. Each pass is
    the next epoch, unless `set_epoch` says otherwise. `rank` and `num_replicas` default to those of
    `torch.distributed` at the time of use; ranks are padded to one length, or cut with `drop_last`.
    """

    __surefeed_counts_passes__ = True

    def __init__(
        self,
        dataset: ArrayDataset,
        *,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(dataset, ArrayDataset):
            raise TypeError(
                f"ChunkSampler needs a surefeed.ArrayDataset, not {type(dataset).__name__}. To split one and "
                "keep its chunks, slice it: dataset[:n] and dataset[n:]."
            )
        self.dataset, self.seed, self.drop_last = dataset, whole_number("seed", seed, None), bool(drop_last)
        self._table = dataset._table
        super().__init__(rank, num_replicas)
        self.shuffle = True
        self.epoch = 0  # of the next pass
        self._start = 0  # where that pass begins
        self._cursor: tuple[int, int] | None = None  # of a pass that has begun and not ended

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        return self._share(self.num_replicas)

    def _share(self, replicas: int) -> int:
        total = len(self._table.rows)
        return total // replicas if self.drop_last else -(-total // replicas)

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        self._start = self._start if epoch == self.epoch else 0
        self.epoch, self._cursor = epoch, None

    def __surefeed_order__(self) -> dict[str, Any]:
        """Return what the order follows from, beside the epoch and the ranks. The loader's state holds it."""
        table = self._table
        shape = {"format": _FORMAT, "seed": self.seed, "length": len(table.rows), "chunks": table.units}
        return shape | {"window": self._window(), "drop_last": self.drop_last}

    def _shape(self) -> dict[str, Any]:
        return self.__surefeed_order__() | {"num_replicas": self.num_replicas}

    def __surefeed_indices__(self, epoch: int, rank: int, replicas: int) -> np.ndarray:
        """Return any rank's whole order, with nothing read ahead."""
        return np.concatenate([np.empty(0, np.int64), *self._blocks(epoch, 0, rank, replicas, lambda *_, **__: None)])

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's position, which is the same on every rank."""
        epoch, position = self._cursor or (self.epoch, self._start)
        return self._shape() | {"epoch": epoch, "position": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in self._shape().items():
            if state_dict.get(name) != value:
                hint = " The window follows from the dataset's cache_bytes." if name == "window" else ""
                raise ValueError(
                    f"The state doesn't fit this ChunkSampler: it was saved with {name}={state_dict.get(name)!r}, "
                    f"and here {name}={value!r}.{hint}"
                )
        self.epoch, self._start = (whole_number(name, state_dict.get(name)) for name in ("epoch", "position"))
        self._cursor = None

    def _window(self) -> int:
        """Return the most chunks that one window may have."""
        table = self._table
        return table.units if table.units_cached >= table.units else max(1, int(table.units_cached * _WINDOW_SHARE))

    def __iter__(self) -> Iterator[int]:
        self._refuse_second_sharding()
        epoch, position = self.epoch, self._start
        self.epoch, self._start, self._cursor = epoch + 1, 0, (epoch, position)
        for block in self._blocks(epoch, position, self.rank, self.num_replicas, self._table.announce):
            for index in block.tolist():
                position += 1
                self._cursor = epoch, position
                yield index
        self._cursor = None

    def _blocks(
        self, epoch: int, skip: int, rank: int, replicas: int, announce: Callable[..., None]
    ) -> Iterator[np.ndarray]:
        table, share = self._table, self._share(replicas)
        if not table.caches or (replicas == 1 and self._window() == table.units):
            if table.caches and share:
                announce(np.array([0]), np.array([share]), afresh=True)
            order = Permutation(len(table.rows), self.seed, epoch)
            for start, stop in _stretch(rank * share + skip, (rank + 1) * share, len(table.rows)):
                yield from order.blocks(start, stop)
            return
        afresh = True
        windows = itertools.chain(self._windows(epoch, rank * share, (rank + 1) * share), [None])
        for number, (window, following) in enumerate(itertools.pairwise(windows)):
            assert window is not None
            starts, counts = window
            ends = np.cumsum(counts)
            if skip < ends[-1]:
                if afresh:
                    announce(starts, counts, afresh=True)
                if following is not None:
                    announce(*following, afresh=False)
                afresh = False
                for places in Permutation(int(ends[-1]), self.seed, epoch, 1 + number * replicas + rank).blocks(skip):
                    runs = np.searchsorted(ends, places, "right")
                    yield starts[runs] + places - (ends - counts)[runs]
            skip = max(0, skip - int(ends[-1]))

    def _runs(self, epoch: int, first: int, last: int) -> Iterator[np.ndarray]:
        """Return blocks of (start, count): the parts of chunks that lie in a stretch of the permuted rows."""
        table = self._table
        for start, stop in _stretch(first, last, len(table.rows)):
            passed = 0
            for units in Permutation(table.units, self.seed, epoch).blocks():
                starts, counts = table.spans(units)
                ends = passed + np.cumsum(counts)
                low, high = np.maximum(ends - counts, start), np.minimum(ends, stop)
                yield np.stack([starts + low - (ends - counts), high - low])[:, low < high]
                passed = int(ends[-1])
                if passed >= stop:
                    break

    def _windows(self, epoch: int, first: int, last: int) -> Iterator[np.ndarray]:
        """Yield windows of nearly equal size, so that the last one mixes as well as the others."""
        total = sum(block.shape[1] for block in self._runs(epoch, first, last))
        count = 1 if total <= self._table.units_cached else -(-total // self._window())
        blocks, held = self._runs(epoch, first, last), np.empty((2, 0), np.int64)
        for number in range(count if total else 0):
            size = total * (number + 1) // count - total * number // count
            while held.shape[1] < size:
                held = np.concatenate([held, next(blocks)], axis=1)
            yield held[:, :size]
            held = held[:, size:]


def _stretch(first: int, last: int, length: int) -> Iterator[tuple[int, int]]:
    """`range(first, last)` in pieces, wrapped around `length`."""
    while first < last:
        size = min(last - first, length - first % length)
        yield first % length, first % length + size
        first += size
