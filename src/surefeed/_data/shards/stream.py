"""ShardStream: the user's shards and the function that reads one, as an `IterableDataset`."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from surefeed._base import integrations
from surefeed._base.arguments import whole_number
from surefeed._batches import seeds
from surefeed._batches.spec import OnFailure
from surefeed._data.arrays import remote
from surefeed._data.sharded import Place
from surefeed._data.shards import names, pieces
from surefeed._data.shards.plans import Plans, Settings
from surefeed._data.shards.reader import Reader
from surefeed._data.shards.shard_reader import ShardReader


def _takes_start(read: Callable[..., Any]) -> bool:
    """A `start` that `functools.partial` has bound, or whose default is not zero, means something else."""
    try:
        start = list(inspect.signature(read).parameters.values())[1:2]
    except ValueError:  # a built-in function may have no signature
        return False
    return any(
        each.name == "start" and each.kind is each.POSITIONAL_OR_KEYWORD and each.default in (each.empty, 0)
        for each in start
    )


class ShardStream(IterableDataset[Any]):
    """Gives each sample of some shards exactly once an epoch, over all ranks and workers.

    Each pass is the next epoch and has another order, unless `set_epoch` says which one comes. Under
    surefeed's loader it resumes on any number of ranks and workers.

    Args:
        shards: A glob pattern or a range such as `part-{000..099}.tar`, of paths or URLs. Or a list of plain values.
        read: Takes one shard, and yields its samples. It must give the same ones each time. If it has a
            parameter `start`, a resume passes the number of the first sample that it needs.
        sizes: Each shard's number of samples, by which the ranks get even shares. With a pattern, the default is
            the files' sizes.
        transform: Gets each sample after the shuffle. It may draw at random, and a resume does not run it again.
        shuffle: With `False`, the shards keep their order, and there is no buffer.
        shuffle_buffer: This many samples in each worker, from four shards or more, are mixed at a time.
        seed: The same on all ranks.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    def __init__(
        self,
        shards: Any,
        read: Callable[..., Iterable[Any]],
        *,
        sizes: Iterable[float] | None = None,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = True,
        shuffle_buffer: int = 0,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, not {read!r:.80}")
        self.shards, self.read, self.shuffle = names.listed(shards), read, bool(shuffle)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function or None, not {transform!r:.80}")
        self.transform, has_no_order = transform, names.has_no_order(shards, self.shards)
        self.sizes = None if sizes is None else [float(size) for size in sizes]
        if self.sizes is not None and (
            has_no_order or len(self.sizes) != len(self.shards) or not all(0 <= size < math.inf for size in self.sizes)
        ):
            raise ValueError(
                f"sizes must have a number of samples for each of the {len(self.shards)} shards, in a list's order."
            )
        # Only files that every rank has listed for itself are sure to be there for all, and so to be dealt alike.
        is_pattern = (
            isinstance(shards, (str, os.PathLike)) and "{" not in str(shards) and not remote.is_url(str(shards))
        )
        is_listed = has_no_order or is_pattern
        self._file_sizes = {shard: float(os.path.getsize(shard)) for shard in self.shards} if is_listed else {}
        self.shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self.seed = whole_number("seed", seed, None)
        names.name_of(self.shards[0])  # it refuses a shard that is no plain value
        self._plans = Plans(Place("ShardStream", rank, num_replicas), self._settings())
        self._plans.takes_saved_order = has_no_order
        for framework in integrations.loaded():
            framework.on_stream_built()

    def _settings(self) -> Settings:
        sizes = self.sizes or (self._file_sizes and [self._file_sizes.get(shard, 0.0) for shard in self.shards])
        if sizes and len(sizes) != len(self.shards):
            raise ValueError(f"The stream has {len(self.shards)} shards, but {len(sizes)} sizes.")
        return Settings(self.shards, self.seed, self.shuffle, self.shuffle_buffer, sizes or None)

    def __surefeed_shards__(self) -> Plans:
        """surefeed's loader knows the stream by this method, and works with what it returns."""
        self._plans.follow(self._settings())
        return self._plans

    @property
    def rank(self) -> int:
        return self._plans.place()[0]

    @property
    def num_replicas(self) -> int:
        return self._plans.place()[1]

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is."""
        if get_worker_info() is None:
            self._plans.set_epoch(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        plans, info = self.__surefeed_shards__(), get_worker_info()
        plan = plans.for_next_pass()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        shuffle = self.seed, plan["epoch"], plan["rank"] * workers + worker
        reader = self._reader(plans.pieces_of(plan)[worker::workers], shuffle, plans.on_failure)
        plans.note_reader(reader)
        return reader

    def _reader(self, own: list[Any], shuffle: tuple[int, int, int], on_failure: OnFailure) -> Reader:
        """Return one pass over these pieces. `shuffle` has its seed, its number, and the number of its reader."""
        seed, seeks = seeds.derive(b"shards", *shuffle[:2]), _takes_start(self.read)

        def open_piece(plain: Any) -> ShardReader:
            piece = pieces.piece_from(plain)
            shard = self.shards[piece.shard]
            return ShardReader(piece, shard, names.name_of(shard), self.read, seed, seeks=seeks)

        return Reader(own, open_piece, self.shuffle_buffer if self.shuffle else 0, shuffle, on_failure, self.transform)
