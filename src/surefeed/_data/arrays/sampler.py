"""ChunkSampler: a shuffle that decodes each chunk once. Its order is frozen, as checkpoints depend on it.

The chunks are permuted and laid end to end, and each rank takes an equal stretch of the rows. A
rank's chunks are cut into windows, and the rows of each window are permuted.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from surefeed._base import integrations, torch_internals
from surefeed._base.arguments import whole_number
from surefeed._data.arrays.dataset import ArrayDataset
from surefeed._order.permutation import Permutation

# A window takes this share of the cache. The rest holds the next one, and the tail of the last.
_WINDOW_SHARE = 0.45
_FORMAT = 1


class ChunkSampler(DistributedSampler[int]):  # as one of these, Lightning leaves it alone
    """Every index of an `ArrayDataset` once an epoch, mixed within windows of many chunks.

    The order depends on `seed`, the epoch, the chunks and the dataset's `cache_bytes`. Each pass is
    the next epoch, unless `set_epoch` says otherwise. `rank` and `num_replicas` default to those of
    `torch.distributed` at the time of use; ranks are padded to one length, or cut with `drop_last`.
    """

    _counts_its_passes = True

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
        self._rank = None if rank is None else whole_number("rank", rank)
        self._replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self.shuffle = True
        self.epoch = 0  # of the next pass
        self._start = 0  # where that pass begins
        self._cursor: tuple[int, int] | None = None  # of a pass that has begun and not ended
        if rank is not None and num_replicas is not None:
            self._place()

    def _place(self) -> tuple[int, int]:
        rank, replicas = torch_internals.rank_and_world()
        if self._replicas == 1:
            rank = 0
        elif self._replicas and self._rank is None and not torch_internals.is_distributed():
            raise ValueError("ChunkSampler needs rank with num_replicas, as torch.distributed is not initialized")
        rank, replicas = rank if self._rank is None else self._rank, self._replicas or replicas
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas, but they are {rank} and {replicas}")
        return rank, replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._place()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        total, replicas = len(self._table.rows), self.num_replicas
        return total // replicas if self.drop_last else -(-total // replicas)

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        self._start = self._start if epoch == self.epoch else 0
        self.epoch, self._cursor = epoch, None

    def _shape(self) -> dict[str, Any]:
        table = self._table
        shape = {"format": _FORMAT, "seed": self.seed, "length": len(table.rows), "chunks": table.units}
        return shape | {"window": self._window(), "num_replicas": self.num_replicas, "drop_last": self.drop_last}

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank."""
        epoch, position = self._cursor or (self.epoch, self._start)
        return self._shape() | {"epoch": epoch, "position": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in self._shape().items():
            if state_dict.get(name) != value:
                hint = " The window follows from the dataset's cache_bytes." * (name == "window")
                raise ValueError(
                    f"The state doesn't fit this ChunkSampler: it was saved with {name}={state_dict.get(name)!r}, "
                    f"and here {name}={value!r}.{hint}"
                )
        self.epoch, self._start = (whole_number(name, state_dict.get(name)) for name in ("epoch", "position"))
        self._cursor = None

    def _window(self) -> int:
        """The most chunks in one."""
        table = self._table
        return table.units if table.units_cached >= table.units else max(1, int(table.units_cached * _WINDOW_SHARE))

    def __iter__(self) -> Iterator[int]:
        for framework in integrations.loaded() if self.num_replicas > 1 else ():
            framework.refuse_second_sharding()
        epoch, position = self.epoch, self._start
        self.epoch, self._start, self._cursor = epoch + 1, 0, (epoch, position)
        for block in self._blocks(epoch, position):
            for index in block.tolist():
                position += 1
                self._cursor = epoch, position
                yield index
        self._cursor = None

    def _blocks(self, epoch: int, skip: int) -> Iterator[np.ndarray]:
        rank, replicas = self._place()
        table, share = self._table, len(self)
        if not table.caches or (replicas == 1 and self._window() == table.units):
            if table.caches and share:
                table.announce(np.array([0]), np.array([share]), afresh=True)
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
                    table.announce(starts, counts, afresh=True)
                if following is not None:
                    table.announce(*following, afresh=False)
                afresh = False
                for places in Permutation(int(ends[-1]), self.seed, epoch, 1 + number * replicas + rank).blocks(skip):
                    runs = np.searchsorted(ends, places, "right")
                    yield starts[runs] + places - (ends - counts)[runs]
            skip = max(0, skip - int(ends[-1]))

    def _runs(self, epoch: int, first: int, last: int) -> Iterator[np.ndarray]:
        """Blocks of (start, count): the parts of chunks that lie in a stretch of the permuted rows."""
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
        """Of nearly equal size, so that the last mixes as well as the others."""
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
