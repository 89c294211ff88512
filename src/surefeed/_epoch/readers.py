"""How the workers of one epoch share a stream: who reads it, and what becomes of their last, short batches.

No I/O happens here. `_worker/stream_reader.py` makes the observations that this acts on.
"""

from collections.abc import Iterable

from surefeed._batches.spec import Cursor, EpochConfig, JoinedTails, Sharing, Tail
from surefeed._transport.messages import Initialized, Observed, Opened, StreamNews


class Readers:
    """Until the way of sharing is known, only worker 0 reads, so no sample is taken twice or taken and dropped."""

    def __init__(self, width: int, known: Sharing | None) -> None:
        self._width, self.sharing = width, known
        self._common: bytes | None = None
        self._observed: Sharing | None = None
        self._initialized: dict[int, Initialized] = {}

    @property
    def is_settled(self) -> bool:
        """Whether every worker knows what it needs to open the stream."""
        return self.sharing is not None and (self.sharing.kind != "shares" or self._common is not None)

    def reads(self, worker: int) -> bool:
        return worker == 0 or (self.is_settled and self.sharing != Sharing("one"))

    def config_for(self, config: EpochConfig) -> EpochConfig:
        is_as_saved = self.sharing == Sharing("as saved")
        return config._replace(
            opens=self.reads(config.worker_id),
            sharing=self.sharing,
            common_generators=self._common,
            sends_tails=config.sends_tails and not is_as_saved,
        )

    def note(self, worker: int, news: StreamNews) -> None:
        if isinstance(news, Opened):
            self._common = self._common or news.generators
        elif isinstance(news, Observed):
            self._observed = news.sharing
        else:
            self._initialized[worker] = news
        self.sharing = self.sharing or self._verdict()

    def _verdict(self) -> Sharing | None:
        if self._observed and self._observed.kind != "one":
            return self._observed
        if len({each.digest for each in self._initialized.values()}) > 1:  # worker_init_fn gives each its share
            return Sharing("shares", any(each.is_counted for each in self._initialized.values()))
        return self._observed if len(self._initialized) == self._width else None


class Tails:
    """Makes a stream that has a length give `len(loader)` batches, by joining the short ones at its shares' ends.

    Short batches are handed out as they are, as under torch, for as long as the count can still come out right.
    """

    def __init__(self, length: int, batch_size: int, drop_last: bool) -> None:
        self._batch_size, self._drop_last = batch_size, drop_last
        self._spare = 0 if drop_last else -length % batch_size  # the places that len(loader) batches leave empty
        self._held: dict[int, Tail] = {}
        self.cursors: dict[int, Cursor] = {}  # of the workers whose tails were held

    def holds_back(self, worker: int, tail: Tail, cursor: Cursor, handed_out: Iterable[Cursor | None]) -> bool:
        """Keep the tail for a later batch if it must be, and say so. `handed_out` has each worker's place."""
        empty = sum(-each.samples % self._batch_size for each in handed_out if each and each.ended)
        if empty + self._batch_size - tail.size <= self._spare:
            return False
        self._held[worker], self.cursors[worker] = tail, cursor
        return True

    def joined(self) -> list[JoinedTails]:
        """Return the keys of the batches that the held tails make, and forget those."""
        tails, size = tuple(tail for _, tail in sorted(self._held.items())), self._batch_size
        self._held.clear()
        total = sum(tail.size for tail in tails)
        starts = range(0, total - size + 1 if self._drop_last else total, size)
        return [JoinedTails(tails, start, min(start + size, total)) for start in starts]
