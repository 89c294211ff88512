"""ShardStream: the user's shards and the function that reads one, as an `IterableDataset`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from surefeed._base import integrations
from surefeed._base.arguments import whole_number
from surefeed._batches import seeds
from surefeed._data.sharded import Place
from surefeed._data.shards import names, pieces
from surefeed._data.shards.plans import Plans, Settings
from surefeed._data.shards.reader import Reader
from surefeed._data.shards.shard_reader import ShardReader


class ShardStream(IterableDataset[Any]):
    """Gives each sample of some shards exactly once an epoch, over all ranks and workers.

    Each pass is the next epoch and has another order, unless `set_epoch` says which one comes. Under
    surefeed's loader it resumes on any number of ranks and workers.

    Args:
        shards: A glob pattern, or a list of paths, URLs or other plain values.
        read: Takes one shard, and yields its samples. It must give the same ones each time.
        shuffle: With `False`, the shards keep their order, and there is no buffer.
        shuffle_buffer: This many samples in each worker, from four shards or more, are mixed at a time.
        seed: The same on all ranks.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    def __init__(
        self,
        shards: Any,
        read: Callable[[Any], Iterable[Any]],
        *,
        shuffle: bool = True,
        shuffle_buffer: int = 0,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function that takes a shard, not {read!r:.80}")
        self.shards, self.read, self.shuffle = names.listed(shards), read, bool(shuffle)
        self.shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self.seed = whole_number("seed", seed, None)
        names.name_of(self.shards[0])  # it refuses a shard that is no plain value
        self._plans = Plans(Place("ShardStream", rank, num_replicas), self._settings())
        for framework in integrations.loaded():
            framework.on_stream_built()

    def _settings(self) -> Settings:
        return Settings(self.shards, self.seed, self.shuffle, self.shuffle_buffer)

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
        seed = seeds.derive(b"shards", self.seed, plan["epoch"])

        def open_piece(plain: Any) -> ShardReader:
            piece = pieces.piece_from(plain)
            shard = self.shards[piece.shard]
            return ShardReader(piece, shard, names.name_of(shard), self.read, seed)

        shuffle = self.seed, plan["epoch"], plan["rank"] * workers + worker
        own = plans.pieces_of(plan)[worker::workers]
        reader = Reader(own, open_piece, self.shuffle_buffer if self.shuffle else 0, shuffle, plans.take)
        plans.note_reader(reader)
        return reader
